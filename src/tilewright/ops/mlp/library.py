"""The dense layer's forward and backward passes, and the operator through which autograd and `torch.compile` see them.

The first product computes the activation. The backward pass computes it again beside its gradient, so only `x` and the
pre-activation are kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops import eager, operators
from tilewright.ops.auxiliary import KernelPasses, Passes, passes_for, passes_for_backward
from tilewright.ops.bypass import is_tracked
from tilewright.ops.gradients import DenseProducts, TensorMeta, meta_of, sum_to
from tilewright.ops.layer_products import differentiate_in_product, gate_in_product
from tilewright.ops.registration import (
    ACTIVATION,
    REQUEST,
    Gradient,
    decode_activation,
    decode_request,
    define,
    encode_activation,
    encode_request,
    for_backward,
    needed_gradients,
)
from tilewright.ops.repeats import Multiply
from tilewright.spec.call import Call, Epilogue, Operand, pack
from tilewright.spec.plan import Request
from tilewright.spec.problem import Gated


class Layer(NamedTuple):
    """A call's tensors, or something for each. Unless the weights are a pair, `gate` is all of `gate_up`."""

    x: Any
    gate: Any
    up: Any
    down: Any
    gate_bias: Any
    up_bias: Any
    down_bias: Any
    c: Any

    @property
    def preact_width(self) -> int:
        return self.gate.shape[0] * (1 if self.up is None else 2)

    @property
    def before_activation(self) -> tuple[Any, ...]:
        return self.x, self.gate, self.up, self.gate_bias, self.up_bias


_TENSORS = len(Layer._fields)


def forward(
    layer: Layer, preact: Tensor | None, activation: str | Gated, request: Request, multiply: Multiply
) -> Tensor:
    """The result. A `preact` matrix receives the activation's argument."""
    x, gate, up, down, gate_bias, _, down_bias, c = layer
    if up is not None:
        hidden = _hidden_of_pair(layer, preact, activation, request, multiply)
    else:
        kept = preact if preact is None or x.dim() == 2 else preact.view(*x.shape[:-1], preact.shape[1])
        hidden = multiply(_call(x, gate, True, request, gate_bias, activation, preact_out=kept))
    return multiply(_call(hidden, down, True, request, down_bias, c=c))


def _hidden_of_pair(
    layer: Layer, preact: Tensor | None, activation: str | Gated, request: Request, multiply: Multiply
) -> Tensor:
    """By one product if it can. Otherwise each weight fills its half of the pre-activation, and a pass gates them."""
    x, width = layer.x, layer.gate.shape[0]
    passes = passes_for(x, request, fuses=True)
    tokens, hidden = _by_token(passes, x), None
    if layer.gate_bias is None:
        hidden = gate_in_product(tokens, layer.gate, layer.up, preact, activation, request)
    if hidden is None:
        preact = _new_preact(layer) if preact is None else preact
        multiply(_call(tokens, layer.gate, True, request, layer.gate_bias, out=preact[:, :width]))
        multiply(_call(tokens, layer.up, True, request, layer.up_bias, out=preact[:, width:]))
        hidden = passes.activate(preact, activation)
    return hidden if x.dim() == 2 else hidden.view(*x.shape[:-1], width)


def infer(layer: Layer, activation: str | Gated, request: Request) -> tuple[Tensor, Callable[[Layer], Tensor]]:
    """The result where nothing watches, and a function that repeats the call with no checks and no look-ups."""
    entries = []

    def noting(call: Call) -> Tensor:
        entries.append(eager.prepare(call))
        return eager.run(call)

    def repeat(layer: Layer) -> Tensor:
        remaining = iter(entries)

        def multiply(call: Call) -> Tensor:
            prepared, rows = next(remaining)
            return prepared.runner(prepared, call, rows)

        return forward(layer, None, activation, request, multiply)

    return forward(layer, None, activation, request, noting), repeat


def record(layer: Layer, activation: str | Gated, request: Request) -> Tensor:
    """The result, where autograd or the dispatcher must see the call."""
    keeps_preact = is_tracked(*layer.before_activation, layer.down)
    return _mlp(*layer, keeps_preact, *encode_activation(activation), *encode_request(request))[0]


