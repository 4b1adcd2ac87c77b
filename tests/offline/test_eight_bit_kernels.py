"""The kernels of 8-bit products compile, fit, do not spill or serialise, and can be launched."""

import dataclasses

import pytest
import torch
from quantized import E4M3, E5M2, INT8
from targets import FP32

import tilewright as tw
from tilewright.runtime.launch import Buffer

triton = pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

SIDE, GROUPS = 4096, 8
BLOCKS = SIDE // 128


def empty(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype, device="meta")


def in_blocks(rows=SIDE, **options):
    scales = {"scale_a": empty(rows, BLOCKS), "scale_b": empty(BLOCKS, BLOCKS)}
    return tw.explain(empty(rows, SIDE, dtype=E5M2), empty(SIDE, SIDE, dtype=E4M3).T, **scales, **options)


def decoding(**options):
    return in_blocks(16, **options)


def unequal_panels(**options):
    return in_blocks(schedule=tw.Plan("hopper", (128, 96, 128), "stream_k", 132, warps=8, stages=4), **options)


def transposed_int8(**options):
    scales = {"scale_a": empty(SIDE), "scale_b": empty(SIDE), "schedule": "split_k"}
    return tw.explain(empty(SIDE, SIDE, dtype=INT8), empty(SIDE, SIDE, dtype=INT8), **scales, **options)


def weight_gradient(**options):
    scales = {"scale_a": empty(SIDE, BLOCKS + GROUPS), "scale_b": empty(BLOCKS + GROUPS, SIDE)}
    offs = empty(GROUPS, dtype=torch.int32)
    return tw.explain(empty(SIDE, SIDE, dtype=E4M3), empty(SIDE, SIDE, dtype=E4M3), offs=offs, **scales, **options)


def quantizing(**options):
    options |= {"scale_a": empty(4 * SIDE, BLOCKS), "scale_b": empty(GROUPS, BLOCKS, BLOCKS), "activation": "swiglu"}
    weights = empty(GROUPS, SIDE, SIDE, dtype=E4M3).mT
    plan = tw.explain(empty(4 * SIDE, SIDE, dtype=E4M3), weights, offs=empty(GROUPS, dtype=torch.int32), **options)
    layouts = list(plan._form.layouts)
    layouts[Buffer.OUT] = layouts[Buffer.OUT]._replace(dtype=E4M3)
    return dataclasses.replace(plan, _form=plan._form._replace(layouts=tuple(layouts)))


GROUPED = (weight_gradient, quantizing)
CASES = [
    *[("hopper", "h100", case) for case in (in_blocks, decoding, unequal_panels, transposed_int8, *GROUPED)],
    ("triton", "l40s", decoding),
    ("triton", "mi300x", decoding),
]


@pytest.mark.parametrize(("backend", "card", "case"), CASES)
def test_eight_bit_kernels(in_compiler_process, backend, card, case):
    defects = in_compiler_process("offline.inspection:defects_of_plan", case(backend=backend, device=card))
    # These have the fewest registers to spare. Accumulators on the stack would take over a kilobyte.
    most = 0 if case not in GROUPED else 32 if triton.__version__.startswith("3.6") else 256
    assert set(defects) <= {f"hopper_gemm: spills {count} bytes" for count in range(most + 1)}
