"""Auxiliary kernels: passes over memory round the products. Each strides over its work, on any number of CTAs."""
