"""Quantise the weights, tokens and gradients of FP8 training, on tensors or placeholders, and as operators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from tilewright.lowering.orientations import Orientations, Strips, TorchQuantizer, Wanted, new_orientations
from tilewright.ops.auxiliary import preact_gradient
from tilewright.ops.gradients import is_column_major
from tilewright.ops.programs import launcher_beside_products, run_lowered
from tilewright.ops.registration import (
    ACTIVATION,
    REQUEST,
    decode_activation,
    decode_request,
    define,
    encode_activation,
    encode_request,
)
from tilewright.spec.plan import Request
from tilewright.spec.problem import Gated
from tilewright.spec.quantized import Quantized

if TYPE_CHECKING:
    from tilewright.lowering.orientation_kernels import KernelQuantizer


def quantizer_for(like: Tensor, request: Request) -> KernelQuantizer | TorchQuantizer:
    """Our kernels where the products run on ours. It raises if the request cannot be met."""
    launcher = launcher_beside_products(like, request)
    if launcher is None:
        return TorchQuantizer()
    # This imports Triton, which the torch backend does without.
    from tilewright.lowering.orientation_kernels import KernelQuantizer

    return KernelQuantizer(launcher)


def of_weight(weight: Tensor, wanted: Wanted, request: Request | None) -> Orientations:
    """A matrix or a stack, in blocks of 128×128. With no request, the tensors are only allocated."""
    if is_column_major(weight):  # square blocks are the same either way, so it is read as it lies
        turned = _of_weight_as_it_lies(weight.mT, (wanted[1], wanted[0]), request)
        return Orientations(*turned.columns, *turned.rows)
    return _of_weight_as_it_lies(weight, wanted, request)


def _of_weight_as_it_lies(weight: Tensor, wanted: Wanted, request: Request | None) -> Orientations:
    target = new_orientations(weight, weight.shape, wanted, square=True)
    if request is not None:
        quantizer_for(weight, request).fill(target, weight, True)
    return target


def of_rows(
    source: Tensor, wanted: Wanted, request: Request, strips: Strips | None = None, gathers: bool = False
) -> Orientations:
    """A matrix, in blocks of 1×128. With `gathers` it holds tokens, and each sorted row is its token's."""
    height = source.shape[0] if strips is None else strips.routing.slots.shape[0]
    target = new_orientations(source, (height, source.shape[1]), wanted, strips=strips)
    quantizer_for(source, request).fill(target, source, False, strips, gathers)
    return target


def nothing(like: Tensor) -> Quantized:
    """What an operator returns for an orientation that it does not make."""
    return new_orientations(like, (0, 0), (False, False)).columns


def _of_gradient(
    grad: Tensor, preact: Tensor | None, wanted: Wanted, keeps_wide: bool, activation: Any, request: Request
) -> tuple[Tensor, ...]:
    if preact is None:
        return *of_rows(grad, wanted, request), grad.new_empty(0)
    quantizer: Any = quantizer_for(grad, request)
    wide = preact.new_empty(preact.shape)
    if isinstance(quantizer, TorchQuantizer):  # in fp32, to round once as the kernels do
        wide.copy_(preact_gradient(grad, preact.float(), activation, request.batch_invariant))
    else:
        quantizer.differentiate(wide, grad, preact, activation)
    return *of_rows(wide, wanted, request), wide if keeps_wide else wide.new_empty(0)


def quantize_gradient(
    grad: Tensor,
    preact: Tensor | None,
    wanted: Wanted,
    keeps_wide: bool,
    activation: str | Gated | None,
    request: Request,
) -> tuple[Orientations, Tensor]:
    """`of_rows` for a backward pass. With `preact`, the gradient is first taken through its activation.

    With `keeps_wide`, the second result is the gradient that was quantised.
    """
    settings = (*encode_activation(activation), *encode_request(request))
    *quantized, wide = _quantize_gradient(grad, preact, *wanted, keeps_wide, *settings)
    return Orientations(*quantized), grad if preact is None else wide


def _run(grad: Tensor, preact: Tensor | None, rows: bool, columns: bool, keeps_wide: bool, *settings: Any) -> Any:
    decoded = ((rows, columns), keeps_wide, decode_activation(*settings[:2]), decode_request(*settings[2:]))
    return run_lowered(_of_gradient, (grad, preact), decoded, by_token=(0, 1))


def _run_fake(grad: Tensor, preact: Tensor | None, rows: bool, columns: bool, keeps_wide: bool, *_: Any) -> Any:
    like = grad if preact is None else preact
    wide = like.new_empty(like.shape if keeps_wide and preact is not None else 0)
    return *new_orientations(like, like.shape, (rows, columns)), wide


_quantize_gradient = define(
    "quantize_gradient(Tensor grad, Tensor? preact, bool rows, bool columns, bool keeps_wide, "
    f"{ACTIVATION}, {REQUEST}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run,
    _run_fake,
)
