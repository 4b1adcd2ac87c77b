"""`tw.linear` with `precision="fp8"`, against float64 products that quantise where it does."""

import pytest
import torch
from budget_watch import with_torch_products
from fp8_training import ROWS, SQUARES, assert_follows, backward_products, forward_product
from moe_layers import CPU, GPT_OSS, activate
from quantize_reference import assert_same, on_kernels_and_torch
from targets import BF16, FP16, FP32
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw

poisoned = pytest.mark.usefixtures("poisoned_memory")


def make(target, m=130, n=144, k=160, dtype=BF16, order="row", **extras):
    """`extras` are the shapes of further tensors."""
    tensors = {"x": target.randn(m, k, dtype=dtype), "weight": target.randn(n, k, dtype=dtype, order=order) / 8}
    tensors |= {name: target.randn(*shape, dtype=dtype) for name, shape in extras.items()}
    return {name: each.requires_grad_() for name, each in tensors.items()}


def run(tensors, function=tw.linear, **options):
    """The result, its gradient, and the tensors' gradients."""
    out = function(**tensors, precision="fp8", **options)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    leaves = {name: each for name, each in tensors.items() if getattr(each, "requires_grad", False)}
    return out, grad, dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad), strict=True))


def check(target, tensors, activation=None, alpha=1.0, beta=1.0, **options):
    out, grad, grads = run(tensors, activation=activation, alpha=alpha, beta=beta, backend=target.backend, **options)
    x, weight = tensors["x"].detach().cpu(), tensors["weight"].detach().cpu()
    bias, c = (tensors.get(name, torch.zeros(())).detach().cpu().double().requires_grad_() for name in ("bias", "c"))
    rows, grad = x.reshape(-1, x.shape[-1]), grad.cpu().double()
    preact = alpha * forward_product(rows, weight) + bias
    assert_follows("out", out, activate(preact, activation).view(out.shape) + beta * c)

    preact = preact + (preact.to(out.dtype) - preact).detach()
    result = activate(preact, activation).view(out.shape) + beta * c
    grad_preact, grad_bias, grad_c = torch.autograd.grad(result, (preact, bias, c), grad)
    grad_x, grad_weight = backward_products(grad_preact.to(out.dtype), rows, weight)
    expected = {"x": alpha * grad_x.view(x.shape), "weight": alpha * grad_weight, "bias": grad_bias, "c": grad_c}
    for name, got in grads.items():
        assert got.dtype == tensors[name].dtype
        assert_follows(name, got, expected[name])
    return out, grads


@poisoned
def test_all_three_products(target):
    out, _ = check(target, make(target))
    assert out.dtype == BF16 and out.is_contiguous()


@poisoned
def test_a_gate_and_odd_sizes(target):
    check(target, make(target, 37, 256, 131), "swiglu")


@on_kernels_and_torch
@pytest.mark.parametrize(
    ("activation", "sizes"),
    [("gelu", {"dtype": FP16}), (GPT_OSS, {"n": 150}), ("geglu", {}), ("swiglu", {"n": 256, "bias": (256,)})],
    ids=["fp16", "interleaved", "ups inside a block", "bias"],
)
@poisoned
def test_activations(target, activation, sizes):
    check(target, make(target, **{"m": 20, "k": 32} | sizes), activation)


@pytest.mark.parametrize("leading", [(), (2, 9), (0,)], ids=str)
def test_the_whole_epilogue_and_leading_dimensions(leading):
    tensors = make(CPU, x=(*leading, 160), bias=(144,), c=(144,))
    out, _ = check(CPU, tensors, "silu", alpha=0.5, beta=-2.0, out_dtype=FP32)
    assert out.dtype == FP32


@on_kernels_and_torch
@pytest.mark.parametrize("sizes", [(0, 16, 16), (3, 0, 16), (3, 16, 0), (1, 1, 1)], ids=str)
@poisoned
def test_empty_and_tiny_dimensions(target, sizes):
    tensors = make(target, *sizes)
    out, _, grads = run(tensors, backend=target.backend)
    exact = tensors["x"] @ tensors["weight"].T
    torch.testing.assert_close(out, exact)
    assert all(grads[name].shape == each.shape and grads[name].isfinite().all() for name, each in tensors.items())


@on_kernels_and_torch
def test_a_weight_that_is_stored_turned_gets_a_gradient_like_it(target):
    tensors = make(target, 20, order="column")
    assert check(target, tensors)[1]["weight"].stride() == tensors["weight"].stride()


