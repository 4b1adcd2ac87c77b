"""What the expert layer's operators share.

All end with the activation and the request. Those that work on sorted rows have a `Routing`'s tensors before those.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright.lowering.moe_steps import Routing
from tilewright.ops import flops
from tilewright.ops.moe import halves
from tilewright.ops.moe.halves import Activation
from tilewright.ops.programs import run_lowered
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
)
from tilewright.spec.plan import Request

SETTINGS = f"{ACTIVATION}, {REQUEST}"
SETTINGS_AT = -len(SETTINGS.split(","))
_ROUTING_AT = SETTINGS_AT - len(Routing._fields)
_BY_TOKEN = {"x", "grad", "preact", "hidden", "expert_weights", "experts", "slots", "rows"}


def encode_settings(activation: Activation, request: Request) -> tuple[Any, ...]:
    return *encode_activation(activation), *encode_request(request)


def decode_settings(arguments: tuple[Any, ...]) -> tuple[Activation, Request]:
    """From an operator's last arguments."""
    settings = arguments[SETTINGS_AT:]
    return decode_activation(*settings[:2]), decode_request(*settings[2:])


def define_half(
    head: str,
    results: str,
    half: Callable[..., Any],
    fake: Callable[..., Any],
    cost: Callable[..., int],
    gradient: Gradient | None = None,
) -> Callable[..., Any]:
    """`head` has the operator's name and its own arguments: tensors, and then at most one set of flags.

    `half` and `fake` take those, the routing, the activation and the request. `cost` takes only those, and returns
    the multiply-adds for one sorted row.
    """
    names = [*re.findall(r"Tensor\?? (\w+)", head), *Routing._fields]
    count, by_token = head.count("Tensor"), [at for at, name in enumerate(names) if name in _BY_TOKEN]

    def decoded(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        routing = Routing(*arguments[_ROUTING_AT:SETTINGS_AT])
        return *arguments[:_ROUTING_AT], routing, *decode_settings(arguments)

    def on_tensors(*given: Any) -> Any:
        """`half`, with all its tensors first."""
        *flags, activation, request = given[count + len(Routing._fields) :]
        return half(*given[:count], *flags, Routing(*given[count : count + len(Routing._fields)]), activation, request)

    def run(*arguments: Any) -> Any:
        tensors = (*arguments[:count], *arguments[_ROUTING_AT:SETTINGS_AT])
        flags = [tuple(each) if isinstance(each, list) else each for each in arguments[count:_ROUTING_AT]]
        return run_lowered(on_tensors, tensors, (*flags, *decode_settings(arguments)), by_token=by_token)

    def multiply_adds(*arguments: Any) -> Any:
        *own, routing, _, _ = decoded(arguments)
        rows = int(routing.ends[-1]) if flops.holds_values(routing.ends) else routing.slots.shape[0]
        return rows * cost(*own)

    schema = f"{head}, Tensor ends, Tensor experts, Tensor slots, Tensor rows, {SETTINGS}) -> {results}"
    return define(schema, run, lambda *arguments: fake(*decoded(arguments)), gradient, multiply_adds=multiply_adds)


def row_cost(weight: Tensor | None, products: int = 1) -> int:
    """The multiply-adds for one row, of so many products with an expert's matrix."""
    return 0 if weight is None else products * weight.shape[1] * weight.shape[2]


def fake_gradients(grad: Tensor, inputs: tuple[Any, ...], needed: list[bool]) -> Any:
    pairs = zip(inputs, needed, strict=True)
    return tuple(halves.new_gradient(tensor) if need else grad.new_empty(0) for tensor, need in pairs)


def save(ctx: Any, differentiable: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*differentiable, *inputs[_ROUTING_AT:SETTINGS_AT])
    activation, request = decode_settings(inputs)
    ctx.settings = encode_settings(activation, for_backward(request, inputs[_ROUTING_AT]))
