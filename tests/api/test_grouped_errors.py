"""A wrong grouped call raises ValueError or TypeError before anything is written, and names the argument."""

import numpy as np
import pytest
import torch
from torch import ones, tensor

import tilewright as tw
from tilewright.ops import aliasing

DEPTH = {"a": ones(4, 10), "b": ones(10, 6)}
COLUMNS = {"a": ones(3, 5, 4), "b": ones(4, 10)}
SLABS = {"a": ones(3, 5, 4)}
PIECES = [ones(2, 4), ones(3, 4), ones(5, 4)]

WRONG_CALLS = [
    ({"a": None}, TypeError, "a has type NoneType"),
    ({"b": np.ones((3, 4, 6))}, TypeError, "b has type ndarray"),
    ({"a": ones(4)}, ValueError, r"a has shape \[4\]"),
    ({"b": ones(1, 3, 4, 6)}, ValueError, r"b has shape \[1, 3, 4, 6\]"),
    ({"b": ones(3, 4, 6).half()}, TypeError, "a has dtype float32 and b has float16"),
    ({"b": ones(3, 5, 6)}, ValueError, "K sizes, 4 and 5"),
    ({"b": ones(2, 4, 6)}, ValueError, "b holds 2 weights for 3 groups"),
    ({"sizes": None, "weight_indices": [0, 1, 2]}, ValueError, "pass offs or sizes"),
    ({"offs": [2, 5, 10]}, ValueError, "offs and sizes"),
    ({"sizes": 3}, TypeError, "sizes has type int"),
    ({"sizes": [2, 3.0, 5]}, TypeError, r"sizes\[1\] has type float"),
    ({"sizes": [2, True, 5]}, TypeError, r"sizes\[1\] has type bool"),
    ({"sizes": [2, 3, tensor(5)]}, TypeError, r"sizes\[2\] has type Tensor"),
    ({"sizes": np.array([2.0, 3.0, 5.0])}, TypeError, r"sizes\[0\] has type float"),
    ({"sizes": ones(3)}, TypeError, "sizes has dtype float32"),
    ({"sizes": ones(1, 3).int()}, ValueError, r"sizes has shape \[1, 3\]"),
    ({"sizes": ones(3, device="meta").int()}, ValueError, "sizes is on meta"),
    ({"sizes": [2, -1, 5]}, ValueError, "group 1 a size of -1"),
    ({"sizes": tensor([2, 3, 6])}, ValueError, "ends group 2 at 11, past M = 10"),
    ({"sizes": [2, 2**70, 5]}, ValueError, "group 1"),
    ({"sizes": None, "offs": np.array([4, 3, 10])}, ValueError, r"offs\[1\]=3 gives group 1 a size of -1"),
    ({"sizes": None, "offs": (-1, 3, 10)}, ValueError, "group 0"),
    ({**DEPTH, "sizes": [2, 9, 0]}, ValueError, "group 1 at 11, past K = 10"),
    ({**COLUMNS, "sizes": [2, 9, 0]}, ValueError, "past N = 10"),
    ({**SLABS, "sizes": [5, 6, 0]}, ValueError, "group 1 at 6, past a slab's 5 rows"),
    ({**SLABS, "sizes": [5, 5]}, ValueError, "sizes has 2 entries and a has 3 slabs"),
    ({**SLABS, "sizes": None, "offs": [1, 2, 3]}, ValueError, "offs has no dimension to cut"),
    ({"sizes": [0] * 65537}, ValueError, "at most 65536"),
    ({"sizes": torch.zeros(65537).int(), "b": ones(4, 6).expand(65537, 4, 6)}, ValueError, "at most 65536"),
    ({"a": ones(1, 4).expand(2**31, 4)}, ValueError, r"below 2\*\*31"),
    ({"weight_indices": [0, 1]}, ValueError, "weight_indices has 2 entries for 3 groups"),
    ({"weight_indices": ones(3)}, TypeError, "weight_indices has dtype float32"),
    ({**DEPTH, "weight_indices": [0, 1, 2]}, ValueError, "weight_indices has no weights to choose from"),
    ({"bias": ones(2, 6)}, ValueError, r"pass shape \[6\] or \[3, 6\]"),
    ({"bias": ones(())}, ValueError, r"bias has shape \[\]"),
    ({"bias": [ones(6), ones(5), ones(6)]}, ValueError, r"bias\[1\] has shape \[5\]"),
    ({"bias": [ones(1, 6)] * 3}, ValueError, "list of vectors"),
    ({**COLUMNS, "bias": ones(10)}, ValueError, r"pass shape \[3, 5\]"),
    ({**COLUMNS, "activation": "swiglu"}, ValueError, "the groups cut the columns"),
    ({"b": ones(3, 4, 5), "activation": "swiglu"}, ValueError, "N = 5 is odd"),
    ({"c": ones(3, 10, 6)}, ValueError, r"c has shape \[3, 10, 6\]"),
    ({"out": ones(9, 6)}, ValueError, r"pass a tensor of shape \[10, 6\]"),
    ({"out": ones(3, 10, 6)}, ValueError, r"pass a tensor of shape \[10, 6\]"),
    ({"out": ones(1, 6).expand(10, 6)}, ValueError, "out overlaps itself"),
    ({"preact_out": ones(10, 3), "activation": "swiglu"}, ValueError, "preact_out has shape"),
    ({"schedule": "fastest"}, ValueError, "stream_k, dynamic"),
    ({"schedule": "dynamic", "backend": "torch"}, ValueError, "cannot run schedule='dynamic'"),
    ({"schedule": "split_k", "batch_invariant": True}, ValueError, "batch_invariant=True forbids"),
    ({"sms": 1.0}, TypeError, "sms=1.0"),
    ({"sms": [1]}, TypeError, r"sms=\[1\]"),
    ({"alpha": True}, TypeError, "alpha=True"),
    ({"a": []}, ValueError, "a is a list of 0"),
    ({"b": [ones(4, 6)] * 1025}, ValueError, "b is a list of 1025"),
    ({"a": [*PIECES[:2], None]}, TypeError, r"a\[2\] has type NoneType"),
    ({"a": [*PIECES[:2], ones(5, 4).half()]}, TypeError, r"a\[2\] has dtype float16 and a\[0\] has float32"),
    ({"a": [*PIECES[:2], ones(5, 4, device="meta")]}, ValueError, r"a\[2\] is on meta"),
    ({"a": [*PIECES[:2], ones(1, 5, 4)]}, ValueError, r"a\[2\] has shape \[1, 5, 4\]"),
    ({"a": [*PIECES[:2], ones(5, 3)]}, ValueError, "differ in their rows and columns"),
    ({"a": PIECES, "b": [ones(4, n) for n in (1, 2, 3)]}, ValueError, "only one of M, K and N"),
    ({"a": PIECES, "sizes": [2, 4, 4]}, ValueError, "sizes gives group 1 a size of 4, and a gives it 3"),
    ({"a": PIECES, "sizes": [2, 8]}, ValueError, "sizes has 2 groups and a has 3"),
    ({"a": PIECES, "out": [ones(m, 6) for m in (2, 5, 3)]}, ValueError, "out gives group 1 a size of 5"),
    ({"a": ones(11, 4), "out": [ones(m, 6) for m in (2, 3, 5)]}, ValueError, r"make up \[11, 6\]"),
    ({"out": [ones(2, 6), ones(3, 6), ones(1, 6).expand(5, 6)]}, ValueError, r"out\[2\] overlaps itself"),
]


