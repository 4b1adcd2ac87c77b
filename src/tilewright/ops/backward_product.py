"""A dense product whose epilogue differentiates the activation that came before a layer."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from tilewright.lowering.operands import DenseCall, describe
from tilewright.ops import programs, requests
from tilewright.planning import fusion
from tilewright.runtime import cache
from tilewright.spec.plan import Request
from tilewright.spec.problem import TMA_ALIGNMENT, Backward, Gated


def can_stage(preact: Tensor) -> bool:
    """Whether a saved pre-activation lies as its new gradient will. A backward epilogue moves both through one slot."""
    return preact.is_contiguous() and preact.data_ptr() % TMA_ALIGNMENT == 0


def differentiate_in_product(
    grad: Tensor, weight: Tensor, preact: Tensor, activation: str | Gated, request: Request
) -> tuple[Tensor, Tensor] | None:
    """For the layer `activation(preact) @ weight.T` with the gradient `grad`: that of `preact`, and the activation.

    None if a plain product and a pass would be faster. The tensors are matrices of one dtype, and need no dispatcher.
    """
    if not can_stage(preact):
        return None
    key = (Backward, *map(cache.layout_of, (grad, weight)), activation, request, requests.surroundings(grad.device))
    (program,) = cache.recall(key) or cache.remember(key, [_prepare(grad, weight, preact, activation, request)])
    if program is None:
        return None
    grad_preact, hidden = preact.new_empty(preact.shape), preact.new_empty(len(grad), weight.shape[1])
    program((grad, weight, None, preact, hidden, grad_preact), len(grad), (1.0, 0.0))
    return grad_preact, hidden


def _prepare(
    grad: Tensor, weight: Tensor, preact: Tensor, activation: str | Gated, request: Request
) -> Callable[..., None] | None:
    device, request = requests.settle_on(grad.device, request)
    result = ((len(grad), weight.shape[1]), grad.dtype)
    call = DenseCall(grad, weight, None, preact, None, preact, False, None, *result, backward=Backward(activation))
    operands = describe(call)
    if not fusion.gains_by_differentiating(operands.problem, device, request):
        return None
    return programs.prepare(operands, device, request, grad.device)
