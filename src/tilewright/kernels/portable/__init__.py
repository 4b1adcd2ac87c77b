"""The kernels for every other GPU, in plain Triton."""
