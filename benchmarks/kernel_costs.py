"""Time the parts of the Hopper kernel apart: its start, a step of its FP8 mainloop, and its epilogue. It needs a GPU.

    python benchmarks/kernel_costs.py [start] [steps] [layouts]

    start     Products so short that starting is most of them, beside torch.
    steps     One K step of an FP8 tile, as the slope between two values of K on one wave of tiles. Block scales are
              timed in both layouts, and beside scales by row, which the mainloop does not load.
    layouts   Products with a short K under the planner's cooperative tile and under each ping-pong tile, beside torch.

Times are in microseconds. Each call follows a small torch kernel, whose own time is taken off. Ours are first checked
against float64.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tilewright.measure import timing
from tilewright.measure.baselines import baseline_for
from tilewright.measure.precompile import precompile
from tilewright.measure.stand_ins import StandIns
from tilewright.measure.workload import Workload
from tilewright.planning import hopper, planner
from tilewright.runtime.devices import device_of
from tilewright.shapes import Shape
from tilewright.spec.plan import Plan, Request, Tile
from tilewright.spec.problem import SCALE_BLOCK, Device

SHORT_CALLS = ((128, 128, 64), (128, 16896, 64), (1024, 1024, 1024), (16, 576, 7168), (16, 4096, 4096))
FP8_TILES = ((64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8), (128, 256, 8))
"""Rows, columns and warps."""
WAVE = (8, 16)
"""Rows and columns of tiles."""
DEPTHS = (1024, 4096)
LARGE = (8192, 7680)
SHORT_K = (256, 512, 1024, 4096)
EPILOGUES: tuple[dict[str, Any], ...] = ({}, {"bias": True, "activation": "gelu"}, {"activation": "swiglu"})


class Side(NamedTuple):
    """One of our ways to run a workload."""

    plan: Plan
    scales_run_along_m: bool = False

    def __call__(self, workload: Workload, tensors: StandIns) -> None:
        scale_a = tensors.scale_a_for_torch if self.scales_run_along_m else tensors.scale_a
        workload.run(tensors._replace(scale_a=scale_a), schedule=self.plan)

    def __str__(self) -> str:
        return self.plan.summary + ", scales along M" * self.scales_run_along_m


Race = tuple[Workload, list[Side]]


def planned(card: Device, *sizes: int, **fields: Any) -> tuple[Workload, Plan]:
    workload = Workload(Shape(0, *sizes, backend="hopper", **fields))
    return workload, workload.explain(card)


def fitted(plan: Plan, **changes: Any) -> Plan:
    """The plan with these changes, and as many stages as then fit."""
    assert plan.problem and plan.device
    found = planner.adopted(plan.problem, plan.device, Request(), replace(plan, stages=16, **changes))
    return replace(found, problem=plan.problem, device=plan.device)


def start(card: Device) -> Iterator[Race]:
    for sizes in SHORT_CALLS:
        workload, plan = planned(card, *sizes)
        yield workload, [Side(plan)]


def steps(card: Device) -> Iterator[Race]:
    alone = {"schedule": "data_parallel", "ctas": card.sms, "splits": 1, "multicast": None, "swapped": False}
    for rows, cols, warps in FP8_TILES:
        for scale_a, scale_b in (("row", "row"), ("1x128", "128x128")):
            for k in DEPTHS:
                sizes = (WAVE[0] * rows, WAVE[1] * cols, k)
                workload, plan = planned(card, *sizes, dtype="e4m3", scale_a=scale_a, scale_b=scale_b)
                plan = fitted(plan, tile=Tile(rows, cols, SCALE_BLOCK), warps=warps, in_order=False, **alone)
                yield workload, [Side(plan), *[Side(plan, scales_run_along_m=True)] * (scale_a == "1x128")]


def layouts(card: Device) -> Iterator[Race]:
    for epilogue in EPILOGUES:
        for k in SHORT_K:
            workload, plan = planned(card, *LARGE, k, **epilogue)
            assert plan.problem
            kernels = [
                each for each in hopper.wider_configs(plan.problem, card) if each.ping_pong and each.tile.k == 64
            ]
            others = [replace(plan, **each.choices, schedule="data_parallel", ctas=card.sms) for each in kernels]
            yield workload, [Side(each) for each in (plan, *others)]


def measure(workload: Workload, sides: list[Side], with_torch: bool) -> dict[str, float]:
    sets = [(workload.operands("cuda", seed),) for seed in range(workload.operand_sets if with_torch else 1)]
    calls: dict[str, Callable[..., object]] = {str(side): functools.partial(side, workload) for side in sides}
    for call in calls.values():
        workload.verify(call, *sets[0])
    if with_torch:
        calls["torch"] = baseline_for(workload, *sets[0]).run
    lead_in = timing.lead_in_us()
    return {name: us - lead_in for name, us in timing.time_graphs(calls, sets).items()}


def print_times(races: list[Race]) -> None:
    for workload, sides in races:
        print(workload)
        for name, us in measure(workload, sides, with_torch=True).items():
            print(f"{us:10.2f}  {name}", flush=True)


def print_slopes(races: list[Race]) -> None:
    for short, long in zip(races[::2], races[1::2], strict=True):
        first, second = (measure(*each, with_torch=False) for each in (short, long))
        print(long[0])
        for name in first:
            print(f"{(second[name] - first[name]) * SCALE_BLOCK / (DEPTHS[1] - DEPTHS[0]):10.3f}  {name}", flush=True)


PARTS = {"start": (start, print_times), "steps": (steps, print_slopes), "layouts": (layouts, print_times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose among {', '.join(PARTS)}")
    card = device_of(torch.device("cuda", torch.cuda.current_device()))
    races = {name: list(PARTS[name][0](card)) for name in names}
    precompile(side.plan for found in races.values() for _, sides in found for side in sides)
    for name, found in races.items():
        print(f"\n{name}, on one {card.name}")
        PARTS[name][1](found)


if __name__ == "__main__":
    main()
