"""Whether torch would run a plain product anyway, judged from its tensors' layouts alone.

Such a product can be torch's own operation, which costs the host less. The layers and the public functions both ask.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_exporting
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.ops import eager, gradients, programs, requests
from tilewright.ops.autocast import autocast_dtype
from tilewright.ops.auxiliary import TorchPasses
from tilewright.ops.call_check import check
from tilewright.planning import choice, dropped_terms, evidence, tuned
from tilewright.planning.work import row_capacity
from tilewright.runtime import cache
from tilewright.spec.call import Call, Epilogue, Operand
from tilewright.spec.plan import Request
from tilewright.spec.problem import TMA_ALIGNMENT, Device, Problem
from tilewright.storage import store

_SAMPLE_ROWS = tuple(4**power for power in range(2, 11))
"""Without a tuning record, these stand for all counts of rows."""


class Form(NamedTuple):
    """All that decides where the products of `x @ weight.T + bias` run.

    A layout is a shape, strides, a dtype and a misalignment.
    """

    x: tuple[Any, ...] | None
    """None stands for every contiguous and aligned input."""
    weight: tuple[Any, ...]
    bias: tuple[Any, ...] | None
    gradients: tuple[bool, bool]
    """Whether the input and the weight need one."""
    place: torch.device
    backend: str


def form_of(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str, step: int) -> Form:
    """`step` is 1, or -1 for a `[K, N]` weight."""
    of_bias = None if bias is None else _layout(bias)
    return Form(_layout(x), _layout(weight, step), of_bias, _gradients(x, weight), weight.device, backend)


def _gradients(x: Tensor, weight: Tensor) -> tuple[bool, bool]:
    return (x.requires_grad, weight.requires_grad) if is_grad_enabled() else (False, False)


def _layout(tensor: Tensor, step: int = 1) -> tuple[Any, ...]:
    """After autocast, whose copy is aligned."""
    dtype = autocast_dtype(tensor)
    misalignment = tensor.data_ptr() % TMA_ALIGNMENT if dtype == tensor.dtype else 0
    return tensor.shape[::step], tensor.stride()[::step], dtype, misalignment


def goes_straight(form: Form) -> bool:
    """Whether torch runs the forward product as `F.linear` would, and no record gives a gradient to our kernels."""
    key = (Form, form, programs.allows_tf32(), store.generation)
    answer = cache.recall(key)
    return cache.remember(key, _decide(form)) if answer is None else answer


def goes_straight_in_graph(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str, step: int) -> bool:
    """The same for a call that is traced. Dynamo guards on all that is read here, but not on symbolic rows."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value  # it imports SymPy

    (n, k), strides = (tuple(map(guard_scalar, each))[::step] for each in (weight.shape, weight.stride()))
    dtype, rows = autocast_dtype(weight), x.numel() // max(k, 1)
    # The compiler chooses the input's strides and all addresses.
    of_x = ((guard_scalar(rows), k), (k, 1), dtype, 0) if has_static_value(rows) else None
    of_bias = None if bias is None else ((n,), (1,), autocast_dtype(bias), 0)
    layouts = (of_x, ((n, k), strides, dtype, 0), of_bias)
    # An exported program may be trained, whatever the mode in which it was exported.
    for_x, for_weight = (True, weight.requires_grad) if is_exporting() else _gradients(x, weight)
    if of_x is None and for_weight and _are_all_summed(rows):
        for_weight = False  # for any rows, it has no other bearing
    return _constant_answer(store.generation, *layouts, (for_x, for_weight), weight.device, backend)


