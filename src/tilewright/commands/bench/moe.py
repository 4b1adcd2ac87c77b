"""The expert layer as a case: its tensors, its float64 reference, and our call of it."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.candidates import OurCandidate
from tilewright.commands.bench.cases import DTYPES, normal_source
from tilewright.lowering.torch_weights import member
from tilewright.measure.timing import sets_to_rotate
from tilewright.planning import choice, fusion
from tilewright.spec.activations import activate
from tilewright.spec.plan import Plan, Request, counted
from tilewright.spec.problem import SCALE_BLOCK, Gated, ceil_div

GPT_OSS_GATE = Gated(interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)
ROUTING_SKEW = 0.4
"""The spread of the experts' mean logits, against 1 between tokens. The busiest get several times the mean load."""
ROW_TOLERANCE = 0.02
"""A row's error over its norm plus that of a typical row. The roundings between a bf16 layer's steps use about half."""
FP8_ROW_TOLERANCE = 0.1
"""The same where operands are rounded to e4m3 on the way, each by about 3%."""
_FP8_ROWS = 16
"""The rows of a weight's gradient that are judged together in FP8. One row may hang on a single rounded factor."""
_FP8_STD = 32.0
"""Of drawn e4m3 weights. Their largest value, 448, is then out of reach."""
_WEIGHT_SEEDS = 1000
"""Where the weights' seeds begin, clear of the tokens'."""
_FEW_TOKENS = 1024
_PER_TOKEN = ("x", "expert_weights")
_weights_in_use: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()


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
    scales: Mapping[str, Tensor] = MappingProxyType({})
    """Of 128×128 blocks, by the names of the weights that are FP8."""


