"""What the layer's tests share: inputs, a reference in float64, and the comparison."""

import torch
import torch.nn.functional as F
from quantized import E4M3
from targets import BF16, FP32, Target

import tilewright as tw

GPT_OSS = tw.Gated("silu", interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)
DIFFERENTIABLE = ("x", "gate_up", "down", "expert_weights", "gate_up_bias", "down_bias")
CPU = Target("torch", "cpu")

_FUNCTIONS = {
    None: lambda values: values,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda values: F.gelu(values, approximate="tanh"),
    "silu": F.silu,
}
_GATES = {"swiglu": tw.Gated("silu"), "geglu": tw.Gated("gelu"), "geglu_tanh": tw.Gated("gelu_tanh")}


def make_layer(
    target,
    tokens=11,
    top_k=3,
    experts=4,
    size=32,
    width=16,
    *,
    dtype=BF16,
    weights_dtype=FP32,
    gated=True,
    biased=False,
    order="row",
    spread=1,
):
    """The tensor arguments. Ids repeat within a token, and expert 1 gets none.

    The first product is a small multiple of a power of two, so it is exact in every dtype. The reference then meets a
    kink of the activation exactly where the layer does. `spread` is about its standard deviation.
    """

    def grid(*shape):
        return torch.randint(-1, 2, shape, device=target.device, dtype=dtype)

    columns = width * (2 if gated else 1)
    step = spread * 2.0 ** -(max(size, 1).bit_length() // 2 - 1)
    ids = torch.randint(experts, (tokens, top_k), device=target.device)
    layer = {
        "x": grid(tokens, size),
        "gate_up": (grid(experts, columns, size) if order == "row" else grid(experts, size, columns).mT).mul_(step),
        "down": target.randn(experts, size, width, dtype=dtype, order=order).mul_(max(width, 1) ** -0.5),
        "expert_ids": ids.masked_fill(ids == 1, 0),
        "expert_weights": target.randn(tokens, top_k, dtype=weights_dtype),
    }
    if biased:
        layer.update(gate_up_bias=grid(experts, columns).mul_(step), down_bias=target.randn(experts, size, dtype=dtype))
    return layer


def activate(preact, activation):
    if callable(activation):
        return activation(preact)
    gated = _GATES.get(activation, activation)
    if not isinstance(gated, tw.Gated):
        return _FUNCTIONS[activation](preact)
    gate, up = (preact[:, 0::2], preact[:, 1::2]) if gated.interleaved else preact.tensor_split(2, 1)
    if gated.limit is not None:
        # A value at the limit keeps its gradient, which `clamp` gives only on some releases of torch.
        gate = torch.where(gate > gated.limit, gated.limit, gate)
        up = torch.where(up.abs() > gated.limit, up.detach().sign() * gated.limit, up)
    return _FUNCTIONS[gated.activation](gate * gated.gate_scale) / gated.gate_scale * (up + gated.up_offset)


def reference(layer, activation, grad):
    """The result and the gradients in float64. One expert is widened at a time, and its gradients are kept in fp32."""
    x, weights = (layer[name].detach().double().requires_grad_() for name in ("x", "expert_weights"))
    out = torch.zeros_like(x)
    stacks = [name for name in ("gate_up", "down", "gate_up_bias", "down_bias") if name in layer]
    grads = {name: torch.zeros_like(layer[name], dtype=FP32) for name in stacks}
    for expert in range(len(layer["down"])):
        own = {name: layer[name][expert].detach().double().requires_grad_() for name in stacks}
        tokens, choices = torch.where(layer["expert_ids"] == expert)
        hidden = activate(x[tokens] @ own["gate_up"].T + own.get("gate_up_bias", 0), activation)
        weighted = (hidden @ own["down"].T + own.get("down_bias", 0)) * weights[tokens, choices, None]
        weighted.backward(grad[tokens].double())
        out.index_add_(0, tokens, weighted.detach())
        for name in stacks:
            grads[name][expert] = own[name].grad
    return out, grads | {"x": x.grad, "expert_weights": weights.grad}


def run(target, layer, activation="swiglu", *, grad=None, wanted=DIFFERENTIABLE, function=tw.moe, **options):
    """The result, and the wanted gradients by name."""
    leaves = {name: layer[name].detach().requires_grad_() for name in wanted if name in layer}
    out = function(**(layer | leaves), activation=activation, backend=target.backend, **options)
    grads = torch.autograd.grad(out, list(leaves.values()), torch.ones_like(out) if grad is None else grad)
    return out.detach(), dict(zip(leaves, grads, strict=True))


def assert_close(name, got, expected, dtype):
    """At most four roundings to `dtype` lie on any path, and each adds under 0.6 of a unit roundoff in the mean.

    They are independent, so they come to at most 1.2 units over a tensor. Among a few elements, one whose sum cancels
    can stand out, so the bound is 2. In fp32 the sums and the activations, which are within 2**-19, outweigh that.
    """
    unit = max(torch.finfo(dtype).eps / 2, 2**-21)
    assert got.shape == expected.shape, name
    error = got.to(expected.dtype) - expected
    assert error.norm() <= 2 * unit * expected.norm(), f"{name}: {error.norm() / expected.norm() / unit:.1f} units"
    if got.numel():
        assert error.norm(torch.inf) <= 4 * unit * expected.norm(torch.inf), f"{name}: one element is far out"
        assert not got[(expected == 0).all(-1)].any(), f"{name}: a row that nothing reaches is not zero"


def check(target, layer, activation="swiglu", *, grad=None, **options):
    """Run the layer forward and backward, compare with the reference, and return what `run` does."""
    x = layer["x"]
    grad = target.randn(*x.shape, dtype=x.dtype) if grad is None else grad
    out, grads = run(target, layer, activation, grad=grad, **options)
    expected, expected_grads = reference(layer, activation, grad)
    assert out.dtype == x.dtype and out.is_contiguous()
    assert_close("out", out, expected, x.dtype)
    for name, got in grads.items():
        assert_close(name, got, expected_grads[name], x.dtype)
    return out, grads


def make_fp8_layer(target, tokens=7, size=144, width=136, *, fp8=E4M3, **options):
    """Every last block is partial, each block has a scale of its own, and one choice is dropped.

    The scales of `x` and `gate_up` are powers of two, so the first product is exact.
    """
    layer = make_layer(target, tokens, 2, 3, size, width, **options)
    layer["x"] *= 1.75 * 2.0 ** torch.randint(-1, 1, layer["x"].shape, device=target.device)
    layer["expert_ids"][-1:, 0] = 3
    for name in ("gate_up", "down"):
        experts, rows, cols = layer[name].shape
        exponents = torch.randint(-4, -1, (experts, -(-rows // 128), -(-cols // 128)), device=target.device)
        layer.update({name: (layer[name] * 8).to(fp8), f"{name}_scale": 2.0**exponents})
    return layer
