"""A product and the group's own collective: whole, or in chunks of rows that travel beside each other's products.

An asynchronous collective runs on the backend's own stream, or thread, and waiting for it blocks only our stream.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from tilewright.distributed import shards
from tilewright.distributed.calls import RankCall, Results, Setting
from tilewright.distributed.checks import communication_of
from tilewright.distributed.epilogue import finish_sum, may_sum_in_out
from tilewright.distributed.routes import Route
from tilewright.ops import eager
from tilewright.ops.auxiliary import Passes
from tilewright.runtime.budgets import least
from tilewright.spec.call import Call, Epilogue, Operand
from tilewright.spec.plan import Request
from tilewright.spec.problem import FP8_DTYPES, Exchange, ceil_div, round_up
from tilewright.spec.scaling import Scales

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_TILE_ROWS = 128
# From torch 2.13 the older names warn.
REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def run(call: RankCall, route: Route, group: ProcessGroup) -> None:
    exchange = call.exchange
    if exchange.rows == 0 or (exchange.n == 0 and exchange.collective != "all_gather"):
        return
    if exchange.collective == "reduce_scatter":
        _reduce_scatter(call, route, group)
    elif exchange.collective == "all_reduce":
        _all_reduce(call, route, group)
    elif route.chunks == 1:
        _gather_whole(call, group)
    else:
        _gather_in_chunks(call, route, group)


def run_bare(call: Call, setting: Setting, group: ProcessGroup) -> Results:
    """The whole route, where it needs no views. In a small call those would cost the host more than the rest."""
    a, form = call.a.values, setting.form
    if form.collective == "all_gather":
        gathered = a.new_empty(form.whole)
        getattr(dist, ALL_GATHER)(gathered, a, group=group)
        product = eager.run(Call(Operand(gathered), *call[1:8]))
        return Results(product, None, gathered if communication_of(call).return_gathered else None)
    total = partial = eager.run(Call(*call[:8]))
    if form.collective == "all_reduce":
        dist.all_reduce(total, group=group)
    else:
        total = partial.new_empty(form.shape)
        getattr(dist, REDUCE_SCATTER)(total, partial, group=group)
    return Results(total, None, None)


def scatter_sum(passes: Passes, stack: Tensor, exchange: Exchange, group: ProcessGroup) -> Tensor:
    """A reduce-scatter of `[leads, rows, columns]` with no product."""
    total = stack.new_empty(exchange.leads, exchange.shard, stack.shape[2])
    if total.numel():
        partials = passes.contiguous(shards.by_rank(passes, stack, exchange))
        getattr(dist, REDUCE_SCATTER)(total.flatten(0, 1), partials.flatten(0, 1), group=group)
    return passes.contiguous(total[:, : exchange.rows_of(group.rank())])


def _reduce_scatter(call: RankCall, route: Route, group: ProcessGroup) -> None:
    exchange, own_rows = call.exchange, call.out.shape[1]
    direct = own_rows == exchange.shard and may_sum_in_out(call)
    total = call.out if direct else call.out.new_empty(exchange.leads, exchange.shard, exchange.n)
    a, target = shards.by_rank(call.passes, call.a, exchange), total.flatten(0, 1)
    scale = shards.by_rank(call.passes, call.scales.a, exchange) if call.scales.given else None
    reduce_scatter = getattr(dist, REDUCE_SCATTER)
    if route.chunks == 1:
        scales = _scales(call, None if scale is None else call.passes.flatten(scale, 0, 1))
        reduce_scatter(target, _partial(call, a.flatten(0, 1), scales, None, call.request.sms), group=group)
    else:
        pending: list[tuple[Any, Tensor]] = []
        for rows in _chunks(len(target), route):
            sms = _budget(call, route, overlaps=bool(pending))
            partial = _partial(call, a[:, rows], _scales(call, scale, rows), None, sms).flatten(0, 1)
            pending.append((reduce_scatter(target[rows], partial, group=group, async_op=True), partial))
        for work, _ in pending:
            work.wait()
    finish_sum(call, total if direct else total[:, :own_rows])


def _all_reduce(call: RankCall, route: Route, group: ProcessGroup) -> None:
    total = call.out if may_sum_in_out(call) else call.out.new_empty(1, call.exchange.rows, call.exchange.n)
    a, scale, target = call.a[0], call.scales.a[0] if call.scales.given else None, total[0]
    if route.chunks == 1:
        dist.all_reduce(_partial(call, a, _scales(call, scale), target, call.request.sms), group=group)
    else:
        pending: list[Any] = []
        for rows in _chunks(len(target), route):
            sms = _budget(call, route, overlaps=bool(pending))
            partial = _partial(call, a[rows], _scales(call, scale, rows), target[rows], sms)
            pending.append(dist.all_reduce(partial, group=group, async_op=True))
        for work in pending:
            work.wait()
    finish_sum(call, total)


def _gather_whole(call: RankCall, group: ProcessGroup) -> None:
    scale = _gather(call, call.scales.a, None, group) if call.scales.given else None
    stacks = (_gather(call, call.a, call.gathered, group), scale, call.c, call.out, call.preact)
    a, scale, *others = (t if t is None or call.exchange.leads > 1 else t[0] for t in stacks)
    _product(call, call.request.sms, _scales(call, scale), a, *others)


def _gather(call: RankCall, own: Tensor, gathered: Tensor | None, group: ProcessGroup) -> Tensor:
    """All ranks' rows, in `gathered` if that is given."""
    exchange, columns = call.exchange, own.shape[2]
    direct = None if gathered is None else shards.view_by_rank(gathered, exchange)
    received = _receive(call, own, direct, group)
    if gathered is None:
        if exchange.leads == 1:
            return received.view(1, exchange.ranks * exchange.shard, columns)[:, : exchange.rows]
        gathered = own.new_empty(exchange.leads, exchange.rows, columns)
    if direct is None:
        shards.copy_from_ranks(call.passes, gathered, received, exchange)
    return gathered


