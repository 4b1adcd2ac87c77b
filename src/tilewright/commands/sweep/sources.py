"""Where a sweep's shapes come from."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.commands.bench.suites import random_sizes
from tilewright.shapes import Shape, read_shapes


class Source(NamedTuple):
    shapes: Callable[[], Iterable[Shape]]
    """Each call begins again, so that none has to be held in memory."""
    identity: dict[str, Any]
    """What a results file knows it by."""


def file_source(path: Path, note: Callable[[str], None]) -> Source:
    """It is known by what it says, and not by how it is saved."""
    digest = hashlib.sha256()
    for shape in read_shapes(path, note):
        digest.update(json.dumps(shape.fields(), sort_keys=True).encode())
    return Source(lambda: read_shapes(path), {"source": f"shapes {digest.hexdigest()[:16]}"})


def random_source(count: int, seed: int, multiple_of: int) -> Source:
    """The count is no part of its identity, so that a sweep can be extended."""

    def drawn() -> Iterator[Shape]:
        return (Shape(0, *sizes) for sizes in itertools.islice(random_sizes(seed, multiple_of), count))

    return Source(drawn, {"source": "random", "seed": seed, "multiple_of": multiple_of})
