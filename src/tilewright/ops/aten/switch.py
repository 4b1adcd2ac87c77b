"""`enable` and `disable`, which put our kernels beneath torch's operators and take them away again."""

from __future__ import annotations

import threading
import warnings

import torch

from tilewright.ops import requests
from tilewright.ops.aten import calls, routing
from tilewright.ops.checks import check_request
from tilewright.runtime import budgets
from tilewright.spec.plan import Request
from tilewright.storage import store

_library: torch.library.Library | None = None
_lock = threading.RLock()


def enable(*, sms: int | None = None, batch_invariant: bool = False) -> None:
    """Make torch's own products on GPUs run our kernels wherever `backend="auto"` would, until `disable`.

    It replaces `mm`, `addmm`, `bmm`, `baddbmm`, `_grouped_mm` and `_scaled_mm` for the whole process, beneath autograd,
    DTensor and Inductor. So `F.linear`, `einsum` and compiled models need no change. Results keep torch's dtypes and
    strides, and wrong calls get torch's errors. A second call replaces the first one's keywords. Call it while no other
    thread multiplies. Without a GPU it warns, and does nothing.

    Args:
        sms: Every product of the process uses at most this many SMs: torch's and ours, in all threads, and backward.
        batch_invariant: Likewise, a row's bits do not depend on the other rows. Under either keyword, a product that
            our kernels do not take, such as one in float64, raises a RuntimeError.

    Raises:
        TypeError, ValueError: For a wrong argument, or for a keyword where our kernels cannot run on the GPU.
    """
    limits = check_request(Request(sms, batch_invariant=batch_invariant), torch.device("meta"))
    if not torch.cuda.is_available():
        warnings.warn("tw.enable does nothing, as torch finds no GPU", stacklevel=2)
    elif (obstacle := requests.obstacle_to_kernels(torch.device("cuda"))) is None:
        replace_kernels("cuda", limits)
    elif limits == Request():
        warnings.warn(f"tw.enable does nothing, as our kernels cannot run: {obstacle}", stacklevel=2)
    else:
        raise ValueError(f"tw.enable(sms={sms}, batch_invariant={batch_invariant}) cannot hold: {obstacle}")


def disable() -> None:
    """Give torch its own products back, and lift the keywords of `enable`. Captured CUDA graphs keep their kernels."""
    global _library
    with _lock:
        if _library is not None:
            _library._destroy()
            _library = None
        if budgets.of_process:
            budgets.of_process.clear()
            store.plan_afresh()


def replace_kernels(device_type: str, limits: Request) -> None:
    """`enable`, for tensors on devices of this type."""
    global _library
    key, is_limited = device_type.upper(), limits != Request()
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        disable()
        _library = torch.library.Library("aten", "IMPL")
        for name, translate in (calls.ALL if is_limited else calls.USUAL).items():
            if _has_kernel(name, key):
                _library.impl(name, routing.kernel_for(name, translate, key), key, allow_override=True)
        if is_limited:
            budgets.of_process[device_type] = limits
            store.plan_afresh()  # every prepared call has its generation in its key


def _has_kernel(name: str, key: str) -> bool:
    packet, _, overload = name.partition(".")
    exists = hasattr(getattr(torch.ops.aten, packet, None), overload or "default")
    return exists and torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", key)
