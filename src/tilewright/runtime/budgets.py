"""The SM budget that encloses a call."""

from __future__ import annotations

import threading
from numbers import Integral
from typing import Any

import torch
from torch._C import _get_obj_in_tls, _is_key_in_tls, _stash_obj_in_tls
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.sym_node import DynamicInt

# The budget is kept twice. Autograd hands torch's own thread-local state to its threads, where checkpointed code runs
# again; but Dynamo can trace only a `threading.local`.
_KEY = "tilewright.sm_budget"


class _Traceable(threading.local):
    def __init__(self) -> None:
        # Dynamo would take a class attribute for a constant.
        self.sms: Any = None
        self.outer: tuple[Any, ...] = ()


_traceable = _Traceable()


class sm_budget:
    """Inside `with sm_budget(n):`, each of this thread's calls uses at most `n` SMs, as does its backward pass.

    Budgets nest, and a call keeps to the least of them and its own `sms`. A CUDA graph keeps the budget that it was
    captured with. Other libraries' kernels are not limited: that takes `partition_sms`.

    Args:
        n: A count of SMs. None, 0 or more than the card has means all.

    Example:
        >>> with sm_budget(16):
        ...     pass  # any code that calls tilewright
    """

    def __init__(self, n: int | None) -> None:
        self._sms = check_sms("sm_budget: n", n)

    def __enter__(self) -> None:
        outer = enclosing()
        _traceable.outer = (*_traceable.outer, outer)
        _set(least(outer, self._sms))

    def __exit__(self, *exception: object) -> None:
        _set(_traceable.outer[-1])
        _traceable.outer = _traceable.outer[:-1]


def _set(sms: Any) -> None:
    if is_dynamo_compiling():
        _traceable.sms = sms
    else:
        # As a plain int, each value would compile the caller's graph again.
        _traceable.sms = None if sms is None else DynamicInt(sms)
        _stash_obj_in_tls(_KEY, sms)


def enclosing() -> int | None:
    if is_dynamo_compiling():
        return _traceable.sms
    return _get_obj_in_tls(_KEY) if _is_key_in_tls(_KEY) else None


def least(first: Any, second: Any) -> Any:
    """Of two limits, either of which may be None or symbolic."""
    if first is None or second is None:
        return second if first is None else first
    return torch.sym_min(first, second)


def check_sms(name: str, sms: Any) -> Any:
    """An integer, perhaps symbolic, or None for no limit."""
    if sms is None:
        return None
    if isinstance(sms, bool) or not isinstance(sms, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name}={sms!r} is not an integer; pass a count of SMs, or None for all")
    if sms < 0:
        raise ValueError(f"{name}={sms} is negative; pass a count of SMs, or None for all")
    return None if sms == 0 else sms if isinstance(sms, torch.SymInt) else int(sms)
