"""Run a `Call` on real tensors, with no dispatcher and no autograd.

A call is checked, planned and bound once for each key: its shapes, strides, dtypes, alignments and options. After that
it costs one dictionary look-up, one allocation and the launch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd.graph import increment_version

from tilewright.lowering import torch_backend
from tilewright.lowering.coded import with_weight_apart
from tilewright.lowering.operands import DenseCall, Operands, describe
from tilewright.ops import group_bounds, grouped_programs, programs, requests
from tilewright.ops.aliasing import check_outputs
from tilewright.ops.call_check import Checked, check
from tilewright.ops.programs import allows_tf32
from tilewright.planning import choice, evidence, tiles
from tilewright.planning.work import row_capacity
from tilewright.runtime import cache, history, recording
from tilewright.runtime.cache import layout_of
from tilewright.spec.call import Call, Epilogue, Operand, first, is_listed, members
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import Device
from tilewright.spec.quantized import Quantized
from tilewright.spec.scaling import arranged

Runner = Callable[["Prepared", Call, int], Any]
"""Runs a call of one key, given its rows if the key leaves them open."""


class Prepared:
    """What the cache holds for a key. All but `checked` is set by the first call that runs, as that may compile."""

    __slots__ = ("checked", "length", "on_library", "program", "recorded", "runner")

    def __init__(self, checked: Checked) -> None:
        self.checked = checked
        self.runner: Runner = _start_dense if checked.groups is None else _run_grouped
        self.program: Any = None
        """Set if our kernels run these calls, and need no more than the tensors' addresses."""
        self.length = 0
        """What the program takes for rows, if the key does not leave them open."""
        self.on_library: Callable[..., Tensor] | None = None
        """Set if they are one call of torch's vendor library, on just `a`, `b` and the bias."""
        self.recorded: tuple[Any, Any] = (None, None)
        """What autograd last kept of such a call, and what else than the key that depended on."""


def run(call: Call) -> Any:
    """Returns `out`, or the whole result as one new tensor."""
    prepared, rows = prepare(call)
    if call.out is not None or call.preact_out is not None:
        check_outputs(call)
        increment_version([*members(call.out), *members(call.preact_out)])
    return prepared.runner(prepared, call, rows)


def prepare(call: Call) -> tuple[Prepared, int]:
    """The cache's entry for a valid call, and its rows if the key leaves them open; the checked shapes then differ."""
    try:
        key, rows = key_of(call)
        prepared = cache.own.entries.get(key)
    except (TypeError, ValueError, AttributeError, RuntimeError, LookupError):
        check(call)  # names the argument at fault
        raise
    if prepared is None:
        prepared = Prepared(check(call))
        groups, grouping = prepared.checked.groups, call.grouping
        # Pieces are checked against the bounds' values, which a key lacks.
        if groups is None or grouping is None or groups.pieces is None or grouping.bounds is None:
            cache.remember(key, prepared)
    return prepared, rows


def key_of(call: Call) -> tuple[tuple[Any, ...], int]:
    """All that a call's checks, plan and launches depend on; and its rows, if one key serves many counts of them."""
    (a, scale_a, _), (b, scale_b, transposed), epilogue, request, grouping, out, preact_out, fast_accum, comm = call
    bias, activation, c, alpha, beta, dtype = epilogue
    rows, lead = 0, a
    tensors: tuple[Any, ...]
    if grouping is not None:
        lead, (bounds, cumulative, indices, layout, zero_spare) = first(a), grouping
        groups = (_layout_of_indices(bounds), cumulative, _layout_of_indices(indices), layout, zero_spare)
        tensors = (groups, *[None if each is None else _layouts_of(each) for each in (a, b, bias, c, out, preact_out)])
        if scale_a is not None or scale_b is not None:
            tensors += (layout_of(scale_a), layout_of(scale_b))
    elif c is out is preact_out is comm is None and (open_rows := _open_rows(a, scale_a, b, transposed)):
        rows, of_a = open_rows
        tensors = (of_a, layout_of(b), bias is None or layout_of(bias), scale_b is None or layout_of(scale_b))
    else:
        tensors = tuple(map(layout_of, (a, b, bias, c, out, preact_out, scale_a, scale_b)))
    options = (transposed, activation, alpha == 1, beta == 0, dtype, request, fast_accum, comm)
    # 1.0 and True equal 1, but are not valid everywhere that it is.
    types = (type(request[0]), type(request[2]), type(fast_accum), comm and (*map(type, comm),))
    tf32 = lead.dtype is torch.float32 and allows_tf32()
    return (tensors, options, types, tf32, requests.surroundings(lead.device)), rows


def plan_for(call: Call, checked: Checked, device: object) -> Plan:
    """The plan that `run` would follow on `device`, with its reasons."""
    a = first(call.a.values)
    card, request = requests.settle_on(requests.place_of(device, a), checked.request)
    if checked.groups is None:
        return choice.explain(dense_operands(call, checked, card).problem, card, request)
    out = torch.empty(checked.shape, dtype=checked.dtype, device="meta") if call.out is None else call.out
    assert call.grouping is not None
    product = _grouped_product(call, checked, out, group_bounds.host_values(call.grouping.bounds))
    return grouped_programs.plan_for(product, call.epilogue.alpha, card, request)


