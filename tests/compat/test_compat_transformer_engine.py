"""TransformerEngine's `general_grouped_gemm` and `GroupedLinear`, against float64."""

import contextlib
import enum
import functools
import io
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from collective_cases import seeded_operand
from quantized import E4M3, E5M2
from targets import BF16, FP16, FP32, on_cpu_targets, short_name
from torch.utils.checkpoint import checkpoint

import tilewright as tw
import tilewright.compat.transformer_engine as te
from tilewright.compat.transformer_engine.cpp_extensions import general_grouped_gemm
from tilewright.measure.accuracy import assert_accurate
from tilewright.ops import grouped_programs

pytestmark = [pytest.mark.newest, pytest.mark.usefixtures("poisoned_memory")]

LAYOUTS = ("TN", "NN", "NT")
SPLITS = [5, 0, 9]
ROWS, K, N = sum(SPLITS), 16, 24
RAGGED = [100, 300, 150, 200, 50, 350, 250, 180]
DType = enum.Enum("DType", "kFloat32 kBFloat16 kFloat8E4M3 kFloat8E5M2")


class Float8Tensor(torch.Tensor):
    _quantizer = None


class Float8Storage:
    """With the attributes of TransformerEngine's `Float8TensorStorage`. `orders` names the copies that it keeps."""

    def __init__(self, shape, dtype=E4M3, seed=0, orders="rows"):
        values, scale, self.exact = seeded_operand(shape, dtype, (1,), seed)
        self._quantizer, self._fp8_dtype = None, DType.kFloat8E4M3 if dtype == E4M3 else DType.kFloat8E5M2
        self._scale_inv = scale if values.numel() else scale * torch.nan
        self._data = values.view(torch.uint8) if "rows" in orders else None
        self._transpose_invalid = "columns" not in orders
        self._transpose = values.view(torch.uint8).T.contiguous() * (not self._transpose_invalid)


@pytest.fixture
def requests(monkeypatch):
    """What each grouped product is asked for."""
    run, found = grouped_programs.run, []
    monkeypatch.setattr(grouped_programs, "run", lambda *arguments: found.append(arguments[3]) or run(*arguments))
    return found


@pytest.fixture
def on_backend(target, monkeypatch):
    """TransformerEngine's interface has no way to name one."""
    monkeypatch.setattr(tw, "grouped_matmul", functools.partial(tw.grouped_matmul, backend=target.backend))


# general_grouped_gemm