def call(function, **changes):
    return function(**{"a": ones(10, 4), "b": ones(3, 4, 6), "sizes": [2, 3, 5], **changes})


def recorded(a, **arguments):
    """The path that autograd takes."""
    wants_gradient = isinstance(a, torch.Tensor) and "out" not in arguments
    return tw.grouped_matmul(a.detach().requires_grad_() if wants_gradient else a, **arguments)


@pytest.mark.parametrize(("changes", "error", "message"), WRONG_CALLS, ids=[case[2] for case in WRONG_CALLS])
def test_wrong_call(changes, error, message):
    call(tw.grouped_matmul, sms=1, alpha=1)  # a call that has passed must not vouch for one that looks like it
    for function in (tw.grouped_matmul, recorded, tw.explain):
        with pytest.raises(error, match=message):
            call(function, **changes)


def test_bad_sizes_leave_out_as_it_was():
    out = torch.zeros(10, 6)
    with pytest.raises(ValueError, match="group 2"):
        call(tw.grouped_matmul, sizes=[2, 3, 6], out=out)
    assert not out.any()


def test_pieces_refuse_sizes_from_the_device():
    a, b = [piece.to("meta") for piece in PIECES], ones(3, 4, 6, device="meta")
    with pytest.raises(ValueError, match="sizes lies on the device, but the pieces of a"):
        tw.grouped_matmul(a, b, sizes=ones(3, device="meta").int())


