"""The launches of a plan for the thin kernel."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from tilewright.kernels.arguments import EpilogueInputs, Matrix, Schedule, Tiling
from tilewright.kernels.few_rows import FewRowsConfig, few_rows_gemm
from tilewright.kernels.thin import ThinConfig, ThinSumConfig, sum_thin_slices, thin_gemm
from tilewright.lowering.decoding import coded_matrix, coding_config
from tilewright.lowering.gemm import epilogue_config
from tilewright.lowering.operands import Operands
from tilewright.lowering.preparation import Scratch
from tilewright.lowering.views import View
from tilewright.planning import few_rows, thin
from tilewright.planning.planner import config_of
from tilewright.runtime.launch import Constant, Launch
from tilewright.spec.plan import Plan
from tilewright.spec.problem import MAX_DIMENSION, Device

_PIECE = 16


def thin_launches(
    operands: Operands,
    plan: Plan,
    shared_arguments: tuple[EpilogueInputs, Tiling, Schedule],
    device: Device,
    most_ctas: int,
    scratch: Scratch,
) -> list[Launch]:
    assert plan.tile
    if operands.coded:
        return [_decoding_launch(operands, plan, shared_arguments, device)]
    (m, n, k), (_, _, schedule), a, (b,) = plan.tile, shared_arguments, operands.a, operands.bs
    by_vector = thin.is_for_vectors(plan.tile)
    # A vector and its matrix meet in registers, so they are read alike.
    are_wide = (a.storable and b.storable,) * 2 if by_vector else (a.storable, b.storable)
    outputs = tuple(_matrix(view, view.storable and not by_vector) for view in operands.outputs)
    slots = scratch.reserve(schedule.shared * schedule.splits * m * n, torch.float32) if schedule.splits else None
    arguments = (outputs, *shared_arguments, slots)
    fields: dict[str, Any] = vars(epilogue_config(operands, config_of(plan), tma=False)) | {"tile_m": m, "out_n": n}
    fields |= {"awaits_previous": device.has_dependent_launch, "far": any(map(_is_far, (a, b, *operands.outputs)))}

    config = ThinConfig(**fields, tile_k=k, lanes=k // plan.stages * by_vector)
    options = {"num_warps": plan.warps, "num_stages": 1 if by_vector else plan.stages}
    if by_vector and device.capability:
        # With no limit, ptxas saves registers by waiting for each load in turn. Runs with gaps need an offset for each.
        options["maxnreg"] = 128 if a.col_stride == b.col_stride == 1 else 255
    launches = [Launch(thin_gemm, plan.ctas, (*map(_matrix, (a, b), are_wide), *arguments, Constant(config)), options)]
    if slots:
        summing = ThinSumConfig(**fields, piece=min(m * n, _PIECE))
        ctas = min(schedule.shared * m * n // summing.piece, most_ctas)
        launches.append(Launch(sum_thin_slices, ctas, (*arguments, Constant(summing)), {"num_warps": 4}))
    return launches


def _decoding_launch(operands: Operands, plan: Plan, shared_arguments: tuple[Any, ...], device: Device) -> Launch:
    assert plan.tile and operands.coded
    (epilogue, tiling, schedule), layout = shared_arguments, few_rows.layout_of(operands.problem, config_of(plan))
    tiles = schedule.whole if schedule.whole > plan.ctas else None
    config = FewRowsConfig(
        **vars(epilogue_config(operands, config_of(plan), tma=False)),
        awaits_previous=device.has_dependent_launch,
        tile_m=plan.tile[0],
        out_n=layout.lines,
        fold=layout.fold,
        team=layout.team,
        runs=layout.runs,
        coding=coding_config(operands.coded.coding, device),
    )
    outputs = tuple(_matrix(view, is_wide=False) for view in operands.outputs)
    arguments = (_matrix(operands.a, is_wide=True), coded_matrix(operands.coded), outputs, epilogue, tiling, tiles)
    options = {
        "num_warps": plan.warps,
        "maxnreg": layout.registers(operands.coded.coding, 1 + config.gated, config.tile_m),
    }
    return Launch(few_rows_gemm, plan.ctas, (*arguments, Constant(config)), options)


def _is_far(view: View) -> bool:
    return (view.rows - 1) * view.row_stride + (view.cols - 1) * view.col_stride > MAX_DIMENSION


def _matrix(view: View, is_wide: bool) -> Matrix:
    """The view for accesses of 16 bytes, or else of single elements.

    Told of an aligned start alone, Triton gives each thread 16 bytes of a run, and moves them one element at a time.
    """
    base = view.base if is_wide else dataclasses.replace(view.base, alignment=view.base.dtype.itemsize)
    return Matrix(*view._replace(base=base).as_fields())
