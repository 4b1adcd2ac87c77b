"""Cast a product's arguments as autocast casts those of `linear`: once for each block, and within any budget."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _saved_tensors_hooks_get_disabled_error_message
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.ops import requests
from tilewright.ops.auxiliary import passes_for
from tilewright.ops.bypass import PLAIN_TYPES, is_transformed
from tilewright.spec.plan import Request
from tilewright.spec.problem import INPUT_DTYPES


def autocast(argument: Any, request: Request | None = None) -> Any:
    """Cast a tensor as autocast casts the arguments of `linear`. Anything else is left for the checks to name.

    The cast and its gradient keep to the budget in the call's `request`, which is not yet checked.
    """
    if not isinstance(argument, Tensor):
        return argument
    dtype = autocast_dtype(argument)
    if dtype == argument.dtype:
        return argument
    if request is None or argument.is_nested or argument.layout != torch.strided:
        return argument.to(dtype)
    passes = passes_for(argument, requests.unchecked(request))
    if not _keeps_cast_of(argument):
        return passes.cast(argument, dtype)
    casts = _casts_of_this_block()
    key, state = (id(argument), dtype, passes, torch.is_grad_enabled()), (argument.data_ptr(), argument._version)
    if key not in casts or casts[key][0] != state:
        casts[key] = state, argument, passes.cast(argument, dtype)  # the argument is held, so that its id stays its own
    return casts[key][2]


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which `linear` would multiply it."""
    kind = tensor.device.type
    is_cast = tensor.dtype in INPUT_DTYPES and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def _keeps_cast_of(tensor: Tensor) -> bool:
    """As torch does: of a trainable fp32 leaf. But not of a stack of experts, which torch never casts whole."""
    if (
        is_dynamo_compiling()
        or type(tensor) not in PLAIN_TYPES
        or is_transformed()
        or torch._C._is_tracing()
        or _saved_tensors_hooks_get_disabled_error_message() is not None  # marking a block takes such hooks
        or torch.is_inference_mode_enabled()
    ):
        return False
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():  # each replay must read the weight anew
        return False
    is_weight = tensor.requires_grad and tensor.is_leaf and not tensor._is_view() and tensor.dim() <= 2
    return is_weight and tensor.dtype is torch.float32 and torch.is_autocast_cache_enabled()


BLOCK_MARKER = "tilewright::mark_autocast_block"
"""What a profile calls the one empty product on the CPU by which a block is marked."""
_block = threading.local()


def _casts_of_this_block() -> dict[Any, tuple[Any, Tensor, Tensor]]:
    """A dictionary that lives until the outermost autocast block ends.

    Python can neither read autocast's own cache nor hear of its end. So the dictionary hangs on an empty tensor, which
    is cast once, and which that cache alone then keeps alive.
    """
    marker: Any = _block.marker() if hasattr(_block, "marker") else None
    if marker is None:
        unsaved = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.enable_grad(), unsaved:
            marker = torch.empty(0, 0, dtype=torch.float32, device="cpu", requires_grad=True)
            with torch.autocast("cpu", torch.bfloat16), torch.profiler.record_function(BLOCK_MARKER):
                torch.mm(marker, marker)
        marker.casts, _block.marker = {}, weakref.ref(marker)
    return marker.casts
