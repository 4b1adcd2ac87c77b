"""Our stand-ins for torch's kernels, at sizes that span several blocks, chunks and CTAs."""

import pytest
import torch
from moe_layers import GPT_OSS
from targets import BF16, FP16, FP32, short_name

import tilewright as tw
from tilewright.ops import group_gradients
from tilewright.ops.auxiliary import KernelPasses, TorchPasses
from tilewright.ops.registration import encode_grouping
from tilewright.spec.activation_table import ACTIVATIONS
from tilewright.spec.activations import activate
from tilewright.spec.call import Grouping

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    # The passes are the same kernels on both kernel backends.
    pytest.mark.parametrize("target", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True),
]

OURS, TORCH = KernelPasses(3), TorchPasses(False)
LAYOUTS = {
    "matrix": lambda make: make(136, 264),
    "odd": lambda make: make(71, 133)[1:, 1:],
    "transposed": lambda make: make(2, 136, 144).mT,
    "gaps": lambda make: make(70, 140)[:, ::2],
    "expanded": lambda make: make().expand(70, 72),
    "five dimensions": lambda make: make(2, 3, 2, 4, 8).permute(2, 1, 0, 4, 3)[:, :, :, 1:],
    "scalar": lambda make: make(),
    "empty": lambda make: make(3, 0, 8),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_casts_and_copies_are_torchs(target, layout):
    source = LAYOUTS[layout](lambda *shape: target.randn(*shape, dtype=FP32))
    torch.testing.assert_close(OURS.cast(source, BF16), source.to(BF16), rtol=0, atol=0, check_stride=True)
    assert OURS.contiguous(source).is_contiguous()
    assert torch.equal(OURS.contiguous(source), source)


def test_a_copy_keeps_all_64_bits_and_stays_inside_its_target(target):
    source = torch.randint(2**62, (5, 7), device=target.device)
    whole = source.new_zeros(7, 9)
    OURS.copy_into(whole[1:6, 1:8], source)
    assert torch.equal(whole, torch.nn.functional.pad(source, (1, 1, 1, 1)))


def test_flatten_copies_only_if_it_must(target):
    source = target.randn(4, 1, 6, 8)
    assert OURS.flatten(source[..., :4], 0, -2).data_ptr() == source.data_ptr()
    assert torch.equal(OURS.flatten(source[:, :, :4], 0, -2), source[:, :, :4].flatten(0, -2))


def test_full(target):
    assert OURS.full(target.randn(), (130, 8), FP16, 1.0).eq(1).all()


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((2100, 136), [0]),
        ((2, 600, 8), [0, 1]),
        ((136, 136), [1]),
        ((3, 136, 8), [0]),
        ((3, 2, 40, 8), [0, 2]),
        ((9, 1100), [0, 1]),
        ((0, 8), [0]),
        ((8, 8), []),
    ],
    ids=lambda value: short_name(tuple(value)),
)
def test_a_sum_is_rounded_once(target, shape, dims):
    """fp32 holds these sums exactly, and bf16 does not."""
    source = torch.randint(100, shape, device=target.device).to(BF16)
    assert torch.equal(OURS.sum(source, dims, BF16, -0.5), TORCH.sum(source, dims, BF16, -0.5))


def test_the_bits_of_a_sum_ignore_the_budget(target):
    source = target.randn(2100, 136)
    first, *others = (KernelPasses(sms).sum(source, [0], FP32, 1.0) for sms in (None, 1, 5))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, tw.Gated("gelu"), GPT_OSS], ids=str)
def test_the_gradient_of_an_activation(target, activation):
    preact = target.randn(40, 528, dtype=FP32).mul_(4)
    exact = preact.double().requires_grad_()
    result = activate(exact, activation)
    grad = target.randn(*result.shape)
    (expected,) = torch.autograd.grad(result, exact, grad.double())
    torch.testing.assert_close(OURS.preact_gradient(grad, preact, activation).double(), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(OURS.activate(preact, activation).double(), result, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("activation", ["gelu", tw.Gated("silu"), GPT_OSS], ids=str)
def test_one_pass_also_gives_the_activation_and_the_gradient_of_the_bias(target, activation):
    preact = target.randn(150, 528, dtype=FP32).mul_(4)
    arguments = (torch.randn_like(activate(preact, activation)), preact, activation, True, FP32)
    found = OURS.differentiate(*arguments)
    torch.testing.assert_close(found, TORCH.differentiate(*arguments), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found, KernelPasses(None).differentiate(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "bounds", "cumulative", "indices"),
    [
        ((40,), [9, -3, 2**62, 7], True, [3, 0, 3, 1]),
        ((40,), [-(2**63), 6, 2**63 - 1, 2**63 - 1], False, [2**32, 1, 0, 1]),
        ((2100,), [0, 1, 3] * 500, False, [2, -1, 0, 4, 1] * 300),
        ((4, 10), [-1, 6, 2**40, 11], False, None),
        ((4, 10), None, False, [1, 7, 0, 1]),
        ((0,), [0, 0], False, [0, 0]),
        ((5,), [], False, []),
    ],
    ids=["bad offs", "bad sizes", "many", "masked slabs", "indexed slabs", "no rows", "no groups"],
)
def test_rows_are_sorted_as_torch_sorts_them(target, shape, bounds, cumulative, indices):
    bounds, indices = (None if each is None else target.integers(each, torch.int64) for each in (bounds, indices))
    grouping, a, grad = Grouping(bounds, cumulative, indices), target.randn(*shape, 8), target.randn(*shape, 16)
    pieces = list(a.tensor_split(2) if a.dim() == 2 else a)
    *found, ours = group_gradients.sort_by_weight(KernelPasses(2), pieces, grad, grouping, 4)
    *expected, torchs = group_gradients.sort_by_weight(TORCH, pieces, grad, grouping, 4)
    assert ours.bounds.tolist() == torchs.bounds.tolist()
    assert all(torch.equal(x[: ours.bounds[-1]], y[: ours.bounds[-1]]) for x, y in zip(found, expected, strict=True))


@pytest.mark.newest
def test_the_operators_agree_with_their_fakes(target):
    x, operators = target.randn(8, 16, order="column"), torch.ops.tilewright
    for operator, arguments in (
        (operators.convert, (x, FP32, False)),
        (operators.convert, (x, BF16, True)),
        (operators.copy_into, (torch.zeros_like(x), x)),
        (operators.full, (x, [8, 8], FP16, 1.0)),
        (operators.scaled_sum, (x, [1], BF16, 2.0)),
        (operators.activation_pass, (x, None, "relu", None, True, None)),
        (operators.activation_pass, (x, x, "relu", None, False, FP32)),
        (operators.join, ([x, None], [11, 16], "rows", [8, 3])),
        (operators.sort_rows, ([x], x, 2, *encode_grouping(Grouping([3, 5], False, [1, 0])))),
    ):
        torch.library.opcheck(operator, (*arguments, 3), test_utils=("test_schema", "test_faketensor"))
