"""The 4-bit formats of `tw.Quantized`, against their own libraries' decoders, and `tw.quantize` to them."""

import copy
import io
from dataclasses import replace

import pytest
import torch
from coded_weights import E4M3, KINDS, coded
from targets import BF16, FP16, FP32, short_name

import tilewright as tw
from tilewright.lowering import torch_four_bit
from tilewright.spec import four_bit

FORMATS = ["mxfp4", "nvfp4", "int4"]
ALL_BYTES = torch.arange(256, dtype=torch.uint8)


def test_mxfp4_is_what_transformers_decodes():
    library = pytest.importorskip("transformers.integrations.mxfp4")
    blocks = ALL_BYTES.view(16, 16).expand(2, 120, 16, 16).contiguous()
    scales = (torch.arange(2 * 120 * 16) % 250 + 2).view(2, 120, 16).to(torch.uint8)
    expected = library.convert_moe_packed_tensors(blocks, scales)
    assert torch.equal(tw.Quantized(blocks, scales, "mxfp4").mT.dequantize(BF16), expected)
    flat = tw.Quantized(blocks.flatten(2), scales.view(torch.float8_e8m0fnu), "mxfp4")
    assert torch.equal(flat.dequantize(BF16).mT, expected)


def test_the_ends_of_mxfp4_s_scales():
    ones, scales = torch.full((3, 16), 0x22, dtype=torch.uint8), torch.tensor([[0], [254], [255]], dtype=torch.uint8)
    least, greatest, last = tw.Quantized(ones, scales, "mxfp4").dequantize()[:, 0].tolist()
    assert (least, greatest) == (2.0**-127, 2.0**127) and last != last


def test_nvfp4_is_what_compressed_tensors_decodes():
    helpers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")
    values, scale = ALL_BYTES.expand(5, 256).contiguous(), (torch.rand(5, 32) * 448).to(E4M3)
    unscaled = helpers.unpack_fp4_from_uint8(values, 5, 512, FP32)
    found = tw.Quantized(values, scale, "nvfp4", global_scale=torch.tensor(0.25)).dequantize()
    assert torch.equal(found, unscaled * scale.float().repeat_interleave(16, 1) / 4)


@pytest.mark.parametrize("group", [32, 64, 128, 384])
def test_int4_is_what_compressed_tensors_packs(group):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    signed, scale = torch.randint(-8, 8, (6, 384), dtype=torch.int8), torch.rand(6, 384 // group)
    found = tw.Quantized(helpers.pack_to_int32(signed, 4), scale, "int4").dequantize()
    assert torch.equal(found, signed * scale.repeat_interleave(group, 1))


def words_of(codes, order=range(8)):
    """Along the last dimension. Nibble i of a word holds the code `order[i]` of its eight."""
    words = sum(codes[..., at::8].long() << 4 * place for place, at in enumerate(order))
    return (words - (words >> 31 << 32)).int()


def layer_of_groups(stack=()):
    """Codes of `[K, N]`, zero points and scales of `[K/32, N]`."""
    return torch.randint(16, (*stack, 96, 16)), torch.randint(16, (*stack, 3, 16)), torch.rand(*stack, 3, 16).half()


@pytest.mark.parametrize("stack", [(), (2,)], ids=["matrix", "stack"])
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_gptq(version, act_order, stack):
    codes, zeros, scales = layer_of_groups(stack)
    g_idx = (torch.rand(*stack, 96).argsort() if act_order else torch.arange(96).expand(*stack, 96)).int() // 32
    stored = words_of(codes.mT).mT, words_of((zeros - int(version == 1)) % 16), scales
    weight = tw.Quantized.from_gptq(*stored, g_idx, version=version)
    index = g_idx.long()[..., None].expand(codes.shape)
    assert torch.equal(weight.mT.dequantize(), (codes - zeros.gather(-2, index)) * scales.float().gather(-2, index))
    assert (weight.k_order is not None) == act_order


def test_awq():
    codes, zeros, scales = layer_of_groups()
    weight = tw.Quantized.from_awq(*(words_of(each, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes, zeros)), scales)
    expected = (codes - zeros.repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)
    assert torch.equal(weight.mT.dequantize(), expected)


def test_known_words_of_gptq_and_awq():
    def filled(word, *shape):
        return torch.full(shape, word, dtype=torch.int32)

    gptq = tw.Quantized.from_gptq(filled(0x76543210, 4, 8), filled(0x77777777, 1, 1), torch.ones(1, 8))
    assert gptq.zero_point is None and gptq.dequantize()[0, :8].tolist() == list(range(-8, 0))
    awq = tw.Quantized.from_awq(filled(0x75316420, 32, 1), filled(0, 1, 1), torch.ones(1, 8))
    assert awq.dequantize()[:, 0].tolist() == list(range(8))


@pytest.mark.newest
@pytest.mark.parametrize("kind", KINDS[:6])
def test_it_can_be_turned_moved_saved_and_unpacked(kind):
    weight, file = coded(kind, 2, 8, 64).mT, io.BytesIO()
    values, scale = weight
    assert values is weight.values and scale is weight.scale and weight.shape == (2, 64, 8)
    assert torch.equal(weight.mT.dequantize(), weight.dequantize().mT)
    assert weight.to("meta").dequantize().shape == weight.shape
    torch.save(weight, file)
    for restored in (torch.load(io.BytesIO(file.getvalue()), weights_only=True), copy.deepcopy(weight)):
        assert type(restored) is tw.Quantized and torch.equal(restored.dequantize(), weight.dequantize())


def all_values(weight):
    """For each element, all that its scale can stand for."""
    words = [
        torch.full_like(weight.values.view(torch.uint8), 17 * code).view(weight.values.dtype) for code in range(16)
    ]
    first = weight.format == "int4"  # it is symmetric
    return torch.stack([replace(weight, values=each).dequantize(torch.float64) for each in words[first:]])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=short_name)
