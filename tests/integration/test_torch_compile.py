"""`torch.compile(fullgraph=True, dynamic=True)` traces every form of call into one graph."""

import re
import secrets
import shutil

import pytest
import torch
from functorch.compile import make_boxed_func
from targets import on_hopper
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.ops import eager, registration
from tilewright.runtime import partitions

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


# A plain product that needs no gradient


@pytest.fixture
def operations(monkeypatch):
    """Compiles as for a GPU. From a function to one that returns its result and the products in the graph that ran."""
    monkeypatch.setattr(eager, "_has_library", lambda place: True)
    monkeypatch.setattr(partitions, "ever_made", False)
    ran = []

    def compiler(graph, inputs):
        names = [str(node.target) for node in graph.graph.nodes if re.search("mm|tilewright", str(node.target))]
        return make_boxed_func(lambda *inputs: (ran.append([name.split(".")[1] for name in names]), graph(*inputs))[1])

    def compile_noting(function, dynamic=False):
        run = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=aot_autograd(fw_compiler=compiler))
        return lambda *inputs: (run(*inputs), *ran[-1])

    return compile_noting


PLAIN = {
    "linear": (lambda x, w, bias: tw.linear(x, w), "mm"),
    "matmul": (lambda x, w, bias: tw.matmul(x[0], w.mT), "mm"),
    "fp32 bias": (lambda x, w, bias: tw.linear(x.float(), w.float(), bias.float()), "addmm"),
    "16-bit bias": (lambda x, w, bias: tw.linear(x, w, bias), "matmul_plain"),
    "named backend": (lambda x, w, bias: tw.linear(x, w, backend="hopper"), "matmul_plain"),
    "odd size": (lambda x, w, bias: tw.linear(x, w[:-1]), "matmul_plain"),
    "odd pitch": (lambda x, w, bias: tw.linear(torch.cat((x, x[..., :1]), -1)[..., :-1], w), "matmul_plain"),
    "odd start": (lambda x, w, bias: tw.linear(x.view(-1)[1 : 1 + 72 * 80].view(72, 80), w), "matmul_plain"),
    "keyword": (lambda x, w, bias: tw.linear(x, w, sms=2), "matmul"),
}


@on_hopper
@pytest.mark.parametrize("call", PLAIN)
def test_a_plain_product_is_torch_s_own_only_where_that_changes_nothing(kernel_target, operations, call):
    function, operation = PLAIN[call]
    inputs = kernel_target.randn(2, 40, 80), kernel_target.randn(96, 80), kernel_target.randn(96)
    run = operations(function)
    for _ in range(2):
        result, found = run(*inputs)
        assert found == operation and torch.equal(result, function(*inputs))


@on_hopper
def test_a_plain_product_follows_budgets_traces_gradients_and_autocast(kernel_target, operations):
    x, weight, run = kernel_target.randn(72, 80), kernel_target.randn(96, 80), operations(tw.linear)
    assert run(x, weight)[1] == "mm"
    with tw.trace() as trace:
        assert run(x, weight)[1] == "matmul_plain"
    with tw.sm_budget(2):
        assert run(x, weight)[1] == "matmul"
    with torch.autocast(kernel_target.device, torch.bfloat16):
        result, operation = run(x.float(), weight.float())
    assert trace.torch_products == 1 and operation == "mm" and torch.equal(result, tw.linear(x, weight))
    assert run(x, weight.requires_grad_())[1] == "matmul"


@pytest.mark.parametrize("is_parameter", [False, True])
def test_one_graph_serves_every_size_of_a_plain_product(operations, is_parameter):
    run = operations(tw.linear, dynamic=True)
    for rows, stance in [(5, "default"), (11, "fail_on_recompile")]:
        x, weight = torch.randn(rows, 7), torch.randn(12 if is_parameter else rows + 1, 7)
        with torch.compiler.set_stance(stance):
            result, operation = run(x, torch.nn.Parameter(weight, False) if is_parameter else weight)
        assert operation == ("mm" if is_parameter else "matmul_plain")
        assert_accurate(result, x, weight.T)


def test_a_plain_product_s_rows_may_depend_on_data(operations):
    a, b, keep = torch.randn(5, 7), torch.randn(7, 6), torch.tensor([True, False, True, True, False])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        result, _ = operations(lambda a, b, keep: tw.matmul(a[keep], b))(a, b, keep)
    assert_accurate(result, a[keep], b)


def test_the_operator_for_plain_products_is_counted_and_has_gradients():
    a, b = torch.randn(5, 7), torch.randn(7, 6)
    with FlopCounterMode(display=False) as counter:
        torch.ops.tilewright.matmul_plain(a, b, None, False, "auto")
    assert counter.get_total_flops() == 2 * 5 * 7 * 6
    torch.ops.tilewright.matmul_plain(a.requires_grad_(), b, None, False, "auto").sum().backward()
    torch.testing.assert_close(a.grad, b.sum(1).expand(5, 7))


def test_another_release_finds_no_stale_backward_pass_in_inductor_s_cache(monkeypatch):
    def is_found_by(release):
        monkeypatch.setattr(registration, "_digest_of_operators", lambda: release)
        torch.compiler.reset()
        counters.clear()
        x, weight = (torch.randn(4, 8, requires_grad=True) for _ in range(2))
        torch.compile(tw.linear)(x, weight, activation="relu", backend="torch").backward(torch.ones(4, 4))
        return counters["aot_autograd"]["autograd_cache_hit"] > 0

    first, second = secrets.token_hex(), secrets.token_hex()
    assert [is_found_by(each) for each in (first, first, second)] == [False, True, False]
