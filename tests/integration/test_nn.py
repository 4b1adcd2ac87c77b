"""`tw.nn.Linear` and `tw.nn.GroupedLinear`."""

import contextlib
import dataclasses
import functools
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from targets import BF16, FP32
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.nn import projection, shortcut
from tilewright.ops import eager, forms, programs, requests
from tilewright.ops.call_check import check
from tilewright.planning import tuned
from tilewright.planning.devices import CATALOG
from tilewright.runtime import budgets, partitions
from tilewright.shapes.files import read_shapes
from tilewright.spec.call import Call, Operand
from tilewright.spec.plan import Request
from tilewright.storage import store

pytestmark = pytest.mark.newest

H200 = CATALOG["h200"]


def assert_near(found, expected):
    """To a few roundings of the largest element, for a float64 reference."""
    tolerance = 4 * torch.finfo(found.dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance)


def check_linear(target, rows, n, k, backend):
    layer = tw.nn.Linear(k, n, device=target.device, dtype=BF16, backend=backend)
    x, grad = target.randn(2, rows, k).requires_grad_(), target.randn(2, rows, n)

    y = layer(x)
    y.backward(grad)

    assert_accurate(y.detach(), x.detach(), layer.weight.detach().T, bias=layer.bias.detach())
    assert_accurate(x.grad, grad, layer.weight.detach())
    assert_accurate(layer.weight.grad, grad.flatten(0, 1).T, x.detach().flatten(0, 1))
    assert_near(layer.bias.grad, grad.double().sum((0, 1)))
    with torch.no_grad():
        assert_near(layer(x), F.linear(x.double(), layer.weight.double(), layer.bias.double()))


def test_linear_and_its_gradients(target):
    check_linear(target, 8, 24, 16, target.backend)


@pytest.mark.gpu
def test_linear_at_the_size_of_a_vocabulary(gpu_target):
    check_linear(gpu_target, 64, 50257, 768, "auto" if gpu_target.backend == "hopper" else gpu_target.backend)


def test_linear_starts_as_torch_s_does_and_shares_its_checkpoints():
    ours = tw.nn.Linear(8, 3)
    torch.manual_seed(0)
    torch.testing.assert_close(ours.state_dict(), nn.Linear(8, 3).state_dict(), rtol=0, atol=0)
    assert repr(tw.nn.Linear(8, 3, False, sms=4)) == (
        "Linear(in_features=8, out_features=3, bias=False, backend='auto', sms=4)"
    )


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("shape", [(8,), (0, 8), (5, 8), (2, 1, 3, 8)])
def test_any_input_that_torch_takes(shape, gradients):
    layer, x = tw.nn.Linear(8, 3), torch.randn(shape)
    with torch.set_grad_enabled(gradients):
        torch.testing.assert_close(layer(input=x).relu_(), F.linear(x, layer.weight, layer.bias).relu())


@pytest.mark.parametrize("gradients", [False, True])
def test_autocast(gradients):
    layer, x = tw.nn.Linear(8, 3), torch.randn(5, 8)
    with torch.autocast("cpu", BF16), torch.set_grad_enabled(gradients):
        y = layer(x)
    assert y.dtype == BF16
    assert_accurate(y.detach(), x.to(BF16), layer.weight.detach().to(BF16).T, bias=layer.bias.detach().to(BF16))
    if gradients:
        y.sum().backward()
        assert layer.weight.grad.dtype == FP32


@pytest.mark.parametrize("keywords", [{}, {"backend": "torch"}, {"sms": 4}], ids=str)
def test_compiled_and_exported_layers_run_our_operator_only_for_a_reason(keywords):
    torch.compiler.reset()
    model, x, graphs = nn.Sequential(tw.nn.Linear(8, 3, **keywords)), torch.randn(5, 8), []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            torch.testing.assert_close(torch.compile(model, backend=keep, fullgraph=True)(x), model(x))
    with torch.no_grad():
        graphs.append(torch.export.export(model, (x,)).graph_module)
    assert ["tilewright.matmul" in graph.code for graph in graphs] == ["sms" in keywords] * 3


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torch_jit_traces_a_layer_with_gradients():
    layer, x = tw.nn.Linear(8, 3), torch.randn(5, 8)
    torch.testing.assert_close(torch.jit.trace(layer, x)(2 * x), layer(2 * x))


