"""Grouped calls drawn at random from forms, sizes, strides, lists, epilogues and schedules, the same on every run."""

import itertools
import random

import pytest
import torch
from targets import BF16, FORMS, FP16, FP32, accepted_lists, cut_dims, dimensions

import tilewright as tw

GATES = ["swiglu", tw.Gated("gelu_tanh", interleaved=True, limit=2.0)]


class Draw(random.Random):
    def __init__(self, target, seed):
        super().__init__(seed)
        self.target, self.buffers = target, []

    def maybe(self, chance=0.5):
        return self.random() < chance

    def sizes(self):
        groups = self.choice([1, 2, 3, 5])
        if self.maybe(0.2):
            return self.sample([self.choice([1, 64, 131]), *[0] * (groups - 1)], groups)
        return self.choices([0, 0, 1, 1, 7, 16, 33, 70], k=groups)

    def integers(self, values, on_host):
        return (
            values
            if on_host or self.maybe(0.2)
            else self.target.integers(values, self.choice([torch.int32, torch.int64]))
        )

    def strided(self, shape, dtype):
        """A random view of a buffer that holds NaN everywhere else."""
        strides, reach = [0] * len(shape), self.choice([1, 1, 1, 1, 2])
        for dim in self.sample(range(len(shape)), len(shape)) if self.maybe() else reversed(range(len(shape))):
            strides[dim] = reach
            reach = reach * max(shape[dim], 1) + self.choice([0, 0, 1, 8])
        offset = self.choice([8, 8, 9])
        buffer = self.target.nans(offset + reach + 8, dtype=dtype)
        view = buffer.as_strided(shape, strides, offset).copy_(self.target.randn(*shape, dtype=dtype))
        self.buffers.append((buffer, view.numel()))
        return view

    def matrices(self, shape, dtype, listed, dim=None, sizes=None):
        if not listed:
            return self.strided(shape, dtype)
        if dim is None:
            return [self.strided(shape[1:], dtype) for _ in range(shape[0])]
        return [self.strided((*shape[:dim], size, *shape[dim + 1 :]), dtype) for size in sizes]


def check_a_random_call(draw):
    form, sizes, dtype = draw.choice(FORMS), draw.sizes(), draw.choice([BF16, BF16, FP16, FP32])
    a_dim, b_dim, result_dim = cut_dims(form)
    dims = {"a": a_dim, "b": b_dim, "bias": None, "c": result_dim, "out": result_dim, "preact_out": result_dim}
    listed = {name for name in dims if draw.maybe()} if draw.maybe(0.4) else set()
    optional = [name for name, chance in (("bias", 0.5), ("weight_indices", 0.3), ("sizes", 0.5)) if draw.maybe(chance)]
    listed = accepted_lists(form, listed, optional + ["sizes"] * (form == "slabs"))
    has_pieces = any(dims[name] is not None for name in listed)
    extent = (max(sizes) if form == "slabs" else sum(sizes)) + (0 if has_pieces else draw.choice([0, 0, 1, 70]))

    activation = draw.choice([None, None, "relu", "gelu", *GATES * (form != "columns")])
    m, columns, k = dimensions(form, extent, draw.choice([8, 24, 37, 72]), draw.choice([8, 40, 71, 136]))
    n = columns * (2 if activation in GATES else 1)
    groups = weights = len(sizes)
    options = {"activation": activation, "alpha": draw.choice([1.0, -0.25]), "beta": draw.choice([1.0, 1.0, 0.5, 0.0])}
    if form != "depth" and "weight_indices" in optional:
        weights = draw.randint(1, 3)
        options["weight_indices"] = draw.integers(draw.choices(range(-1, weights + 1), k=groups), on_host=False)
    if form == "slabs" or "sizes" in optional:
        options["sizes"] = draw.integers(sizes, has_pieces)
    else:
        options["offs"] = draw.integers(list(itertools.accumulate(sizes)), has_pieces)

    def matrices(name, shape, dtype):
        return draw.matrices(shape, dtype, name in listed, dims[name], sizes)

    a = matrices("a", (*[weights if form == "columns" else groups] * (a_dim is None), m, k), dtype)
    b = matrices("b", (*[weights] * (b_dim is None), k, n), dtype)
    rows = (*[groups] * (result_dim is None), m)
    options["out"] = matrices("out", (*rows, columns), draw.choice([dtype, FP32]))
    if "bias" in optional:
        options["bias"] = matrices("bias", (weights, m if form == "columns" else n), dtype)
    if draw.maybe():
        options["c"] = options["out"] if draw.maybe() else matrices("c", (*rows, columns), FP32)
    if draw.maybe(0.3):
        options["preact_out"] = matrices("preact_out", (*rows, n), dtype)
    options["schedule"] = draw.choice(["auto", "data_parallel", "split_k", "stream_k", "dynamic"])
    options["sms"] = draw.choice([None, 1, 3, 5])
    options["batch_invariant"] = options["schedule"] != "split_k" and draw.maybe(0.2)

    draw.target.check_grouped(a, b, **options)
    assert all((~buffer.isnan()).sum() == count for buffer, count in draw.buffers)


def seeds():
    """On a GPU nearly every draw compiles a kernel of its own."""
    for name, count in {"torch": 200, "interpreter": 30, "simulator": 30, "hopper": 6, "triton": 4}.items():
        for seed in range(count):
            yield pytest.param(name, seed, marks=[pytest.mark.gpu] * (name in ("hopper", "triton")))


@pytest.mark.parametrize(("target", "seed"), list(seeds()), indirect=["target"])
@pytest.mark.newest
def test_random_calls(target, seed):
    check_a_random_call(Draw(target, seed))