def gemm_arguments(layout, sizes, dtype=FP32, device="cpu"):
    """`A` and `B` for groups of these M, K and N, and each group's operands in torch's order."""

    def randn(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    A = [randn(*{"TN": (n, k), "NN": (k, n), "NT": (m, k)}[layout]) for m, k, n in sizes]
    B = [randn(m, n if layout == "NT" else k) for m, k, n in sizes]
    return A, B, [{"TN": (b, a.T), "NN": (b, a), "NT": (b.T, a)}[layout] for a, b in zip(A, B, strict=True)]


def check_gemm(layout, sizes, dtype=FP32, device="cpu", *, out_dtype=None, single_output=False, **flags):
    A, B, pairs = gemm_arguments(layout, sizes, dtype, device)
    shapes, spare = [(len(left), right.shape[1]) for left, right in pairs], 8
    counts = [rows * columns for rows, columns in shapes]

    def by_group(buffers):
        parts = buffers[0].split([*counts, spare])[:-1] if single_output else buffers
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    out_shapes = [(sum(counts) + spare,)] if single_output else shapes
    out = [torch.randn(shape, dtype=out_dtype or dtype, device=device) for shape in out_shapes]
    before = [each.clone() for each in out]
    bias = [torch.randn(columns, dtype=dtype, device=device) for _, columns in shapes]
    adds_bias = flags.get("use_bias") and not flags.get("grad")

    keywords = {"m_splits": [m for m, _, _ in sizes], "bias": bias, "single_output": single_output, **flags}
    returned, biases, preacts = general_grouped_gemm(A, B, out, [None] * len(A), dtype, layout, **keywords)

    assert returned is out
    assert not single_output or torch.equal(out[0][-spare:], before[0][-spare:])
    for group, (result, old, pair) in enumerate(zip(by_group(out), by_group(before), pairs, strict=True)):
        added, c = bias[group] if adds_bias else None, old if flags.get("accumulate") else None
        assert_accurate(result, *pair, bias=added, c=c, activation="gelu_tanh" if flags.get("gelu") else None)
        if flags.get("gelu"):
            assert preacts[0].dtype == (dtype if adds_bias else BF16)
            assert_accurate(by_group(preacts)[group], *pair, bias=added)
        else:
            assert preacts[group].numel() == 0
        if adds_bias:
            assert biases is bias
        elif flags.get("use_bias"):
            assert biases[group].dtype == out[0].dtype and biases[group].is_contiguous()
            assert_accurate(biases[group], B[group].new_ones(len(B[group])), B[group])
        else:
            assert biases[group].numel() == 0


def sizes_of(splits, k=K, n=N):
    return [(m, k, n) for m in splits]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("splits", [(5, 0, 9), (4, 4), (7,), (0,), (0, 0), (1, 1), (N, K)], ids=short_name)
def test_layouts_and_empty_groups(layout, splits, requests):
    for (k, n), single_output, accumulate in itertools.product([(K, N), (4, 4)], (False, True), (False, True)):
        check_gemm(layout, sizes_of(splits, k, n), single_output=single_output, accumulate=accumulate)
    assert len(requests) == 8


def check_epilogues(sizes, dtype, device, single_output):
    check = functools.partial(check_gemm, sizes=sizes, dtype=dtype, device=device, single_output=single_output)
    check("TN", use_bias=True, gelu=True)
    check("NN", grad=True)
    check("NT", use_bias=True, grad=True, accumulate=True, out_dtype=FP32)


@on_cpu_targets
@pytest.mark.parametrize("single_output", [False, True])
def test_bias_gelu_and_bias_gradients(on_backend, single_output):
    check_epilogues(sizes_of(SPLITS), BF16, "cpu", single_output)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("splits", [(5, 0, 9), (4, 4), (0,)], ids=short_name)
def test_bias_and_gelu_each_alone(layout, splits):
    check_gemm(layout, sizes_of(splits), use_bias=True, accumulate=True)
    check_gemm(layout, sizes_of(splits), gelu=True)
    check_gemm("NT", sizes_of(splits), use_bias=True, grad=True)


@pytest.mark.parametrize("single_output", [False, True])
def test_groups_may_differ_in_every_dimension(single_output):
    check_epilogues([(3, 8, 5), (4, 8, 5), (2, 7, 5), (0, 7, 9), (6, 8, 5)], FP32, "cpu", single_output)


def test_more_groups_than_a_list_holds(requests):
    A, B = torch.randn(1030, 3, 2), torch.randn(1030, 1, 2)
    out = torch.empty(1030, 3)
    general_grouped_gemm(list(A), list(B), [out], FP32, single_output=True)
    assert_accurate(out[:, None], B, A.mT)
    assert len(requests) == 2


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((FP32, [torch.empty(4)], "NN", SPLITS, False, True, True), {}),
        ((FP32, "NN", SPLITS, False, True, True), {}),
        (([None] * 3, FP32, "NN", SPLITS, False, True, True), {}),
        ((None, FP32, "NN"), {"accumulate": True}),
        ((BF16, [torch.empty(4)]), {"layout": "NN", "accumulate": True}),
        ((BF16,), {"layout": "NN", "accumulate": True, "workspaces": []}),
        (([None] * 3,), {"layout": "NN", "accumulate": True, "out_dtype": BF16}),
        ((), {"layout": "NN", "accumulate": True, "quantization_params": [None] * 3, "D_dtype": DType.kFloat32}),
    ],
)
def test_the_signature_of_each_release(arguments, keywords):
    A, B, pairs = gemm_arguments("NN", sizes_of(SPLITS))
    out = [torch.ones(m, N) for m in SPLITS]
    with torch.autocast("cpu", BF16):
        te.general_grouped_gemm([torch.nn.Parameter(a) for a in A], B, out, *arguments, **keywords)
    for result, pair in zip(out, pairs, strict=True):
        assert_accurate(result, *pair, c=torch.ones_like(result))
        assert not result.requires_grad


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("orders", ["rows", "columns", "rows and columns"])
def test_float8_tensors_have_a_scale_each(layout, orders):
    plain_A, plain_B, pairs = gemm_arguments(layout, [(rows, K, N) for rows in SPLITS])
    A = [Float8Storage(a.shape, E4M3, seed, orders) for seed, a in enumerate(plain_A)]
    B = [Float8Storage(b.shape, E5M2, seed, orders) for seed, b in enumerate(plain_B, len(A))]
    out = [torch.ones(len(left), right.shape[1]) for left, right in pairs]
    with mock.patch.object(tw, "grouped_matmul", wraps=tw.grouped_matmul) as product:
        general_grouped_gemm(A, B, out, layout=layout, accumulate=True, use_split_accumulator=layout != "TN")
    assert product.call_args.kwargs["fast_accum"] == (layout == "TN")
    for result, a, b in zip(out, A, B, strict=True):
        left, right = b.exact.T if layout == "NT" else b.exact, a.exact.T if layout == "TN" else a.exact
        torch.testing.assert_close(result, (left @ right + 1).float())


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"B": [Float8Storage((2, 3))] * 2}, "A holds no Float8Tensor"),
        ({"A": [Float8Storage((4, 3)), torch.ones(5, 3)]}, r"A\[1\] is a Tensor among"),
        ({"A": [Float8Storage((4, 3), orders="")] * 2}, r"A\[0\] has neither"),
        ({"A": [Float8Storage((4, 3))] * 2, "layout": "NT", "use_bias": True, "grad": True}, "cannot sum FP8"),
        ({"layout": "TT"}, "layout='TT'"),
        ({"quantization_params": [None, object()]}, r"quantization_params\[1\]"),
        ({"gelu": True, "grad": True}, "gelu=True with grad=True"),
        ({"gelu": True, "accumulate": True}, "gelu=True with accumulate=True"),
        ({"use_bias": True, "grad": True}, "only under layout='NT'"),
        ({"use_bias": True}, "bias has type NoneType"),
        ({"use_bias": True, "bias": [torch.ones(4), torch.ones(4)]}, r"bias\[1\] has shape \[4\]; pass shape \[5\]"),
        ({"D_dtype": DType.kFloat8E4M3}, "D_dtype=DType.kFloat8E4M3"),
        ({"A": [torch.ones(4, 3, dtype=torch.float8_e4m3fn)] * 2}, r"A\[0\] has dtype float8_e4m3fn"),
        ({"A": [torch.ones(4, 3), torch.ones(5, 2)]}, r"A\[1\] has shape \[5, 2\]"),
        ({"A": [torch.ones(4, 3), torch.ones(6, 3)]}, r"out\[1\] has shape \[2, 5\]; pass shape \[2, 6\]"),
        ({"B": [Float8Tensor(2, 3)] * 2}, r"B\[0\] is a Float8Tensor"),
        ({"A": []}, "A is a list of 0"),
        ({"B": [torch.ones(2, 3)]}, "B is a list of 1; pass a list of 2"),
        ({"B": [torch.ones(2, 3, dtype=BF16)] * 2}, r"B\[0\] has bfloat16"),
        ({"single_output": True}, "out is a list of 2; pass a list of 1"),
        ({"single_output": True, "out": [torch.zeros(17)]}, "at least 18 elements"),
        ({"single_output": True, "out": [torch.zeros(5, 5).T]}, "pass a contiguous tensor"),
    ],
)
def test_a_wrong_gemm_is_named_before_any_launch(changes, text, requests):
    A, out = [torch.ones(4, 3), torch.ones(5, 3)], [torch.zeros(2, 4), torch.zeros(2, 5)]
    with pytest.raises((TypeError, ValueError), match=text):
        general_grouped_gemm(**{"A": A, "B": [torch.ones(2, 3)] * 2, "out": out} | changes)
    assert not requests


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=short_name)
def test_the_unaligned_grid_of_the_rocm_fork(layout, dtype):
    grid = [([256] * 8, 2026, 2048), (RAGGED, 2048, 2048), ([256] * 8, 2048, 2032), (RAGGED, 2026, 2048)]
    for point, accumulate in itertools.product(grid, (False, True)):
        check_gemm(layout, sizes_of(*point), dtype, "cuda", single_output=layout != "NT", accumulate=accumulate)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nvidia_s_grid(layout):
    grid = [sizes_of([0], 2048, 1536)]
    for groups, rows in ((1, 127), (8, 15), (8, 1027), (16, 10027)):
        ends = [0, *torch.randint(rows, (groups - 1,)).sort().values.tolist(), rows]
        grid.append(sizes_of([end - start for start, end in itertools.pairwise(ends)], 128, 512))
    for sizes, accumulate in itertools.product(grid, (False, True)):
        check_gemm(layout, sizes, BF16, "cuda", single_output=layout != "NT", accumulate=accumulate)


