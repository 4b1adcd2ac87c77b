"""Whether the small kernels that feed a product are ours or torch's."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from tilewright.ops import eager
from tilewright.planning import planner
from tilewright.spec.plan import Request
from tilewright.spec.problem import Problem

if TYPE_CHECKING:
    from tilewright.lowering.passes.launcher import Launcher

_ANY_PRODUCT = Problem(1, 1, 1)


def launcher_beside_products(place: torch.device, request: Request) -> Launcher | None:
    """None where the products run on torch. It raises if the request cannot be met."""
    device, request = eager.settle_on(place, request)
    if planner.kernel_backend(_ANY_PRODUCT, device, request) is None:
        return None
    from tilewright.lowering.passes.launcher import Launcher  # it imports Triton

    return Launcher(device, planner.budget(device, request))
