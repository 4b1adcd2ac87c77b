"""DeepGEMM as a peer of `tilewright bench --peers`: dense, grouped and masked products, in bf16 and in block FP8.

It needs a Hopper GPU and nvcc. With torch 2.11:

    pip install --no-deps sgl-deep-gemm==0.1.4.post1 apache-tvm-ffi==0.1.11

Two things that it needs are not timed: padding each group's rows, and laying out the scales of `a` for its TMA.
"""

from __future__ import annotations

import functools
import itertools

import deep_gemm
import torch
from torch import Tensor

from tilewright.commands.bench.cases import ProductCase
from tilewright.commands.bench.peers import PeerCall, Prepare
from tilewright.measure.stand_ins import StandIns
from tilewright.measure.workload import Workload
from tilewright.spec.problem import SCALE_BLOCK, ceil_div, round_up

NAME, VERSION = "DeepGEMM", deep_gemm.__version__

_KNOWN_FIELDS = {"m", "n", "k", "dtype", "layout", "groups", "pass", "scale_a", "scale_b"}
_PRECISIONS = {(None, None, None), ("bf16", None, None), ("e4m3", "1x128", "128x128")}
_GRAIN = 64
"""Of N, and of K in bf16. Its grouped bf16 kernels refuse any other K."""
_SCALES_IN_16_BYTES = 4
_NO_GROUP = -1

Operand = Tensor | tuple[Tensor, Tensor]
"""bf16 values, or FP8 ones with their scales."""


def contenders(case: object) -> dict[str, Prepare]:
    """It runs with dependent launch and without, as either may be the faster."""
    if not isinstance(case, ProductCase) or not _can_run(case.workload):
        return {}
    shape = case.workload.shape
    form = _masked if shape.pass_name == "masked" else _grouped if shape.groups else _dense

    def prepare(pdl: bool, operands: StandIns) -> PeerCall:
        call = form(case.workload, operands)

        def run() -> None:
            deep_gemm.set_pdl(pdl)  # the setting is the whole process's; a graph keeps it
            call.run()

        return call._replace(run=run)

    return {NAME: functools.partial(prepare, False), f"{NAME}+PDL": functools.partial(prepare, True)}


def _can_run(workload: Workload) -> bool:
    """Whether it is a plain `x @ weight.T`, on a card whose kernels take fp32 scales."""
    shape = workload.shape
    is_plain = shape.fields().keys() <= _KNOWN_FIELDS and shape.layout in (None, "row-col") and not workload.listed
    has_spare_rows = shape.groups and shape.pass_name != "masked" and sum(workload.sizes) < shape.m
    return (
        is_plain
        and not has_spare_rows
        and shape.pass_name in (None, "forward", "masked")
        and (shape.dtype, shape.scale_a, shape.scale_b) in _PRECISIONS
        and shape.n % _GRAIN == shape.k % (SCALE_BLOCK if shape.scale_a else _GRAIN) == 0
        and torch.cuda.get_device_capability()[0] == 9
    )


def _dense(workload: Workload, operands: StandIns) -> PeerCall:
    product = deep_gemm.fp8_gemm_nt if workload.shape.scale_a else deep_gemm.bf16_gemm_nt
    a, b, out = _left(operands.a, operands.scale_a), _right(operands), operands.out
    # This build compiles N and K in only if asked. Upstream's does so by default.
    return PeerCall(lambda: product(a, b, out, compiled_dims="nk"), lambda: out)


def _grouped(workload: Workload, operands: StandIns) -> PeerCall:
    """Each group is padded to whole tiles, and each row is told its group."""
    is_fp8 = workload.shape.scale_a is not None
    product = deep_gemm.m_grouped_fp8_gemm_nt_contiguous if is_fp8 else deep_gemm.m_grouped_bf16_gemm_nt_contiguous
    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()
    starts = list(itertools.accumulate((round_up(size, alignment) for size in workload.sizes), initial=0))
    groups = torch.full((starts[-1],), _NO_GROUP, dtype=torch.int32)
    for group, size in enumerate(workload.sizes):
        groups[starts[group] : starts[group] + size] = group
    groups = groups.to(operands.a.device)
    places = (groups != _NO_GROUP).nonzero()[:, 0]

    def padded(rows: Tensor) -> Tensor:
        as_bytes = rows.flatten().view(torch.uint8).view(len(rows), -1)  # torch cannot index FP8
        return as_bytes.new_zeros(len(groups), as_bytes.shape[1]).index_copy_(0, places, as_bytes).view(rows.dtype)

    a, b = _left(padded(operands.a), padded(operands.scale_a) if is_fp8 else None), _right(operands)
    out = operands.out.new_full((len(groups), workload.shape.n), torch.nan)
    return PeerCall(lambda: product(a, b, out, groups), lambda: out[places])


def _masked(workload: Workload, operands: StandIns) -> PeerCall:
    is_fp8 = workload.shape.scale_a is not None
    product = deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked if is_fp8 else deep_gemm.m_grouped_bf16_gemm_nt_masked
    a, b, out = _left(operands.a, operands.scale_a), _right(operands), operands.out
    expected_rows = max(ceil_div(sum(workload.sizes), len(workload.sizes)), 1)
    return PeerCall(lambda: product(a, b, out, operands.bounds, expected_rows), lambda: out)


def _left(a: Tensor, scale: Tensor | None) -> Operand:
    """With scales that run along M, from 16 bytes. Given any others, each call would launch a transpose."""
    if scale is None:
        return a
    *stack, rows, blocks = scale.shape
    return a, scale.new_zeros(*stack, blocks, round_up(rows, _SCALES_IN_16_BYTES)).mT[..., :rows, :].copy_(scale)


def _right(operands: StandIns) -> Operand:
    """The weights as N×K, which is how they lie."""
    return operands.b.mT if operands.scale_b is None else (operands.b.mT, operands.scale_b.mT)
