"""Whether two models compute the same thing, as far as 16 bits can tell."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright.commands.bench.models.cases import Model

Results = Mapping[str, Mapping[str, Tensor]]
"""Tensors by kind, which is logits or gradients, and by name."""

TOLERANCES = {"logits": 0.05, "gradients": 0.1}
"""Of a tensor's norm plus that of a typical one of its kind, since a small gradient may be mostly rounding.

At Llama's width, bf16 alone moves the logits by 0.01 of this, and the first layer's gradients by 0.03.
"""


def assert_agree(results: Results, stock: Results) -> None:
    for kind, tensors in stock.items():
        norms = {name: _norm(tensor) for name, tensor in tensors.items()}
        typical = statistics.median(norms.values())
        for name, tensor in tensors.items():
            error = _norm(results[kind][name] - tensor)
            if not error <= TOLERANCES[kind] * (norms[name] + typical):
                raise AssertionError(
                    f"the {kind} of {name} are {error:.3g} away from stock's, whose norm is {norms[name]:.3g}"
                )


@contextlib.contextmanager
def seeded_routing(model: Model) -> Iterator[None]:
    """Draw each token's experts from a seed. Otherwise a rounding that breaks a near tie would change its result.

    The routing weights still come from the router, which so keeps its gradient.
    """
    generator = torch.Generator().manual_seed(0)

    def reroute(router: Any, inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        logits, weights, ids = outputs
        ids = torch.rand(logits.shape, generator=generator).topk(ids.shape[1]).indices.to(ids.device)
        return logits, logits.gather(1, ids).softmax(1, dtype=torch.float32).to(weights.dtype), ids

    with contextlib.ExitStack() as hooks:
        for block in model.modules():
            if hasattr(block, "experts"):
                hooks.enter_context(block.gate.register_forward_hook(reroute))
        yield


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float32))
