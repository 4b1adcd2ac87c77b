"""What a layer is built with: its sizes, and the keywords of `tw.matmul` that it keeps for all its calls."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch

from tilewright.ops.checks import check_request
from tilewright.ops.fp8.checks import check_precision_name
from tilewright.spec.plan import Request, Scheduling

Keywords = dict[str, Any]


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, Integral):
            raise TypeError(f"{name}={size!r} is not an integer; pass a count")
        if int(size) < 1:
            raise ValueError(f"{name}={size} is not positive; pass at least 1")


def keywords_of(
    sms: int | None = None,
    schedule: Scheduling = "auto",
    batch_invariant: bool = False,
    backend: str = "auto",
    precision: str | None = None,
) -> Keywords:
    """Those that differ from the defaults. A wrong one raises here, and not at the layer's first call."""
    asked = check_request(Request(sms, schedule, batch_invariant, backend), torch.device("meta"))
    check_precision_name(precision)
    keywords = {name: value for name, value in asked._asdict().items() if value != getattr(Request(), name)}
    return keywords if precision is None else keywords | {"precision": precision}


def without(keywords: Keywords, left_out: str) -> Keywords:
    return {name: value for name, value in keywords.items() if name != left_out}


def describe(keywords: Keywords) -> str:
    """For a layer's repr. It always names the backend, which tells a converted layer from torch's."""
    return ", ".join(f"{name}={value!r}" for name, value in ({"backend": "auto"} | keywords).items())
