"""The launch that reads a grouped product's sizes, and prepares its table and its schedule."""

from __future__ import annotations

from typing import NamedTuple

import torch

from tilewright.backends.operands import Operands
from tilewright.backends.scratch import Scratch
from tilewright.kernels.arguments import Policy, Schedule, Sizes, Table, Tiling
from tilewright.kernels.tabulate import tabulate
from tilewright.kernels.tiles import COLUMNS
from tilewright.plan import Plan, Request
from tilewright.problem import MAX_DIMENSION, Device
from tilewright.runtime.launch import Constant, Integer, Launch, Pointer

_BLOCKS = ((64, 32), (256, 256), (2048, 256))
"""Groups at once, and threads. A single warp scans with no barrier."""
_LONG_OVER_MEAN = 2


class Tabulation(NamedTuple):
    launch: Launch
    tiling: Tiling
    schedule: Pointer
    tickets: Pointer


def tabulation(
    operands: Operands, tiling: Tiling, plan: Plan, device: Device, request: Request, scratch: Scratch
) -> Tabulation:
    groups, given = operands.problem.groups, operands.sizes
    assert groups and given and plan.tile
    entries = groups.number + 2
    tiling = tiling._replace(table=Table(scratch.reserve(COLUMNS * entries, torch.int32), groups.number))
    schedule, tickets = scratch.reserve(len(Schedule._fields), torch.int64), scratch.reserve(1, torch.int32)
    sizes = Sizes(
        given.bounds,
        Integer(given.bounds_stride, 64),
        int(given.cumulative),
        given.extent,
        given.weight_indices,
        Integer(given.indices_stride, 64),
        groups.weights,
    )
    streams = plan.schedule == "stream_k"
    policy = Policy(
        plan.ctas,
        plan.splits if plan.schedule == "split_k" else 1,
        int(streams),
        int(plan.schedule == "dynamic"),
        int(not request.batch_invariant),
        # Stream-K lays the tiles end to end in the order of their groups.
        MAX_DIMENSION if streams else min(_LONG_OVER_MEAN * given.extent // max(groups.number, 1), MAX_DIMENSION),
    )
    at_once, threads = next((block for block in _BLOCKS if entries <= block[0]), _BLOCKS[-1])
    constants = (groups.cut, at_once, device.has_dependent_launch)
    arguments = (sizes, policy, tiling, schedule, tickets, plan.tile[0], plan.tile[2], *map(Constant, constants))
    launch = Launch(tabulate, 1, arguments, {"num_warps": max(threads // device.warp_size, 1)})
    return Tabulation(launch, tiling, schedule, tickets)
