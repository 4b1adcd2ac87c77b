"""Rewrite the figures of docs/performance.md from results files."""
