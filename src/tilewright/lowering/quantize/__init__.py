"""From floats to 8-bit values and their scales, on our kernels or on torch. Both give the same bits."""
