"""Benchmarks: the suites, how they are timed, and their results."""
