"""`tw.enable`: torch's own operators on our kernels. With no GPU, those of a CPU that simulates an H100."""

import contextlib
import functools
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from moe_layers import make_layer
from targets import BF16, FP32, launched_plans, on_hopper

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate, assert_near
from tilewright.ops import programs
from tilewright.ops.aten import calls, switch
from tilewright.runtime import cache
from tilewright.spec.plan import Request

pytestmark = pytest.mark.newest
on_simulator = pytest.mark.parametrize("kernel_target", ["simulator"], indirect=True)


@contextlib.contextmanager
def enabled(target, **keywords):
    """Yields a list that gets the plan of each run of our kernels."""
    runs, program_for = [], programs.program_for

    def counting(operands, plan, *rest):
        program = program_for(operands, plan, *rest)
        return program and mock.Mock(wraps=program, side_effect=lambda *given: (runs.append(plan), program(*given)))

    with mock.patch.object(programs, "program_for", counting), warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*Overriding")
        tw.enable(**keywords) if target.device == "cuda" else switch.replace_kernels("cpu", Request(**keywords))
        try:
            yield runs
        finally:
            tw.disable()


def outcome(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        return type(error), str(error)


def assert_like_torch(found, expected):
    if isinstance(expected, tuple):
        assert found == expected
        return
    assert (found.shape, found.stride(), found.dtype) == (expected.shape, expected.stride(), expected.dtype)
    scale = float(expected.float().nan_to_num().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(found, expected, rtol=0, atol=0.02 * scale, equal_nan=True)


@on_hopper
def test_it_takes_what_auto_would_and_leaves_the_rest(kernel_target):
    odd, aligned = kernel_target.operands(70, 75, 72), kernel_target.operands(72, 80, 72)
    stock = torch.mm(*aligned)
    with enabled(kernel_target) as runs:
        for _ in range(2):
            assert torch.equal(torch.mm(*aligned), stock) and not runs
        results = [torch.mm(*odd), odd[0] @ odd[1], torch.einsum("ik,kj->ij", *odd)]
        assert len(runs) == 3
        wide = torch.mm(odd[0].double(), odd[1].double())
    torch.mm(*odd)
    assert len(runs) == 3 and wide.dtype == torch.float64
    for result in results:
        assert_accurate(result, *odd)


@on_hopper
def test_a_layer_is_trained_and_counted(kernel_target):
    from torch.utils.flop_counter import FlopCounterMode

    x, weight, bias = (kernel_target.randn(*shape).requires_grad_() for shape in ((2, 35, 72), (75, 72), (75,)))
    grad = kernel_target.randn(2, 35, 75)

    def step():
        with FlopCounterMode(display=False) as counter:
            y = F.linear(x, weight, bias)
            return y, *torch.autograd.grad(y, (x, weight, bias), grad), counter.get_total_flops()

    *expected, flops = step()
    with enabled(kernel_target) as runs:
        *found, counted = step()
    assert len(runs) == 3 and counted == flops
    for pair in zip(found, expected, strict=True):
        assert_like_torch(*(each.detach() for each in pair))


@on_hopper
def test_inductor_reaches_our_kernels(kernel_target):
    a, b = kernel_target.operands(70, 75, 72)
    with enabled(kernel_target, sms=4) as runs, torch._inductor.config.patch(shape_padding=False):
        result = torch.compile(lambda a, b: a @ b, fullgraph=True)(a, b)
    assert [plan.ctas <= 4 for plan in runs] == [True]
    assert_accurate(result, a, b)


@on_simulator
def test_dynamo_does_not_compile_the_stand_in(kernel_target):
    a, b = kernel_target.operands(70, 75, 72)
    graphs = []
    skipped = torch.compiler.disable(lambda: torch.mm(a, b), recursive=False)
    with enabled(kernel_target) as runs:
        torch._dynamo.utils.counters.clear()
        torch.compile(lambda: skipped(), backend=lambda graph, inputs: graphs.append(graph) or graph)()
    assert len(runs) == 1 and not graphs and torch._dynamo.utils.counters["frames"]["total"] <= 2


@on_simulator
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm", "addmv", "mv", "dot", "matmul", "einsum"])
def test_torchs_own_samples(kernel_target, name):
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # the import would freeze torch's flags for good
        from torch.testing._internal.common_methods_invocations import op_db
    (op,) = (each for each in op_db if each.full_name == name)
    samples = [sample for each in op.sample_inputs("cpu", BF16) for sample in (each, each.noncontiguous())]

    def results():
        for sample in samples:
            result = op(sample.input, *sample.args, **sample.kwargs)
            yield result
            if op.supports_out:
                turned = torch.full(result.shape[::-1], torch.nan, dtype=BF16).permute(
                    *range(result.dim())[::-1] or [()]
                )
                for out in (torch.full_like(result, torch.nan), turned, torch.empty(0, dtype=BF16)):
                    yield outcome(op, sample.input, *sample.args, **sample.kwargs, out=out)
            if op.inplace_variant and not sample.broadcasts_input:
                yield op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)

    expected = list(results())
    with enabled(kernel_target, sms=2) as runs:
        found = list(results())
    assert len(runs) >= len(expected) // 4
    for pair in zip(found, expected, strict=True):
        assert_like_torch(*pair)


@on_hopper
def test_wrong_and_odd_calls_end_as_in_torch(kernel_target):
    (a, b), randn = kernel_target.operands(70, 75, 72), kernel_target.randn
    with torch.inference_mode():
        frozen = randn(70, 75)  # torch writes to it before it refuses to, so no case may read it
    addend, nans, offs = randn(70, 75), kernel_target.nans(70, 75), kernel_target.integers([30, 70])
    cases = [
        lambda: torch.mm(a, b[1:]),
        lambda: torch.mm(a, b.half()),
        lambda: torch.mm(a[None], b),
        lambda: torch.mm(a, b[:, 0]),
        lambda: torch.bmm(a.expand(2, -1, -1), b[None]),
        lambda: torch.addmm(nans[:2], a, b),
        lambda: torch.addmm(nans[:2], a, b, beta=0),
        lambda: torch.addmm(nans.float(), a, b),
        lambda: torch.addmm(nans, a, b, alpha=1j),
        lambda: torch.addmm(addend, torch.full_like(a, torch.nan), b, alpha=0),
        lambda: torch.mm(a, b, out=nans.float()),
        lambda: torch.mm(a, b, out=nans.float()[:0]),
        lambda: torch.mm(a, b, out=nans[:5].clone()),
        lambda: torch.mm(a, b, out=nans[:1].expand(70, 75)),
        lambda: torch.mm(a, b, out=frozen.view(70, 75)[:]),
        lambda: torch.mm(a[:, :0], b[:0]),
        lambda: torch.mm(a._neg_view(), b),
        lambda: torch.mm(torch._efficientzerotensor(a.shape, dtype=BF16, device=a.device), b).clone(),
        lambda: torch._grouped_mm(a, randn(2, 72, 75), offs),
        lambda: torch._grouped_mm(a, randn(2, 72, 80), offs.long()),
        lambda: torch._grouped_mm(a, randn(3, 72, 80), offs),
        lambda: torch._grouped_mm(a, randn(2, 72, 80), offs, randn(2, 80)),
        lambda: torch._grouped_mm(a, randn(2, 72, 80), offs, None, FP32),
        lambda: torch._grouped_mm(a, randn(2, 72, 80)),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the `out` that is resized
        expected = [outcome(case) for case in cases]
        with enabled(kernel_target):
            found = [outcome(case) for case in cases]
    for pair in zip(found, expected, strict=True):
        assert_like_torch(*pair)


@on_simulator
def test_one_plan_fills_an_out_of_any_rows(kernel_target):
    a, b = kernel_target.operands(100, 75, 72)
    outs = [kernel_target.nans(rows, 75) for rows in (70, 100, 65)]
    with launched_plans() as plans, enabled(kernel_target) as runs:
        for out in outs:
            torch.mm(a[: len(out)], b, out=out)
        outs.append(torch.mm(a[:80], b))
    assert (len(plans), len(runs), outs[0]._version) == (1, 4, 1)
    for out in outs:
        assert_accurate(out, a[: len(out)], b)


@on_simulator
def test_calls_of_one_shape_are_told_apart(kernel_target):
    a, b, c = (kernel_target.randn(72, 72) for _ in range(3))
    shifted = kernel_target.randn(72 * 72 + 1)[1:].view(72, 72)
    cases = [
        (0, lambda: torch.mm(a, b)),
        (1, lambda: torch.mm(a, shifted)),
        (1, lambda: torch.mm(shifted, shifted)),
        (0, lambda: torch.mm(a, a)),
        (1, lambda: torch.mm(shifted.T, a)),
        (0, lambda: torch.mm(a.float(), b.float())),
        (0, lambda: torch.addmm(c, a, b, beta=0)),
        (1, lambda: torch.addmm(c, a, b, alpha=2)),
        (1, lambda: torch.addmm(c, a, b, beta=2)),
    ]
    expected = [case() for _, case in cases]
    with enabled(kernel_target) as runs:
        for (ours, case), result in [*zip(cases, expected, strict=True)] * 2:
            runs.clear()
            assert_like_torch(case(), result)
            assert len(runs) == ours


@on_simulator
def test_an_out_that_overlaps_an_operand_is_left_to_torch(kernel_target):
    a, b = kernel_target.operands(75, 75, 75)
    with enabled(kernel_target) as runs:
        torch.mm(a, b, out=torch.empty_like(a))
        outcome(torch.mm, a, b, out=a)
    assert len(runs) == 1


@on_hopper
@pytest.mark.parametrize("n", [80, 75])
def test_grouped_products_and_their_gradients(kernel_target, n):
    a, b = (each.requires_grad_() for each in kernel_target.grouped_operands("rows", 3, 96, n, 64))
    offs, grad = kernel_target.integers([32, 48, 96]), kernel_target.randn(96, n)

    def step():
        y = torch._grouped_mm(a, b, offs)
        return y.detach(), *(torch.autograd.grad(y, (a, b), grad) if n == 80 else ())

    expected = step()
    with enabled(kernel_target) as runs:
        found = step()
    assert len(runs) == len(expected)
    for pair in zip(found, expected, strict=True):
        assert_like_torch(*pair)


@on_simulator
@pytest.mark.parametrize("form", ["columns", "slabs"])
def test_the_other_grouped_forms(kernel_target, form):
    a, b = kernel_target.grouped_operands(form, 2, 24, 44, 32)
    offs = None if form == "slabs" else kernel_target.integers([16, 44])
    expected = torch._grouped_mm(a, b, offs)
    with enabled(kernel_target) as runs:
        assert_like_torch(torch._grouped_mm(a, b, offs), expected)
    assert len(runs) == 1


@on_hopper
@pytest.mark.parametrize(("scaling", "is_ours"), [("row", True), ("tensor", False)])
def test_scaled_products(kernel_target, scaling, is_ours):
    x, weight = kernel_target.randn(32, 128), kernel_target.randn(48, 128)
    (a, scale_a), (b, scale_b) = tw.quantize(x, scaling), tw.quantize(weight, scaling).mT
    with enabled(kernel_target) as runs:
        result = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16)
    assert len(runs) == is_ours and result.dtype == BF16 and result.is_contiguous()
    assert_near([(result, (a.double() * scale_a) @ (b.double() * scale_b))])


@on_hopper
def test_a_budget_holds_for_every_product_in_every_thread(kernel_target):
    a, b = kernel_target.operands(384, 256, 64)
    tw.matmul(a, b, backend="hopper")  # what this prepares must not be used again
    with enabled(kernel_target, sms=2) as runs:
        torch.mm(a, b), tw.matmul(a, b), tw.matmul(a, b, backend="hopper"), tw.matmul(a, b, sms=3)
        thread = threading.Thread(target=torch.mm, args=(a, b))
        thread.start(), thread.join()
        with tw.sm_budget(1):
            torch.mm(a, b)
    assert [plan.ctas for plan in runs] == [2, 2, 2, 2, 2, 1]
    assert tw.explain(a, b, backend="hopper").ctas > 2


@on_hopper
def test_gradients_keep_to_the_block_that_backward_is_called_in(kernel_target):
    a, b = kernel_target.operands(384, 256, 64)
    grad = kernel_target.randn(384, 256)
    with enabled(kernel_target) as runs:
        with tw.sm_budget(2):
            result = torch.mm(a.requires_grad_(), b)
            torch.autograd.grad(result, a, grad, retain_graph=True)
        torch.autograd.grad(result, a, grad)
    assert [plan.ctas <= 2 for plan in runs] == [True, True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the layer's own kernels need Triton's interpreter")
@on_simulator
def test_the_keywords_reach_a_compiled_expert_layer(kernel_target):
    layer = make_layer(kernel_target)
    compiled = torch.compile(functools.partial(tw.moe, backend="hopper"), backend="aot_eager", fullgraph=True)
    compiled(**layer)
    with enabled(kernel_target, sms=1) as runs:
        compiled(**layer)
    assert [plan.ctas for plan in runs] == [1, 1]


@on_hopper
def test_a_rows_bits_do_not_depend_on_the_batch(kernel_target):
    a, b = kernel_target.operands(130, 64, 1024)
    with enabled(kernel_target, batch_invariant=True) as runs:
        whole, few = torch.mm(a, b), torch.mm(a[:3], b)
        with pytest.raises(ValueError, match="batch_invariant"):
            tw.matmul(a, b, schedule="split_k")
    assert len(runs) == 2 and torch.equal(whole[:3], few)
    assert torch.equal(whole, tw.matmul(a, b, batch_invariant=True, backend="hopper"))


@on_hopper
@pytest.mark.parametrize("keywords", [{"sms": 2}, {"batch_invariant": True}], ids=["sms", "batch_invariant"])
def test_a_product_that_cannot_keep_to_the_keywords_raises(kernel_target, keywords):
    a, b = kernel_target.operands(32, 32, 32)
    cases = {
        "float64": lambda: torch.mm(a.double(), b.double()),
        "addbmm": lambda: torch.addbmm(a, a[None], b[None]),
        "K sizes": lambda: torch.mm(a, b[1:]),
        "overlaps": lambda: torch.mm(a, b, out=a),
    }
    with enabled(kernel_target, **keywords) as runs:
        for reason, case in cases.items():
            with pytest.raises(RuntimeError, match=rf"(?=.*{reason}).*tw.enable\({next(iter(keywords))}="):
                case()
        assert not torch.mm(a[:, :0].double(), b[:0].double()).any()
    assert not runs


@on_simulator
def test_the_rarer_operators_keep_to_a_budget(kernel_target):
    (a, b), bias = kernel_target.operands(24, 32, 32), kernel_target.randn(32)
    bytes_a, bytes_b = (torch.randint(-9, 9, each.shape, dtype=torch.int8) for each in (a, b))
    cases = [
        lambda: torch._addmm_activation(bias, a, b),
        lambda: torch._addmm_activation(bias, a, b, use_gelu=True),
        lambda: torch._int_mm(bytes_a, bytes_b),
        lambda: torch.vdot(bias, bias),
    ]
    expected = [case() for case in cases]
    with enabled(kernel_target, sms=2) as runs:
        found = [case() for case in cases]
    assert len(runs) == len(cases)
    for pair in zip(found, expected, strict=True):
        assert_like_torch(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_target", ["hopper"], indirect=True)
def test_wide_results_and_graphs_on_a_gpu(kernel_target):
    (a, b), graph = kernel_target.operands(384, 256, 64), torch.cuda.CUDAGraph()
    with enabled(kernel_target, sms=2) as runs:
        wide = torch.mm(a, b, out_dtype=FP32)
        with torch.cuda.graph(graph):
            replayed = torch.mm(a, b)
    graph.replay()
    assert len(runs) == 2 and wide.dtype == FP32
    assert_accurate(wide, a, b), assert_accurate(replayed, a, b)


@on_simulator
def test_subclasses_modes_and_autocast_see_one_product(kernel_target):
    class Tagged(torch.Tensor):
        pass

    a, b = kernel_target.operands(70, 75, 72)
    with enabled(kernel_target) as runs:
        assert type(torch.mm(a.as_subclass(Tagged), b)) is Tagged
        with torch.autocast("cpu", BF16), torch.device("meta"):
            cast = torch.mm(a.float(), b.float())
        mapped = torch.vmap(torch.matmul, (0, None))(a, b)
    assert len(runs) == 3
    assert_accurate(cast, a, b), assert_accurate(mapped, a, b)


@on_simulator
def test_the_shapes_that_stay_with_torch_are_recorded(kernel_target, tmp_path):
    with enabled(kernel_target), tw.record_shapes(tmp_path / "shapes.csv"):
        torch.mm(*kernel_target.operands(72, 80, 96))
    assert "72,80,96" in (tmp_path / "shapes.csv").read_text()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_disable_restores_torchs_tables(device):
    names = [name for name in calls.ALL if switch._has_kernel(name, device.upper())]
    assert device == "cpu" or set(calls.ALL) - set(names) <= {"_grouped_mm.out"}

    def tables():
        return [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]

    before = tables()
    switch.replace_kernels(device, Request())
    switch.replace_kernels(device, Request(sms=4))
    during = tables()
    tw.disable(), tw.disable()
    assert tables() == before and all(old != new for old, new in zip(before, during, strict=True))


def test_without_a_gpu_it_says_so_and_does_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="finds no GPU"):
        tw.enable(sms=4)
    torch.mm(torch.ones(2, 2), torch.ones(2, 2))
    assert switch._library is None and not cache.own.repeats


def test_without_our_kernels_only_the_keywords_raise(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(switch.requests, "obstacle_to_kernels", lambda place: "Triton is not installed")
    with pytest.warns(UserWarning, match="Triton is not installed"):
        tw.enable()
    with pytest.raises(ValueError, match="Triton is not installed"):
        tw.enable(batch_invariant=True)
    assert switch._library is None


@pytest.mark.parametrize("keywords", [{"sms": -1}, {"sms": 1.5}, {"batch_invariant": 1}])
def test_wrong_keywords(keywords):
    with pytest.raises((TypeError, ValueError), match=next(iter(keywords))):
        tw.enable(**keywords)