def test_wrong_keywords_raise_when_the_layer_is_built():
    with pytest.raises(ValueError, match="backend='cublas' is unknown"):
        tw.nn.Linear(8, 3, backend="cublas")
    with pytest.raises(ValueError, match="sms=-1 is negative"):
        tw.nn.GroupedLinear(2, 8, 3, sms=-1)
    with pytest.raises(ValueError, match="num_groups=0 is not positive"):
        tw.nn.GroupedLinear(0, 8, 3)
    with pytest.raises(TypeError, match=r"in_features=8\.0 is not an integer"):
        tw.nn.GroupedLinear(2, 8.0, 3)


# What only torch can run


class Doubled(torch.Tensor):
    """As a quantised weight does, it gives torch's product a meaning of its own."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        return 2 * result.as_subclass(torch.Tensor) if function is F.linear else result


@pytest.mark.parametrize("gradients", [False, True])
def test_tensors_that_we_do_not_take_go_to_torch(gradients):
    x = torch.randn(5, 8)
    with torch.set_grad_enabled(gradients):
        for dtype in (torch.float64, torch.complex64):
            layer = tw.nn.Linear(8, 3, dtype=dtype)
            assert torch.equal(layer(x.to(dtype)), F.linear(x.to(dtype), layer.weight, layer.bias))

        layer = tw.nn.Linear(8, 3)
        expected = F.linear(x, layer.weight, layer.bias)
        torch.testing.assert_close(layer(x.to_sparse()), expected)
        ragged = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 2, 5]))
        torch.testing.assert_close(layer(ragged).values(), expected)
        layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Doubled))
        torch.testing.assert_close(layer(x), 2 * expected)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (1, 3), (5, 3)])
def test_a_bias_that_broadcasts_goes_to_torch(shape, gradients):
    layer, x = tw.nn.Linear(8, 3), torch.randn(5, 8)
    layer.bias = nn.Parameter(torch.randn(shape))
    store.plan_afresh()
    with torch.set_grad_enabled(gradients):
        torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


def test_forward_mode_and_symbolic_tracing_go_to_torch():
    layer, x, tangent = tw.nn.Linear(8, 3), torch.randn(5, 8), torch.randn(5, 8)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(found, tangent @ layer.weight.T)
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(layer))(x), layer(x))


def test_torch_is_not_given_a_layer_whose_keywords_it_would_ignore():
    with pytest.raises(ValueError, match=r"input has dtype float64, .* cannot keep to batch_invariant=True"):
        tw.nn.Linear(8, 3, batch_invariant=True).double()(torch.randn(5, 8).double())


@pytest.mark.gpu
def test_torch_is_not_given_a_layer_under_a_budget():
    layer, x = tw.nn.Linear(8, 3).double().cuda(), torch.randn(5, 8).double().cuda()
    with tw.sm_budget(10_000):
        assert layer(x).shape == (5, 3)
    with tw.sm_budget(4), pytest.raises(ValueError, match=r"cannot keep to tw\.sm_budget\(4\)"):
        layer(x)


# The shortcut to torch


@pytest.fixture
def planned_for_h200(records_folder, monkeypatch):
    """CPU tensors get an H200's plans, so their products must not run."""
    monkeypatch.setattr(requests, "device_of", lambda place: H200)
    monkeypatch.setattr(requests, "obstacle_to_kernels", lambda place: None)


def route_of(layer, x):
    """The second call is a repeat, which the layer may recognise."""
    ours, theirs = torch.empty(0), torch.empty(0)
    with (
        mock.patch.object(projection, "linear", return_value=ours),
        mock.patch.object(F, "linear", return_value=theirs),
    ):
        (route,) = {"ours" if layer(x) is ours else "torch" for _ in range(2)}
    return route


def compiled_routes(layer, **options):
    """A function from an input to the route in the graph that serves it, and the list of the graphs."""
    torch.compiler.reset()
    graphs, ran = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *_: (ran.append("ours" if "tilewright" in graph.code else "torch") or torch.empty(0),)

    compiled = torch.compile(layer, backend=backend, fullgraph=True, **options)
    return lambda x: (compiled(x), ran[-1])[1], graphs


def unwritten(rows, n, k, bias=False, dtype=BF16, **keywords):
    layer = tw.nn.Linear(k, n, bias, "meta", dtype, **keywords).to_empty(device="cpu")
    return layer, torch.empty(rows, 1, k, dtype=dtype)


