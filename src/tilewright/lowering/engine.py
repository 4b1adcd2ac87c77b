"""From a plan to its launches: the preparation, the product on either kernel family, and the split-K reduction."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Sequence
from dataclasses import replace

import torch

from tilewright.kernels.arguments import (
    EpilogueInputs,
    HopperConfig,
    Matrix,
    Operand,
    Partials,
    Reciprocals,
    ReduceConfig,
    Schedule,
    Scheduler,
    Sources,
    Tiling,
)
from tilewright.kernels.division import reciprocal_of
from tilewright.kernels.partials import LINE, reduce_splits
from tilewright.kernels.schedules import TICKET_WORDS
from tilewright.kernels.tiles import COMMON_A, COMMON_B
from tilewright.lowering.coded import expanded_pitch
from tilewright.lowering.decoding import codes_by_tma, codes_in_words, expanded_elements, expansion, reordering
from tilewright.lowering.gemm import (
    GemmKernel,
    by_element,
    epilogue_config,
    epilogue_scales,
    hopper_kernel,
    mainloop_scales,
    operand,
    portable_kernel,
    result_scales,
    row_weighting,
)
from tilewright.lowering.operands import Operands, weight_parts, with_columns, with_rows
from tilewright.lowering.preparation import (
    CopyForm,
    Scratch,
    padding_launch,
    place_copy,
    prepare_launches,
    table_job,
    with_planes,
)
from tilewright.lowering.thin import thin_launches
from tilewright.lowering.views import View
from tilewright.planning import grouped, thin
from tilewright.planning.decoding import slabs_of
from tilewright.planning.hopper import can_cluster
from tilewright.planning.planner import budget, config_of, plan_for_slab
from tilewright.planning.tiles import (
    KernelConfig,
    converted_slab,
    is_full_fp32,
    output_width,
    pads_depth,
    planes,
    reads_along_k,
)
from tilewright.planning.work import Work, at_capacity, count_tiles, ctas_in_cluster, divide_problem
from tilewright.runtime.launch import Constant, Factor, Integer, Launch, Pointer, Recipe, Rows
from tilewright.spec.plan import Plan, Request, Tile
from tilewright.spec.problem import Device, Gated, ceil_div
from tilewright.spec.schedule_table import definition_of

_KERNELS = {"hopper": hopper_kernel, "triton": portable_kernel}
_COMMON = {None: 0, "a": COMMON_A.value, "b": COMMON_B.value, "ab": COMMON_A.value | COMMON_B.value}
_FLAGS_PER_SLOT = 3
"""One flag for each consumer."""
_FEWEST_LINES = 16
# What a raised flag holds. It is unguessable, so that no leftover data in the scratch memory can pass for it.
_TOKEN = Integer(secrets.randbits(62) | 1 << 62, 64)


def lower(operands: Operands, plan: Plan, device: Device, request: Request) -> Recipe:
    scratch = Scratch()
    launches_of = _decoding_launches if operands.coded else _converting_launches
    launches = launches_of(operands, plan, device, request, scratch) if plan.ctas else []
    # A kernel that starts early holds SMs beside the one before it, which would break a budget.
    dependent = device.has_dependent_launch and budget(device, request) == device.sms
    return Recipe(launches, scratch.size, operands.loops, dependent)


def _decoding_launches(
    operands: Operands, plan: Plan, device: Device, request: Request, scratch: Scratch
) -> list[Launch]:
    """For a quantised weight. If it is expanded, each slab has an ordinary product."""
    problem, sms = at_capacity(operands.problem), budget(device, request)
    assert problem.coding
    if "b" not in plan.repack:
        launches = []
        if problem.coding.ordered:
            space = scratch.reserve(problem.m * expanded_pitch(problem.k, problem.dtype), problem.dtype)
            operands, launch = reordering(operands, space, device, sms)
            launches, plan = [launch], replace(plan, repack=())
        return launches + _launches(operands, plan, device, request, scratch)

    slabs = slabs_of(operands.problem)
    space = scratch.reserve(expanded_elements(operands, slabs[0]), problem.dtype)
    parts = [expansion(operands, slab, space, device, sms) for slab in slabs]
    return _slab_launches(parts, plan, device, request, scratch)


def _converting_launches(
    operands: Operands, plan: Plan, device: Device, request: Request, scratch: Scratch
) -> list[Launch]:
    """For any other weight. Only fp32 is ever cut into slabs, where its copies would be too large."""
    (m, n), slab = operands.problem[:2], plan.backend == "hopper" and converted_slab(at_capacity(operands.problem))
    if not slab or plan.thin:
        return _launches(operands, plan, device, request, scratch)
    assert not isinstance(operands.a.rows, Rows), "a slab's rows are fixed"
    parts: list[tuple[Operands, list[Launch]]] = [
        (with_rows(with_columns(operands, col, min(slab[1], n - col)), row, min(slab[0], m - row)), [])
        for col, row in itertools.product(range(0, n, slab[1]), range(0, m, slab[0]))
    ]
    return _slab_launches(parts, plan, device, request, scratch)


def _slab_launches(
    slabs: Sequence[tuple[Operands, list[Launch]]], plan: Plan, device: Device, request: Request, scratch: Scratch
) -> list[Launch]:
    """Each slab's own launches and then its product, all in the same scratch memory."""
    start, end, launches = scratch.size, scratch.size, []
    for part, before in slabs:
        scratch.size, fitted = start, plan_for_slab(at_capacity(part.problem), device, request, plan)
        launches += before + _launches(part, fitted, device, request, scratch)
        end = max(end, scratch.size)
    scratch.size = end
    return launches