def _receive(call: RankCall, own: Tensor, received: Tensor | None, group: ProcessGroup) -> Tensor:
    """Each rank's padded shard, in `received` if that is given."""
    received = shards.new_by_rank(own, call.exchange) if received is None else received
    if own.shape[2]:
        getattr(dist, ALL_GATHER)(received.flatten(0, 1), shards.padded(call.passes, own, call.exchange), group=group)
    return received


def _gather_in_chunks(call: RankCall, route: Route, group: ProcessGroup) -> None:
    exchange, passes = call.exchange, call.passes
    own, all_gather = shards.padded(passes, call.a, exchange), getattr(dist, ALL_GATHER)
    scale = _receive(call, call.scales.a, None, group) if call.scales.given else None
    pending = []
    for rows in _chunks(len(own), route):
        received = own.new_empty(exchange.ranks, *own[rows].shape)
        work = all_gather(received.flatten(0, 1), own[rows], group=group, async_op=True) if exchange.k else None
        pending.append((rows, received, work))

    staged = shards.view_by_rank(call.out, exchange) is None
    results = (call.out, call.preact, call.gathered)
    arrange = shards.new_by_rank if staged else shards.view_by_rank
    targets = [None if result is None else arrange(result, exchange) for result in results]
    c = None if call.c is None else shards.by_rank(passes, call.c, exchange)
    for index, (rows, received, work) in enumerate(pending):
        if work is not None:
            work.wait()
        addend, out, preact, gathered = (None if tensor is None else tensor[:, rows] for tensor in (c, *targets))
        sms = _budget(call, route, overlaps=index + 1 < len(pending))
        _product(call, sms, _scales(call, scale, rows), received, addend, out, preact)
        if gathered is not None:
            passes.copy_into(gathered, received)
    for result, target in zip(results, targets, strict=True):
        if staged and result is not None and target is not None:
            shards.copy_from_ranks(passes, result, target, exchange)


def _chunks(rows: int, route: Route) -> list[slice]:
    step = ceil_div(rows, route.chunks)
    if step > _TILE_ROWS:
        step = round_up(step, _TILE_ROWS)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _budget(call: RankCall, route: Route, overlaps: bool) -> int | None:
    if not (overlaps and route.spare_sms and call.device.is_gpu) or call.request.backend == "torch":
        return call.request.sms
    if call.exchange.dtype in FP8_DTYPES and not call.device.has_fp8:  # torch runs it, and takes no budget
        return None
    return least(call.request.sms, max(call.device.sms - route.spare_sms, 1))


def _scales(call: RankCall, of_a: Tensor | None, rows: slice = slice(None)) -> Scales:
    """Those of a product with some rows of `a`. `of_a` is laid out as the tensor that they are cut from."""
    return call.scales if of_a is None else call.scales._replace(a=of_a[..., rows, :])


def _partial(call: RankCall, a: Tensor, scales: Scales, out: Tensor | None, sms: int | None) -> Tensor:
    return _multiply(call, a, scales, Epilogue(dtype=call.exchange.out_dtype), sms, out, None)


def _product(call: RankCall, sms: int | None, scales: Scales, *tensors: Any) -> None:
    a, c, out, preact = tensors
    _multiply(call, a, scales, Epilogue(call.bias, call.activation, c, call.alpha, call.beta), sms, out, preact)


def _multiply(call: RankCall, a: Tensor, scales: Scales, epilogue: Epilogue, sms: int | None, *outputs: Any) -> Tensor:
    operands = Operand(call.as_operand(a), scales.a), Operand(call.b, scales.b)
    request = Request(sms, backend=call.request.backend)
    return eager.run(Call(*operands, epilogue, request, None, outputs[0], outputs[1], scales.fast_accum))
