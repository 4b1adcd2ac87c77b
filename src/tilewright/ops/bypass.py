"""When a call may skip torch's dispatcher, which costs more than the rest of a launch.

This runs on every call, so each test is the cheapest one that torch offers.
"""

from __future__ import annotations

from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

PLAIN_TYPES: list[type] = [Tensor, Parameter]
"""The classes that compute as the memory that they point to. The parallel layers add that of their shares."""


def needs_dispatcher(*tensors: Tensor | None, ignore_autograd: bool = False) -> bool:
    """Whether anything watches the call, or a tensor is more than the memory that it points to."""
    if (
        is_dynamo_compiling()
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    ):
        return True
    recording = not ignore_autograd and is_grad_enabled()
    try:
        for tensor in tensors:
            if tensor is not None and (
                type(tensor) not in PLAIN_TYPES
                or (recording and tensor.requires_grad)
                or tensor.is_neg()
                or tensor.is_nested
                # Meta tensors and autograd's symbolic zeros lack memory. An empty tensor needs none.
                or (not tensor.untyped_storage().data_ptr() and (tensor.is_meta or tensor.numel() > 0))
            ):
                return True
    except RuntimeError:  # sparse and batched tensors have no storage to ask
        return True
    return False