@pytest.mark.gpu
def test_bias_gelu_and_bias_gradients_on_a_gpu():
    check_epilogues(sizes_of([*RAGGED, 0], 2048, 2048), BF16, "cuda", single_output=False)


# GroupedLinear


def new_layer(groups=3, k=K, n=N, device="cpu", **options):
    layer = te.GroupedLinear(groups, k, n, device=device, **options)
    for parameter in layer.parameters():
        parameter.data.normal_()
        if layer.fuse_wgrad_accumulation and parameter.dim() == 2:
            parameter.main_grad = torch.ones_like(parameter, dtype=FP32)
    return layer


def each(layer, kind):
    return [getattr(layer, f"{kind}{group}") for group in range(layer.num_gemms)]


def batch(rows=ROWS, k=K, n=N, **like):
    return torch.randn(rows, k, **like).requires_grad_(), torch.randn(rows, n, **like)


def weight_gradients(x, grad, splits=SPLITS):
    return [dy.T @ rows for rows, dy in zip(x.detach().split(splits), grad.split(splits), strict=True)]


def assert_passes(layer, splits, x, y, grad, dtype):
    """After one step, with any `main_grad` having held ones."""
    cut = [tensor.detach().split(splits) for tensor in (x.to(dtype), y, grad, x.grad.to(dtype))]
    for weight, bias, rows, result, dy, dx in zip(each(layer, "weight"), each(layer, "bias"), *cut, strict=True):
        assert result.dtype == dtype
        assert_accurate(result, rows, weight.to(dtype).T, bias=bias)
        assert_accurate(dx, dy, weight.to(dtype))
        assert_accurate(bias.grad, dy.new_ones(len(dy)), dy)
        if layer.fuse_wgrad_accumulation:
            assert weight.grad is None
            assert_accurate(weight.main_grad, dy.T, rows, c=torch.ones_like(weight))
        else:
            assert_accurate(weight.grad, dy.T, rows)


