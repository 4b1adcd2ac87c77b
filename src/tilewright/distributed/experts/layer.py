"""The public expert-parallel layer: the ranks agree on a route, and then run its chunks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright.distributed import dispatch
from tilewright.distributed.channel import MAX_PAYLOAD
from tilewright.distributed.experts import records
from tilewright.distributed.experts.checks import Layer, Setting, checked
from tilewright.distributed.experts.links import AllGather, Arrival, Link, all_to_all_links, send
from tilewright.distributed.experts.records import ExpertRoute
from tilewright.distributed.groups import GroupState, check_group, state_of, survey
from tilewright.runtime.budgets import least
from tilewright.spec.problem import ceil_div
from tilewright.spec.quantized import Quantized

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FOR_A_SURVEY = 0


def moe(
    x: Tensor,
    gate_up: Tensor | Quantized | Sequence[Tensor],
    down: Tensor | Quantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    group: ProcessGroup | None = None,
    *,
    method: str = "auto",
    **options: Any,
) -> Tensor:
    """Run `tw.moe` on this rank's tokens, with the experts shared out among the ranks. Every rank must call it.

    No token is dropped. Each rank's part of a token's result is rounded to the dtype of `x`, and the parts are summed.
    Gradients flow as in `tw.moe`, and an expert's covers the tokens of all ranks. So every rank must run the backward
    pass too, even one with no tokens.

    Args:
        x: This rank's tokens, `[..., H]`. There may be any number, or none.
        gate_up, down: This rank's experts. All ranks have the same count E, and rank r has those from `r * E` on.
        expert_ids: `[..., k]`, counted over all ranks' experts. An id that names none contributes nothing.
        expert_weights: `[..., k]`.
        group: By default, the default group.
        method: `all_to_all` sends a token once to each rank that needs it, and waits for the GPU to count those.
            `all_gather` sends every token to every rank, never waits, and can be captured in a CUDA graph. `auto`
            takes what `tune` has recorded; otherwise `all_gather`, unless there are more ranks than k.
        options: The keywords of `tw.moe`, with this rank's biases and scales.

    Returns:
        A new contiguous tensor with the shape and dtype of `x`.

    Raises:
        TypeError, ValueError: For a wrong argument. The other ranks then raise a RuntimeError that names this one.
        RuntimeError: If the ranks' calls differ, or a peer is late or gone.
    """
    layer = Layer(x, gate_up, down, expert_ids, expert_weights, method, options)
    # Its sizes depend on the peers' tokens, which no graph can know.
    return (torch.compiler.disable(_run) if torch.compiler.is_dynamo_compiling() else _run)(layer, group)


def _run(layer: Layer, group: ProcessGroup | None) -> Tensor:
    group = check_group(group)
    state = state_of(group)
    layer, setting, longest = agreed(state, layer)
    route = _route_of_rank_0(state, group, setting, longest, layer.x.device)
    arrivals = dispatch.as_agreed(state, route.pipeline, _begin_chunks, group, layer, setting, longest, route)
    results = [arrival() for arrival in arrivals]
    out = results[0] if len(results) == 1 else torch.cat(results)
    return out if layer.x.dim() == 2 else out.view(layer.x.shape)


def agreed(state: GroupState, layer: Layer) -> tuple[Layer, Setting, int]:
    """Check the call, and compare it with the peers'. The last result is the most tokens that a rank has."""
    state.raise_any_fault()
    with state.refusing():
        layer, setting = checked(layer)
    tokens = math.prod(layer.x.shape[:-1])
    with state.in_step():
        longest = max(state.channel.agree(setting.call_key, min(tokens, MAX_PAYLOAD)))
        if longest == MAX_PAYLOAD:
            longest = max(state.channel.gather("counting tokens", tokens))
    return layer, setting, longest


def _route_of_rank_0(
    state: GroupState, group: ProcessGroup, setting: Setting, longest: int, place: torch.device
) -> ExpertRoute:
    topologies, vote = state.records.topologies, _FOR_A_SURVEY
    with state.refusing():
        if state.channel.rank == 0 and place in topologies:
            route = records.find(setting, longest, topologies[place])
            vote = route._replace(pipeline=state.forced or route.pipeline).code
    with state.in_step():
        if vote := state.channel.agree(setting.call_key, vote)[0]:
            return ExpertRoute.of_code(vote)
        topologies[place] = survey(state.channel, group, place)
    return _route_of_rank_0(state, group, setting, longest, place)


def _begin_chunks(
    group: ProcessGroup, layer: Layer, setting: Setting, longest: int, route: ExpertRoute
) -> list[Arrival]:
    """Send all chunks out, and then multiply each as it arrives and send its results home."""
    tokens, experts = math.prod(layer.x.shape[:-1]), layer.down.shape[0]
    step = max(ceil_div(longest, route.pipeline.chunks), 1)
    starts = range(0, max(longest, 1), step)
    sizes = [min(max(tokens - start, 0), step) for start in starts]
    xs, ids, weights = (_cut(each, sizes) for each in (layer.x, layer.expert_ids, layer.expert_weights))
    links: list[Link] = []
    if route.method == "all_to_all":
        links += all_to_all_links(group, ids, experts)
    else:
        links += [AllGather(group, size, min(step, longest - start)) for size, start in zip(sizes, starts, strict=True)]

    names = ("x", "expert_ids", "expert_weights")
    outbound = [
        [send(link, rows, True, name) for rows, name in zip(chunk, names, strict=True)]
        for link, chunk in zip(links, zip(xs, ids, weights, strict=True), strict=True)
    ]
    changes, first_id, homeward = {}, group.rank() * experts, []
    if len(links) > 1 and route.pipeline.spare_sms and setting.takes_budget:
        changes["sms"] = least(setting.request.sms, max(setting.device.sms - route.pipeline.spare_sms, 1))
    for link in links:
        x, global_ids, expert_weights = (arrival() for arrival in outbound.pop(0))
        # The ids of other ranks' experts fall outside this rank's, and so contribute nothing here.
        part = layer.on(x, global_ids - first_id if first_id else global_ids, expert_weights, **changes)
        homeward.append(send(link, part, False, "the result"))
    return homeward


def _cut(by_token: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    rows = by_token if by_token.dim() == 2 else by_token.reshape(sum(sizes), by_token.shape[-1])
    return rows.split(sizes) if len(sizes) > 1 else (rows,)
