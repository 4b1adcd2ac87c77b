"""The variants that tickets, grids and tracing add."""

import pytest
import torch

import tilewright as tw

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize(
    ("backend", "card", "grouped", "schedule", "traced"),
    [
        ("hopper", "h100", False, "dynamic", False),
        ("hopper", "h100", True, tw.Grid(8, 4), True),
        ("triton", "h100", False, "dynamic", True),
        ("triton", "h100", False, "data_parallel", True),  # the one schedule whose loops may be fused
        ("triton", "mi300x", False, tw.Grid(8, 4), False),
    ],
    ids=str,
)
def test_it_is_sound(in_compiler_process, backend, card, grouped, schedule, traced):
    b, sizes = (meta(4, 4096, 4096).mT, [1000] * 4) if grouped else (meta(4096, 4096).T, None)
    plan = tw.explain(meta(4096, 4096), b, sizes=sizes, device=card, backend=backend, schedule=schedule)
    assert in_compiler_process("offline.inspection:defects_of_plan", plan, traced) == [], plan.summary