def check_step(splits, k, n, device, form, around=contextlib.nullcontext, **options):
    layer = new_layer(len(splits), k, n, device, params_dtype=BF16, **options)
    (x, grad), m_splits = batch(sum(splits), k, n, dtype=BF16, device=device), form(splits)
    with around():
        y = layer(x, m_splits)
        y.backward(grad)
        assert all((bias.grad is None) == layer.need_backward_dw() for bias in each(layer, "bias"))
        layer.backward_dw()
    assert_passes(layer, splits, x, y, grad, BF16)


@on_cpu_targets
@pytest.mark.parametrize("fused", [False, True])
def test_a_training_step(on_backend, fused):
    check_step(SPLITS, K, N, "cpu", list, fuse_wgrad_accumulation=fused)


@pytest.mark.parametrize("splits", [(5, 0, 9), (0, 0), (3,)], ids=short_name)
def test_steps_with_each_option(splits):
    for fused, delayed, form in itertools.product((False, True), (False, True), (tuple, torch.tensor)):
        check_step(list(splits), K, N, "cpu", form, fuse_wgrad_accumulation=fused, delay_wgrad_compute=delayed)


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
def test_training_steps_on_a_gpu_with_no_host_sync(fused):
    step = functools.partial(check_step, [*RAGGED, 0], 2048, 1536, "cuda", fuse_wgrad_accumulation=fused)
    for form in (list, functools.partial(torch.tensor, device="cuda")):
        step(form)  # it loads the kernels
        step(form, no_host_sync, delay_wgrad_compute=True)


