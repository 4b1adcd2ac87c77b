"""Equal bits: from one call to the next, and under `batch_invariant` whatever surrounds a row.

Results are fp32 where possible, since rounding to 16 bits would hide most changes in the order of a sum.
"""

import importlib.util

import numpy as np
import pytest
import torch
from targets import BF16, FP32, Target, launched_plans, short_name

INVARIANT = {"batch_invariant": True, "out_dtype": FP32}


@pytest.fixture(autouse=True)
def _interpreter_adds_like_a_gpu(monkeypatch):
    """A GPU walks K in the same order in every tile. The interpreter calls a BLAS, whose order follows the shape."""
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    def dot(_builder, a, b, accumulator, *_options):
        total = accumulator.data
        for k in range(0, a.data.shape[-1], 8):
            terms = a.data[:, k : k + 8].astype(np.float64) @ b.data[k : k + 8].astype(np.float64)
            total = (total + terms).astype(np.float32)
        return interpreter.TensorHandle(total, accumulator.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_a_split_tile_repeats(gpu_target, schedule):
    a, b = gpu_target.operands(16, 48, 1096)
    first = gpu_target.check(a, b, out_dtype=FP32, schedule=schedule, sms=7)
    for _ in range(20):
        assert torch.equal(gpu_target.matmul(a, b, out_dtype=FP32, schedule=schedule, sms=7), first)


@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_a_split_tile_repeats_however_its_ctas_interleave(schedule):
    simulator = pytest.importorskip("simulator")
    target, results = Target("hopper", "cpu"), []
    a, b = target.operands(16, 48, 1096)
    for seed, resident in ((0, None), (1, None), (2, 2)):
        with simulator.simulated_hopper(seed=seed, resident=resident), launched_plans() as plans:
            results.append(target.check(a, b, out_dtype=FP32, schedule=schedule, sms=7))
        assert [plan.schedule for plan in plans] == [schedule]
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize(("dtype", "activation"), [(BF16, None), (FP32, "swiglu")], ids=short_name)
def test_a_row_does_not_depend_on_the_others(target, dtype, activation):
    a, b = target.operands(150, 80, 520, dtype)
    whole = target.check(a, b, activation=activation, **INVARIANT)
    for rows in (slice(0, 1), slice(149, 150), slice(7, 20), slice(3, 140)):
        assert torch.equal(target.matmul(a[rows], b, activation=activation, **INVARIANT), whole[rows])


def test_a_row_does_not_depend_on_the_batch(target):
    a, b = target.randn(3, 13, 520), target.randn(3, 520, 80, order="column")
    alone = target.check(a[1], b[1], **INVARIANT)
    assert torch.equal(target.check(a, b, **INVARIANT)[1], alone)
    assert torch.equal(target.check(a, b[1], **INVARIANT)[1], alone)
    assert torch.equal(target.check(a[1, 5], b, **INVARIANT)[1], alone[5])


@pytest.mark.parametrize("size", [(264, 272, 200), (13, 80, 520)], ids=short_name)
def test_a_row_does_not_depend_on_the_schedule_or_the_budget(kernel_target, size):
    a, b = kernel_target.operands(*size)
    expected = kernel_target.check(a, b, schedule="data_parallel", **INVARIANT)
    for schedule, sms in [("auto", None), ("auto", 1), ("stream_k", 2), ("stream_k", 5), ("stream_k", None)]:
        assert torch.equal(kernel_target.matmul(a, b, schedule=schedule, sms=sms, **INVARIANT), expected), (
            schedule,
            sms,
        )


def test_a_row_of_the_input_gradient_does_not_depend_on_the_others(target):
    a, b = target.operands(40, 520, 24, FP32 if target.backend == "torch" else BF16)
    grad = target.randn(40, 520, dtype=a.dtype)

    def input_gradient(rows):
        x = a[rows].clone().requires_grad_()
        target.matmul(x, b, activation="silu", batch_invariant=True).backward(grad[rows])
        return x.grad

    whole = input_gradient(slice(None))
    for rows in (slice(0, 1), slice(3, 10), slice(1, 40)):
        assert torch.equal(input_gradient(rows), whole[rows])
