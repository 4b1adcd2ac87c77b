"""The hopper backend: which variant of the Gluon kernel a plan means."""

from __future__ import annotations

import torch

from tilewright.kernels.arguments import Access, Gather, HopperConfig
from tilewright.kernels.hopper.kernel import hopper_gemm
from tilewright.lowering.gemm import GemmKernel, access, common_config, operand
from tilewright.lowering.operands import Operands
from tilewright.planning.hopper import Resources, can_cluster, resources
from tilewright.planning.tiles import KernelConfig, quantizes
from tilewright.runtime.launch import Buffer, Pointer
from tilewright.runtime.triton_versions import THREE_CONSUMERS_HOLD_A_BIAS
from tilewright.spec.problem import Device

_SLOTS = Pointer(Buffer.GATHER, 0, torch.int32, 4)


def gemm_kernel(
    operands: Operands, chosen: KernelConfig, cuts_tiles: bool, device: Device, batch_invariant: bool
) -> GemmKernel:
    """Neither the schedule nor the budget is compiled in."""
    needs = resources(operands.problem, device, chosen, batch_invariant)
    assert isinstance(needs, Resources), needs
    c, out, consumer_m = operands.c, operands.outputs[0], chosen.tile.m // needs.consumers
    # A slot of the staging pipeline has the output's dtype and order.
    stages_c = bool(c and c.aligned and (c.base.dtype, c.transposed) == (out.base.dtype, out.transposed))
    clusters = can_cluster(operands.problem, chosen, batch_invariant)
    config = HopperConfig(
        **common_config(operands, chosen.tile, needs.panels, needs.slice_n, tma=True),
        instruction=needs.instruction,
        swapped=chosen.swapped,
        stages=chosen.stages,
        consumers=needs.consumers,
        consumer_m=consumer_m,
        staging_slots=needs.staging_slots,
        c=access((c,), tma=True) if c and stages_c else Access(0),
        early_bias=needs.early_bias and (needs.consumers < 3 or THREE_CONSUMERS_HOLD_A_BIAS),
        worker_warps=needs.worker_warps,
        worker_registers=needs.worker_registers,
        quantizes=quantizes(operands.problem),
        can_cluster=clusters,
        warms_up=clusters and not operands.problem.groups,
        merges_panels=needs.merges_panels,
    )
    assert not config.merges_panels or (config.b.tma and not config.b.transposed), "one WGMMA cannot span these panels"
    options = {"num_warps": chosen.warps // needs.consumers, "maxnreg": needs.launch_registers}
    staged_c = operand(c, config.c, (consumer_m, needs.slice_n), True) if c and stages_c else (None, None)
    gather = Gather(_SLOTS, operands.gather_repeats) if operands.gather_repeats else None
    return GemmKernel(hopper_gemm, config, consumer_m, True, options, (*staged_c, gather, None, None, None))
