"""Put integers on the device as a kernel's arguments.

A copy from pageable memory would make the host wait, and one from pinned memory would have to outlive any graph that
captured it. Arguments are part of the launch.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.kernels.prepare import write_words
from tilewright.runtime import direct
from tilewright.runtime.launch import Constant
from tilewright.spec.problem import round_up

_FEW = 32
_MANY = 256  # a launch takes 4 KB of arguments


def upload(values: Sequence[int], place: torch.device) -> torch.Tensor:
    """An int64 vector, written on the current stream."""
    if place.type != "cuda":
        return torch.tensor(values, dtype=torch.int64, device=place)
    at_once = _FEW if len(values) <= _FEW else _MANY
    words = (*values, *[0] * (round_up(len(values), at_once) - len(values)))
    target = torch.empty(len(words), dtype=torch.int64, device=place)
    for first in range(0, len(words), at_once):
        direct.launch(
            write_words, 1, 1, (target[first:], words[first : first + at_once], Constant(at_once)), dependent=False
        )
    return target[: len(values)]
