"""`tw.trace`."""

import threading
from collections import defaultdict

import pytest
import torch

import tilewright as tw
from tilewright.lowering import recorder
from tilewright.ops import tracing
from tilewright.spec.problem import ceil_div


@pytest.mark.parametrize("schedule", ["data_parallel", "stream_k", "split_k", "dynamic"])
def test_the_units_cover_every_step_once_and_take_turns_on_their_sms(kernel_target, schedule):
    a, b = kernel_target.operands(136, 200, 520)
    options = {"schedule": schedule, "sms": 5}
    plan, expected = tw.explain(a, b, backend=kernel_target.backend, **options), kernel_target.check(a, b, **options)
    with tw.trace() as trace:
        assert torch.equal(kernel_target.matmul(a, b, **options), expected)

    product = "hopper_gemm" if kernel_target.backend == "hopper" else "portable_gemm"
    names = {"split_k": [product, "reduce_splits"], "dynamic": ["prepare", product]}.get(schedule, [product])
    assert [kernel.name for kernel in trace.kernels] == names
    kernel = trace.kernels[names.index(product)]
    assert kernel.ctas == plan.ctas
    assert {unit.sm for unit in kernel.units} <= kernel.sms
    assert len(kernel.sms) <= plan.ctas

    steps, busy_until = defaultdict(list), defaultdict(float)
    for unit in kernel.units:
        steps[unit.corner] += unit.steps
        assert max(kernel.start_us, busy_until[unit.cta]) <= unit.start_us < unit.end_us <= kernel.end_us
        busy_until[unit.cta] = unit.end_us
    corners = [(row, col) for row in range(0, 192, plan.tile.m) for col in range(0, 200, plan.tile.n)]
    every_step = list(range(ceil_div(520, plan.tile.k)))
    assert {corner: sorted(done) for corner, done in steps.items()} == dict.fromkeys(corners, every_step)


def test_it_sees_the_small_kernels_and_other_threads(kernel_target):
    a, b = kernel_target.grouped_operands("rows", 2, 40, 24, 33)
    thread = threading.Thread(target=kernel_target.grouped_matmul, args=(a, b, [10, 40]), kwargs={"sms": 2})
    with tw.trace() as trace:
        thread.start()
        thread.join()
    names = [kernel.name for kernel in trace.kernels]
    assert names[:-1] == ["write_words"] * (kernel_target.device == "cuda") + ["prepare"]
    assert [(unit.corner, unit.steps) for unit in trace.kernels[-2].units] == [(None, None)] * trace.kernels[-2].ctas
    assert f"_gemm: {trace.kernels[-1].ctas} CTA" in str(trace)


def test_it_holds_only_what_ran_inside_it(kernel_target):
    a, b = kernel_target.operands(16, 64, 64)
    for count in (2, 1, 0):
        with tw.trace() as trace:
            for _ in range(count):
                kernel_target.matmul(a, b)
        kernel_target.matmul(a, b)
        assert len(trace.kernels) == count


def test_it_says_when_torch_ran(tmp_path):
    with tw.trace() as trace:
        tw.matmul(torch.ones(2, 2), torch.ones(2, 2))
        tw.grouped_matmul(torch.ones(2, 2), torch.ones(1, 2, 2), [2])
    assert (trace.kernels, trace.torch_products) == ([], 2)
    with pytest.raises(ValueError, match="nothing to draw, as 0 kernels of ours ran, and torch ran 2 products"):
        trace.plot(tmp_path / "empty.png")


def test_it_is_read_after_its_block_and_does_not_nest():
    with tw.trace() as trace:
        with pytest.raises(RuntimeError, match="has not ended"):
            trace.kernels  # noqa: B018
        with pytest.raises(RuntimeError, match="already on"):
            tw.trace().__enter__()
    assert trace.kernels == []


def test_a_full_log_is_an_error_and_not_a_partial_answer(kernel_target, monkeypatch):
    monkeypatch.setattr(recorder, "CAPACITY", 3)
    monkeypatch.setattr(tracing, "_recorder", recorder.Recorder())
    with tw.trace() as trace:
        kernel_target.check(*kernel_target.operands(131, 264, 72), sms=2)
    with pytest.raises(RuntimeError, match="trace fewer calls"):
        trace.kernels  # noqa: B018


def test_it_draws_a_timeline(kernel_target, tmp_path):
    pytest.importorskip("matplotlib")
    with tw.trace() as trace:
        kernel_target.matmul(*kernel_target.operands(64, 64, 64), schedule="dynamic")
    trace.plot(tmp_path / "trace.svg")
    assert "prepare" in (tmp_path / "trace.svg").read_text(encoding="utf-8")
