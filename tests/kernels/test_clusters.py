"""Clusters of CTAs that multicast their common operands give the bits of CTAs that work alone."""

import dataclasses

import pytest
import torch
from quantized import BLOCKS, operands
from targets import on_hopper

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.runtime import cache
from tilewright.spec.plan import Plan, Tile

MULTICASTS = ("a", "b", "ab")
# With so many batches of 2 × 2 tiles.
SCHEDULES = {
    "data_parallel": (3, {"schedule": "data_parallel", "ctas": 4}),
    "split_k": (3, {"schedule": "split_k", "ctas": 8, "splits": 2}),
    "hand_over": (3, {"schedule": "stream_k", "ctas": 8}),
    "added_partials": (1, {"schedule": "stream_k", "ctas": 8}),
}
KERNELS = {
    "one_consumer": {"tile": Tile(64, 128, 64), "warps": 4, "stages": 8},
    "two_consumers": {"tile": Tile(128, 192, 64), "warps": 8, "stages": 4},
    "three_consumers": {"tile": Tile(192, 160, 64), "warps": 12, "stages": 4},
}
SWAPPED = {"tile": Tile(32, 64, 128), "warps": 4, "stages": 8, "swapped": True}
WIDEST = {"tile": Tile(128, 256, 64), "warps": 8, "stages": 3}


def plan_of(kernel, schedule="hand_over", **choices):
    return Plan("hopper", **kernel, **{"band": 2, **SCHEDULES[schedule][1], **choices})


def ragged(target, plan, batch=3, orders=("row", "column")):
    m, n, k = plan.tile
    a = target.randn(batch, 2 * m - 8, 11 * k - 8, order=orders[0])
    return a, target.randn(batch, 11 * k - 8, 2 * n - 16, order=orders[1]).div_(32)


def check_clusters(target, a, b, plan, **options):
    assert tw.explain(a, b, schedule=plan, **options).multicast == plan.multicast
    alone = target.matmul(a, b, schedule=dataclasses.replace(plan, multicast=None), **options).clone()
    assert torch.equal(target.check(a, b, schedule=plan, **options), alone)


@on_hopper
@pytest.mark.parametrize(
    ("schedule", "kernel", "multicast"),
    [
        (schedule, kernel, MULTICASTS[(first + turn) % 3])
        for first, schedule in enumerate(SCHEDULES)
        for turn, kernel in enumerate(KERNELS)
    ],
)
def test_every_schedule(kernel_target, schedule, kernel, multicast):
    plan = plan_of(KERNELS[kernel], schedule, multicast=multicast)
    check_clusters(kernel_target, *ragged(kernel_target, plan, SCHEDULES[schedule][0]), plan)


@on_hopper
@pytest.mark.parametrize(("multicast", "rows", "cols"), [("b", 3, 2), ("a", 4, 3)])
@pytest.mark.parametrize("schedule", ["data_parallel", "stream_k"])
def test_an_odd_last_row_or_column_pairs_up_the_other_way(kernel_target, schedule, multicast, rows, cols):
    plan = Plan("hopper", **KERNELS["one_consumer"], schedule=schedule, ctas=8, band=3, multicast=multicast)
    a, b = kernel_target.operands(rows * 64 - 8, cols * 128 - 8, 200)
    # Pairs take these tiles in another order, so Stream-K cuts them elsewhere. Integers sum alike in any order.
    check_clusters(kernel_target, a.mul_(4).round_(), b.mul_(32).round_(), plan)


@on_hopper
@pytest.mark.parametrize("schedule", ["data_parallel", "dynamic"])
@pytest.mark.parametrize("form", ["rows", "slabs"])
def test_pairs_within_groups(kernel_target, schedule, form):
    """Groups have one to three rows of tiles, some with a lone consumer; and there are blank tiles."""
    plan = plan_of({**KERNELS["two_consumers"], "stages": 3}, "data_parallel", multicast="b")
    plan, sizes = dataclasses.replace(plan, schedule=schedule), kernel_target.integers([300, 0, 170, 60])
    a = kernel_target.randn(*((670,) if form == "rows" else (4, 304)), 264)
    b = kernel_target.randn(4, 264, 376, order="column")
    assert tw.explain(a, b, sizes=sizes, schedule=plan).multicast == "b"
    alone = tw.grouped_matmul(a, b, sizes=sizes, schedule=dataclasses.replace(plan, multicast=None))
    assert torch.equal(kernel_target.check_grouped(a, b, sizes=sizes, schedule=plan), alone)


@on_hopper
@pytest.mark.parametrize("kernel", [SWAPPED, KERNELS["three_consumers"]], ids=["swapped", "three_consumers"])
@pytest.mark.newest
def test_transposed_operands_and_a_whole_epilogue(kernel_target, kernel):
    plan = plan_of(kernel, multicast="ab")
    a, b = ragged(kernel_target, plan, orders=("column", "row"))
    bias, c = kernel_target.randn(b.shape[-1]), kernel_target.randn(3, a.shape[-2], b.shape[-1])
    check_clusters(kernel_target, a, b, plan, bias=bias, c=c, beta=0.5, activation="gelu")


@on_hopper
def test_gates_and_ups_are_multiplied_as_one(kernel_target):
    plan = plan_of(WIDEST, multicast="ab")
    check_clusters(kernel_target, *ragged(kernel_target, plan), plan, activation="swiglu")


@on_hopper
@pytest.mark.newest
def test_each_cta_brings_its_own_block_scales(kernel_target):
    a, b = operands(kernel_target, 250, 512, 1152, BLOCKS)
    plan = plan_of({"tile": Tile(128, 128, 128), "warps": 8, "stages": 6}, "data_parallel", multicast="ab")
    options = {"scale_a": a.scale, "scale_b": b.scale, "schedule": plan}
    assert tw.explain(a.values, b.values, **options).multicast == "ab"
    assert_accurate(kernel_target.matmul(a.values, b.values, **options), a.meant, b.meant)