def backward(
    layer: Layer, preact: Tensor | None, grad: Tensor, metas: Layer, activation: str | Gated, request: Request
) -> Layer:
    """The gradients for which there are `metas`. In grad mode they can be differentiated again."""
    passes, found = passes_for_backward(grad, request), {}
    products = DenseProducts(operators.multiply, passes, 1.0, request)
    found["c"] = metas.c and sum_to(passes, grad, metas.c)
    grad = _by_token(passes, grad)
    if metas.down_bias:
        found["down_bias"] = sum_to(passes_for_backward(grad, request, fuses=True), grad, metas.down_bias)
    reaches_preact = any(metas.before_activation)
    if reaches_preact or metas.down:
        # The saved pre-activation has no history, so a second derivative needs it computed again.
        if preact is None or torch.is_grad_enabled():
            preact = _preact_with_history(layer, passes, request)
        if reaches_preact:
            of_bias = metas.gate_bias or metas.up_bias
            wanted = (metas.down is not None, of_bias and of_bias.dtype)
            grad_preact, hidden, grad_bias = _activation_gradients(
                grad, layer.down, preact, activation, *wanted, request
            )
        else:
            hidden = passes_for_backward(grad, request, fuses=True).activate(preact, activation)
        found["down"] = products.of(hidden, None, True, grad, None, metas.down)[1]
        del hidden
        if reaches_preact:
            found |= _first_gradients(layer, grad_preact, grad_bias, metas, products)
    return Layer._make(map(found.get, Layer._fields))


def _activation_gradients(
    grad: Tensor,
    down: Tensor,
    preact: Tensor,
    activation: str | Gated,
    wants_hidden: bool,
    bias_dtype: torch.dtype | None,
    request: Request,
) -> tuple[Tensor, Any, Any]:
    """From the result's gradient: the pre-activation's, the hidden rows if they are wanted, and the bias's gradient."""
    passes = passes_for_backward(grad, request, fuses=True)
    if isinstance(passes, KernelPasses):  # only torch's pass has a history
        settings = (*encode_activation(activation), *encode_request(request))
        grad_preact, hidden, grad_bias = _through_activation(grad, down, preact, wants_hidden, bias_dtype, *settings)
        return grad_preact, hidden if wants_hidden else None, bias_dtype and grad_bias
    grad_hidden = operators.multiply(_call(grad, down, False, request))
    return passes.differentiate(grad_hidden, preact, activation, wants_hidden, bias_dtype)


def _run_through_activation(
    grad: Tensor, down: Tensor, preact: Tensor, wants_hidden: bool, bias_dtype: torch.dtype | None, *settings: Any
) -> tuple[Tensor, ...]:
    """By a product's epilogue, or else by a pass. The two round differently, so `wants_hidden` has no say in it.

    The choice reads addresses and the number of rows, so a compiled graph must leave it to each call.
    """
    activation, request = _decode(settings)
    passes = passes_for(grad, request, fuses=True)
    found: Any
    grad_bias: Any
    if found := differentiate_in_product(grad, down, preact, activation, request):
        grad_bias = bias_dtype and passes.sum(found[0], [0], bias_dtype, 1.0).view(-1)
    else:
        grad_hidden = eager.run(_call(grad, down, False, request))
        *found, grad_bias = passes.differentiate(grad_hidden, preact, activation, wants_hidden, bias_dtype)
    hidden = found[1] if wants_hidden else preact.new_empty(0, down.shape[1])
    return found[0], hidden, preact.new_empty(0) if grad_bias is None else grad_bias


def _through_activation_fake(
    grad: Tensor, down: Tensor, preact: Tensor, wants_hidden: bool, bias_dtype: torch.dtype | None, *_: Any
) -> tuple[Tensor, ...]:
    grad_bias = preact.new_empty(preact.shape[1] if bias_dtype else 0, dtype=bias_dtype)
    hidden = preact.new_empty(grad.shape[0] if wants_hidden else 0, down.shape[1])
    return preact.new_empty(preact.shape), hidden, grad_bias


def _first_gradients(
    layer: Layer, grad: Tensor, grad_bias: Any, metas: Layer, products: DenseProducts
) -> dict[str, Tensor | None]:
    """Those before the activation, from the pre-activation's. The second of a pair adds to the gradient of `x`."""
    found: dict[str, Any] = {}
    names, grad_x = ("gate",) if layer.up is None else ("gate", "up"), None
    tokens = _by_token(products.passes, layer.x) if metas.gate or metas.up else None
    for index, name in enumerate(names):
        weight = getattr(layer, name)
        columns = (-1, index * weight.shape[0], weight.shape[0])
        if metas.x:
            grad_x = operators.multiply(_call(grad.narrow(*columns), weight, False, products.request, c=grad_x))
        found[name] = products.of(tokens, None, True, grad.narrow(*columns), None, getattr(metas, name))[1]
        found[f"{name}_bias"] = getattr(metas, f"{name}_bias") and grad_bias.narrow(*columns)
    return found | {"x": None if grad_x is None else grad_x.view(layer.x.shape)}


