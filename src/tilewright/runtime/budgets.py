"""The SM budget that encloses a call."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeVar, cast

import torch
from torch._C import _get_obj_in_tls, _is_key_in_tls, _stash_obj_in_tls
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx.experimental.sym_node import DynamicInt

from tilewright.runtime.checkpoints import wrap_recomputations
from tilewright.spec.plan import Request

# The budget is kept twice. Autograd hands torch's own thread-local state to its threads, where checkpointed code runs
# again; but Dynamo can trace only a `threading.local`.
_KEY = "tilewright.sm_budget"
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _OwnThread(threading.local):
    def __init__(self) -> None:
        self.open: list[int] = []
        """The limits of the blocks that are open. Coroutines and generators may leave them in any order."""
        self.inherited: int | None = None
        self.opened_in_backward = 0
        """How many of the open blocks a backward pass has entered, as it does when it repeats a checkpoint."""
        # Dynamo reads these two. It would take a class attribute for a constant.
        self.constant: Any = None
        self.symbolic: Any = None


_own = _OwnThread()
ever_entered = False
"""Until then, in any thread, a call need not look for a budget."""
of_process: dict[str, Request] = {}
"""The keywords of `tw.enable`, if it was given any, by the type of device that they hold for."""


class sm_budget:
    """Inside `with sm_budget(n):`, each of this thread's calls uses at most `n` SMs, as does its backward pass.

    So do the calls that `torch.utils.checkpoint` repeats, wherever `backward` is called.

    Budgets nest, and a call keeps to the least of them and its own `sms`. A CUDA graph keeps the budget that it was
    captured with. Other libraries' kernels are not limited: that takes `partition_sms`. It also decorates a function.

    Args:
        n: A count of SMs. None, 0 or more than the card has means all.

    Example:
        >>> with sm_budget(16):
        ...     pass  # any code that calls tilewright
    """

    def __init__(self, n: int | None) -> None:
        self._sms: Any = check_sms("sm_budget: n", n)
        self._outer: Any = None

    def __enter__(self) -> None:
        if is_dynamo_compiling():
            self._outer = enclosing()
            _set_traced(least(self._outer, self._sms))
        elif self._sms is not None:
            if not _own.open:
                _own.inherited = enclosing()
            _own.open.append(self._sms)
            _own.opened_in_backward += _is_in_backward()
            _publish()

    def __exit__(self, *exception: object) -> None:
        if is_dynamo_compiling():
            _set_traced(self._outer)
        elif self._sms is not None:
            if self._sms not in _own.open:
                raise RuntimeError(
                    f"sm_budget({self._sms}) ends in another thread than it began in, which stays limited; "
                    "do not hold it across a yield or an await"
                )
            _own.open.remove(self._sms)
            _own.opened_in_backward -= _is_in_backward()
            _publish()

    def __call__(self, function: _Function) -> _Function:
        kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if any(is_kind(function) for is_kind in kinds):
            raise TypeError(f"sm_budget would end before {function.__name__} runs; use `with` round the calls in it")

        @functools.wraps(function)
        def limited(*arguments: Any, **keywords: Any) -> Any:
            with sm_budget(self._sms):
                return function(*arguments, **keywords)

        return cast(_Function, limited)


def enclosing() -> int | None:
    if is_dynamo_compiling():
        return _own.constant if _is_exporting() else _own.symbolic
    return _get_obj_in_tls(_KEY) if _is_key_in_tls(_KEY) else None


def of_forward() -> int | None:
    """`enclosing()` for an eager call, but None where a checkpoint is repeated under a budget that it first lacked."""
    is_repeated = _is_in_backward() and torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return None if is_repeated and not _own.opened_in_backward else enclosing()


def limits(place: torch.device) -> bool:
    """Whether the enclosing budget is less than this device has."""
    sms = enclosing()
    return (
        sms is not None and place.type == "cuda" and sms < torch.cuda.get_device_properties(place).multi_processor_count
    )


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_exporting() -> bool:
    """The Dynamo of torch 2.11 takes `is_exporting()` for true under `torch.compile` too."""
    return is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def _publish() -> None:
    global ever_entered
    ever_entered = True
    wrap_recomputations(_within_enclosing)
    sms = _own.constant = min(_own.open, default=None)
    # As a plain int, each value would compile the caller's graph again. An exported one takes no such input.
    _own.symbolic = None if sms is None else DynamicInt(sms)
    _stash_obj_in_tls(_KEY, least(_own.inherited, sms))


def _within_enclosing(function: _Function) -> _Function:
    """`function`, limited by the budget that is open now."""
    sms = enclosing()
    return function if sms is None else sm_budget(sms)(function)


def _set_traced(sms: Any) -> None:
    if _is_exporting():
        _own.constant = sms
    else:
        _own.symbolic = sms


def least(first: Any, second: Any) -> Any:
    """Of two limits, either of which may be None or symbolic."""
    if first is None or second is None:
        return second if first is None else first
    # Dynamo keeps `min` symbolic by itself, and refuses `sym_min` of two constants.
    return min(first, second) if is_dynamo_compiling() else torch.sym_min(first, second)


def check_sms(name: str, sms: Any) -> Any:
    """An integer, perhaps symbolic, or None for no limit."""
    if sms is None:
        return None
    if isinstance(sms, bool) or not isinstance(sms, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name}={sms!r} is not an integer; pass a count of SMs, or None for all")
    if sms < 0:
        raise ValueError(f"{name}={sms} is negative; pass a count of SMs, or None for all")
    return None if sms == 0 else sms if isinstance(sms, torch.SymInt) else int(sms)
