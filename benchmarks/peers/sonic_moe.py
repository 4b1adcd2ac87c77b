"""SonicMoE as a peer of `tilewright bench --peers`: the expert layer on many tokens, forward and in training.

It needs a Hopper GPU, and einops. With torch 2.11:

    pip install --no-deps sonic-moe==0.1.2.post1 quack-kernels==0.3.11 apache-tvm-ffi==0.1.11 \\
        nvidia-cutlass-dsl==4.4.2 nvidia-cutlass-dsl-libs-base==4.4.2

This is its top-k layer from after the router, so sorting the choices is timed. Interleaving the gates and ups is not.
It has no FP8, so beside our FP8 training it runs in bf16. To save time, its tuners try only the configurations below.
"""

from __future__ import annotations

import functools
import random

import sonicmoe
import torch
import triton.testing
from quack import autotuner, gemm_interface
from sonicmoe import functional
from sonicmoe.enums import ActivationType
from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel
from torch import Tensor

from tilewright.commands.bench.moe import LayerResult, MoeCase, MoeOperands, interleaved, step
from tilewright.commands.bench.peers import PeerCall, Prepare

NAME, VERSION = "SonicMoE", sonicmoe.__version__

_LEAST_TOKENS = 512
"""It is built for training, and on fewer tokens it is far behind the other peers."""
_TILES = {  # rows, columns, ping-pong, and the cluster's rows and columns
    (128, 256, False, 2, 1),
    (128, 256, False, 1, 2),
    (128, 192, True, 2, 1),
    (128, 128, True, 2, 1),
    (128, 128, True, 1, 2),
    (256, 128, False, 2, 1),
    (256, 192, False, 2, 1),
}
_SUMS = {(1024, 1, 4), (2048, 1, 8), (512, 2, 4), (1024, 2, 4), (512, 4, 4), (256, 8, 4)}  # columns, choices, warps


def _narrow_the_tuners() -> None:
    def is_tried(tile) -> bool:
        found = (tile.tile_m, tile.tile_n, tile.pingpong, tile.cluster_m, tile.cluster_n)
        return tile.device_capacity == 9 and not tile.swap_ab and found in _TILES

    autotuner._gpu_warmup = lambda: None  # the race keeps the chip warm
    autotuner.Autotuner._precompile = lambda *arguments, **options: None  # the benchmark has workers of its own
    for tuner in (gemm_interface.gemm_tuned, gemm_interface.gemm_gated_tuned, gemm_interface.gemm_dgated_tuned):
        tuner.configs = [each for each in tuner.configs if is_tried(each.kwargs["config"])]
        random.shuffle(tuner.configs)  # so that those workers compile different ones
        tuner.cache_results = False  # they share the GPU, which spoils their timings
        tuner.do_bench = functools.partial(triton.testing.do_bench, warmup=1, rep=6)
    sums = token_gather_sum_kernel
    sums.configs = [c for c in sums.configs if (c.kwargs["BLOCK_H"], c.kwargs["BLOCK_K"], c.num_warps) in _SUMS]
    sums.do_bench = functools.partial(triton.testing.do_bench, warmup=1, rep=3)


_narrow_the_tuners()


def contenders(case: object) -> dict[str, Prepare]:
    can_run = isinstance(case, MoeCase) and case.is_plain and not case.has_fp8_weights and case.tokens >= _LEAST_TOKENS
    return {NAME: _prepare} if can_run and torch.cuda.get_device_capability()[0] == 9 else {}


def _prepare(operands: MoeOperands) -> PeerCall:
    token_gather_sum_kernel.cache.clear()  # its key leaves out the count of tokens
    inputs = operands.inputs
    inputs = inputs._replace(gate_up=interleaved(inputs.gate_up), expert_weights=inputs.expert_weights.float())
    run = functools.partial(step, _layer, operands._replace(inputs=inputs, expert_ids=operands.expert_ids.int()))

    def result() -> LayerResult:
        out, gradients = run()
        if gradients is None:
            return out, None
        return out, gradients._replace(gate_up=torch.cat((gradients.gate_up[:, ::2], gradients.gate_up[:, 1::2]), 1))

    return PeerCall(run, result)


def _layer(operands: MoeOperands) -> Tensor:
    (x, gate_up, down, weights, *_), ids = operands.inputs, operands.expert_ids
    (tokens, top_k), experts, is_inference = ids.shape, len(down), operands.out_grad is None
    loads, offsets = ids.new_empty(experts), ids.new_empty(experts + 1)
    order = [ids.new_empty(ids.numel()) for _ in range(3)]  # each row's token and choice, and each choice's row
    functional.TC_topk_router_metadata_triton(ids, experts, loads, offsets, *order)
    routing = (top_k, *order, None, False, ActivationType.SWIGLU)
    up = functional._UpProjection.apply(
        x, gate_up.permute(1, 2, 0), None, offsets, ids.numel(), *routing, is_inference, False
    )
    return functional._DownProjection.apply(*up, down.permute(1, 2, 0), None, weights, offsets, tokens, *routing)