def _preact_with_history(layer: Layer, passes: Passes, request: Request) -> Tensor:
    tokens, weights = _by_token(passes, layer.x), ((layer.gate, layer.gate_bias), (layer.up, layer.up_bias))
    parts = [operators.multiply(_call(tokens, each, True, request, bias)) for each, bias in weights if each is not None]
    return parts[0] if layer.up is None else torch.cat(parts, 1)


def _by_token(passes: Passes, tensor: Tensor) -> Tensor:
    """`[..., n]` as a matrix."""
    return tensor.unsqueeze(0) if tensor.dim() == 1 else passes.flatten(tensor, 0, -2)


def _new_preact(layer: Layer) -> Tensor:
    return layer.x.new_empty(math.prod(layer.x.shape[:-1]), layer.preact_width)


def _call(
    a: Tensor,
    b: Tensor,
    is_transposed: bool,
    request: Request,
    bias: Tensor | None = None,
    activation: str | Gated | None = None,
    c: Tensor | None = None,
    out: Tensor | None = None,
    preact_out: Tensor | None = None,
) -> Call:
    operands = pack(Operand, (a, None, False)), pack(Operand, (b, None, is_transposed))
    epilogue = pack(Epilogue, (bias, activation, c, 1.0, 1.0, None))
    return pack(Call, (*operands, epilogue, request, None, out, preact_out, False, None))


def _decode(settings: Sequence[Any]) -> tuple[str | Gated, Request]:
    return decode_activation(*settings[:2]), decode_request(*settings[2:])


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    layer, (keeps_preact, *settings) = Layer._make(arguments[:_TENSORS]), arguments[_TENSORS:]
    preact = _new_preact(layer) if keeps_preact else None
    return forward(layer, preact, *_decode(settings), eager.run), layer.x.new_empty(0) if preact is None else preact


def _run_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    layer = Layer._make(arguments[:_TENSORS])
    result = layer.x.new_empty(*layer.x.shape[:-1], layer.down.shape[0])
    return result, _new_preact(layer) if arguments[_TENSORS] else layer.x.new_empty(0)


def _multiply_adds(*arguments: Any) -> Any:
    layer = Layer._make(arguments[:_TENSORS])
    return layer.x.numel() * layer.preact_width + math.prod(layer.x.shape[:-1]) * layer.down.numel()


def _save(ctx: Any, arguments: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    layer, (keeps_preact, *settings) = Layer._make(arguments[:_TENSORS]), arguments[_TENSORS:]
    ctx.activation, request = _decode(settings)
    ctx.request = for_backward(request, outputs[0])
    ctx.metas = [meta_of(each) if need else None for each, need in zip(layer, ctx.needs_input_grad, strict=False)]
    ctx.mark_non_differentiable(outputs[1])
    ctx.set_materialize_grads(False)
    # A program that was traced without gradients keeps no pre-activation. If it is trained, that is computed again.
    ctx.save_for_backward(outputs[1] if keeps_preact else None, *layer._replace(down_bias=None, c=None))


def _differentiate(ctx: Any, grad: Tensor | None, _preact_grad: Any) -> tuple[Tensor | None, ...]:
    needed = needed_gradients(ctx)
    if grad is None:
        return (None,) * len(needed)
    preact, *tensors = ctx.saved_tensors
    metas: list[TensorMeta | None] = [meta if need else None for meta, need in zip(ctx.metas, needed, strict=False)]
    grads = backward(Layer._make(tensors), preact, grad, Layer._make(metas), ctx.activation, ctx.request)
    return *grads, *[None] * (len(needed) - _TENSORS)


_mlp = define(
    "mlp(Tensor x, Tensor gate, Tensor? up, Tensor down, Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, "
    f"Tensor? c, bool keeps_preact, {ACTIVATION}, {REQUEST}) -> (Tensor, Tensor)",
    _run,
    _run_fake,
    Gradient(_save, _differentiate),
    multiply_adds=_multiply_adds,
)
_through_activation = define(
    f"mlp_down_backward(Tensor grad, Tensor down, Tensor preact, bool wants_hidden, ScalarType? bias_dtype, "
    f"{ACTIVATION}, {REQUEST}) -> (Tensor, Tensor, Tensor)",
    _run_through_activation,
    _through_activation_fake,
    multiply_adds=lambda grad, down, *_: grad.numel() * down.shape[1],
)
