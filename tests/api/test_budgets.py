"""`sm_budget`, and what the planner and the compiler make of a budget."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.ops import operators
from tilewright.ops.auxiliary import TorchPasses, passes_for_backward
from tilewright.planning.devices import CATALOG
from tilewright.runtime import budgets
from tilewright.spec.call import Call, Epilogue, Operand
from tilewright.spec.plan import Request


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def planned(m=4096, n=4096, k=4096, **options):
    return tw.explain(meta(m, k), meta(n, k).T, device="h100", **options)


def most_ctas(function):
    with tw.trace() as trace:
        function()
    return max(kernel.ctas for kernel in trace.kernels)


def test_the_least_of_all_limits_holds():
    with tw.sm_budget(40):
        assert planned(sms=64).ctas == planned().ctas == 40
        assert planned(sms=16).ctas == 16
        for inner, expected in ((8, 8), (64, 40), (0, 40), (None, 40)):
            with tw.sm_budget(inner):
                assert planned().ctas == expected
        assert planned().ctas == 40
    assert budgets.enclosing() is None


@pytest.mark.parametrize("n", [0, None, 132, 10**12])
def test_a_budget_of_the_whole_card_changes_nothing(n):
    expected = planned(256)
    assert expected.backend == "torch"
    with tw.sm_budget(n):
        assert planned(256) == expected


@pytest.mark.parametrize(("n", "error"), [(-1, ValueError), (2.5, TypeError), (4.0, TypeError), (True, TypeError)])
def test_a_budget_is_a_count(n, error):
    with pytest.raises(error, match=f"sm_budget: n={n} is"):
        tw.sm_budget(n)


def test_a_budget_ends_with_its_block_and_stays_in_its_thread():
    budget, seen = tw.sm_budget(4), []
    with pytest.raises(KeyError), budget, budget:
        thread = threading.Thread(target=lambda: seen.append(budgets.enclosing()))
        thread.start()
        thread.join()
        raise KeyError
    assert [*seen, budgets.enclosing()] == [None, None]


def test_blocks_may_end_in_any_order():
    def job(n):
        with tw.sm_budget(n):
            yield

    wide, narrow = job(64), job(2)
    next(wide), next(narrow), wide.close()
    assert budgets.enclosing() == 2
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="ends in another thread"):
        pool.submit(tw.sm_budget(2).__exit__).result()
    narrow.close()
    assert budgets.enclosing() is None
    with pytest.raises(TypeError, match="would end before job runs"):
        tw.sm_budget(2)(job)


def test_a_budget_decorates_a_function():
    assert tw.sm_budget(16)(planned)().ctas == 16


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.newest
def test_an_exported_program_keeps_the_budget_that_it_was_exported_with(strict):
    class Square(torch.nn.Module):
        def forward(self, a):
            return tw.matmul(a, a)

    with tw.sm_budget(2):
        graph = torch.export.export(Square(), (torch.eye(4),), strict=strict).graph
    assert [node.args[-4] for node in graph.nodes if "tilewright" in str(node.target)] == [2]


def test_an_operator_keeps_the_budget_round_it_for_the_backward_pass(layer_target):
    if layer_target.backend == "torch":
        pytest.skip("torch has no budget")
    a, b = (each.requires_grad_() for each in layer_target.operands(136, 136, 136))
    call = Call(Operand(a), Operand(b), Epilogue(activation="gelu"), Request(backend=layer_target.backend))
    inputs, _, *settings = operators.encode(call)
    with tw.sm_budget(2):
        result, _ = torch.ops.tilewright.matmul(inputs, a.dtype, *settings)
    grad = torch.ones_like(result)
    assert most_ctas(lambda: result.backward(grad)) == 2


def test_a_budget_of_the_whole_card_or_a_sparse_gradient_leaves_the_passes_to_torch(kernel_target):
    grad, options = kernel_target.randn(4, 4), Request(sms=1000, backend=kernel_target.backend)
    with torch.no_grad():
        assert isinstance(passes_for_backward(grad, options), TorchPasses)
        assert isinstance(passes_for_backward(grad.to_sparse(), options._replace(sms=2)), TorchPasses)
        assert not isinstance(passes_for_backward(grad, options._replace(sms=2)), TorchPasses)


def test_a_prepared_call_follows_the_budget(kernel_target):
    a, b = kernel_target.operands(200, 264, 64)
    experts, sizes = b.expand(2, -1, -1), kernel_target.integers([150, 50])
    for call in (lambda: kernel_target.check(a, b), lambda: kernel_target.check_grouped(a, experts, sizes=sizes)):
        assert most_ctas(call) > 3
        for n in (3, 1):
            with tw.sm_budget(n):
                assert most_ctas(call) == n
        assert most_ctas(call) > 3


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.newest
def test_the_backward_pass_keeps_the_budget_of_the_call_and_its_own(kernel_target, compiled):
    a, b = (each.requires_grad_() for each in kernel_target.operands(136, 136, 136))
    call = kernel_target.matmul
    if compiled:
        call = torch.compile(lambda a, b: kernel_target.matmul(a, b), backend="aot_eager", fullgraph=True)
    grad = torch.ones_like(a)
    for n in (3, 2):
        with tw.sm_budget(n):
            result = call(a, b)
        assert most_ctas(lambda result=result: result.backward(grad)) == n
    result = call(a, b)
    with tw.sm_budget(1):
        assert most_ctas(lambda: result.backward(grad)) == 1


def test_checkpointed_code_runs_again_within_the_budget_round_backward(kernel_target):
    a, b = (each.requires_grad_() for each in kernel_target.operands(136, 136, 136))

    def step():
        result = torch.utils.checkpoint.checkpoint(lambda: kernel_target.matmul(a, b).relu(), use_reentrant=False)
        result.backward(torch.ones_like(result))

    with tw.sm_budget(2):
        assert most_ctas(step) == 2


@pytest.mark.newest
def test_a_compiled_function_is_not_compiled_again_for_each_budget():
    def function(a):
        with tw.sm_budget(5):
            return tw.matmul(tw.matmul(a, a, sms=9), a, schedule=tw.Grid(1, 1))

    counter, a = CompileCounterWithBackend("eager"), torch.eye(4)
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    assert torch.equal(compiled(a), a)
    assert {node.args[-4] for node in counter.graphs[0].graph.nodes if "tilewright" in str(node.target)} == {5}
    for n in range(1, 12):
        with tw.sm_budget(n):
            compiled(a)
    assert counter.frame_count == 2
    assert budgets.enclosing() is None


@pytest.mark.parametrize("shape", [(256, 4096, 4096), (1, 28672, 4096), (4097, 4097, 4097), (512, 512, 16384)], ids=str)
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_no_launch_passes_the_budget_and_a_tile_keeps_its_kernels(shape, backend):
    pytest.importorskip("triton")
    from recipes import example_recipe

    from tilewright.runtime.compiler import variant_of

    kernels = {}
    for sms in (*range(1, 132, 5), 64, 128):
        plan = planned(*shape, sms=sms, backend=backend)
        recipe = example_recipe(plan, sms)
        assert not recipe.dependent
        assert 0 < max(launch.ctas for launch in recipe.launches) <= sms
        variants = [variant_of(launch, CATALOG["h100"]) for launch in recipe.launches]
        assert kernels.setdefault((plan.tile, plan.repack), variants) == variants


@pytest.mark.parametrize("sms", [41, 61, 101, 117])
def test_stream_k_keeps_an_odd_count_of_sms_busy(sms):
    plan = planned(1024, 4096, 14336, sms=sms)
    assert plan.schedule == "stream_k"
    assert f"no kernel of the call gets more than {sms}" in str(plan)
    whole_tiles = dataclasses.replace(plan, schedule="data_parallel")
    assert plan.predicted_us < 0.95 * planned(1024, 4096, 14336, sms=sms, schedule=whole_tiles).predicted_us


def test_a_repack_is_priced_at_what_the_budget_can_copy():
    def repack_us(sms):
        return planned(k=4095, sms=sms).predicted_us - planned(sms=sms).predicted_us

    assert 3 < repack_us(4) / repack_us(16) < 5


@pytest.mark.newest
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_repeated_under_the_budgets_of_its_forward_call(reentrant):
    seen = []

    def inner(x):
        seen.append(budgets.enclosing())
        with tw.sm_budget(4):
            seen.append(budgets.enclosing())
            return x.sin()

    def outer(x):
        return checkpoint(inner, x.cos(), use_reentrant=reentrant).exp()

    x = torch.randn(3, requires_grad=True)
    with tw.sm_budget(8):
        limited = checkpoint(outer, x, use_reentrant=reentrant)
    unlimited = checkpoint(outer, x, use_reentrant=reentrant)
    for result, budget in ((limited, 8), (unlimited, None)):
        seen.clear()
        result.sum().backward()
        assert seen == [budget, 4] * 2
    assert budgets.enclosing() is None
