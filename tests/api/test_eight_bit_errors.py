"""What an 8-bit product refuses, and the scale shapes that lie next to a refusal."""

import re

import pytest
import torch
from quantized import BLOCKS, E4M3, INT8, joined_along_k, operands, quantized
from targets import BF16, FP32

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.runtime import cache

ONE = torch.ones(())
INTEGERS = {"a": torch.ones(20, 384, dtype=INT8), "b": torch.ones(384, 256, dtype=INT8)}
UNSCALED = {"scale_a": None, "scale_b": None}
SHARED = torch.ones(20, 256)


def dense(**changes):
    a, b = torch.ones(20, 384).to(E4M3), torch.ones(384, 256).to(E4M3)
    return {"a": a, "b": b, "scale_a": ONE, "scale_b": ONE} | changes


def ragged_rows(**changes):
    arguments = dense(sizes=[5, 15]) | changes
    return arguments | {"b": arguments["b"].expand(2, -1, -1)}


def ragged_depth(**changes):
    return dense(sizes=[1, 383]) | changes


def multiply(arguments):
    return (tw.grouped_matmul if "sizes" in arguments else tw.matmul)(**arguments)


@pytest.mark.parametrize("form", [dense, ragged_rows])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scale_b": None}, ValueError, "scale_b=None, but the other operand has a scale"),
        ({"scale_a": 0.5}, TypeError, "scale_a has type float, and must be one float32 tensor; make one"),
        ({"scale_b": [ONE, ONE]}, TypeError, "join its members with torch.stack"),
        ({"scale_a": ONE.to(BF16)}, TypeError, "scale_a has dtype bfloat16; pass scale_a.float()"),
        ({"scale_b": ONE.to("meta")}, ValueError, "scale_b is on meta and a is on cpu"),
        ({"fast_accum": 0}, TypeError, "fast_accum=0 is not a bool"),
        ({"a": torch.ones(20, 384)}, TypeError, "convert one with tw.quantize"),
        ({"a": INTEGERS["a"]}, TypeError, "a has dtype int8 and b has float8_e4m3fn"),
        ({"a": torch.ones(20, 384), "b": torch.ones(384, 256)}, TypeError, "use alpha, or quantise"),
        ({"out_dtype": E4M3}, TypeError, "out_dtype=torch.float8_e4m3fn is not supported"),
        (
            {"scale_a": torch.ones(20, 2)},
            ValueError,
            "scale_a has shape [20, 2], which fits no scaling; pass [1, 1] for the tensor, [20, 1] for each row, "
            "[20, 3] for 128 of K in each row, [1, 3] for 128×128 blocks",
        ),
        ({"scale_a": torch.ones(3, 20)}, ValueError, "scale_a.mT would fit"),
        ({**INTEGERS, "scale_a": torch.ones(20, 3)}, ValueError, "fits no scaling"),
        ({**INTEGERS, "out_dtype": torch.int32}, TypeError, "out_dtype=torch.int32 is not supported"),
        ({**INTEGERS, **UNSCALED, "alpha": 2.0}, ValueError, "alpha cannot apply to int32 sums"),
        ({**INTEGERS, **UNSCALED, "activation": "relu"}, ValueError, "activation cannot apply to int32 sums"),
        ({"out": SHARED, "scale_a": SHARED[:, :1]}, ValueError, "overlaps scale_a"),
    ],
)
def test_wrong_arguments(form, changes, error, message):
    multiply(form())  # a prepared call must not let the wrong one through
    with pytest.raises(error, match=re.escape(message)):
        multiply(form(**changes))


def test_int8_sums_that_could_overflow():
    line = torch.ones(1, dtype=INT8).expand(2**17)
    with pytest.raises(ValueError, match="K = 131072, so a sum could overflow int32"):
        tw.matmul(line, line)


