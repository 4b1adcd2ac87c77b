"""fp32 on Hopper's bf16 tensor cores is still fp32: on any magnitudes, in every layout, schedule and kind of group."""

import contextlib
import itertools
from dataclasses import replace

import pytest
import torch
from moe_layers import GPT_OSS, check, make_layer
from targets import FORMS, FP32, Target, accepted_lists, apart, cut_dims, dimensions, short_name

import tilewright as tw
from tilewright.planning import planner, tiles
from tilewright.runtime import cache
from tilewright.spec.plan import Request
from tilewright.spec.problem import Gated

pytest.importorskip("triton")
pytest.importorskip("greenlet")

import simulator
from recipes import example_recipe
from simulator import tensor_cores

from tilewright.runtime.program import Program

pytestmark = pytest.mark.usefixtures("poisoned_memory")

LARGEST, TINIEST = torch.finfo(FP32).max, 2.0**-149
ORDERS = list(itertools.product(("row", "column"), repeat=2))
ON_CPU = [Target("hopper", "cpu"), Target("triton", "cpu")]
ON_GPU = [pytest.param(each._replace(device="cuda"), marks=pytest.mark.gpu) for each in ON_CPU]


@pytest.fixture(params=ON_CPU + ON_GPU, ids="-".join)
def splitting(request):
    """Both kernel backends on a Hopper card, or on a simulated one whose tensor cores truncate as Hopper's do."""
    with contextlib.ExitStack() as stack:
        if request.param.device == "cpu":
            stack.enter_context(simulator.simulated_hopper())
            stack.enter_context(tensor_cores.truncating())
        elif torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")
        yield request.param


def worst_share_of_bound(target, a, b, **options):
    """The largest error over the manual's bound, with half a subnormal for the result's own rounding."""
    a, b = a.to(target.device), b.to(target.device)
    found, exact = target.matmul(a, b, **options).double(), a.double() @ b.double()
    bound = 2.0**-24 * ((1 + a.shape[1]) * (a.double().abs() @ b.double().abs()) + exact.abs()) + TINIEST / 2
    return ((found - exact).abs() / bound).max().item()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def any_finite(*shape):
    values = torch.randint(-(2**31), 2**31, shape).int().view(FP32)
    return values.where(values.isfinite(), LARGEST)


def test_its_sums_are_those_of_planes(splitting):
    """An FMA chain would be several times as far from float64, and so would a sum that the tensor cores kept."""
    a, b = splitting.operands(16, 16, 2048, FP32)
    exact = a.double() @ b.double()
    assert (splitting.matmul(a, b, schedule="data_parallel") - exact).norm() < 3e-7 * exact.norm()


@pytest.mark.parametrize("k", [1, 2, 3, 31, 32, 33, 49, 100])
def test_the_bound_holds_where_truncation_is_worst(splitting, k):
    """All terms have one sign and all their low bits set, and one in each instruction is far above the others."""
    a, b = (1 + torch.rand(shape) for shape in ((40, k), (k, 24)))
    a, b = ((each.view(torch.int32) | 0x7F7F).view(FP32) for each in (a, b))
    assert worst_share_of_bound(splitting, a, b) <= 1
    a[:, ::16] *= 2.0 ** torch.arange(40)[:, None]
    assert worst_share_of_bound(splitting, a, b) <= 1


def test_an_outer_product_is_rounded_once(splitting):
    a, b = splitting.operands(40, 24, 1, FP32)
    assert_same(splitting.matmul(a, b), a * b)


@pytest.mark.parametrize("spread", [20, 60])
def test_magnitudes_spread_over_the_range(splitting, spread):
    a, b = (torch.randn(shape) * 2.0 ** torch.randint(-spread, spread, shape) for shape in ((40, 70), (70, 24)))
    assert worst_share_of_bound(splitting, a, b) <= 1


@pytest.mark.parametrize("reach", [100, 125])
def test_scales_along_k_that_cancel(splitting, reach):
    scales = 2.0 ** torch.linspace(-reach, reach, 70).round()
    assert worst_share_of_bound(splitting, torch.randn(40, 70) * scales, torch.randn(70, 24) / scales[:, None]) <= 1


