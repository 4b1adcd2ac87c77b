"""`torch.compile(fullgraph=True, dynamic=True)` traces every form of call into one graph."""

import shutil

import pytest
import torch

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate

pytestmark = pytest.mark.newest

GATED = tw.Gated("gelu", interleaved=True, limit=1.5, gate_scale=1.702, up_offset=1.0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


CALLS = {
    "plain": lambda x, w, bias: tw.matmul(x, w.mT) + bias,
    "epilogue": lambda x, w, bias: tw.linear(x, w, bias, activation="gelu", c=bias, alpha=0.5, beta=2, sms=4),
    "named gate": lambda x, w, bias: tw.linear(x, w, bias, activation="swiglu", out_dtype=torch.bfloat16),
    "Gated from outside": lambda x, w, bias: tw.linear(x, w, bias, activation=GATED),
    "Gated from inside": lambda x, w, bias: tw.linear(x, w, bias, activation=tw.Gated("relu", limit=2.0)),
    "vectors": lambda x, w, bias: tw.matmul(w, x[0, 0], c=bias) + tw.linear(x[0, 0], w),
    "broadcast": lambda x, w, bias: tw.matmul(x[:, None], w.view(2, -1, x.shape[-1]).mT) * bias[0],
}


@pytest.mark.parametrize("call", CALLS)
def test_one_graph_serves_every_m_with_gradients(call):
    function = compiled(CALLS[call])
    for m, stance in [(5, "default"), (11, "fail_on_recompile")]:
        inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, m, 7), (12, 7), (12,)]]
        with torch.compiler.set_stance(stance):
            result = function(*inputs)
        expected = CALLS[call](*inputs)
        assert torch.equal(result, expected)
        grad = torch.randn_like(result)
        torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (result, expected)))


needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler on a CPU")
COMPILERS = ["aot_eager", pytest.param("inductor", marks=needs_compiler)]


@pytest.mark.parametrize("backend", COMPILERS)
def test_outputs_are_written_in_place(backend):
    def accumulate(a, b, total, preact):
        return tw.matmul(a, b, activation="swiglu", c=total, out=total, preact_out=preact)

    function = compiled(accumulate, backend)
    for m in (5, 11):
        a, b, before, preact = torch.randn(m, 7), torch.randn(7, 12), torch.randn(m, 6), torch.empty(12, m).mT
        total = before.clone()
        assert function(a, b, total, preact) is total
        assert_accurate(total, a, b, activation="swiglu", c=before)
        assert_accurate(preact, a, b)


@pytest.mark.parametrize("backend", COMPILERS)
def test_out_may_be_a_copy_of_an_operand(backend):
    def residual(a, b):
        hidden = tw.matmul(a, b)
        total = hidden.clone()
        return tw.matmul(hidden, b, c=total, out=total)

    a, b = torch.randn(5, 7), torch.randn(7, 7)
    assert torch.equal(compiled(residual, backend)(a, b), residual(a, b))


def test_out_may_be_a_slice():
    def fill(a, b, buffer):
        tw.matmul(a, b, out=buffer[:, 2:8])

    a, b, buffer = torch.randn(5, 7), torch.randn(7, 6), torch.zeros(5, 9)
    compiled(fill)(a, b, buffer)
    assert_accurate(buffer[:, 2:8], a, b)
    assert buffer.count_nonzero() == 5 * 6


@pytest.mark.parametrize("requires_grad", [False, True])
def test_preact_out_alone(requires_grad):
    a, b, preact = torch.randn(5, 7, requires_grad=requires_grad), torch.randn(7, 6), torch.empty(5, 6)
    result = compiled(lambda a, b, preact: tw.matmul(a, b, activation="silu", preact_out=preact))(a, b, preact)
    assert_accurate(result, a, b, activation="silu")
    assert_accurate(preact, a, b)
    assert (result.requires_grad, preact.requires_grad) == (requires_grad, False)


def test_numbers_may_be_arguments():
    function = compiled(lambda a, b, alpha, sms: tw.matmul(a, b, alpha=alpha, sms=sms))
    a, b = torch.randn(5, 7), torch.randn(7, 6)
    for alpha, sms in [(0.5, 4), (3.0, 9), (2, 0)]:
        assert_accurate(function(a, b, alpha, sms), a, b, alpha=alpha)


def test_a_pinned_plan(target):
    a, b = target.operands(136, 144, 200)
    options = {} if target.backend == "torch" else {"schedule": "split_k", "sms": 8}
    plan = tw.explain(a, b, backend=target.backend, **options)
    assert torch.equal(compiled(lambda a, b: tw.matmul(a, b, schedule=plan))(a, b), tw.matmul(a, b, schedule=plan))


def test_autocast():
    a, b = torch.randn(5, 7), torch.randn(7, 6)
    with torch.autocast("cpu"):
        result = compiled(tw.matmul)(a, b)
    assert result.dtype == torch.bfloat16
    assert_accurate(result, a.bfloat16(), b.bfloat16())


def test_a_row_count_that_depends_on_data():
    a, b, keep = torch.randn(5, 7), torch.randn(7, 6), torch.tensor([True, False, True, True, False])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        result = compiled(lambda a, b, keep: tw.matmul(a[keep], b, activation="relu"))(a, b, keep)
    assert_accurate(result, a[keep], b, activation="relu")


def test_errors_keep_their_type():
    with pytest.raises(ValueError, match="K sizes"):
        torch.compile(tw.matmul, backend="aot_eager")(torch.randn(5, 7), torch.randn(8, 6))


def test_an_out_that_overlaps_itself_is_refused():
    with pytest.raises(ValueError, match="out overlaps itself"):
        compiled(tw.matmul, "eager")(torch.randn(5, 7), torch.randn(7, 6), out=torch.empty(6).expand(5, 6))


def test_forward_mode_is_refused():
    def derivative(a, b):
        return torch.func.jvp(lambda a: tw.matmul(a, b), (a,), (a,))

    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.compile(derivative, backend="aot_eager")(torch.randn(5, 7), torch.randn(7, 6))
