"""vLLM's Triton expert layer as a peer of `tilewright bench --peers`: forward, in bf16 and in block FP8.

    pip install vllm==0.26.0

It launches the kernels of vLLM's `TritonExperts`, in their order, with int32 ids and fp32 routing weights.
`vLLM` has the configuration that vLLM picks. Only some layers have tuned ones, so `vLLM+tuned` borrows the nearest.
"""

from __future__ import annotations

import functools
import importlib
import json
import math
import re
from pathlib import Path

import torch
import triton.language as tl
import vllm
from torch import Tensor

from tilewright.commands.bench.moe import MoeCase, MoeOperands
from tilewright.commands.bench.peers import PeerCall, Prepare
from tilewright.spec.problem import SCALE_BLOCK

NAME, VERSION = "vLLM", vllm.__version__

_fused = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
_TUNED_FILE = re.compile(r"E=(\d+),N=(\d+),device_name=NVIDIA_(H100|H200)(?:_80GB_HBM3)?(,.*)?\.json")
_BLOCKS = [SCALE_BLOCK, SCALE_BLOCK]
_FP8 = torch.finfo(torch.float8_e4m3fn)
_LEAST_MAXIMUM = 1e-10

Config = dict[str, int]


def contenders(case: object) -> dict[str, Prepare]:
    if not isinstance(case, MoeCase) or not case.is_plain or case.backward:
        return {}
    if case.precision and (case.hidden % SCALE_BLOCK or case.intermediate % SCALE_BLOCK):
        return {}
    shapes = (case.experts, 2 * case.intermediate, case.hidden), (case.experts, case.hidden, case.intermediate)
    dtype, blocks = ("fp8_w8a8", _BLOCKS) if case.precision else (None, None)
    own, borrowed = _fused.try_get_optimal_moe_config(*shapes, case.top_k, dtype, case.tokens, blocks), _nearest(case)
    configs = {NAME: own} | ({f"{NAME}+tuned": borrowed} if borrowed not in (None, own) else {})
    return {name: functools.partial(_prepare, config) for name, config in configs.items()}


def _nearest(case: MoeCase) -> Config | None:
    """What vLLM tuned on a Hopper card for the most similar layer and batch. Of equals, this card's wins."""
    suffix = ",dtype=fp8_w8a8,block_shape=[128,128]" if case.precision else None
    card, files = torch.cuda.get_device_name(), []
    for path in Path(_fused.__file__).with_name("configs").glob("*.json"):
        if (name := _TUNED_FILE.fullmatch(path.name)) and name[4] == suffix:
            distance = 2 * abs(math.log(int(name[1]) / case.experts)) + abs(math.log(int(name[2]) / case.intermediate))
            files.append((distance, name[3] not in card, path))
    if not files:
        return None
    by_tokens = json.loads(min(files)[-1].read_text())
    return by_tokens[min(filter(str.isdigit, by_tokens), key=lambda tokens: abs(int(tokens) - case.tokens))]


def _prepare(config: Config, operands: MoeOperands) -> PeerCall:
    run = functools.partial(_layer, config, operands, operands.expert_ids.int(), operands.inputs.expert_weights.float())
    return PeerCall(run, lambda: (run(), None))


def _layer(config: Config, operands: MoeOperands, ids: Tensor, weights: Tensor) -> Tensor:
    x, down, is_fp8 = operands.inputs.x, operands.inputs.down, bool(operands.scales)
    (tokens, top_k), (experts, hidden, intermediate) = ids.shape, down.shape

    def empty_fp8(rows: int, width: int) -> tuple[Tensor, Tensor]:
        scales = x.new_empty(rows, width // SCALE_BLOCK, dtype=torch.float32)
        return x.new_empty(rows, width, dtype=torch.float8_e4m3fn), scales

    def product(rows: Tensor, scales: Tensor | None, name: str, routing_weights: Tensor | None) -> Tensor:
        weight, is_second = getattr(operands.inputs, name), routing_weights is not None
        out = x.new_empty(tokens, top_k, weight.shape[1])
        _fused.invoke_fused_moe_triton_kernel(
            *(rows, weight, out, scales, operands.scales.get(name), routing_weights, *assignment),
            mul_routed_weight=is_second,
            top_k=1 if is_second else top_k,
            config=config,
            compute_type=tl.bfloat16,
            use_fp8_w8a8=is_fp8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=_BLOCKS if is_fp8 else None,
        )
        return out

    rows, scales = empty_fp8(tokens, hidden) if is_fp8 else (x, None)
    if is_fp8:
        limits = _LEAST_MAXIMUM, _FP8.min, _FP8.max
        torch.ops._C.per_token_group_fp8_quant(x, rows, scales, SCALE_BLOCK, *limits, False, False, False)
    assignment = _fused._prepare_expert_assignment(ids, config, tokens, top_k, experts, None)
    preact = product(rows, scales, "gate_up", None).flatten(0, 1)
    if is_fp8:
        rows, scales = empty_fp8(len(preact), intermediate)
        torch.ops._C.silu_and_mul_per_block_quant(rows, preact, scales, SCALE_BLOCK, None, False)
    else:
        rows = x.new_empty(len(preact), intermediate)
        torch.ops._C.silu_and_mul(rows, preact)
    del preact  # vLLM puts the second product in its place
    out = torch.empty_like(x)
    torch.ops._moe_C.moe_sum(product(rows, scales, "down", weights), out, None, None)
    return out
