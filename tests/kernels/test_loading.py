"""The Hopper kernel's ways to fill a stage other than whole TMA boxes, and its fix-up of many partial tiles."""

from dataclasses import replace

import pytest
import torch
from targets import BF16, on_hopper, short_name

import tilewright as tw
from tilewright.planning.planner import config_of
from tilewright.planning.tiles import copies_words
from tilewright.spec.plan import Plan, Tile

pytestmark = on_hopper

TALL = Plan("hopper", Tile(128, 256, 64), "data_parallel", 4, warps=8, stages=4, band=2)
EDGES = {
    "cooperative": TALL,
    "multicast": replace(TALL, multicast="a"),
    "stream_k": replace(TALL, schedule="stream_k", ctas=7),
    "three": replace(TALL, tile=Tile(192, 128, 64), warps=12, stages=5),
    "ping_pong": replace(TALL, tile=Tile(128, 128, 64), stages=6, ping_pong=True),
    "swapped": replace(TALL, tile=Tile(32, 64, 128), warps=4, stages=8, swapped=True),
}


def in_a_frame_of_nans(target, rows, cols, pitch):
    frame = target.nans(rows + 2, pitch)
    return frame[1:-1, :cols].copy_(target.randn(rows, cols))


@pytest.mark.parametrize("name", EDGES)
def test_the_last_rows_keep_their_bits_however_many_there_are(kernel_target, name):
    a, b = kernel_target.operands(256, 512, 192)
    plan = EDGES[name]
    whole = kernel_target.check(a, b, schedule=plan)
    for m in (200, 193, 256, 255, 136, 192, 129):  # neighbours share a key, and so a descriptor
        found = kernel_target.check(a[:m], b, schedule=plan)
        assert plan.schedule == "stream_k" or torch.equal(found, whole[:m])
    kernel_target.check(a[:200], b, out=kernel_target.nans(200, 512), schedule=plan)


def test_each_matrix_of_a_batch_has_an_edge(kernel_target):
    a, b = kernel_target.randn(3, 70, 64), kernel_target.randn(3, 64, 256, order="column")
    kernel_target.check(a, b, schedule=TALL)


@pytest.mark.parametrize("m", [9, 50])
@pytest.mark.parametrize("orders", [("row", "column"), ("row", "row"), ("column", "column")], ids=short_name)
def test_operands_of_whole_words_are_copied_in_place_and_nothing_beside_them(kernel_target, orders, m):
    def operand(rows, cols, order):
        runs, run = (rows, cols) if order == "row" else (cols, rows)
        view = in_a_frame_of_nans(kernel_target, runs, run, run + 8 + (run % 8 == 0) * 2)
        return view if order == "row" else view.T

    m += m % 2 * (orders[0] == "column")
    a, b = operand(m, 298, orders[0]), operand(298, 138, orders[1])
    tile = Tile(16 if m <= 16 else 64, 64, 128)
    plan = Plan("hopper", tile, "stream_k", 5, warps=4, stages=5, swapped=True)
    explained = tw.explain(a, b, out=kernel_target.nans(m, 138), schedule=plan)
    assert copies_words(explained.problem, config_of(explained))
    kernel_target.check(a, b, out=kernel_target.nans(m, 138), schedule=plan)


@pytest.mark.parametrize("n", [256, 250])
def test_groups_with_an_even_k_need_no_copy_of_their_weights(kernel_target, n):
    a, b = kernel_target.grouped_operands("rows", 3, 400, n, 202)
    a[:, -1], b[1, -1, 7] = 1, torch.inf  # the next column's run begins right behind it
    offs = kernel_target.integers([130, 330, 400])
    plan = Plan("hopper", Tile(128, 128, 64), "data_parallel", 5, warps=8, stages=4, repack=("a",))
    assert tw.explain(a, b, offs=offs, schedule=plan).repack == ("a",)
    found = kernel_target.grouped_matmul(a, b, offs, schedule=plan)
    copied = kernel_target.grouped_matmul(a, b, offs, schedule=replace(plan, repack=("a", "b")))
    assert torch.equal(found, copied)
    assert found.isinf().any(0).nonzero().flatten().tolist() == [7]
    b[1, -1, 7] = 1
    kernel_target.check_grouped(a, b, offs, schedule=plan)


def test_the_planner_reads_small_groups_in_place_and_copies_for_large_ones(kernel_target):
    def repacked(rows, k):
        a, b = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((16 * rows, k), (16, 2048, k)))
        return tw.explain(a, b.mT, offs=torch.empty(16, dtype=torch.int32, device="meta"), device="h100").repack

    assert [repacked(256, 2026), repacked(4096, 2026), repacked(256, 2025)] == [("a",), ("a", "b"), ("a", "b")]


@pytest.mark.parametrize("name", ["cooperative", "three", "ping_pong"])
def test_a_tall_plan_from_an_aligned_call_repacks_an_even_k(kernel_target, name):
    a, b = kernel_target.operands(200, 512, 202)
    assert tw.explain(a, b, schedule=EDGES[name]).repack == ("a", "b")
    kernel_target.check(a, b, schedule=EDGES[name])


def test_three_consumers_leave_no_warp_for_block_scales(kernel_target):
    a, b = (tw.quantize(torch.ones(256, 256), block) for block in ((1, 128), (128, 128)))
    plan = Plan("hopper", Tile(192, 64, 128), "data_parallel", 4, warps=12, stages=4)
    with pytest.raises(ValueError, match="no warp left"):
        tw.explain(a, b.mT, schedule=plan, device="h100")


@pytest.mark.parametrize("ctas", [2, 9, 10, 33, 34, 70])
def test_a_tile_may_have_any_number_of_parts(kernel_target, ctas):
    a, b = kernel_target.operands(16, 64, 70 * 128)
    plan = Plan("hopper", Tile(16, 64, 128), "stream_k", ctas, warps=4, stages=8, swapped=True)
    if kernel_target.device == "cuda":
        assert tw.explain(a, b, schedule=plan).ctas == ctas
    assert torch.equal(kernel_target.check(a, b, schedule=plan), kernel_target.matmul(a, b, schedule=plan))
