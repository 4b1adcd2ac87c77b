"""Run a checked grouped call on its backend."""

from __future__ import annotations

import torch

from tilewright.backends import torch_grouped
from tilewright.backends.grouped_call import GroupedCall
from tilewright.plan import Plan, Request
from tilewright.problem import Device


def run(call: GroupedCall, alpha: float, beta: float, request: Request) -> None:
    if request.named_backend not in ("auto", "torch"):
        raise NotImplementedError
    torch_grouped.run(call, alpha, beta, request.batch_invariant)


def plan_for(call: GroupedCall, alpha: float, request: Request, device: str | Device | torch.device | None) -> Plan:
    raise NotImplementedError
