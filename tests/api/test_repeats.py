"""A repeat of a plain call, or of its backward pass, builds no `Call`, and does all that the first one did."""

import contextlib
import gc
import inspect
import weakref
from unittest import mock

import pytest
import torch
from targets import BF16, FP16, FP32, launched_plans, on_hopper
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.ops import eager, group_bounds, repeats
from tilewright.runtime import cache

pytestmark = [pytest.mark.newest, pytest.mark.usefixtures("poisoned_memory")]


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """CPU tensors get the vendor library's path, and the host does not read their bounds. One thread runs all."""
    monkeypatch.setattr(eager, "_has_library", lambda place: True)
    monkeypatch.setattr(group_bounds, "stays_on_device", lambda indices: isinstance(indices, torch.Tensor))
    with torch.autograd.set_multithreading_enabled(False):
        yield


@contextlib.contextmanager
def calls_built():
    with mock.patch.object(eager, "key_of", wraps=eager.key_of) as key_of:
        yield key_of


def inputs_of(target, form):
    """A function, its matrices, and its other arguments."""
    x, weight, bias, batch = target.randn(24, 40), target.randn(48, 40), target.randn(48), target.randn(2, 8, 40)
    offs = target.integers(sorted(torch.randint(0, 25, (3,)).tolist()))
    return {
        "linear": (tw.linear, {"x": x, "weight": weight}, {}),
        "layer": (tw.linear, {"x": batch, "weight": weight, "bias": bias}, {}),
        "by column": (tw.linear, {"x": x.T.contiguous().T, "weight": weight.T.contiguous().T}, {}),
        "matmul": (tw.matmul, {"a": batch, "b": weight.T}, {}),
        "batched": (tw.matmul, {"a": batch, "b": target.randn(2, 40, 48)}, {}),
        "rows": (tw.grouped_matmul, {"a": x, "b": target.randn(3, 48, 40).mT}, {"offs": offs}),
        "sizes": (tw.grouped_matmul, {"a": x, "b": target.randn(3, 40, 48)}, {"sizes": offs // 3}),
        "rows with a bias": (tw.grouped_matmul, {"a": x, "b": target.randn(3, 40, 48), "bias": bias}, {"offs": offs}),
        "depth": (tw.grouped_matmul, {"a": x.T, "b": target.randn(24, 48)}, {"offs": offs}),
        "columns": (tw.grouped_matmul, {"a": target.randn(3, 48, 40), "b": x.T}, {"offs": offs}),
        "masked": (tw.grouped_matmul, {"a": target.randn(3, 24, 40), "b": target.randn(3, 40, 48)}, {"sizes": offs}),
        "activation": (tw.linear, {"x": x, "weight": weight}, {"activation": "swiglu"}),
        "cast": (tw.linear, {"x": x, "weight": weight}, {"out_dtype": FP32}),
        "unmerged": (tw.linear, {"x": target.randn(8, 2, 40).transpose(0, 1), "weight": weight}, {}),
    }[form]


def step(target, form, seed, tracked=slice(None)):
    """The result and the gradients, on new tensors."""
    torch.manual_seed(seed)
    function, matrices, options = inputs_of(target, form)
    leaves = [each.requires_grad_() for each in list(matrices.values())[tracked]]
    result = function(**matrices, **options, backend=target.backend)
    grads = torch.autograd.grad(result.mul_(2), leaves, torch.randn_like(result)) if leaves else ()
    return [result.detach(), *grads]


def assert_same(found, expected):
    assert [(each.shape, each.dtype, each.stride()) for each in found] == [
        (each.shape, each.dtype, each.stride()) for each in expected
    ]
    assert all(map(torch.equal, found, expected))


ON_LIBRARY = ["linear", "layer", "by column", "matmul"]
SHORT = [*ON_LIBRARY, "batched", "rows", "sizes"]
OTHERS = ["rows with a bias", "depth", "columns", "masked", "activation", "cast", "unmerged"]


@pytest.mark.parametrize("form", SHORT + OTHERS)
def test_a_repeat_on_other_tensors_has_the_bits_and_layouts_of_a_first_call(target, form):
    if target.device == "cuda" and form not in ("linear", "layer", "rows"):
        pytest.skip("each form is several more kernels to compile")
    for tracked in (slice(0), slice(None), slice(1), slice(1, None)):
        step(target, form, 1, tracked)
    for tracked in (slice(0), slice(None), slice(1), slice(1, None)):
        with calls_built() as key_of:
            found = step(target, form, 2, tracked)
        assert not key_of.called or form not in (ON_LIBRARY if target.backend == "torch" else SHORT)
        with mock.patch.object(cache.own, "repeats", {}):
            assert_same(found, step(target, form, 2, tracked))


# Each changes the result, the plan or what is valid. The first value of some is valid, and equals an invalid one.
KEYWORDS = {
    "bias": [torch.ones(8, dtype=BF16)],
    "activation": ["relu", ["relu"]],
    "c": [torch.ones(8, dtype=BF16)],
    "alpha": [2.0, True],
    "beta": ["1"],
    "out": [torch.empty(8, 8, dtype=BF16)],
    "out_dtype": [FP32],
    "preact_out": [torch.empty(8, 8, dtype=BF16)],
    "scale_a": [torch.ones(1)],
    "scale_b": [torch.ones(1)],
    "fast_accum": [True, 0],
    "precision": ["fp8", 0],
    "sms": [1, 1.0, True],
    "schedule": ["stream_k"],
    "batch_invariant": [True, 0],
    "backend": ["triton"],
    "sizes": [torch.tensor([4, 4], dtype=torch.int32)],
    "weight_indices": [[1, 0]],
    "zero_spare": [False, 1],
}


@pytest.mark.parametrize("kernel_target", ["simulator"], indirect=True)
@pytest.mark.parametrize("function", [tw.matmul, tw.linear, tw.grouped_matmul])
def test_no_keyword_is_overlooked(kernel_target, function):
    a, b = kernel_target.randn(8, 8), kernel_target.randn(2, 8, 8)
    arguments = (a, b, kernel_target.integers([4, 8])) if function is tw.grouped_matmul else (a, b[0])
    function(*arguments, backend="hopper")
    for name in list(inspect.signature(function).parameters)[len(arguments) :]:
        for value in KEYWORDS[name]:
            with calls_built() as key_of, contextlib.suppress(TypeError, ValueError):
                function(*arguments, **{"backend": "hopper", name: value})
                assert key_of.called, f"{name}={value!r} was taken for an earlier call"


def test_each_function_and_kind_of_bounds_has_repeats_of_its_own(kernel_target):
    a, b, bounds = kernel_target.randn(8, 8), kernel_target.randn(2, 8, 8), kernel_target.integers([3, 4])
    for _ in range(2):
        kernel_target.check_grouped(a, b, bounds)
        kernel_target.check_grouped(a, b, sizes=bounds)
        expected = kernel_target.check(a, b[0])
        assert not torch.equal(tw.linear(a, b[0], backend=kernel_target.backend), expected)


def test_a_repeat_sees_what_surrounds_it(kernel_target):
    a, b = kernel_target.operands(136, 200, 40)
    with launched_plans() as plans:
        expected = kernel_target.check(a, b)
        with tw.sm_budget(1):
            kernel_target.check(a, b)
    assert len(plans) == 2 and plans[1].ctas == 1
    with tw.trace() as trace:
        kernel_target.matmul(a, b)
    with FlopCounterMode(display=False) as counter:
        kernel_target.matmul(a, b)
    with torch.autocast(kernel_target.device, FP16):
        assert kernel_target.matmul(a, b).dtype == FP16
    assert trace.kernels and counter.get_total_flops() == 2 * 136 * 200 * 40
    assert torch.equal(kernel_target.matmul(torch._neg_view(a), b), -expected)
    a.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        kernel_target.matmul(a, b)


def test_selective_checkpointing_sees_a_product_that_has_run_before(target):
    x, weight, seen = target.randn(8, 8).requires_grad_(), target.randn(8, 8), []

    def layer(x):
        return tw.linear(x, weight, backend=target.backend).sin()

    def save_all(context, operator, *arguments, **keywords):
        seen.append(operator)
        return CheckpointPolicy.MUST_SAVE

    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    result = checkpoint(
        layer, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(save_all)
    )
    assert torch.ops.tilewright.matmul.default in seen
    cache.forget()
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], expected)