def _launches(operands: Operands, plan: Plan, device: Device, request: Request, scratch: Scratch) -> list[Launch]:
    problem, chosen = operands.problem, config_of(plan)
    tile, sms = chosen.tile, budget(device, request)
    steps = problem.k and ceil_div(problem.k, tile.k)
    clusters = not plan.thin and can_cluster(problem, chosen)
    common = _COMMON[plan.multicast] if clusters else None
    assert common is not None or not plan.multicast, "its clusters would hang"
    tiling = Tiling(*count_tiles(problem, tile), steps, plan.band, operands.a.batch[1], None, common)
    sums = torch.int32 if problem.dtype == torch.int8 else torch.float32
    if problem.k == 0 and not problem.groups:
        tiles = problem.batch * tiling.rows * tiling.cols
        nothing = scratch.reserve(1, sums)
        only_shared = Schedule(0, tiles, 0, 0, 0, 1, 0, 0, Integer(0, 64))
        tiling = with_reciprocals(tiling, only_shared)
        return [_reduce_launch(operands, chosen, tiling, only_shared, nothing, tiles, device, sms)]
    if plan.thin:
        slices = schedule_of(divide_problem(problem, tile, plan.schedule, plan.ctas, plan.splits))
        arguments = (_epilogue(operands, tiling), with_reciprocals(tiling, slices), slices)
        return thin_launches(operands, plan, arguments, device, thin.most_ctas(device, sms), scratch)

    if planes(problem, device) > 1 and problem.reads_operands:
        operands = operands._replace(sources=(operands.a, *operands.bs))
    operands, copies = _with_readable_operands(operands, plan, scratch)
    table = table_job(operands, tiling, plan, device, request, scratch) if problem.groups else None
    dynamic = definition_of(plan.schedule).by_ticket
    # One kernel serves a grouped product's schedules, as the planner may pick any for a tile.
    tickets = scratch.reserve(TICKET_WORDS.value, torch.int32) if table or dynamic else None
    if table and copies and pads_depth(problem, plan.backend):  # these copies follow the table
        launches = prepare_launches([], problem.groups, table, tickets, device, sms)
        launches.append(padding_launch(copies, table.tiling.table, tile.k, operands.scales, device, sms))
    else:
        launches = prepare_launches(copies, problem.groups, table, tickets, device, sms)
    choices = (tile, plan.schedule, plan.ctas, plan.splits, plan.grid)
    if table:
        tiling, schedule = table.tiling, table.schedule
        division = grouped.division(at_capacity(problem), *choices)
        ctas, splits, slot_count, shared = division.ctas, division.adds_partials, division.slots, division.slots
        grid = division.grid
    else:
        work = divide_problem(problem, *choices)
        schedule = schedule_of(work)._replace(dynamic=int(dynamic))
        height = operands.a.rows if plan.backend == "hopper" else None
        tiling = with_reciprocals(tiling, schedule)._replace(height=height)
        ctas, splits, slot_count, shared, grid = work.ctas, work.splits > 0, work.slots, work.shared, work.grid

    scheduler = Scheduler(tickets, grid.m, grid.n) if grid else Scheduler(tickets, None, None)
    slots = scratch.reserve(slot_count * tile.m * tile.n, sums)
    partials = Partials(slots, scratch.reserve(slot_count * _FLAGS_PER_SLOT, torch.int64), _TOKEN)
    kernel = _KERNELS[plan.backend](operands, chosen, shared > 0, device, request.batch_invariant)
    product = product_launch(operands, kernel, ctas, tiling, schedule, partials, scheduler)
    launches.append(product._replace(cluster=ctas_in_cluster(plan.multicast), in_order=plan.in_order))
    if splits:
        launches.append(_reduce_launch(operands, chosen, tiling, schedule, slots, shared, device, sms))
    return launches


