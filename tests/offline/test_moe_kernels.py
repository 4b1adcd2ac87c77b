"""The kernels round the layer's products compile without defects, and move their matrices 16 bytes at a time."""

import re
from unittest import mock

import pytest
import torch
from targets import BF16, FP16, FP32

import tilewright as tw
from tilewright.planning.devices import CATALOG

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from offline.inspection import defects_of_launch
from tilewright.lowering.launcher import Launcher
from tilewright.lowering.moe_kernels import KernelSteps
from tilewright.lowering.moe_steps import RowGradients
from tilewright.runtime import direct
from tilewright.runtime.compiler import compile_variant, variant_of

SWIGLU = tw.Gated("silu")
GPT_OSS = tw.Gated("silu", interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)
CASES = {
    "qwen": {},
    "gpt-oss": {"top_k": 4, "size": 2880, "width": 2880, "activation": GPT_OSS, "biased": True},
    "budget": {"sms": 16, "activation": GPT_OSS, "biased": True},
    "odd": {"top_k": 10, "size": 2049, "width": 767, "dtype": FP16, "activation": "gelu", "biased": True},
    "only-down": {"activation": None, "unwanted": ("grad_hidden", "grad_preact", "grad_weights")},
    "frozen-experts": {"activation": tw.Gated("relu"), "unwanted": ("weighted",)},
    "fp32": {"top_k": 1, "dtype": FP32, "activation": tw.Gated("gelu_tanh"), "biased": True},
}


def launches(
    card, tokens=8192, top_k=8, size=2048, width=768, dtype=BF16, activation=SWIGLU, biased=False, sms=None, unwanted=()
):
    """Those of a forward and a backward pass, with both kinds of sort."""
    device, experts = CATALOG[card], 128
    steps = KernelSteps(Launcher(device, sms or device.sms))

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    with mock.patch.object(direct, "launch") as launch:
        steps.sort(empty(2, top_k, dtype=torch.int64), experts)
        routing = steps.sort(empty(tokens, top_k, dtype=torch.int64), experts)
        rows, weights = steps.gather(empty(tokens, size), routing), empty(tokens, top_k, dtype=FP32)
        hidden, bias = empty(len(rows), width), empty(experts, size) if biased else None
        preact = empty(len(rows), width * (2 if isinstance(activation, tw.Gated) else 1))
        job = RowGradients(preact, weights, rows, hidden, bias, preact, hidden, weights)
        steps.differentiate(job._replace(**dict.fromkeys(unwanted)), routing, activation)
        steps.add_dots(job, empty(width // 32, len(rows), dtype=FP32), routing)
        for factors in (weights, None):
            steps.combine(rows, routing, factors)
            if biased:
                steps.sum_by_expert(rows, routing, factors, bias)
    return [direct.describe(*call.args[:4], device) for call in launch.call_args_list]


def defects(card, case):
    return [defect for launch in launches(card, **CASES[case]) for defect in defects_of_launch(launch, CATALOG[card])]


def accesses(case):
    """For each kernel, the widths in bytes of its loads and stores of global memory."""
    found = {}
    for launch in launches("h100", **CASES[case]):
        compiled = compile_variant(variant_of(launch, CATALOG["h100"]))
        for kind, lanes, bits in re.findall(r"\b(ld|st)\.global[\w.:]*?(?:\.v(\d))?\.b(\d+)", compiled.asm["ptx"]):
            found.setdefault(compiled.name, set()).add((kind, int(lanes or 1) * int(bits) // 8))
    return found


@pytest.mark.parametrize(
    ("card", "case"), [*(("h100", case) for case in CASES), ("a100", "gpt-oss"), ("mi300x", "gpt-oss")]
)
def test_no_defects(in_compiler_process, card, case):
    assert in_compiler_process("offline.test_moe_kernels:defects", card, case) == []


@pytest.mark.parametrize("case", ["qwen", "gpt-oss"])
def test_matrices_move_in_vectors(in_compiler_process, case):
    """Row numbers and routing weights take 4 bytes; a lone element of a matrix would take 2."""
    found = in_compiler_process("offline.test_moe_kernels:accesses", case)
    for kernel in ("spread_tokens", "combine_rows", "differentiate_rows"):
        assert {("ld", 16), ("st", 16)} <= found[kernel], kernel
        assert min(size for _, size in found[kernel]) == 4, kernel
    assert case == "qwen" or ("ld", 16) in found["sum_columns"]


def test_the_number_of_tokens_is_not_compiled_in():
    def variants(tokens):
        return {variant_of(launch, CATALOG["h100"]) for launch in launches("h100", tokens, biased=True)}

    assert all(variants(tokens) <= variants(8192) for tokens in (1, 16, 33, 257, 1000, 2**20))


def test_a_budget_is_not_compiled_in():
    def variants(sms):
        return [variant_of(launch, CATALOG["h100"]) for launch in launches("h100", biased=True, sms=sms)]

    assert variants(1) == variants(16) == variants(None)
