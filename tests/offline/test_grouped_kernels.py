"""The kernels of grouped products compile, fit, do not spill or serialise, and can be launched."""

import dataclasses

import pytest
import torch
from targets import BF16, FP32

import tilewright as tw

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

GPT_OSS = tw.Gated("silu", interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)
GROUPS, ROWS = 8, 16384


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def offs(groups=GROUPS):
    return empty(groups, dtype=torch.int32)


def gated_forward(**options):
    epilogue = {"bias": empty(GROUPS, 2048), "activation": GPT_OSS, "preact_out": empty(ROWS, 2048)}
    return tw.explain(empty(ROWS, 2048), empty(GROUPS, 2048, 2048), offs=offs(), **epilogue, **options)


def accumulating_wgrad(**options):
    out = list(empty(GROUPS, 2048, 2048, dtype=FP32))
    return tw.explain(empty(ROWS, 2048).T, empty(ROWS, 2048), offs=offs(), c=out, out=out, **options)


def odd_lists(**options):
    pieces = [empty(1000 + group, 2026) for group in range(GROUPS)]
    return tw.explain(pieces, list(empty(GROUPS, 2030, 2026).mT), **options)


def adapters(**options):
    out, indices = empty(300, 4096), empty(300, dtype=torch.int64)
    options |= {"weight_indices": indices, "c": out, "out": out, "schedule": "split_k"}
    return tw.explain(empty(300, 64), empty(20, 64, 4096), offs=offs(300), **options)


def masked_slabs(**options):
    return tw.explain(empty(GROUPS, 16, 4096), empty(GROUPS, 512, 4096).mT, sizes=offs(), **options)


def gathering(activation="swiglu", **options):
    epilogue = {"activation": activation, "preact_out": empty(ROWS, 2048)}
    plan = tw.explain(empty(ROWS, 2048), empty(GROUPS, 2048, 2048).mT, offs=offs(), **epilogue, **options)
    return dataclasses.replace(plan, _form=plan._form._replace(gather_repeats=8))


def gathering_ungated(**options):
    return gathering("gelu", **options)


CASES = [
    *[("hopper", "h100", case) for case in (gated_forward, accumulating_wgrad, odd_lists, adapters, masked_slabs)],
    ("hopper", "h100", gathering),
    ("hopper", "h100", gathering_ungated),
    ("triton", "h100", accumulating_wgrad),
    ("triton", "a100", gated_forward),
    ("triton", "b200", masked_slabs),
    ("triton", "mi300x", odd_lists),
]


@pytest.mark.parametrize(("backend", "card", "case"), CASES)
def test_grouped_kernels(in_compiler_process, backend, card, case):
    plan = case(backend=backend, device=card)
    defects = in_compiler_process("offline.inspection:defects_of_plan", plan)
    assert not defects, f"{plan.summary}: {'; '.join(defects)}"
