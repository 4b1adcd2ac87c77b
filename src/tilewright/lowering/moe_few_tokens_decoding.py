"""The expert layer's two launches for a few tokens, where the experts are quantised."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.kernels.moe.arguments import DecodingConfig
from tilewright.kernels.moe.few_tokens_decoding import decode_down, decode_up
from tilewright.lowering.coded import describe_weight
from tilewright.lowering.decoding import coding_config, on_tensors
from tilewright.lowering.launcher import Launcher, activation_arguments, next_power_of_two, scalars, vectors
from tilewright.lowering.moe_few_tokens import bias_of
from tilewright.planning import few_rows
from tilewright.runtime import direct
from tilewright.runtime.launch import Constant
from tilewright.spec.problem import Gated, ceil_div
from tilewright.spec.quantized import Quantized

K = {"up": 4, "down": 16, "runs": 4, "drows": 16, "druns": 4}


def run(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    gate_up: tuple[Quantized, Tensor | None],
    down: tuple[Quantized, Tensor | None],
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str | Gated | None,
) -> None:
    """As `moe_few_tokens.run`. Each product has a weight and a bias."""
    (tokens, top_k), (experts, size, width) = expert_ids.shape, down[0].shape
    hidden, ids = x.new_empty(tokens * top_k, width), scalars(expert_ids)

    gating, _, *activating = activation_arguments(activation)
    biases = tuple(bias_of(gate_up[1], half, width, activation) for half in (0, 1))
    arguments: tuple[Any, ...] = (hidden, vectors(x), ids, on_tensors(gate_up[0]), biases, experts, gating)
    _launch(
        launcher,
        decode_up,
        tokens * top_k,
        gate_up[0],
        1,
        K["up"],
        arguments,
        (*activating, width, size, top_k),
        16,
        K["runs"],
    )

    bias, choices = bias_of(down[1], 0, size, None), min(next_power_of_two(top_k), 8, K["down"])
    arguments = (out, hidden, ids, scalars(expert_weights), on_tensors(down[0]), bias, experts)
    _launch(
        launcher,
        decode_down,
        tokens,
        down[0],
        choices,
        K["down"],
        arguments,
        (None, False, False, size, width, top_k),
        K["drows"],
        K["druns"],
    )


def _launch(
    launcher: Launcher,
    kernel: Any,
    vectors: int,
    weight: Quantized,
    teams: int,
    most_warps: int,
    arguments: tuple[Any, ...],
    fields: tuple[Any, ...],
    rows: int,
    most_runs: int,
) -> None:
    device, unlimited = launcher.device, launcher.sms == launcher.device.sms
    coding, (height, depth, _) = describe_weight(weight.mT).coding, fields[-3:]
    team = min(max(most_warps // teams, 1), next_power_of_two(ceil_div(depth, few_rows.run_length(coding))))
    runs, units = few_rows.runs_in_flight(depth, coding, team, most_runs), vectors * ceil_div(height, rows)
    config = DecodingConfig(
        rows, 0, device.has_dependent_launch, *fields, team, runs + 10 * few_rows.MODE, coding_config(coding, device)
    )
    ctas, threads = units if unlimited else min(units, launcher.sms), teams * team * device.warp_size
    dependent = device.has_dependent_launch and unlimited
    direct.launch(kernel, ctas, threads, (*arguments, units, Constant(config)), dependent, maxnreg=few_rows.REGISTERS)
