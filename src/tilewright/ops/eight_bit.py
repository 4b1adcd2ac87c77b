"""The checks that only 8-bit operands need. Like the others, they read metadata only."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.spec.problem import MAX_INT8_DEPTH, Scaling, dtype_name
from tilewright.spec.scaling import Scales, arranged, arranged_in_groups, matrix_shapes

_NAMES = ("scale_a", "scale_b")
_MOST_RAGGED_DEPTH = 2**30
"""Each group of K is padded to whole blocks, and the total must stay within 32 bits."""


def check_given(scales: Scales, a: Tensor) -> None:
    """All but the shapes."""
    if not isinstance(scales.fast_accum, bool):
        raise TypeError(f"fast_accum={scales.fast_accum!r} is not a bool; pass True or False")
    if scales.a is None and scales.b is None:
        return
    if a.dtype.itemsize != 1:
        raise TypeError(
            f"scale_a and scale_b dequantise 8-bit operands, and a has dtype {dtype_name(a.dtype)}; "
            "use alpha, or quantise the operands with tw.quantize"
        )
    for name, scale in zip(_NAMES, scales[:2], strict=True):
        if scale is None:
            raise ValueError(f"{name}=None, but the other operand has a scale; pass a tensor that holds one 1.0")
        if not isinstance(scale, Tensor):
            is_list = isinstance(scale, (list, tuple))
            cure = "join its members with torch.stack or torch.cat" if is_list else "make one with torch.tensor"
            raise TypeError(f"{name} has type {type(scale).__name__}, and must be one float32 tensor; {cure}")
        if scale.dtype != torch.float32:
            raise TypeError(f"{name} has dtype {dtype_name(scale.dtype)}; pass {name}.float()")
        if scale.is_nested or scale.layout != torch.strided:
            raise TypeError(f"{name} is nested or sparse; pass a dense tensor")
        if scale.device != a.device:
            raise ValueError(f"{name} is on {scale.device} and a is on {a.device}; move them to one device with .to()")


def check_depth(a: Tensor, depth: int, is_ragged: bool = False) -> None:
    if a.dtype == torch.int8 and depth > MAX_INT8_DEPTH:
        raise ValueError(
            f"a has dtype int8 and K = {depth}, so a sum could overflow int32; split K into {MAX_INT8_DEPTH} or less"
        )
    if is_ragged and a.dtype.itemsize == 1 and depth > _MOST_RAGGED_DEPTH:
        raise ValueError(f"a has 8 bits and a ragged K of {depth}; split the call, so that K is at most 2**30")


def check_dense(scales: Scales, dtype: torch.dtype, a_shape: Sequence[int], b_shape: Sequence[int]) -> None:
    if scales.given:
        matrices = (1, a_shape[0]) if len(a_shape) == 1 else a_shape, (b_shape[0], 1) if len(b_shape) == 1 else b_shape
        found = arranged(scales, len(a_shape), len(b_shape))
        for name, given, each, shape in zip(_NAMES, scales[:2], found[:2], matrices, strict=True):
            _check_shape(name, given.shape, each.shape, shape, dtype)


def check_in_groups(
    scales: Scales, dtype: torch.dtype, a_shape: Sequence[int], b_shape: Sequence[int], groups: int
) -> None:
    if scales.given:
        cuts_k = len(a_shape) == len(b_shape) == 2
        found = arranged_in_groups(scales, a_shape, b_shape, groups)
        for name, given, each, shape in zip(_NAMES, scales[:2], found[:2], (a_shape, b_shape), strict=True):
            _check_shape(name, given.shape, each.shape, (groups, *shape) if cuts_k else shape, dtype, cuts_k)


def check_weight_scale(name: str, scale: Sequence[int], weight: Sequence[int]) -> None:
    """For FP8 weights of shape `[..., N, K]`, and scales that lie as they do."""
    _check_shape(name, scale, scale, weight, torch.float8_e4m3fn)


def refuse_derivatives(named: Iterable[tuple[str, Tensor | None]]) -> None:
    cure = "dequantise the operands to train through them"
    if forward_ad._current_level >= 0 or (
        not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active()
    ):
        raise NotImplementedError(f"an 8-bit product runs under no transform of torch.func, nor forward mode; {cure}")
    for name, tensor in named if torch.is_grad_enabled() else ():
        if tensor is not None and tensor.requires_grad:
            raise ValueError(
                f"{name} has requires_grad=True, but an 8-bit product has no gradient; "
                f"call under torch.no_grad(), pass {name}.detach(), or {cure}"
            )


def _check_shape(
    name: str,
    given: Sequence[int],
    found: Sequence[int],
    operand: Sequence[int],
    dtype: torch.dtype,
    cuts_k: bool = False,
) -> None:
    """`found` is the shape once arranged. Where groups cut K, `operand` leads with their number."""
    order = -1 if name == "scale_b" else 1
    (lines, depth), batch = tuple(operand[-2:])[::order], tuple(operand[:-2])
    shapes = matrix_shapes(lines, depth)
    if dtype == torch.int8:
        shapes = {"tensor": shapes["tensor"], "row": shapes["row"]}

    leading, matrix = tuple(found[:-2]), tuple(found[-2:])

    def fits(matrix: tuple[int, ...]) -> bool:
        rows, blocks = matrix[::order]
        if cuts_k and dtype != torch.int8 and blocks > 1:
            fewest = shapes["1x128"][1]
            # Each group may add a partial block. With no such limit, a [G, M] of row scales could pass for blocks.
            if any(size != 1 for size in leading) or not fewest <= blocks <= fewest + batch[0]:
                return False
            blocks = fewest
        return any(rows == each[0] and blocks == each[1] for each in shapes.values())

    spare = len(batch) - len(leading)
    if spare >= 0 and all(size == 1 or size == full for size, full in zip(leading, batch[spare:], strict=True)):
        if fits(matrix):
            return
        if len(given) == len(found) and fits(matrix[::-1]):
            raise ValueError(f"{_refusal(name, given, shapes, batch, order, cuts_k)}. {name}.mT would fit")
    raise ValueError(_refusal(name, given, shapes, batch, order, cuts_k))


def _refusal(
    name: str,
    given: Sequence[int],
    shapes: dict[Scaling, tuple[int, int]],
    batch: Sequence[int],
    order: int,
    cuts_k: bool,
) -> str:
    line = "row" if order == 1 else "column"
    uses = {
        "tensor": "the tensor",
        "row": f"each {line}",
        "1x128": f"128 of K in each {line}",
        "128x128": "128×128 blocks",
    }
    accepted = [
        f"{[*(() if cuts_k and 'x' in scaling else batch), *shape[::order]]} for {uses[scaling]}"
        for scaling, shape in shapes.items()
    ]
    has_restarts = cuts_k and len(shapes) > 2
    more = f", with up to {batch[0]} more blocks along K as they restart at each group" if has_restarts else ""
    return f"{name} has shape {list(given)}, which fits no scaling; pass {', '.join(accepted)}{more}"
