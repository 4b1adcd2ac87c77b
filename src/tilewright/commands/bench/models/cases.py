"""A model of transformers with random weights as a case, and the products in its step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from tilewright.commands.bench.candidates import Candidate, ours
from tilewright.commands.bench.cases import DTYPES, Case
from tilewright.commands.bench.moe import MoeCase, moe_ours

Model = Any
"""A causal language model of transformers."""


@dataclass(frozen=True)
class ModelCase:
    name: str
    config: dict[str, Any] = field(hash=False)
    """As in the model's `config.json`."""
    task: Literal["training", "decoding"]
    batch: int
    length: int
    """The tokens of a training sequence, or of a prompt."""
    steps: int = 0
    """Of decoding, after the prompt."""
    dtype: str = "bf16"
    title = ""
    family = ""

    def __str__(self) -> str:
        work = f"training step, {self.batch}x{self.length}" if self.trains else f"decoding step, batch {self.batch}"
        return f"{self.name}: {work}"

    @property
    def trains(self) -> bool:
        return self.task == "training"

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.config

    def build(self, device: str) -> Model:
        """The stock model. Its weights are made where they are used, as a CPU would take minutes over them."""
        from transformers import AutoConfig, AutoModelForCausalLM

        # With no end token, every sequence decodes all its steps.
        config = AutoConfig.for_model(**self.config, bos_token_id=None, eos_token_id=None)
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, dtype=DTYPES[self.dtype]).train(self.trains)

    def operands(self, device: str) -> tuple[Model, torch.Tensor]:
        """The stock model, and the tokens that it reads."""
        torch.manual_seed(0)  # transformers draws weights from the global generator
        tokens = torch.randint(self.config["vocab_size"], (self.batch, self.length + self.steps))
        return self.build(device), tokens.to(device)


QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
GPT2_SMALL = {
    "model_type": "gpt2",
    "n_layer": 12,
    "vocab_size": 50257,
    "n_embd": 768,
    "n_head": 12,
    "n_positions": 1024,
    # With dropout, two models' results could not be compared.
    "embd_pdrop": 0.0,
    "attn_pdrop": 0.0,
    "resid_pdrop": 0.0,
}
LLAMA3_8B = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "vocab_size": 128256,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
}

WHOLE_MODELS = (
    ModelCase("Qwen3-30B-A3B, 4 layers", QWEN3_30B_A3B, "training", batch=4, length=2048),
    ModelCase("Qwen3-30B-A3B, 4 layers", QWEN3_30B_A3B, "decoding", batch=32, length=128, steps=32),
    ModelCase("GPT-2 small", GPT2_SMALL, "training", batch=16, length=1024),
    ModelCase("Llama-3 8B, 4 layers", LLAMA3_8B, "training", batch=4, length=2048),
    ModelCase("Llama-3 8B, 4 layers", LLAMA3_8B, "decoding", batch=32, length=128, steps=32),
    ModelCase("GPT-2 small in fp32", GPT2_SMALL, "training", batch=8, length=1024, dtype="fp32"),
)


def products_of(case: ModelCase, model: Model, linears: bool = True) -> list[Candidate]:
    """The distinct products in a switched model's step. A prompt's are left out, as they are not timed."""
    tokens = case.batch * (case.length if case.trains else 1)
    dense = dict.fromkeys(_linear_products(case, model, tokens)) if linears else {}
    products: list[Candidate] = [ours(product, "auto") for product in dense]
    if case.has_experts:
        products.append(moe_ours(_expert_layer(case, tokens), "auto"))
    return products


def plan_summaries(products: list[Candidate], device: torch.device | str) -> dict[str, str]:
    summaries: dict[str, str] = {}
    for product in products:
        plans = product.plans(device)
        if isinstance(product.case, MoeCase):
            summaries |= {f"experts {name}": plan.summary for name, plan in plans.items()}
        else:
            summaries[str(product.case)] = plans[""].summary
    return summaries


def _linear_products(case: ModelCase, model: Model, m: int) -> Iterator[Case]:
    from transformers.pytorch_utils import Conv1D

    for layer in (each for each in model.modules() if isinstance(each, (torch.nn.Linear, Conv1D))):
        rows, columns = layer.weight.shape
        if isinstance(layer, Conv1D):
            n, k, forward, dgrad = columns, rows, "row-row", "row-col"
        else:
            n, k, forward, dgrad = rows, columns, "row-col", "row-row"
        yield Case(m, n, k, dtype=case.dtype, layout=forward, bias=layer.bias is not None)
        if case.trains:
            yield Case(m, k, n, dtype=case.dtype, layout=dgrad)
            yield Case(rows, columns, m, dtype=case.dtype, layout="col-row")


def _expert_layer(case: ModelCase, tokens: int) -> MoeCase:
    return MoeCase(
        tokens,
        experts=case.config["num_experts"],
        top_k=case.config["num_experts_per_tok"],
        hidden=case.config["hidden_size"],
        intermediate=case.config["moe_intermediate_size"],
        backward=case.trains,
        dtype=case.dtype,
    )
