"""The expert layer's kernels for a few tokens compile without defects, and wait for earlier kernels where they must."""

import re
from unittest import mock

import pytest
import torch
from moe_layers import GPT_OSS
from quantized import E4M3
from targets import BF16, FP16, FP32

import tilewright as tw
from tilewright.planning.devices import CATALOG
from tilewright.spec.problem import ceil_div

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from offline.inspection import defects_of_launch
from offline.ordering import Flow
from offline.spills import beyond_spills
from tilewright.lowering import moe_few_tokens_decoding
from tilewright.lowering.launcher import Launcher
from tilewright.lowering.moe_few_tokens import Experts, run
from tilewright.lowering.recorder import Recorder
from tilewright.runtime import direct
from tilewright.runtime.compiler import compile_variant, variant_of

H100, SWIGLU = CATALOG["h100"], tw.Gated("silu")
CASES = {
    "qwen": {},
    "qwen-fp8": {"fp8": 128},
    "deepseek-fp8": {"size": 7168, "width": 2048, "fp8": 128},
    "fp8-by-rows": {"size": 7168, "width": 2048, "fp8": 1, "activation": GPT_OSS, "biased": True},
    "mixtral": {"top_k": 2, "size": 4096, "width": 14336},
    "gpt-oss": {"top_k": 4, "size": 2880, "width": 2880, "activation": GPT_OSS, "biased": True},
    "budget": {"sms": 16, "size": 7168, "biased": True},
    "odd": {"top_k": 10, "size": 2049, "width": 767, "dtype": FP16, "activation": "gelu", "biased": True},
    "gpt-oss-mxfp4": {"top_k": 4, "size": 2880, "width": 2880, "activation": GPT_OSS, "biased": True, "bits": "mxfp4"},
    "qwen-int4": {"bits": "int4"},
    "nvfp4-budget": {"sms": 16, "dtype": FP16, "bits": "nvfp4"},
    "mixtral-mxfp4": {"top_k": 2, "size": 4096, "width": 14336, "bits": "mxfp4"},
    "qwen-e4m3-weights": {"bits": (128, 128)},
    "fp32": {"top_k": 1, "dtype": FP32, "activation": None},
}
WAIT, RELEASE = r"griddepcontrol\.wait", r"griddepcontrol\.launch_dependents"
ACCESS, VECTOR_LOAD, STORE = r"(@\S+ )?(ld|st)\.global", r"(@\S+ )?ld\.global\.v4", r"(@\S+ )?st\.global"