def test_a_fake_mode_launches_nothing_for_a_product_that_has_run_before(target):
    a, b = target.operands(8, 8, 8)
    target.matmul(a, b)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(target.matmul(a, b), FakeTensor)


def test_a_mode_that_autograd_s_thread_inherits_sees_a_repeated_backward_pass(kernel_target):
    """On a GPU that thread has the caller's modes, though it never entered them."""
    x, weight, grad = (kernel_target.randn(8, 8).requires_grad_() for _ in range(3))
    tw.linear(x, weight, backend=kernel_target.backend).backward(grad)
    result = tw.linear(x, weight, backend=kernel_target.backend)
    with FlopCounterMode(display=False) as counter:
        torch._C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals(False)
        result.backward(grad)
    assert counter.get_total_flops() == 4 * 8**3


def test_a_trace_round_a_repeated_backward_pass_counts_torch_s_products():
    x, weight = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    tw.linear(x, weight).backward(torch.ones(8, 8))
    result = tw.linear(x, weight)
    with tw.trace() as trace:
        result.backward(torch.ones(8, 8))
    assert trace.torch_products == 2


def test_the_backward_pass_follows_the_tensors_that_it_is_given(target):
    """Hooks may hand back any layout, and operands that shared an address at first need not do so again."""
    x, weight, grad = (target.randn(24, 24) for _ in range(3))

    def gradients(x, weight, grad, unpack=lambda each: each):
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each, unpack):
            found = torch.autograd.grad(tw.linear(*leaves, backend=target.backend), leaves, grad)
        assert_accurate(found[0], grad, weight)
        assert_accurate(found[1], grad.T, x)

    gradients(x, x, x)
    gradients(x, weight, grad)
    cache.own.repeats.clear()
    gradients(x, weight, grad)
    gradients(x, x, x)
    gradients(x, weight, grad.T)
    gradients(x, weight, grad, lambda each: each.T.contiguous().T)


