"""FlashInfer's `sm_constraint_gemm`."""

import itertools

import pytest
import torch
from quantized import E4M3, operands
from targets import BF16, FP16, FP32, Target, short_name

import tilewright as tw
from tilewright.compat.flashinfer.triton.sm_constraint_gemm import gemm, gemm_descriptor_persistent, gemm_persistent
from tilewright.measure.accuracy import assert_accurate

pytestmark = pytest.mark.newest

# These functions take no backend, and `auto` runs our kernels only on what looks like a GPU.
on_the_cpu = pytest.mark.parametrize("target", ["torch", "simulator"], indirect=True)
# FlashInfer's own grid.
SIZES = (128, 512, 1024, 8192)
FACTORS = list(itertools.product((0.5, 1.0, 2.0), (0.0, 0.5, 2.0)))
NUM_SMS = (1, 16, 64, 128, 132, 133)


def check_grid(target, dtype, cases):
    for (m, n, k), (alpha, beta), num_sms in cases:
        a, b = target.operands(m, n, k, dtype)
        before = target.randn(m, n, dtype=dtype) if beta else target.nans(m, n, dtype=dtype)
        for function, right, more in (
            (gemm, b, {}),
            (gemm_persistent, b, {"num_sms": num_sms}),
            (gemm_descriptor_persistent, b.T, {"num_sms": num_sms, "EPILOGUE_SUBTILE": m < n}),
        ):
            c = before.clone()
            assert function(a, right, c=c, alpha=alpha, beta=beta, **more) is c
            assert_accurate(c, a, b, c=before, alpha=alpha, beta=beta)


@on_the_cpu
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=short_name)
def test_a_small_grid(target, dtype):
    check_grid(target, dtype, [((9, 24, 40), (2.0, 0.0), 1), ((33, 7, 19), (0.5, 2.0), 133)])


@on_the_cpu
def test_fp8_gives_bf16_by_default_and_never_fp8(target):
    a, b = (each.values for each in operands(target, 9, 24, 40))
    for result in (gemm(a, b, alpha=0.3), gemm_descriptor_persistent(a, b.T, alpha=0.3)):
        assert result.dtype == BF16
        assert_accurate(result, a.double(), b.double(), alpha=0.3)
    with pytest.raises(TypeError, match=r"out_dtype=torch\.float8_e4m3fn is not supported"):
        gemm(a, b, out_dtype=E4M3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=short_name)
def test_flashinfer_s_grid(dtype):
    """Every dtype and epilogue is a dozen more kernels, so one of each takes all the shapes."""
    shapes = itertools.product(SIZES, repeat=3) if dtype == FP16 else [(8192, 8192, 512)] * len(NUM_SMS)
    cases = list(zip(shapes, itertools.cycle([(0.5, 2.0), (2.0, 0.5)]), itertools.cycle(NUM_SMS)))
    if dtype == FP16:
        cases += itertools.product([(128, 128, 128)], FACTORS, [16])
    check_grid(Target("auto", "cuda"), dtype, cases)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("target", ["simulator", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
def test_num_sms_limits_the_kernel(target):
    a, b = target.operands(520, 264, 72, FP16)
    with tw.trace() as trace:
        results = [gemm_persistent(a, b, num_sms=2), gemm_descriptor_persistent(a, b.T, num_sms=3)]
    assert [kernel.ctas for kernel in trace.kernels] == [2, 3]
    for result in results:
        assert_accurate(result, a, b)


def test_without_c_beta_adds_nothing(poisoned_memory):
    a, b = torch.randn(5, 8), torch.randn(8, 3)
    assert_accurate(gemm(a, b, alpha=0.5, beta=2.0), a, b, alpha=0.5)


def test_the_dtype_is_that_of_out_dtype_or_c_or_a():
    a, b = torch.randn(5, 8, dtype=FP16), torch.randn(8, 3, dtype=FP16)
    results = [gemm(a, b), gemm(a, b, out_dtype=FP32), gemm(a, b, torch.empty(5, 3, dtype=BF16))]
    assert [result.dtype for result in results] == [FP16, FP32, BF16]
    for result in results:
        assert_accurate(result, a, b)


def test_neither_autograd_nor_autocast_sees_it():
    a, b = torch.randn(5, 8), torch.nn.Parameter(torch.randn(8, 3))
    for c in (None, torch.empty(5, 3)):
        with torch.autocast("cpu"):
            result = gemm(a, b, c)
        assert (result.dtype, result.requires_grad) == (FP32, False)
        assert_accurate(result, a, b)


@pytest.mark.parametrize("function", [gemm_persistent, gemm_descriptor_persistent])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.ones(5, 8).to(torch.int8)}, TypeError, "a has dtype int8; use one of"),
        ({"a": torch.ones(2, 5, 8)}, ValueError, r"a has shape \[2, 5, 8\]; pass a tensor of 2 dimensions"),
        ({"a": torch.ones(5, 7)}, ValueError, r"a has shape \[5, 7\] and b has shape \[8, 8\]"),
        ({"c": torch.ones(1, 8)}, ValueError, r"c has shape \[1, 8\]; pass a tensor of shape \[5, 8\]"),
        ({"out_dtype": FP16}, ValueError, r"out_dtype=torch\.float16 contradicts c"),
        ({"num_sms": -1}, ValueError, "num_sms=-1 is negative"),
    ],
)
def test_a_wrong_argument_is_named_before_c_is_written(function, change, error, message):
    arguments = {"a": torch.ones(5, 8), "b": torch.ones(8, 8), "c": torch.ones(5, 8), **change}
    with pytest.raises(error, match=message):
        function(**arguments)
    assert arguments["c"].eq(1).all()
