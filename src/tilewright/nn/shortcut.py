"""Decide whether a layer is plain `F.linear`, as it is wherever `auto` would give its products to torch.

That spares the host the way through `tw.linear`, and every tool that knows torch's own operations sees them. A
checkpoint must save the same tensors when it runs again, so the answer does not depend on who watches an eager call.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.ops import eager, gradients, programs, requests
from tilewright.ops.autocast import autocast_dtype
from tilewright.ops.auxiliary import TorchPasses
from tilewright.ops.bypass import PLAIN_TYPES, is_transformed
from tilewright.ops.call_check import check
from tilewright.planning import choice, evidence, tuned
from tilewright.planning.work import row_capacity
from tilewright.runtime import budgets, cache, partitions, recording
from tilewright.runtime.devices import prepare_cublas
from tilewright.spec.call import Call, Epilogue, Operand
from tilewright.spec.plan import Request
from tilewright.spec.problem import TMA_ALIGNMENT, Device, Problem
from tilewright.storage import store

_FEW_AND_MANY_ROWS = (16, 1024)
"""Without a tuning record, `auto` tells no more kinds of row count apart."""


class Layer(NamedTuple):
    """One call of a layer that has no keyword but a `backend` of `auto` or `torch`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    backend: str
    step: int
    """1, or -1 for a `[K, N]` weight. A view that turned it would be one more operation for a dispatch mode to see."""


class Form(NamedTuple):
    """All that decides where a layer's products run. A layout is a shape, strides, a dtype and a misalignment."""

    x: tuple[Any, ...] | None
    """None stands for every contiguous and aligned input."""
    weight: tuple[Any, ...]
    bias: tuple[Any, ...] | None
    gradients: tuple[bool, bool]
    """Whether the input and the weight need one."""
    place: torch.device
    backend: str


