"""The suites of whole layers, `moe` and `mlp`: their cases, torch's versions of them, and their floor."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.candidates import Candidate, compiled_anew, with_auto
from tilewright.commands.bench.cases import normal_source
from tilewright.commands.bench.moe import Layer, MoeCase, MoeOperands, MoeTensors, MoeTilewright
from tilewright.measure.timing import ROUNDS, copy_bandwidth_gb_s, elapsed_us
from tilewright.spec.activations import activate, gate_factor, resolve, up_factor
from tilewright.spec.problem import Gated

_PRECISIONS = (None, "fp8")
_LARGE_SIDE = 8192


@dataclass(frozen=True, kw_only=True)
class MlpCase(MoeCase):
    """A dense layer. Its tensors are those of one expert that takes every token with a weight of 1."""

    experts: int = 1
    top_k: int = 1
    function: str = "swiglu"
    bias: bool = False

    def __str__(self) -> str:
        return self._label("through", "bias+" * self.bias + self.function)

    @property
    def routing_name(self) -> str:
        return ""

    @property
    def _forward_family(self) -> str:
        return "1 to 64 tokens"

    @property
    def activation(self) -> str | Gated:
        return resolve(self.function) or self.function

    @property
    def has_biases(self) -> bool:
        return self.bias


QWEN3 = MoeCase(8192, experts=128, top_k=8, hidden=2048, intermediate=768, title="Qwen3-30B-A3B")
OLMOE = MoeCase(8192, experts=64, top_k=8, hidden=2048, intermediate=1024, title="OLMoE-1B-7B")
MIXTRAL = MoeCase(8192, experts=8, top_k=2, hidden=4096, intermediate=14336, title="Mixtral-8x7B")
GPT_OSS = MoeCase(8192, experts=32, top_k=4, hidden=2880, intermediate=2880, gpt_oss=True, title="gpt-oss-20b")
PLAIN_LAYERS = (
    QWEN3,
    OLMOE,
    MIXTRAL,
    replace(GPT_OSS, gpt_oss=False, title="gpt-oss-20b, plain"),
    MoeCase(8192, experts=32, top_k=8, hidden=7168, intermediate=2048, title="DeepSeek-V3, EP8"),
    MoeCase(8192, experts=256, top_k=8, hidden=7168, intermediate=256, title="DeepSeek-V3, TP8"),
)


def _expert_layers() -> Iterator[MoeCase]:
    forward = ((tokens, False) for tokens in (1, 2, 8, 16, 64, 512, 8192))
    for precision, (tokens, backward) in itertools.product(_PRECISIONS, (*forward, (8192, True), (24576, True))):
        work: Any = {"tokens": tokens, "backward": backward, "precision": precision}
        for skewed in (False, True) if tokens >= 64 else (False,):  # a few tokens have no loads to skew
            yield from (replace(layer, **work, skewed=skewed) for layer in PLAIN_LAYERS)
        if precision is None and tokens in (1, 64, 8192):
            yield replace(GPT_OSS, **work, skewed=False)


_DENSE_LAYERS = (
    MlpCase(16384, hidden=768, intermediate=3072, function="gelu_tanh", bias=True, title="GPT-2 small"),
    MlpCase(16384, hidden=1024, intermediate=4096, function="gelu", bias=True, title="ViT-L"),
    MlpCase(16384, hidden=2048, intermediate=8192, title="Llama-3.2 1B"),
    MlpCase(16384, hidden=4096, intermediate=14336, title="Llama-3 8B"),
)
MOE = tuple(_expert_layers())
MLP = (
    *(replace(layer, backward=True, precision=precision) for precision in _PRECISIONS for layer in _DENSE_LAYERS),
    *(replace(layer, tokens=tokens) for tokens in (1, 16, 64) for layer in _DENSE_LAYERS),
)
MOE_FAMILIES = {
    case.family: "torch has no grouped product for scales in blocks" if case.precision else "against torch._grouped_mm"
    for case in MOE
}
MLP_FAMILIES = {case.family: "against compiled torch in 16 bits" for case in MLP}


def torch_moe(inputs: MoeTensors, expert_ids: Tensor, gated: str | Gated) -> Tensor:
    """The layer from `torch._grouped_mm` and torch's operations, with no wait for the GPU."""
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

    # One name throughout, so that each step's input is freed unless the backward pass needs it.
    rows = x[slots // top_k]
    rows = linear(rows, gate_up, gate_up_bias)
    rows = _activate(rows, gated)
    rows = linear(rows, down, down_bias)
    rows = rows[places]
    return (rows.view(tokens, top_k, -1) * expert_weights[..., None]).sum(1)


def _activate(preact: Tensor, gated: str | Gated) -> Tensor:
    if isinstance(gated, str):
        return activate(preact, gated)
    # Each of these has one kernel for its backward. Two slices would each fill a whole gradient with zeros.
    gate, up = preact.unflatten(-1, (-1, 2)).unbind(-1) if gated.interleaved else preact.chunk(2, -1)
    return gate_factor(gate, gated) * up_factor(up, gated)


class MoeTorch(Layer):
    def forward(self, operands: MoeOperands) -> Tensor:
        return torch_moe(operands.inputs, operands.expert_ids, self.case.activation)


def _dense_tensors(operands: MoeOperands) -> list[Any]:
    """`x`, the two weights and their biases. Unlike an index, `squeeze` adds no kernel to the backward pass."""
    x, gate_up, down, _, *biases = operands.inputs
    return [x, *(None if each is None else each.squeeze(0) for each in (gate_up, down, *biases))]


class MlpTilewright(Layer):
    def forward(self, operands: MoeOperands) -> Tensor:
        x, gate_up, down, gate_up_bias, down_bias = _dense_tensors(operands)
        options: Any = {"activation": self.case.activation, "precision": self.case.precision, **self.options}
        return tw.mlp(x, gate_up, down, gate_up_bias=gate_up_bias, down_bias=down_bias, **options)


class TwoLinears(Layer):
    def forward(self, operands: MoeOperands) -> Tensor:
        x, gate_up, down, gate_up_bias, down_bias = _dense_tensors(operands)
        inner = tw.linear(x, gate_up, gate_up_bias, activation=self.case.activation, precision=self.case.precision)
        return tw.linear(inner, down, down_bias, precision=self.case.precision)


def _torch_mlp(activation: str | Gated, x: Tensor, gate_up: Tensor, down: Tensor, *biases: Tensor | None) -> Tensor:
    return F.linear(_activate(F.linear(x, gate_up, biases[0]), activation), down, biases[1])


class MlpCompiled(Layer):
    @functools.cached_property
    def _compiled(self) -> Callable[..., Tensor]:
        # Workers that compile ahead share the GPU, so what Inductor's tuner finds there must not be kept.
        return compiled_anew(_torch_mlp, options={"autotune_local_cache": False})

    def forward(self, operands: MoeOperands) -> Tensor:
        return self._compiled(self.case.activation, *_dense_tensors(operands))


def against_torch_layer(case: MoeCase, backend: str) -> list[Candidate]:
    baseline = [] if case.precision else [MoeTorch("torch", "baseline", case, {})]
    return [*baseline, *with_auto(MoeTilewright("ours", "ours", case, {"backend": backend}))]


def against_compiled_mlp(case: MlpCase, backend: str) -> list[Candidate]:
    return [
        MlpCompiled("compiled", "baseline", case, {}),
        *with_auto(MlpTilewright("ours", "ours", case, {"backend": backend})),
        TwoLinears("linears", "extra", case, {}),
    ]


def floor_us(case: MoeCase) -> float:
    """The time of the case's bytes at the card's copy rate, or of its arithmetic at cuBLAS's best rate if longer."""
    bytes_per_us, flops_per_us = card_rates(case.precision or case.dtype)
    return max(case.bytes_moved / bytes_per_us, case.flops / flops_per_us)


@functools.cache
def card_rates(dtype: str) -> tuple[float, float]:
    """The bytes of a large copy in a microsecond, and the operations of a large product."""
    normal = normal_source("bf16" if dtype == "fp8" else dtype, "cuda", 0)
    a, b = normal(_LARGE_SIDE, _LARGE_SIDE), normal(_LARGE_SIDE, _LARGE_SIDE).T
    product = functools.partial(torch.mm, a, b)
    if dtype == "fp8":
        one, a, b = a.new_ones((), dtype=torch.float32), a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        product = functools.partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16)
    product_us = statistics.median(elapsed_us(product) for _ in range(ROUNDS))
    return copy_bandwidth_gb_s() * 1e3, 2 * _LARGE_SIDE**3 / product_us
