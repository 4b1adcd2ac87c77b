"""The plan that a call gets, which is the tuned one or else the cost model's, and the reasons in words."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tilewright.planning import decoding, evidence, grouped, planner, tuned
from tilewright.planning.coefficients import BUILT_IN
from tilewright.planning.devices import has_run_kernels
from tilewright.planning.grouped import Division
from tilewright.planning.planner import Candidate
from tilewright.planning.tiles import (
    KernelConfig,
    is_full_fp32,
    loaded_by_threads,
    pads_depth,
    planes,
    reads_along_k,
    unaligned_operands,
)
from tilewright.planning.work import Work, at_capacity, count_tiles
from tilewright.spec.plan import IN_ORDER, Grid, Plan, Request, counted
from tilewright.spec.problem import FP8_DTYPES, Device, Problem, ceil_div
from tilewright.spec.schedule_table import SCHEDULES, definition_of

_RUNNERS_UP = 4
_SHARINGS = {
    IN_ORDER: "it starts only when the GPU is idle, so that neighbouring tiles run side by side and share their reads",
    "a": "pairs of CTAs load their rows of a once for both",
    "b": "pairs of CTAs load their columns of b once for both",
    "ab": "in clusters of four CTAs, each block of a and of b is loaded once for the two that need it",
}


def choose(problem: Problem, device: Device, request: Request) -> Plan:
    model = tuned.model_for(device)
    untuned = planner.choose(problem, device, request, model)  # it raises for what cannot run
    return tuned.find(problem, device, request, model) or untuned


def explain(problem: Problem, device: Device, request: Request) -> Plan:
    """The plan that `choose` gives, with its reasons and its runners-up."""
    model = tuned.model_for(device)
    untuned = planner.choose(problem, device, request, model)  # raises as the call would
    planned = at_capacity(problem)
    ranked = sorted(planner.candidates(planned, device, request, model), key=lambda each: (not each.thin, each.rank))
    plans = [planner.to_plan(each, planned) for each in _with_best_sharings(ranked)]
    plans = [untuned, *[plan for plan in plans if plan != untuned][:_RUNNERS_UP]]
    if recorded := tuned.find(problem, device, request, model):
        reasons = list(_tuned_reasons(problem, device, request, recorded, plans[0]))
        plans = [recorded, *[plan for plan in plans if plan != recorded][:_RUNNERS_UP]]
    else:
        reasons = list(_reasons(problem, device, request, ranked[0]))
    if device.is_gpu and not has_run_kernels(device):
        reasons.append(f"our kernels have never been tested on the {device.name}, and their times are projections")
    reasons += ["the predictions are calibrated for this card"] * (model is not BUILT_IN)
    best, *others = (dataclasses.replace(plan, problem=problem, device=device) for plan in plans)
    return dataclasses.replace(best, reasons=tuple(reasons), runners_up=tuple(others))


def _with_best_sharings(ranked: list[Candidate]) -> list[Candidate]:
    """Keep only the best way to share loads for each plan, or all the runners-up would be the winner again."""
    best: dict[object, Candidate] = {}
    for each in ranked:
        best.setdefault((each.config, each.schedule, each.work and each.work._replace(sharing=None)), each)
    return list(best.values())


def _tuned_reasons(problem: Problem, device: Device, request: Request, plan: Plan, untuned: Plan) -> Iterator[str]:
    otherwise = "an untuned call takes it too" if plan == untuned else f"an untuned call would take {untuned.summary}"
    yield f"a tuning record holds this as the fastest plan; {otherwise}"
    if plan.backend != "torch":
        yield from _about_kernel(problem, device, request, planner.pinned(at_capacity(problem), device, request, plan))


def _reasons(problem: Problem, device: Device, request: Request, best: Candidate) -> Iterator[str]:
    config, work = best.config, best.work
    if config is None or work is None:
        if problem.dtype in FP8_DTYPES and not device.has_fp8:
            yield f"{device.name} has no FP8 tensor cores, so torch multiplies float64 copies of the operands"
        else:
            yield "the call names torch" if request.backend == "torch" else f"torch serves tensors on {device.name}"
        return
    if evidence.leaves_to_torch(at_capacity(problem), device, request):
        yield evidence.grounds(at_capacity(problem), device, request)
        yield f"the rest is about the best of ours, which does not run: {planner.to_plan(best, problem).summary}"
        yield from _about_kernel(problem, device, request, best)
        return
    if isinstance(work, Work) and not work.steps:
        yield "K is 0, so only the epilogue runs" if work.whole else "the output is empty, so nothing runs"
        return
    if (sms := planner.budget(device, request)) < device.sms:
        yield f"no kernel of the call gets more than {sms} of the card's {device.sms} SMs"
    if isinstance(request.schedule, Plan):
        yield "the call pins this plan"
    elif definition_of(request.schedule).cuts and not work.slots:
        yield f"{request.schedule} has no tile that it could cut here, so every tile stays whole"
    yield from _about_kernel(problem, device, request, best)
    if request.backend == "auto" and request.schedule == "auto":
        yield evidence.grounds(at_capacity(problem), device, request)


def _about_kernel(problem: Problem, device: Device, request: Request, candidate: Candidate) -> Iterator[str]:
    config, work = candidate.config, candidate.work
    if problem.coding and config and config.tile.k:
        yield _about_weight(problem, config)
        if "b" in config.repack:
            problem, config = decoding.slabs_of(problem)[0].problem, config._replace(repack=config.repack[:-1])
    if candidate.thin and isinstance(work, Work):
        tiles = f"{counted(work.tiles, 'small tile')} of {counted(work.steps, 'K step')}"
        yield f"the thin kernel reads the operands in place, in {tiles}; its predicted time is only a roofline"
        yield from _about_schedule(candidate.schedule, work)
    elif config and isinstance(work, Division):
        yield from _about_groups(problem, config, work, planner.budget(device, request))
        yield from [_SHARINGS[work.sharing]] if work.sharing else []
        yield from _about_alignment(problem, config)
    elif config and isinstance(work, Work) and work.steps:
        yield from _about_tiles(problem, config, work, planner.budget(device, request))
        yield from _about_schedule(candidate.schedule, work)
        yield from [_SHARINGS[work.sharing]] if work.sharing else []
        yield from _about_alignment(problem, config)
    if config and not candidate.thin and planes(problem, device) > 1:
        yield "each step is six bf16 products, which keep all of fp32's bits; the predicted time is not fitted to them"
    if config and config.ping_pong:
        yield "two warpgroups take the tiles in turn, so that one finishes its tile while the other multiplies"
    if problem.dtype in FP8_DTYPES and problem.eight_bit:
        sums = "are added to fp32 ones every 128 of K" if problem.eight_bit.promotes else "stay there, in about 14 bits"
        yield f"the tensor cores' sums {sums}"
    if problem.repeats > 1:
        yield f"the batch dimensions do not merge into two, so all this is launched {problem.repeats} times"


def _about_weight(problem: Problem, config: KernelConfig) -> str:
    assert problem.coding
    weight, caveat = f"the {problem.coding.format} weight", "the price of that is an estimate"
    if "b" in config.repack:
        slabs = counted(len(decoding.slabs_of(problem)), "slab")
        return f"{weight} is expanded into scratch memory in {slabs}, each for an ordinary product; {caveat}"
    reordered = ", on a copy of a in its order of K" * problem.coding.ordered
    return f"the mainloop decodes {weight} where it lies{reordered}; {caveat}"


def _about_groups(problem: Problem, config: KernelConfig, division: Division, sms: int) -> Iterator[str]:
    yield "a small kernel first reads the sizes on the device, so this plan serves any"
    if not (problem.groups and problem.groups.number and problem.reads_operands):
        yield "there is nothing to multiply, so only the epilogue runs"
        return
    load, _ = grouped.typical_loads(problem)
    tiles, steps = grouped.count_tiles(problem, config.tile, load)
    made = f"{counted(round(tiles), 'tile')} of {counted(round(steps), 'K step')}"
    waves = f"{tiles / sms:.2f} waves on {counted(sms, 'SM')}"
    yield f"{counted(load.groups, 'group')} of about {load.size:.0f} would make {made}, or {waves}"
    yield _about_grid(division.grid) if division.grid else division.definition.grouped_sentence


def _about_tiles(problem: Problem, config: KernelConfig, work: Work, sms: int) -> Iterator[str]:
    tile = config.tile
    rows, cols = count_tiles(problem, tile)
    tiles = work.whole + work.shared
    padding = 1 - problem.m * problem.n / (rows * tile.m * cols * tile.n)
    waves = f"{counted(tiles, 'tile')} of {counted(work.steps, 'K step')} make {tiles / sms:.2f} waves"
    busy = tiles / (ceil_div(tiles, sms) * sms)
    yield f"{waves}; kept whole, they would use {busy:.0%} of {counted(sms, 'SM')}; {padding:.0%} of them is padding"
    if config.swapped:
        yield "A and B are swapped, so that the few rows of A take the tensor cores' fine-grained side"


def _about_grid(grid: Grid) -> str:
    laid = f"a grid has {counted(grid.m, 'CTA')} along the rows of tiles and {grid.n} along their columns"
    return f"{laid}; {grid.k} slices of K are summed by a second kernel" if grid.k > 1 else laid


def _about_schedule(name: str, work: Work) -> Iterator[str]:
    if work.grid:
        yield _about_grid(work.grid)
        return
    schedule, share = SCHEDULES[name], work.shared * work.steps / work.ctas
    sentence = schedule.sentence.format(tiles=counted(work.shared, "tile"), splits=work.splits, share=share)
    if work.splits:
        yield f"{sentence}; a second kernel sums them"
    elif work.adds_partials:
        yield f"{sentence}; each tile's last CTA adds the others' parts in order"
    elif work.shared:
        yield f"{sentence}; a cut tile is handed over to the next CTA, so the bits are those of data_parallel"
    elif sentence and not schedule.cuts:
        yield sentence


def _about_alignment(problem: Problem, config: KernelConfig) -> Iterator[str]:
    for name in config.repack:
        is_turned = problem.a.order == "column" if name == "a" else problem.b.order == "row"
        if config.backend == "hopper" and is_full_fp32(problem):
            yield f"{name} is first split into three bf16 planes in scratch memory"
        elif pads_depth(problem, config.backend):
            yield f"{name} is first copied to scratch memory, in which each group of K fills whole blocks"
        elif reads_along_k(problem, config.backend) and is_turned:
            kind = "8-bit" if problem.eight_bit else "TF32"
            yield f"{name} is first transposed into scratch memory, as tensor cores read {kind} operands only along K"
        elif name in unaligned_operands(problem):
            yield f"{name} is not made of 16-byte aligned runs, so it is first copied to scratch memory that is"
        else:
            yield f"every other run of {name} straddles L2's sectors, which costs more than first copying it"
    for name in loaded_by_threads(problem, config):
        yield f"{name} is not made of 16-byte aligned runs, and is read in place without TMA, which beats copying it"
    if not problem.out.aligned:
        yield "the output is not made of 16-byte aligned runs, so it is stored in place without TMA"
