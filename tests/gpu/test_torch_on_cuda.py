"""Autocast, the compiler, opcheck and the torch backend, on CUDA tensors."""

import contextlib
import itertools
import multiprocessing

import pytest
import torch
from targets import BF16, FP16, FP32, Target, short_name

import tilewright as tw
from tilewright.commands.bench.candidates import enabled
from tilewright.measure.accuracy import assert_accurate
from tilewright.ops import operators
from tilewright.planning.devices import has_run_kernels
from tilewright.runtime.devices import device_of
from tilewright.spec.call import Call, Epilogue, Operand
from tilewright.spec.plan import Request

pytestmark = pytest.mark.gpu

M, N, K = 136, 144, 200
TORCH = Target("torch", "cuda")


def test_autocast(gpu_target):
    x, weight, bias = (gpu_target.randn(*shape, dtype=FP32).requires_grad_() for shape in [(M, K), (N, K), (N,)])
    with torch.autocast("cuda", dtype=BF16):
        result = tw.linear(x, weight, bias, backend=gpu_target.backend)
    assert result.dtype == BF16
    assert_accurate(result, x.to(BF16), weight.mT.to(BF16), bias=bias.to(BF16))
    grad = torch.randn_like(result)
    result.backward(grad)
    assert weight.grad.dtype == FP32
    assert_accurate(weight.grad.to(BF16), grad.mT, x.to(BF16))


def test_inductor():
    def layer(x, weight, total):
        tw.linear(x.detach(), weight.detach(), c=total, out=total, schedule="stream_k")
        return tw.linear(x, weight, schedule="stream_k")

    torch.compiler.reset()
    function = torch.compile(layer, fullgraph=True, dynamic=True, options={"compile_threads": 1})
    for m in (M, M + 16):
        x, weight = TORCH.randn(m, K).requires_grad_(), TORCH.randn(N, K).requires_grad_()
        before, grad = TORCH.randn(m, N), TORCH.randn(m, N)
        total = before.clone()
        result = function(x, weight, total)
        result.backward(grad)
        assert_accurate(result, x, weight.mT)
        assert_accurate(total, x, weight.mT, c=before)
        assert_accurate(x.grad, grad, weight)
        assert_accurate(weight.grad, grad.mT, x)


def test_opcheck(gpu_target):
    a, b = gpu_target.operands(M, N, K)
    bias = gpu_target.randn(N)
    call = Call(Operand(a), Operand(b), Epilogue(bias, "gelu"), Request(backend=gpu_target.backend))
    outputs = gpu_target.randn(M, N), gpu_target.randn(M, N)
    torch.library.opcheck(torch.ops.tilewright.matmul_out.default, operators.encode(call.with_outputs(*outputs)))
    inputs, _, *settings = operators.encode(call)
    inputs = [each.requires_grad_() for each in inputs]
    torch.library.opcheck(torch.ops.tilewright.matmul.default, (inputs, BF16, *settings))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=short_name)
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((24, 40), (40, 16)),
        ((3, 24, 40), (40, 16)),
        ((24, 40), (3, 40, 16)),
        ((2, 1, 23, 39), (3, 39, 14)),
        ((40,), (40, 16)),
        ((24, 0), (0, 16)),
    ],
    ids=short_name,
)
def test_the_torch_backend(a_shape, b_shape, dtype):
    a, b = TORCH.randn(*a_shape, dtype=dtype), TORCH.randn(*b_shape, dtype=dtype, order="column")
    shape = TORCH.check(a, b).shape
    TORCH.check(a, b, out=TORCH.nans(*shape, dtype=dtype))
    TORCH.check(a, b, out=TORCH.nans(*shape, 2, dtype=dtype)[..., 0])
    TORCH.check(a, b, out_dtype=FP32)
    options = {"bias": TORCH.randn(shape[-1]), "c": TORCH.randn(shape[-1] // 2), "preact_out": TORCH.nans(*shape)}
    with torch.autocast("cuda"):
        out = TORCH.nans(*shape[:-1], shape[-1] // 2, dtype=FP32)
        TORCH.check(a, b, activation="swiglu", alpha=0.5, out=out, **options)


def kernels_of(function):
    function()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=short_name)
@pytest.mark.parametrize("a_shape", [(264,), (24, 264), (3, 24, 264)], ids=short_name)
def test_an_addend_is_rounded_once_by_the_vendor_library(a_shape, dtype):
    a, b = TORCH.randn(*a_shape, dtype=dtype), TORCH.randn(264, 136, dtype=dtype, order="column")
    bias, c = TORCH.randn(136, dtype=dtype) * 16, TORCH.randn(*a_shape[:-1], 136, dtype=dtype) * 16
    for options in (
        {"bias": bias},
        {"bias": bias, "alpha": 0.3},
        {"alpha": 0.3},
        {"c": c, "beta": 0.7},
        {"c": bias},
        {"bias": c[0, 0] if c.dim() == 3 else bias.repeat_interleave(2)[::2]},
    ):
        TORCH.check(a, b, **options)
        TORCH.check(a, b[None], **options)
        TORCH.check(a, b, out=TORCH.nans(*c.shape, 2, dtype=dtype)[..., 0], **options)
    TORCH.check(a, b, c=c, out=c)
    TORCH.check(a, b[:, 0], bias=bias[:1])
    assert not TORCH.check(a, b, bias=bias)._is_view()


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 65537), (16, 385, 7169), (4096, 1, 4095), (33, 65, 32769)])
def test_unaligned_sums_stay_in_fp32(m, n, k):
    TORCH.check(*TORCH.operands(m, n, k))


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=short_name)
@pytest.mark.parametrize(("m", "n", "k"), [(8, 512, 6145), (1, 8, 11528), (64, 64, 11528), (8, 8, 57608)])
def test_the_last_terms_of_a_split_sum_count(m, n, k, dtype, backend):
    for a_order, b_order in itertools.product(("row", "column"), repeat=2):
        a, b = TORCH.randn(m, k, dtype=dtype, order=a_order), TORCH.randn(k, n, dtype=dtype, order=b_order)
        a.zero_()[:, -1], b[-1] = 1, 3
        for options in ({}, {"out_dtype": FP32}, {"bias": b.new_zeros(n)}):
            assert (tw.matmul(a, b, backend=backend, **options) == 3).all(), (a_order, b_order, list(options))


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("m", "n", "k"), [(256, 32, 46096), (16, 64, 84512)])
def test_the_last_terms_of_a_split_fp8_sum_count(m, n, k, backend):
    a, weight = (ones_at_the_end(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    one = torch.ones((), device="cuda")
    assert (tw.matmul(a, weight.T, scale_a=one, scale_b=one, backend=backend) == 1).all()
    with enabled():
        assert (torch._scaled_mm(a, weight.T, one, one, out_dtype=BF16) == 1).all()


@pytest.mark.parametrize("way", ["eager", "compiled", "torch.func", "enabled"])
def test_the_last_rows_count_in_a_layer_s_gradient(way):
    layer = (torch.nn if way == "enabled" else tw.nn).Linear(64, 64, bias=False, device="cuda", dtype=BF16)
    x = ones_at_the_end(64, 11528).T.contiguous()
    torch.compiler.reset()
    if way == "torch.func":
        _, backward = torch.func.vjp(lambda w: torch.func.functional_call(layer, {"weight": w}, x), layer.weight)
        (gradient,) = backward(x)
    else:
        with enabled() if way == "enabled" else contextlib.nullcontext():
            result = (torch.compile(layer, dynamic=True) if way == "compiled" else layer)(x)
            (gradient,) = torch.autograd.grad(result, layer.weight, x)
    assert (gradient == 1).all()


def ones_at_the_end(rows, k):
    return torch.nn.functional.pad(torch.ones(rows, 1, device="cuda", dtype=BF16), (k - 1, 0))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8], ids=short_name)
