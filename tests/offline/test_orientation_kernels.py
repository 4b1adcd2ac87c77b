"""The kernel that quantises in both orientations compiles without defects, and moves 16 bytes at a time."""

import re

import pytest
import torch
from moe_layers import GPT_OSS

from tilewright.planning.devices import CATALOG

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

import triton

from offline.passes import empty, launches
from offline.spills import beyond_spills
from tilewright.lowering.moe_steps import Routing
from tilewright.lowering.orientation_kernels import KernelQuantizer
from tilewright.lowering.orientations import Weighting, new_orientations
from tilewright.runtime.compiler import compile_variant, variant_of
from tilewright.spec.problem import Gated

BOTH = (True, True)


def tokens(launcher, m=4096):
    x = empty(m, 4096)
    KernelQuantizer(launcher).fill(new_orientations(x, x.shape, BOTH), x, False)


def weights(launcher, dtype=torch.bfloat16):
    weight = empty(8, 1536, 2048, dtype=dtype)
    KernelQuantizer(launcher).fill(new_orientations(weight, weight.shape, BOTH, square=True), weight, True)


def gpt_oss_experts(launcher):
    experts(launcher, activation=GPT_OSS)


def experts(launcher, m=4096, activation=Gated()):  # noqa: B008
    quantizer, x, grad, preact = KernelQuantizer(launcher), empty(m, 2048), empty(8 * m, 768), empty(8 * m, 1536)
    strips = quantizer.strips_of(Routing(*[empty(*shape, dtype=torch.int32) for shape in ([64], [0], [8 * m], [m, 8])]))
    quantizer.fill(new_orientations(x, (8 * m, 2048), BOTH, strips=strips), x, False, strips, gathers=True)
    weighted = new_orientations(x, grad.shape, (False, True), strips=strips)
    weighting = Weighting(empty(m, 8, dtype=torch.float32), weighted, empty(m, 8, dtype=torch.float32))
    target = new_orientations(x, preact.shape, BOTH, strips=strips)
    quantizer.fill_gradient(target, grad, preact, activation, strips, weighting)


def usual(launcher, m=4096):
    tokens(launcher, m)
    weights(launcher)
    experts(launcher, m)


def others(launcher):
    tokens(launcher)
    weights(launcher)
    weights(launcher, torch.float32)
    gradient(launcher, 4096, "gelu")


def gradient(launcher, width, activation):
    preact = empty(4096, width)
    target = new_orientations(preact, preact.shape, BOTH)
    KernelQuantizer(launcher).fill_gradient(target, empty(4096, 4096), preact, activation)


def gated_gradient(launcher):
    gradient(launcher, 8192, Gated())


def ptx_of(card, case):
    return "".join(compile_variant(variant_of(launch, CATALOG[card])).asm["ptx"] for launch in launches(card, case))


@pytest.mark.parametrize(("card", "case"), [("h100", others), ("l40s", tokens)])
def test_no_defects(in_compiler_process, card, case):
    assert in_compiler_process("offline.passes:defects", card, case) == []


@pytest.mark.parametrize("case", [experts, gpt_oss_experts])
def test_the_experts_gradient_spills_little(in_compiler_process, case):
    """It has three results. docs/architecture.md lists the spill."""
    assert beyond_spills(in_compiler_process("offline.passes:defects", "h100", case), 64) == []


def test_a_gate_s_gradient_spills_only_after_triton_3_6(in_compiler_process):
    defects = in_compiler_process("offline.passes:defects", "h100", gated_gradient)
    assert beyond_spills(defects, 0 if triton.__version__.startswith("3.6") else 48) == []


def test_all_but_scales_and_indices_moves_in_vectors(in_compiler_process):
    ptx = in_compiler_process("offline.test_orientation_kernels:ptx_of", "h100", usual)
    assert set(re.findall(r"\b(?:ld|st)\.global[\w.:]*?\.b(\d+)", ptx)) == {"32"}


def test_neither_the_rows_nor_the_budget_are_compiled_in():
    def variants(m, sms):
        return {variant_of(launch, CATALOG["h100"]) for launch in launches("h100", usual, m, sms=sms)}

    assert all(variants(m, sms) == variants(4096, 16) for m, sms in [(2, 1), (33, 131), (999_999, 132)])
