"""What tuning has found, kept for later calls and later processes."""
