"""Whether a call's passes run on torch's kernels or on ours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright.ops import eager
from tilewright.ops.bypass import PLAIN_TYPES
from tilewright.ops.checks import Options
from tilewright.ops.passes.kernel_passes import KernelPasses
from tilewright.ops.passes.operators import is_transformed
from tilewright.ops.passes.torch_passes import TorchPasses
from tilewright.runtime import budgets
from tilewright.runtime.devices import obstacle_to_kernels
from tilewright.spec.plan import Plan, Request, grid_of

Passes = TorchPasses | KernelPasses

_ON_TORCH, _ON_TORCH_INVARIANT = TorchPasses(False), TorchPasses(True)


def passes_for(tensor: Tensor, asked: Options | Request) -> Passes:
    """Ours where the products run on ours, and there is a budget or the bits must not depend on one."""
    grid = grid_of(asked.schedule)
    sms = asked.sms if grid is None else budgets.least(asked.sms, grid.ctas)
    # A budget that encloses the tracing of a graph, whose tensors are of other types, must not be baked into it.
    is_real = type(tensor) in PLAIN_TYPES and not is_dynamo_compiling()
    limit: Any = budgets.least(sms, budgets.enclosing()) if is_real else sms
    if (limit is None and not asked.batch_invariant) or not _runs_our_kernels(tensor.device, asked) or is_transformed():
        return _on_torch(asked)
    if is_real and not asked.batch_invariant and limit >= eager.device_of(tensor.device).sms:
        return _ON_TORCH
    return KernelPasses(sms)


def passes_for_backward(grad: Tensor, asked: Options) -> Passes:
    """Only torch's formulas can be differentiated again, or take a sparse gradient."""
    return _on_torch(asked) if torch.is_grad_enabled() or grad.layout != torch.strided else passes_for(grad, asked)


def _on_torch(asked: Options | Request) -> TorchPasses:
    return _ON_TORCH_INVARIANT if asked.batch_invariant else _ON_TORCH


def _runs_our_kernels(place: torch.device, asked: Options | Request) -> bool:
    backend = asked.schedule.backend if isinstance(asked.schedule, Plan) else asked.backend
    if backend == "torch" or (backend == "auto" and place.type != "cuda"):
        return False
    # Dynamo cannot look for Triton. The operators raise if it turns out to be missing.
    return is_dynamo_compiling() or obstacle_to_kernels(place) is None
