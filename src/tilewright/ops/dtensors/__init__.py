"""The public functions on DTensors. Importing these modules does not import DTensor, which loads torch's compiler."""
