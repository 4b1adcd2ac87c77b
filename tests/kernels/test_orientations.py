"""The kernel that quantises in both orientations gives the bits that the manual promises, for any groups."""

import pytest
import torch
import torch.nn.functional as F
from fp8_training import ROWS, SQUARES, by_columns
from quantize_reference import assert_same, bits, on_kernels_and_torch, uneven
from targets import BF16, FP16, FP32

import tilewright as tw
from tilewright.ops.fp8 import operands
from tilewright.ops.moe.halves import steps_for
from tilewright.spec.plan import Request

pytestmark = [on_kernels_and_torch, pytest.mark.usefixtures("poisoned_memory")]
BOTH = (True, True)


def assert_quantized(got, matrix, scaling=ROWS):
    assert_same(bits([each.contiguous() for each in got]), bits(tw.quantize(matrix, scaling, backend="torch")))


def assert_by_columns(got, matrix):
    assert_same(*[[each.float().cpu() for each in both] for both in (got, by_columns(matrix))])


def in_whole_blocks(rows):
    return F.pad(rows, (0, 0, 0, -len(rows) % 128))


@pytest.mark.parametrize(
    ("shape", "dtype", "step"), [((130, 272), BF16, 1), ((1, 5), FP16, 1), ((128, 262), FP32, 2)], ids=str
)
def test_tokens(target, shape, dtype, step):
    x = uneven(target, *shape, dtype=dtype)[:, ::step]
    x[:, :3] = 0
    x[0, 1:4] = torch.tensor([3.5, 3.52, torch.inf])  # 448 times a power of two, and just over
    found = operands.of_rows(x, BOTH, Request(3, backend=target.backend))
    assert_quantized(found.rows, x)
    assert_by_columns(found.columns, x)


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("wanted", [BOTH, (True, False), (False, True)], ids=str)
def test_a_stack_of_weights(target, is_turned, wanted):
    weight = uneven(target, 2, 131, 160)[:, 1:]
    weight = weight.mT if is_turned else weight
    found = operands.of_weight(weight, wanted, Request(3, backend=target.backend))
    for got, matrix, is_wanted in zip((found.rows, found.columns), (weight, weight.mT), wanted, strict=True):
        assert got.values.is_contiguous() and bool(got.values.numel()) == is_wanted
        if is_wanted:
            assert_quantized(got, matrix, SQUARES)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_weights_that_are_stored_in_vectors_both_ways(target, dtype):
    weight = uneven(target, 2, 144, 32, dtype=dtype)
    found = operands.of_weight(weight, BOTH, Request(backend=target.backend))
    assert_quantized(found.rows, weight, SQUARES)
    assert_quantized(found.columns, weight.mT, SQUARES)


@pytest.mark.parametrize("counts", [(0, 129, 0, 0, 128, 3, 0), (1, 1, 1), (0, 0)], ids=str)
def test_each_expert_begins_a_block(target, counts):
    request, dropped = Request(3, backend=target.backend), 2 + sum(counts) % 2
    ids = torch.arange(len(counts) + 1).repeat_interleave(torch.tensor([*counts, dropped]))
    ids = ids[torch.randperm(len(ids))].view(-1, 2).to(target.device)
    x = uneven(target, len(ids), 144)
    routing = steps_for(x, request).sort(ids, len(counts))
    strips = operands.quantizer_for(x, request).strips_of(routing)
    found = operands.of_rows(x, BOTH, request, strips, gathers=True)

    rows = x[routing.slots[: sum(counts)] // 2]
    padded = [in_whole_blocks(each) for each in rows.split(counts)]
    assert strips.ends.tolist() == torch.tensor([len(each) for each in padded]).cumsum(0).tolist()
    length = int(strips.ends[-1])
    assert_quantized([each[: len(rows)] for each in found.rows], rows)
    assert_by_columns((found.transposed[:, :length], found.transposed_scale[:, : length // 128]), torch.cat(padded))


def test_more_experts_than_a_cta_takes_at_once(target):
    request, ids = Request(backend=target.backend), torch.randint(1100, (1500, 1), device=target.device)
    routing = steps_for(ids, Request(backend="torch")).sort(ids, 1100)
    spans = operands.quantizer_for(ids, request).strips_of(routing).spans
    counts = ids.flatten().bincount()
    ends = counts.cumsum(0)[counts > 0]
    assert spans[: len(ends)].tolist() == torch.stack((ends - counts[counts > 0], ends), 1).tolist()
    assert (spans[len(ends) :, 0] >= spans[len(ends) :, 1]).all()
