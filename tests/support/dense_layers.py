"""Arguments for `tw.mlp`, and its definition in plain torch."""

import pytest
import torch
import torch.nn.functional as F
from gradient_reference import assert_near, coarse
from targets import BF16, FP32, Target

import tilewright as tw
from tilewright.spec.activations import activate, resolve

CPU = Target("torch", "cpu")
either_form = pytest.mark.parametrize("pair", [False, True], ids=["one weight", "pair"])
# The passes are the same kernels on both kernel backends.
on_passes = pytest.mark.parametrize(
    "target", ["torch", "interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


def gated_relu(preact):
    gate, up = preact.chunk(2, -1)
    return gate.relu() * up


def make_layer(target, lead=(11,), *, pair=False, gated=True, full=True, dtype=BF16, sizes=(32, 24, 40), order="row"):
    """The tensors by name, with a pair's apart. `sizes` are H, I and N, and `full` adds the biases and `c`.

    The first product is exact, so no rounding moves an element across a kink.
    """
    size, width, out = sizes
    parts = {"gate": width, "up": width} if pair else {"gate_up": width * (1 + gated)}
    shapes = {"x": (*lead, size), "down": (out, width), **{name: (rows, size) for name, rows in parts.items()}}
    if full:
        shapes |= {"down_bias": (out,), "c": (*lead, out), **{f"{name}_bias": (rows,) for name, rows in parts.items()}}
    orders = dict.fromkeys(("down", *parts), order)
    return {
        name: coarse(target, *shape, dtype=dtype, order=orders.get(name, "row")).detach()
        for name, shape in shapes.items()
    }


def mlp(x, down, gate_up=None, gate=None, up=None, gate_bias=None, up_bias=None, **others):
    """`tw.mlp` on the names of `make_layer`."""
    if gate_bias is not None or up_bias is not None:
        others["gate_up_bias"] = gate_bias, up_bias
    return tw.mlp(x, (gate, up) if gate_up is None else gate_up, down, **others)


def formula(x, down, down_bias=None, c=0, activation="swiglu", **first):
    names = ("gate_up",) if "gate_up" in first else ("gate", "up")
    preact = torch.cat([F.linear(x, first[name], first.get(f"{name}_bias")) for name in names], -1)
    hidden = activation(preact) if callable(activation) else activate(preact, resolve(activation))
    return F.linear(hidden, down, down_bias) + c


def run(function, layer, wanted=None, dtype=None, **options):
    """The result as `out`, and the gradients that are `wanted`, by default all, for a gradient that is always alike."""
    wanted = list(layer if wanted is None else wanted)
    given = {name: each.detach().to(dtype or each.dtype).requires_grad_(name in wanted) for name, each in layer.items()}
    out = function(**given, **options)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), dtype=BF16).to(out)
    grads = torch.autograd.grad(out, [given[name] for name in wanted], grad) if wanted else ()
    return {"out": out.detach(), **dict(zip(wanted, grads, strict=True))}


def check(target, layer, activation="swiglu", wanted=None, function=mlp, **options):
    """Compare the result and the gradients with float64, and return them."""
    found = run(function, layer, wanted, activation=activation, backend=target.backend, **options)
    assert_all_near(found, layer, activation)
    return found


def assert_all_near(found, layer, activation="swiglu"):
    expected = run(formula, layer, list(found)[1:], torch.float64, activation=activation)
    assert found["out"].is_contiguous()
    for name, each in found.items():
        assert each.dtype == layer["x" if name == "out" else name].dtype, name
        assert_near(each, expected[name], 1e-5 if layer["x"].dtype == each.dtype == FP32 else 2e-2)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