def test_a_repeat_can_be_differentiated_twice(target):
    x, weight = target.randn(8, 8).requires_grad_(), target.randn(8, 8).requires_grad_()
    for create_graph in (False, False, True):
        result = tw.linear(x, weight, backend=target.backend)
        (grad,) = torch.autograd.grad(result, x, torch.ones_like(x), create_graph=create_graph)
    assert torch.equal(torch.autograd.grad(grad, weight, torch.ones_like(x))[0], torch.full_like(x, 8))


def test_no_tensor_is_kept(target):
    x, weight, grad = target.randn(8, 8).requires_grad_(), target.randn(8, 8).requires_grad_(), target.randn(8, 8)
    result = tw.linear(x, weight, backend=target.backend)
    result.backward(grad)
    storages = [weakref.ref(each.untyped_storage()) for each in (x, weight, grad, result, x.grad, weight.grad)]
    del x, weight, grad, result
    assert all(each() is None for each in storages)


def test_many_shapes_push_out_no_plan(monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 3)
    for rows in range(2, 12):
        tw.linear(torch.randn(rows, 8), torch.randn(8, 8))
    assert (len(cache.own.entries), len(cache.own.repeats)) == (1, 3)


@pytest.mark.parametrize("form", ["linear", "layer"])
def test_among_many_shapes_a_repeat_is_made_by_the_second_call(target, form, monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_AT_FIRST_SIGHT", 0)
    expected = step(target, form, 1)
    assert not any(isinstance(each, tuple) for each in cache.own.repeats.values())
    assert_same(step(target, form, 1), expected)
    with calls_built() as key_of:
        assert_same(step(target, form, 1), expected)
    assert not key_of.called
    assert all(isinstance(each, tuple) for each in cache.own.repeats.values())


def test_shapes_that_come_once_leave_next_to_nothing_for_the_garbage_collector():
    x, weight = torch.randn(2000, 8), torch.randn(8, 8)

    def objects_after(counts):
        for rows in counts:
            tw.linear(x[:rows], weight)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(1, 1000))
    assert objects_after(range(1000, 2000)) - before < 3000  # a repeat for each would be over 15,000