def test_autocast_keeps_fp32_parameters_and_gradients():
    layer, (x, grad) = new_layer(), batch()
    with torch.autocast("cpu", BF16):
        y = layer(x, SPLITS)
    y.backward(grad.to(BF16))
    assert_passes(layer, SPLITS, x, y, grad.to(BF16), BF16)


@pytest.mark.parametrize("wrapper", ["reentrant", "checkpoint", "compile"])
def test_main_grad_under_checkpointing_and_compiling(wrapper):
    layer, (x, grad) = new_layer(fuse_wgrad_accumulation=True), batch()
    if wrapper == "compile":
        y = torch.compile(lambda x: layer(x * 1, SPLITS), backend="eager")(x)
    else:
        y = checkpoint(layer, x, SPLITS, use_reentrant=wrapper == "reentrant")
    y.backward(grad)
    assert_passes(layer, SPLITS, x, y, grad, FP32)


def test_leading_dimensions_and_a_result_changed_in_place():
    layer, x = new_layer(bias=False), torch.randn(2, 7, K, requires_grad=True)
    parts = zip(x.flatten(0, 1).split(SPLITS), each(layer, "weight"), strict=True)
    expected = torch.cat([F.linear(*part) for part in parts]).view(2, 7, N).relu()
    found = layer(x, SPLITS).relu_()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, *layer.parameters())) for y in (found, expected)))


def test_return_bias_leaves_it_unadded():
    layer, (x, _) = new_layer(return_bias=True, delay_wgrad_compute=True), batch()
    y, biases = layer(x, SPLITS)
    assert_accurate(y[:5], x[:5], layer.weight0.T)
    assert all(returned is own for returned, own in zip(biases, each(layer, "bias"), strict=True))
    (y.sum() + biases[2].sum()).backward()
    layer.backward_dw()
    assert layer.bias0.grad is None and torch.equal(layer.bias2.grad, torch.ones(N))
    assert layer.weight0.skip_backward_post_hook and not hasattr(layer.bias0, "skip_backward_post_hook")


@pytest.mark.parametrize(("is_first", "attribute"), [(True, False), (None, True), (False, False), (None, False)])
def test_when_main_grad_is_overwritten(is_first, attribute):
    layer, (x, grad) = new_layer(fuse_wgrad_accumulation=True), batch()
    before = torch.nan if is_first or attribute else 3.0
    for weight in each(layer, "weight"):
        weight.main_grad.fill_(before)
        weight.overwrite_main_grad = attribute
    layer(x, SPLITS, is_first).backward(grad)
    expected = [gradient + (0 if is_first or attribute else before) for gradient in weight_gradients(x, grad)]
    torch.testing.assert_close([weight.main_grad for weight in each(layer, "weight")], expected)


@pytest.mark.parametrize(("marked", "frozen"), [((0,), ()), ((1, 2), ()), ((1, 2), (0,)), ((0,), (0,))], ids=short_name)
def test_each_weight_says_whether_its_main_grad_is_overwritten(marked, frozen):
    layer, (x, grad) = new_layer(fuse_wgrad_accumulation=True), batch()
    for group, weight in enumerate(each(layer, "weight")):
        weight.requires_grad_(group not in frozen).overwrite_main_grad = group in marked
    layer(x, SPLITS).backward(grad)
    for group, (weight, gradient) in enumerate(zip(each(layer, "weight"), weight_gradients(x, grad), strict=True)):
        expected = torch.ones_like(gradient) if group in frozen else gradient + (group not in marked)
        torch.testing.assert_close(weight.main_grad, expected)


