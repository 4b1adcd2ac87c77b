"""Vectors, tiny batches and a K or N of a few: where `auto` sends them, and how the torch backend runs them."""

import math

import pytest
import torch
from targets import BF16, FP16, FP32, Target, short_name
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.lowering import torch_backend
from tilewright.nn import shortcut
from tilewright.ops import eager
from tilewright.planning import evidence
from tilewright.planning.devices import CATALOG
from tilewright.runtime import cache
from tilewright.spec.plan import Request

MILLION = 1_000_000
CPU, GPU = Target("torch", "cpu"), Target("torch", "cuda")


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def plan_for(m, n, k, batch=(), dtype=BF16, bias=False, **options):
    a, weight = empty(*batch, m, k, dtype=dtype), empty(*batch, n, k, dtype=dtype)
    return tw.explain(a, weight.mT, bias=empty(n, dtype=dtype) if bias else None, device="h100", **options)


THIN = [
    *[(1, 1, k) for k in (4_194_305, 4_194_304)],
    *[(65536, 1, k) for k in (1023, 1024)],
    *[(side, side, 1) for side in (4097, 4096)],
    *[(MILLION, n, k) for n in (3, 8) for k in (3, 8, 63, 64)],
    *[(m, n, MILLION + odd) for m, n in ((3, 3), (8, 8), (3, 64)) for odd in (0, 1)],
    *[(side, side, side, (8192,)) for side in (3, 8, 16, 21, 32)],
    (MILLION, 64, 8),
]
SHALLOW = [(MILLION, 64, 3), (100_001, 512, 7), (MILLION, 63, 8)]


@pytest.mark.parametrize("size", THIN + SHALLOW, ids=str)
def test_auto_leaves_thin_products_to_torch(size, tf32):
    for dtype in (BF16, FP16, FP32):
        for bias in (False, True):
            plan = plan_for(*size, dtype=dtype, bias=bias, alpha=0.5 if dtype is FP16 else 1.0)
            needs_a_pass = size in SHALLOW and bias and dtype is not FP32
            assert plan.backend == ("hopper" if needs_a_pass else "torch"), plan


@pytest.mark.parametrize(
    ("size", "options", "reason"),
    [
        ((MILLION, 64, 3), {}, "never timed on 16-bit products with a K of at most 8"),
        ((16, 16, 16, (8192,)), {}, "never timed on other 16-bit matrices of at most 32 a side"),
        ((65536, 1, 1023), {"bias": True}, "never timed on other 16-bit products of at most 8 columns"),
        ((MILLION, 8, 256), {}, "never timed on other 16-bit products of at most 8 columns"),
        ((3, 64, MILLION + 1), {}, "never timed on 16-bit products of at most 16 rows"),
        ((65536, 1, 1023), {"dtype": FP32}, "never timed on thin fp32 products"),
        ((65536, 1, 1023), {}, "of one column, our kernels ran at 0."),
    ],
)
def test_explain_quotes_a_speedup_only_for_a_kind_that_was_timed(size, options, reason):
    explained = str(plan_for(*size, **options))
    assert reason in explained and ("times torch's speed" in explained) != ("never timed" in reason)


@pytest.mark.parametrize("size", [(262_144, 3, 256), (4096, 7, 768), (1, 50257, 768), (1, 4096, 11007)], ids=str)
def test_ours_keep_the_thin_shapes_on_which_they_were_measured_faster(size):
    assert plan_for(*size).backend == plan_for(*size, bias=True).backend == "hopper"


@pytest.mark.parametrize(
    ("size", "backend"),
    [
        ((1, 1, 4_194_305), "torch"),
        ((MILLION, 3, 3), "torch"),
        ((8, 8, 8, (8192,)), "torch"),
        ((8, 8, 8), "hopper"),  # one launch of ours, and four of torch's
        ((32, 32, 32, (8192,)), "hopper"),
        ((MILLION, 64, 8), "hopper"),
    ],
    ids=str,
)
def test_an_activation_goes_to_torch_only_where_its_passes_are_lost_in_the_product(size, backend):
    assert plan_for(*size, bias=True, activation="gelu").backend == backend


def layer_problems(m, n, k):
    x, weight = ((m, k), (k, 1), BF16, 0), ((n, k), (k, 1), BF16, 0)
    form = shortcut.Form(x, weight, None, (True, True), torch.device("meta"), "auto")
    return shortcut._problems(form, CATALOG["h100"])


@pytest.mark.parametrize("size", [(1, 1, 65537), (65536, 1, 1023), (4097, 4097, 1), (MILLION, 64, 3)], ids=str)
def test_a_thin_layer_s_gradients_are_left_to_torch_but_not_to_f_linear(size):
    forward, *backward = layer_problems(*size)
    card = CATALOG["h100"]
    assert [evidence.leaves_to_torch(each, card, Request()) for each in (forward, *backward)] == [True] * 3
    assert not shortcut.goes_to_torch(forward, card, Request())


