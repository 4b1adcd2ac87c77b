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
from tilewright.lowering.operands import DenseCall, Operands, describe
from tilewright.ops import group_bounds, grouped_programs, programs, requests
from tilewright.ops.aliasing import check_outputs
from tilewright.ops.call_check import Checked, check
from tilewright.ops.programs import allows_tf32
from tilewright.planning import choice, evidence
from tilewright.planning.work import row_capacity
from tilewright.runtime import cache, recording
from tilewright.runtime.cache import layout_of
from tilewright.spec.call import Call, first, is_listed, members
from tilewright.spec.plan import Plan
from tilewright.spec.problem import Device
from tilewright.spec.scaling import arranged

Runner = Callable[[Call, int], Any]
"""Runs a call of one key, given its rows if the key leaves them open."""


class Prepared:
    """What the cache holds for a key. The runner is made by the first call that runs, as that may compile."""

    __slots__ = ("checked", "recorded", "runner")

    def __init__(self, checked: Checked) -> None:
        self.checked = checked
        self.runner: Runner = self._make_runner
        self.recorded: tuple[Any, Any] = (None, None)
        """What autograd last kept of such a call, and what else than the key that depended on."""

    def _make_runner(self, call: Call, rows: int) -> Any:
        self.runner = _dense_runner(call, self.checked, rows) if call.grouping is None else _GroupedRunner(self.checked)
        return self.runner(call, rows)


def run(call: Call) -> Any:
    """Returns `out`, or the whole result as one new tensor."""
    prepared, rows = prepare(call)
    if call.out is not None or call.preact_out is not None:
        check_outputs(call)
        increment_version([*members(call.out), *members(call.preact_out)])
    return prepared.runner(call, rows)


def prepare(call: Call) -> tuple[Prepared, int]:
    """The cache's entry for a valid call, and its rows if the key leaves them open; the checked shapes then differ."""
    try:
        key, rows = key_of(call)
        prepared = cache.own.entries.get(key)
    except (TypeError, AttributeError, RuntimeError, IndexError):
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


def _dense_runner(call: Call, checked: Checked, rows: int) -> Runner:
    place = call.a.values.device
    checked = checked._replace(shape=with_rows(checked.shape, call.a.values, rows))
    card, request = requests.settle_on(place, checked.request)
    operands = dense_operands(call, checked, card, rows > 0)
    program = programs.prepare(operands, card, request, place)
    if program is not None:
        return functools.partial(_run_on_kernels, program, checked, operands.problem.m)
    fits_library = _has_library(place) and evidence.fits_library(operands.problem, card)
    bias, _, _, alpha, _, _ = call.epilogue
    is_plain = operands.problem.eight_bit is None and alpha == 1 and (bias is None or bias.is_contiguous())
    if fits_library and is_plain and rows and call.b.transposed:
        return functools.partial(_run_as_linear, checked)
    return functools.partial(_run_on_torch, fits_library, checked)


def _has_library(place: torch.device) -> bool:
    """Whether torch calls a vendor library there. The simulator's card is a GPU, but its tensors are the CPU's."""
    return place.type == "cuda"


def _run_on_kernels(program: Callable[..., None], checked: Checked, fixed_rows: int, call: Call, rows: int) -> Tensor:
    (a, scale_a, _), (b, scale_b, _), (bias, _, c, alpha, beta, _), _, _, out, preact_out, _, _ = call
    if out is None:
        shape, dtype = with_rows(checked.shape, a, rows), checked.dtype
        out = a.new_empty(*shape) if shape and dtype is a.dtype else a.new_empty(shape, dtype=dtype)
    program((a, b, bias, c, out, preact_out, scale_a, scale_b), rows or fixed_rows, (alpha, beta))
    return out


def _run_as_linear(checked: Checked, call: Call, rows: int) -> Tensor:
    """A plain layer that torch runs, in a fraction of the host's time for `_run_on_torch`."""
    a, bias = call.a.values, call.epilogue.bias
    # With a bias, a batch's result would be a view, which autograd does not let its owner write to.
    if recording.active is not None or _is_any_autocast_enabled() or (bias is not None and a.dim() > 2):
        return _run_on_torch(True, checked, call, rows)
    return F.linear(a, call.b.values, bias)


def _run_on_torch(fits_library: bool, checked: Checked, call: Call, rows: int) -> Tensor:
    recording.count_torch_product()
    (a, _, _), (b, _, transposed), (bias, _, c, alpha, beta, _), _, _, out, preact_out, _, _ = call
    b, shape = b.mT if transposed else b, with_rows(checked.shape, a, rows)
    tensors, scales = (a, b, bias, None if beta == 0 else c, out, preact_out), call.scales
    how = (checked.activation, checked.request.batch_invariant, shape, checked.dtype)
    return torch_backend.run(*tensors, alpha, beta, *how, arranged(scales, a.dim(), b.dim()), fits_library)


class _GroupedRunner:
    """Once it has found that all of a call lies on the device, it only hands the tensors to the program."""

    def __init__(self, checked: Checked) -> None:
        self._checked = checked
        self._program: Any = None
        self._length = 0

    def __call__(self, call: Call, rows: int) -> Any:
        (a, scale_a, _), (b, scale_b, _), (bias, _, c, alpha, beta, _), _, grouping, out, preact_out, _, _ = call
        checked, groups = self._checked, self._checked.groups
        assert grouping is not None and groups is not None
        values = group_bounds.values_to_check(grouping.bounds)
        if out is None:
            like, shape, dtype = first(a), checked.shape, checked.dtype
            out = like.new_empty(*shape) if dtype is like.dtype else like.new_empty(shape, dtype=dtype)
        if self._program is None or values is not None:
            product = _grouped_product(call, checked, out, values)
            self._program, self._length = grouped_programs.run(product, alpha, beta, checked.request)
            return out
        # The views that `_grouped_product` takes all begin where their tensors do.
        operands = (b, a, bias, c, out, preact_out, scale_b, scale_a)
        if groups.layout != "columns":
            operands = (a, b, bias, c, out, preact_out, scale_a, scale_b)
        self._program((*operands, grouping.bounds, grouping.weight_indices), self._length, (alpha, beta))
        return out


def _grouped_product(call: Call, checked: Checked, out: Any, bounds: Sequence[int] | None) -> Any:
    """The call as the backends take it. `bounds` are its bounds' values, if the host knows them."""
    assert call.grouping is not None and checked.groups is not None
    if bounds is not None:
        group_bounds.check_values(bounds, call.grouping, checked.groups.layout, checked.groups.extent)
    return grouped_programs.product_of(call, checked.groups, checked.activation, out, bounds)
