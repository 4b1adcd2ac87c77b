"""Products under `precision="fp8"`, which quantise their own operands, forward and backward."""
