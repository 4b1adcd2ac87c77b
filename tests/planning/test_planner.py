"""The planner's choices, on meta tensors."""

import dataclasses
import math
import random

import pytest
import torch
from targets import BF16, FP32

import tilewright as tw
from tilewright.planning import planner
from tilewright.planning.devices import CATALOG, Reported, describe_card
from tilewright.planning.work import divide_problem
from tilewright.spec.plan import Request
from tilewright.spec.problem import Problem


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def plan_for(m, n, k, device="h100", dtype=BF16, **options):
    return tw.explain(empty(m, k, dtype=dtype), empty(n, k, dtype=dtype).T, device=device, **options)


def work_of(plan):
    return divide_problem(plan.problem, plan.tile, plan.schedule, plan.ctas, plan.splits)


def recipe_of(plan, sms=None):
    from recipes import example_recipe

    return example_recipe(plan, sms)


def random_sizes(seed, count, multiple_of=1):
    pick = random.Random(seed)
    return [[multiple_of * math.ceil(2 ** pick.uniform(0, 14) / multiple_of) for _ in "mnk"] for _ in range(count)]


def test_whole_tiles_go_to_a_round_count_of_ctas_if_that_takes_no_more_waves():
    assert plan_for(4096, 4096, 4096, schedule="data_parallel").ctas == 128
    assert plan_for(132 * 128, 1024, 4096, schedule="data_parallel").ctas == 132


@pytest.mark.parametrize(("m", "n", "k"), [(1, 28672, 4096), (1, 32000, 4096), (8, 22016, 4096)])
def test_few_rows_of_a_wide_weight_take_narrow_tiles_on_every_sm(m, n, k):
    plan = plan_for(m, n, k, backend="hopper")
    assert (plan.tile.n, plan.swapped, plan.ctas) == (64, True, 132)


def test_whole_waves_stay_whole_and_a_wave_and_a_bit_is_streamed():
    assert plan_for(132 * 128, 1024, 4096, backend="hopper").schedule == "data_parallel"
    streamed = plan_for(1280, 3584, 18944, backend="hopper")
    assert (streamed.schedule, work_of(streamed).adds_partials) == ("stream_k", False)


def test_batch_invariance_keeps_stream_k_only_where_it_keeps_the_bits():
    assert plan_for(1280, 3584, 18944, batch_invariant=True).schedule == "stream_k"
    assert work_of(plan_for(128, 128, 32768, backend="hopper")).adds_partials
    for size in random_sizes(0, 100):
        assert not work_of(plan_for(*size, batch_invariant=True)).adds_partials


def test_few_rows_are_swapped_and_widths_need_not_be_powers_of_two():
    assert plan_for(16, 4096, 14336, backend="hopper").swapped
    assert plan_for(11 * 128, 12 * 192, 4096, backend="hopper").tile.n == 192


def test_only_what_is_unaligned_is_copied_and_never_the_weights_of_a_decode_step():
    assert plan_for(4096, 4096, 4096, backend="hopper").repack == ()
    assert plan_for(4096, 50257, 768).repack == ()
    assert plan_for(4096, 4096, 4095).repack == ("a", "b")
    assert "b" not in plan_for(16, 4096, 4095).repack


