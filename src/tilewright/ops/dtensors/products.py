"""A dense or grouped `Call` on DTensors. An activation and `c` wait for any sum over the ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops.checks import check_activation
from tilewright.ops.dtensors.sharding import ANY, Sharding, broadcast, is_dtensor, leading_letters
from tilewright.ops.group_bounds import count_of
from tilewright.spec.activations import activate
from tilewright.spec.call import Call, Grouping
from tilewright.spec.problem import Gated


class _Letters(NamedTuple):
    a: str
    b: str
    """Of the operand, not of a weight that is stored the other way round."""
    bias: str
    result: str
    whole: str = ""


def product(call: Call, run: Callable[[Call], Tensor]) -> Tensor:
    """Run a product of DTensors, by passing `run` the call on this rank's shards."""
    _refuse_what_is_not_sharded(call)
    (a, scale_a, _), (b, scale_b, is_transposed), (bias, _, c, _, beta, _) = call[:3]
    activation = check_activation(call.epilogue.activation)
    is_gated, c = isinstance(activation, Gated), None if beta == 0 else c
    letters = _dense_letters(call) if call.grouping is None else _grouped_letters(call, call.grouping)
    of_scale_a, in_blocks_a = _scale_letters(scale_a, a, letters.a, False, "m")
    of_scale_b, in_blocks_b = _scale_letters(scale_b, b, letters.b, is_transposed, "n")
    of_c = broadcast(c, letters.result[:-1] + ANY if is_gated else letters.result)
    sharding = Sharding(
        {
            "b": (b, letters.b[::-1] if is_transposed and b.dim() == 2 else letters.b),
            "a": (a, letters.a),
            "bias": (bias, letters.bias),
            "c": (c, of_c),
            "scale_a": (scale_a, of_scale_a),
            "scale_b": (scale_b, of_scale_b),
        },
        letters.whole + in_blocks_a + in_blocks_b,
        even="w",
    )
    sharding.check_sum("k", call.request.batch_invariant)
    waits = sharding.ranks_along("kwn" if is_gated else "kw") > 1
    epilogue = call.epilogue._replace(
        bias=sharding.once(sharding.local("bias"), "k"),
        activation=None if waits else activation,
        c=None if waits else sharding.local("c"),
    )
    local = call._replace(
        a=call.a._replace(values=sharding.local("a"), scale=sharding.local("scale_a")),
        b=call.b._replace(values=sharding.local("b"), scale=sharding.local("scale_b")),
        epilogue=epilogue,
        grouping=call.grouping and _local_grouping(call.grouping, sharding, b),
    )
    result = sharding.result(run(local), letters.result)
    if not waits or (activation is None and c is None):
        return result
    return finished(result, letters.result, activation, c, of_c, beta)


def finished(total: Tensor, letters: str, activation: str | Gated | None, c: Any, of_c: str, beta: float) -> Tensor:
    """Sum a result over the ranks, activate it and add `c`. If `c` is sharded, the sum is a reduce-scatter."""
    whole = letters[-1:] if isinstance(activation, Gated) else ""
    sharding = Sharding({"the result": (total, letters), "c": (c, of_c)}, whole)
    local = activate(sharding.local("the result").float(), activation)
    if c is not None:
        local = torch.add(local, sharding.local("c").float(), alpha=beta)
    return sharding.result(local.to(total.dtype), letters)


def _refuse_what_is_not_sharded(call: Call) -> None:
    for name, argument in zip(call.matrices._fields, call.matrices, strict=True):
        if argument is not None and name in ("out", "preact_out"):
            raise ValueError(f"{name} cannot be used with DTensors; leave it unset, or call to_local() on all tensors")
        if (argument is not None or name in ("a", "b")) and not isinstance(argument, Tensor):
            raise TypeError(f"{name} has type {type(argument).__name__}, beside a DTensor; pass one DTensor for it")


def _dense_letters(call: Call) -> _Letters:
    a, b = call.a.values, call.b.values
    batch = leading_letters(max(a.dim(), b.dim()) - 2)
    # A batch dimension of one entry may broadcast, so it is kept whole.
    of_a = broadcast(a, batch + "mk")[:-2] + ("mk" if a.dim() > 1 else "k")
    of_b = broadcast(b, batch + "kn")[:-2] + ("kn" if b.dim() > 1 else "k")
    if call.b.transposed and b.dim() > 2:
        raise ValueError(f"weight is a DTensor of shape {list(b.shape)}; pass a matrix, or use tw.matmul for a stack")
    return _Letters(of_a, of_b, "n" if b.dim() > 1 else ANY, batch + "m" * (a.dim() > 1) + "n" * (b.dim() > 1))


def _grouped_letters(call: Call, grouping: Grouping) -> _Letters:
    """The letters of a grouped product. What its groups cut stays whole, and ragged rows sum over the weights, `w`."""
    a, b, bias = call.matrices[:3]
    if a.dim() == 2 and b.dim() == 3:
        letters = _Letters("mk", "wkn", "wn", "mn", "m" if grouping.weight_indices is None else "mw")
    elif a.dim() == 2:
        letters = _Letters("mk", "kn", ".n", ".mn", "k")
    elif b.dim() == 2:
        letters = _Letters(".mk", "kn", ".m", "mn", "n")
    elif grouping.bounds is None and grouping.weight_indices is None:
        letters = _Letters("gmk", "gkn", "gn", "gmn")
    else:
        letters = _Letters("..k", ".kn", ".n", "..n")
    if call.a.scale is not None or call.b.scale is not None:  # their shapes say too little of what they belong to
        letters = letters._replace(whole="gwmnk")
    return letters._replace(bias=letters.bias[1:]) if bias is not None and bias.dim() == 1 else letters


def _scale_letters(scale: Any, operand: Tensor, letters: str, is_transposed: bool, own: str) -> tuple[str, str]:
    """The letters of a scale, and those of the operand that it has in blocks, which shards might cut."""
    if not isinstance(scale, Tensor):
        return "", ""
    shape = operand.shape[::-1] if is_transposed else operand.shape
    if scale.numel() == 1:
        return ANY * scale.dim(), ""
    if scale.dim() == 1 and own in letters and scale.shape[0] == shape[letters.index(own)]:
        return own, ""
    if scale.dim() != operand.dim():
        return ANY * scale.dim(), letters
    dims = list(zip(scale.shape, shape, letters, strict=True))
    in_blocks = "".join(letter for size, full, letter in dims if size not in (1, full))
    return "".join(letter if size == full else ANY for size, full, letter in dims), in_blocks


def _local_grouping(grouping: Grouping, sharding: Sharding, b: Tensor) -> Grouping:
    """This rank's grouping: all the bounds, and indices that name no weight for the groups of other ranks."""
    bounds, indices = [each.full_tensor() if is_dtensor(each) else each for each in grouping.vectors]  # type: ignore[union-attr]
    if (ranks := sharding.ranks_along("w")) > 1 and bounds is not None:
        if count_of(bounds) != b.shape[0]:
            raise ValueError(
                f"{grouping.bounds_name} has {count_of(bounds)} entries and b has shape {list(b.shape)}; pass one for "
                "each weight of all the ranks"
            )
        first = sharding.position_along("w") * (b.shape[0] // ranks)
        indices = torch.arange(-first, b.shape[0] - first, device=b.device)
    return grouping._replace(bounds=bounds, weight_indices=indices)
