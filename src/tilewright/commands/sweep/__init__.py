"""Sweeps over many shapes: their results, reports of them, and the cost model's calibration on them."""
