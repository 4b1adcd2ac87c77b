"""The passes of `GroupedLinear`. They are written out, as its weights' gradients may bypass autograd or come later."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import tilewright as tw
from tilewright.ops.checks import check_tensor
from tilewright.spec.problem import INPUT_DTYPES

Gradients = list[Tensor | None]
_ALIGNED_WIDTH = 8
"""One column of ones would do, but TMA could not address it."""


class LayerCall(NamedTuple):
    """One forward call of `GroupedLinear`, as its backward pass needs it."""

    weights: Sequence[Tensor]
    """The parameters themselves. What autograd hands back may lack their attributes."""
    biases: Sequence[Tensor]
    """Empty if none is added."""
    sizes: list[int] | Tensor
    out: Tensor | None
    dgrad_out: Tensor | None
    into_main_grad: bool
    is_first_microbatch: bool
    postponed: deque[Callable[[], None]] | None
    """Where the parameters' gradients wait for `backward_dw`, if they do."""
    sms: int | None
    """The budget round the forward pass, which may have ended before the backward pass."""


class GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LayerCall, x: Tensor, *parameters: Tensor) -> Tensor:
        """Run the product. `parameters` repeats the call's weights and biases, for autograd to see."""
        weights = [weight.to(x.dtype) for weight in call.weights]
        # An alias, so that the caller's buffer stays out of the graph and can be passed again.
        y = x.new_empty(len(x), len(weights[0])) if call.out is None else call.out.detach()
        tw.grouped_matmul(x, [weight.mT for weight in weights], sizes=call.sizes, bias=call.biases or None, out=y)

        _, needs_x, *needs_parameters = ctx.needs_input_grad
        ctx.call = call._replace(out=None)
        ctx.save_for_backward(
            call.sizes if isinstance(call.sizes, Tensor) else None,  # so that autograd notices if they are overwritten
            x if any(needs_parameters[: len(weights)]) else None,
            *(weights if needs_x else ()),
        )
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, (_, x, *weights) = ctx.call, ctx.saved_tensors
        main_grads = _main_grads(call.weights) if call.into_main_grad and x is not None else None
        grad_x = None
        if weights:
            grad_x = grad.new_empty(len(grad), weights[0].shape[1]) if call.dgrad_out is None else call.dgrad_out
            tw.grouped_matmul(grad, weights, sizes=call.sizes, out=grad_x, sms=call.sms)

        if call.postponed is None:
            grads = _parameter_gradients(call, x, grad, main_grads)
        else:
            grads = [None] * (len(call.weights) + len(call.biases))
            if any(ctx.needs_input_grad[2:]):
                call.postponed.append(_for_later(call, x, grad, main_grads))
        if main_grads is not None:
            grads[: len(call.weights)] = _placeholders(call.weights)
        return None, grad_x, *grads


def _parameter_gradients(call: LayerCall, x: Tensor | None, grad: Tensor, main_grads: list[Tensor] | None) -> Gradients:
    """The weights' and then the biases' gradients; None for those that are not needed, or went into `main_grads`."""
    first = call.weights[0]
    of_weights: Sequence[Tensor | None] = [None] * len(call.weights)
    of_biases: Sequence[Tensor | None] = [None] * len(call.biases)
    if x is not None and main_grads is not None:
        addends = None if call.is_first_microbatch else _addends(call.weights, main_grads)
        tw.grouped_matmul(grad.mT, x, sizes=call.sizes, c=addends, out=main_grads, sms=call.sms)
    elif x is not None:
        stack = first.new_empty(len(call.weights), *first.shape)
        of_weights = tw.grouped_matmul(grad.mT, x, sizes=call.sizes, out=stack, sms=call.sms).unbind()
    if any(bias.requires_grad for bias in call.biases):
        of_biases = column_sums(grad, call.sizes, call.biases[0].dtype, call.sms)
    return [*of_weights, *of_biases]


def _addends(weights: Sequence[Tensor], main_grads: list[Tensor]) -> list[Tensor] | None:
    """What the product adds to. It adds to all outputs or to none, so if only some are overwritten, it clears those."""
    trained = [pair for pair in zip(weights, main_grads, strict=True) if pair[0].requires_grad]
    overwritten = [buffer for weight, buffer in trained if getattr(weight, "overwrite_main_grad", False)]
    if overwritten and len(overwritten) == len(trained):
        return None
    for buffer in overwritten:
        buffer.zero_()
    return main_grads