@torch.no_grad()
def test_a_layer_goes_straight_to_torch_where_auto_would_make_one_call_there(planned_for_h200):
    assert route_of(*unwritten(16, 1280, 8192)) == "torch"
    assert route_of(*unwritten(16, 1280, 8192, bias=True)) == "torch"
    assert route_of(*unwritten(16, 1280, 8192, backend="hopper")) == "ours"
    assert route_of(*unwritten(16, 50257, 768)) == "ours"
    assert route_of(*unwritten(1, 1281, 8191)) == "ours"  # torch runs it, but is asked for its sums in fp32


@torch.no_grad()
def test_each_call_s_own_alignment_counts(planned_for_h200):
    layer, x = unwritten(16, 1280, 8192)
    flat = torch.empty(16 * 8193 + 1, dtype=BF16)
    for unaligned in (
        flat[1 : 1 + x.numel()].view(x.shape),
        flat[1:].view(16, 8193)[:, :-1],
        flat[:-1].view(16, 8193)[:, :-1],
    ):
        assert [route_of(layer, each) for each in (x, unaligned, x)] == ["torch", "ours", "torch"]
    assert route_of(layer, torch.empty(16, 8200, dtype=BF16)[:, :8192]) == "torch"
    assert route_of(layer, flat[:-1].view(16, 8193)[:, :-1]) == "ours"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_a_bias_is_rounded_once_on_any_input(device):
    layer, x = tw.nn.Linear(64, 256, device=device, dtype=BF16), torch.randn(9, 7, 64, dtype=BF16, device=device)
    layer.bias.normal_()
    for each in (x, x.transpose(0, 1), x, x[0, 0], x[0], x[:, 0], x[None], x[:, ::2]):
        assert_accurate(layer(each), each, layer.weight.T, bias=layer.bias)


@torch.no_grad()
def test_the_choice_follows_autocast(planned_for_h200):
    layer, x = unwritten(16, 1001, 64, dtype=FP32)
    assert route_of(layer, x) == "torch"
    with torch.autocast("cpu", BF16):
        assert route_of(layer, x) == "ours"  # torch is slow on odd sizes in 16 bits only


@torch.no_grad()
def test_a_repeat_is_told_from_a_call_that_differs(planned_for_h200):
    layer, x = unwritten(16, 1001, 64)
    assert route_of(layer, x) == "ours"
    assert route_of(layer.float(), x.float()) == "torch"
    assert route_of(layer.bfloat16(), x) == "ours"
    layer.weight.data = torch.empty(1024, 64, dtype=BF16)
    assert route_of(layer, x) == "torch"
    layer.weight.data = torch.empty(1001, 64, dtype=BF16)
    assert route_of(layer, x) == "ours"


@torch.no_grad()
def test_a_repeat_is_asked_about_again_with_tf32(planned_for_h200, monkeypatch):
    layer, x = unwritten(1024, 1001, 64, dtype=FP32)
    assert route_of(layer, x) == "torch"
    monkeypatch.setattr(programs, "allows_tf32", lambda: True)
    assert route_of(layer, x) == "ours"


@torch.no_grad()
def test_any_input_may_follow_a_repeat():
    layer, x = tw.nn.Linear(8, 3), torch.randn(8, 5).T
    expected = F.linear(x, layer.weight, layer.bias)
    for call in (lambda: layer(x.to_sparse()), lambda: torch.vmap(layer)(x[None])[0], lambda: layer(x.contiguous())):
        route_of(layer, x)
        torch.testing.assert_close([call() for _ in range(3)], [expected] * 3)
    torch.testing.assert_close(layer(torch.nested.as_nested_tensor([x]))[0], expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(layer))(x), expected)


def keep_record(a, b):
    """One that gives `a @ b` to our kernels."""
    call = Call(Operand(a), Operand(b))
    problem = eager.dense_operands(call, check(call), H200).problem
    tuned.save(problem, H200, Request(), [dataclasses.replace(tw.explain(a, b, backend="hopper"), measured_us=9.0)])


@torch.no_grad()
def test_a_record_overrules_a_remembered_choice_at_its_own_rows(planned_for_h200):
    layer, x = unwritten(200, 1280, 8192)
    assert route_of(layer, x) == "torch"

    keep_record(x[:, 0], layer.weight.T)

    assert [route_of(layer, each) for each in (x[:8], x, x[:8])] == ["torch", "ours", "torch"]
    with store.ignored():
        assert route_of(layer, x) == "torch"


