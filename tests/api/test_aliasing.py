"""Outputs that share memory are refused, and outputs that only share a buffer are not."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.ops.aliasing import check_aliasing, overlaps_itself

LAYOUTS = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=3).map(
    lambda dims: tuple(zip(*dims, strict=True))
)
"""Sizes and strides."""
quick = settings(max_examples=300, derandomize=True, database=None, deadline=None)


def indices(sizes, strides, offset=0):
    return torch.arange(256).as_strided(sizes, strides, offset).flatten().tolist()


@quick
@given(LAYOUTS)
def test_self_overlap_agrees_with_counting(layout):
    reached = indices(*layout)
    assert overlaps_itself(*layout) == (len(set(reached)) < len(reached))


@quick
@given(LAYOUTS, LAYOUTS, st.integers(0, 20), st.integers(0, 10))
def test_overlap_agrees_with_counting(narrow, wide, narrow_offset, wide_offset):
    buffer = torch.empty(256)
    a, out = buffer.view(torch.half).as_strided(*narrow, narrow_offset), buffer.as_strided(*wide, wide_offset)
    if {index // 2 for index in indices(*narrow, narrow_offset)} & set(indices(*wide, wide_offset)):
        with pytest.raises(ValueError, match="overlaps a"):
            check_aliasing(a, torch.empty(1), None, None, out, None)
    else:
        check_aliasing(a, torch.empty(1), None, None, out, None)


def square_call():
    return {name: torch.randn(4, 4) for name in ("a", "b", "c", "out", "preact_out")} | {"bias": torch.randn(4)}


@pytest.mark.parametrize(
    ("output", "other"),
    [("out", name) for name in ("a", "b", "bias", "preact_out")]
    + [("preact_out", name) for name in ("a", "b", "bias", "c")],
)
def test_an_output_cannot_be_an_input(output, other):
    call = square_call()
    tw.matmul(**call)  # only the addresses differ from this valid call
    call[other] = call[output][1] if other == "bias" else call[output]
    with pytest.raises(ValueError, match=rf"^{output} \(.*\) overlaps {other} "):
        tw.matmul(**call)


def test_preact_out_cannot_be_an_input_when_a_gradient_is_needed():
    a = torch.randn(4, 4)
    with pytest.raises(ValueError, match="overlaps a"):
        tw.matmul(a, torch.randn(4, 4, requires_grad=True), preact_out=a)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:], lambda x: x[:4].mT, lambda x: x[0], lambda x: x.view(torch.half)[:4, :4]],
    ids=["shifted", "transposed", "broadcast", "another dtype"],
)
def test_c_cannot_be_part_of_out(view):
    a, b, buffer = torch.randn(4, 4), torch.randn(4, 4), torch.randn(5, 4)
    with pytest.raises(ValueError, match="overlaps c"):
        tw.matmul(a, b, c=view(buffer), out=buffer[:4])
    assert_accurate(tw.matmul(a, b, c=view(buffer), beta=0, out=buffer[:4]), a, b)


def test_memory_shared_by_two_storages_is_noticed():
    a = torch.randn(5, 4)
    with pytest.raises(ValueError, match="overlaps a"):
        tw.matmul(a[:4], torch.randn(4, 4), out=torch.from_numpy(a.numpy()[1:]))


def test_column_slices_of_a_huge_buffer_are_told_apart():
    buffer = torch.empty(4, 2048, 3 * 1024, dtype=torch.bfloat16)
    a, out, preact_out = buffer.chunk(3, -1)
    check_aliasing(a, torch.empty(1), None, out, out, preact_out)
    with pytest.raises(ValueError, match="overlaps a"):
        check_aliasing(a, torch.empty(1), None, None, buffer[..., 1023:2047], None)
