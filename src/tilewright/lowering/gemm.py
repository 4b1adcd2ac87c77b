"""Which variant of the Hopper kernel or the portable one a plan means, and its operands and scales as arguments."""

from __future__ import annotations

import dataclasses
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tilewright.kernels.arguments import (
    Access,
    BlockScale,
    BlockScales,
    CodedMatrix,
    EpilogueConfig,
    Gather,
    GemmConfig,
    HopperConfig,
    Matrix,
    Operand,
    Panel,
    PortableConfig,
    Weighting,
)
from tilewright.kernels.hopper.kernel import hopper_gemm
from tilewright.kernels.portable import portable_gemm
from tilewright.lowering.decoding import coded_matrix, coding_config
from tilewright.lowering.operands import Operands, column_parts
from tilewright.lowering.views import View
from tilewright.planning import hopper, portable
from tilewright.planning.tiles import (
    KernelConfig,
    block_scales,
    copies_words,
    late_scales,
    output_width,
    pads_depth,
    permutes_tokens,
    planes,
    promotes,
    quantizes,
)
from tilewright.runtime.launch import Buffer, EdgeRows, Integer, Pointer
from tilewright.runtime.triton_versions import THREE_CONSUMERS_HOLD_A_BIAS
from tilewright.spec.problem import SCALE_BLOCK, Device, Gated, ceil_div

_SLOTS = Pointer(Buffer.GATHER, 0, torch.int32, 4)
_FEWEST_ROWS_BY_TMA = 64
_REGISTERS = 2**16


class GemmKernel(NamedTuple):
    """A product's kernel, with its compile-time choices."""

    function: Any
    config: GemmConfig
    block_rows: int
    """The rows of A and of the output that move at a time."""
    in_memory_order: bool
    """The kernel takes a transposed operand or output as its transpose even when it takes it by pointer."""
    options: dict[str, Any]
    own_arguments: tuple[Any, ...] = ()
    """The arguments that only this family takes."""


def epilogue_config(operands: Operands, chosen: KernelConfig, tma: bool) -> EpilogueConfig:
    epilogue, groups = operands.problem.epilogue, operands.problem.groups
    activation, gated = epilogue.evaluated, epilogue.gated
    layout = "plain" if not isinstance(activation, Gated) else "interleaved" if activation.interleaved else "halves"
    return EpilogueConfig(
        grouped=groups is not None,
        ragged_rows=groups is not None and groups.cut != "depth",
        ragged_depth=groups is not None and groups.cut == "depth",
        padded_step=chosen.tile.k if pads_depth(operands.problem, chosen.backend) else 0,
        integers=operands.problem.dtype == torch.int8,
        exact=operands.problem.out_dtype == torch.int32,
        late_scales=late_scales(operands.problem),
        settles=bool(operands.sources),
        has_bias=bool(operands.biases),
        has_c=operands.c is not None,
        activation=activation.activation if isinstance(activation, Gated) else activation,
        gated=gated is not None,
        interleaved=gated is not None and gated.interleaved,
        backward=layout if epilogue.backward else None,
        outputs=tuple(access((view,), tma and view.storable) for view in operands.outputs),
    )


def common_config(
    operands: Operands, chosen: KernelConfig, device: Device, widths: tuple[int, ...], slice_n: int, tma: bool
) -> dict[str, Any]:
    """The fields of `GemmConfig`."""
    tile, one_matrix, count = chosen.tile, len(operands.bs) == 1, planes(operands.problem, device)
    starts = accumulate(widths, initial=0)
    gathered = Access(Access.GATHERED | Access.TRANSPOSED * operands.a.transposed)
    return {
        **vars(epilogue_config(operands, chosen, tma)),
        "tile_m": tile.m,
        "tile_n": tile.n,
        "tile_k": tile.k,
        "out_n": output_width(operands.problem, tile.n),
        "slice_n": slice_n,
        "panels": tuple(Panel(width, start, start * one_matrix) for width, start in zip(widths, starts, strict=False)),
        "a": gathered if operands.gather_repeats else access((operands.a,), tma and operands.a.aligned),
        "b": access(operands.bs, tma and all(view.aligned for view in operands.bs)),
        "planes": count,
        "promotes": promotes(operands.problem) or count > 1,
        "block_scales": block_scales(operands.problem, tile.n),
    }


