"""Fused collectives among ranks that one process plays, and what each rank must get."""

import torch
from quantized import quantized
from targets import BF16

from tilewright.lowering.fused_call import as_bytes
from tilewright.ops.fused import FusedCall
from tilewright.spec.activations import activate, resolve
from tilewright.spec.problem import Exchange, Gated, ceil_div
from tilewright.spec.scaling import UNSCALED, Scales, eight_bit_of

COLLECTIVES = ("reduce_scatter", "all_gather", "all_reduce")


def exchange_of(collective, ranks, rows, n, k, leads=1, dtype=BF16, out_dtype=None, activation=None):
    gated = isinstance(resolve(activation), Gated)
    return Exchange(collective, ranks, leads, rows, ceil_div(rows, ranks), n, k, dtype, out_dtype or dtype, gated)


def eight_bit_exchange(*sizes, dtypes, out_dtype=BF16, scaled=True, fast_accum=False, **options):
    eight_bit = eight_bit_of(*dtypes, ("row", "row") if scaled else None, fast_accum)
    return exchange_of(*sizes, dtype=dtypes[0], out_dtype=out_dtype, **options)._replace(eight_bit=eight_bit)


def make_calls(target, exchange, *, bias=False, activation=None, c=False, alpha=1.0, beta=1.0, order="column"):
    """One for each rank, on random operands, with NaN in its output."""
    collective, ranks, leads, rows, _, n, k, dtype, out_dtype, gated, eight_bit = exchange
    dtype = out_dtype if eight_bit else dtype
    shared_bias, calls = target.randn(n, dtype=dtype) if bias else None, []
    for rank in range(ranks):
        own = exchange.rows_of(rank)
        a_shape, scales = (leads, own if collective == "all_gather" else rows, k), UNSCALED
        if eight_bit:
            a, b, scales = _eight_bit_operands(target, exchange, a_shape, order, "tensor" if rank == 1 else "row")
        else:
            a, b = target.randn(*a_shape, dtype=dtype), target.randn(k, n, dtype=dtype, order=order).mul_(k**-0.5)
        shape = (leads, own if collective == "reduce_scatter" else rows, n // 2 if gated else n)
        addend, out = target.randn(*shape, dtype=dtype) if c else None, target.nans(*shape, dtype=out_dtype)
        calls.append(
            FusedCall(exchange, a, b, shared_bias, addend, out, alpha, beta, resolve(activation), None, scales)
        )
    return calls


def _eight_bit_operands(target, exchange, a_shape, order, scaling):
    b_dtype, scalings, fast_accum = exchange.eight_bit
    a = quantized(target, *a_shape, scaling=scalings and scaling, dtype=exchange.dtype)
    b = quantized(target, exchange.n, exchange.k, scaling=scalings and scaling, dtype=b_dtype).mT
    scales = Scales(fast_accum=fast_accum)
    if scalings:
        scales = scales._replace(a=a.scale.expand(*a_shape[:2], 1), b=b.scale.expand(1, exchange.n))
    return a.values, b.values.contiguous() if order == "row" else b.values, scales


def expected_results(target, calls):
    """From the plain product of the same backend, whose bits no tile changes, and the sum in rank order."""
    exchange = calls[0].exchange

    def product(a, scale_a, call, **epilogue):
        scales = {"scale_a": scale_a, "scale_b": call.scales.b, "fast_accum": call.scales.fast_accum}
        return target.matmul(a, call.b, out_dtype=exchange.out_dtype, schedule="data_parallel", **scales, **epilogue)

    if exchange.collective == "all_gather":
        a = torch.cat([as_bytes(call.a) for call in calls], 1).view(exchange.dtype)
        scale_a = torch.cat([call.scales.a for call in calls], 1) if exchange.gathers_scales else None
        names = ("bias", "c", "alpha", "beta", "activation")
        return [product(a, scale_a, call, **{name: getattr(call, name) for name in names}) for call in calls]

    total = product(calls[0].a, calls[0].scales.a, calls[0]).float()
    for call in calls[1:]:
        total = total + product(call.a, call.scales.a, call).float()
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
