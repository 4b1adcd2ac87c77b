"""Everything between the product and memory, on every backend and under every schedule."""

import pytest
import torch
from targets import BF16, FP16, FP32, short_name

import tilewright as tw
from tilewright.spec.activation_table import ACTIVATIONS

pytestmark = pytest.mark.usefixtures("poisoned_memory")

M, N, K = 136, 144, 200
BESIDE_RELU = [name for name in ACTIVATIONS if name != "relu"]  # which has cases of its own

EPILOGUES = {
    "bias": lambda t: {"bias": t.randn(N)},
    "alpha, fp32 result": lambda t: {"alpha": -0.37, "out_dtype": FP32},
    "relu, fp32 bias": lambda t: {"activation": "relu", "bias": t.randn(N, dtype=FP32)},
    **{
        f"{name}, fp32 result": lambda t, name=name: {"activation": name, "alpha": 3, "out_dtype": FP32}
        for name in BESIDE_RELU
    },
    "residual": lambda t: {"c": t.randn(M, N)},
    "one row of c": lambda t: {"c": t.randn(N), "beta": -2.0},
    "one column of c": lambda t: {"c": t.randn(M, 1), "beta": 0.5},
    "one number for c": lambda t: {"c": t.randn()},
    "strided float64 bias and c, fp16 result": lambda t: {
        "bias": t.randn(2 * N + 1, dtype=torch.float64)[1::2],
        "c": t.randn(M, N, dtype=torch.float64, order="column"),
        "out_dtype": FP16,
    },
    "preact_out": lambda t: {"activation": "gelu", "bias": t.randn(N), "preact_out": t.nans(M, N)},
    "column-major fp32 preact_out": lambda t: {"preact_out": t.nans(N, M, dtype=FP32).mT},
}

SCHEDULE_CASES = [
    pytest.param((M, N, K), "data_parallel", 2, id="data_parallel"),
    pytest.param((264, 272, K), "stream_k", 2, id="stream_k on 2"),
    pytest.param((264, 272, K), "stream_k", 5, id="stream_k on 5"),
    pytest.param((16, 48, 1096), "stream_k", 5, id="stream_k of a long tile"),
    pytest.param((16, 48, 1096), "split_k", 6, id="split_k"),
]


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_features(target, epilogue):
    target.check(*target.operands(M, N, K), **EPILOGUES[epilogue](target))


