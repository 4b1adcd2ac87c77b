"""The kernels that quantise compile without defects, move 16 bytes at a time, and round only once."""

import re

import pytest
import torch

from tilewright.planning.devices import CATALOG

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from offline.passes import empty, launches
from tilewright.lowering.moe_kernels import KernelSteps
from tilewright.lowering.moe_steps import Routing
from tilewright.lowering.quantize import quantize
from tilewright.runtime.compiler import compile_variant, variant_of

E4M3 = torch.float8_e4m3fn


def blocks(launcher, m=4096):
    quantize(launcher, empty(m, 7168), "1x128", E4M3)


def usual(launcher, m=4096):
    blocks(launcher, m)
    quantize(launcher, empty(7168, 4096).mT, "128x128", E4M3)
    quantize(launcher, empty(m, 7168), "tensor", torch.float8_e5m2)
    quantize(launcher, empty(m, 32768), "row", torch.int8)
    KernelSteps(launcher).gather_quantized(empty(m, 7168), Routing(None, None, None, empty(m, 8, dtype=torch.int32)))


def ptx_of(card, case):
    return "".join(compile_variant(variant_of(launch, CATALOG[card])).asm["ptx"] for launch in launches(card, case))


@pytest.mark.parametrize(("card", "case"), [("h100", usual), ("l40s", blocks)])
def test_no_defects_and_one_exact_rounding(in_compiler_process, card, case):
    assert in_compiler_process("offline.passes:defects", card, case) == []
    ptx = in_compiler_process("offline.test_quantize_kernels:ptx_of", card, case)
    assert set(re.findall(r"\b(?:div|rcp|fma)\.\S*f32", ptx)) == {"div.rn.f32"}
    assert not re.findall(r"\bcvt\.\S*f16\.f32|\.ftz\b", ptx)


def test_all_but_scales_and_indices_moves_in_vectors(in_compiler_process):
    ptx = in_compiler_process("offline.test_quantize_kernels:ptx_of", "h100", usual)
    accesses = set(re.findall(r"\b(ld|st)\.global[\w.:]*?(\.v\d)?\.b(\d+)", ptx))
    assert accesses == {(kind, lanes, "32") for kind in ("ld", "st") for lanes in ("", ".v4")}


def test_neither_the_rows_nor_the_budget_are_compiled_in():
    def variants(m, sms):
        return {variant_of(launch, CATALOG["h100"]) for launch in launches("h100", usual, m, sms=sms)}

    assert all(variants(m, sms) == variants(4096, 16) for m, sms in [(2, 1), (33, 131), (999_999, 132)])