@pytest.mark.parametrize("name", FORMATS)
def test_quantize_picks_the_nearest_value_under_a_tight_scale(name, dtype, monkeypatch):
    monkeypatch.setattr(torch_four_bit, "_ELEMENTS_AT_ONCE", 1000)
    x = (torch.randn(2, 256, 9) * torch.logspace(-1, 1, 9) * torch.tensor([1, 50])[:, None, None]).to(dtype).mT
    weight = tw.quantize(x, name)
    assert (weight.format, weight.shape) == (name, x.shape)
    candidates, error = all_values(weight), (weight.dequantize(torch.float64) - x).abs()
    assert (error <= (candidates - x).abs().amin(0) + 1e-6 * x.abs()).all()
    group = torch_four_bit.GROUPS[name]
    reach = candidates.amax(0)[..., ::group] / x.abs().unflatten(-1, (-1, group)).amax(-1)
    lowest, highest = {"mxfp4": (1, 2), "nvfp4": (0.93, 1.07), "int4": (0.99, 1.01)}[name]
    assert lowest <= reach.min() and reach.max() < highest


def test_ties_round_to_the_even_code():
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]]).repeat(1, 4)
    assert tw.quantize(-x, "mxfp4").dequantize()[0, :8].tolist() == [0, -1, -1, -2, -2, -4, -4, -6]


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_extremes_and_values_that_are_not_finite(name):
    x = torch.ones(4, 256, dtype=FP16)
    x[0], x[1, 0], x[2, 0], x[3] = 0, torch.inf, torch.nan, 2**15
    found = tw.quantize(x, name).dequantize()
    assert (found[0] == 0).all() and found[1:3, 0].isnan().all() and found[:, 128:].isfinite().all()
    assert torch.allclose(found[3], x[3].float(), rtol=1e-3)
    assert (tw.quantize(x[:1], name).dequantize() == 0).all() and tw.quantize(x[:0], name).shape == (0, 256)


MX, INT4, X = coded("mxfp4", 4, 64), coded("int4-zeros", 4, 64), torch.ones(4, 128)
GPTQ = torch.zeros(8, 8, dtype=torch.int32), torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (replace(MX, format="fp4").dequantize, "format='fp4' is unknown; use one of mxfp4, nvfp4, int4"),
        (replace(MX, format=None).dequantize, "has dtype uint8.*name the format of packed values"),
        (replace(MX, format="int4").dequantize, "values has dtype uint8, and format='int4' needs int32"),
        (replace(MX, scale=MX.scale.float()).dequantize, "needs uint8 or float8_e8m0fnu"),
        (replace(MX, scale=MX.scale[:, :1]).dequantize, r"scales of \[..., N, K/32\]"),
        (replace(MX, scale=MX.scale.mT).dequantize, r"\[4, 2, 16\] and Quantized.scale has shape \[2, 4\]"),
        (replace(MX, zero_point=MX.scale).dequantize, "zero_point is given, and format='mxfp4' has none"),
        (replace(INT4, scale=torch.ones(4, 4)).dequantize, r"K/32\] or .*K/64\] or .*K/128\] or \[..., N, 1\]"),
        (replace(INT4, values=INT4.values.mT.contiguous().mT).dequantize, "must be adjacent along K"),
        (replace(INT4, zero_point=INT4.zero_point.int()).dequantize, "zero_point has dtype int32; pass it in uint8"),
        (replace(INT4, zero_point=INT4.zero_point.mT).dequantize, r"pass shape \[4, 2\]"),
        (replace(coded("nvfp4", 4, 64), global_scale=torch.ones(3)).dequantize, r"global_scale has shape \[3\]"),
        (lambda: tw.Quantized.from_gptq(*GPTQ, version=3), "version=3 is unknown"),
        (lambda: tw.Quantized.from_gptq(GPTQ[0][:3], *GPTQ[1:]), r"pass those of 4-bit GPTQ: \[K/8, N\]"),
        (lambda: tw.Quantized.from_gptq(*GPTQ, torch.zeros(64).int()), "32 columns to each of the 2 groups"),
        (lambda: tw.Quantized.from_awq(*GPTQ), r"pass those of 4-bit AWQ: \[K, N/8\]"),
        (lambda: tw.quantize(X[:, :96], "int4"), "a K that 128 divides"),
        (lambda: tw.quantize(X[0], "nvfp4"), r"needs \[..., N, K\]"),
        (lambda: tw.quantize(X, "mxfp4", torch.int8), "leave dtype unset"),
        (lambda: tw.quantize(X, "mxfp4", backend="triton"), "leave backend unset"),
    ],
)
def test_a_wrong_one_is_refused_with_what_the_format_needs(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("order", [torch.arange(64) // 32, torch.arange(64) + 1], ids=["g_idx", "from one"])
def test_a_k_order_that_is_no_permutation_is_refused(order):
    with pytest.raises(ValueError, match=r"k_order has .* no permutation of 0 to 63; .*from_gptq"):
        replace(coded("int4", 8, 64), k_order=order.int())


def test_a_k_order_is_checked_only_when_it_is_given(monkeypatch):
    weight, x = coded("int4-order", 8, 64), torch.randn(3, 64, dtype=BF16, requires_grad=True)
    monkeypatch.setattr(four_bit, "check_order", lambda order: pytest.fail("a call would wait for the GPU"))
    for linear in (tw.linear, torch.compile(tw.linear, fullgraph=True, backend="aot_eager")):
        result = linear(x, weight)
        result.sum().backward()
        torch.testing.assert_close(result, x @ weight.dequantize(BF16).T)