@pytest.mark.parametrize("tuned_for", ["input", "weight"])
def test_a_record_for_a_gradient_counts_where_that_is_needed(tuned_for, planned_for_h200):
    layer, x = unwritten(200, 1280, 8192)
    grad = torch.empty(200, 1280, dtype=BF16)
    assert [route_of(layer, each.requires_grad_()) for each in (x, x.detach()[:77])] == ["torch"] * 2

    keep_record(*((grad, layer.weight.detach()) if tuned_for == "input" else (grad.T, x.detach()[:, 0])))

    assert route_of(layer, x) == "ours"
    (x if tuned_for == "input" else layer).requires_grad_(False)
    assert route_of(layer, x) == "torch"


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_compiled_layer_follows_budgets_traces_and_records(dynamic, planned_for_h200, tmp_path):
    layer, x = unwritten(200, 1280, 8192)
    route, graphs = compiled_routes(layer, dynamic=dynamic)
    for block in (tw.sm_budget(16), tw.trace(), inside_a_partition()):
        with block:
            assert route(x) == "ours"
        assert route(x) == "torch"
    assert len(graphs) == 4

    keep_record(x[:, 0], layer.weight.T)

    assert route(x) == "ours"
    assert compiled_routes(layer, dynamic=dynamic)[0](x[:8].clone()) == ("ours" if dynamic else "torch")
    assert compiled_routes(unwritten(16, 50257, 768)[0], dynamic=dynamic)[0](x[..., :768].clone()) == "ours"


def inside_a_partition():
    return mock.patch.multiple(partitions, ever_made=True, _entered=types.SimpleNamespace(stack=["a partition"]))


def on_a_partition_s_stream():
    return mock.patch.multiple(partitions, ever_made=True, probe_of=lambda place: lambda: 16)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("block", [lambda: tw.sm_budget(16), inside_a_partition, on_a_partition_s_stream])
def test_a_remembered_choice_gives_way(block, gradients):
    layer, x = tw.nn.Linear(8, 3), torch.randn(5, 8)
    with torch.set_grad_enabled(gradients):
        assert route_of(layer, x) == "torch"
        with block():
            assert route_of(layer, x) == "ours"
        assert route_of(layer, x) == "torch"


@pytest.mark.parametrize("is_compiled", [False, True])
def test_recordings_see_the_products_that_tw_linear_would_make(is_compiled, tmp_path):
    torch.compiler.reset()
    layer, x, seen = tw.nn.Linear(8, 3), torch.randn(2, 5, 8, requires_grad=True), []
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    run(x)
    for each in (run, lambda x: tw.linear(x, layer.weight, layer.bias)):
        with tw.record_shapes(tmp_path / "shapes.csv"), tw.trace() as trace:
            each(x).relu_().square().sum().backward()
        seen.append((list(read_shapes(tmp_path / "shapes.csv")), trace.torch_products))
    assert seen[0] == seen[1] and len(seen[0][0]) == seen[0][1] == 3


@torch.no_grad()
def test_the_choice_is_made_once_even_with_a_default_device():
    layer, x = tw.nn.Linear(8, 3), torch.randn(5, 8)
    store.plan_afresh()
    with torch.device("cpu"), mock.patch.object(forms, "goes_to_torch", wraps=forms.goes_to_torch) as asked:
        assert [route_of(layer, x) for _ in range(3)] == ["torch"] * 3
    assert asked.call_count == len(forms._SAMPLE_ROWS)


@pytest.mark.parametrize("block", [lambda: tw.sm_budget(4), tw.trace, lambda: FlopCounterMode(display=False)])
@pytest.mark.parametrize("where", ["forward", "backward", "inside"])
def test_a_checkpoint_saves_the_same_tensors_whatever_encloses_one_pass(where, block):
    layer, x = tw.nn.Linear(8, 6), torch.randn(5, 8, requires_grad=True)

    def at(place):
        return block() if place == where else contextlib.nullcontext()

    def function(x):
        with at("inside"):
            return layer(x)

    with at("forward"):
        y = checkpoint(function, x, use_reentrant=False)
    with at("backward"):
        y.sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(5, 8))


def test_cublas_is_prepared_before_each_pass_that_a_graph_captures(monkeypatch):
    layer, x, events = tw.nn.Linear(8, 6), torch.randn(5, 8), []
    layer.weight.register_hook(lambda grad: events.append("backward"))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(shortcut, "prepare_cublas", lambda place: events.append("prepare"))
    monkeypatch.setattr(F, "linear", lambda x, weight, bias: events.append("forward") or x @ weight.T)
    y = layer(x)
    assert events[:2] == ["prepare", "forward"]
    events.clear()
    y.sum().backward()
    assert events == ["prepare", "backward"]