@pytest.mark.parametrize("scalings", [("tensor", "tensor"), ("row", "row"), ("row", "tensor")], ids=short_name)
@pytest.mark.parametrize("rows", [(1,), (17,), (2, 40)], ids=short_name)
def test_eight_bit_products_on_the_vendor_library(rows, scalings, dtype):
    x = tw.quantize(TORCH.randn(*rows, 256), scalings[0], dtype)
    b = tw.quantize(TORCH.randn(144, 256), scalings[1], dtype).mT
    x, b = (tw.Quantized(values, scale.bfloat16().float()) for values, scale in (x, b))  # for an exact reference
    scales = {"scale_a": x.scale, "scale_b": b.scale}
    for options in ({}, {"bias": TORCH.randn(145)[1:]}, {"bias": TORCH.randn(144), "activation": "swiglu"}):
        for out_dtype in (BF16, FP32):
            found = tw.matmul(x, b, out_dtype=out_dtype, backend="torch", **options)
            assert_accurate(found, x.values, b.values, **scales, **options)
    for out in (TORCH.nans(*rows, 144), TORCH.nans(*rows, 152)[..., :144]):
        assert_accurate(tw.matmul(x, b, out=out, backend="torch"), x.values, b.values, **scales)
    assert_accurate(tw.matmul(x.values, b.values, backend="torch"), x.values, b.values)
    if rows != (1,):
        assert not any("double" in name for name in kernels_of(lambda: tw.matmul(x, b, backend="torch")))


def capture_the_first_call(layer_first):
    x, layer = TORCH.randn(64, 256), tw.nn.Linear(256, 128, device="cuda", dtype=BF16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.set_grad_enabled(not layer_first):
        y = layer(x)
        (grad,) = [None] if layer_first else torch.autograd.grad(y, layer.weight, y.detach())
    graph.replay()
    assert tw.explain(x, layer.weight.T, bias=layer.bias).backend == "torch"
    assert_accurate(y, x, layer.weight.T, bias=layer.bias)
    if grad is not None:
        assert_accurate(grad, y.T, x)


@pytest.mark.parametrize("layer_first", [False, True])
def test_a_process_s_first_call_may_be_captured_where_torch_runs_it(layer_first):
    process = multiprocessing.get_context("spawn").Process(target=capture_the_first_call, args=(layer_first,))
    process.start()
    process.join(200)
    process.kill()
    assert process.exitcode == 0


def test_the_driver_describes_the_card():
    place = torch.device("cuda", 0)
    card, properties = device_of(place), torch.cuda.get_device_properties(place)
    if not has_run_kernels(card):
        pytest.skip("the catalog has no measured rates for this card")
    peak = properties.memory_clock_rate * properties.memory_bus_width / 4e6
    assert 0.85 < card.bandwidth_gb_s / peak < 0.92
    assert card.sms - 24 <= card.sms_in_fours <= card.sms


@pytest.mark.parametrize("shape", [(24, 64), (2, 12, 64)])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=short_name)
def test_a_plain_layer_that_auto_leaves_to_torch(shape, dtype):
    x, weight, bias = (torch.randn(each, device="cuda", dtype=dtype) for each in (shape, (48, 64), 48))
    assert tw.explain(x, weight.mT, bias=bias).backend == "torch"
    for given in (None, bias):
        result = tw.linear(x, weight, given)
        assert result.is_contiguous() and not result._is_view()
        assert_accurate(result, x, weight.mT, bias=given)
