"""Dense and grouped products in plain torch, for autograd to differentiate, and inputs for them."""

import itertools

import torch
from targets import (
    FP32,
    dimensions,
    each_of,
)

from tilewright.spec.activations import activate, resolve


def formula(a, b, bias=None, c=None, *, activation=None, alpha=1.0, beta=1.0):
    preact = alpha * (a @ b) + (0 if bias is None else bias.squeeze(0))
    return activate(preact, resolve(activation)) + (0 if c is None else beta * c)


def coarse(target, *shape, dtype=FP32, order="row"):
    """Multiples of 1/4, whose short sums bf16 holds exactly, so that rounding moves none across a kink."""
    return target.randn(*shape, dtype=dtype, order=order).mul_(1.5).round_().clamp_(-2, 2).div_(4).requires_grad_()


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    if expected.numel():
        assert (actual.double() - expected).abs().max() <= tolerance * expected.abs().max()


SIZES = [5, 0, 19, 9]


def loop(form, a, b, bias=None, c=None, *, sizes, weight_indices=None, activation=None, alpha=1.0, beta=1.0):
    if form == "columns":
        options = {"sizes": sizes, "weight_indices": weight_indices, "activation": activation}
        return loop("rows", b.mT, a.mT, bias, None if c is None else c.mT, alpha=alpha, beta=beta, **options).mT

    def product(left, right, weight):
        shift = 0 if bias is None else bias if bias.dim() == 1 else bias[weight]
        return activate(alpha * (left @ right) + shift, resolve(activation))

    spans = [slice(start, end) for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    if form == "depth":
        result = torch.stack([product(a[:, span], b[span], group) for group, span in enumerate(spans)])
    else:
        result = a.new_zeros(*a.shape[:-1], activate(b, resolve(activation)).shape[-1])
        for group, weight in enumerate(weight_indices or range(len(sizes))):
            rows = spans[group] if form == "rows" else (group, slice(sizes[group]))
            if 0 <= weight < len(b):
                result[rows] = product(a[rows], b[weight], weight)
    return result if c is None else result + beta * c


def inputs_for(target, form, dtype, weights=4, extent=40, gated=False):
    m, n, k = dimensions(form, extent)
    a, b = target.grouped_operands(form, 4, m, n, k, dtype)
    a, b = (a[:weights], b) if form == "columns" else (a, b if form == "depth" else b[:weights])
    bias = target.randn(weights, m if form == "columns" else n, dtype=dtype)
    c = target.randn(*[4] * (form in ("depth", "slabs")), m, n // (1 + gated), dtype=dtype)
    return {"a": a, "b": b, "bias": bias, "c": c}


def leaves(inputs, dtype=None):
    return {name: each_of(lambda x: x.detach().to(dtype or x.dtype).requires_grad_(), x) for name, x in inputs.items()}
