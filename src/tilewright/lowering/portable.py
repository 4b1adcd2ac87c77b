"""The triton backend: which variant of the portable kernel a plan means."""

from __future__ import annotations

from tilewright.kernels.arguments import PortableConfig
from tilewright.kernels.portable.kernel import portable_gemm
from tilewright.lowering.gemm import GemmKernel, common_config
from tilewright.lowering.operands import Operands
from tilewright.planning.portable import Resources, has_tma, is_heavy, resources
from tilewright.planning.tiles import KernelConfig
from tilewright.spec.problem import Device


def gemm_kernel(
    operands: Operands, chosen: KernelConfig, cuts_tiles: bool, device: Device, batch_invariant: bool
) -> GemmKernel:
    needs = resources(operands.problem, device, chosen, batch_invariant)
    assert isinstance(needs, Resources), needs
    config = PortableConfig(
        **common_config(operands, chosen.tile, needs.panels, needs.slice_n, has_tma(device)),
        precision="tf32" if operands.problem.tf32 else "ieee",
        chiplets=device.chiplets,
        # The budget changes the schedule, so one kernel serves them all where the registers allow it.
        cuts_tiles=cuts_tiles or not is_heavy(chosen.tile, chosen.warps, device),
        awaits_previous=device.has_dependent_launch,
    )
    options = {"num_warps": chosen.warps, "num_stages": chosen.stages, **dict(chosen.compiler_options)}
    if device.capability:
        options["maxnreg"] = 255  # an SM holds one CTA, so ptxas must not spill to make room for a second
    return GemmKernel(portable_gemm, config, chosen.tile.m, False, options)
