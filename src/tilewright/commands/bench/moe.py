"""The expert layer as a case: its tensors, its float64 reference, torch's version of it, and its candidates."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.candidates import Candidate, with_auto
from tilewright.commands.bench.cases import DTYPES, normal_source
from tilewright.measure.results import Role
from tilewright.measure.timing import sets_to_rotate
from tilewright.planning import choice, fusion
from tilewright.spec.activations import activate, gate_factor, up_factor
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import Gated

GPT_OSS_GATE = Gated(interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)
ROUTING_SKEW = 0.4
"""The spread of the experts' mean logits, against 1 between tokens. The busiest get several times the mean load."""
ROW_TOLERANCE = 0.02
"""A row's error over its norm plus that of a typical row. The roundings between a bf16 layer's steps use about half."""
_PER_TOKEN = ("x", "expert_weights")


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
    """One layer's experts, with its tokens already routed."""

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

    def verify_other(self, call: Callable[[MoeOperands], Any], operands: MoeOperands) -> None:
        """Raise AssertionError unless a call's result and gradients, which it returns as a pair, are near float64's."""
        out, gradients = call(operands)
        if self.backward and gradients is None:
            raise AssertionError("it gave no gradients")
        assert_layer_accurate(out, gradients, operands, self.activation)


def assert_layer_accurate(out: Tensor, gradients: MoeTensors | None, operands: MoeOperands, gated: Gated) -> None:
    """Check every row of a result and its gradients against float64, one expert at a time to save memory."""
    inputs, expert_ids, out_grad = operands
    needs_grad = gradients is not None
    x, expert_weights = (_wide(getattr(inputs, name), needs_grad) for name in _PER_TOKEN)
    stacked = {name: each for name, each in inputs._asdict().items() if name not in _PER_TOKEN and each is not None}
    exact = torch.zeros_like(x)
    for expert in range(len(inputs.gate_up)):
        tokens, slots = (expert_ids == expert).nonzero(as_tuple=True)
        own = {name: _wide(each[expert], needs_grad) for name, each in stacked.items()}
        inner = activate(F.linear(x[tokens], own["gate_up"], own.get("gate_up_bias")), gated)
        share = F.linear(inner, own["down"], own.get("down_bias")) * expert_weights[tokens, slots, None]
        exact.index_add_(0, tokens, share.detach())
        if gradients is not None and out_grad is not None:
            share.backward(out_grad[tokens].double())
            for name, each in own.items():
                found = getattr(gradients, name)
                _assert_rows_near(
                    f"the gradient of {name}[{expert}]", None if found is None else found[expert], each.grad
                )
    _assert_rows_near("the result", out, exact)
    if gradients is not None:
        _assert_rows_near("the gradient of x", gradients.x, x.grad)
        _assert_rows_near("the gradient of expert_weights", gradients.expert_weights, expert_weights.grad)


def _wide(tensor: Tensor, needs_grad: bool) -> Tensor:
    return tensor.detach().double().requires_grad_(needs_grad)


def _assert_rows_near(name: str, found: Tensor | None, exact: Tensor | None) -> None:
    assert exact is not None
    if found is None or found.shape != exact.shape:
        raise AssertionError(f"{name} is not a tensor of shape {list(exact.shape)}")
    errors, norms = (torch.atleast_2d(each).norm(dim=-1) for each in (found - exact, exact))
    # A row that is small only because its terms cancel carries the error of an ordinary one.
    bounds = ROW_TOLERANCE * (norms + norms.square().mean().sqrt())
    ratios = (errors / bounds).masked_fill(errors == 0, 0).nan_to_num(nan=math.inf, posinf=math.inf)
    worst, row = ratios.max(0)
    if worst > 1:
        raise AssertionError(
            f"row {int(row)} of {name} is {float(errors[row]):.3g} away from float64's: "
            f"{float(worst):.3g} times the allowed error"
        )


def torch_moe(inputs: MoeTensors, expert_ids: Tensor, gated: Gated, *, gathered_gradients: bool = False) -> Tensor:
    """The layer from `torch._grouped_mm` and torch's operations, with no wait for the GPU.

    With `gathered_gradients`, a hand-written backward gathers rows where autograd's would scatter and add.
    """
    x, gate_up, down, expert_weights, gate_up_bias, down_bias = inputs
    tokens, top_k = expert_ids.shape
    experts = torch.arange(len(gate_up), device=x.device)
    sorted_ids, slots = expert_ids.flatten().sort(stable=True)
    offs = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    places = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=x.device))
    # Indexing the biases would make their gradient a serial sum over each expert's rows, which is far slower.
    one_hot = None if gate_up_bias is None else (sorted_ids[:, None] == experts).to(x.dtype)

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = torch._grouped_mm(rows, weight.mT, offs)
        return product if bias is None or one_hot is None else product.addmm_(one_hot, bias)

    def gather(rows: Tensor, sources: Tensor, copies: Tensor) -> Tensor:
        return _Gather.apply(rows, sources, copies) if gathered_gradients else rows[sources]

    # One name throughout, so that each step's input is freed unless the backward pass needs it.
    rows = gather(x, slots // top_k, places)
    rows = linear(rows, gate_up, gate_up_bias)
    rows = _activate(rows, gated)
    rows = linear(rows, down, down_bias)
    rows = gather(rows, places, slots)
    return (rows.view(tokens, top_k, -1) * expert_weights[..., None]).sum(1)


def _activate(preact: Tensor, gated: Gated) -> Tensor:
    # Each of these has one kernel for its backward. Two slices would each fill a whole gradient with zeros.
    gate, up = preact.unflatten(-1, (-1, 2)).unbind(-1) if gated.interleaved else preact.chunk(2, -1)
    return gate_factor(gate, gated) * up_factor(up, gated)


class _Gather(torch.autograd.Function):
    """`rows[sources]`, where every row is copied equally often and `copies` lists each row's destinations in turn."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, copies: Tensor) -> Tensor:
        ctx.save_for_backward(copies)
        ctx.copies_per_row = len(sources) // len(rows)
        return rows[sources]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (copies,) = ctx.saved_tensors
        grad = grad[copies]
        return grad if ctx.copies_per_row == 1 else grad.unflatten(0, (-1, ctx.copies_per_row)).sum(1), None, None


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
        self.case.verify_other(self, operands)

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
    if not fusion.gains_by_gathering(problem, plan.device, request):
        return None
    return replace(choice.explain(problem, plan.device, request), _form=plan._form._replace(gather_repeats=top_k))


class MoeTorch(_Layer):
    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        return {}

    def _forward(self, inputs: MoeTensors, expert_ids: Tensor) -> Tensor:
        return torch_moe(inputs, expert_ids, self.case.activation, **self.options)


def moe_ours(case: MoeCase, backend: str, **options: Any) -> MoeTilewright:
    return MoeTilewright("ours", "ours", case, {"backend": backend, **options})


def against_torch_layer(case: MoeCase, backend: str) -> list[Candidate]:
    gathers = [MoeTorch("gathers", "reference", case, {"gathered_gradients": True})] if case.backward else []
    return [MoeTorch("torch", "baseline", case, {}), *with_auto(moe_ours(case, backend)), *gathers]