def dense_operands(call: Call, checked: Checked, card: Device, has_open_rows: bool = False) -> Operands:
    """A checked dense call as the views that kernels take, with the problem that the planner takes."""
    a, b, bias, c, out, preact_out = call.oriented().matrices
    tensors = (a, b, bias, None if call.epilogue.beta == 0 else c, out, preact_out)
    epilogue = (call.epilogue.alpha != 1, checked.activation, checked.shape, checked.dtype)
    scales = arranged(call.scales, a.dim(), b.dim())
    return describe(DenseCall(*tensors, *epilogue, programs.uses_tf32(a.dtype, card), scales), has_open_rows)


def note_dense(call: Call, card: Device, request: Request, place: torch.device) -> None:
    """Keep a checked call's form for `tw.warm_up`. Its rows are M, or K if it lies as a weight's gradient does."""
    (a, b, bias, *results), (scale_a, scale_b, _) = call.matrices, call.scales
    if not (a.dim() > 1 and a.numel() and programs.runs_kernels(place)):
        return
    is_row_major = isinstance(b, Tensor) and b.dim() == 2 and not call.b.transposed and b.stride(1) == 1
    if is_row_major and a.dim() == 2 and a.stride(0) == 1 < a.stride(1):
        a, b = history.along(a, 1), history.along(b, 0)
    else:
        rows, tokens = a.shape[:-1], a.numel() // a.shape[-1]
        a, scale_a, *results = (
            (history.by_token(each, tokens) if b.dim() <= 2 else history.along(each, -2))
            if each is not None and each.shape[:-1] == rows
            else each
            for each in (a, scale_a, *results)
        )
    _, activation, _, alpha, beta, dtype = call.epilogue
    epilogue = Epilogue(None, activation, None, 1.0 if alpha == 1 else 2.0, float(beta != 0), dtype)
    bare = Call(Operand(None), Operand(None, None, call.b.transposed), epilogue, request, fast_accum=call.fast_accum)
    history.note(_bind_dense, bare, card, place, scale_a, scale_b, a, b, bias, *results)


def _bind_dense(bare: Call, card: Device, place: torch.device, scale_a: Any, scale_b: Any, *matrices: Any) -> None:
    call = bare._replace(a=bare.a._replace(scale=scale_a), b=bare.b._replace(scale=scale_b)).with_matrices(*matrices)
    programs.bind_ahead(dense_operands(call, check(call), card, key_of(call)[1] > 0), card, call.request, place)


def _layouts_of(matrices: Any) -> Any:
    return tuple(map(layout_of, matrices)) if isinstance(matrices, (list, tuple)) else layout_of(matrices)


def _layout_of_indices(indices: Any) -> Any:
    return len(indices) if is_listed(indices) else layout_of(indices)


def _open_rows(a: Tensor, scale: Tensor | None, b: Tensor, transposed: bool) -> tuple[int, Any] | None:
    """The rows of `a`, and its part of a key that serves all counts of the same capacity; None if none can."""
    shape, b_shape = a.shape, b.shape
    if len(b_shape) != 2 or len(shape) < 2:
        return None
    depth = b_shape[transposed]
    # The strides of a single row or column say nothing of its layout, and a gate halves two columns to one.
    if not (shape[-1] == depth > 1 and b_shape[not transposed] > 2):
        return None
    if len(shape) == 2:
        rows, (pitch, step) = shape[0], a.stride()
        is_row_major = step == 1
    else:
        rows, pitch, is_row_major = a.numel() // depth, depth, a.is_contiguous()
    if not (is_row_major and 1 < rows < 2**30):
        return None
    if a.dtype is torch.float32 and tiles.may_take_slabs(row_capacity(rows), b_shape[not transposed], depth):
        return None
    of_scale = None if scale is None else layout_of(scale)
    if scale is not None and of_scale and scale.numel() > 1:
        if len(shape) == 2 and scale.shape[0] == rows:
            of_scale = ("a row for each", scale.shape[1:], *of_scale[1:])
        elif scale.shape[:-1] == shape[:-1] and scale.is_contiguous():
            of_scale = ("rows end to end", scale.shape[-1], *of_scale[2:])
        else:
            return None
    return rows, (row_capacity(rows), pitch, a.dtype, a.device, a.data_ptr() % 16, of_scale)


def with_rows(shape: tuple[int, ...], a: Tensor, rows: int) -> tuple[int, ...]:
    """A checked shape, for this call. If its key leaves the rows open, the check may have seen other ones."""
    if not rows:
        return shape
    return (rows, shape[-1]) if a.dim() == 2 else (*a.shape[:-1], shape[-1])