def product_launch(
    operands: Operands,
    kernel: GemmKernel,
    ctas: int,
    tiling: Tiling,
    schedule: Schedule | Pointer | None,
    partials: Partials | None,
    scheduler: Scheduler,
) -> Launch:
    descriptors, matrices = zip(*_matrices(operands, kernel), strict=True)
    arguments = (
        *descriptors,
        matrices,
        mainloop_scales(operands),
        _epilogue(operands, tiling),
        tiling,
        schedule,
        partials,
        scheduler,
        None,
    )
    return Launch(kernel.function, ctas, (*arguments, *kernel.own_arguments, Constant(kernel.config)), kernel.options)


def _with_readable_operands(
    operands: Operands, plan: Plan, scratch: Scratch
) -> tuple[Operands, list[tuple[View, View]]]:
    """The operands as the product reads them, and the source and the target of each copy that this needs."""
    problem = operands.problem
    as_planes = plan.backend == "hopper" and is_full_fp32(problem)
    dtypes = [torch.bfloat16 if as_planes else view.base.dtype for view in (operands.a, operands.bs[0])]
    if not problem.reads_operands:  # a descriptor cannot be empty, even if it is never used
        a, b = (View(scratch.reserve(16, dtype), (1, 1), (0, 0), 1, 16, 16, 1) for dtype in dtypes)
        return operands._replace(a=a, bs=(b,) * len(operands.bs)), []
    padding = (
        (problem.groups.number, config_of(plan).tile.k)
        if problem.groups and pads_depth(problem, plan.backend)
        else None
    )
    form = CopyForm(reads_along_k(problem, plan.backend), as_planes, padding)
    sources = {"a": (operands.a,), "b": operands.bs}
    targets = {name: tuple(place_copy(view, scratch, form) for view in sources[name]) for name in plan.repack}
    pairs = [pair for name in targets for pair in zip(sources[name], targets[name], strict=True)]
    read = sources | (
        {name: tuple(map(with_planes, views)) for name, views in targets.items()} if as_planes else targets
    )
    return operands._replace(a=read["a"][0], bs=read["b"]), pairs


