"""A call's scratch memory, and the launches ahead of its product: copies of operands, and the table of groups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from tilewright.kernels.arguments import (
    Matrix,
    PackJob,
    PadConfig,
    Policy,
    PrepareConfig,
    Schedule,
    Sizes,
    Table,
    TableJob,
    Tiling,
)
from tilewright.kernels.prepare import BLOCK_ROWS, BLOCK_VECTORS, VECTOR_BYTES, VECTORS_AT_ONCE, pad_groups, prepare
from tilewright.kernels.tiles import COLUMNS
from tilewright.lowering.operands import Operands
from tilewright.lowering.views import View
from tilewright.planning import grouped
from tilewright.planning.planner import config_of
from tilewright.runtime.launch import Buffer, Constant, Integer, Launch, Pointer
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import (
    CACHE_LINE,
    MAX_DIMENSION,
    PLANE_STEP,
    PLANES,
    TMA_ALIGNMENT,
    Device,
    Groups,
    ceil_div,
    round_up,
)
from tilewright.spec.schedule_table import definition_of

_VECTOR = 4  # entries in 16 bytes

_COPYING_THREADS = 512
_SEARCHING_REGISTERS = 64
"""For a copy that searches a list's pieces. Left to itself, ptxas may spill to fit a third CTA on the SM."""
_PADDING_THREADS, _PADDING_CTAS_PER_SM = 256, 8
_TABLE_BLOCKS = ((64, 32), (256, 256), (1024, 256))
"""The groups that `tabulate` takes at once, and its threads. A single warp scans with no barrier."""


