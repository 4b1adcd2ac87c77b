"""The `tilewright` command and all that only it needs. The library never imports this package."""