def test_subnormal_operands_and_results(splitting):
    tiny = torch.randint(-(2**12), 2**12, (40, 70)) * TINIEST
    assert worst_share_of_bound(splitting, tiny, torch.randn(70, 24) * 2.0**90) <= 1
    assert worst_share_of_bound(splitting, tiny, torch.randn(70, 24)) <= 1


@pytest.mark.parametrize("largest", [2.0**60, LARGEST], ids=["by planes", "by FMA"])
def test_the_identity_keeps_every_bit(splitting, largest):
    values = any_finite(64, 64).clamp(-largest, largest)
    values[0, :4] = torch.tensor([largest, -largest, TINIEST, 2.0**-126 - TINIEST])
    values, identity = values.to(splitting.device), torch.eye(64, device=splitting.device)
    assert_same(splitting.matmul(values, identity), values)
    assert_same(splitting.matmul(identity, values), values)


@pytest.mark.parametrize("schedule", ["data_parallel", "split_k", "stream_k"])
def test_infinities_nan_and_overflow(splitting, schedule):
    a, b = (torch.randint(-3, 4, shape, device=splitting.device).float() for shape in ((9, 300), (300, 20)))
    a[0, 0], a[1, 299], a[2, 150], a[3, 7], a[3, 200], b[40, 5] = torch.inf, -torch.inf, torch.nan, *[torch.inf] * 3
    a[4:7], a[4, 3], a[5, 3], a[6, 3] = 0, LARGEST, 2.0**104, 2.0**81
    expected = (a.double()[:, :, None] * b.double()).sum(1).float()
    assert expected[4].isinf().any() and expected[0].isnan().any() and expected[0].isinf().any()
    assert_same(splitting.matmul(a, b, schedule=schedule), expected)


def with_large_values(a, b):
    """Some sums overflow among planes, and not in fp32. Those are computed again."""
    a[..., 1::5, ::7] *= 2.0**85
    return a, b


@pytest.mark.parametrize("orders", ORDERS, ids=short_name)
def test_layouts_batches_and_odd_sizes(splitting, orders):
    a, b = splitting.randn(2, 70, 45, dtype=FP32, order=orders[0]), splitting.randn(45, 37, dtype=FP32, order=orders[1])
    splitting.check(a, b)
    splitting.check(*with_large_values(a[:, ::2, 1:], b[1:].expand(2, -1, -1)))


@pytest.mark.parametrize("schedule", ["data_parallel", "split_k"])
@pytest.mark.parametrize("activation", ["relu", Gated("relu"), replace(GPT_OSS, activation="relu")], ids=str)
def test_epilogues_see_the_settled_sums(splitting, activation, schedule):
    a, b = splitting.operands(20, 80, 200, FP32)
    a[3] *= 2.0**-85
    b[:, 3::7] *= 2.0**85 if activation == "relu" else 1
    a[5, 9], b[9] = 2.0**110, b[9] * 2.0**-110
    c, bias = splitting.randn(20, 40 if isinstance(activation, Gated) else 80, dtype=FP32), splitting.randn(80)
    splitting.check(a, b, activation=activation, bias=bias, c=c, out=c, alpha=0.5, schedule=schedule)


@pytest.mark.parametrize("listed", [(), ("a", "b")], ids=["tensors", "lists"])
@pytest.mark.parametrize("schedule", ["data_parallel", "split_k", "stream_k"])
@pytest.mark.parametrize("form", FORMS)
def test_groups(splitting, form, schedule, listed):
    sizes = [3, 0, 70, 40]
    extent = max(sizes) if form == "slabs" else sum(sizes) + 5 * (not listed)
    a, b = with_large_values(*splitting.grouped_operands(form, 4, *dimensions(form, extent, depth=130), FP32))
    listed = accepted_lists(form, listed, ["sizes"])
    a, b = (
        apart(each, dim, sizes) if name in listed else each
        for name, each, dim in zip("ab", (a, b), cut_dims(form), strict=False)
    )
    splitting.check_grouped(a, b, sizes=sizes if listed else splitting.integers(sizes), schedule=schedule)


def test_a_rows_bits_depend_on_no_other_row(splitting):
    a, b = with_large_values(*splitting.operands(150, 40, 260, FP32))
    a[2, 0] = torch.nan
    whole = splitting.matmul(a, b, batch_invariant=True, sms=2, schedule="stream_k")
    for row in (0, 1, 149):
        assert_same(splitting.matmul(a[row : row + 1], b, batch_invariant=True), whole[row : row + 1])


