"""Calls drawn at random from shapes, strides, epilogues and schedules. The draws are the same on every run."""

import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from targets import BF16, FP16, FP32

import tilewright as tw

pytestmark = pytest.mark.newest

ACTIVATIONS = [None, "relu", "gelu", "swiglu", tw.Gated("gelu_tanh", interleaved=True, limit=2.0)]


def _strided(draw, target, shape, dtype):
    """A random view of a buffer that holds NaN everywhere else, and that buffer."""
    strides, reach = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = reach
        reach = reach * max(shape[dim], 1) + draw(st.sampled_from([0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    buffer = target.nans(offset + reach, dtype=dtype)
    return buffer.as_strided(shape, strides, offset).copy_(target.randn(*shape, dtype=dtype)), buffer


def _broadcastable(draw, shape):
    return [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]]


def _check_a_random_call(draw, target):
    torch.manual_seed(0)
    m, columns, k = (draw(st.sampled_from([33, 1, 7, 8, 24, 64, 72, 130, 0])) for _ in range(3))
    activation = draw(st.sampled_from(ACTIVATIONS))
    n = 2 * columns if activation == "swiglu" or isinstance(activation, tw.Gated) else columns
    dtype = draw(st.sampled_from([BF16, FP16, FP32]))
    batch = draw(st.lists(st.integers(1, 2), max_size=2))
    a, _ = _strided(draw, target, (*_broadcastable(draw, batch), m, k), dtype)
    b, _ = _strided(draw, target, (*_broadcastable(draw, batch), k, n), dtype)
    rows = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m)

    out, buffer = _strided(draw, target, (*rows, columns), draw(st.sampled_from([dtype, FP32])))
    options = {
        "activation": activation,
        "alpha": draw(st.sampled_from([1.0, -0.25])),
        "schedule": draw(st.sampled_from(["auto", "data_parallel", "split_k", "stream_k"])),
        "sms": draw(st.sampled_from([None, 1, 3, 5])),
    }
    options["batch_invariant"] = options["schedule"] != "split_k" and draw(st.booleans())
    if draw(st.booleans()):
        options["bias"], _ = _strided(draw, target, (n,), dtype)
    if draw(st.booleans()):
        options["c"] = out if draw(st.booleans()) else _strided(draw, target, _broadcastable(draw, out.shape), FP32)[0]
    if draw(st.booleans()):
        options["preact_out"], _ = _strided(draw, target, (*rows, n), dtype)

    target.check(a, b, out=out, **options)
    assert (~buffer.isnan()).sum() == math.prod(out.shape)


def test_random_calls(target):
    # On a GPU nearly every draw compiles a kernel of its own, and so would every step of shrinking one.
    on_gpu = target.device == "cuda"

    @settings(
        max_examples=6 if on_gpu else 200 if target.backend == "torch" else 40,
        phases=[Phase.generate] if on_gpu else [Phase.generate, Phase.shrink],
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def check(data):
        _check_a_random_call(data.draw, target)

    check()
