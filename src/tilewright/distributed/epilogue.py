"""The epilogue as a step of its own, after a collective or a fused kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.distributed.calls import RankCall
from tilewright.ops import eager
from tilewright.spec.activations import activate
from tilewright.spec.call import Call, Epilogue, Operand
from tilewright.spec.problem import Gated


def may_sum_in_out(call: RankCall) -> bool:
    return call.c is None and call.activation is None and call.out.is_contiguous()


def finish_sum(call: RankCall, total: Tensor) -> None:
    """Write the results from the sum of the partial products, which may be `out`, and may be overwritten."""
    bias, c, out, activation = call.bias, call.c, call.out, call.activation
    if c is None and activation is None:
        if bias is None and call.alpha == 1:
            if total is not out:
                call.passes.copy_into(out, total)
            return
        if call.request.sms is not None and call.alpha != 0:
            # An empty product runs only its epilogue, and keeps to the budget.
            nothing = Operand(total[..., :0]), Operand(total.new_empty(0, out.shape[2]))
            eager.run(Call(*nothing, Epilogue(bias, None, total, 1.0, call.alpha), call.request, None, out))
            return
        if bias is not None and call.alpha == 1:
            torch.add(total, bias, out=out)
            return

    # One operation in 16 bits computes in fp32 and rounds once. Only a chain of them needs a wider copy.
    steps = (call.alpha != 1) + (bias is not None) + (activation is not None) + (c is not None)
    if steps > 1 or isinstance(activation, Gated) or (c is not None and call.beta != 1):
        total = total.float()
    if call.alpha != 1:
        total.mul_(call.alpha)
    if bias is not None:
        total.add_(bias)
    if call.preact is not None:
        call.preact.copy_(total)
    finish_preact(call, total)


def finish_preact(call: RankCall, preact: Tensor) -> None:
    result = activate(preact, call.activation)
    if call.c is not None:
        torch.add(result, call.c, alpha=call.beta, out=call.out)
    elif result is not call.out:
        call.out.copy_(result)
