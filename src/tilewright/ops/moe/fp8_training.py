"""The expert layer in FP8 from weights that are not, forward and backward, on tensors or placeholders.

Each pass covers both projections. Round an activation that is not fused it runs twice, with one projection absent.
`x` then holds sorted rows if `gate_up` is absent, as the result does if `down` is. An output that is not wanted is an
empty tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.lowering.grouped_call import GroupedCall
from tilewright.lowering.moe_steps import Routing, RowGradients, Steps
from tilewright.lowering.orientations import Orientations, Strips
from tilewright.ops import grouped_programs
from tilewright.ops.fp8 import operands
from tilewright.ops.moe import halves
from tilewright.ops.moe.fp8_halves import Projection, product_of, project, quantized_hidden
from tilewright.ops.moe.halves import Activation, by_token
from tilewright.spec.plan import Request
from tilewright.spec.quantized import Quantized
from tilewright.spec.scaling import Scales


class Layer(NamedTuple):
    """The tensors that may get a gradient; or their gradients, or a flag for each."""

    x: Any
    gate_up: Any
    gate_up_bias: Any
    down: Any
    down_bias: Any
    expert_weights: Any


class Kept(NamedTuple):
    """What the forward pass keeps; or a flag for each. The tokens are smaller than their rows in FP8, and stay."""

    preact: Any
    gate_up: Any
    """Its transpose, in FP8."""
    down: Any


def forward(*arguments: Any) -> tuple[Tensor, ...]:
    """Takes a `Layer`'s tensors, flags for `Kept`, the routing, the activation and the request.

    Returns the result, the activation's argument, and each transposed weight with its scales.
    """
    *tensors, flags, routing, activation, request = arguments
    layer, keeps, x = Layer(*tensors), Kept(*flags), tensors[0]
    steps, preact = halves.steps_for(x, request), x.new_empty(0)
    columns: list[Tensor] = []

    def quantized(weight: Tensor, bias: Tensor | None, is_kept: bool) -> Projection:
        found = operands.of_weight(weight, (True, is_kept), request)
        columns.extend(found.columns)
        return Projection(found.values, found.scale, bias)

    if layer.gate_up is None:
        columns += operands.nothing(x)
        hidden = steps.quantize(x)
    else:
        first = quantized(layer.gate_up, layer.gate_up_bias, keeps.gate_up)
        if layer.down is None:
            rows = project(steps.gather_quantized(x, routing), first, x.dtype, routing, request)
            return rows, preact, *columns, *operands.nothing(x)
        if keeps.preact:
            hidden, preact = _hidden_and_preact(steps, x, first, routing, activation, request)
        else:
            hidden = quantized_hidden(steps, x, first, routing, activation, request)
        del first
    rows = project(hidden, quantized(layer.down, layer.down_bias, keeps.down), x.dtype, routing, request)
    del hidden
    out = steps.combine(rows, routing, by_token(layer.expert_weights, request))
    return halves.reshaped(out, (*layer.expert_weights.shape[:-1], out.shape[1])), preact, *columns


def _hidden_and_preact(
    steps: Steps, x: Tensor, gate_up: Projection, routing: Routing, activation: Activation, request: Request
) -> tuple[Any, Tensor]:
    call: Any = product_of(steps.gather_quantized(x, routing), gate_up, routing, activation, x.dtype)
    if activation is not None:
        call = call._replace(preact_out=x.new_empty(routing.slots.shape[0], gate_up.weight.shape[1]))
    grouped_programs.run(call, 1.0, 0.0, request)
    return steps.quantize(call.out), call.out if activation is None else call.preact_out


def backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Takes a `Layer`'s tensors, what `forward` kept, a flag for each gradient, and the same last three.

    Returns the `Layer`'s gradients.
    """
    *tensors, preact, up_values, up_scale, down_values, down_scale, flags, routing, activation, request = arguments
    layer, needed = Layer(*tensors), Layer(*flags)
    kept = Kept(preact, Quantized(up_values, up_scale), Quantized(down_values, down_scale))
    strips = operands.quantizer_for(grad, request).strips_of(routing)
    job = _Backward(halves.steps_for(grad, request), strips, layer, needed, request)
    if layer.down is None:
        return halves.or_empty(grad, *job.through_gate_up(grad, kept.gate_up), None, None, None)
    if layer.gate_up is None:
        grad_x, *of_down = job.through_down(by_token(grad, request), layer.x, kept.down, None)
        return halves.or_empty(grad, grad_x, None, None, *of_down)
    found = [*job.through_down(by_token(grad, request), kept.preact, kept.down, activation)]
    # Popped, so that its 16-bit rows are freed once they are quantised.
    return halves.or_empty(grad, *job.through_gate_up(found.pop(0), kept.gate_up), *found)


