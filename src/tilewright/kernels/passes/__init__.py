"""Passes over memory, round the products. Each kernel strides over its units, on any number of CTAs."""
