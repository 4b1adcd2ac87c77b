"""The short way through a plain product, or a backward pass, that this thread has run before.

Building a `Call`, its key and its views costs the host more than a launch. So the first run on tensors of some exact
layouts goes the long way, with all its checks, and leaves a function that only allocates and launches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled, _is_torch_function_mode_enabled, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tilewright.ops import eager, group_bounds
from tilewright.ops.bypass import DISPATCHER, guard_of, watcher_of
from tilewright.ops.programs import allows_tf32
from tilewright.runtime import budgets, cache, partitions, recording
from tilewright.runtime.launch import NO_FACTORS
from tilewright.spec.call import Call
from tilewright.spec.quantized import Quantized
from tilewright.storage import store

Multiply = Callable[[Call], Tensor]
"""Runs a product so that autograd records it."""
Gradients = Sequence[Tensor | None]

_MOST_OF_ONE_SHAPE = 8
_MOST_AT_FIRST_SIGHT = 256
"""A thread with more shapes than this probably has sizes that vary, so a new shape must come twice to get a repeat.

Making one doubles the host's time for that call, and leaves two dozen objects that hasten a full garbage collection.
"""


class Repeat:
    """The cached fast path of the calls that have the same options, layouts and budget."""

    __slots__ = ("guards", "is_new", "run")

    def __init__(self, guards: tuple[Any, ...] = ()) -> None:
        self.guards = guards
        """One for each argument of `find`; then the probe for the stream's partition, and what that found."""
        self.is_new = bool(guards)
        self.run: Callable[..., Any] | None = None
        """Takes the tensors that `find` took. With None, these calls go the long way."""

    def learn(self, run: Callable[..., Any] | None) -> None:
        self.is_new, self.run = False, run


NEVER = Repeat()


def find(options: tuple[Any, ...], a: Any, b: Any, extra: Any, bounds: Any = None) -> Repeat:
    """The repeat for up to three tensors of a forward or a backward pass, and its bounds. Nothing is checked yet.

    `options` has all else that the call depends on. What is global must be looked at here and in `eager.key_of` alike.
    """
    if is_dynamo_compiling() or _is_torch_function_mode_enabled() or _len_torch_dispatch_stack():
        return NEVER
    if forward_ad._current_level >= 0 or recording.active is not None or type(b) is Quantized:
        return NEVER
    if bounds is not None and not group_bounds.stays_on_device(bounds):
        return NEVER
    try:
        budget, tf32 = budgets.enclosing() if budgets.ever_entered else None, a.dtype is torch.float32 and allows_tf32()
        # A nested tensor has no shape, and must not reach a guard, which would end the process.
        shapes = a.shape, b is None or b.shape, extra is None or extra.shape, bounds is None or bounds.shape
        key = (options, shapes, is_grad_enabled(), tf32, budget, store.generation)
        known = cache.own.repeats.get(key, ())
    except (TypeError, AttributeError, RuntimeError):  # the long way names the argument at fault
        return NEVER
    for repeat in known:
        is_a, is_b, is_extra, is_bounds, probe, partition = repeat.guards
        if (
            is_a(a)
            and (b is None or is_b(b))
            and (extra is None or is_extra(extra))
            and (bounds is None or is_bounds(bounds))
            and probe() == partition
        ):
            return repeat
    if watcher_of((a, b, extra, bounds)) == DISPATCHER or _is_any_autocast_enabled():
        return NEVER
    if not (known or _deserves_repeat(key)):
        return NEVER
    probe = partitions.probe_of(a.device)
    repeat = Repeat((*[each is None or guard_of(each) for each in (a, b, extra, bounds)], probe, probe()))
    cache.remember(key, (repeat, *known)[:_MOST_OF_ONE_SHAPE], cache.own.repeats)
    return repeat


def _deserves_repeat(key: tuple[Any, ...]) -> bool:
    """Whether a key that has no repeat should get one now. If not, it is marked, and gets one next time."""
    # The garbage collector does not track an integer, and a collision only makes a repeat sooner.
    mark, repeats = hash(key), cache.own.repeats
    if repeats.pop(mark, False) or len(repeats) < _MOST_AT_FIRST_SIGHT:
        return True
    cache.remember(mark, True, repeats)
    return False


def product(call: Call, prepared: eager.Prepared, rows: int, result: Tensor) -> Callable[..., Tensor] | None:
    """A function that repeats a call which has just run, and has no tensors but `a`, `b`, a bias and bounds.

    If our kernels run the call, they read only the tensors' addresses, and the function's result lies as `result` does.
    """
    program, groups = prepared.program, prepared.checked.groups
    if program is None or call.epilogue.alpha != 1 or (groups is not None and groups.layout == "columns"):
        return prepared.on_library
    shape, strides, dtype, length = tuple(result.shape), result.stride(), result.dtype, rows or prepared.length

    def launch(a: Tensor, b: Tensor, bias: Tensor | None, bounds: Tensor | None = None) -> Tensor:
        out = program.allocate(shape, strides, dtype)
        buffers = (a, b, bias, None, out)
        program(buffers if bounds is None else (*buffers, None, None, None, bounds), length, NO_FACTORS)
        return out

    return launch


def learn_gradients(
    repeat: Repeat, tensors: Sequence[Any], compute: Callable[[Multiply], Gradients], multiply: Multiply
) -> Gradients:
    """Return `compute(multiply)`. It can be repeated if each gradient is a view of a product of views of `tensors`.

    Those are what `find` took. Other work shows by making a tensor at another address, so it must not be in place.
    """
    if not repeat.is_new:
        return compute(multiply)
    made: dict[int, tuple[Call, Tensor]] = {}

    def noting(call: Call) -> Tensor:
        result = multiply(call)
        made[result.data_ptr()] = call, result
        return result

    grads = compute(noting)
    steps = [None if grad is None else _step(tensors, made.get(grad.data_ptr()), grad) for grad in grads]
    is_whole = all(step or grad is None for step, grad in zip(steps, grads, strict=True))
    repeat.learn((lambda *tensors: [step and step(tensors) for step in steps]) if is_whole else None)
    return grads


def _step(tensors: Sequence[Any], made: tuple[Call, Tensor] | None, grad: Tensor) -> Callable[..., Tensor] | None:
    """A function that computes this gradient from later `tensors` of the same layouts; None if one product cannot."""
    if made is None or not 0 < grad.numel() == made[1].numel():
        return None
    call, result = made
    sources = [
        [at for at, each in enumerate(tensors) if each is not None and each.data_ptr() == operand.data_ptr() != 0]
        for operand in (call.a.values, call.b.values)
    ]
    prepared, rows = eager.prepare(call)
    run = product(call, prepared, rows, grad)
    if run is None or any(len(each) != 1 for each in sources):
        return None
    (left,), (right,) = sources
    if prepared.program is not None:
        return lambda tensors: run(tensors[left], tensors[right], None, tensors[3])
    as_left, as_right = _viewer(tensors[left], call.a.values), _viewer(tensors[right], call.b.values)
    as_grad = _viewer(result, grad)
    return lambda tensors: as_grad(run(as_left(tensors[left]), as_right(tensors[right]), None))


def _viewer(source: Tensor, view: Tensor) -> Callable[[Tensor], Tensor]:
    shape, strides = tuple(view.shape), view.stride()
    return (lambda each: each) if view is source else lambda each: each.as_strided(shape, strides)