def test_compiled_code_repeats_its_products(target):
    def layer(x, weight, bias):
        return tw.linear(tw.linear(x, weight, bias, backend=target.backend), weight, alpha=2.0, backend=target.backend)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        inputs = target.randn(24, 40), target.randn(40, 40), target.randn(40)
        with calls_built() as key_of:
            found = compiled(*inputs)
        assert torch.equal(found, layer(*inputs))
    assert key_of.call_count == 1  # the product with an alpha


@on_hopper
@pytest.mark.parametrize("release", [lambda weight: None, lambda weight: setattr(weight, "data", weight.new_empty(0))])
def test_an_unwanted_gradient_is_not_computed_after_a_pass_that_wanted_all(kernel_target, release):
    x, weight = kernel_target.randn(8, 8).requires_grad_(), kernel_target.randn(8, 8).requires_grad_()
    first, second = (tw.linear(x, weight, backend=kernel_target.backend, schedule="data_parallel") for _ in range(2))
    _, expected = torch.autograd.grad(first, (x, weight), torch.ones_like(first))
    release(weight)
    with tw.trace() as trace:
        (found,) = torch.autograd.grad(second, weight, torch.ones_like(second))
    assert len(trace.kernels) == 1 and torch.equal(found, expected)


@on_hopper
def test_leaves_that_autograd_grad_asked_for_are_later_asked_about_without_an_exception(kernel_target, monkeypatch):
    leaves = [kernel_target.randn(8, 8).requires_grad_() for _ in range(2)]
    grad, ask, raised = kernel_target.randn(8, 8), torch._C._will_engine_execute_node, []

    def noting(node):
        raised.append(True)
        answer = ask(node)
        raised[-1] = False
        return answer

    monkeypatch.setattr(torch._C, "_will_engine_execute_node", noting)
    found = [torch.autograd.grad(tw.linear(*leaves, backend="hopper"), leaves, grad) for _ in range(3)]
    assert raised[-2:] == [False, False]
    assert_same(found[2], found[0])
    result = tw.linear(*leaves, backend="hopper")
    with tw.trace() as trace:
        result.backward(grad, inputs=leaves[1:])
    assert len(trace.kernels) == 1 and leaves[0].grad is None and torch.equal(leaves[1].grad, found[0][1])


def test_a_tensor_that_no_guard_can_read_is_refused():
    x, bias = torch.randn(8, 8), torch.randn(8)
    tw.linear(x, x, bias)
    for each in (torch.nested.as_nested_tensor([bias]), bias.to_sparse()):
        with pytest.raises(TypeError, match="bias"):
            tw.linear(x, x, each)


def test_a_product_inside_a_pack_hook_leaves_the_outer_call_its_gradients():
    x, weight, entered = torch.randn(8, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True), []

    def pack(tensor):
        if not entered:
            entered.append(True)
            with torch.enable_grad():
                tw.linear(torch.randn(9, 16, requires_grad=True), weight.detach())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        tw.linear(x, weight)
    tw.linear(x, weight).sum().backward()
    torch.testing.assert_close(weight.grad, x.sum(0).expand(16, 16))


def test_the_operator_s_repeat_has_the_outputs_of_its_first_call(kernel_target):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            outputs = operator(*arguments, **keywords or {})
            if "tilewright" in str(operator):
                dtypes.extend(each.dtype for each in outputs)
            return outputs

    dtypes, x = [], kernel_target.randn(8, 8)
    with Noting():
        for _ in range(2):
            tw.linear(x, x, out_dtype=FP32, backend=kernel_target.backend)
    assert dtypes == [FP32] * 4