def access(parts: tuple[View, ...], tma: bool) -> Access:
    order = Access.TRANSPOSED * parts[0].transposed
    if tma:
        return Access(order | Access.TMA | Access.WINDOWED * parts[0].windowed)
    words, gapless = all(part.whole_words for part in parts), all(part.alignment for part in parts)
    return Access(order | Access.WORDS * words | Access.GAPLESS * gapless)


def operand(view: View, reached: Access, block: tuple[int, int], in_memory_order: bool) -> Operand:
    """The view as a kernel's arguments, for blocks of this shape."""
    matrix = Matrix(*(view.in_memory_order() if in_memory_order or reached.tma else view).as_fields())
    if reached.tma:
        return Operand(view.as_tensor_map(*block), matrix if reached.windowed else None)
    return Operand(None, matrix)


def hopper_kernel(
    operands: Operands, chosen: KernelConfig, cuts_tiles: bool, device: Device, batch_invariant: bool
) -> GemmKernel:
    """The Hopper kernel's variant. Neither the schedule nor the budget is compiled in."""
    needs = hopper.resources(operands.problem, device, chosen, batch_invariant)
    assert isinstance(needs, hopper.Resources), needs
    c, out, consumer_m = operands.c, operands.outputs[0], chosen.tile.m // chosen.row_blocks
    # A slot of the staging pipeline has the output's dtype and order.
    stages_c = bool(c and c.aligned and (c.base.dtype, c.transposed) == (out.base.dtype, out.transposed))
    clusters = hopper.can_cluster(operands.problem, chosen)
    config = HopperConfig(
        **common_config(operands, chosen, device, needs.panels, needs.slice_n, tma=True),
        swapped=chosen.swapped,
        stages=chosen.stages,
        consumers=needs.consumers,
        ping_pong=chosen.ping_pong,
        row_blocks=chosen.row_blocks,
        consumer_m=consumer_m,
        staging_slots=needs.staging_slots,
        c=access((c,), tma=True) if c and stages_c else Access(0),
        early_bias=needs.early_bias and (needs.consumers < 3 or THREE_CONSUMERS_HOLD_A_BIAS),
        parts_at_once=hopper.parts_at_once(chosen),
        worker_warps=needs.worker_warps,
        worker_registers=needs.worker_registers,
        quantizes=quantizes(operands.problem),
        can_cluster=clusters,
        copies_words=copies_words(operands.problem, chosen),
        warms_up=clusters and not operands.problem.groups,
        merges_panels=needs.merges_panels,
    )
    if coding := operands.problem.coding:
        config = dataclasses.replace(
            config,
            coding=coding_config(coding, device),
            packing=8 if coding.bits == 4 else 1,
            permutes=permutes_tokens(operands.problem, chosen),
        )
    assert not config.merges_panels or (config.b.tma and not config.b.transposed), "one WGMMA cannot span these panels"
    options = {"num_warps": chosen.warps // needs.consumers, "maxnreg": needs.launch_registers}
    assert stages_c or not config.backward, "a backward epilogue reads its slots"
    c_block = (consumer_m, needs.slice_n * (2 if config.backward == "interleaved" else 1))
    staged_c = operand(c, config.c, c_block, True) if c and stages_c else (None, None)
    gather = Gather(_SLOTS, operands.gather_repeats) if operands.gather_repeats else None
    own_arguments = (*staged_c, gather, *_edge_of(operands, chosen, config), None, None, None)
    return GemmKernel(hopper_gemm, config, consumer_m, True, options, own_arguments)


def _edge_of(operands: Operands, chosen: KernelConfig, config: HopperConfig) -> tuple[Any, Any]:
    """The fields of the kernel's `Edge`."""
    if not hopper.trims_edge(operands.problem, chosen):
        return None, None
    rows = EdgeRows(operands.a.rows, config.consumer_m)
    return dataclasses.replace(operands.a.as_tensor_map(config.consumer_m, config.tile_k), edge=rows), rows


def portable_kernel(
    operands: Operands, chosen: KernelConfig, cuts_tiles: bool, device: Device, batch_invariant: bool
) -> GemmKernel:
    needs = portable.resources(operands.problem, device, chosen, batch_invariant)
    assert isinstance(needs, portable.Resources), needs
    coding = operands.problem.coding
    config = PortableConfig(
        **common_config(operands, chosen, device, needs.panels, needs.slice_n, portable.has_tma(device)),
        precision="tf32" if operands.problem.tf32 else "ieee",
        chiplets=device.chiplets,
        # The budget changes the schedule, so one kernel serves them all where the registers allow it.
        cuts_tiles=cuts_tiles or not portable.is_heavy(chosen.tile, chosen.warps, device),
        awaits_previous=device.has_dependent_launch,
        coding=coding and coding_config(coding, device),
        turned=bool(coding and coding.turned),
        swapped=bool(coding) and not device.is_amd,  # its compiler fails on a grouped tile that is transposed
    )
    if operands.coded:  # TMA is slow to fill a small tile's spare rows with zeros
        tokens = config.a if chosen.tile.m >= _FEWEST_ROWS_BY_TMA else access((operands.a,), tma=False)
        by_tma = portable.has_tma(device) and operands.coded.coding.aligned
        config = dataclasses.replace(config, a=tokens, b=Access(Access.TMA * by_tma))
    options = {"num_warps": chosen.warps, "num_stages": chosen.stages, **dict(chosen.compiler_options)}
    if device.capability:
        # An SM holds one CTA, so ptxas must not spill to make room for a second.
        options["maxnreg"] = min(_REGISTERS // (32 * chosen.warps), 255)
    return GemmKernel(portable_gemm, config, chosen.tile.m, False, options)


def mainloop_scales(operands: Operands) -> BlockScales | CodedMatrix | None:
    if operands.coded:
        return coded_matrix(operands.coded)
    eight_bit = operands.problem.eight_bit
    if not (eight_bit and eight_bit.scalings and eight_bit.has_blocks):
        return None
    shifts = [SCALE_BLOCK.bit_length() - 1 if scaling == "128x128" else 0 for scaling in eight_bit.scalings]
    return BlockScales(*map(BlockScale, map(by_element, operands.scales), shifts))


def epilogue_scales(operands: Operands) -> tuple[Matrix | None, tuple[Matrix, ...] | None]:
    """The scales that the epilogue applies: those of the rows, and those of each part's columns."""
    problem = operands.problem
    if (scaling := late_scales(problem)) is None:
        return None, None
    a, b = operands.scales
    rows = by_element(a)
    if problem.groups and problem.groups.cut != "depth":
        rows = rows._replace(rows=None)
    parts = column_parts(b.transpose(), problem.epilogue.gated)
    return rows, tuple(by_element(part) if scaling == "tensor" else Matrix(*part.as_fields()) for part in parts)


def result_scales(operands: Operands) -> Matrix | None:
    if not quantizes(operands.problem):
        return None
    blocks = ceil_div(operands.outputs[0].cols, SCALE_BLOCK)
    view = View(Pointer(Buffer.OUT_SCALE, 0, torch.float32, 4), (1, 1), (0, 0), 0, blocks, blocks, 1)
    return by_element(view)._replace(rows=None)


def row_weighting(operands: Operands) -> Weighting | None:
    backward = operands.problem.epilogue.backward
    if not (backward and backward.row_weights):
        return None
    weights = Pointer(Buffer.ROW_WEIGHTS, 0, backward.row_weights, backward.row_weights.itemsize)
    return Weighting(_SLOTS, weights, Pointer(Buffer.DOTS, 0, torch.float32, 4), operands.a.rows)


def by_element(view: View) -> Matrix:
    """The view as a `Matrix` with no alignment hints, so that one kernel serves all layouts."""
    base = dataclasses.replace(view.base, alignment=view.base.dtype.itemsize)
    outer, inner = view.batch_strides
    strides = (
        Integer(stride, 64)
        for stride in (outer + inner if view.members else outer, inner, view.row_stride, view.col_stride)
    )
    return Matrix._make((base, view.rows, view.cols, *strides, *(view.members[:3] if view.members else (None,) * 3)))
