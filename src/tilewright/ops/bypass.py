"""When a call may skip torch's dispatcher, which costs more than the rest of a launch.

This runs on every call, so each test is the cheapest one that torch offers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

PLAIN_TYPES: list[type] = [Tensor, Parameter]
"""The classes that compute as the memory that they point to. The parallel layers add that of their shares."""

NOTHING, AUTOGRAD, DISPATCHER = range(3)
_LEAST_SURE_ADDRESS = 2**40
"""A view of freed storage points to its own offset, which is smaller than this."""


def watcher_of(tensors: Iterable[Tensor | None]) -> int:
    """What must see a call: `NOTHING`, `AUTOGRAD` alone, or the `DISPATCHER`.

    That last is for modes, transforms and traces, and for a tensor that is more than the memory that it points to.
    """
    if (
        is_dynamo_compiling()
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    ):
        return DISPATCHER
    is_tracked = False
    try:
        for tensor in tensors:
            if tensor is None:
                continue
            if type(tensor) not in PLAIN_TYPES or tensor.is_neg() or tensor.is_nested:
                return DISPATCHER
            if tensor.data_ptr() < _LEAST_SURE_ADDRESS and _lacks_memory(tensor):
                return DISPATCHER
            is_tracked = is_tracked or tensor.requires_grad
    except RuntimeError:  # sparse and batched tensors have no storage to ask
        return DISPATCHER
    return AUTOGRAD if is_tracked and is_grad_enabled() else NOTHING


def guard_of(tensor: Tensor) -> Callable[[Any], bool]:
    """A test for whether an argument is like this one, which needs no dispatcher, in all but its address and values.

    One call of Dynamo's guard compares the class, dtype, device, shape, strides and `requires_grad`, and the dispatch
    keys under this thread's state. Those show autocast, transforms, tracing and negated views. It is blind to some
    dispatch modes, such as selective checkpointing's, and to all on autograd's threads. So the caller looks for modes.
    """
    is_alike = TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[misc, arg-type]
    misalignment = tensor.data_ptr() % 16

    def guard(other: Any) -> bool:
        return (
            is_alike(other)
            and (address := other.data_ptr()) % 16 == misalignment
            and (address >= _LEAST_SURE_ADDRESS or not _lacks_memory(other))
        )

    return guard


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether anything must see a call on these tensors."""
    return watcher_of(tensors) != NOTHING


def is_tracked(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on these."""
    return is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def is_transformed() -> bool:
    """Whether the call runs under a transform of `torch.func`, or in forward mode."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def _lacks_memory(tensor: Tensor) -> bool:
    """Meta tensors, autograd's symbolic zeros and freed tensors do. An empty tensor needs none."""
    return not tensor.untyped_storage().data_ptr() and (tensor.is_meta or tensor.numel() > 0)
