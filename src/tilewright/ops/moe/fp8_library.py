"""The layer on FP8 experts as operators, for `torch.compile` and tensor subclasses. None has a gradient."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.ops import flops
from tilewright.ops.moe import fp8
from tilewright.ops.moe.fp8 import Projection
from tilewright.ops.moe.library import SHARED, count_products, decode_arguments, decode_settings
from tilewright.ops.registration import define_without_gradient
from tilewright.ops.settings import SETTINGS


def _projection(name: str) -> str:
    return f"Tensor {name}, Tensor {name}_scale, Tensor? {name}_bias"


def _infer(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, *rest: Any) -> Tensor:
    gate_up, down = Projection(*rest[:3]), Projection(*rest[3:6])
    return fp8.infer(x, gate_up, down, expert_ids, expert_weights, *decode_settings(rest[6:]))


def _infer_fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _infer_multiply_adds(x: Tensor, ids: Tensor, expert_weights: Tensor, *rest: Any) -> Any:
    gate_up, down = rest[0], rest[3]
    rows = int(((ids >= 0) & (ids < len(down))).sum()) if flops.holds_values(ids) else ids.numel()
    return rows * x.shape[1] * (gate_up.shape[1] + down.shape[2])


def _up(*arguments: Any) -> Tensor:
    x, *projection, routing, _, request = decode_arguments(arguments)
    return fp8.up(x, Projection(*projection), routing, request)


def _up_fake(*arguments: Any) -> Tensor:
    x, weight, _, _, routing, _, _ = decode_arguments(arguments)
    return x.new_empty(routing.slots.shape[0], weight.shape[1])


def _down(*arguments: Any) -> Tensor:
    hidden, expert_weights, *projection, routing, _, request = decode_arguments(arguments)
    return fp8.down(hidden, Projection(*projection), expert_weights, routing, request)


def _down_fake(hidden: Tensor, expert_weights: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return hidden.new_empty(expert_weights.shape[0], weight.shape[1])


infer = define_without_gradient(
    f"moe_fp8(Tensor x, Tensor expert_ids, Tensor expert_weights, {_projection('gate_up')}, {_projection('down')}, "
    f"{SETTINGS}) -> Tensor",
    _infer,
    _infer_fake,
)
up = define_without_gradient(f"moe_fp8_up(Tensor x, {_projection('gate_up')}, {SHARED}) -> Tensor", _up, _up_fake)
down = define_without_gradient(
    f"moe_fp8_down(Tensor hidden, Tensor expert_weights, {_projection('down')}, {SHARED}) -> Tensor", _down, _down_fake
)
flops.count("moe_fp8", _infer_multiply_adds)
count_products("moe_fp8_up", lambda x, weight, *rest: (weight, 1))
count_products("moe_fp8_down", lambda hidden, expert_weights, weight, *rest: (weight, 1))
