"""The variants that are known to spill registers spill no more than their ceilings, and have no other defect."""

import pytest
from quantized import E4M3
from ranks import exchange_of
from targets import FP32

import tilewright as tw

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from offline.passes import empty
from offline.spills import beyond_spills
from tilewright.lowering.quantize import quantize

SIDE = 4096
BLOCKS = SIDE // 128
GPT_OSS = tw.Gated("silu", interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)
HOPPER = {"backend": "hopper", "device": "h100"}


def fp8_product(scale_b, **options):
    a, b, scale_a = empty(SIDE, SIDE, dtype=E4M3), empty(SIDE, SIDE, dtype=E4M3).T, empty(SIDE, BLOCKS, dtype=FP32)
    plan = tw.explain(a, b, scale_a=scale_a, scale_b=empty(*scale_b, dtype=FP32), **options, **HOPPER)
    return "offline.inspection:defects_of_plan", plan


def gate_that_keeps_its_preactivation():
    options = {"activation": GPT_OSS, "preact_out": empty(4 * SIDE, 2048), "sizes": [SIDE] * 4}
    plan = tw.explain(empty(4 * SIDE, 2048), empty(4, 2048, 2048), **options, **HOPPER)
    return "offline.inspection:defects_of_plan", plan


def all_gather_with_a_full_epilogue():
    exchange = exchange_of("all_gather", 8, 8192, 4096, 1024)
    return "offline.fused_variants:defects", exchange, (128, 256), {"bias": True, "activation": "gelu", "c": True}


def unaligned_rows(launcher):
    quantize(launcher, empty(SIDE, 7167), "128x128", E4M3)


def quantizing_unaligned_rows():
    return "offline.passes:defects", "h100", unaligned_rows


def fp8_with_scales_for_each_column():
    return fp8_product((BLOCKS, SIDE))


def fp8_with_a_full_epilogue():
    return fp8_product((BLOCKS, BLOCKS), bias=empty(SIDE), activation="gelu", c=empty(SIDE, SIDE))


# In bytes, for every supported Triton. docs/architecture.md lists them.
CEILINGS = {
    gate_that_keeps_its_preactivation: 450,
    all_gather_with_a_full_epilogue: 64,
    quantizing_unaligned_rows: 100,
    fp8_with_scales_for_each_column: 400,
    fp8_with_a_full_epilogue: 2500,
}


@pytest.mark.parametrize("case", CEILINGS)
def test_it_spills_no_more(in_compiler_process, case):
    assert not beyond_spills(in_compiler_process(*case()), CEILINGS[case])
