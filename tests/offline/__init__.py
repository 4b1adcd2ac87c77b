"""Compile the kernels for cards that are not here, and read what the compiler made of them."""