class Scratch:
    """The layout of a call's scratch memory, or workspace."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, count: int, dtype: torch.dtype) -> Pointer:
        start = self.size
        self.size = round_up(start + count * dtype.itemsize, 256)
        return Pointer(Buffer.SCRATCH, start, dtype, TMA_ALIGNMENT)


class Copies(NamedTuple):
    jobs: tuple[PackJob, ...]
    transposes: tuple[bool, ...]
    ctas: int


class CopyForm(NamedTuple):
    """How a kernel needs its copies."""

    along_k: bool
    as_planes: bool
    padding: tuple[int, int] | None
    """The groups that cut K, and the step to which each is padded."""


def place_copy(view: View, scratch: Scratch, form: CopyForm) -> View:
    """Where the copy of `view` goes. Long runs start on cache lines, which TMA reads fastest.

    A copy in planes is described as if it had one, and `with_planes` gives all three.
    """
    dtype, count = (torch.bfloat16, PLANES) if form.as_planes else (view.base.dtype, 1)
    if form.padding is not None:
        groups, step = form.padding
        depth = (view.cols // step + min(groups, view.cols) + 1) * step
        return View(scratch.reserve(count * view.rows * depth, dtype), (1, 1), (0, 0), view.rows, depth, depth, 1)
    # A copy keeps the order of its source, unless groups would then begin inside its runs.
    transposed = not form.along_k and (view.ragged == "cols" if view.ragged else view.transposed)
    runs = view.transpose() if transposed else view
    run_bytes = runs.cols * dtype.itemsize
    pitch = round_up(run_bytes, CACHE_LINE if run_bytes > CACHE_LINE else TMA_ALIGNMENT) // dtype.itemsize
    pitch = round_up(pitch, PLANE_STEP) if form.as_planes else pitch
    outer, inner = (1, 1) if view.ragged else view.distinct_batch
    area = runs.rows * pitch
    batch_strides = (inner * area if outer > 1 else 0, area if inner > 1 else 0)
    strides = (1, pitch) if transposed else (pitch, 1)
    base = scratch.reserve(count * outer * inner * area, dtype)
    return View(base, view.batch, batch_strides, view.rows, view.cols, *strides, view.ragged, view.ragged == "cols")


def with_planes(copy: View) -> View:
    """The matrix that the product reads, in which each K step has its planes side by side."""
    outer, inner = copy.batch_strides
    pitch = PLANES * copy.row_stride
    return copy._replace(batch_strides=(PLANES * outer, PLANES * inner), cols=pitch, row_stride=pitch)


def _share_out(pairs: Sequence[tuple[View, View]], ctas: int) -> Copies:
    """Copy each source to its target, on a share of the CTAs that follows its size."""
    pairs = [
        (source.transpose(), target.transpose()) if target.col_stride != 1 else (source, target)
        for source, target in pairs
    ]
    transposes = tuple(source.transposed for source, _ in pairs)
    sizes = [_vectors(target, in_blocks) for (_, target), in_blocks in zip(pairs, transposes, strict=True)]
    # Each copy may round its CTAs up by one.
    stretch = round_up(ceil_div(sum(sizes), max(ctas - len(pairs) + 1, 1)), VECTORS_AT_ONCE.value)
    ends = list(accumulate((ceil_div(size, stretch) for size in sizes), initial=0))
    jobs = tuple(_job(*pair, min(first, ctas - 1), stretch) for pair, first in zip(pairs, ends, strict=False))
    return Copies(jobs, transposes, min(ends[-1], ctas))


def _padding_job(source: View, target: View) -> PackJob:
    return PackJob(Matrix(*source.as_fields()), target.base, _pitch(target), None, None, None, None, None)


def _vectors(target: View, in_blocks: bool) -> int:
    rows, pitch = target.rows, _pitch(target)
    if in_blocks:
        rows, pitch = round_up(rows, BLOCK_ROWS.value), round_up(pitch, BLOCK_VECTORS.value)
    return rows * pitch * math.prod(target.distinct_batch)


def _pitch(target: View) -> int:
    """The distance between rows, in vectors."""
    return target.row_stride * target.base.dtype.itemsize // VECTOR_BYTES.value


def _as_one_matrix(source: View) -> View:
    """A batch whose matrices lie end to end, as one matrix, whose copy takes less arithmetic."""
    (outer, inner), area = source.distinct_batch, source.rows * source.row_stride
    end_to_end = source.batch_strides == (inner * area * (outer > 1), area * (inner > 1))
    if source.members or not end_to_end or not 1 < outer * inner <= MAX_DIMENSION // source.rows or source.rows == 1:
        return source
    return source._replace(batch=(1, 1), batch_strides=(0, 0), rows=outer * inner * source.rows)


def _job(source: View, target: View, first_cta: int, stretch: int) -> PackJob:
    source = _as_one_matrix(source)
    outer, inner = source.distinct_batch
    starts = source.members.starts if source.members else None
    batches, inner_batches = (outer * inner, inner) if outer * inner > 1 or starts else (None, None)
    matrix = Matrix(*source._replace(ragged=None).as_fields())
    return PackJob(matrix, target.base, _pitch(target), first_cta, Integer(stretch, 64), batches, inner_batches, starts)


def table_job(
    operands: Operands, tiling: Tiling, plan: Plan, device: Device, request: Request, scratch: Scratch
) -> TableJob:
    """What `tabulate` is told of a grouped product, and where its table and its schedule go."""
    groups, given = operands.problem.groups, operands.sizes
    assert groups and given and plan.tile
    pitch = Integer(round_up(groups.number + 2, _VECTOR), 32, _VECTOR)
    tiling = tiling._replace(table=Table(scratch.reserve(COLUMNS * pitch.value, torch.int32), groups.number, pitch))
    schedule = scratch.reserve(len(Schedule._fields), torch.int64)
    sizes = Sizes(
        given.bounds,
        Integer(given.bounds_stride, 64),
        int(given.cumulative),
        given.extent,
        given.weight_indices,
        Integer(given.indices_stride, 64),
        groups.weights,
        given.window,
    )
    definition = definition_of(plan.schedule)
    streams = definition.cuts == "shares"
    policy = Policy(
        plan.ctas,
        plan.splits if definition.cuts == "slices" or plan.grid else 1,
        int(plan.grid is not None),
        int(streams),
        int(definition.by_ticket),
        int(not request.batch_invariant),
        grouped.hand_over_steps(operands.problem, device, config_of(plan), plan.ctas, request),
        # Stream-K and a grid take the tiles in the order of their groups.
        MAX_DIMENSION
        if streams or plan.grid
        else min(grouped.long_depth(operands.problem, given.extent), MAX_DIMENSION),
    )
    return TableJob(sizes, policy, tiling, plan.tile[0], plan.tile[2], schedule, int(given.zero_spare))


def prepare_launches(
    pairs: Sequence[tuple[View, View]],
    groups: Groups | None,
    table: TableJob | None,
    tickets: Pointer | None,
    device: Device,
    sms: int,
) -> list[Launch]:
    """The launch of `prepare`, if the product needs it.

    `pairs` has the source and the target of each copy. The table gets a CTA of its own, unless there is only one.
    """
    if not (pairs or groups or tickets):
        return []
    # Many short CTAs copy fastest, as the loads of one overlap the stores of another.
    most_ctas = MAX_DIMENSION if sms == device.sms else sms
    copies = _share_out(pairs, max(most_ctas - bool(groups), 1))
    entries = groups.number + 2 if groups else 0
    at_once, threads = next((block for block in _TABLE_BLOCKS if entries <= block[0]), _TABLE_BLOCKS[-1])
    config = PrepareConfig(copies.transposes, groups.cut if groups else None, at_once, device.has_dependent_launch)
    options = {"num_warps": max((_COPYING_THREADS if pairs else threads) // device.warp_size, 1)}
    if device.capability and any(job.starts for job in copies.jobs):
        options["maxnreg"] = _SEARCHING_REGISTERS
    ctas = min(max(copies.ctas + bool(groups), 1), most_ctas)
    return [Launch(prepare, ctas, (copies.jobs or None, table, tickets, Constant(config)), options)]


def padding_launch(
    pairs: Sequence[tuple[View, View]], table: Table, step: int, scales: Sequence[View], device: Device, sms: int
) -> Launch:
    scale_blocks = min((scale.cols for scale in scales if scale.cols > 1), default=None)
    jobs, config = (
        tuple(_padding_job(*pair) for pair in pairs),
        PadConfig(len(pairs), step, device.has_dependent_launch),
    )
    ctas = sms * _PADDING_CTAS_PER_SM if sms == device.sms else sms
    return Launch(
        pad_groups,
        ctas,
        (jobs, table, scale_blocks, Constant(config)),
        {"num_warps": _PADDING_THREADS // device.warp_size},
    )