def test_an_output_may_overlap_nothing():
    buffer = torch.zeros(20, 4)
    square, sizes = ones(3, 4, 4), [2, 0, 8]

    def pieces(*starts):
        return [buffer[start : start + size] for start, size in zip(starts, sizes, strict=True)]

    for arguments, message in [
        ({"a": buffer[:10], "out": buffer[9:19]}, "out .* overlaps a "),
        ({"a": pieces(0, 2, 2), "out": buffer[9:19]}, r"out .* overlaps a\[2\]"),
        ({"a": buffer[9:19], "out": pieces(0, 2, 2)}, r"out\[2\] .* overlaps a "),
        ({"out": pieces(7, 0, 0)}, r"out\[2\] .* overlaps out\[0\]"),
        ({"out": pieces(0, 2, 2), "c": pieces(0, 3, 3)}, r"out\[2\] .* overlaps c\[2\]"),
        ({"out": pieces(0, 2, 2), "preact_out": buffer[9:19]}, r"out\[2\] .* overlaps preact_out"),
        ({"preact_out": buffer[:10], "b": [square[0], square[1], buffer[8:12]]}, r"preact_out .* overlaps b\[2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(tw.grouped_matmul, **{"b": square, "sizes": sizes, **arguments})
    assert not buffer.any()


def test_neighbours_in_one_buffer_do_not_overlap():
    buffer = torch.ones(5, 10)
    a, out = buffer[:, :4].split([2, 3]), buffer[:, 4:].split([2, 3])
    tw.grouped_matmul(a, ones(2, 4, 6), c=buffer[:, 4:].split([2, 3]), out=out)
    assert (buffer[:, 4:] == 5).all()


def test_matrices_that_lie_apart_need_no_exact_test(monkeypatch):
    monkeypatch.setattr(aliasing, "check_neighbours", None)
    a, b, out = ones(3, 300, 2, 2)
    tw.grouped_matmul(list(a), list(b), out=list(out))


def test_writing_counts_as_a_change_for_autograd():
    out = [torch.zeros(m, 6) for m in (2, 3, 5)]
    loss = (ones(3, 6, requires_grad=True) * out[1]).sum()
    call(tw.grouped_matmul, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_is_refused_when_a_gradient_is_needed():
    with pytest.raises(ValueError, match="b has requires_grad=True"):
        call(tw.grouped_matmul, b=[ones(4, 6), ones(4, 6, requires_grad=True), ones(4, 6)], out=ones(10, 6))


def test_transforms_are_refused():
    def function(a):
        return call(tw.grouped_matmul, a=a).sum()

    with pytest.raises(NotImplementedError, match="vmap"):
        torch.vmap(function)(ones(2, 10, 4))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(function, (ones(10, 4),), (ones(10, 4),))