def test_megatron_s_hooks_get_a_gradient_that_adds_nothing():
    layer, (x, grad), seen = new_layer(fuse_wgrad_accumulation=True), batch(), []
    for weight in each(layer, "weight"):
        weight.grad_added_to_main_grad = False
        weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad_added_to_main_grad))
    layer.weight2.zero_out_wgrad = True
    layer(x, SPLITS).backward(grad)
    assert seen == [True] * 3 and not any(weight.grad.any() for weight in each(layer, "weight"))
    assert layer.weight0.grad.data_ptr() == layer.weight1.grad.data_ptr() != layer.weight2.grad.data_ptr()


def test_main_grad_may_be_allocated_after_the_forward_pass():
    layer, (x, grad) = te.GroupedLinear(3, K, N, fuse_wgrad_accumulation=True, device="cpu"), batch()
    y = layer(x, SPLITS)
    with pytest.raises(ValueError, match=r"weight0\.main_grad is not set"):
        y.backward(grad, retain_graph=True)
    buffers = torch.zeros(3, N, K)
    for weight, buffer in zip(each(layer, "weight"), buffers, strict=True):
        weight.__fsdp_param__, weight.get_main_grad = True, lambda buffer=buffer: buffer
    y.backward(grad)
    torch.testing.assert_close(list(buffers), weight_gradients(x, grad))


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_frozen_weights_get_nothing(fused, delayed, requests):
    layer, (x, grad) = new_layer(fuse_wgrad_accumulation=fused, delay_wgrad_compute=delayed), batch()
    layer.weight0.requires_grad_(False)
    layer(x.detach(), SPLITS).backward(grad)
    layer.backward_dw()
    assert layer.weight0.grad is None and (not fused or layer.weight0.main_grad.eq(1).all())
    found = layer.weight2.main_grad - 1 if fused else layer.weight2.grad
    torch.testing.assert_close(found, weight_gradients(x, grad)[2])
    assert len(requests) == 3

    layer.requires_grad_(False)
    layer(x, SPLITS).backward(grad)
    layer.backward_dw()
    assert_accurate(x.grad[:5], grad[:5], layer.weight0)
    assert len(requests) == 5


def test_delayed_gradients_come_in_order_and_add_up():
    layer, hook, splits = new_layer(delay_wgrad_compute=True), mock.Mock(), torch.tensor(SPLITS)
    layer.register_wgrad_accumulation_and_reduce_hooks(hook)
    batches = [batch(), batch()]
    for x, grad in batches:
        layer(x, splits).backward(grad)
    splits.zero_()
    assert all(parameter.grad is None for parameter in layer.parameters()) and not hook.called
    first, second = (weight_gradients(*pair)[2] for pair in batches)
    for expected in (first, first + second, first + second):
        layer.backward_dw()
        torch.testing.assert_close(layer.weight2.grad, expected)
    torch.testing.assert_close(layer.bias0.grad, sum(grad[:5].sum(0) for _, grad in batches))
    assert hook.call_count == 2


@pytest.mark.parametrize("name", ["weight1", "bias2"])
def test_a_delayed_gradient_that_would_reach_no_parameter_is_refused(name):
    layer = torch.nn.utils.parametrize.register_parametrization(
        new_layer(delay_wgrad_compute=True), name, torch.nn.Tanh()
    )
    with pytest.raises(ValueError, match=f"{name} is computed from other tensors"):
        layer(torch.ones(ROWS, K), SPLITS)
    with torch.no_grad():
        assert layer(torch.ones(ROWS, K), SPLITS).shape == (ROWS, N)