class Memory:
    """What lets a layer that was `F.linear` see in a few questions that it still is.

    Eager decoding waits for the host. Inside a model the processor's caches are cold, and each question to torch costs
    about half a microsecond. Time a change there, and not in a tight loop.
    """

    __slots__ = ("known",)

    def __init__(self) -> None:
        self.known: tuple[Any, ...] = (None, None, None, None)
        """The weight's address, the records' generation, the precision, and the input's bytes if the answer is only
        for that many, without gradients. It is one tuple, so that no thread sees half of a change."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer has other weights."""
        return Memory, ()

    def covers(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """Within one layer, the weight's address stands for its dtype, device and sizes."""
        address, generation, precision, size = self.known
        try:
            return (
                generation == store.generation  # `record_shapes` changes it too
                and type(x) is Tensor
                and weight.data_ptr() == address
                and x.is_contiguous()
                and not x.data_ptr() % 16
                and (bias is None or x.dim() > 1)
                and (size is None or (size == x.nbytes and not is_grad_enabled()))
                and (precision is None or precision == _precision(weight))
                and recording.active is None
                and not (budgets.ever_entered and (is_grad_enabled() or budgets.enclosing() is not None))
                and not (partitions.ever_made and _is_partitioned(x))
            )
        except RuntimeError:  # sparse and batched tensors cannot say
            return False


def applies(layer: Layer, memory: Memory | None) -> bool:
    """Whether this call, on tensors that `tw.linear` takes, should be `F.linear`."""
    x, weight, bias, _, _ = layer
    if weight.dim() != 2 or autocast_dtype(x) != autocast_dtype(weight):
        return False
    if is_dynamo_compiling() or type(x) not in PLAIN_TYPES or is_transformed():
        return _applies_in_graph(layer)
    if type(weight) not in (Parameter, Tensor) or budgets.of_forward() is not None or _is_partitioned(x):
        return False
    # On other inputs `F.linear` rounds the product, and then its sum with the bias.
    if not (bias is None or x.dim() == 2 or (x.dim() > 2 and x.is_contiguous() and bias.is_contiguous())):
        return False
    form = _eager_form(layer)
    is_usual = x.is_contiguous() and not x.data_ptr() % 16
    at_any_rows = is_usual and _answer(Form(None, form.weight, form.bias, (False, False), form.place, form.backend))
    answer = at_any_rows or _answer(form)
    if answer:
        prepare_cublas(form.place)
    if answer and is_usual and memory is not None and not programs.shape_logs:
        memory.known = weight.data_ptr(), store.generation, _precision(weight), None if at_any_rows else x.nbytes
    return answer


def report(layer: Layer, result: Tensor) -> None:
    """Do for an eager `F.linear` what `tw.linear` does round a product that it hands to torch, in both passes."""
    x = layer.x
    if is_dynamo_compiling() or type(x) not in PLAIN_TYPES or is_transformed():
        return
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    if not (is_captured or recording.active is not None or programs.shape_logs or budgets.ever_entered):
        return
    form = _eager_form(layer)
    _report_products(form, is_backward=False)
    # Writing to a view gives it a new node, so the hook goes on that of its base.
    node = (result if result._base is None else result._base).grad_fn
    if node is not None:
        node.register_prehook(lambda grads: _report_products(form, is_backward=True))


def _report_products(form: Form, is_backward: bool) -> None:
    prepare_cublas(form.place)  # autograd's thread has a handle of its own
    for _ in range(sum(form.gradients) if is_backward else 1):
        recording.count_torch_product()
    if programs.shape_logs:
        card, request = _settled(form)
        forward, *backward = _problems(form, card)
        for problem in backward if is_backward else [forward]:
            programs.note_product(problem, request)
    if is_backward and budgets.limits(form.place):
        warnings.warn(
            "tw.sm_budget round backward() does not limit a layer that ran as F.linear; "
            "enter a budget round the forward pass too, which may be of all the card's SMs",
            stacklevel=1,
        )


def _applies_in_graph(layer: Layer) -> bool:
    """For a call that is traced or transformed. Dynamo guards on all that is read here, but not on symbolic rows."""
    if budgets.enclosing() is not None or partitions.is_inside_block():
        return False
    if recording.active is not None or len(programs.shape_logs) > 0:  # only our operator can report from a graph
        return False
    if is_transformed():
        return True
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value  # it imports SymPy

    x, weight, bias, backend, step = layer
    (n, k), strides = (tuple(map(guard_scalar, each))[::step] for each in (weight.shape, weight.stride()))
    dtype, rows = autocast_dtype(weight), x.numel() // max(k, 1)
    # The compiler chooses the input's strides and all addresses.
    of_x = ((guard_scalar(rows), k), (k, 1), dtype, 0) if has_static_value(rows) else None
    of_bias = None if bias is None else ((n,), (1,), autocast_dtype(bias), 0)
    layouts = (of_x, ((n, k), strides, dtype, 0), of_bias)
    return _constant_answer(store.generation, *layouts, _gradients(x, weight), weight.device, backend)


def _constant_answer(generation: int, *fields: Any) -> bool:
    """Dynamo calls it while it traces. `generation` is there for its guard, so that a new record reaches the graph."""
    return _answer(Form(*fields))


# As `torch.compiler.assume_constant_result` does, which would import the compiler.
_constant_answer._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_partitioned(x: Tensor) -> bool:
    """Asking the driver is slow, so a stream counts only once `partition_sms` has made one."""
    return partitions.ever_made and (partitions.is_inside_block() or partitions.probe_of(x.device)() is not None)


def _precision(weight: Tensor) -> object:
    """The settings that decide how a weight is multiplied. None for 16 bits, which autocast leaves at 16."""
    if weight.dtype is not torch.float32:
        return None
    return _is_any_autocast_enabled() and autocast_dtype(weight), programs.allows_tf32()


def _gradients(x: Tensor, weight: Tensor) -> tuple[bool, bool]:
    return (x.requires_grad, weight.requires_grad) if is_grad_enabled() else (False, False)


def _eager_form(layer: Layer) -> Form:
    x, weight, bias, backend, step = layer
    of_bias = None if bias is None else _layout(bias)
    return Form(_layout(x), _layout(weight, step), of_bias, _gradients(x, weight), weight.device, backend)


def _layout(tensor: Tensor, step: int = 1) -> tuple[Any, ...]:
    """After autocast, whose copy is aligned."""
    dtype = autocast_dtype(tensor)
    misalignment = tensor.data_ptr() % TMA_ALIGNMENT if dtype == tensor.dtype else 0
    return tensor.shape[::step], tensor.stride()[::step], dtype, misalignment


def _answer(form: Form) -> bool:
    key = (Form, form, programs.allows_tf32(), store.generation)
    answer = cache.recall(key)
    return cache.remember(key, _decide(form)) if answer is None else answer


def _decide(form: Form) -> bool:
    card, request = _settled(form)
    (n, k), _, dtype, _ = form.weight
    if form.x is None:
        sizes = {row_capacity(n), row_capacity(k)}
        if form.backend == "auto" and any(sizes <= each for each in _tuned_sizes(card, store.generation)):
            return False
        return all(_decide(form._replace(x=((rows, k), (k, 1), dtype, 0))) for rows in _FEW_AND_MANY_ROWS)
    try:
        forward, *backward = _problems(form, card)
    except (TypeError, ValueError):  # `tw.linear` names the fault
        return False
    # Where torch runs the forward product, all three matrices are aligned for the backward ones too. So only a record
    # takes those from it, and the route does not change with the parity of the batch.
    plans = (choice.choose(problem, card, request) for problem in backward)
    return goes_to_torch(forward, card, request) and not any(
        p.source == "tuned" and p.backend != "torch" for p in plans
    )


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


def _settled(form: Form) -> tuple[Device, Request]:
    """The card, and the request outside any budget."""
    has_obstacle = form.place.type == "cuda" and requests.obstacle_to_kernels(form.place) is not None
    return requests.device_of(form.place), Request(backend="torch" if has_obstacle else form.backend)


def _problems(form: Form, card: Device) -> list[Problem]:
    """The forward product, and then the backward ones that are needed. No mode sees the meta tensors of this."""
    problems = []

    def multiply(call: Call) -> Tensor:
        checked = check(call)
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
