"""The products in a switched model's step, to compile ahead and to name."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from tilewright.commands.bench.cases import Case
from tilewright.commands.bench.contenders import Contender, ours
from tilewright.commands.bench.models.cases import Model, ModelCase
from tilewright.commands.bench.moe_cases import MoeCase
from tilewright.commands.bench.moe_contenders import moe_ours


def products_of(case: ModelCase, model: Model, linears: bool = True) -> list[Contender]:
    """Each distinct one as a contender of its own suite. A prompt's are left out, as they are not timed."""
    tokens = case.batch * (case.length if case.trains else 1)
    dense = dict.fromkeys(_linear_products(case, model, tokens)) if linears else {}
    products: list[Contender] = [ours(product, "auto") for product in dense]
    if case.has_experts:
        products.append(moe_ours(_expert_layer(case, tokens), "auto"))
    return products


def plan_summaries(case: ModelCase, products: list[Contender], device: torch.device | str) -> dict[str, str]:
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
