"""Checking and timing products, for the tuner, the benchmarks, sweeps and the soak."""
