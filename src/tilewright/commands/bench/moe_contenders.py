"""The ways to run an expert layer, forward and backward."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.contenders import Contender, Role, with_auto
from tilewright.commands.bench.moe_baseline import torch_moe
from tilewright.commands.bench.moe_cases import MoeCase, MoeOperands, MoeTensors
from tilewright.commands.bench.moe_reference import assert_layer_accurate
from tilewright.planning import choice
from tilewright.spec.plan import Plan, Request


@dataclass
class _Layer:
    name: str
    role: Role
    case: MoeCase
    options: dict[str, Any]

    def __call__(self, operands: MoeOperands) -> tuple[Tensor, MoeTensors | None]:
        """The result, and the gradients if the case has a backward pass."""
        inputs, expert_ids, out_grad = operands
        if out_grad is None:
            return self._forward(inputs, expert_ids), None
        # New leaves have no gradient to add to, and no tie to the stream of an earlier call.
        leaves = MoeTensors._make(None if each is None else each.detach().requires_grad_() for each in inputs)
        out = self._forward(leaves, expert_ids)
        out.backward(out_grad)
        return out.detach(), MoeTensors._make(None if each is None else each.grad for each in leaves)

    def check(self, operands: MoeOperands) -> None:
        assert_layer_accurate(*self(operands), operands, self.case.activation)

    def _forward(self, inputs: MoeTensors, expert_ids: Tensor) -> Tensor:
        raise NotImplementedError


class MoeTilewright(_Layer):
    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        """The grouped products that `tw.moe` is made of."""
        case = self.case
        x, gate_up, down, _, gate_up_bias, down_bias = case.operands("meta").inputs
        widths = (case.hidden, 2 * case.intermediate, case.intermediate)
        rows, preact, inner = (x.new_empty(case.tokens * case.top_k, width) for width in widths)
        offs = x.new_empty(case.experts, dtype=torch.int32)

        def explain(a: Tensor, b: Tensor, **epilogue: Any) -> Plan:
            return tw.explain(a, b, offs=offs, device=device, **epilogue, **self.options)

        def wgrad(grad: Tensor, inputs: Tensor) -> Plan:
            return explain(inputs.T, grad) if case.gpt_oss else explain(grad.T, inputs)

        kept = preact if case.backward else None
        up = explain(rows, gate_up.mT, bias=gate_up_bias, activation=case.activation, preact_out=kept)
        plans = {
            "up": _gathering(up, case.top_k, Request(**self.options)) or up,
            "down": explain(inner, down.mT, bias=down_bias),
        }
        if case.backward:
            plans |= {"down dgrad": explain(rows, down), "down wgrad": wgrad(rows, inner)}
            plans |= {"up dgrad": explain(preact, gate_up), "up wgrad": wgrad(preact, rows)}
        return plans

    def _forward(self, inputs: MoeTensors, expert_ids: Tensor) -> Tensor:
        return tw.moe(**inputs._asdict(), expert_ids=expert_ids, activation=self.case.activation, **self.options)


def _gathering(plan: Plan, top_k: int, request: Request) -> Plan | None:
    """The plan of the first product, if that picks its tokens itself."""
    assert plan.problem and plan.problem.groups and plan.device
    problem = plan.problem._replace(groups=plan.problem.groups._replace(gathered=True))
    if not choice.gains_by_gathering(problem, plan.device, request):
        return None
    return replace(choice.explain(problem, plan.device, request), _form=plan._form._replace(gather_repeats=top_k))


class MoeTorch(_Layer):
    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        return {}

    def _forward(self, inputs: MoeTensors, expert_ids: Tensor) -> Tensor:
        return torch_moe(inputs, expert_ids, self.case.activation, **self.options)


def moe_ours(case: MoeCase, backend: str, **options: Any) -> MoeTilewright:
    return MoeTilewright("ours", "ours", case, {"backend": backend, **options})


def against_torch_layer(case: MoeCase, backend: str) -> list[Contender]:
    gathers = [MoeTorch("gathers", "reference", case, {"gathered_gradients": True})] if case.backward else []
    return [MoeTorch("torch", "baseline", case, {}), *with_auto(moe_ours(case, backend)), *gathers]
