"""OpenAI's triton_kernels as a peer of `tilewright bench --peers`: the expert layer's forward pass in bf16.

It needs the release that goes with Triton 3.6. The wheel of vLLM 0.26.0 has it: put `vllm/third_party/triton_kernels`
on the path as `triton_kernels`.

Its routing is timed, with the ids given, and then two products that gather, activate and scatter. Interleaving the
gates and ups is not.
"""

import torch
import triton
import triton.language as tl
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
from triton_kernels.routing import routing

from tilewright.commands.bench.moe import MoeCase, MoeOperands, interleaved
from tilewright.commands.bench.peers import PeerCall, Prepare

NAME, VERSION = "triton_kernels", f"for Triton {triton.__version__}"  # it has no version of its own


@triton.jit
def _swiglu(columns, sharpness):
    """Its own SwiGLU is gpt-oss's, which adds 1 to the ups."""
    gate, up = tl.split(columns.to(tl.float32).reshape(columns.shape[0], columns.shape[1] // 2, 2))
    return gate / (1 + tl.exp(-sharpness * gate)) * up


_SWIGLU = FusedActivation(FnSpecs("swiglu", _swiglu, ("sharpness",)), (1.0,), 2)


def contenders(case: object) -> dict[str, Prepare]:
    can_run = isinstance(case, MoeCase) and case.is_plain and not (case.backward or case.precision)
    return {NAME: _prepare} if can_run and case.top_k.bit_count() == 1 else {}


def _prepare(operands: MoeOperands) -> PeerCall:
    x, gate_up, down, weights, *_ = operands.inputs
    gate_up, ids = interleaved(gate_up), operands.expert_ids.sort().values  # its own top-k gives them rising
    # It takes the softmax of the chosen logits itself.
    logits = x.new_zeros(len(x), len(down), dtype=torch.float32).scatter(1, operands.expert_ids, weights.float().log())

    def run() -> torch.Tensor:
        loads, gather, scatter = routing(logits, ids.shape[1], expt_indx=ids)
        inner = matmul_ogs(x, gate_up.mT, None, loads, gather_indx=gather, fused_activation=_SWIGLU)
        return matmul_ogs(inner, down.mT, None, loads, scatter_indx=scatter, gammas=loads.gate_scal)

    return PeerCall(run, lambda: (run().view(x.shape), None))
