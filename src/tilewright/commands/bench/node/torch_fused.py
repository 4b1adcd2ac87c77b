"""torch's own fused operators. They are private, so a failure to set them up is only noted."""

from __future__ import annotations

import torch
import torch.distributed as dist

from tilewright.commands.bench.collective_cases import CollectiveCase
from tilewright.commands.bench.node.ways import Way
from tilewright.commands.bench.node.world import Seat


def obstacle(case: CollectiveCase, seat: Seat) -> str | None:
    if not (seat.has_link and seat.is_local):
        return "it needs NCCL and several GPUs of one host"
    if case.collective == "all_reduce":
        return "torch has no fused all-reduce"
    return "it needs equal shards" if case.m % case.ranks else None


def set_up(case: CollectiveCase) -> Way:
    """This is what may fail on one rank alone, so it comes before any kernel that would wait for that rank."""
    import torch.distributed._symmetric_memory as symm_mem

    name, operators = dist.distributed_c10d._get_default_group().group_name, torch.ops.symm_mem
    symm_mem.get_symm_mem_workspace(name, case.message_bytes)
    if case.gathers:
        gather = operators.fused_all_gather_matmul
        return lambda inputs: gather(inputs.a, [inputs.b], 0, name, return_A=False)[1][0]
    scatter = operators.fused_matmul_reduce_scatter
    return lambda inputs: scatter(inputs.a, inputs.b, "sum", 0, name)
