"""The kernel that quantises in both orientations compiles without defects, and moves its values in vectors."""

import re

import pytest
import torch

from tilewright.planning.devices import CATALOG

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")


from offline.passes import empty, launches
from offline.spills import beyond_spills
from tilewright.lowering.moe_steps import Routing
from tilewright.lowering.orientation_kernels import KernelQuantizer
from tilewright.lowering.orientations import new_orientations
from tilewright.runtime.compiler import compile_variant, variant_of

BOTH = (True, True)


def tokens(launcher, m=4096):
    x = empty(m, 4096)
    KernelQuantizer(launcher).fill(new_orientations(x, x.shape, BOTH), x, False)


def weights(launcher, dtype=torch.bfloat16):
    weight = empty(8, 1536, 2048, dtype=dtype)
    KernelQuantizer(launcher).fill(new_orientations(weight, weight.shape, BOTH, square=True), weight, True)


def experts(launcher, m=4096):
    quantizer, x = KernelQuantizer(launcher), empty(m, 2048)
    strips = quantizer.strips_of(Routing(*[empty(*shape, dtype=torch.int32) for shape in ([64], [0], [8 * m], [m, 8])]))
    quantizer.fill(new_orientations(x, (8 * m, 2048), BOTH, strips=strips), x, False, strips, gathers=True)


def usual(launcher, m=4096):
    tokens(launcher, m)
    weights(launcher)
    experts(launcher, m)


def wide_weights(launcher):
    weights(launcher, torch.float32)


def ptx_of(card, case):
    return "".join(compile_variant(variant_of(launch, CATALOG[card])).asm["ptx"] for launch in launches(card, case))


@pytest.mark.parametrize(("card", "case"), [("h100", usual), ("h100", wide_weights), ("l40s", tokens)])
def test_no_defect_but_a_small_spill(in_compiler_process, card, case):
    """Two CTAs that spill a little are faster than one that does not. docs/architecture.md lists the spill."""
    assert beyond_spills(in_compiler_process("offline.passes:defects", card, case), 128) == []


def test_all_but_scales_and_indices_moves_in_vectors(in_compiler_process):
    ptx = in_compiler_process("offline.test_orientation_kernels:ptx_of", "h100", usual)
    assert set(re.findall(r"\b(?:ld|st)\.global[\w.:]*?\.b(\d+)", ptx)) == {"32"}


def test_neither_the_rows_nor_the_budget_are_compiled_in():
    def variants(m, sms):
        return {variant_of(launch, CATALOG["h100"]) for launch in launches("h100", usual, m, sms=sms)}

    assert all(variants(m, sms) == variants(4096, 16) for m, sms in [(2, 1), (33, 131), (999_999, 132)])
