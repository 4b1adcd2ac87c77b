"""The steps of a mixture-of-experts layer other than its products, on our kernels or on torch."""
