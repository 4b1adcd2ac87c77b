"""The short ways of a plain product, which has no tensors but `a`, `b`, a bias and bounds, and default factors.

An eager one is repeated, with or without autograd. A compiled one that needs no gradient is torch's own operation, or
an operator with few arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled

from tilewright.ops import eager, flops, forms, gradients, handover, operators, programs, repeats
from tilewright.ops.autocast import autocast
from tilewright.ops.bypass import PLAIN_TYPES, is_transformed
from tilewright.ops.call_check import check
from tilewright.ops.registration import define, define_composite, needed_gradients
from tilewright.runtime import budgets, partitions, recording
from tilewright.spec.call import Call, Epilogue, Operand
from tilewright.spec.plan import Request
from tilewright.spec.problem import BACKENDS, INPUT_DTYPES, TMA_ALIGNMENT


def repeater(call: Call, result: Tensor) -> Callable[..., Tensor] | None:
    """A function that repeats a call which has just run, and is recorded by autograd if that call was."""
    prepared, rows = eager.prepare(call)
    run = repeats.product(call, prepared, rows, result)
    if run is None or not result.requires_grad:
        return run
    if prepared.checked.activation is not None or min(call.a.values.dim(), call.b.values.dim()) < 2:
        return None
    forward = result.grad_fn.forward_call  # type: ignore[union-attr]
    recorded = _Recorder(run, forward)
    if run is prepared.on_library and call.request == forward.request == Request(backend=call.request.backend):
        return handover.Handover(call, run, recorded.record, operators.multiply).record
    return recorded.record


class _Recorder:
    """Repeats a call that needs gradients, on an autograd node of ours."""

    def __init__(self, run: Callable[..., Tensor], forward: gradients.ForwardCall) -> None:
        self.run, self.forward = run, forward
        self.hides_leaves = False
        """Whether `autograd.grad` has asked for a leaf's gradient. torch tells that only by an exception from C++,
        which takes longer than the rest of the backward pass. An alias of the leaf can be asked about without one."""

    def record(self, a: Tensor, b: Tensor, bias: Tensor | None, bounds: Tensor | None = None) -> Tensor:
        inputs: Any = (a, b) if bias is None else (a, b, bias)
        if self.hides_leaves:
            inputs = [each[...] if each.is_leaf and each.requires_grad else each for each in inputs]
        return _apply_repeated((self, a, b, bias, bounds), *inputs)

    def note_leaf(self) -> None:
        self.hides_leaves = True


class _Repeated(torch.autograd.Function):
    """Its inputs give only the edges of the graph. It runs on the tensors among `arguments`, and saves those."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *inputs: Tensor) -> Tensor:
        recorder, a, b, bias, bounds = arguments
        ctx.recorder = recorder
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*gradients.tensors_to_save(recorder.forward, a, b, bias, None, bounds))
        return recorder.run(a, b, bias) if bounds is None else recorder.run(a, b, bias, bounds)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        recorder = ctx.recorder
        needed = needed_gradients(ctx, recorder.note_leaf)[1:]
        return (None, *gradients.backward(operators.multiply, recorder.forward, ctx.saved_tensors, needed, grad))


_apply_repeated: Any = super(torch.autograd.Function, _Repeated).apply


def in_graph(options: tuple[Any, ...], a: Any, b: Any, bias: Any, alpha: Any, beta: Any) -> Tensor | None:
    """The result of a traced call with no keyword but `backend`. None if it must go the long way, as a wrong one must.

    `options` are the function's name, the backend, the schedule and any others. Dynamo guards on every function and
    constant that it meets, on each run. So this meets few.
    """
    name, backend, schedule, *others = options
    if others or not isinstance(schedule, str) or schedule != "auto" or backend not in BACKENDS:
        return None
    if not (type(alpha) is type(beta) is float and alpha == beta == 1):  # they may be symbolic, and have no identity
        return None
    if budgets.enclosing() is not None or budgets._is_exporting() or is_transformed():
        return None
    is_transposed = name == "linear"
    for each in (a, b) if bias is None else (a, b, bias):
        if type(each) not in PLAIN_TYPES or each.is_nested or each.layout != torch.strided:
            return None
        if each.device != a.device or (each.requires_grad and is_grad_enabled()):
            return None
    if a.dim() < 2 or b.dim() != 2 or a.shape[-1] != b.shape[is_transposed]:
        return None
    if _is_any_autocast_enabled():
        a, b, bias = (autocast(each, Request(backend=backend)) for each in (a, b, bias))
    if a.dtype not in INPUT_DTYPES or a.dtype != b.dtype:
        return None
    if bias is not None and (bias.dtype != a.dtype or bias.dim() != 1 or bias.shape[0] != b.shape[not is_transposed]):
        return None
    goes_straight = backend in ("auto", "torch") and _goes_straight(a, b, bias, backend, 1 if is_transposed else -1)
    return (_linear_if_aligned if goes_straight else _matmul_plain)(a, b, bias, is_transposed, backend)


def _goes_straight(a: Tensor, b: Tensor, bias: Tensor | None, backend: str, step: int) -> bool:
    if not eager._has_library(a.device) or partitions.ever_made:
        return False
    if recording.active is not None or len(programs.shape_logs) > 0:  # only our operator can report from a graph
        return False
    if bias is not None and a.dtype.itemsize == 2:  # Inductor may round the product before it adds the bias
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # it imports SymPy

    is_static = all(has_static_value(each) for each in (*b.shape, *b.stride()))
    return is_static and forms.goes_straight_in_graph(a, b, bias, backend, step)


def _run_if_aligned(a: Tensor, b: Tensor, bias: Tensor | None, is_transposed: bool, backend: str) -> Tensor:
    """Dynamo cannot ask where a view begins, and what traces its graph can."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    starts = (each.storage_offset() * each.itemsize % TMA_ALIGNMENT for each in (a, b, bias) if each is not None)
    if a.is_contiguous() and all(statically_known_true(start == 0) for start in starts):
        return F.linear(a, b if is_transposed else b.mT, bias)
    return _matmul_plain(a, b, bias, is_transposed, backend)


def _call_of(a: Tensor, b: Tensor, bias: Tensor | None, is_transposed: bool, backend: str) -> Call:
    return Call(Operand(a), Operand(b, None, is_transposed), Epilogue(bias), Request(backend=backend))


def _run(a: Tensor, b: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    repeat = repeats.find(options, a, b, bias)
    if repeat.run is not None:
        return repeat.run(a, b, bias)
    call = _call_of(a, b, bias, *options)
    result = eager.run(call)
    if repeat.is_new:
        repeat.learn(repeats.product(call, *eager.prepare(call), result))
    return result


_ARGUMENTS = "Tensor a, Tensor b, Tensor? bias, bool transposed, str backend"
_linear_if_aligned = define_composite(f"linear_if_aligned({_ARGUMENTS}) -> Tensor", _run_if_aligned)
_matmul_plain = define(
    f"matmul_plain({_ARGUMENTS}) -> Tensor",
    _run,
    lambda a, *rest: a.new_empty(check(_call_of(a, *rest)).shape),
    lambda *arguments: operators.run(_call_of(*arguments), True)[0],  # a loop's carry may come to need a gradient
    multiply_adds=lambda *arguments: flops.multiply_adds_of(_call_of(*arguments)),
)
