"""Every field of a `Call` is part of its key, so no call can be served by another's launches."""

import pytest
import torch
from targets import BF16, FP32

import tilewright as tw
from tilewright.ops.eager import key_of
from tilewright.spec.call import Call, Communication, Epilogue, Grouping, Operand
from tilewright.spec.plan import Request
from tilewright.storage import store


def matrix(*shape, dtype=BF16, offset=0, device="cpu"):
    return torch.empty(torch.Size(shape).numel() + offset, dtype=dtype, device=device)[offset:].view(shape)


def others(*shape, dtype=BF16):
    """Tensors that differ from `matrix(*shape)` in just one of shape, strides, dtype, alignment and device."""
    return [
        matrix(*shape[:-1], shape[-1] + 8, dtype=dtype),
        matrix(*shape[:-1], 2 * shape[-1], dtype=dtype)[..., ::2],
        matrix(*shape, dtype=torch.float16),
        matrix(*shape, dtype=dtype, offset=1),
        matrix(*shape, dtype=dtype, device="meta"),
    ]


A, B, SCALE, ENDS = matrix(16, 16), matrix(16, 16), matrix(16, 1, dtype=FP32), matrix(2, dtype=torch.int32)
BARE = Call(Operand(A), Operand(B))
FULL = Call(Operand(A, SCALE), Operand(B, SCALE), Epilogue(matrix(16), None, A), out=A, preact_out=A)
BASES = {
    "bare": BARE,
    "scaled": BARE._replace(a=FULL.a, b=FULL.b, epilogue=Epilogue(matrix(16))),
    "full": FULL,
    "grouped": FULL._replace(grouping=Grouping(ENDS, False, ENDS)),
    "collective": FULL._replace(communication=Communication("all_gather")),
}
CHANGES = {
    "a.values": [*others(16, 16), matrix(17, 16)],
    "a.scale": others(16, 1, dtype=FP32),
    "b.values": others(16, 16),
    "b.scale": others(16, 1, dtype=FP32),
    "b.transposed": [True],
    "epilogue.bias": others(16),
    "epilogue.activation": ["relu", "swiglu", tw.Gated("silu", limit=7.0), tw.Gated("silu", limit=6.0)],
    "epilogue.c": others(16, 16),
    "epilogue.alpha": [2.0],
    "epilogue.beta": [0.0],
    "epilogue.dtype": [FP32],
    "request.sms": [1, 1.0, True, 2],
    "request.schedule": ["stream_k", tw.Grid(1, 2)],
    "request.batch_invariant": [True, 0],
    "request.backend": ["triton"],
    "grouping.bounds": [None, [16], [8, 8], [8, 4, 4], *others(2, dtype=torch.int32)],
    "grouping.cumulative": [True],
    "grouping.weight_indices": [None, [0], [0, 1], *others(2, dtype=torch.int32)],
    "grouping.layout": ["depth"],
    "grouping.zero_spare": [False],
    "out": others(16, 16),
    "preact_out": others(16, 16),
    "fast_accum": [True, 0],
    "communication.collective": ["all_reduce"],
    "communication.method": ["fused"],
    "communication.dim": [1, False],
    "communication.gathered_size": [32],
    "communication.return_gathered": [True],
}
PARTS = {
    "a": Operand,
    "b": Operand,
    "epilogue": Epilogue,
    "request": Request,
    "grouping": Grouping,
    "communication": Communication,
}


def changed(call, path, value):
    outer, _, inner = path.partition(".")
    return call._replace(**{outer: getattr(call, outer)._replace(**{inner: value}) if inner else value})


def test_every_field_is_varied():
    paths = [f"{name}.{field}" for name, part in PARTS.items() for field in part._fields]
    paths += [name for name in Call._fields if name not in PARTS]
    assert set(paths) - set(CHANGES) == {"a.transposed"}  # only a weight is ever stored so


@pytest.mark.parametrize("path", CHANGES)
def test_each_value_of_a_field_has_a_key_of_its_own(path):
    bases = [call for call in BASES.values() if "." not in path or getattr(call, path.partition(".")[0])]
    assert bases
    for call in bases:
        calls = [call, *(changed(call, path, value) for value in CHANGES[path])]
        assert len({key_of(each)[0] for each in calls}) == len(calls)


@pytest.mark.parametrize("base", BASES)
def test_what_surrounds_a_call_is_in_its_key(base, request):
    call = changed(BASES[base], "a.values", matrix(16, 16, dtype=FP32))
    keys = [key_of(call)[0]]
    with tw.sm_budget(2):
        keys.append(key_of(call)[0])
    request.getfixturevalue("tf32")
    keys.append(key_of(call)[0])
    store.plan_afresh()
    keys.append(key_of(call)[0])
    assert len(set(keys)) == 4


@pytest.mark.parametrize("base", BASES)
def test_addresses_and_factors_are_not(base):
    call = changed(changed(BASES[base], "epilogue.alpha", 2.0), "epilogue.beta", 2.0)
    other = call._replace(epilogue=call.epilogue._replace(alpha=3.0, beta=3.0))
    assert key_of(changed(other, "b.values", matrix(16, 16))) == key_of(call)
