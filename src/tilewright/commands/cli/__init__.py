"""The `tilewright` command."""

from tilewright.commands.cli.app import main

__all__ = ["main"]
