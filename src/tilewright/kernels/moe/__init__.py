"""The kernels round the products of a mixture-of-experts layer. Each strides over its units, on any number of CTAs."""