def test_the_expert_layer(splitting):
    if splitting.device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton compiles its kernels when there is a GPU")
    check(splitting, make_layer(splitting, 40, size=48, width=40, dtype=FP32, biased=True))


@pytest.mark.parametrize("orders", ORDERS, ids=short_name)
def test_tf32_is_turned_to_run_along_k(orders, tf32):
    with simulator.simulated_hopper():
        a, b = ON_CPU[0].operands(72, 40, 100, FP32, orders)
        ON_CPU[0].check(a, b)
        turned = ("a",) * (orders[0] == "column") + ("b",) * (orders[1] == "row")
        assert tw.explain(a, b, backend="hopper").repack == turned


def plan_for(m, n, k, **options):
    return tw.explain(
        torch.empty(m, k, device="meta"), torch.empty(k, n, device="meta"), **{"device": "h100"} | options
    )


def test_only_large_operands_are_split_in_memory():
    large = plan_for(4096, 4096, 4096, sms=100)
    assert (large.backend, large.repack) == ("hopper", ("a", "b")) and "three bf16 planes" in str(large)
    for sizes in ((16, 4096, 4096), (4096, 4096, 16), (512, 512, 2**20)):
        plan = plan_for(*sizes, sms=100)
        assert (plan.backend, plan.repack) == ("triton", ()) and "six bf16 products" in str(plan)
    assert plan_for(4096, 4096, 4096, batch_invariant=True).backend == "triton"


def test_other_cards_keep_to_fma():
    assert "bf16 products" not in str(plan_for(4096, 4096, 4096, device="a100", backend="triton"))


def test_a_k_beyond_the_planes_columns_is_refused():
    with pytest.raises(ValueError, match=r"at most 2\*\*29; use backend='auto'"):
        plan_for(1, 1, 2**29 + 1, backend="hopper")


@pytest.mark.parametrize(("activation", "n"), [(None, 141), ("swiglu", 160)])
def test_copies_past_the_limit_are_made_in_slabs(splitting, monkeypatch, activation, n):
    if splitting.backend != "hopper":
        pytest.skip("the portable kernel makes no copies")
    k, width = 128, n // 2 if activation else n
    a, b = splitting.operands(140, n, k, FP32, ("row", "column"))
    options = {"bias": splitting.randn(n, dtype=FP32), "activation": activation, "batch_invariant": True}
    options["schedule"] = "data_parallel"  # which needs no other scratch memory
    if activation is None:
        options["c"] = splitting.randn(140, width, dtype=FP32)
    whole = splitting.matmul(a, b, **options)

    limit, sizes, allocate = 2 * 64 * k * 6, [], Program.allocate_scratch
    monkeypatch.setattr(tiles, "MOST_CONVERTED_BYTES", limit)
    monkeypatch.setattr(tiles, "SLAB_GRAIN", 64)
    monkeypatch.setattr(Program, "allocate_scratch", lambda self: sizes.append(self._scratch_bytes) or allocate(self))
    cache.forget()
    assert_same(splitting.matmul(a, b, **options), whole)
    if activation:  # without a `c`, one key would serve both counts of rows
        assert_same(splitting.matmul(a[:130], b, **options), whole[:130])
    assert limit <= max(sizes) < 1.5 * limit


@pytest.mark.parametrize("shape", [(16384, 768, 50257), (8192, 128256, 4096), (300_000, 1024, 1024)], ids=str)
def test_auto_splits_a_product_of_any_size_within_the_limit(shape):
    m, n, k = shape
    plan = tw.explain(torch.empty(m, k, device="meta"), torch.empty(n, k, device="meta").T, device="h100")
    assert plan.backend == "hopper" and 2**29 < example_recipe(plan).scratch_bytes <= 2**30 + 2**25


def test_a_small_last_slab_keeps_to_batch_invariance():
    a, weight = torch.empty(4096, 512, device="meta"), torch.empty(4096, 512, device="meta")
    plan = tw.explain(a, weight.T, device="h100", backend="hopper", schedule="stream_k", batch_invariant=True)
    small = plan.problem._replace(m=256, n=256)
    fitted = planner.plan_for_slab(small, plan.device, Request(batch_invariant=True), plan)
    assert (plan.schedule, fitted.schedule, fitted.tile) == ("stream_k", "data_parallel", plan.tile)