class _Backward(NamedTuple):
    steps: Steps
    strips: Strips
    layer: Layer
    needed: Layer
    request: Request

    def through_down(self, grad: Tensor, preact: Tensor, transposed: Quantized, activation: Activation) -> Any:
        """The gradients of `preact`, `down`, its bias and the routing weights.

        The routing weights are applied after the product with `down`, as in the 16-bit layer.
        """
        steps, strips, layer, needed, request = self
        routing, weights, width = strips.routing, by_token(layer.expert_weights, request), layer.down.shape[2]
        needs_preact = any(needed[:3])
        needs_product = needs_preact or needed.expert_weights
        gathered = operands.of_rows(grad, (needs_product, needed.down), request, strips, gathers=True)
        product = self._multiply_rows(gathered.rows, transposed) if needs_product else None
        grad_weights = weights.new_empty(weights.shape) if needed.expert_weights else None
        bias = layer.down_bias if needed.expert_weights else None
        grad_preact = None
        if needs_product or needed.down:
            grad_preact = preact.new_empty(preact.shape) if needs_preact else None
            hidden = preact.new_empty(preact.shape[0], width) if product is None else product
            outputs = (grad_preact, hidden if needed.down else None, grad_weights)
            steps.differentiate(RowGradients(preact, weights, grad, product, bias, *outputs), routing, activation)
            weighted = operands.of_rows(hidden, (False, needed.down), request, strips)
        del product

        grad_down = self._weight_gradient(layer.down, gathered, weighted) if needed.down else None
        grad_bias = halves.new_gradient(layer.down_bias) if needed.down_bias else None
        if grad_bias is not None:
            steps.sum_by_expert(grad, routing, weights, grad_bias)
        if grad_weights is not None:
            grad_weights = grad_weights.view(layer.expert_weights.shape)
        return grad_preact, grad_down, grad_bias, grad_weights

    def through_gate_up(self, grad: Any, transposed: Quantized) -> Sequence[Tensor | None]:
        """The gradients of `x`, `gate_up` and its bias, from that of the activation's argument."""
        steps, strips, layer, needed, request = self
        grad_x = grad_weight = grad_bias = None
        if needed.gate_up_bias:
            grad_bias = halves.new_gradient(layer.gate_up_bias)
            steps.sum_by_expert(grad, strips.routing, None, grad_bias)
        if grad is not None:
            grad = operands.of_rows(grad, (needed.x, needed.gate_up), request, strips)
        if needed.x:
            grad_x = steps.combine(self._multiply_rows(grad.rows, transposed), strips.routing, None)
        if needed.gate_up:  # last, as it is the largest
            tokens = operands.of_rows(layer.x, (False, True), request, strips, gathers=True)
            grad_weight = self._weight_gradient(layer.gate_up, grad, tokens)
        return grad_x, grad_weight, grad_bias

    def _multiply_rows(self, rows: Quantized, weight: Quantized) -> Tensor:
        projection = Projection(weight.values, weight.scale, None)
        return project((rows.values, rows.scale), projection, self.layer.x.dtype, self.strips.routing, self.request)

    def _weight_gradient(self, weight: Tensor, grad: Orientations, inputs: Orientations) -> Tensor:
        out = halves.new_gradient(weight)
        rows, a, b = (out, grad, inputs) if out.is_contiguous() else (out.mT, inputs, grad)
        call = GroupedCall(
            "depth", a.transposed, b.transposed.mT, None, None, rows, None, self.strips.ends, True, None, None
        )
        scales = Scales(a.transposed_scale, b.transposed_scale.mT)
        grouped_programs.run(call._replace(scales=scales, is_padded=True), 1.0, 0.0, self.request)
        return out
