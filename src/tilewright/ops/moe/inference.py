"""The expert layer's whole forward pass when nothing is kept, by the faster of two paths."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.lowering.coded import describe_weight
from tilewright.ops.moe import fp8_halves, halves
from tilewright.ops.moe.halves import Activation, by_token
from tilewright.ops.programs import launcher_beside_products
from tilewright.planning.few_tokens import Stack, decodes_for_few_tokens, takes_few_tokens_path
from tilewright.spec.plan import Request
from tilewright.spec.quantized import Quantized

BY_TOKEN = (0, 3, 4)
"""The places of `x`, the ids and their weights among a layer's tensors."""


def infer(
    x: Tensor,
    gate_up: Any,
    down: Any,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scale: Tensor | None,
    down_scale: Tensor | None,
    ups: Tensor | None,
    activation: Activation,
    request: Request,
) -> Tensor:
    """FP8 experts have both scales, in fp32, and others have neither. With `ups`, `gate_up` holds only the gates.

    Beside tokens that stay in 16 bits, both weights may be whole `Quantized`s.
    """
    launcher, top_k = launcher_beside_products(x, request), expert_ids.shape[-1]
    tokens = expert_ids.numel() // max(top_k, 1)
    first: Any = gate_up if ups is None else (gate_up, ups)
    matrices: Any = (gate_up, down) if ups is None else (gate_up, ups, down)
    if launcher and isinstance(down, Quantized):
        stacks = [Stack(describe_weight(each.mT).coding, each.shape) for each in matrices]
        is_few = decodes_for_few_tokens(tokens, top_k, stacks, x.dtype, *launcher, request.batch_invariant)
    else:
        is_few = bool(launcher and takes_few_tokens_path(tokens, top_k, matrices, *launcher, request.batch_invariant))
    if launcher and is_few:
        from tilewright.lowering import moe_few_tokens, moe_few_tokens_decoding  # they import Triton

        out = x.new_empty(x.shape)
        rows, ids, weights = (by_token(each, request) for each in (x, expert_ids, expert_weights))
        if isinstance(down, Quantized):
            moe_few_tokens_decoding.run(
                launcher, out, rows, (first, gate_up_bias), (down, down_bias), ids, weights, activation
            )
        else:
            first = moe_few_tokens.Experts(first, gate_up_scale, gate_up_bias)
            second = moe_few_tokens.Experts(down, down_scale, down_bias)
            moe_few_tokens.run(launcher, out, rows, first, second, ids, weights, activation)
        return out

    tensors = (x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias)
    if gate_up_scale is None or down_scale is None:
        return halves.infer(*tensors, ups, activation, request)
    return fp8_halves.infer(*tensors, gate_up_scale, down_scale, activation, request)
