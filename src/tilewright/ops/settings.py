"""A call's options as the arguments of an operator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.ops.checks import Options
from tilewright.runtime import budgets
from tilewright.spec.plan import Grid, Plan
from tilewright.spec.problem import Gated

ACTIVATION = "str? activation, float[]? gating"
SETTINGS = (
    f"float alpha, float beta, {ACTIVATION}, ScalarType? out_dtype, "
    "SymInt? sms, str schedule, bool batch_invariant, str backend"
)
SCALES = "Tensor? scale_a, Tensor? scale_b, bool fast_accum"
_SMS_AT = -4
_GRID = "grid "


def encode(alpha: float, beta: float, options: Options) -> tuple[Any, ...]:
    """The operators' trailing arguments, from checked options with a resolved activation.

    A schema has no type for our classes, so a `Gated` travels as four numbers, and a `Plan` or a `Grid` as text.
    """
    activation, out_dtype, sms, schedule, batch_invariant, backend = options
    text = schedule._text if isinstance(schedule, Plan) else schedule
    if isinstance(schedule, Grid):
        text = f"{_GRID}{int(schedule.m)} {int(schedule.n)} {int(schedule.k)}"
    return float(alpha), float(beta), *encode_activation(activation), out_dtype, sms, text, batch_invariant, backend


def decode(arguments: tuple[Any, ...]) -> tuple[float, float, Options]:
    alpha, beta, activation, gating, out_dtype, sms, schedule, batch_invariant, backend = arguments
    if schedule.startswith("["):
        schedule = _plan(schedule)
    elif schedule.startswith(_GRID):
        schedule = Grid(*map(int, schedule.removeprefix(_GRID).split()))
    return (
        alpha,
        beta,
        Options(decode_activation(activation, gating), out_dtype, sms, schedule, batch_invariant, backend),
    )


def for_backward(settings: Sequence[Any], result: Tensor) -> tuple[Any, ...]:
    """With the enclosing budget, which an exported program's arguments lack. A graph being traced must not keep it."""
    budget = budgets.enclosing()
    if budget is None or type(result) is not Tensor:
        return tuple(settings)
    return (*settings[:_SMS_AT], budgets.least(settings[_SMS_AT], budget), *settings[_SMS_AT + 1 :])


def encode_activation(activation: str | Gated | None) -> tuple[str | None, list[float] | None]:
    if not isinstance(activation, Gated):
        return activation, None
    numbers = (activation.interleaved, activation.limit or 0, activation.gate_scale, activation.up_offset)
    return activation.activation, [float(number) for number in numbers]


def decode_activation(name: Any, gating: Sequence[float] | None) -> str | Gated:
    return name if gating is None else _gated(name, *gating)


_plan = functools.lru_cache(maxsize=256)(Plan._from_text)


@functools.lru_cache(maxsize=256)
def _gated(activation: str, interleaved: float, limit: float, gate_scale: float, up_offset: float) -> Gated:
    return Gated(
        activation, interleaved=bool(interleaved), limit=limit or None, gate_scale=gate_scale, up_offset=up_offset
    )
