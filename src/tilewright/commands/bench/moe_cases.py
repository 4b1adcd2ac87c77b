"""A mixture-of-experts case is one layer's experts, with its tokens already routed."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.commands.bench.cases import DTYPES, normal_source
from tilewright.measure.timing import sets_to_rotate
from tilewright.spec.problem import Gated

GPT_OSS_GATE = Gated(interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)
ROUTING_SKEW = 0.4
"""The spread of the experts' mean logits, against 1 between tokens. The busiest get several times the mean load."""


class MoeTensors(NamedTuple):
    """The differentiable arguments of `tw.moe`, or their gradients."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    expert_weights: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class MoeOperands(NamedTuple):
    inputs: MoeTensors
    expert_ids: Tensor
    out_grad: Tensor | None
    """None if only the forward pass runs."""


@dataclass(frozen=True)
class MoeCase:
    tokens: int
    _: KW_ONLY
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gpt_oss: bool = False
    """Biases, an interleaved and clamped gate, and weights stored [E, K, N]."""
    backward: bool = False
    dtype: str = "bf16"
    title: str = field(default="", compare=False)

    def __str__(self) -> str:
        words = (
            f"{self.tokens} tokens to {self.top_k} of {self.experts} experts {self.hidden}x{self.intermediate}",
            self.dtype if self.dtype != MoeCase.dtype else "",
            "gpt-oss" * self.gpt_oss,
            self.family,
        )
        return " ".join(filter(None, words))

    @property
    def family(self) -> str:
        return "forward+backward" if self.backward else "forward"

    @property
    def activation(self) -> Gated:
        return GPT_OSS_GATE if self.gpt_oss else Gated()

    @property
    def flops(self) -> int:
        return (3 if self.backward else 1) * 2 * self.tokens * self.top_k * self._expert_elements

    @property
    def bytes_moved(self) -> int:
        """The weights of the experts in use, the tokens and the result."""
        experts_in_use = len(self.routing()[0].unique())
        return (experts_in_use * self._expert_elements + 2 * self.tokens * self.hidden) * DTYPES[self.dtype].itemsize

    @property
    def operand_sets(self) -> int:
        return sets_to_rotate(self.bytes_moved)

    @property
    def _expert_elements(self) -> int:
        return 3 * self.hidden * self.intermediate

    def routing(self) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights. They are drawn on the CPU, so that every card gets the same."""
        generator = torch.Generator().manual_seed(0)
        popularity = ROUTING_SKEW * torch.randn(self.experts, generator=generator)
        logits, ids = (popularity + torch.randn(self.tokens, self.experts, generator=generator)).topk(self.top_k)
        return ids, logits.softmax(-1)

    def operands(self, device: str, seed: int = 0) -> MoeOperands:
        """Random normal operands. The routing is the same for every seed."""
        normal = normal_source(self.dtype, device, seed)

        def weight(n: int, k: int, gain: float = 1.0) -> Tensor:
            std = gain * k**-0.5
            return normal(self.experts, k, n, std=std).mT if self.gpt_oss else normal(self.experts, n, k, std=std)

        def bias(n: int) -> Tensor | None:
            return normal(self.experts, n, std=0.5) if self.gpt_oss else None

        # A clamp's gradient jumps at its limit, where a rounding picks the side. So only a forward case reaches it.
        gain = 3.0 if self.gpt_oss and not self.backward else 1.0
        ids, weights = self.routing()
        inputs = MoeTensors(
            x=normal(self.tokens, self.hidden),
            gate_up=weight(2 * self.intermediate, self.hidden, gain),
            down=weight(self.hidden, self.intermediate),
            expert_weights=weights.to(device, DTYPES[self.dtype]),
            gate_up_bias=bias(2 * self.intermediate),
            down_bias=bias(self.hidden),
        )
        return MoeOperands(inputs, ids.to(device), normal(self.tokens, self.hidden) if self.backward else None)