def calls(
    device,
    tokens=1,
    top_k=8,
    size=2048,
    width=768,
    dtype=BF16,
    activation=SWIGLU,
    biased=False,
    fp8=0,
    bits=None,
    sms=None,
):
    """Those of `direct.launch`. `fp8` is the number of rows that share a scale, and `bits` a weight-only format."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def experts(rows, cols):
        scale = empty(32, ceil_div(rows, fp8), ceil_div(cols, 128), dtype=FP32) if fp8 else None
        weight = empty(32, rows, cols, dtype=E4M3 if fp8 else dtype)
        bias = empty(32, rows) if biased else None
        return (tw.quantize(weight, bits), bias) if bits else Experts(weight, scale, bias)

    products = experts(width * (2 if isinstance(activation, tw.Gated) else 1), size), experts(size, width)
    x, routing = empty(tokens, size), (empty(tokens, top_k, dtype=torch.int64), empty(tokens, top_k, dtype=FP32))
    with mock.patch.object(direct, "launch") as launch:
        (moe_few_tokens_decoding.run if bits else run)(
            Launcher(device, sms or device.sms), x, x, *products, *routing, activation
        )
    return launch.call_args_list


def launches(device, **case):
    return [direct.describe(*call.args[:4], device, **call.kwargs) for call in calls(device, **case)]


def defects(card, case, traced=False):
    device = CATALOG[card]
    found = [Recorder().instrument(each, device) if traced else each for each in launches(device, **CASES[case])]
    return [defect for launch in found for defect in defects_of_launch(launch, device)]


def ptx_of(case):
    return [compile_variant(variant_of(launch, H100)).asm["ptx"] for launch in launches(H100, **CASES[case])]


@pytest.mark.parametrize(
    ("card", "case"),
    [
        *(("h100", case) for case in CASES),
        ("a100", "gpt-oss"),
        ("l40s", "qwen-fp8"),
        ("mi300x", "qwen"),
        ("a100", "qwen-e4m3-weights"),
        ("b200", "qwen-int4"),
    ],
)
def test_no_defects(in_compiler_process, card, case):
    assert in_compiler_process(f"{__name__}:defects", card, case) == []


def test_quantised_experts_on_sm_120_keep_to_their_known_spill(in_compiler_process):
    assert beyond_spills(in_compiler_process(f"{__name__}:defects", "rtx5090", "gpt-oss-mxfp4"), 16) == []


@pytest.mark.parametrize("case", ["budget", "qwen-int4"])
def test_no_defects_in_a_trace(in_compiler_process, case):
    assert in_compiler_process(f"{__name__}:defects", "h100", case, True) == []


@pytest.mark.parametrize("case", ["qwen", "mixtral"])
def test_only_the_second_kernel_loads_before_its_wait_and_only_what_the_first_does_not_write(in_compiler_process, case):
    up, down = map(Flow, in_compiler_process(f"{__name__}:ptx_of", case))
    early_up, early_down = (flow.reached([0], flow.find(WAIT)) for flow in (up, down))
    assert up.find(WAIT, early_up) and up.find(RELEASE)
    assert not up.find(ACCESS, early_up) and not up.find(RELEASE, early_up)
    assert not down.find(STORE, early_down) and not down.find(RELEASE, early_down)
    # A thread loads 16 vectors of two rows of weights, and then 8 of the activations.
    assert (len(down.find(VECTOR_LOAD, early_down)), len(down.find(VECTOR_LOAD))) == (16, 24)


def test_quantised_experts_move_in_vectors_and_keep_the_same_order(in_compiler_process):
    up, down = map(Flow, in_compiler_process(f"{__name__}:ptx_of", "qwen-int4"))
    early_up, early_down = (flow.reached([0], flow.find(WAIT)) for flow in (up, down))
    assert up.find(WAIT, early_up) and not up.find(ACCESS, early_up) and not up.find(RELEASE, early_up)
    # A thread loads three runs of two lines, and then four vectors of the activations for each run.
    assert (len(down.find(VECTOR_LOAD, early_down)), len(down.find(VECTOR_LOAD))) == (6, 18)
    assert not down.find(STORE, early_down) and not down.find(RELEASE, early_down)


def test_fp8_weights_move_in_vectors(in_compiler_process):
    for ptx in in_compiler_process(f"{__name__}:ptx_of", "qwen-fp8"):
        assert "ld.global.v2.b32" in ptx and not re.search(r"ld\.global\S*\.b(8|16)", ptx)


def test_kernels_start_early_only_with_no_budget():
    def grids(device, **case):
        return [(call.args[1], call.args[4]) for call in calls(device, **case)]

    assert grids(H100) == [(8 * 768 // 2, True), (2048 // 2, True)]
    assert grids(H100, sms=131) == [(131, False)] * 2
    assert not any(dependent for _, dependent in grids(CATALOG["a100"]))


@pytest.mark.parametrize("budgets", [(None, None, None), (1, 16, 100)])
def test_neither_the_tokens_nor_the_size_of_a_budget_are_compiled_in(budgets):
    first, *others = (
        [variant_of(launch, H100) for launch in launches(H100, tokens=tokens, sms=sms)]
        for tokens, sms in zip((1, 2, 16), budgets, strict=True)
    )
    assert others == [first] * 2