@pytest.mark.parametrize("device", CATALOG)
@pytest.mark.parametrize("schedule", ["auto", "data_parallel", "split_k", "stream_k"])
def test_every_launch_keeps_to_the_budget_and_the_scratch_limit(device, schedule):
    pytest.importorskip("triton")
    pick = random.Random(device)
    for size in random_sizes(device + schedule, 15, multiple_of=8):
        sms = pick.choice([1, 2, 7, 64, 77])
        recipe = recipe_of(plan_for(*size, device, schedule=schedule, sms=sms), sms)
        assert all(1 <= launch.ctas <= sms for launch in recipe.launches)
        assert not recipe.dependent
        assert recipe_of(plan_for(*size, device, schedule=schedule, alpha=2.0)).scratch_bytes <= 32 * 2**20


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize(
    "size",
    [(4096, 4096), (1280, 8192), (576, 7168), (1856, 4736), (928, 1832), (3208, 3704), (50257, 768), (4096, 4095)],
)
def test_a_sweep_of_m_needs_at_most_twelve_kernels(backend, size):
    pytest.importorskip("triton")
    from recipes import variants_of

    plans = [plan_for(m, *size, backend=backend) for m in (1, 2, 17, 33, 49, *range(65, 8193, 64))]
    distinct = {(plan.problem.m == 1, plan.tile, plan.swapped, plan.repack, plan.schedule): plan for plan in plans}
    assert 3 <= len({variant for plan in distinct.values() for variant in variants_of(plan)}) <= 12


def test_runners_up_are_ranked_and_each_can_be_pinned():
    plan = plan_for(1100, 4096, 4096, backend="hopper")
    times = [each.predicted_us for each in (plan, *plan.runners_up)]
    assert len(times) > 1 and times == sorted(times)
    for each in (plan, *plan.runners_up):
        assert each.summary in str(plan)
        assert plan_for(1100, 4096, 4096, schedule=each) == each


def test_a_pinned_plan_is_cut_down_to_the_problem_and_the_budget():
    plan = plan_for(1280, 3584, 18944, backend="hopper")
    assert plan_for(1280, 3584, 18944, schedule=plan, sms=5).ctas == 5
    assert plan_for(8, 8, 72, schedule=plan).ctas == 2


@pytest.mark.parametrize(
    "change",
    [
        {"tile": (128, 200, 64)},
        {"tile": (96, 128, 64)},
        {"tile": (0, 128, 64)},
        {"backend": "foo"},
        {"warps": 3},
        {"ctas": 0},
    ],
    ids=str,
)
def test_a_plan_that_cannot_be_built_is_refused(change):
    plan = dataclasses.replace(plan_for(4096, 4096, 4096, backend="hopper"), **change)
    with pytest.raises(ValueError, match=r"schedule=.*tw\.explain"):
        plan_for(4096, 4096, 4096, schedule=plan)


@pytest.mark.parametrize("device", CATALOG)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_batch_invariance_has_a_portable_tile_that_no_epilogue_changes(device, dtype, tf32):
    heavy = {"activation": "swiglu", "out_dtype": FP32, "preact_out": empty(512, 4096, dtype=FP32)}
    plans = [
        plan_for(512, 4096, 4096, device, dtype, backend="triton", batch_invariant=True, **options)
        for options in ({}, {"out_dtype": FP32}, {"activation": tw.Gated(interleaved=True)}, heavy)
    ]
    assert len({plan.tile for plan in plans}) == 1


def test_batch_invariance_refuses_another_portable_tile():
    with pytest.raises(ValueError, match="batch_invariant=True keeps to the tile"):
        plan = plan_for(16, 4096, 4096, backend="triton", schedule="data_parallel")
        plan_for(16, 4096, 4096, schedule=plan, batch_invariant=True)


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_explain_knows_what_autograd_adds(backend):
    a, b, options = empty(4096, 4096), empty(4096, 4096).T, {"activation": "gelu", "device": "h100"}
    inference = tw.explain(a, b, backend=backend, **options)
    training = tw.explain(a.requires_grad_(), b, backend=backend, **options)
    assert (inference.problem.epilogue.preact, training.problem.epilogue.preact) == (None, BF16)
    assert tw.explain(a, b, schedule=inference, **options).tile == inference.tile


def test_explain_counts_the_launches_of_a_looped_batch():
    plan = tw.explain(empty(20, 1, 30, 1, 64, 64), empty(1, 20, 1, 30, 64, 64), device="h100", backend="hopper")
    assert "360000 × 64x64x64" in str(plan)
    assert "launched 400 times" in str(plan)


