"""The Hopper kernel decodes a quantised weight in place, under every tile, schedule and kind of group."""

from dataclasses import replace

import pytest
import torch
from coded_weights import E4M3, KINDS, coded, plan_that
from targets import FP16, FP32, launched_plans, on_hopper

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.measure.workload import Workload
from tilewright.planning import planner
from tilewright.planning.devices import CATALOG
from tilewright.shapes import Shape

pytestmark = [on_hopper, pytest.mark.usefixtures("poisoned_memory")]
GPT_OSS_GATE = tw.Gated(interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)


def check(a, b, kernel=0, changes=None, **options):
    plan = plan_that("in place", a, b, backend="hopper", **options)
    config = planner.menu("hopper", plan.problem, plan.device, False)[kernel]
    plan = replace(plan, **config.choices, **changes or {})
    with launched_plans() as plans:
        result = (tw.grouped_matmul if b.dim() == 3 else tw.matmul)(a, b, schedule=plan, **options)
    assert [(each.backend, each.swapped, "b" in each.repack) for each in plans] == [("hopper", True, False)]
    (assert_grouped_accurate if b.dim() == 3 else assert_accurate)(result, a, b.dequantize(a.dtype), **options)


@pytest.mark.parametrize("kernel", [0, -1], ids=["short tile", "tall tile"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_with_partial_tiles_and_steps(kernel_target, kind, kernel):
    check(kernel_target.randn(5, 320), coded(kind, 136, 320, device=kernel_target.device).mT, kernel)


@pytest.mark.parametrize("kernel", [0, -1], ids=["short tile", "tall tile"])
def test_groups_that_several_threads_of_a_quad_share(kernel_target, kernel):
    weight = coded("int4-zeros", 136, 640, device=kernel_target.device)
    weight = replace(weight, scale=weight.scale[:, ::4], zero_point=weight.zero_point[:, ::4])
    check(kernel_target.randn(5, 640), weight.mT, kernel)


@pytest.mark.parametrize("scales", [(1, 1), (136, 1), (2, 1), (1, 3), (136, 3), (2, 3)], ids=str)
def test_eight_bits_under_every_scaling_that_it_takes(kernel_target, scales):
    weight = tw.Quantized(torch.randn(136, 320).to(E4M3), torch.rand(scales) + 0.5).to(kernel_target.device)
    check(kernel_target.randn(5, 320), weight.mT)


@pytest.mark.parametrize("lines", [1, 2, 136])
def test_a_scale_for_each_element_along_k_is_expanded(kernel_target, lines):
    """The gradient through a column-major weight that is scaled by row is such a product."""
    weight = tw.Quantized(torch.randn(136, 320).to(E4M3), torch.rand(lines, 320) + 0.5).to(kernel_target.device)
    a = kernel_target.randn(5, 320)
    for backend in ("hopper", "triton", "auto"):
        assert "b" in tw.explain(a, weight.mT, backend=backend, device="h100").repack
    assert_accurate(tw.matmul(a, weight.mT, backend="hopper"), a, weight.mT.dequantize(a.dtype))


@pytest.mark.parametrize("kernel", range(10))
def test_every_tile_with_several_units_for_a_cta(kernel_target, kernel):
    a, b = kernel_target.randn(70, 640), coded("mxfp4", 576, 640, device=kernel_target.device).mT
    check(a, b, kernel, {"schedule": "stream_k", "ctas": 2, "splits": 1})


def test_ping_pong_is_refused(kernel_target):
    a, b = kernel_target.randn(70, 640), coded("mxfp4", 576, 640, device=kernel_target.device).mT
    plan = replace(plan_that("in place", a, b, backend="hopper"), ping_pong=True)
    with pytest.raises(ValueError, match="decoding has one consumer"):
        tw.matmul(a, b, backend="hopper", schedule=plan)


@pytest.mark.parametrize(("schedule", "ctas"), [("stream_k", 2), ("stream_k", 7), ("split_k", 6), ("dynamic", 2)])
def test_every_schedule(kernel_target, schedule, ctas):
    a, b = kernel_target.randn(9, 1024), coded("mxfp4", 384, 1024, device=kernel_target.device).mT
    check(a, b, changes={"schedule": schedule, "ctas": ctas, "splits": 2 if schedule == "split_k" else 1})


@pytest.mark.parametrize("activation", ["gelu", tw.Gated(), GPT_OSS_GATE], ids=["plain", "halves", "interleaved"])
def test_epilogues_and_unaligned_tokens(kernel_target, activation):
    a, b = kernel_target.randn(7, 321, dtype=FP16)[:, 1:], coded("mxfp4", 304, 320, device=kernel_target.device).mT
    check(a, b, bias=kernel_target.randn(304, dtype=FP32), activation=activation)


def test_unaligned_tokens_are_read_from_their_reordered_copy(kernel_target):
    check(kernel_target.randn(5, 322)[:, 2:], coded("int4-order", 136, 320, device=kernel_target.device).mT)


@pytest.mark.parametrize("activation", [None, tw.Gated()], ids=["plain", "halves"])
def test_groups_that_are_empty_or_end_inside_a_tile(kernel_target, activation):
    a, b = kernel_target.randn(40, 320), coded("mxfp4", 4, 272, 320, device=kernel_target.device).mT
    check(a, b, offs=torch.tensor([3, 3, 25, 36], dtype=torch.int32, device=a.device), activation=activation)


@pytest.mark.parametrize(("rows", "pass_name", "expected"), [(8, "forward", 16), (64, "dgrad", 128)])
def test_experts_get_the_height_of_tile_that_was_timed_faster(kernel_target, rows, pass_name, expected):
    shape = Shape(0, 64 * rows, 2048, 1024, "bf16", b_dtype="mxfp4", groups=64, pass_name=pass_name)
    assert Workload(shape).explain(CATALOG["h200"]).tile.m == expected
