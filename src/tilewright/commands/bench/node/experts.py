"""`tw.distributed.moe` by each method, against `tw.moe` on as many tokens with all the experts on one rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.moe import MoeCase, MoeOperands, step
from tilewright.commands.bench.node.racing import time_on_all_ranks
from tilewright.commands.bench.results import Figure
from tilewright.distributed import probes
from tilewright.distributed.experts.checks import METHODS
from tilewright.distributed.routes import WHOLE, Route, pipelined
from tilewright.measure.accuracy import assert_near
from tilewright.tuning.world import Seat, World

_FULL_SIZE = MoeCase(8192, experts=128, top_k=8, hidden=2048, intermediate=768)
_SMALL = MoeCase(64, experts=8, top_k=2, hidden=64, intermediate=32)
_IN_CHUNKS = pipelined(2, 16)
_ALONE = "tw.moe"


def cases_for(seat: Seat) -> list[MoeCase]:
    """Inference and training, with the most experts that the ranks can share equally."""
    case = _FULL_SIZE if seat.backend == "nccl" else _SMALL
    case = replace(case, experts=max(case.experts // seat.ranks, 1) * seat.ranks)
    return [case, replace(case, backward=True)]


def race_experts(world: World, case: MoeCase, backend: str) -> Iterator[Figure]:
    """Check each way against `tw.moe`, and then time all in turns. A wrong result raises `Failure` on all ranks."""
    seat = world.seat
    whole = world.together(lambda: case.operands(str(seat.place), seat.rank))
    gate_up, down = (each.chunk(seat.ranks)[seat.rank] for each in whole.inputs[1:3])
    share = whole._replace(inputs=whole.inputs._replace(gate_up=gate_up, down=down))

    def run(layer: Callable[..., Tensor], operands: MoeOperands, pipeline: Route, **options: Any) -> list[Tensor]:
        """The result, and the gradient that is the same whoever holds the experts."""
        with probes.forced(pipeline):
            out, gradients = step(
                lambda given: layer(**given.inputs._asdict(), expert_ids=given.expert_ids, backend=backend, **options),
                operands,
            )
        return [out] if gradients is None else [out, gradients.x]

    ways = {_ALONE: functools.partial(run, tw.moe, whole, WHOLE)}
    for method in ("auto", *METHODS):
        ways[method] = functools.partial(run, tw.distributed.moe, share, WHOLE, method=method)
    for method in METHODS if seat.ranks > 1 else ():
        ways[f"{method}, {_IN_CHUNKS}"] = functools.partial(run, tw.distributed.moe, share, _IN_CHUNKS, method=method)

    expected = world.together(ways[_ALONE])
    for way in ways.values():
        world.together(functools.partial(_check, way, expected))
    us = time_on_all_ranks(
        world, {name: functools.partial(_ignoring_inputs, way) for name, way in ways.items()}, [None]
    )
    title = "expert layer, training" if case.backward else "expert layer"
    yield Figure(f"{title}: {_ALONE}", us[_ALONE], "us", f"{case} on each rank")
    for name in list(ways)[1:]:
        yield Figure(f"{title}: {name} over {_ALONE}", us[name] / us[_ALONE], "x", "lower is better")


def _check(way: Callable[[], list[Tensor]], expected: list[Tensor]) -> None:
    for found, reference in zip(way(), expected, strict=True):
        assert_near([(found, reference.to(torch.float32))])


def _ignoring_inputs(way: Callable[[], object], inputs: object) -> None:
    way()
