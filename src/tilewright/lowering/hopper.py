"""The hopper backend: which variant of the Gluon kernel a plan means."""

from __future__ import annotations

import torch

from tilewright.kernels.arguments import Access, Gather, HopperConfig
from tilewright.kernels.hopper.kernel import hopper_gemm
from tilewright.lowering.gemm import GemmKernel, access, common_config, operand
from tilewright.lowering.operands import Operands
from tilewright.planning.hopper import Resources, can_cluster, resources
from tilewright.planning.tiles import Shape, quantizes
from tilewright.runtime.launch import Buffer, Pointer
from tilewright.runtime.triton_versions import THREE_TEAMS_HOLD_A_BIAS
from tilewright.spec.problem import Device

_SLOTS = Pointer(Buffer.GATHER, 0, torch.int32, 4)


def gemm_kernel(
    operands: Operands, shape: Shape, cuts_tiles: bool, device: Device, batch_invariant: bool
) -> GemmKernel:
    """Neither the schedule nor the budget is compiled in."""
    needs = resources(operands.problem, device, shape, batch_invariant)
    assert isinstance(needs, Resources), needs
    c, out, team_m = operands.c, operands.outputs[0], shape.tile.m // needs.teams
    # A slot of the staging ring has the output's dtype and order.
    stages_c = bool(c and c.aligned and (c.base.dtype, c.transposed) == (out.base.dtype, out.transposed))
    clusters = can_cluster(operands.problem, shape, batch_invariant)
    config = HopperConfig(
        **common_config(operands, shape.tile, needs.panels, needs.slice_n, tma=True),
        instruction=needs.instruction,
        swapped=shape.swapped,
        stages=shape.stages,
        teams=needs.teams,
        team_m=team_m,
        staging_slots=needs.staging_slots,
        c=access((c,), tma=True) if c and stages_c else Access(0),
        early_bias=needs.early_bias and (needs.teams < 3 or THREE_TEAMS_HOLD_A_BIAS),
        worker_warps=needs.worker_warps,
        worker_registers=needs.worker_registers,
        quantizes=quantizes(operands.problem),
        can_cluster=clusters,
        warms_up=clusters and not operands.problem.groups,
        merges_panels=needs.merges_panels,
    )
    assert not config.merges_panels or (config.b.tma and not config.b.transposed), "one WGMMA cannot span these panels"
    options = {"num_warps": shape.warps // needs.teams, "maxnreg": needs.launch_registers}
    staged_c = operand(c, config.c, (team_m, needs.slice_n), True) if c and stages_c else (None, None)
    gather = Gather(_SLOTS, operands.gather_repeats) if operands.gather_repeats else None
    return GemmKernel(hopper_gemm, config, team_m, True, options, (*staged_c, gather, None, None, None))