LayerResult = tuple[Tensor, MoeTensors | None]
"""The result, and the gradients if the case has a backward pass."""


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
    precision: str | None = None
    """With `fp8`, the weights are FP8 too, unless they are trained."""
    skewed: bool = True
    title: str = field(default="", compare=False)

    def __str__(self) -> str:
        return self._label(f"to {self.top_k} of {self.experts} experts", "gpt-oss" * self.gpt_oss, self.routing_name)

    def _label(self, where: str, *marks: str) -> str:
        sizes, dtype = f"{self.hidden}x{self.intermediate}", self.dtype * (self.dtype != MoeCase.dtype)
        words = (self.token_count, where, sizes, dtype, self.precision, *marks, "training" * self.backward)
        return " ".join(filter(None, words))

    @property
    def token_count(self) -> str:
        return counted(self.tokens, "token")

    @property
    def routing_name(self) -> str:
        return "skewed" if self.skewed else "even"

    @property
    def family(self) -> str:
        work = "training" if self.backward else self._forward_family
        return f"{work}, FP8" if self.precision else work

    @property
    def _forward_family(self) -> str:
        return "8 to 512 tokens" if 8 <= self.tokens <= 512 else self.token_count

    @property
    def activation(self) -> str | Gated:
        return GPT_OSS_GATE if self.gpt_oss else Gated()

    @property
    def has_biases(self) -> bool:
        return self.gpt_oss

    @property
    def has_fp8_weights(self) -> bool:
        return self.precision is not None and not self.backward

    @property
    def is_plain(self) -> bool:
        """Whether it is routed SwiGLU on bf16 tokens with no bias, which is what other libraries' layers run."""
        return self.experts > 1 and not self.gpt_oss and self.dtype == "bf16"

    @property
    def flops(self) -> int:
        return (3 if self.backward else 1) * 2 * self.tokens * self.top_k * self._expert_elements

    @functools.cached_property
    def bytes_moved(self) -> int:
        """The weights of the experts in use, the tokens and the result."""
        itemsize, weights = DTYPES[self.dtype].itemsize, len(self.routing()[0].unique()) * self._expert_elements
        return round(weights * self._weight_size) + 2 * self.tokens * self.hidden * itemsize

    @property
    def operand_sets(self) -> int:
        """One is enough where every call reads all the experts, as another set would read the same."""
        return 1 if self.backward or self.tokens >= self.experts > 1 else sets_to_rotate(self.bytes_moved)

    @property
    def _weight_size(self) -> float:
        """The bytes of an element."""
        return 1 if self.has_fp8_weights else DTYPES[self.dtype].itemsize

    @property
    def _up_width(self) -> int:
        return (2 if isinstance(self.activation, Gated) else 1) * self.intermediate

    @property
    def _expert_elements(self) -> int:
        return self.hidden * (self._up_width + self.intermediate)

    def routing(self) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights. They are drawn on the CPU, so that every card gets the same."""
        generator = torch.Generator().manual_seed(0)
        popularity = self.skewed * ROUTING_SKEW * torch.randn(self.experts, generator=generator)
        logits, ids = (popularity + torch.randn(self.tokens, self.experts, generator=generator)).topk(self.top_k)
        return ids, logits.softmax(-1)

    def operands(self, device: str, seed: int = 0) -> MoeOperands:
        """Random normal operands. Seeds share the experts, and put the same loads on different ones."""
        normal = normal_source(self.dtype, device, seed)
        # A clamp's gradient jumps at its limit, where a rounding picks the side. So only a forward case reaches it.
        gain = 3.0 if self.gpt_oss and not self.backward else 1.0
        sizes = {"gate_up": (self._up_width, self.hidden, gain), "down": (self.hidden, self.intermediate, 1.0)}
        weights, scales = {}, {}
        for number, (name, (n, k, gain)) in enumerate(sizes.items()):
            # A lone expert cannot stay out of the cache by being passed over, so each seed has its own.
            key = (self, device, _WEIGHT_SEEDS + number + 2 * seed * (self.experts == 1))
            if (weight := _weights_in_use.get(key)) is None:
                weight = _weights_in_use[key] = self._weight(*key[1:], n, k, gain * k**-0.5)
            weights[name] = weight
            if self.has_fp8_weights:
                blocks = normal(self.experts, ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK), std=0.25)
                scales[name] = blocks.float().exp() * (gain * k**-0.5 / _FP8_STD)
        ids, expert_weights = self.routing()
        inputs = MoeTensors(
            x=normal(self.tokens, self.hidden),
            **weights,
            expert_weights=expert_weights.to(device, DTYPES[self.dtype]),
            gate_up_bias=normal(self.experts, self._up_width, std=0.5) if self.has_biases else None,
            down_bias=normal(self.experts, self.hidden, std=0.5) if self.has_biases else None,
        )
        out_grad = normal(self.tokens, self.hidden) if self.backward else None
        return MoeOperands(inputs, ((ids + seed) % self.experts).to(device), out_grad, scales)

    def _weight(self, device: str, seed: int, n: int, k: int, std: float) -> Tensor:
        normal = normal_source(self.dtype, device, seed)
        if self.has_fp8_weights:
            return normal(self.experts, n, k, std=_FP8_STD).to(torch.float8_e4m3fn)
        return normal(self.experts, k, n, std=std).mT if self.gpt_oss else normal(self.experts, n, k, std=std)

    def verify_other(self, call: Callable[[MoeOperands], LayerResult], operands: MoeOperands) -> None:
        """Raise AssertionError unless a call's result and gradients are near float64's."""
        out, gradients = call(operands)
        if self.backward and gradients is None:
            raise AssertionError("it gave no gradients")
        tolerance = FP8_ROW_TOLERANCE if self.precision else ROW_TOLERANCE
        assert_layer_accurate(out, gradients, operands, self.activation, tolerance)


def assert_layer_accurate(
    out: Tensor,
    gradients: MoeTensors | None,
    operands: MoeOperands,
    activation: str | Gated,
    tolerance: float = ROW_TOLERANCE,
) -> None:
    """Check every row of a result and its gradients against float64, one expert at a time to save memory."""
    inputs, expert_ids, out_grad, scales = operands
    needs_grad, assert_near = gradients is not None, functools.partial(_assert_rows_near, tolerance)
    is_fp8 = tolerance > ROW_TOLERANCE
    x, expert_weights = (_wide(getattr(inputs, name), needs_grad) for name in _PER_TOKEN)
    stacked = {name: each for name, each in inputs._asdict().items() if name not in _PER_TOKEN and each is not None}
    frozen = {name: each for name, each in stacked.items() if isinstance(each, tw.Quantized)}
    exact, chosen = torch.zeros_like(x), set(expert_ids.unique().tolist())
    for expert in (each for each in range(inputs.gate_up.shape[0]) if needs_grad or each in chosen):
        tokens, slots = (expert_ids == expert).nonzero(as_tuple=True)
        own = {
            name: _wide(each[expert], needs_grad) for name, each in stacked.items() if name not in {*scales, *frozen}
        }
        own |= {name: member(each, expert).dequantize(inputs.x.dtype).double() for name, each in frozen.items()}
        for name, scale in scales.items():
            own[name] = tw.Quantized(stacked[name][expert], scale[expert]).dequantize(torch.float64)
        inner = activate(F.linear(x[tokens], own["gate_up"], own.get("gate_up_bias")), activation)
        share = F.linear(inner, own["down"], own.get("down_bias")) * expert_weights[tokens, slots, None]
        exact.index_add_(0, tokens, share.detach())
        if gradients is not None and out_grad is not None:
            share.backward(out_grad[tokens].double())
            for name, each in ((name, each) for name, each in own.items() if name not in frozen):
                found = getattr(gradients, name)
                found = None if found is None else found[expert]
                assert_near(f"the gradient of {name}[{expert}]", found, each.grad, _FP8_ROWS if is_fp8 else 1)
    assert_near("the result", out, exact)
    if gradients is not None:
        assert_near("the gradient of x", gradients.x, x.grad)
        if inputs.gate_up.shape[0] > 1:  # a dense layer has no routing weights
            # Among thousands of rows of k elements, some are several times as wrong as a typical one.
            rows = len(x) if is_fp8 or len(x) > _FEW_TOKENS else 1
            assert_near("the gradient of expert_weights", gradients.expert_weights, expert_weights.grad, rows)


def _wide(tensor: Tensor, needs_grad: bool) -> Tensor:
    return tensor.detach().double().requires_grad_(needs_grad)


def _assert_rows_near(tolerance: float, name: str, found: Tensor | None, exact: Tensor | None, rows: int = 1) -> None:
    """Judge so many rows at a time by their norm."""
    assert exact is not None
    if found is None or found.shape != exact.shape:
        raise AssertionError(f"{name} is not a tensor of shape {list(exact.shape)}")
    by_row = (torch.atleast_2d(each).norm(dim=-1) for each in (found - exact, exact))
    errors, norms = (F.pad(each, (0, -len(each) % rows)).view(-1, rows).norm(dim=-1) for each in by_row)
    # A row that is small only because its terms cancel carries the error of an ordinary one.
    bounds = tolerance * (norms + norms.square().mean().sqrt())
    ratios = (errors / bounds).masked_fill(errors == 0, 0).nan_to_num(nan=math.inf, posinf=math.inf)
    worst, row = ratios.max(0)
    if worst > 1:
        raise AssertionError(
            f"row {int(row) * rows} of {name} is {float(errors[row]):.3g} away from float64's: "
            f"{float(worst):.3g} times the allowed error"
        )


def interleaved(gate_up: Tensor) -> Tensor:
    """A copy of [E, 2I, H] in which gates and ups alternate, as some peers want them."""
    return gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


def step(forward: Callable[[MoeOperands], Tensor], operands: MoeOperands) -> LayerResult:
    """Run a layer forward, and backward if the operands hold its result's gradient."""
    if operands.out_grad is None:
        return forward(operands), None
    # New leaves have no gradient to add to, and no tie to the stream of an earlier call.
    leaves = MoeTensors._make(
        each.detach().requires_grad_() if isinstance(each, Tensor) else each for each in operands.inputs
    )
    out = forward(operands._replace(inputs=leaves))
    out.backward(operands.out_grad)
    return out.detach(), MoeTensors._make(each.grad if isinstance(each, Tensor) else None for each in leaves)