def test_buffers_receive_the_result_and_the_gradient():
    layer, out, dgrad_out = new_layer(), torch.empty(ROWS + 2, N), torch.empty(ROWS + 2, K)
    for _ in range(2):
        layer.zero_grad()
        x, grad = batch(ROWS + 2)
        x.data[ROWS:] = grad[ROWS:] = torch.nan
        y = layer(x, SPLITS, out=out, dgrad_out=dgrad_out)
        y.backward(grad)
        assert y.data_ptr() == out.data_ptr() and torch.equal(dgrad_out, x.grad)
        assert not out[ROWS:].any() and not dgrad_out[ROWS:].any()
        assert_accurate(out[:5], x[:5], layer.weight0.T, bias=layer.bias0)
        assert_accurate(dgrad_out[:5], grad[:5], layer.weight0)
        assert_accurate(layer.weight2.grad, grad[5:ROWS].T, x[5:ROWS])


@pytest.mark.parametrize("delayed", [False, True])
def test_the_gradient_of_inp_may_replace_it_only_if_no_weight_needs_it(delayed):
    layer, (x, grad) = new_layer(delay_wgrad_compute=delayed), batch()
    with pytest.raises(ValueError, match=r"dgrad_out .* overlaps inp"):
        layer(x, SPLITS, dgrad_out=x.detach())
    assert layer(x[:0], [0, 0, 0], dgrad_out=x.detach()[:0]).shape == (0, N)
    layer.requires_grad_(False)
    layer(x, SPLITS, dgrad_out=x.detach()).backward(grad)
    assert_accurate(x[:5], grad[:5], layer.weight0)


@pytest.mark.parametrize("name", ["inp", "the result's gradient"])
def test_a_delayed_gradient_is_not_made_from_overwritten_tensors(name):
    layer, (x, grad) = new_layer(fuse_wgrad_accumulation=True, delay_wgrad_compute=True), batch()
    layer(x, SPLITS).backward(grad)
    (x if name == "inp" else grad).detach().mul_(2)
    with pytest.raises(RuntimeError, match=f"{name} was changed in place"):
        layer.backward_dw()
    assert layer.weight2.main_grad.eq(1).all() and layer.bias2.grad is None

    layer(x, SPLITS).backward(grad)
    layer.backward_dw()
    torch.testing.assert_close(layer.weight2.main_grad - 1, weight_gradients(x, grad)[2])


def test_the_backward_pass_keeps_the_forward_s_budget(requests):
    layer, (x, grad) = new_layer(delay_wgrad_compute=True), batch()
    with tw.sm_budget(3):
        y = layer(x, SPLITS)
    y.backward(grad)
    layer.backward_dw()
    assert [request.sms for request in requests[1:]] == [3] * 3


@pytest.mark.parametrize("bias", [False, True])
def test_the_state_dict_is_transformer_engine_s(bias):
    state = new_layer(2, bias=bias).state_dict()
    keys = ["weight0", "bias0", "weight1", "bias1"] if bias else ["weight0", "weight1"]
    assert list(state) == [*keys, "_extra_state"]
    assert state["weight1"].shape == (N, K)
    assert (state["_extra_state"].dtype, state["_extra_state"].numel()) == (torch.uint8, 0)


@pytest.mark.parametrize("stacked", [False, True])
def test_checkpoints_of_each_release_load(stacked):
    weights, biases = torch.randn(3, N, K), torch.randn(3, N)
    state = {"0.weight": weights, "0.bias": biases}
    if not stacked:
        state = {f"{name}{group}": stack[group] for name, stack in state.items() for group in range(3)}
    extras = (torch.empty(0, dtype=torch.uint8), torch.ones(9, dtype=torch.uint8), io.BytesIO(b"scales"), None)
    for more in [{}, *({"0._extra_state": extra} for extra in extras)]:
        model = torch.nn.Sequential(new_layer())
        model.load_state_dict(state | more)
        assert torch.equal(torch.stack(each(model[0], "weight")), weights)
        assert torch.equal(torch.stack(each(model[0], "bias")), biases)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"0\.weight2"'):
        torch.nn.Sequential(new_layer(2)).load_state_dict(state)


