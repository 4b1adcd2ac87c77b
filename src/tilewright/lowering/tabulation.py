"""What `tabulate` is told of a grouped product, and where its table and its schedule go."""

from __future__ import annotations

import torch

from tilewright.kernels.arguments import Policy, Schedule, Sizes, Table, TableJob, Tiling
from tilewright.kernels.tiles import COLUMNS
from tilewright.lowering.operands import Operands
from tilewright.lowering.scratch import Scratch
from tilewright.planning import grouped
from tilewright.planning.planner import config_of
from tilewright.runtime.launch import Integer
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import MAX_DIMENSION, Device, round_up
from tilewright.spec.schedule_table import definition_of

_VECTOR = 4  # entries in 16 bytes


def table_job(
    operands: Operands, tiling: Tiling, plan: Plan, device: Device, request: Request, scratch: Scratch
) -> TableJob:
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
    return TableJob(sizes, policy, tiling, plan.tile[0], plan.tile[2], schedule)
