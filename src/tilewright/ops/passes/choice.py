"""Whether a call's passes run on torch's kernels or on ours."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright.ops.checks import Options
from tilewright.ops.passes.kernel_passes import KernelPasses
from tilewright.ops.passes.operators import is_transformed
from tilewright.ops.passes.torch_passes import TorchPasses
from tilewright.plan import Plan, Request, grid_of
from tilewright.runtime import budgets
from tilewright.runtime.devices import obstacle_to_kernels

Passes = TorchPasses | KernelPasses

_ON_TORCH, _ON_TORCH_INVARIANT = TorchPasses(False), TorchPasses(True)


def passes_for(tensor: Tensor, asked: Options | Request) -> Passes:
    """Ours where the products run on ours, and there is a budget or the bits must not depend on one."""
    grid = grid_of(asked.schedule)
    sms = asked.sms if grid is None else budgets.least(asked.sms, grid.ctas)
    # A budget that encloses the tracing of a graph, whose tensors are of other types, must not be baked into it.
    wanted = sms is not None or asked.batch_invariant or (budgets.enclosing() is not None and type(tensor) is Tensor)
    if wanted and _runs_our_kernels(tensor.device, asked) and not is_transformed():
        return KernelPasses(sms)
    return _on_torch(asked)


def passes_for_backward(grad: Tensor, asked: Options) -> Passes:
    """Only torch's formulas can be differentiated again."""
    return _on_torch(asked) if torch.is_grad_enabled() else passes_for(grad, asked)


def _on_torch(asked: Options | Request) -> TorchPasses:
    return _ON_TORCH_INVARIANT if asked.batch_invariant else _ON_TORCH


def _runs_our_kernels(place: torch.device, asked: Options | Request) -> bool:
    backend = asked.schedule.backend if isinstance(asked.schedule, Plan) else asked.backend
    if backend == "torch" or (backend == "auto" and place.type != "cuda"):
        return False
    # Dynamo cannot look for Triton. The operators raise if it turns out to be missing.
    return is_dynamo_compiling() or obstacle_to_kernels(place) is None
