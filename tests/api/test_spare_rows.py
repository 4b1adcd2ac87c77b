"""With `zero_spare=False`, rows in no group keep what they held, and no tile visits them."""

import pytest
import quantized
import torch
from targets import apart, dimensions, on_cpu_targets, on_hopper, under_schedules

import tilewright as tw

SIZES, INDICES, EXTENT, KEPT = [5, 0, 19, 9], [1, 0, -1, 3], 140, 7.0


def operands(target, form, depth=40):
    return target.grouped_operands(form, 4, *dimensions(form, EXTENT, depth=depth))


def in_a_group(target, form, sizes, indices=range(4)):
    """A mask that broadcasts to the result."""
    counts = [size * (0 <= index < 4) for size, index in zip(sizes, indices, strict=True)]
    rows = torch.arange(EXTENT, device=target.device)
    if form == "slabs":
        return torch.stack([rows < count for count in counts])[..., None]
    mask = sum((rows >= sum(sizes[:at])) & (rows < sum(sizes[:at]) + count) for at, count in enumerate(counts)) > 0
    return mask if form == "columns" else mask[:, None]


def assert_leaves_spare_rows(target, mask, a, b, **options):
    """The other rows have the bits of the same call without the option, which was prepared first."""
    expected = target.grouped_matmul(a, b, **options)
    out = torch.empty_like(expected)
    target.grouped_matmul(a, b, **options, out=out)
    for _ in range(2):  # a repeat takes another path
        assert target.grouped_matmul(a, b, **options, out=out.fill_(KEPT), zero_spare=False) is out
        assert torch.equal(out, expected.where(mask, KEPT))


@under_schedules("data_parallel", "dynamic", "split_k", "stream_k", tw.Grid(2, 1), tw.Grid(2, 1, 2))
@pytest.mark.parametrize(("form", "sizes"), [("rows", SIZES), ("slabs", SIZES), ("slabs", [0] * 4)])
def test_every_schedule(target, schedule, form, sizes):
    groups = {"sizes": target.integers(sizes), "weight_indices": target.integers(INDICES), "schedule": schedule}
    mask = in_a_group(target, form, sizes, INDICES)
    assert_leaves_spare_rows(target, mask, *operands(target, form, depth=264), **groups, sms=5 * (schedule != "auto"))


@on_hopper
@pytest.mark.parametrize("schedule", ["data_parallel", "dynamic"])
@pytest.mark.parametrize("sizes", [SIZES, [0] * 4])
def test_pairs_of_ctas_that_share_their_loads(kernel_target, schedule, sizes):
    plan = tw.Plan("hopper", (128, 192, 64), schedule, ctas=8, warps=8, stages=3, band=2, multicast="b")
    a, b = kernel_target.grouped_operands("slabs", 4, EXTENT, 376, 264)
    options = {"sizes": kernel_target.integers(sizes), "schedule": plan}
    assert tw.explain(a, b, **options).multicast == "b"
    assert_leaves_spare_rows(kernel_target, in_a_group(kernel_target, "slabs", sizes), a, b, **options)


def test_columns_and_sizes_from_the_host(target):
    assert_leaves_spare_rows(target, in_a_group(target, "columns", SIZES), *operands(target, "columns"), sizes=SIZES)


def test_full_slabs_with_no_weight(target):
    mask = in_a_group(target, "slabs", [EXTENT] * 4, INDICES)
    assert_leaves_spare_rows(target, mask, *operands(target, "slabs"), weight_indices=INDICES)


def test_an_empty_group_of_k_is_still_written(target):
    out = target.nans(4, 24, 40)
    target.check_grouped(*operands(target, "depth"), sizes=SIZES, out=out, zero_spare=False)


@on_cpu_targets
@pytest.mark.parametrize("in_place", [False, True])
def test_neither_c_nor_a_preactivation_reaches_them(target, in_place):
    (a, b), c, mask = operands(target, "slabs"), target.randn(4, EXTENT, 12), in_a_group(target, "slabs", SIZES)
    options = {"sizes": SIZES, "bias": target.randn(4, 24), "activation": "swiglu", "beta": -2.0}
    whole_preact, preact = target.nans(4, EXTENT, 24), target.nans(4, EXTENT, 24).fill_(KEPT)
    whole = target.check_grouped(a, b, **options, c=c, preact_out=whole_preact)
    out = c if in_place else torch.full_like(c, KEPT)
    before = out.clone()
    target.grouped_matmul(a, b, **options, c=c, out=out, preact_out=preact, zero_spare=False)
    assert torch.equal(out, whole.where(mask, before))
    assert torch.equal(preact, whole_preact.where(mask, KEPT))


def test_a_piece_with_no_weight(target):
    a, b = target.grouped_operands("rows", 4, sum(SIZES), 24, 40)
    pieces, out = apart(a, 0, SIZES), [target.nans(size, 24).fill_(KEPT) for size in SIZES]
    expected = target.check_grouped(pieces, apart(b), weight_indices=INDICES)
    target.grouped_matmul(pieces, apart(b), weight_indices=INDICES, out=out, zero_spare=False)
    expected[2].fill_(KEPT)
    assert all(map(torch.equal, out, expected))


@pytest.mark.parametrize("scalings", [("row", "row"), quantized.BLOCKS])
def test_fp8(target, scalings):
    a, b = quantized.operands(target, EXTENT, 32, 256, scalings, batches=((4,), (4,)))
    options = {"scale_a": a.scale, "scale_b": b.scale, "sizes": target.integers(SIZES)}
    assert_leaves_spare_rows(target, in_a_group(target, "slabs", SIZES), a.values, b.values, **options)


@pytest.mark.parametrize("dtype", [torch.float32, quantized.E4M3])
def test_an_out_that_goes_through_a_copy(dtype):
    a, b = torch.randn(EXTENT, 16).to(dtype), torch.randn(4, 16, 8).to(dtype)
    out = torch._neg_view(torch.full((EXTENT, 8), -KEPT))
    tw.grouped_matmul(a, b, sizes=SIZES, out=out, zero_spare=False)
    assert torch.equal(out[:33], tw.grouped_matmul(a, b, sizes=SIZES, out_dtype=out.dtype)[:33])
    assert (out[33:] == KEPT).all()


def test_they_cost_no_tiles(kernel_target):
    (a, b), out = operands(kernel_target, "slabs"), kernel_target.nans(4, EXTENT, 24)
    blank = {}
    for zero_spare in (True, False):
        with tw.trace() as trace:
            kernel_target.grouped_matmul(a, b, sizes=SIZES, out=out, zero_spare=zero_spare, schedule="data_parallel")
        blank[zero_spare] = sum(not unit.steps for unit in trace.kernels[-1].units)
    assert blank[True] >= 4 and blank[False] == 0


@pytest.mark.parametrize("function", [tw.grouped_matmul, tw.explain])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_it_needs_out_and_a_bool(function, needs_gradient):
    a, b = torch.randn(8, 4, requires_grad=needs_gradient), torch.randn(2, 4, 4)
    function(a, b, sizes=[1, 2])
    with pytest.raises(ValueError, match=r"zero_spare=False .* uninitialised; pass out"):
        function(a, b, sizes=[1, 2], preact_out=torch.empty(8, 4), zero_spare=False)
    with pytest.raises(TypeError, match="zero_spare=0 is not a bool"):
        function(a, b, sizes=[1, 2], out=torch.empty(8, 4), zero_spare=0)
