"""The expert layer's two launches for a few tokens, where the experts are quantised."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.kernels.moe.arguments import DecodingConfig
from tilewright.kernels.moe.few_tokens_decoding import decode_down, decode_up
from tilewright.lowering.coded import describe_weight
from tilewright.lowering.decoding import coding_config, on_tensors
from tilewright.lowering.launcher import Launcher, activation_arguments, scalars, vectors
from tilewright.lowering.moe_few_tokens import bias_of
from tilewright.planning import few_rows
from tilewright.runtime import direct
from tilewright.runtime.launch import Constant
from tilewright.spec.problem import Coding, Gated, ceil_div
from tilewright.spec.quantized import Quantized

Experts = tuple[Quantized, Tensor | None]
"""The weight and the bias of one of the layer's two products."""


def run(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    gate_up: Experts,
    down: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str | Gated | None,
) -> None:
    """Fill the contiguous `out` with the layer's result. `x` and the routing have a row for each token."""
    (tokens, top_k), (experts, size, width), device = expert_ids.shape, down[0].shape, launcher.device
    hidden, ids = x.new_empty(tokens * top_k, width), scalars(expert_ids)

    coding, (gating, _, name, gated, interleaved) = (
        describe_weight(gate_up[0].mT).coding,
        activation_arguments(activation),
    )
    layout = few_rows.for_vector(top_k * width, 1 + gated, size, coding, device)
    biases = tuple(bias_of(gate_up[1], half, width, activation) for half in (0, 1))
    inputs: Any = (vectors(x), ids, on_tensors(gate_up[0]), biases, gating)
    shape = {
        "activation": name,
        "gated": gated,
        "interleaved": interleaved,
        "height": width,
        "depth": size,
        "top_k": top_k,
    }
    _launch(launcher, decode_up, (hidden, *inputs, experts), tokens * top_k, 1, layout, coding, shape)

    coding = describe_weight(down[0].mT).coding
    layout, choices = few_rows.for_choices(size, top_k, width, coding, device)
    inputs = (hidden, ids, scalars(expert_weights), on_tensors(down[0]), bias_of(down[1], 0, size, None))
    shape |= {"activation": None, "gated": False, "interleaved": False, "height": size, "depth": width}
    _launch(launcher, decode_down, (out, *inputs, experts), tokens, choices, layout, coding, shape)


def _launch(
    launcher: Launcher,
    kernel: Any,
    arguments: tuple[Any, ...],
    results: int,
    teams: int,
    layout: few_rows.Layout,
    coding: Coding,
    shape: dict[str, Any],
) -> None:
    """Launch a kernel that writes `results` rows. `shape` has the fields of its config that describe the layer."""
    device = launcher.device
    config = DecodingConfig(
        rows=layout.lines,
        cols=shape["depth"],
        awaits_previous=device.has_dependent_launch,
        fold=layout.fold,
        team=layout.team,
        runs=layout.runs,
        coding=coding_config(coding, device),
        **shape,
    )
    units = results * ceil_div(config.height, layout.lines)
    ctas, is_early = (units, device.has_dependent_launch) if launcher.sms == device.sms else (launcher.sms, False)
    threads, registers = teams * layout.team * device.warp_size, layout.registers(coding, 1 + config.gated)
    direct.launch(kernel, min(ctas, units), threads, (*arguments, units, Constant(config)), is_early, maxnreg=registers)