def test_a_budget_round_the_backward_pass_alone_is_not_missed_in_silence(monkeypatch):
    layer, x = tw.nn.Linear(8, 6), torch.randn(5, 8)
    monkeypatch.setattr(budgets, "limits", lambda place: budgets.enclosing() == 4)  # as on a GPU
    with tw.sm_budget(1000):
        covered = layer(x)
    missed = layer(x)
    with tw.sm_budget(4), pytest.warns(UserWarning, match="enter a budget round the forward pass too") as caught:
        (covered + missed).sum().backward()
    assert len(caught) == 1


@pytest.mark.gpu
@torch.no_grad()
def test_a_decoding_layer_keeps_to_a_budget_and_to_a_partition():
    layer, x = tw.nn.Linear(4096, 1024, False, "cuda", BF16), torch.randn(16, 1, 4096, dtype=BF16, device="cuda")
    assert route_of(layer, x) == "torch"
    with tw.trace() as trace, tw.sm_budget(8):
        y = layer(x)
    assert trace.kernels and all(kernel.ctas <= 8 for kernel in trace.kernels)
    assert_accurate(y, x, layer.weight.T)

    if reason := partitions.green_contexts.obstacle():
        pytest.skip(reason)
    with contextlib.closing(tw.partition_sms([16])[0]) as partition:
        assert route_of(layer, x) == "torch"
        for block in (partition, torch.cuda.stream(partition.stream)):
            with block:
                assert route_of(layer, x) == "ours"


# Groups


def check_grouped_linear(target, sizes, n, k):
    layer = tw.nn.GroupedLinear(len(sizes), k, n, device=target.device, dtype=BF16, backend=target.backend)
    x, grad = target.randn(sum(sizes), k).requires_grad_(), target.randn(sum(sizes), n)
    leaves = (x, layer.weight, layer.bias)
    exact_x, weights, biases = exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    expected = torch.cat(list(map(F.linear, exact_x.split(sizes), weights, biases)))

    y = layer(x, sizes=target.integers(sizes))

    assert_near(y, expected)
    gradients = torch.autograd.grad(y, leaves, grad), torch.autograd.grad(expected, exact, grad.double())
    for found, wanted in zip(*gradients, strict=True):
        assert_near(found, wanted)


def test_grouped_linear_and_its_gradients(layer_target):
    check_grouped_linear(layer_target, [5, 0, 11], 24, 16)


@pytest.mark.gpu
def test_grouped_linear_at_the_size_of_experts(gpu_target):
    check_grouped_linear(gpu_target, [700, 0, 1, 333, 2048, 64, 950, 0], 1536, 2048)


def test_grouped_linear_takes_every_way_to_group_rows():
    layer, x = tw.nn.GroupedLinear(3, 8, 4, bias=False), torch.randn(6, 8)
    slabs = torch.einsum("gmk,gnk->gmn", x.view(3, 2, 8), layer.weight)
    torch.testing.assert_close(layer(x.view(3, 2, 8)), slabs)
    torch.testing.assert_close(layer(x, [2, 4, 6]), slabs.flatten(0, 1))
    torch.testing.assert_close(layer(x, sizes=[6], weight_indices=[2]), x @ layer.weight[2].T)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, torch.tensor([2, 4, 6])), slabs.flatten(0, 1))
    assert list(layer.state_dict()) == ["weight"]


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((7, 8), {"offs": torch.tensor([2, 2, 6])}),
        ((7, 8), {"sizes": [3, 1, 1, 2], "weight_indices": [2, -1, 0, 2]}),
        ((3, 2, 8), {}),
        ((3, 2, 8), {"sizes": [1, 0, 2]}),
    ],
)
def test_grouped_linear_steps_aside_for_what_only_torch_can_do(shape, groups):
    layer, x = tw.nn.GroupedLinear(3, 8, 4), torch.randn(shape)
    run = functools.partial(layer, **groups)
    expected = run(x)
    torch.testing.assert_close(torch.func.jacrev(run)(x), torch.autograd.functional.jacobian(run, x))
    torch.testing.assert_close(torch.func.jvp(run, (x,), (x,)), (expected, expected - run(0 * x)))
    torch.testing.assert_close(torch.vmap(run)(x[None])[0], expected)
    layer.double()
    torch.testing.assert_close(run(x.double()).float(), expected)
    with pytest.raises(ValueError, match="is not 3 groups"):
        layer(x.double(), sizes=[1, 1])


def test_each_group_starts_in_the_range_of_a_linear_layer():
    for parameter in tw.nn.GroupedLinear(4, 16, 64).parameters():
        assert 0.24 < parameter.abs().max() <= 0.25