def _matrices(operands: Operands, kernel: GemmKernel) -> list[Operand]:
    """The kernel's arguments for a, b0, b1, out, preact0 and preact1."""
    config, order = kernel.config, kernel.in_memory_order

    def padded(found: Sequence[Operand], count: int) -> list[Operand]:
        return [*found, *[Operand(None, None)] * (count - len(found))]

    a = operand(operands.a, config.a, (kernel.block_rows, config.tile_k), order)
    bs = [
        operand(view, config.b, (panel.width, config.tile_k), order)
        for view, panel in zip(operands.bs * 2, config.panels[:2], strict=False)
        if not operands.coded
    ]
    if operands.coded and isinstance(config, HopperConfig):
        parts = weight_parts(codes_in_words(operands.coded), operands.problem.epilogue.gated)
        block = (config.panels[0].width, config.tile_k // config.packing)
        bs = [Operand(view.as_tensor_map(*block), None) for view, _ in zip(parts * 2, config.panels, strict=False)]
    elif operands.coded and config.b.tma:
        tile = Tile(config.tile_m, config.tile_n, config.tile_k)
        bs = [Operand(codes_by_tma(operands.coded, tile, len(config.panels)), None)]
    outputs = [
        operand(view, access, (kernel.block_rows, config.slice_n * view.cols // operands.outputs[0].cols), order)
        for view, access in zip(operands.outputs, config.outputs, strict=True)
    ]
    return [a, *padded(bs, 2), *padded(outputs, 3)]


def schedule_of(work: Work) -> Schedule:
    sharers = work.ctas if work.shared and not work.splits else 0
    resumes = sharers > 0 and not work.adds_partials
    length = Integer(work.shared * work.steps, 64)
    return Schedule(work.whole, work.shared, 0, work.splits, sharers, work.stream_columns, int(resumes), 0, length)


def with_reciprocals(tiling: Tiling, schedule: Schedule) -> Tiling:
    """A dense product's tiling, with the reciprocals that spare its CTAs their divisions."""
    divisors = Reciprocals(
        matrix_tiles=tiling.rows * tiling.cols,
        band_tiles=tiling.band * tiling.cols,
        last_band=tiling.rows % tiling.band,
        band=tiling.band,
        inner_batches=tiling.inner_batches,
        steps=tiling.steps,
        shared=schedule.shared,
        splits=schedule.splits,
        sharers=schedule.sharers,
        stream_columns=schedule.stream_columns,
        length=schedule.length.value,
    )
    return tiling._replace(reciprocals=Reciprocals._make(Integer(reciprocal_of(each), 64) for each in divisors))


def _epilogue(operands: Operands, tiling: Tiling) -> EpilogueInputs:
    spec = operands.problem.epilogue
    gated = spec.evaluated if isinstance(spec.evaluated, Gated) else None
    row_scales, column_scales = epilogue_scales(operands)
    return EpilogueInputs(
        alpha=Factor.ALPHA if spec.scaled else None,
        biases=tuple(Matrix(*view.as_fields()) for view in operands.biases) or None,
        beta=Factor.BETA if operands.c else None,
        c=Matrix(*operands.c.as_fields()) if operands.c else None,
        limit=float(gated.limit) if gated and gated.limit is not None else None,
        gate_scale=float(gated.gate_scale) if gated and gated.gate_scale != 1 else None,
        up_offset=float(gated.up_offset) if gated and gated.up_offset else None,
        row_scales=row_scales,
        column_scales=column_scales,
        out_scales=result_scales(operands),
        weighting=row_weighting(operands),
        sources=_sources(operands, tiling) if operands.sources else None,
    )


def _sources(operands: Operands, tiling: Tiling) -> Sources:
    a, *bs = map(by_element, operands.sources)
    groups = operands.problem.groups
    return Sources(a, tuple(bs), tiling.table if groups and groups.cut == "depth" else None)


def _reduce_launch(
    operands: Operands,
    chosen: KernelConfig,
    tiling: Tiling,
    schedule: Schedule | Pointer,
    slots: Pointer,
    most_tiles: int,
    device: Device,
    sms: int,
) -> Launch:
    assert not operands.problem.epilogue.backward, "the reduce kernel has no backward epilogue"
    tile, outputs = chosen.tile, tuple(Matrix(*view.as_fields()) for view in operands.outputs)
    config = Constant(
        ReduceConfig(**vars(epilogue_config(operands, chosen, tma=False)), awaits_previous=device.has_dependent_launch)
    )
    extents = (Integer(tile.m, 32, 16), Integer(tile.n, 32, 32))
    arguments = (outputs, _epilogue(operands, tiling), tiling, schedule, slots, *extents, config)
    lines = most_tiles * tile.m * output_width(operands.problem, tile.n) // LINE.value
    ctas = min(sms, ceil_div(lines, _FEWEST_LINES))
    return Launch(reduce_splits, ctas, arguments, {"num_warps": 16})
