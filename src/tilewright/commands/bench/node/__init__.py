"""The `collective` suite, which every rank of a process group runs."""