def _start_dense(prepared: Prepared, call: Call, rows: int) -> Tensor:
    place, checked = call.a.values.device, prepared.checked
    checked = checked._replace(shape=with_rows(checked.shape, call.a.values, rows))
    card, request = requests.settle_on(place, checked.request)
    note_dense(call, card, request, place)
    operands = dense_operands(call, checked, card, rows > 0)
    prepared.program, prepared.length = programs.prepare(operands, card, request, place), operands.problem.m
    if prepared.program is not None:
        prepared.runner = _run_on_kernels
        return _run_on_kernels(prepared, call, rows)
    fits_library = _has_library(place) and evidence.fits_library(operands.problem, card)
    prepared.runner = functools.partial(_run_on_torch, fits_library)
    _, b, bias, c, out, _ = call.matrices
    is_plain = operands.problem.eight_bit is None and call.epilogue.alpha == 1 and c is out is None
    has_matrices = b.dim() == 2 and (rows or call.a.values.dim() == 2)
    if fits_library and is_plain and has_matrices and (bias is None or bias.is_contiguous()):
        prepared.on_library = _matmul if not call.b.transposed else F.linear if bias is None else _linear_with_bias
    return prepared.runner(prepared, call, rows)


def _has_library(place: torch.device) -> bool:
    """Whether torch calls a vendor library there. The simulator's card is a GPU, but its tensors are the CPU's."""
    return place.type == "cuda"


def _linear_with_bias(a: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    result = F.linear(a, weight, bias)
    # A batch's result is a view, which autograd would not let its owner write to.
    return result.detach() if a.dim() > 2 else result


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return torch.matmul(a, b) if bias is None else _linear_with_bias(a, b.mT, bias)


def _run_on_kernels(prepared: Prepared, call: Call, rows: int) -> Tensor:
    (a, scale_a, _), (b, scale_b, _), (bias, _, c, alpha, beta, _), _, _, out, preact_out, _, _ = call
    if out is None:
        shape, dtype = with_rows(prepared.checked.shape, a, rows), prepared.checked.dtype
        out = a.new_empty(*shape) if shape and dtype is a.dtype else a.new_empty(shape, dtype=dtype)
    buffers = (a, b, bias, c, out, preact_out, scale_a, scale_b)
    prepared.program(
        with_weight_apart(buffers) if type(b) is Quantized else buffers, rows or prepared.length, (alpha, beta)
    )
    return out


def _run_on_torch(fits_library: bool, prepared: Prepared, call: Call, rows: int) -> Tensor:
    recording.count_torch_product()
    (a, _, _), (b, _, transposed), (bias, _, c, alpha, beta, _), _, _, out, preact_out, _, _ = call
    if prepared.on_library is not None and not _is_any_autocast_enabled():
        return prepared.on_library(a, b, bias)
    checked = prepared.checked
    b, shape = b.mT if transposed else b, with_rows(checked.shape, a, rows)
    tensors, scales = (a, b, bias, None if beta == 0 else c, out, preact_out), call.scales
    how = (checked.activation, checked.request.batch_invariant, shape, checked.dtype)
    return torch_backend.run(*tensors, alpha, beta, *how, arranged(scales, a.dim(), b.dim()), fits_library)


def _run_grouped(prepared: Prepared, call: Call, rows: int) -> Any:
    """Once it has found that all of a call lies on the device, it only hands the tensors to the program."""
    (a, scale_a, _), (b, scale_b, _), (bias, _, c, alpha, beta, _), _, grouping, out, preact_out, _, _ = call
    checked, groups = prepared.checked, prepared.checked.groups
    assert grouping is not None and groups is not None
    values = group_bounds.values_to_check(grouping.bounds)
    if out is None:
        like, shape, dtype = first(a), checked.shape, checked.dtype
        out = like.new_empty(*shape) if dtype is like.dtype else like.new_empty(shape, dtype=dtype)
    if prepared.program is None or values is not None:
        product = _grouped_product(call, checked, out, values)
        prepared.program, prepared.length = grouped_programs.run(product, alpha, beta, checked.request)
        return out
    # The views that `_grouped_product` takes all begin where their tensors do.
    operands = (b, a, bias, c, out, preact_out, scale_b, scale_a)
    if groups.layout != "columns":
        operands = (a, b, bias, c, out, preact_out, scale_a, scale_b)
    buffers = (*operands, grouping.bounds, grouping.weight_indices)
    prepared.program(with_weight_apart(buffers) if type(b) is Quantized else buffers, prepared.length, (alpha, beta))
    return out


def _grouped_product(call: Call, checked: Checked, out: Any, bounds: Sequence[int] | None) -> Any:
    """The call as the backends take it. `bounds` are its bounds' values, if the host knows them."""
    assert call.grouping is not None and checked.groups is not None
    if bounds is not None:
        group_bounds.check_values(bounds, call.grouping, checked.groups.layout, checked.groups.extent)
    return grouped_programs.product_of(call, checked.groups, checked.activation, out, bounds)
