"""OpenAI's triton_kernels as a peer of `tilewright bench --peers`: the expert layer's forward pass, in bf16 or MXFP4.

It needs the release that goes with Triton 3.6. The wheel of vLLM 0.26.0 has it: put `vllm/third_party/triton_kernels`
on the path as `triton_kernels`.

Its routing is timed, with the ids given, and then two products that gather, activate and scatter. Interleaving the
gates and ups is not, and nor is rewriting MXFP4 weights into its own layouts.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
from triton_kernels.routing import routing

from tilewright.commands.bench.four_bit import FourBitMoeCase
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
    is_mxfp4 = isinstance(case, FourBitMoeCase) and case.format == "mxfp4" and case.in_16_bits.is_plain
    can_run = isinstance(case, MoeCase) and (case.is_plain or is_mxfp4) and not (case.backward or case.precision)
    return {NAME: _prepare} if can_run and case.top_k.bit_count() == 1 else {}


def _prepare(operands: MoeOperands) -> PeerCall:
    x, gate_up, down, weights, *_ = operands.inputs
    ids = operands.expert_ids.sort().values  # its own top-k gives them rising
    # It takes the softmax of the chosen logits itself.
    logits = x.new_zeros(len(x), down.shape[0], dtype=torch.float32)
    logits = logits.scatter(1, operands.expert_ids, weights.float().log())
    if isinstance(down, torch.Tensor):
        first, second = _product(interleaved(gate_up).mT), _product(down.mT)
    else:
        first, second = _mxfp4_product(*map(interleaved, gate_up)), _mxfp4_product(*down)

    def run() -> torch.Tensor:
        loads, gather, scatter = routing(logits, ids.shape[1], expt_indx=ids)
        inner = first(x, loads, gather_indx=gather, fused_activation=_SWIGLU)
        return second(inner, loads, scatter_indx=scatter, gammas=loads.gate_scal)

    return PeerCall(run, lambda: (run().view(x.shape), None))


def _product(weight: object, **fixed: object) -> Callable[..., torch.Tensor]:
    return lambda rows, loads, **options: matmul_ogs(rows, weight, None, loads, **options, **fixed)


def _mxfp4_product(values: torch.Tensor, scale: torch.Tensor) -> Callable[..., torch.Tensor]:
    """In the layouts that vLLM gives it, and under vLLM's constraint for Hopper."""
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig
    from triton_kernels.matmul_ogs_details import opt_flags
    from triton_kernels.numerics import InFlexData
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    of_values, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    of_scales, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    padded = torch.nn.functional.pad(scale, (0, -scale.shape[-1] % 4))
    scales = convert_layout(wrap_torch_tensor(padded.mT), of_scales, **scale_options)
    product = _product(
        convert_layout(wrap_torch_tensor(values.mT, dtype=FP4), of_values, **value_options),
        precision_config=PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=InFlexData())),
    )

    def constrained(*arguments: object, **options: object) -> torch.Tensor:
        opt_flags.update_opt_flags_constraints({"split_k": 1})
        try:
            return product(*arguments, **options)
        finally:
            opt_flags.reset_opt_flags_constraints()

    return constrained