@pytest.mark.parametrize(("trained", "saved_bytes"), [("x", 144 * 160), ("weight", 160 * 256), ("bias", 0)])
def test_only_fp8_is_saved_and_only_what_is_needed(trained, saved_bytes):
    tensors, saved = make(CPU, bias=(144,)), []
    tensors = {name: each.requires_grad_(name == trained) for name, each in tensors.items()}
    check(CPU, tensors)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        tw.linear(**tensors, precision="fp8")
    assert sum(each.nbytes for each in saved if each.dtype != FP32) == saved_bytes


def test_a_weight_that_changes_is_quantised_again(target):
    x, weight = (each.detach() for each in make(target, 8).values())
    before = tw.linear(x, weight, precision="fp8", backend=target.backend)
    weight.data.mul_(2)
    assert_same(tw.linear(x, weight, precision="fp8", backend=target.backend), 2 * before)


@pytest.mark.parametrize("scaling", ["tensor", "row", ROWS, SQUARES], ids=str)
def test_an_fp8_weight_has_x_quantised_on_the_way(scaling):
    x, weight = (each.detach() for each in make(CPU).values())
    weight, tokens = tw.quantize(weight, scaling), tw.quantize(x, ROWS)
    assert_same(tw.linear(x, weight, precision="fp8"), tw.linear(tokens, weight))
    assert_same(tw.linear(tokens, weight, precision="fp8"), tw.linear(tokens, weight))


def test_x_gets_its_gradient_through_an_fp8_weight(target):
    tensors = make(target, 20)
    frozen = tensors | {"weight": tw.quantize(tensors["weight"].detach(), SQUARES, backend="torch")}
    options = {"backend": target.backend}
    assert_follows("x", run(frozen, **options)[2]["x"], run(tensors, **options)[2]["x"].cpu().double())


def test_outputs():
    tensors, preact = make(CPU), torch.empty(130, 144, dtype=BF16)
    result, _ = check(CPU, tensors, "relu", preact_out=preact)
    with torch.no_grad():
        assert_same(preact, tw.linear(**tensors, precision="fp8"))
        out = torch.ones(130, 144, dtype=BF16)
        assert tw.linear(**tensors, activation="relu", c=out, out=out, precision="fp8") is out
    assert_follows("out", out, result.double() + 1)


def test_autocast_sets_the_results_dtype_and_casts_nothing():
    tensors = make(CPU, dtype=FP32, bias=(144,))
    with torch.autocast("cpu", BF16):
        out, grads = check(CPU, tensors, "gelu")
    assert out.dtype == BF16 and not torch.equal(grads["weight"], grads["weight"].to(BF16).float())
    check(CPU, tensors | {"x": tensors["x"].detach().to(BF16).requires_grad_()})


def test_batch_invariance(target):
    tensors, options = make(target, 19), {"batch_invariant": True, "backend": target.backend}
    x, weight = tensors["x"], tensors["weight"].detach()
    found = []
    for rows, sms in ((slice(None), 3), (slice(5, 6), None)):
        out = tw.linear(x[rows], weight, precision="fp8", sms=sms, **options)
        found.append((out[5 if sms else 0], torch.autograd.grad(out, x, out.detach())[0][5]))
    assert_same(*found)


