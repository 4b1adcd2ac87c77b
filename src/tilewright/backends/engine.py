"""From a plan to its launches: the repacking, the product on either kernel family, and the split-K reduction."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.backends import hopper, portable, repack
from tilewright.backends.gemm import GemmKernel, epilogue_config
from tilewright.backends.operands import Operands
from tilewright.backends.scratch import Scratch
from tilewright.backends.views import View
from tilewright.kernels.arguments import Epilogue, Matrix, Partials, Schedule, Tiling
from tilewright.kernels.reduce import LINE, reduce_splits
from tilewright.plan import Plan, Request, Tile
from tilewright.planning.planner import budget, shape_of
from tilewright.planning.tiles import output_width
from tilewright.planning.work import Work, count_tiles, divide_problem
from tilewright.problem import Device, ceil_div
from tilewright.runtime.launch import Constant, Factor, Integer, Launch, Pointer, Recipe

_KERNELS = {"hopper": hopper.gemm_kernel, "triton": portable.gemm_kernel}
_FLAGS_PER_SLOT = 2
_FEWEST_LINES = 16
# What a raised flag holds. It is unguessable, so that no leftover data in the scratch memory can pass for it.
_TOKEN = Integer(secrets.randbits(62) | 1 << 62, 64)


def lower(operands: Operands, plan: Plan, device: Device, request: Request) -> Recipe:
    scratch = Scratch()
    launches = _launches(operands, plan, device, request, scratch) if plan.ctas else []
    # A kernel that starts early holds SMs beside the one before it, which would break a budget.
    dependent = device.has_dependent_launch and budget(device, request) == device.sms
    return Recipe(launches, scratch.size, operands.loops, dependent)


def _launches(operands: Operands, plan: Plan, device: Device, request: Request, scratch: Scratch) -> list[Launch]:
    problem, shape = operands.problem, shape_of(plan)
    sms = budget(device, request)
    tiling = Tiling(*count_tiles(problem, shape.tile), plan.band, operands.a.batch[1])
    if problem.k == 0:
        work = Work(plan.ctas, 0, problem.batch * tiling.rows * tiling.cols, 0, 0)
        slots = scratch.reserve(1, torch.float32)
        return [_reduce_launch(operands, shape.tile, tiling, work, slots, device, sms)]

    launches = []
    sources = {"a": (operands.a,), "b": operands.bs}
    targets = {name: tuple(repack.place_copy(view, scratch) for view in sources[name]) for name in plan.repack}
    if targets:
        pairs = [pair for name in targets for pair in zip(sources[name], targets[name], strict=True)]
        launches.append(repack.pack_launch(pairs, device, sms))
    (a,), bs = (sources | targets).values()
    operands = operands._replace(a=a, bs=bs)

    work = divide_problem(problem, shape.tile, plan.schedule, plan.ctas, plan.splits)
    slots = scratch.reserve(work.slots * shape.tile.m * shape.tile.n, torch.float32)
    partials = Partials(slots, scratch.reserve(work.slots * _FLAGS_PER_SLOT, torch.int64), _TOKEN)
    kernel = _KERNELS[plan.backend](operands, shape, work, device, request.batch_invariant)
    arguments = (*_matrices(operands, kernel), _epilogue(operands), tiling, _schedule(work), partials)
    launches.append(
        Launch(kernel.function, work.ctas, (*arguments, *kernel.own_arguments, Constant(kernel.config)), kernel.options)
    )
    if work.splits:
        launches.append(_reduce_launch(operands, shape.tile, tiling, work, slots, device, sms))
    return launches


def _matrices(operands: Operands, kernel: GemmKernel) -> list[Any]:
    """The arguments a, b0, b1, out, preact0 and preact1."""
    config = kernel.config

    def argument(view: View, tma: bool, rows: int, cols: int) -> Any:
        if tma:
            return view.as_tensor_map(rows, cols)
        return Matrix(*(view.in_memory_order() if kernel.in_memory_order else view).as_fields())

    def padded(arguments: Sequence[Any], count: int) -> list[Any]:
        return [*arguments, *[None] * (count - len(arguments))]

    a = argument(operands.a, config.a.tma, kernel.block_rows, config.tile_k)
    bs = [
        argument(view, config.b.tma, panel.width, config.tile_k)
        for view, panel in zip(operands.bs * 2, config.panels, strict=False)
    ]
    outputs = [
        argument(view, access.tma, kernel.block_rows, config.slice_n)
        for view, access in zip(operands.outputs, config.outputs, strict=True)
    ]
    return [a, *padded(bs, 2), *padded(outputs, 3)]


def _schedule(work: Work) -> Schedule:
    return Schedule(work.whole, work.shared, work.splits, work.steps, work.lanes)


def _epilogue(operands: Operands) -> Epilogue:
    spec = operands.problem.epilogue
    gated = spec.gated
    return Epilogue(
        alpha=Factor.ALPHA if spec.scaled else None,
        biases=tuple(Matrix(*view.as_fields()) for view in operands.biases) or None,
        beta=Factor.BETA if operands.c else None,
        c=Matrix(*operands.c.as_fields()) if operands.c else None,
        limit=float(gated.limit) if gated and gated.limit is not None else None,
        gate_scale=float(gated.gate_scale) if gated and gated.gate_scale != 1 else None,
        up_offset=float(gated.up_offset) if gated and gated.up_offset else None,
    )


def _reduce_launch(
    operands: Operands, tile: Tile, tiling: Tiling, work: Work, slots: Pointer, device: Device, sms: int
) -> Launch:
    outputs = tuple(Matrix(*view.as_fields()) for view in operands.outputs)
    config = Constant(epilogue_config(operands, tma=False))
    extents = (Integer(tile.m, 32, 16), Integer(tile.n, 32, 32))
    arguments = (outputs, _epilogue(operands), tiling, _schedule(work), slots, *extents, config)
    lines = work.shared * tile.m * output_width(operands.problem, tile.n) // LINE.value
    ctas = min(sms, ceil_div(lines, _FEWEST_LINES))
    return Launch(reduce_splits, ctas, (*arguments, Constant(device.has_dependent_launch)), {"num_warps": 16})