@pytest.mark.parametrize("shape", [(2, 256), (2, 256, 4)], ids=["row scales in a matrix", "blocks in a stack"])
def test_a_ragged_k_takes_no_other_scales_for_blocks(shape):
    with pytest.raises(ValueError, match=r"fits no scaling.*up to 2 more blocks"):
        multiply(ragged_depth(a=torch.ones(256, 384).to(E4M3), scale_a=torch.ones(shape)))


@pytest.mark.parametrize("function", [tw.grouped_matmul, tw.explain])
@pytest.mark.parametrize("as_lists", [False, True])
def test_too_few_blocks_for_the_groups_of_k(function, as_lists):
    arguments = ragged_depth(scale_a=torch.ones(20, 3))
    if as_lists:
        sizes = arguments.pop("sizes")
        arguments |= {"a": arguments["a"].split(sizes, 1), "b": arguments["b"].split(sizes)}
    with pytest.raises(ValueError, match="scale_a has 3 blocks along K, and the groups need 4"):
        function(**arguments)


@pytest.mark.parametrize("target", ["torch"], indirect=True)
def test_listed_groups_of_k_may_be_equally_long(target):
    a, b = (joined_along_k([quantized(target, n, 144, scaling="1x128") for _ in range(2)]) for n in (20, 16))
    result = target.grouped_matmul(a.values.split(144, 1), b.values.mT.split(144), scale_a=a.scale, scale_b=b.scale.mT)
    assert_grouped_accurate(torch.stack(result), a.meant, b.meant.mT, sizes=[144, 144])


def test_a_vector_takes_the_scales_that_quantize_gives_it(target):
    a, b = operands(target, 1, 1, 272, BLOCKS)
    result = target.matmul(a.values[0], b.values[:, 0], scale_a=a.scale[0], scale_b=b.scale[:, 0])
    assert_accurate(result, a.meant[0], b.meant[:, 0])


@pytest.mark.parametrize("target", ["simulator", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
def test_one_prepared_call_serves_other_batches_of_rows(target):
    cache.forget()
    for batch, m in ((20, 1), (3, 7), (1, 32)):
        a, b = operands(target, m, 16, 144, BLOCKS, batches=((batch,), ()))
        assert_accurate(target.matmul(a.values, b.values, scale_a=a.scale, scale_b=b.scale), a.meant, b.meant)
    assert len(cache.own.entries) == 1


def test_a_card_without_fp8():
    assert "has no FP8 tensor cores" in str(tw.explain(**dense(), device="a100"))
    with pytest.raises(ValueError, match=r"only torch can run FP8 on .*A100.*batch_invariant"):
        tw.explain(**dense(), device="a100", batch_invariant=True)


@pytest.mark.parametrize("form", [dense, ragged_rows])
@pytest.mark.parametrize("name", ["a", "b", "scale_a", "scale_b", "bias", "c"])
def test_a_gradient_is_refused(form, name):
    arguments = form(bias=torch.ones(256), c=torch.ones(20, 256))
    arguments[name] = arguments[name].clone().requires_grad_()
    with pytest.raises(ValueError, match=f"^{name} has requires_grad=True, but an 8-bit product has no gradient"):
        multiply(arguments)
    with torch.no_grad():
        assert multiply(arguments)[0, 0] == 386


@pytest.mark.parametrize("form", [dense, ragged_rows])
def test_transforms_are_refused(form):
    arguments = form()
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(lambda scale: multiply(arguments | {"scale_a": scale}))(torch.ones(2))


@pytest.mark.parametrize("form", [dense, ragged_rows])
@pytest.mark.newest
def test_torch_compile_gives_the_same_bits(form):
    arguments = form(scale_a=torch.rand(20, 3), out_dtype=FP32)
    assert torch.equal(torch.compile(multiply, backend="eager", fullgraph=True)(arguments), multiply(arguments))


@pytest.mark.newest
def test_torch_compile_refuses_a_gradient():
    compiled = torch.compile(lambda arguments: tw.matmul(**arguments), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="scale_a has requires_grad=True"):  # Dynamo wraps our error in its own
        compiled(dense(scale_a=ONE.clone().requires_grad_()))
