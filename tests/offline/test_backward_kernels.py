"""The products of a backward pass that gather or differentiate compile, fit, hardly spill and do not serialise."""

import dataclasses

import pytest
import torch
from moe_layers import GPT_OSS
from targets import BF16, FP32

import tilewright as tw
from offline.spills import beyond_spills
from tilewright.lowering.grouped_call import Gather, GroupedCall, RowBackward
from tilewright.lowering.operands import DenseCall, describe
from tilewright.ops import grouped_programs
from tilewright.planning import choice, planner
from tilewright.planning.devices import CATALOG
from tilewright.spec.plan import Request
from tilewright.spec.problem import BACKWARD_SLICE, Backward

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

TOKENS, TOP_K, SIZE, WIDTH, EXPERTS = 8192, 8, 2048, 768, 128
ROWS = TOKENS * TOP_K
SWIGLU = tw.Gated()


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def gathering(cut, a, b, out, **fields):
    ends, gather = empty(EXPERTS, dtype=torch.int32), Gather(empty(ROWS, dtype=torch.int32), TOP_K)
    return GroupedCall(cut, a, b, None, None, out, None, ends, True, None, None, gather)._replace(**fields)


def through_down(activation=SWIGLU):
    preact, dots = empty(ROWS, WIDTH * Backward(activation).parts), empty(WIDTH // BACKWARD_SLICE, ROWS, dtype=FP32)
    backward = RowBackward(activation, empty(ROWS, dtype=torch.int32), empty(TOKENS, TOP_K, dtype=FP32), dots)
    operands = (empty(TOKENS, SIZE), empty(EXPERTS, SIZE, WIDTH), empty(ROWS, WIDTH))
    return gathering("rows", *operands, c=preact, preact_out=preact, backward=backward)


def through_down_on_a_copy():
    return through_down()._replace(a=empty(ROWS, SIZE), gather=None)


def through_gpt_oss():
    return through_down(GPT_OSS)._replace(b=empty(EXPERTS, WIDTH, SIZE).mT)


def weight_gradient():
    return gathering("depth", empty(TOKENS, SIZE).mT, empty(ROWS, WIDTH), empty(EXPERTS, WIDTH, SIZE).mT)


def gpt_oss_forward():
    epilogue = {"bias": empty(EXPERTS, 2 * WIDTH), "activation": GPT_OSS, "preact_out": empty(ROWS, 2 * WIDTH)}
    return gathering("rows", empty(TOKENS, SIZE), empty(EXPERTS, SIZE, 2 * WIDTH), empty(ROWS, WIDTH), **epilogue)


def on_kernel(plan, kernel):
    config = planner.menu(plan.backend, plan.problem, plan.device, False)[kernel]
    return dataclasses.replace(plan, **config.choices, schedule="data_parallel", multicast=None)


@pytest.mark.parametrize(
    ("case", "backend", "card", "kernel", "most_spilled"),
    [
        (through_down, "hopper", "h100", 0, 0),
        (through_down, "hopper", "h100", 1, 32),
        (through_gpt_oss, "hopper", "h100", 1, 300),
        (weight_gradient, "hopper", "h100", 0, 0),
        (gpt_oss_forward, "hopper", "h100", 0, 32),
        (through_down_on_a_copy, "triton", "h100", 0, 0),
        (through_down_on_a_copy, "triton", "a100", 0, 0),
    ],
)
def test_expert_products(in_compiler_process, case, backend, card, kernel, most_spilled):
    plan = on_kernel(grouped_programs.plan_for(case(), 1.0, CATALOG[card], Request(backend=backend)), kernel)
    assert not beyond_spills(in_compiler_process("offline.inspection:defects_of_plan", plan), most_spilled)


def dense_defects(activation):
    from offline.inspection import defects_of_launch
    from tilewright.lowering.engine import lower

    backward, card = Backward(activation), CATALOG["h100"]
    preact, result = empty(ROWS, SIZE * backward.parts), ((ROWS, SIZE), BF16)
    tensors = (empty(ROWS, WIDTH), empty(WIDTH, SIZE), None, preact, None, preact)
    operands = describe(DenseCall(*tensors, False, None, *result, backward=backward))
    (launch,) = lower(operands, choice.choose(operands.problem, card, Request()), card, Request()).launches
    return defects_of_launch(launch, card)


@pytest.mark.parametrize("activation", [SWIGLU, "gelu"], ids=["swiglu", "gelu"])
def test_dense_products(in_compiler_process, activation):
    assert not in_compiler_process("offline.test_backward_kernels:dense_defects", activation)
