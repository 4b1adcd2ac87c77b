"""`torch.compile(fullgraph=True)` traces every form of grouped call into one graph."""

import shutil

import numpy as np
import pytest
import torch
from targets import members

import tilewright as tw
from tilewright.ops import operators
from tilewright.spec.call import Call, Epilogue, Grouping, Operand

pytestmark = pytest.mark.newest

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler on a CPU")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, dynamic=True, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def arguments_of(case, sizes):
    """Three groups, K = 7 and N = 12, with other numbers throughout so that no two sizes are taken for one."""
    m, counts = sum(sizes) + 2, torch.tensor(sizes)
    return {
        "rows": {"a": leaf(m, 7), "b": leaf(3, 12, 7).mT, "offs": counts.cumsum(0), "bias": leaf(3, 12)},
        "gated": {"a": leaf(m, 7), "b": leaf(3, 7, 12), "sizes": counts, "activation": "swiglu", "c": leaf(6)},
        "depth": {"a": leaf(m, 7).mT, "b": leaf(m, 12), "sizes": counts, "bias": leaf(12)},
        "columns": {"a": leaf(3, 12, 7), "b": leaf(7, m), "sizes": counts, "activation": "relu"},
        "slabs": {"a": leaf(3, m, 7), "b": leaf(3, 7, 12), "sizes": counts, "bias": leaf(12)},
        "indices": {"a": leaf(m, 7), "b": leaf(2, 7, 12), "sizes": counts, "weight_indices": counts % 3},
        "host integers": {"a": leaf(m, 7), "b": leaf(2, 7, 12), "sizes": sizes, "weight_indices": [1, -1, 1]},
        "array": {"a": leaf(m, 7), "b": leaf(3, 7, 12), "sizes": np.array(sizes)},
        "weights in a list": {"a": leaf(m, 7), "b": [leaf(7, 12) for _ in sizes], "sizes": counts},
        "pieces of rows": {"a": [leaf(size, 7) for size in sizes], "b": [leaf(7, 12) for _ in sizes]},
        "pieces of K": {"a": [leaf(7, size) for size in sizes], "b": [leaf(size, 12) for size in sizes]},
        "equal pieces of K": {"a": [leaf(7, m) for _ in sizes], "b": [leaf(m, 12) for _ in sizes]},
    }[case]


def assert_same_as_eager(function, arguments):
    given = [each for value in arguments.values() for each in (value if isinstance(value, list) else [value])]
    inputs = [each for each in given if isinstance(each, torch.Tensor) and each.requires_grad]
    result, expected = members(function(**arguments)), members(tw.grouped_matmul(**arguments))
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    grads = [torch.randn_like(part) for part in result]
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grads) for y in (result, expected)))


CASES = ["rows", "gated", "depth", "columns", "slabs", "indices", "host integers", "array", "weights in a list"]
CASES += ["pieces of rows", "pieces of K", "equal pieces of K"]


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("case", CASES)
def test_one_graph_serves_all_sizes_with_gradients(case):
    function = compiled(tw.grouped_matmul)
    assert_same_as_eager(function, arguments_of(case, [4, 9, 5]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(function, arguments_of(case, [13, 8, 10]))


@pytest.mark.parametrize("case", ["host integers", "pieces of rows"])
def test_static_shapes_with_an_empty_group(case):
    assert_same_as_eager(compiled(tw.grouped_matmul, dynamic=False), arguments_of(case, [4, 0, 1]))


def test_every_offset_0_and_no_k():
    result = compiled(tw.grouped_matmul)(torch.randn(224, 0), torch.randn(4, 0, 256), torch.zeros(4, dtype=torch.int32))
    assert torch.equal(result, torch.zeros(224, 256))


def test_no_groups():
    assert_same_as_eager(compiled(tw.grouped_matmul), {"a": leaf(5, 7), "b": leaf(0, 7, 12), "sizes": []})


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])
def test_outputs_are_written_in_place(backend):
    def step(x, weights, sizes, y, preact, totals):
        tw.grouped_matmul(x, weights, sizes=sizes, c=y, out=y, preact_out=preact, activation="relu")
        tw.grouped_matmul(x.mT, y, sizes=sizes, c=totals, out=totals)

    def outputs():
        return torch.ones(10, 12), torch.zeros(10, 12), [torch.ones(7, 12) for _ in range(3)]

    inputs = torch.randn(10, 7), torch.randn(3, 7, 12), torch.tensor([4, 0, 5])
    found, expected = outputs(), outputs()
    compiled(step, backend=backend)(*inputs, *found)
    step(*inputs, *expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_autocast():
    arguments = arguments_of("weights in a list", [4, 9, 5])
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_same_as_eager(compiled(tw.grouped_matmul, dynamic=False), arguments)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])
def test_spare_rows_are_left_as_they_were(backend):
    def step(x, weights, sizes, y):
        made = tw.grouped_matmul(x, weights, sizes=sizes, out=torch.full_like(y, 3.0), zero_spare=False)
        tw.grouped_matmul(x, weights, sizes=sizes, out=y, zero_spare=False)
        return made + 1

    x, weights, sizes, y = torch.randn(10, 7), torch.randn(3, 7, 12), torch.tensor([4, 0, 2]), torch.ones(10, 12)
    made, product = compiled(step, backend=backend)(x, weights, sizes, y), tw.grouped_matmul(x, weights, sizes=sizes)
    assert torch.equal(y[:6], product[:6]) and (y[6:] == 1).all()
    assert torch.equal(made[:6], product[:6] + 1) and (made[6:] == 4).all()


def test_bad_host_sizes_raise_when_the_graph_runs():
    function, a, b = compiled(tw.grouped_matmul), torch.randn(10, 7), torch.randn(3, 7, 12)
    function(a, b, torch.tensor([4, 4, 9]))
    with pytest.raises(ValueError, match="group 1"):
        function(a, b, torch.tensor([4, 3, 9]))


def test_the_operators_keep_their_schemas():
    a, weights, tests = leaf(10, 7), [leaf(7, 12), leaf(7, 12)], ("test_schema", "test_faketensor")
    groups = Grouping(torch.tensor([4, 0, 5]), False, [1, 0, 1], "rows")
    call = Call(Operand(a), Operand(weights), Epilogue(activation="relu"), grouping=groups)
    inputs, _, *rest = operators.encode(call)
    torch.library.opcheck(torch.ops.tilewright.matmul.default, (inputs, torch.float32, *rest), test_utils=tests)
    inputs, outputs, *rest = operators.encode(call.with_outputs(torch.empty(10, 12), None))
    inputs = [each.detach() for each in inputs]
    torch.library.opcheck(torch.ops.tilewright.matmul_out.default, (inputs, outputs, *rest), test_utils=tests)
    grouping = (torch.tensor([4, 0, 5]), None, False, None, [1, 0, 1])
    torch.library.opcheck(torch.ops.tilewright.order_by_weight.default, (outputs[0], 2, *grouping), test_utils=tests)