@dataclass
class Layer(OurCandidate):
    """A candidate that is a whole layer. No plans describe all its kernels, so only a call compiles them."""

    case: MoeCase

    def __call__(self, operands: MoeOperands) -> LayerResult:
        return step(self.forward, operands)

    def forward(self, operands: MoeOperands) -> Tensor:
        raise NotImplementedError


class MoeTilewright(Layer):
    def forward(self, operands: MoeOperands) -> Tensor:
        case, tensors = self.case, operands.inputs._asdict()
        tensors |= {name: tw.Quantized(tensors[name], scale) for name, scale in operands.scales.items()}
        options = {"activation": case.activation, "precision": case.precision, **self.options}
        return tw.moe(**tensors, expert_ids=operands.expert_ids, **options)


class MoeWithPlans(MoeTilewright):
    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        """The grouped products that `tw.moe` is made of, on many 16-bit tokens."""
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


def _gathering(plan: Plan, top_k: int, request: Request) -> Plan | None:
    """The plan of the first product, if that picks its tokens itself."""
    assert plan.problem and plan.problem.groups and plan.device
    problem = plan.problem._replace(groups=plan.problem.groups._replace(gathered=True))
    if not fusion.gains_by_gathering(problem, plan.device, request):
        return None
    return replace(choice.explain(problem, plan.device, request), _form=plan._form._replace(gather_repeats=top_k))


def moe_ours(case: MoeCase, backend: str, **options: Any) -> MoeWithPlans:
    return MoeWithPlans("ours", "ours", case, {"backend": backend, **options})
