"""Each tile of the thin kernel compiles and does not spill, at the shapes that take it."""

from dataclasses import replace

import pytest
import torch
from targets import BF16, FP16, FP32

import tilewright as tw
from tilewright.planning import thin

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

SIZES = [
    (1, 1, 1, 2**22),
    (1, 1, 1, 100_003),
    (1, 8192, 1, 4096),
    (1, 1, 5003, 2049),
    (1, 100_003, 65, 7),
    (1, 2**20, 32, 3),
    (4096, 13, 13, 13),
    (4096, 31, 31, 31),
    (1, 100_003, 5, 127),
    (1, 3, 64, 100_003),
    (1, 3, 3, 1_000_003),
]


def plan_for(batch, m, n, k, dtype=BF16, is_heavy=False):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    epilogue = {"bias": empty(n), "activation": "gelu", "c": empty(batch, m, n), "preact_out": empty(batch, m, n)}
    return tw.explain(empty(batch, m, k), empty(batch, n, k).mT, device="h100", **epilogue if is_heavy else {})


def test_the_sizes_have_every_tile():
    assert len({plan.tile for size in SIZES if (plan := plan_for(*size)).thin}) == len(thin.TILES)


@pytest.mark.parametrize(
    ("size", "dtype", "is_heavy"),
    [
        (size, *variant)
        for turn, size in enumerate(SIZES)
        for variant in ((BF16, False), ((FP32, FP16)[turn % 2], True))
    ],
    ids=str,
)
def test_thin_kernels(in_compiler_process, size, dtype, is_heavy):
    plan = plan_for(*size, dtype, is_heavy)
    if dtype == FP32:  # auto leaves thin fp32 to torch, so give its problem the 16-bit plan
        plan = replace(plan_for(*size, FP16, is_heavy), problem=plan.problem)
    assert plan.thin and not in_compiler_process("offline.inspection:defects_of_plan", plan)


@pytest.mark.parametrize("rows", [1, 4096])
def test_a_column_of_a_matrix_as_the_vector(in_compiler_process, rows):
    a, b = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((rows, 2**16), (2**16, 8)))
    plan = tw.explain(a, b[:, :1], device="h100")
    assert plan.thin and not in_compiler_process("offline.inspection:defects_of_plan", plan)