def _are_all_summed(rows: Any) -> bool:
    """Whether cuBLAS sums every row into a 16-bit weight's gradient, at every value of this symbolic count."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    step = dropped_terms.STEP_BYTES // 2
    return statically_known_true(rows % step == 0) or statically_known_true(
        rows <= 2 * dropped_terms.LEAST_STEPS * step
    )


def _constant_answer(generation: int, *fields: Any) -> bool:
    """Dynamo calls it while it traces. `generation` is there for its guard, so that a new record reaches the graph."""
    return goes_straight(Form(*fields))


# As `torch.compiler.assume_constant_result` does, which would import the compiler.
_constant_answer._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _decide(form: Form) -> bool:
    card, request = settled(form)
    (n, k), _, dtype, _ = form.weight
    if form.x is None:
        sizes = {row_capacity(n), row_capacity(k)}
        if form.backend == "auto" and any(sizes <= each for each in _tuned_sizes(card, store.generation)):
            return False
        if dropped_terms.layer_may_lose_terms(None, n, k, dtype, card, trained=form.gradients[1]):
            return False
        return all(_decide(form._replace(x=((rows, k), (k, 1), dtype, 0))) for rows in _SAMPLE_ROWS)
    try:
        forward, *backward = problems_of(form, card)
    except (TypeError, ValueError):  # `tw.linear` names the fault
        return False
    if any(dropped_terms.may_lose_terms(problem, card) for problem in backward):
        return False
    # Where torch runs the forward product, all three matrices are aligned for the backward ones too. So nothing
    # else but a record takes those from it.
    plans = (choice.choose(problem, card, request) for problem in backward)
    return goes_to_torch(forward, card, request) and not any(
        p.source == "tuned" and p.backend != "torch" for p in plans
    )


def grain_of_safe_inputs(form: Form) -> int:
    """The input size at whose multiples cuBLAS sums every row into the weight's gradient; 1 if it always does."""
    (n, k), _, dtype, _ = form.weight
    rows = dropped_terms.grain_of_safe_rows(n, k, dtype, requests.device_of(form.place))
    return 1 if rows == 1 else rows * k


def goes_to_torch(problem: Problem, card: Device, request: Request) -> bool:
    """Whether `auto` runs this product on torch, and `F.linear` keeps the error bound there."""
    if choice.choose(problem, card, request).backend != "torch":
        return False
    return evidence.fits_library(problem, card) if card.is_gpu else problem.epilogue.bias in (None, problem.dtype)


@functools.lru_cache(maxsize=8)
def _tuned_sizes(card: Device, generation: int) -> Sequence[set[int]]:
    """M, N and K, as capacities, of each product that a record gives to our kernels on the whole card."""
    shapes = (shape for shape in tuned.won_by_kernels(card) if shape.sms is None)
    return [set(map(row_capacity, (shape.m, shape.n, shape.k))) for shape in shapes]


def settled(form: Form) -> tuple[Device, Request]:
    """The card, and the request outside any budget."""
    has_obstacle = form.place.type == "cuda" and requests.obstacle_to_kernels(form.place) is not None
    return requests.device_of(form.place), Request(backend="torch" if has_obstacle else form.backend)


def problems_of(form: Form, card: Device) -> list[Problem]:
    """The forward product, and then the backward ones that are needed. No mode sees the meta tensors of this."""
    problems = []

    def multiply(call: Call) -> Tensor:
        checked = check(call)
        eager.note_dense(call, card, Request(backend=form.backend), form.place)
        problems.append(eager.dense_operands(call, checked, card).problem)
        return torch.empty(checked.shape, dtype=checked.dtype, device="meta")

    with _disable_current_modes(), torch._C.DisableTorchFunction():
        assert form.x is not None
        x, weight, bias = _stand_in(*form.x), _stand_in(*form.weight), _stand_in(*form.bias) if form.bias else None
        x = x[None] if x.dim() == 1 else x
        grad = multiply(Call(Operand(x), Operand(weight, None, True), Epilogue(bias)))
        metas = [
            gradients.meta_of(each) if need else None for each, need in zip((x, weight), form.gradients, strict=True)
        ]
        gradients.DenseProducts(multiply, TorchPasses(False), 1.0, Request()).of(x, weight, True, grad, *metas)
    return problems


def _stand_in(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, misalignment: int) -> Tensor:
    offset = misalignment // dtype.itemsize
    span = 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(offset + span, dtype=dtype, device="meta").as_strided(shape, strides, offset)
