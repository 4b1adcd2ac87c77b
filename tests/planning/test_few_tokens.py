"""The rule between the expert layer's two paths."""

import pytest
import torch
from quantized import E4M3
from targets import BF16

from tilewright.planning.devices import CATALOG, CPU
from tilewright.planning.few_tokens import MOST_TOKENS, forced, takes_few_tokens_path

# Top-k, experts, H and I.
QWEN, MIXTRAL, TINY = (8, 128, 2048, 768), (2, 8, 4096, 14336), (2, 4, 32, 16)


def takes(tokens, layer=QWEN, *, dtype=BF16, device=CATALOG["h100"], sms=None, invariant=False, stored=lambda w: w):
    top_k, experts, size, width = layer
    shapes = (experts, 2 * width, size), (experts, size, width)
    weights = [stored(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes]
    return takes_few_tokens_path(tokens, top_k, weights, device, sms or device.sms, invariant)


@pytest.mark.parametrize(("layer", "most"), [(QWEN, 5), (MIXTRAL, 1), (TINY, MOST_TOKENS)])
def test_it_ends_where_experts_are_read_twice_too_often(layer, most):
    assert [tokens for tokens in range(100) if takes(tokens, layer)] == [*range(1, most + 1)]


def test_fp8_experts_are_cheaper_to_read_twice():
    assert takes(8, dtype=E4M3) and not takes(8)


def test_a_small_budget_favours_the_grouped_path():
    assert takes(1, sms=120) and not takes(1, sms=8)


@pytest.mark.parametrize(
    "stored", [lambda w: w.mT.contiguous().mT, lambda w: w[..., 1:-7], lambda w: w[..., :-1], lambda w: w[..., ::2]]
)
def test_weights_that_fill_no_vectors_take_it_only_by_force(stored):
    assert not takes(1, stored=stored)
    with forced("few_tokens"):
        assert takes(1, stored=stored)


def test_forcing_nests_and_ends():
    with forced("few_tokens"):
        assert takes(1000) and takes(1, device=CPU)
        with forced("grouped"):
            assert not takes(1)
        assert takes(1000)
    assert takes(1) and not takes(1000) and not takes(1, device=CPU)


def test_force_breaks_no_promise():
    with forced("few_tokens"):
        assert not takes(1, invariant=True)
        assert not takes(1, dtype=E4M3, device=CATALOG["a100"])
