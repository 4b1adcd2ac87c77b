"""A disk that fills up."""

import contextlib

import pytest


@contextlib.contextmanager
def full_disk(room=100):
    """Within it, the system refuses to write any file of this process past its first `room` bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
