"""torch modules that run on tilewright."""