def test_a_pinned_plan_keeps_an_aligned_call_within_the_scratch_limit():
    plan = dataclasses.replace(plan_for(2048, 8192, 4104, backend="hopper"), repack=("a",), schedule="data_parallel")
    assert plan_for(2048, 8192, 4104, schedule=plan).repack == ("a",)
    assert plan_for(65536, 65536, 8200, schedule=plan).repack == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:x"}, "device='cuda:x' is unknown"),
        ({"backend": "torch", "sms": 4}, "cannot keep to sms=4"),
        ({"backend": "hopper", "device": "a100"}, "^130x64x64 "),
    ],
)
def test_explain_refuses_what_the_call_would(options, message):
    with pytest.raises(ValueError, match=message):
        plan_for(130, 64, 64, **options)


def test_cards_before_ampere_use_torch_unless_the_call_needs_our_kernels():
    turing = describe_card("Tesla T4", "sm_75", 40, 65536, 2**22, Reported())
    assert plan_for(512, 512, 512, turing, torch.float16, activation="gelu").backend == "torch"
    assert plan_for(512, 512, 512, turing, torch.float16, sms=8).backend == "triton"


def test_hopper_is_refused_on_other_cards():
    with pytest.raises(ValueError, match="backend='hopper' needs an sm_90 GPU"):
        plan_for(64, 64, 64, "a100", backend="hopper")


def card(name, arch="sm_90", sms=132, reported=(4814, 1980, 120)):
    return describe_card(name, arch, sms, 232448, 2**20, Reported(*reported))


def test_a_tested_card_keeps_its_measured_rates():
    assert card("NVIDIA H200")[5:] == CATALOG["h200"][5:]
    assert card("NVIDIA H100 80GB HBM3")[5:] == CATALOG["h100"][5:]


def test_another_card_takes_its_closest_relative_s_rates_corrected_by_the_driver():
    pcie = card("NVIDIA H100 PCIe", sms=114, reported=(2039, 1755, 108))
    assert (pcie.bandwidth_gb_s, pcie.tflops) == pytest.approx((0.88 * 2039, 0.8 * 756), rel=0.03)
    assert card("NVIDIA H20-3e", sms=78)[5:7] == pytest.approx((0.88 * 4814, 0.8 * 148), rel=0.03)
    assert card("NVIDIA GH200 480GB", reported=(4022, 1980, 120)).tflops == CATALOG["h100"].tflops
    assert card("NVIDIA A30", "sm_80", 54, (0, 0, 0)).bandwidth_gb_s == CATALOG["a100"].bandwidth_gb_s / 2
    assert card("AMD Instinct MI300A", "gfx942", 228).chiplets == 6
    assert card("AMD Instinct MI250X", "gfx90a", 110).chiplets == 1


def test_clusters_of_four_keep_to_the_sms_that_the_driver_grants_them():
    def most_in_fours(granted):
        device = card("NVIDIA H200", reported=(4814, 1980, granted))
        found = planner.candidates(Problem(256, 1280, 8192), device, Request(backend="hopper"))
        return max(each.work.ctas for each in found if each.work.sharing == "ab")

    assert most_in_fours(64) <= 64 < most_in_fours(120) <= 120


@pytest.mark.parametrize("device", ["b200", "rtx5090"])
def test_no_descriptor_of_ours_is_used_on_blackwell(device):
    pytest.importorskip("triton")
    from tilewright.runtime.launch import TensorMap, leaves

    def descriptors(device):
        dense = plan_for(512, 512, 512, device, backend="triton")
        grouped = tw.explain(empty(512, 256), empty(4, 256, 256), sizes=[128] * 4, device=device, backend="triton")
        launches = [*recipe_of(dense).launches, *recipe_of(grouped).launches]
        return [leaf for launch in launches for _, leaf in leaves(launch.arguments) if isinstance(leaf, TensorMap)]

    assert descriptors("h100") and not descriptors(device)
