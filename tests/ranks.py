"""Fused collectives among ranks that one process plays, and what each rank must get."""

import torch
from targets import BF16

from tilewright.activations import activate, resolve
from tilewright.ops.fused import FusedCall
from tilewright.problem import Exchange, Gated, ceil_div

COLLECTIVES = ("reduce_scatter", "all_gather", "all_reduce")


def exchange_of(collective, ranks, rows, n, k, leads=1, dtype=BF16, out_dtype=None, activation=None):
    gated = isinstance(resolve(activation), Gated)
    return Exchange(collective, ranks, leads, rows, ceil_div(rows, ranks), n, k, dtype, out_dtype or dtype, gated)


def make_calls(target, exchange, *, bias=False, activation=None, c=False, alpha=1.0, beta=1.0, order="column"):
    """One for each rank, on random operands, with NaN in its output."""
    collective, ranks, leads, rows, _, n, k, dtype, out_dtype, gated, _ = exchange
    shared_bias, calls = target.randn(n, dtype=dtype) if bias else None, []
    for rank in range(ranks):
        own = exchange.rows_of(rank)
        a = target.randn(leads, own if collective == "all_gather" else rows, k, dtype=dtype)
        b = target.randn(k, n, dtype=dtype, order=order).mul_(k**-0.5)
        shape = (leads, own if collective == "reduce_scatter" else rows, n // 2 if gated else n)
        addend, out = target.randn(*shape, dtype=dtype) if c else None, target.nans(*shape, dtype=out_dtype)
        calls.append(FusedCall(exchange, a, b, shared_bias, addend, out, alpha, beta, resolve(activation)))
    return calls


def expected_results(target, calls):
    """From the plain product of the same backend, whose bits no tile changes, and the sum in rank order."""
    exchange = calls[0].exchange

    def product(a, b, **epilogue):
        return target.matmul(a, b, out_dtype=exchange.out_dtype, schedule="data_parallel", **epilogue)

    if exchange.collective == "all_gather":
        a = torch.cat([call.a for call in calls], 1)
        names = ("bias", "c", "alpha", "beta", "activation")
        return [product(a, call.b, **{name: getattr(call, name) for name in names}) for call in calls]

    total = product(calls[0].a, calls[0].b).float()
    for call in calls[1:]:
        total = total + product(call.a, call.b).float()
    if exchange.collective == "all_reduce":
        return [_finished(total.to(exchange.out_dtype).float(), call) for call in calls]
    starts = [rank * exchange.shard for rank in range(exchange.ranks)]
    return [_finished(total[:, at : at + exchange.shard], call) for at, call in zip(starts, calls, strict=True)]


def assert_right(target, calls):
    """Bit for bit, unless an epilogue follows the sum, which torch rounds otherwise in fp32."""
    for rank, (call, expected) in enumerate(zip(calls, expected_results(target, calls), strict=True)):
        if call.exchange.collective == "all_gather" or (call.activation is None and call.c is None):
            assert torch.equal(call.out, expected), f"rank {rank} of {call.exchange}"
        else:
            torch.testing.assert_close(call.out, expected, rtol=torch.finfo(expected.dtype).eps, atol=1e-5)


def _finished(total, call):
    total = total * call.alpha if call.bias is None else total * call.alpha + call.bias.float()
    total = activate(total, call.activation)
    return (total if call.c is None else total + call.beta * call.c.float()).to(call.out.dtype)
