"""A wrong call raises ValueError or TypeError, and names the argument and its value."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import ones

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.ops.call_check import check
from tilewright.spec.call import Call, Epilogue, Operand
from tilewright.spec.plan import Request, Tile

SPLIT_PLAN = tw.Plan("triton", Tile(64, 64, 64), "split_k", 4, splits=4)

WRONG_CALLS = [
    ({"a": [[1.0]]}, TypeError, "a has type list"),
    ({"b": None}, TypeError, "b has type NoneType"),
    ({"b": np.ones((4, 6))}, TypeError, "b has type ndarray"),
    ({"bias": 1.0}, TypeError, "bias has type float"),
    ({"a": ones(3, 4).double(), "b": ones(4, 6).double()}, TypeError, "a has dtype float64"),
    ({"b": ones(4, 6).half()}, TypeError, "a has dtype float32 and b has float16"),
    ({"bias": ones(6).int()}, TypeError, "bias has dtype int32"),
    ({"c": ones(3, 6).bool()}, TypeError, "c has dtype bool"),
    ({"out": ones(3, 6).double()}, TypeError, "out has dtype float64"),
    ({"preact_out": ones(3, 6).long()}, TypeError, "preact_out has dtype int64"),
    ({"out_dtype": torch.int8}, TypeError, "out_dtype=torch.int8"),
    ({"out_dtype": "float32"}, TypeError, "out_dtype='float32'"),
    ({"out_dtype": torch.half, "out": ones(3, 6)}, ValueError, "out_dtype=torch.float16 contradicts out"),
    ({"a": ones(3, 4).to_sparse()}, TypeError, "a has layout torch.sparse_coo"),
    ({"b": ones(4, 6, device="meta")}, ValueError, "b is on meta and a is on cpu"),
    ({"bias": ones(6, device="meta")}, ValueError, "bias is on meta"),
    ({"a": ones(())}, ValueError, r"a has shape \[\]"),
    ({"b": ones(5, 6)}, ValueError, "K sizes, 4 and 5"),
    ({"b": ones(5)}, ValueError, "K sizes, 4 and 5"),
    ({"a": ones(2, 3, 4), "b": ones(5, 4, 6)}, ValueError, "2 and 5 do not broadcast"),
    ({"bias": ones(1, 6)}, ValueError, r"bias has shape \[1, 6\]"),
    ({"bias": ones(3), "activation": "swiglu"}, ValueError, r"bias has shape \[3\]; pass shape \[6\]"),
    ({"c": ones(2, 6)}, ValueError, r"c has shape \[2, 6\]"),
    ({"c": ones(1, 3, 6)}, ValueError, r"c has shape \[1, 3, 6\]"),
    ({"c": ones(3, 6), "activation": "geglu"}, ValueError, r"c has shape \[3, 6\].*\[3, 3\]"),
    ({"out": ones(6, 3)}, ValueError, r"out has shape \[6, 3\]"),
    ({"preact_out": ones(3, 3), "activation": "swiglu"}, ValueError, r"preact_out has shape \[3, 3\]"),
    ({"out": ones(6).expand(3, 6)}, ValueError, "out overlaps itself"),
    ({"preact_out": ones(16).as_strided((3, 6), (5, 1))}, ValueError, "preact_out overlaps itself"),
    ({"b": ones(4, 5), "activation": "swiglu"}, ValueError, "activation='swiglu'.*N = 5 is odd"),
    ({"b": ones(4), "activation": tw.Gated()}, ValueError, "N = 1 is odd"),
    ({"a": ones(1).expand(2**31, 4)}, ValueError, "count of 2147483648"),
    ({"a": ones(1).expand(2**16, 2**15, 4)}, ValueError, "count of 2147483648"),
    ({"a": ones(1).expand(2**16, 1, 3, 4), "b": ones(1).expand(2**15, 4, 6)}, ValueError, "count of 2147483648"),
    ({"activation": "tanh"}, ValueError, "activation='tanh' is unknown; use one of relu"),
    ({"activation": torch.relu}, TypeError, "activation=<built-in"),
    ({"activation": ["relu"]}, TypeError, r"activation=\['relu'\]"),
    ({"alpha": "2"}, TypeError, "alpha='2'"),
    ({"alpha": None}, TypeError, "alpha=None"),
    ({"alpha": 1j}, TypeError, "alpha=1j"),
    ({"alpha": ones(())}, TypeError, r"alpha=tensor\(1.\)"),
    ({"beta": ones(2), "c": ones(3, 6)}, TypeError, r"beta=tensor\(\[1., 1.\]\)"),
    ({"sms": -1}, ValueError, "sms=-1"),
    ({"sms": 2.5}, TypeError, "sms=2.5"),
    ({"sms": True}, TypeError, "sms=True"),
    ({"sms": {}}, TypeError, "sms={}"),
    ({"schedule": "streamk"}, ValueError, "schedule='streamk' is unknown"),
    ({"schedule": [1, 2]}, TypeError, r"schedule=\[1, 2\]"),
    ({"backend": "cublas"}, ValueError, "backend='cublas' is unknown"),
    ({"backend": None}, TypeError, "backend=None"),
    ({"batch_invariant": "yes"}, TypeError, "batch_invariant='yes'"),
    ({"schedule": "split_k", "batch_invariant": True}, ValueError, "split_k.*batch_invariant"),
    ({"schedule": SPLIT_PLAN, "batch_invariant": True}, ValueError, "split_k.*batch_invariant"),
    ({"schedule": SPLIT_PLAN, "backend": "torch"}, ValueError, "backend='torch' contradicts schedule"),
    ({"schedule": "stream_k", "backend": "torch"}, ValueError, "cannot run schedule='stream_k'"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), WRONG_CALLS, ids=[case[2] for case in WRONG_CALLS])
@pytest.mark.parametrize("route", ["eager", "operator", "explain"])
def test_wrong_call(route, arguments, error, message):
    a, b = ones(3, 4, requires_grad=route == "operator"), ones(4, 6)
    tw.matmul(a, b)  # a cached call of the same shape must not excuse the wrong one
    with pytest.raises(error, match=message):
        (tw.explain if route == "explain" else tw.matmul)(**{"a": a, "b": b} | arguments)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors_are_refused(layout):
    with pytest.raises(TypeError, match="a is a nested tensor"):
        tw.matmul(torch.nested.nested_tensor([ones(2, 4), ones(3, 4)], layout=layout), ones(4, 6))


def test_torch_does_not_keep_invariance_on_a_gpu():
    with torch._subclasses.FakeTensorMode():
        a = torch.empty(4, 4, device="cuda")
    with pytest.raises(ValueError, match="backend='torch' cannot keep to batch_invariant"):
        check(Call(Operand(a), Operand(a), request=Request(backend="torch", batch_invariant=True)))


def test_torch_keeps_no_budget_on_a_gpu_but_the_whole_card():
    a = ones(4, 4)
    with pytest.raises(ValueError, match="backend='torch' cannot keep to sms=131"):
        tw.explain(a, a, device="h100", backend="torch", sms=131)
    with tw.sm_budget(4), pytest.raises(ValueError, match="backend='torch' cannot keep to sms=4"):
        tw.explain(a, a, device="h100", backend="torch")
    assert tw.explain(a, a, device="h100", backend="torch", sms=132).backend == "torch"


def test_options_are_normalised():
    checked = check(Call(Operand(ones(2, 3, 4)), Operand(ones(4, 6)), Epilogue(activation="geglu"), Request(sms=0)))
    assert checked == ((2, 3, 3), torch.float32, (2, 3, 6), tw.Gated("gelu"), Request(), None)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_any_real_number_is_a_factor(requires_grad):
    a, b, c = torch.randn(3, 4, requires_grad=requires_grad), torch.randn(4, 6), torch.randn(3, 6)
    result = tw.matmul(a, b, c=c, alpha=np.float32(0.5), beta=Fraction(1, 4), sms=np.int64(2))
    assert_accurate(result, a, b, c=c, alpha=0.5, beta=0.25)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"activation": "swiglu"}, ValueError),
        ({"interleaved": 1}, TypeError),
        ({"limit": 0.0}, ValueError),
        ({"limit": "7"}, TypeError),
        ({"gate_scale": 0}, ValueError),
        ({"up_offset": float("nan")}, ValueError),
    ],
    ids=str,
)
def test_wrong_gated(arguments, error):
    with pytest.raises(error, match=f"{next(iter(arguments))}="):
        tw.Gated(**arguments)
