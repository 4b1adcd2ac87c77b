"""Two dense products that only a whole layer needs: one that gates a pair of weights, and one that differentiates.

torch has neither. So each returns None where our kernels would not run it, and the layer takes plain products and a
pass. The tensors are matrices of one dtype, and need no dispatcher.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.operands import DenseCall, Operands, describe
from tilewright.ops import programs, requests
from tilewright.planning import fusion
from tilewright.runtime import cache, history
from tilewright.runtime.launch import Buffer
from tilewright.spec.plan import Request
from tilewright.spec.problem import TMA_ALIGNMENT, Backward, Device, Gated

_FACTORS = (1.0, 0.0)
_UNUSED = (None,) * (Buffer.UPS - Buffer.PREACT - 1)


def gate_in_product(
    x: Tensor, gate: Tensor, up: Tensor, preact: Tensor | None, activation: str | Gated, request: Request
) -> Tensor | None:
    """`activation(x @ cat((gate, up)).T)`, with no copy. A `preact` matrix receives the activation's argument."""
    if gate.stride() != up.stride() or not (x.numel() and gate.numel()):
        return None
    shape = (len(x), len(gate))
    program = _program(
        DenseCall(x, gate.mT, None, None, None, preact, False, activation, shape, x.dtype, ups=up), request
    )
    if program is None:
        return None
    hidden = x.new_empty(shape)
    program((x, gate, None, None, hidden, preact, *_UNUSED, up), len(x), _FACTORS)
    return hidden


def can_stage(preact: Tensor) -> bool:
    """Whether a saved pre-activation lies as its new gradient will. A backward epilogue moves both through one slot."""
    return preact.is_contiguous() and preact.data_ptr() % TMA_ALIGNMENT == 0


def differentiate_in_product(
    grad: Tensor, weight: Tensor, preact: Tensor, activation: str | Gated, request: Request
) -> tuple[Tensor, Tensor] | None:
    """For the layer `activation(preact) @ weight.T` with the gradient `grad`: that of `preact`, and the activation."""
    if not can_stage(preact):
        return None
    shape, backward = (len(grad), weight.shape[1]), Backward(activation)
    program = _program(
        DenseCall(grad, weight, None, preact, None, preact, False, None, shape, grad.dtype, backward=backward), request
    )
    if program is None:
        return None
    grad_preact, hidden = preact.new_empty(preact.shape), preact.new_empty(shape)
    program((grad, weight, None, preact, hidden, grad_preact), len(grad), _FACTORS)
    return grad_preact, hidden


def _program(call: DenseCall, request: Request) -> Callable[..., None] | None:
    layouts = map(cache.layout_of, (call.a, call.b, call.preact_out, call.ups))
    options = (call.activation, call.backward, request, programs.allows_tf32(), requests.surroundings(call.a.device))
    key = (_program, *layouts, *options)
    return (cache.recall(key) or cache.remember(key, [_prepare(call, request)]))[0]


def _prepare(call: DenseCall, request: Request) -> Any:
    place = call.a.device
    device, request = requests.settle_on(place, request)
    if call.a.numel() and programs.runs_kernels(place):
        a, preact = (None if each is None else history.along(each, 0) for each in (call.a, call.preact_out))
        bare = DenseCall(*[None] * 6, *call[6:])._replace(shape=call.shape[1:], ups=None)  # type: ignore[arg-type, call-arg]
        history.note(_bind_ahead, bare, device, request, place, a, call.b, preact, call.ups)
    operands = _operands(call, device, request)
    return operands and programs.prepare(operands, device, request, place)


def _operands(call: DenseCall, device: Device, request: Request) -> Operands | None:
    operands = describe(call._replace(tf32=programs.uses_tf32(call.dtype, device)))
    is_slower = call.backward and not fusion.gains_by_differentiating(operands.problem, device, request)
    return None if is_slower else operands


def _bind_ahead(bare: DenseCall, device: Device, request: Request, place: torch.device, *tensors: Any) -> None:
    a, b, preact, ups = tensors
    call = bare._replace(a=a, b=b, c=bare.backward and preact, preact_out=preact, shape=(len(a), *bare.shape), ups=ups)
    if operands := _operands(call, device, request):
        programs.bind_ahead(operands, device, request, place)