def _for_later(call: LayerCall, x: Tensor | None, grad: Tensor, main_grads: list[Tensor] | None) -> Callable[[], None]:
    """The work for `backward_dw`. It compares its tensors' versions, as autograd has stopped watching them by then."""
    reads = {"inp": x, "m_splits": call.sizes, "the result's gradient": grad}
    watched = [(name, tensor, tensor._version) for name, tensor in reads.items() if isinstance(tensor, Tensor)]

    def run() -> None:
        for name, tensor, version in watched:
            if tensor._version != version:
                raise RuntimeError(
                    f"{name} was changed in place after the backward pass, or another view of its buffer was, so that "
                    "pass's gradients are lost; call backward_dw() before the change, or use a buffer for each pass"
                )
        _accumulate_gradients(call, x, grad, main_grads)

    return run


@torch.no_grad()
def _accumulate_gradients(call: LayerCall, x: Tensor | None, grad: Tensor, main_grads: list[Tensor] | None) -> None:
    """Add the parameters' gradients to their `grad`, as autograd would have."""
    gradients = _parameter_gradients(call, x, grad, main_grads)
    for parameter, gradient in zip((*call.weights, *call.biases), gradients, strict=True):
        if gradient is not None and parameter.requires_grad:
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


def _main_grads(weights: Sequence[Any]) -> list[Tensor]:
    """Each weight's `main_grad`, looked for only now, as Megatron's FSDP allocates it just before the backward pass."""
    buffers = {}
    for group, weight in enumerate(weights):
        if not weight.requires_grad:
            continue
        if hasattr(weight, "__fsdp_param__"):
            weight.main_grad = weight.get_main_grad()
        name, buffer = f"weight{group}.main_grad", getattr(weight, "main_grad", None)
        if buffer is None:
            raise ValueError(f"fuse_wgrad_accumulation=True, but {name} is not set; set it to zeros like the weight")
        check_tensor(name, buffer, INPUT_DTYPES, weight, "the weight")
        if buffer.shape != weight.shape:
            raise ValueError(f"{name} has shape {list(buffer.shape)}; give it the weight's, {list(weight.shape)}")
        buffers[group] = buffer
    # The product covers every group, so a frozen weight's gradient needs somewhere to go.
    like = next(iter(buffers.values()))
    return [buffers[group] if group in buffers else torch.empty_like(like) for group in range(len(weights))]


def _placeholders(weights: Sequence[Any]) -> Gradients:
    """Dummy gradients. Megatron's hooks expect one beside `main_grad`, and drop it unread unless `zero_out_wgrad`."""
    shared = functools.cache(lambda: torch.zeros_like(weights[0]))
    placeholders: Gradients = [None] * len(weights)
    for group, weight in enumerate(weights):
        if weight.requires_grad and hasattr(weight, "grad_added_to_main_grad"):
            weight.grad_added_to_main_grad = True
            is_read = getattr(weight, "zero_out_wgrad", False)
            # Autograd takes over an alias, where it would copy a tensor that something else refers to.
            placeholders[group] = torch.zeros_like(weight) if is_read else shared().detach()
    return placeholders


def column_sums(
    grads: Tensor | Sequence[Tensor], sizes: list[int] | Tensor, dtype: torch.dtype, sms: int | None = None
) -> list[Tensor]:
    """Sum each group's rows, by a product with ones: one launch for all groups, whose sizes may stay on the GPU."""
    if isinstance(grads, Tensor):
        like, ones = grads, grads.new_ones(len(grads), _ALIGNED_WIDTH).mT
    else:
        like, ones = grads[0], grads[0].new_ones(sum(sizes), _ALIGNED_WIDTH).mT.split(list(sizes), 1)
    sums = like.new_empty(len(sizes), _ALIGNED_WIDTH, like.shape[1], dtype=dtype)
    tw.grouped_matmul(ones, grads, sizes=sizes, out=sums, sms=sms)
    return list(sums[:, 0].contiguous())
