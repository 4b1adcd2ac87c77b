"""The expert layer's whole forward pass when nothing is kept, by the faster of two paths."""

from __future__ import annotations

from torch import Tensor

from tilewright.ops.moe import halves
from tilewright.ops.moe.halves import Activation, by_token
from tilewright.ops.programs import launcher_beside_products
from tilewright.planning.few_tokens import takes_few_tokens_path
from tilewright.spec.plan import Request


def infer(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scale: Tensor | None,
    down_scale: Tensor | None,
    activation: Activation,
    request: Request,
) -> Tensor:
    """FP8 experts have both scales, in fp32, and others have neither."""
    launcher, top_k = launcher_beside_products(x, request), expert_ids.shape[-1]
    tokens = expert_ids.numel() // max(top_k, 1)
    if launcher and takes_few_tokens_path(tokens, top_k, (gate_up, down), *launcher, request.batch_invariant):
        from tilewright.lowering.moe_few_tokens import Experts, run  # it imports Triton

        out = x.new_empty(x.shape)
        rows, ids, weights = (by_token(each, request) for each in (x, expert_ids, expert_weights))
        products = Experts(gate_up, gate_up_scale, gate_up_bias), Experts(down, down_scale, down_bias)
        run(launcher, out, rows, *products, ids, weights, activation)
        return out

    tensors = (x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias)
    if gate_up_scale is None or down_scale is None:
        return halves.infer(*tensors, activation, request)
    return halves.infer_fp8(*tensors, gate_up_scale, down_scale, activation, request)
