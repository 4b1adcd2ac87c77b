"""The `tilewright` command."""

from tilewright.cli.app import main

__all__ = ["main"]
