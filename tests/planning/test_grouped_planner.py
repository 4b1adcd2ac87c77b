"""The planner's choices for grouped products, on meta tensors."""

import pytest
import torch
from targets import BF16

import tilewright as tw
from tilewright.planning import fusion
from tilewright.planning.devices import CATALOG
from tilewright.spec.plan import Request
from tilewright.spec.problem import Backward, EpilogueTypes, Groups, Problem, Storage


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def forward(groups, rows, k, n, device="h100", **options):
    offs = empty(groups, dtype=torch.int32)
    return tw.explain(empty(rows, k), empty(groups, n, k).mT, offs=offs, device=device, **options)


def wgrad(groups, rows, k, n, device="h100", **options):
    offs = empty(groups, dtype=torch.int32)
    return tw.explain(empty(rows, n).T, empty(rows, k), offs=offs, device=device, **options)


def recipe_of(plan, sms=None):
    pytest.importorskip("triton")
    from recipes import example_recipe

    return example_recipe(plan, sms)


@pytest.mark.parametrize("product", [forward, wgrad])
def test_many_waves_are_dealt_by_ticket_and_never_go_to_torch(product):
    plan = product(128, 65536, 2048, 1536)
    assert (plan.backend, plan.tile[:2], plan.schedule) == ("hopper", (128, 256), "dynamic")
    assert "group sizes on the host" in str(plan)


def test_few_large_groups_or_few_tiles_are_streamed():
    assert forward(2, 2304, 8192, 2048).schedule == "stream_k"
    assert wgrad(2, 32768, 1024, 1024).schedule == "stream_k"


def test_many_groups_do_not_talk_the_planner_into_a_tile_for_few_rows():
    assert forward(2048, 32768, 2048, 1536).tile.m == 128
    assert forward(128, 8, 2048, 1536).swapped


@pytest.mark.parametrize(
    ("groups", "rows", "k", "n"), [(32, 16, 7168, 4096), (8, 32, 4096, 28672), (8, 32, 14336, 4096)]
)
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_a_decode_step_takes_no_tile_that_is_mostly_past_its_last_row(groups, rows, k, n, activation):
    assert forward(groups, rows, k, n, "h200", activation=activation).tile.m <= 32


def test_a_narrow_weight_takes_a_narrow_tile():
    assert forward(256, 256, 4096, 16, "h200").tile.n == 32


def test_weights_are_read_as_stored_and_a_decode_step_copies_no_odd_ones():
    assert forward(8, 2048, 2048, 2032).repack == wgrad(8, 1580, 2048, 2048).repack == ()
    assert "b" not in forward(128, 64, 2026, 2048).repack


@pytest.mark.parametrize("device", ["h100", "a100", "mi300x"])
@pytest.mark.parametrize("schedule", ["auto", "data_parallel", "dynamic", "split_k", "stream_k"])
def test_every_launch_keeps_to_the_budget_and_the_scratch_limit(device, schedule):
    for product in (forward, wgrad):
        for size, sms in (((8, 16384, 4096, 14336), None), ((65536, 70000, 64, 64), 7), ((3, 40, 8192, 64), 50)):
            recipe = recipe_of(product(*size, device, schedule=schedule, sms=sms), sms)
            assert max(launch.ctas for launch in recipe.launches) <= (sms or CATALOG[device].sms)
            assert recipe.scratch_bytes <= 35 * 2**20


@pytest.mark.parametrize("product", [forward, wgrad])
def test_a_sweep_of_the_rows_needs_a_bounded_set_of_kernels(product):
    pytest.importorskip("triton")
    from recipes import variants_of

    rows = sorted({round(1.3**power) for power in range(45)})
    assert len({variant for count in rows for variant in variants_of(product(64, count, 2048, 2048))}) <= 12


def test_the_gather_is_fused_for_narrow_experts_with_many_rows():
    def gains(rows=65536, n=1536, k=2048, card="h100", backend="auto", **changes):
        problem = Problem(rows, n, k, groups=Groups("rows", 128, 128, gathered=True))._replace(**changes)
        return fusion.gains_by_gathering(problem, CATALOG[card], Request(backend=backend))

    assert gains()
    assert not any([gains(n=28672), gains(rows=256), gains(card="a100"), gains(backend="triton"), gains(k=2044)])
    assert not any([gains(dtype=torch.float32), gains(a=Storage("column")), gains(b=Storage(aligned=False))])
    assert gains(epilogue=EpilogueTypes(bias=BF16, activation=tw.Gated(limit=7.0)))


def test_a_weights_gradient_gathers_along_k():
    def gains(m=2048, n=768, order="column"):
        groups = Groups("depth", 128, 1, gathered=True)
        problem = Problem(m, n, 65536, 128, a=Storage(order), b=Storage("row"), groups=groups)
        return fusion.gains_by_gathering(problem, CATALOG["h100"], Request())

    assert gains() and not any([gains(n=14336), gains(m=2044), gains(order="row")])


def test_the_activations_gradient_is_fused_for_many_dense_rows_but_never_under_batch_invariant():
    def gains(rows=65536, dtype=BF16, groups=None, **request):
        backward = Backward(tw.Gated(), groups and torch.float32)
        epilogue = EpilogueTypes(addend=dtype, preact=dtype, backward=backward)
        problem = Problem(rows, 768, 2048, 1, dtype, dtype, b=Storage("row"), epilogue=epilogue, groups=groups)
        return fusion.gains_by_differentiating(problem, CATALOG["h100"], Request(**request))

    assert gains() and gains(sms=64) and not gains(groups=Groups("rows", 128, 128))
    assert not any([gains(rows=8), gains(dtype=torch.float32), gains(batch_invariant=True), gains(backend="torch")])