def test_a_loaded_extra_state_is_saved_again():
    layer, scales = new_layer(), torch.arange(9, dtype=torch.uint8)
    state = layer.state_dict() | {"_extra_state": scales.clone()}
    layer.load_state_dict(state)
    state.pop("_extra_state").zero_()
    layer.load_state_dict(state)  # which says nothing of it
    assert torch.equal(layer.half().state_dict()["_extra_state"], scales)
    layer.load_state_dict(state | {"_extra_state": io.BytesIO(b"scales")})
    assert [layer.state_dict()["_extra_state"].read() for _ in range(2)] == [b"scales"] * 2


def test_initial_values_come_from_the_tracker_s_generator():
    default = te.GroupedLinear(2, 128, 128, device="meta").to_empty(device="cpu")
    default.reset_parameters()
    assert default.weight1.std().item() == pytest.approx(0.023, rel=0.05) and not default.bias1.any()

    @contextlib.contextmanager
    def fork(name):
        with torch.random.fork_rng([]):
            torch.manual_seed(len(name))
            yield

    options = {"get_rng_state_tracker": lambda: mock.Mock(fork=fork), "rng_tracker_name": "experts"}
    layer = te.GroupedLinear(1, K, N, init_method=torch.Tensor.uniform_, device="cpu", **options)
    assert torch.equal(layer.weight0, torch.rand(N, K, generator=torch.Generator().manual_seed(7)))


@pytest.mark.parametrize(("mode", "shape", "dim"), [("column", (6, K), 0), ("row", (N, 4), 1), (None, (N, K), 0)])
def test_parallel_modes_divide_the_weights(mode, shape, dim):
    for size in ({"tp_size": 4}, {"tp_group": mock.Mock(size=lambda: 4)}):
        weight = new_layer(bias=False, parallel_mode=mode, **size).weight1
        assert (weight.shape, weight.tensor_model_parallel, weight.partition_dim) == (shape, True, dim)


@pytest.mark.parametrize(
    "options",
    [
        {"ub_overlap_rs": True},
        {"ub_overlap_ag": True},
        {"single_grouped_weight": True},
        {"single_grouped_bias": True},
        {"tp_size": 2},
        {"tp_size": 5, "bias": False, "parallel_mode": "row"},
        {"parallel_mode": "rows"},
        {"params_dtype": torch.float8_e4m3fn},
        {"num_gemms": 1025},
        {"num_gemms": 2.0},
        {"in_features": -4},
    ],
)
def test_an_unsupported_layer_is_named(options):
    name, value = next(iter(options.items()))
    with pytest.raises((TypeError, ValueError), match=f"{name}={value!r}"):
        te.GroupedLinear(**{"num_gemms": 2, "in_features": K, "out_features": N, "device": "cpu"} | options)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"m_splits": [5, 9]}, "num_gemms=3"),
        ({"m_splits": [5, 0, 8]}, "the 14 rows of inp"),
        ({"m_splits": [5, 1, 9]}, "the 14 rows of inp"),
        ({"m_splits": [6, -1, 9]}, "the 14 rows of inp"),
        ({"m_splits": torch.tensor([5.0, 0.0, 9.0])}, "m_splits has dtype"),
        ({"m_splits": [5.0, 0.0, 9.0]}, "m_splits=.* holds other values than integers"),
        ({"m_splits": None}, "m_splits has type NoneType"),
        ({"inp": torch.ones(ROWS, K + 1)}, "in_features=16"),
        ({"inp": torch.ones(ROWS, K, dtype=BF16)}, "inp has dtype bfloat16 and weight0 has float32"),
        ({"inp": torch.ones(ROWS, K, dtype=torch.float8_e4m3fn)}, "inp has dtype float8_e4m3fn"),
        ({"inp": Float8Tensor(ROWS, K)}, "inp is a Float8Tensor"),
        ({"out": torch.ones(ROWS, N, requires_grad=True)}, r"out\.detach"),
        ({"dgrad_out": torch.ones(ROWS, N)}, r"dgrad_out has shape \[14, 24\]"),
    ],
)
def test_a_wrong_call_is_named_before_any_launch(changes, text, requests):
    with pytest.raises((TypeError, ValueError), match=text):
        new_layer()(**{"inp": torch.ones(ROWS, K), "m_splits": SPLITS} | changes)
    assert not requests