@pytest.mark.parametrize("multicast", MULTICASTS)
@pytest.mark.newest
def test_one_resident_cluster_suffices(multicast):
    simulator = pytest.importorskip("simulator")
    plan = plan_of(KERNELS["one_consumer"], multicast=multicast)
    a, b = torch.randn(3, 128, 320).bfloat16(), torch.randn(3, 256, 320).bfloat16().mT
    with simulator.simulated_hopper(resident=1, seed=1):
        assert_accurate(tw.matmul(a, b, schedule=plan), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_target", ["hopper"], indirect=True)
def test_a_launcher_that_makes_no_clusters_gives_the_same_bits(gpu_target, monkeypatch):
    from tilewright.runtime import program

    plan = plan_of(KERNELS["two_consumers"], multicast="ab")
    a, b = ragged(gpu_target, plan)
    clustered = gpu_target.check(a, b, schedule=plan)
    monkeypatch.setattr(program, "has_cuda_bindings", lambda: False)
    cache.forget()
    assert torch.equal(gpu_target.matmul(a, b, schedule=plan), clustered)
    cache.forget()


@on_hopper
def test_gates_and_ups_that_are_transposed_as_they_are_repacked_stay_apart(kernel_target):
    a, b = kernel_target.operands(130, 256, 200)
    plan = plan_of({"tile": Tile(128, 128, 64), "warps": 8, "stages": 4}, "data_parallel", repack=("a", "b"))
    kernel_target.check_grouped(a, b, kernel_target.integers([70, 200]), activation="swiglu", schedule=plan)


def explained(m, n, k=4104, **options):
    a, b = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
    return tw.explain(a, b.mT, device="h100", backend="hopper", **options)


@pytest.mark.parametrize(
    ("multicast", "m", "n", "changes", "options"),
    [
        ("a", 3 * 128, 3 * 192, {}, {}),
        ("b", 128, 384, {}, {}),
        ("ab", 3 * 128, 4 * 192, {}, {}),
        ("b", 4096, 3840, {"ctas": 131}, {}),
        ("ab", 4096, 3840, {"ctas": 124}, {}),
        ("b", 4096, 3840, {"schedule": "dynamic"}, {}),
        ("b", 4096, 3840, {}, {"sms": 64}),
    ],
    ids=["odd tiles", "one row", "odd rows of fours", "odd ctas", "too many fours", "tickets", "budget"],
)
def test_a_pinned_plan_runs_alone_where_it_cannot_form_clusters(multicast, m, n, changes, options):
    plan = plan_of(KERNELS["two_consumers"], "data_parallel", multicast=multicast, ctas=120)
    assert explained(4096, 3840, schedule=plan).multicast == multicast
    assert explained(m, n, schedule=dataclasses.replace(plan, **changes), **options).multicast is None


@pytest.mark.parametrize(
    ("n", "changes", "options", "multicast"),
    [
        (4096, {}, {}, "b"),
        (3840, {}, {}, None),
        (4096, {"ctas": 131}, {}, None),
        (4096, {"schedule": "stream_k"}, {}, None),
        (4096, {"multicast": "ab", "ctas": 120}, {}, None),
        (4096, {}, {"sms": 64}, None),
    ],
    ids=["even columns", "odd columns", "odd ctas", "cut tiles", "fours", "budget"],
)
def test_groups_form_clusters_only_where_each_has_whole_pairs(n, changes, options, multicast):
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((16384, 4096), (8, n, 4096)))
    call = {"offs": torch.empty(8, dtype=torch.int32, device="meta"), "device": "h100", **options}
    plan = dataclasses.replace(plan_of(WIDEST, multicast="b"), **{"schedule": "dynamic", "ctas": 132, **changes})
    assert tw.explain(a, b.mT, schedule=plan, **call).multicast == multicast
    if not changes and n == 4096:
        assert tw.explain(a, b.mT, **call).multicast == multicast
        assert tw.explain(a, b.mT, schedule="dynamic", **call).multicast is None


def test_the_planner_multicasts_straddling_rows_and_copies_them_only_under_a_budget():
    whole, budgeted = explained(416, 5792, 3096), explained(416, 5792, 3096, sms=120)
    assert (bool(whole.multicast), whole.repack, "once for" in str(whole)) == (True, (), True)
    assert (budgeted.multicast, budgeted.in_order, bool(budgeted.repack)) == (None, False, True)


def test_runners_up_differ_in_more_than_their_sharing():
    plan = explained(1100, 4096, 4096)
    assert len({(each.tile, each.schedule, each.ctas) for each in (plan, *plan.runners_up)}) == 5


def test_the_widest_gated_tile_still_serves_an_unaligned_output():
    assert explained(2048, 4100, 4096, activation="swiglu", schedule=plan_of(WIDEST)).tile == WIDEST["tile"]


@pytest.mark.parametrize("value", ["ba", "in_order", True, ["a"]], ids=str)
def test_an_unknown_multicast_is_refused(value):
    with pytest.raises(ValueError, match="pass 'a', 'b', 'ab' or None"):
        plan_of(WIDEST, multicast=value)


@pytest.mark.parametrize("sharing", [{}, {"multicast": "ab"}, {"in_order": True}], ids=str)
def test_a_plan_keeps_its_sharing_as_a_dict_and_as_text(sharing):
    plan = plan_of(WIDEST, **sharing)
    assert Plan.from_dict(plan.to_dict()) == Plan._from_text(plan._text) == plan
    assert plan.to_dict().keys() & {"multicast", "in_order"} == sharing.keys()