@with_torch_products
@pytest.mark.parametrize("width", [256, 144])
def test_a_budget_holds_in_both_passes(target, watch, width):
    tensors = make(target, n=width, x=(3, 5, 160), c=(width // 2,))
    tensors["x"], grad = tensors["x"].detach().transpose(0, 1).requires_grad_(), target.randn(5, 3, width // 2)
    with watch.budget(3):
        with tw.sm_budget(3):
            out = tw.linear(**tensors, activation="swiglu", precision="fp8", backend=target.backend)
        torch.autograd.grad(out, list(tensors.values()), grad)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    def layer(x, weight):
        return tw.linear(x, weight, activation="swiglu", precision="fp8")

    tensors = make(CPU)
    out, grad, grads = run(tensors, activation="swiglu")
    again = checkpoint(layer, *tensors.values(), use_reentrant=use_reentrant)
    again.backward(grad)
    assert_same((again, {name: each.grad for name, each in tensors.items()}), (out, grads))


@pytest.mark.newest
@pytest.mark.parametrize("frozen", [False, True])
def test_one_compiled_graph_serves_every_number_of_rows(frozen):
    torch.compiler.reset()
    compiled = torch.compile(tw.linear, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in ((70, "default"), (150, "fail_on_recompile")):
        tensors = make(CPU, order="column", x=(2, rows, 160), c=(72,))
        if frozen:
            tensors["weight"] = tw.quantize(tensors["weight"].detach(), SQUARES)
        with torch.compiler.set_stance(stance):
            assert_same(run(tensors, compiled, activation="swiglu"), run(tensors, activation="swiglu"))


@pytest.mark.newest
@pytest.mark.parametrize("order", ["row", "column"])
def test_the_operators_describe_their_results(order):
    x, weight = make(CPU, order=order).values()
    settings = ("silu", None, None, "auto", False, "auto")
    for operator, arguments in (
        ("linear_fp8", (x, weight, None, None, None, True, True, 1.0, 1.0, BF16, BF16)),
        ("quantize_gradient", (x.detach(), x.detach(), True, True, True)),
    ):
        operator = getattr(torch.ops.tilewright, operator)
        torch.library.opcheck(operator, (*arguments, *settings), test_utils="test_faketensor")


def test_flops():
    with FlopCounterMode(display=False) as counter:
        tw.linear(**make(CPU, 128), precision="fp8").sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 128 * 144 * 160


@pytest.mark.gpu
def test_a_graph_of_both_passes_follows_new_weights(gpu_target):
    tensors, graph = make(gpu_target, 300, 512, 384), torch.cuda.CUDAGraph()
    grad = gpu_target.randn(300, 256)

    def step():
        out = tw.linear(**tensors, activation="swiglu", precision="fp8", backend=gpu_target.backend)
        return out.detach(), *torch.autograd.grad(out, list(tensors.values()), grad)

    step()
    with torch.cuda.graph(graph):
        captured = step()
    for each in tensors.values():
        each.detach().normal_()
    graph.replay()
    assert_same(captured, step())


def test_other_derivatives_are_refused():
    x, weight = make(CPU).values()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(tw.linear(x, weight, precision="fp8").sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"no transform of torch\.func"):
        torch.func.grad(lambda x: tw.linear(x, weight, precision="fp8").sum())(x)


class Layer(torch.nn.Module):
    def forward(self, x, weight):
        return tw.linear(x, weight, precision="fp8")


@pytest.mark.newest
@pytest.mark.parametrize("rows", [5, 300])
def test_an_exported_program_serves_one_block_of_rows_and_many(rows):
    sizes = ({0: torch.export.Dim("rows", max=4096)}, None)
    program = torch.export.export(Layer(), tuple(make(CPU, rows).values()), dynamic_shapes=sizes).module()
    for tensors in (make(CPU, 7), make(CPU, 200)):
        assert_same(run(tensors, lambda x, weight, precision: program(x, weight)), run(tensors))


def test_a_program_that_was_exported_without_gradients_cannot_be_trained():
    x, weight = make(CPU).values()
    program = torch.export.export(Layer(), (x.detach(), weight.detach())).module()
    with pytest.raises(NotImplementedError, match="export the program again"):
        program(x, weight).sum().backward()


WEIGHT = torch.ones(144, 160)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"precision": "fp4"}, ValueError, "precision='fp4' is unknown; use one of fp8, or None"),
        ({"x": [1.0]}, TypeError, "x has type list"),
        ({"x": torch.ones(2, 160).char()}, TypeError, "x has dtype int8"),
        ({"weight": WEIGHT[None]}, ValueError, r"takes one matrix; pass \[N, K\]"),
        ({"weight": WEIGHT.T}, ValueError, "make their K sizes, 160 and 144, equal"),
        ({"weight": tw.quantize(WEIGHT, "row", torch.int8)}, TypeError, "weight has dtype int8"),
        ({"weight": WEIGHT.to(torch.float8_e4m3fn)}, TypeError, r"no scale.*tw\.Quantized\(weight, scale\)"),
        ({"weight": tw.quantize(WEIGHT, "row")}, ValueError, r"x has requires_grad=True.*\(128, 128\)"),
        ({"weight": WEIGHT.to(torch.float8_e4m3fn), "scale_b": torch.ones(7, 1)}, ValueError, "fits no scaling"),
        ({"scale_a": torch.ones(1)}, ValueError, "leave scale_a unset"),
        ({"scale_b": torch.ones(1)}, TypeError, "weight has dtype bfloat16 and a scale"),
        ({"bias": torch.ones(3)}, ValueError, r"bias has shape \[3\]"),
        ({"out": torch.ones(130, 144)}, ValueError, "out cannot be used when a gradient is needed"),
    ],
)
def test_wrong_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        tw.linear(**make(CPU) | {"precision": "fp8"} | changes)
