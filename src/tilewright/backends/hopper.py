"""The hopper backend: which variant of the Gluon kernel a plan means."""

from __future__ import annotations

from tilewright.backends.gemm import GemmKernel, common_config
from tilewright.backends.operands import Operands
from tilewright.kernels.arguments import HopperConfig
from tilewright.kernels.hopper.kernel import hopper_gemm
from tilewright.planning.hopper import Resources, resources
from tilewright.planning.tiles import Shape
from tilewright.planning.work import Work
from tilewright.problem import Device


def gemm_kernel(operands: Operands, shape: Shape, work: Work, device: Device, batch_invariant: bool) -> GemmKernel:
    """Neither the schedule nor the budget is compiled in."""
    needs = resources(operands.problem, device, shape, batch_invariant)
    assert isinstance(needs, Resources), needs
    config = HopperConfig(
        **common_config(operands, shape.tile, needs.panels, needs.slice_n, tma=True),
        instruction=needs.instruction,
        swapped=shape.swapped,
        stages=shape.stages,
        teams=needs.teams,
        team_m=shape.tile.m // needs.teams,
        staging_slots=needs.staging_slots,
        worker_warps=needs.worker_warps,
        worker_registers=needs.worker_registers,
    )
    options = {"num_warps": shape.warps // needs.teams, "maxnreg": needs.launch_registers}
    return GemmKernel(hopper_gemm, config, config.team_m, options)
