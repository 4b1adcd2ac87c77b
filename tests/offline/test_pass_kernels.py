"""The kernels that stand in for torch's under a budget compile without defects, and move 16 bytes at a time."""

import re

import pytest
import torch
from targets import FP16, FP32

import tilewright as tw
from tilewright.planning.devices import CATALOG

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from offline.passes import empty, launches
from tilewright.lowering.passes import copy, differentiate, fill, owners_of_rows, sum_into
from tilewright.runtime.compiler import compile_variant, variant_of

GPT_OSS = tw.Gated("silu", interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)


def usual(launcher, m=4096):
    fill(launcher, empty(m, 8), 1.0)
    copy(launcher, empty(m, 768), empty(m, 768, dtype=FP32))
    sum_into(launcher, empty(1, 768), empty(m, 768), 1.0)
    sum_into(launcher, empty(1, m, 768), empty(4, m, 768), 0.5)
    differentiate(launcher, empty(m, 1536), empty(m, 768), empty(m, 1536), tw.Gated("silu"))


def dense_layers(launcher):
    for activation, width in (("gelu", 768), ("gelu_tanh", 768), (tw.Gated("gelu"), 1536), (GPT_OSS, 1536)):
        preact, hidden = empty(4096, width), empty(4096, 768)
        differentiate(launcher, preact, hidden, preact, activation, hidden)
        differentiate(launcher, preact, hidden, preact, activation, hidden, empty(1, width))
    differentiate(launcher, None, None, preact, tw.Gated("silu"), hidden)


def unusual(launcher):
    copy(launcher, empty(3, 512, 768), empty(3, 768, 512).mT)
    copy(launcher, empty(99, 767, dtype=torch.float64), empty(dtype=FP16).expand(99, 767), 0.5)
    sum_into(launcher, empty(96, 1), empty(96, 768), 1.0)
    sum_into(launcher, empty(99, 1, dtype=FP32), empty(99, 767), 1.0)
    differentiate(launcher, empty(99, 1534), empty().expand(99, 767), empty(99, 1534), GPT_OSS)
    preact, hidden = empty(99, 1534, dtype=FP32), empty(99, 767, dtype=FP32)
    differentiate(launcher, preact, hidden, preact, tw.Gated("gelu"), hidden, empty(1, 1534))


def owners(launcher):
    bounds, indices = empty(9, dtype=torch.int32), empty(9, dtype=torch.int64)
    owners_of_rows(launcher, empty(99, 8), 4, bounds, True, indices)
    owners_of_rows(launcher, empty(9, 99, 8), 9, bounds, False, None)


def narrowest_loads():
    """In bytes, of each launch that loads."""
    texts = [compile_variant(variant_of(launch, CATALOG["h100"])).asm["ptx"] for launch in launches("h100", usual)]
    loads = [re.findall(r"\bld\.global[\w.:]*?(?:\.v(\d))?\.b(\d+)", text) for text in texts]
    return [min(int(lanes or 1) * int(bits) // 8 for lanes, bits in found) for found in loads if found]


@pytest.mark.parametrize(
    ("card", "case"), [("h100", usual), ("h100", unusual), ("h100", owners), ("h100", dense_layers), ("mi300x", usual)]
)
def test_no_defects(in_compiler_process, card, case):
    assert in_compiler_process("offline.passes:defects", card, case) == []


def test_matrices_are_read_in_vectors(in_compiler_process):
    assert set(in_compiler_process("offline.test_pass_kernels:narrowest_loads")) == {16}


def test_neither_the_rows_nor_the_budget_are_compiled_in():
    def variants(m, sms):
        return {variant_of(launch, CATALOG["h100"]) for launch in launches("h100", usual, m, sms=sms)}

    one_chunk_or_more = variants(512, 16) | variants(4096, 16)
    assert all(variants(m, sms) <= one_chunk_or_more for m, sms in [(5, 1), (33, 131), (1025, 132), (999_999, 7)])
