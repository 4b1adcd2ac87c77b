"""The epilogue that differentiates an activation, and the gathers of a backward pass, against float64."""

import contextlib
import dataclasses
from unittest import mock

import dense_layers
import pytest
import torch
from moe_layers import GPT_OSS, activate, assert_close, check, make_layer
from targets import BF16, FP16, on_hopper

import tilewright as tw
from tilewright.ops import programs
from tilewright.ops.layer_products import differentiate_in_product
from tilewright.planning import fusion, planner
from tilewright.planning.work import at_capacity
from tilewright.spec.plan import Request
from tilewright.storage import store

pytestmark = pytest.mark.usefixtures("poisoned_memory")

ACTIVATIONS = {"halves": tw.Gated(), "interleaved": GPT_OSS, "plain": "gelu"}


@contextlib.contextmanager
def fusing(kernel=0, gathers=False, **schedule):
    """Fuse at any size, on this one of the menu's kernels. It yields the problems that were launched."""
    problems, program_for = [], programs.program_for

    def on_kernel(operands, plan, device, request, place):
        problem = operands.problem
        problems.append(problem)
        if problem.epilogue.backward:
            config = planner.menu(plan.backend, problem, device, False)[kernel]
            pinned = request._replace(schedule=dataclasses.replace(plan, **config.choices, **schedule))
            plan = planner.choose(at_capacity(problem), device, pinned)
        return program_for(operands, plan, device, request, place)

    store.plan_afresh()
    with (
        mock.patch.object(programs, "program_for", on_kernel),
        mock.patch.object(fusion, "gains_by_differentiating", lambda *arguments: True),
        mock.patch.object(fusion, "gains_by_gathering", lambda *arguments: gathers),
    ):
        yield problems
    store.plan_afresh()


def check_dense(target, activation, m=150, n=168, k=200, dtype=BF16):
    grad, weight = target.operands(m, n, k, dtype, ("row", "row"))
    preact = target.randn(m, n * (2 if isinstance(activation, tw.Gated) else 1), dtype=dtype) * 4
    grad_preact, hidden = differentiate_in_product(grad, weight, preact, activation, Request(backend=target.backend))
    exact = preact.double().requires_grad_()
    expected = activate(exact, activation)
    assert_close("hidden", hidden, expected.detach(), dtype)
    (expected,) = torch.autograd.grad(expected, exact, grad.double() @ weight.double())
    assert_close("grad_preact", grad_preact, expected, dtype)


@pytest.mark.parametrize("pair", [False, True])
def test_the_dense_layer_takes_it(layer_target, pair):
    needs_kernels(layer_target)
    with fusing() as problems:
        dense_layers.check(layer_target, dense_layers.make_layer(layer_target, pair=pair, full=False))
    assert sum(each.epilogue.backward is not None for each in problems) == 1


def test_freezing_the_second_weight_changes_no_bit_of_a_gradient(layer_target):
    needs_kernels(layer_target)
    layer = dense_layers.make_layer(layer_target, full=False)
    with fusing():
        alone, together = (dense_layers.check(layer_target, layer, wanted=each) for each in (["x"], None))
    dense_layers.assert_same(alone["x"], together["x"])


def needs_kernels(target):
    if target.backend == "torch":
        pytest.skip("torch has no epilogue")


@pytest.mark.parametrize("kernel", [0, 1])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_dense_product(kernel_target, name, kernel):
    with fusing(kernel):
        check_dense(kernel_target, ACTIVATIONS[name])


@on_hopper
@pytest.mark.parametrize("kernel", [0, 1])
@pytest.mark.parametrize(("schedule", "ctas", "multicast"), [("stream_k", 5, None), ("data_parallel", 2, "b")])
def test_ctas_that_take_several_tiles(kernel_target, kernel, schedule, ctas, multicast):
    with fusing(kernel, schedule=schedule, ctas=ctas, multicast=multicast, in_order=False, band=2):
        check_dense(kernel_target, tw.Gated(), m=500, n=264, dtype=FP16)


def test_what_does_not_suit_it_is_left_to_a_pass(kernel_target):
    request, randn = Request(backend=kernel_target.backend), kernel_target.randn
    assert differentiate_in_product(randn(8, 16), randn(16, 16), randn(8, 16, order="column"), "relu", request) is None
    assert differentiate_in_product(randn(8, 16), randn(16, 12), randn(8, 12), "relu", request) is None


def routed_layer(target, activation, **options):
    """Groups end inside tiles, one is empty, and the dropped choices have weights that must not be read."""
    layer = make_layer(target, 90, 3, size=136, width=72, gated=isinstance(activation, tw.Gated), **options)
    layer["expert_ids"][::7, 1] = -1
    layer["expert_weights"][::7, 1] = torch.nan
    return layer


@pytest.mark.parametrize("name", [*ACTIVATIONS, "none"])
def test_an_expert_layer(layer_target, name):
    needs_kernels(layer_target)
    activation, is_gpt_oss = ACTIVATIONS.get(name), name == "interleaved"
    layer = routed_layer(layer_target, activation, biased=is_gpt_oss, order="column" if is_gpt_oss else "row")
    with fusing() as problems:
        check(layer_target, layer, activation)
    assert sum(problem.epilogue.backward is not None for problem in problems) == 1


@pytest.mark.parametrize("target", ["simulator", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("name", "kernel"), [("halves", 1), ("interleaved", 0)])
def test_no_token_is_copied(layer_target, name, kernel):
    from tilewright.lowering.moe_kernels import KernelSteps

    activation, is_gpt_oss = ACTIVATIONS[name], name == "interleaved"
    layer = routed_layer(layer_target, activation, biased=True, order="column" if is_gpt_oss else "row")
    with fusing(kernel, gathers=True) as problems, mock.patch.object(KernelSteps, "gather", side_effect=AssertionError):
        check(layer_target, layer, activation)
    assert [problem.groups.cut for problem in problems if problem.groups.gathered] == ["rows", "rows", "depth", "depth"]


@pytest.mark.parametrize("wanted", [("x",), ("x", "expert_weights"), ("gate_up", "down")], ids="+".join)
def test_some_gradients(layer_target, wanted):
    needs_kernels(layer_target)
    with fusing(gathers=layer_target.backend == "hopper"):
        check(layer_target, routed_layer(layer_target, tw.Gated()), tw.Gated(), wanted=wanted)


@pytest.mark.parametrize("poisoned", ["x", "grad"])
def test_an_infinite_token_reaches_only_its_own_experts(layer_target, poisoned):
    """A step of a weight's gradient runs past the end of its group, where a gather must bring zeros."""
    needs_kernels(layer_target)
    layer, grad = routed_layer(layer_target, tw.Gated()), layer_target.randn(90, 136)
    layer["expert_ids"][0] = 2
    (layer["x"] if poisoned == "x" else grad)[0] = torch.inf
    leaves = {name: layer[name].requires_grad_() for name in ("x", "gate_up", "down")}
    with fusing(gathers=layer_target.backend == "hopper"):
        grads = torch.autograd.grad(tw.moe(**layer, backend=layer_target.backend), list(leaves.values()), grad)
    assert grads[0][1:].isfinite().all() and all(each[[0, 1, 3]].isfinite().all() for each in grads[1:])
    assert not grads[2][2].isfinite().all()
