"""The keywords of `tw.matmul` that a layer keeps for all its calls."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.ops.checks import Options, check_request
from tilewright.plan import Request, Scheduling

Keywords = dict[str, Any]


def keywords_of(
    sms: int | None = None, schedule: Scheduling = "auto", batch_invariant: bool = False, backend: str = "auto"
) -> Keywords:
    """Those that differ from the defaults. A wrong one raises here, and not at the layer's first call."""
    asked = check_request(Options(None, None, sms, schedule, batch_invariant, backend), torch.device("meta"))
    return {name: value for name, value in asked._asdict().items() if value != getattr(Request(), name)}


def describe(keywords: Keywords) -> str:
    """For a layer's repr. It always names the backend, which tells a converted layer from torch's."""
    return ", ".join(f"{name}={value!r}" for name, value in ({"backend": "auto"} | keywords).items())
