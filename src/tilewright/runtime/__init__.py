"""Compiling, launching, and facts about the device at hand."""