class CarelessBlas(TorchDispatchMode):
    """Multiplies 16-bit CPU tensors as loosely as cuBLAS may, and lists the kernels that a GPU would launch."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name, keywords = operator._opname, keywords or {}
        is_wide = operator._overloadname == "dtype"
        if not (operator.is_view or name in ("new_empty", "resize_", "_unsafe_view", "squeeze_")):
            self.kernels.append(f"{name} to fp32" if is_wide else name)
        if name not in ("mm", "bmm", "mv", "dot", "addmm", "baddbmm") or arguments[1].dtype is FP32:
            return operator(*arguments, **keywords)
        *addend, a, b = (each.double() for each in arguments if isinstance(each, torch.Tensor))
        dtype, alpha, depth = arguments[1].dtype, keywords.get("alpha", 1), a.shape[-1]
        if is_wide or name == "dot":
            return (a @ b).to(FP32 if is_wide else dtype)
        is_first = torch.arange(depth) < 8 * math.ceil(depth / 16)
        result = sum((alpha * (a * part) @ b).to(dtype) for part in (is_first, ~is_first))
        if addend and (beta := keywords.get("beta", 1)):
            result += beta * addend[0]
        return keywords["out"].copy_(result) if "out" in keywords else result


@pytest.fixture
def kernels(monkeypatch):
    """Runs the torch backend as on a GPU, and is the list of what it has launched."""
    blas, run = CarelessBlas(), torch_backend.run

    def run_carelessly(*arguments):
        with blas:
            return run(*arguments)

    monkeypatch.setattr(torch_backend, "run", run_carelessly)
    monkeypatch.setattr(torch_backend, "_can_widen", lambda device: True)
    monkeypatch.setattr(eager, "_has_library", lambda place: True)
    cache.forget()
    yield blas.kernels
    cache.forget()


@pytest.mark.newest
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((1, 3), (5, 3, 9)), ((3,), (5, 3, 9)), ((100, 3), (5, 3, 1)), ((1, 64), (5, 64, 128))],
    ids=str,
)
def test_a_result_that_torch_folds_can_be_written_in_place(kernels, a_shape, b_shape):
    a, b = torch.ones(a_shape, dtype=BF16, requires_grad=True), torch.ones(b_shape, dtype=BF16)
    for _ in range(3):  # later calls repeat the first
        assert torch.equal(tw.matmul(a, b).mul_(2), 2 * (a @ b))


def test_fp32_sums_that_would_pass_the_limit_on_scratch_keep_a_call_on_our_kernels():
    assert [plan_for(m, 3, 64, bias=True).backend for m in (2**21, 2**22)] == ["torch", "hopper"]
    assert plan_for(2**22, 8, 64, bias=True).backend == "torch"  # one call, with no sums in memory


def integer_operands(a_shape, b_shape, dtype, device="cpu"):
    """Operands and a bias whose sums are all exact in fp32, but not in 16 bits. The halves of K mostly cancel.

    The error bound grows with K until it admits anything, so tests ask for the very bits of one rounding.
    """
    depth = a_shape[-1]
    top = min(127, max(1, math.isqrt(2**22 // depth)))
    a, b = (torch.randint(top + 1, shape, device=device).to(dtype) for shape in (a_shape, b_shape))
    a[..., depth // 2 :] *= -1
    b /= 256  # for the range of fp16
    first_row = (a.double() @ b.double()).flatten()[: b_shape[-1] if len(b_shape) > 1 else 1]
    return a, b, -first_row.to(dtype)


def assert_rounded_once(result, a, b, bias=None, alpha=1.0):
    exact = alpha * (a.double() @ b.double()) + (0 if bias is None else bias.double().squeeze(0))
    assert torch.equal(result, exact.to(result.dtype))


def check_each_epilogue(target, a, b, bias):
    for options in ({}, {"alpha": 0.75}, {"bias": bias}, {"bias": bias.float(), "alpha": 0.75}):
        result = target.check(a, b, **options)
        assert_rounded_once(result, a, b, **options)
        assert not result._is_view()
        out = target.nans(*result.shape, 2, dtype=a.dtype)[..., 0]
        assert torch.equal(target.matmul(a, b, out=out, **options), result)
        assert_rounded_once(target.matmul(a, b, out_dtype=FP32, **options), a, b, **options)


SUMS_THEN_BIAS = ["mm to fp32", "add"]
WAYS = [
    ((1001,), (1001,), ["dot"], SUMS_THEN_BIAS),
    ((1, 1, 1000), (1000, 1), ["dot"], SUMS_THEN_BIAS),
    ((37, 1), (1, 29), ["mm"], ["addcmul"]),
    ((5, 7, 1), (5, 1, 9), ["bmm"], ["addcmul"]),
    ((37, 1), (1,), ["mv"], SUMS_THEN_BIAS),
    ((1,), (1, 29), ["mm"], SUMS_THEN_BIAS),
    ((37, 3), (3, 64), ["mm"], SUMS_THEN_BIAS),
    ((2, 37, 8), (8, 29), ["mm"], SUMS_THEN_BIAS),
    ((37, 9), (9, 29), ["mm to fp32", "copy_"], SUMS_THEN_BIAS),
    ((37, 1023), (1023,), ["mm to fp32", "copy_"], SUMS_THEN_BIAS),
    ((3, 1001), (1001, 5), ["mm to fp32", "copy_"], SUMS_THEN_BIAS),
    ((50, 3, 3), (50, 3, 3), ["bmm"], ["bmm to fp32", "add"]),
    ((50, 8, 8), (50, 8, 8), ["bmm"], ["bmm to fp32", "add"]),
    ((50, 21, 21), (50, 21, 21), ["bmm to fp32", "copy_"], ["bmm to fp32", "add"]),
    ((50, 1, 21), (21,), ["mm to fp32", "copy_"], SUMS_THEN_BIAS),
]


@pytest.mark.newest
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=short_name)
@pytest.mark.parametrize(("a_shape", "b_shape", "plain", "biased"), WAYS, ids=short_name)
def test_each_way_rounds_once_in_few_kernels(a_shape, b_shape, plain, biased, dtype, kernels):
    a, b, bias = integer_operands(a_shape, b_shape, dtype)
    for given, expected in ((None, plain), (bias, biased)):
        kernels.clear()
        CPU.matmul(a, b, bias=given)
        assert kernels == expected
    check_each_epilogue(CPU, a, b, bias)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=short_name)
def test_the_operands_expose_a_split_sum_and_a_second_rounding(dtype):
    for depth, biased in ((1001, False), (21, False), (3, True)):
        a, b, bias = integer_operands((37, depth), (depth, 29), dtype)
        with CarelessBlas():
            result = torch.addmm(bias, a, b) if biased else a @ b
        with pytest.raises(AssertionError):
            assert_rounded_once(result, a, b, bias if biased else None)


def test_a_dot_product_with_gaps_copies_nothing(kernels):
    a, b, _ = integer_operands((1001,), (1001, 2), BF16)
    assert_rounded_once(CPU.matmul(a, b[:, 0]), a, b[:, 0])
    assert kernels == ["mm to fp32", "copy_"]


@pytest.fixture
def fp16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_torch_s_fp16_accumulation_does_not_reach_a_thin_product(kernels, fp16_accumulation):
    a, b, _ = integer_operands((37, 3), (3, 29), FP16)
    assert_rounded_once(CPU.matmul(a, b), a, b)
    assert kernels == ["_to_copy", "_to_copy", "mm", "copy_"]


def check_gradients(a_shape, b_shape, device, backend):
    """Entries of 0 to 3 keep the sums exact along M and N too."""
    a, b = (torch.randint(4, shape, device=device).to(BF16).requires_grad_() for shape in (a_shape, b_shape))
    result = tw.matmul(a, b, backend=backend)
    grad = torch.randint_like(result, 4)
    result.mul_(1).backward(grad)  # its owner may write to it
    assert_rounded_once(a.grad, grad, b.detach().mT)
    assert_rounded_once(b.grad, a.detach().mT, grad)


@pytest.mark.parametrize(
    ("m", "n", "k", "expected"),
    [
        (1, 1, 1001, ["dot", "mm", "mm"]),
        (1001, 1, 63, ["mm to fp32", "copy_", "mm", "mm to fp32", "copy_"]),
        (1001, 64, 3, ["mm", "mm to fp32", "copy_", "mm to fp32", "copy_"]),
    ],
)
def test_gradients_take_the_same_ways(m, n, k, expected, kernels):
    check_gradients((m, k), (k, n), "cpu", "torch")
    assert kernels == expected


FULL_SIZES = [
    *[((k,), (k,)) for k in (1001, 65537, 4_194_305)],
    ((4097, 1), (1, 4097)),
    ((2048, 7, 1), (2048, 1, 9)),
    *[((m, k), (k, n)) for m, n in ((1, 3), (5, 1), (3, 5), (100_001, 1), (100_001, 63)) for k in (2, 7, 8)],
    ((MILLION, 3), (3, 64)),
    ((100_000, 8), (8, 64)),
    ((4096, 4095), (4095,)),
    ((100_001, 63), (63, 3)),
    ((3, MILLION + 1), (MILLION + 1, 5)),
    *[((8192, side, side), (8192, side, side)) for side in (3, 8, 21)],
]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=short_name)
@pytest.mark.parametrize(("a_shape", "b_shape"), FULL_SIZES, ids=short_name)
def test_each_way_rounds_once_on_a_gpu(a_shape, b_shape, dtype):
    a, b, bias = integer_operands(a_shape, b_shape, dtype, "cuda")
    check_each_epilogue(GPU, a, b, bias)
    if b.dim() > 1:
        check_each_epilogue(GPU, a, b.mT.contiguous().mT, bias)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 65537), (65536, 1, 1023), (4097, 4097, 1), (MILLION, 64, 3)])
def test_gradients_round_once_on_a_gpu(m, n, k):
    check_gradients((m, k), (k, n), "cuda", "auto")


@pytest.mark.gpu
def test_a_dot_product_may_be_captured():
    a, b, _ = integer_operands((65537,), (65537,), BF16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tw.matmul(a, b)
    a.neg_()
    graph.replay()
    assert_rounded_once(result, a, b)