@pytest.mark.parametrize(("size", "schedule", "sms"), SCHEDULE_CASES)
@pytest.mark.parametrize("activation", ["gelu_tanh", "swiglu"])
def test_every_feature_at_once_is_applied_once(target, activation, size, schedule, sms):
    m, n, _ = size
    out = target.randn(m, n // 2 if activation == "swiglu" else n)
    target.check(
        *target.operands(*size),
        bias=target.randn(n),
        activation=activation,
        c=out,
        alpha=1.5,
        beta=-0.75,
        out=out,
        preact_out=target.nans(m, n),
        schedule=schedule,
        sms=sms,
    )


@pytest.mark.parametrize(("size", "schedule", "sms"), SCHEDULE_CASES)
def test_accumulating_into_fp32(target, size, schedule, sms):
    out = target.randn(*size[:2], dtype=FP32)
    for _ in range(2):
        target.check(*target.operands(*size), c=out, out=out, schedule=schedule, sms=sms)


def test_c_may_be_another_view_of_exactly_out(target):
    out = target.randn(M, N)
    target.check(*target.operands(M, N, K), c=out.view(M, N), out=out)


def test_c_is_not_read_when_beta_is_zero(target):
    a, b = target.operands(M, N, K)
    target.check(a, b, c=target.randn(M, N), beta=2.0)
    c = target.nans(M, N)
    target.check(a, b, c=c, beta=0.0)
    target.check(a, b, c=c, beta=0, out=c)


def test_factors_may_change_between_calls(target):
    a, b = target.operands(M, N, K)
    c = target.randn(M, N)
    for alpha, beta in [(1.0, 1.0), (2.0, 1.0), (-3, 0.25), (0.0, 2), (1.0, 1.0)]:
        target.check(a, b, c=c, alpha=alpha, beta=beta)


def test_the_epilogue_runs_when_k_is_zero(target):
    options = {"bias": target.randn(48), "c": target.randn(16, 24), "preact_out": target.nans(16, 48)}
    target.check(*target.operands(16, 48, 0), activation="swiglu", **options)


def test_the_result_is_rounded_once(target):
    a, b = target.randn(M, K).zero_(), target.randn(K, N, order="column").fill_(1)
    a[:, 0], a[:, K - 1] = 256, 1  # 257 has no bf16 form
    c = torch.full((M, N), -256, dtype=BF16, device=target.device)
    assert torch.equal(target.matmul(a, b, c=c), torch.ones_like(c))


@pytest.mark.parametrize("activation", BESIDE_RELU)
def test_activations_survive_huge_arguments(target, activation):
    for alpha in (100.0, 1e20):
        target.check(*target.operands(M, N, K), activation=activation, alpha=alpha, out_dtype=FP32)


def test_relu_passes_nan_on(target):
    a, b = target.operands(M, N, K)
    a[3, 0] = torch.nan
    result = target.matmul(a, b, **EPILOGUES["relu, fp32 bias"](target))
    assert result[3].isnan().all()


CLAMPED = {"limit": 1.25, "gate_scale": 1.702, "up_offset": 1.0}


@pytest.mark.parametrize(
    ("activation", "m", "n", "b_order", "dtype"),
    [
        ("swiglu", M, 288, "column", BF16),
        ("swiglu", 5, 2 * 77, "column", BF16),
        ("geglu", M, 2 * 76, "row", BF16),
        ("geglu_tanh", 5, 2 * 77, "row", FP16),
        ("swiglu", 24, 2 * 21, "row", FP32),
        (tw.Gated("relu", interleaved=True), 5, 288, "row", BF16),
        (tw.Gated(interleaved=True, **CLAMPED), M, 2 * 77, "column", BF16),
        (tw.Gated("gelu", **CLAMPED), M, 2 * 77, "column", FP16),
    ],
    ids=short_name,
)
def test_gated_forms(target, activation, m, n, b_order, dtype):
    buffer = target.nans(m + 2, n // 2 + 8, dtype=dtype)
    out = buffer[1:-1, : n // 2]
    a, b = target.operands(m, n, K, dtype, ("row", b_order))
    options = {"bias": target.randn(n, dtype=dtype), "preact_out": target.nans(m, n, dtype=dtype)}
    target.check(a, b, activation=activation, out=out, **options)
    assert (~buffer.isnan()).sum() == out.numel()


def test_gated_constants_may_change_between_calls(target):
    a, b = target.operands(16, 48, K)
    for limit, gate_scale, up_offset in [(0.5, 2.0, 1.0), (1.5, -0.5, -2.0)]:
        target.check(a, b, activation=tw.Gated(limit=limit, gate_scale=gate_scale, up_offset=up_offset))


@pytest.mark.parametrize("c_shape", [(2, 3, 16, 24), (3, 1, 24), (2, 1, 16, 1)], ids=short_name)
@pytest.mark.parametrize("b_batch", [(), (3,)], ids=["shared b", "batched b"])
def test_epilogue_in_a_batch(target, b_batch, c_shape):
    a, b = target.randn(2, 3, 16, 40), target.randn(*b_batch, 40, 48, order="column")
    options = {"bias": target.randn(48), "c": target.randn(*c_shape), "preact_out": target.nans(2, 3, 16, 48)}
    target.check(a, b, activation="swiglu", **options)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((40,), (2, 40, 16)), ((2, 16, 40), (40,)), ((40,), (40,))], ids=short_name
)
def test_epilogue_with_vectors(target, a_shape, b_shape, batch_invariant):
    a, b = target.randn(*a_shape), target.randn(*b_shape)
    shape = (a @ b).shape
    bias = target.randn(b_shape[-1] if len(b_shape) > 1 else 1)
    target.check(a, b, bias=bias, c=target.randn(*shape), batch_invariant=batch_invariant)
