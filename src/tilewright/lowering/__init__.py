"""Backends turn a plan into launches."""
