"""Matrix multiplication for PyTorch on one persistent kernel engine."""
