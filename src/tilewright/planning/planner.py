"""Choose a plan: list what is legal, price each with the cost model, take the cheapest. Nothing is timed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright.planning import cost, decoding, evidence, grouped, hopper, portable, thin
from tilewright.planning.coefficients import BUILT_IN, Model
from tilewright.planning.grouped import Division
from tilewright.planning.options import band_for, budget, dense_divisions, is_outdone, sharings_for
from tilewright.planning.tiles import (
    KernelConfig,
    is_full_fp32,
    output_sizes,
    repacked_bytes,
    repays_conversion,
    straddling_operands,
    unreadable_operands,
)
from tilewright.planning.work import Work, at_capacity, count_tiles, divide, divide_problem
from tilewright.spec.plan import Grid, Plan, Request, Tile, shared_by
from tilewright.spec.problem import BACKENDS, FP8_DTYPES, Device, Problem, round_up
from tilewright.spec.schedule_table import SCHEDULES, definition_of

_FAMILIES = {"hopper": hopper, "triton": portable}
_MAX_TILES = 2**30
_MOST_STAGES = 16
_DEEPEST_PLANES = 2**29
"""A column of the three planes has 31 bits."""
_ROUNDING = 1 + 1e-9
_MOST_SCRATCH_BYTES = 31 * 2**20
_TOO_MUCH_SCRATCH = "its partial sums would need over 32 MiB"
_MOST_GRID_SCRATCH_BYTES = 2**31
"""The limit for a grid that cuts K, which parks every slice of every tile. Slots are addressed in 32 bits."""
_OTHER_LOAD_WEIGHT = 0.25
_FEW_ROWS = 16
_NEIGHBOUR_SHARE = 1 / 8
_EPILOGUE_ONLY_TILE = Tile(16, 64, 0)


class Candidate(NamedTuple):
    """One way to run a problem, with its predicted time."""

    predicted_us: float
    config: KernelConfig | None = None
    """None for torch."""
    schedule: str = "auto"
    work: Work | Division | None = None
    caution: float = 1.0
    """A factor on the time. A grouped plan is also judged on an unlikelier load, and a dynamic one beside a
    neighbour."""
    thin: bool = False

    @property
    def rank(self) -> float:
        """The score by which candidates are compared. The lowest wins."""
        return self.predicted_us * self.caution


@functools.lru_cache(maxsize=4096)
def _cheapest(problem: Problem, device: Device, request: Request, model: Model) -> Plan:
    if evidence.leaves_to_torch(problem, device, request):
        return torch_plan(problem, device, model)
    found = thin_candidates(problem, device, request, model) or _shortlist(problem, device, request, model)
    return to_plan(min(found or candidates(problem, device, request, model), key=lambda each: each.rank), problem)


def thin_candidates(problem: Problem, device: Device, request: Request, model: Model = BUILT_IN) -> list[Candidate]:
    """The thin kernel's one way to run a call that is of a kind for it; otherwise none."""
    if not (
        evidence.suits_thin_kernel(problem, device, request) and (backend := kernel_backend(problem, device, request))
    ):
        return []
    config = thin.config_for(problem, device, backend)
    work = thin.divide(problem, device, config.tile)
    return [_on_thin_kernel(problem, device, config, work, model)] if work.tiles <= _MAX_TILES else []


def _on_thin_kernel(problem: Problem, device: Device, config: KernelConfig, work: Work, model: Model) -> Candidate:
    """Its time is not fitted, and is a roofline: the bytes at the card's bandwidth, and a launch for each kernel."""
    size = problem.dtype.itemsize
    weight_size = decoding.stored_bytes(problem.coding) if problem.coding else size
    moved = (problem.m * size + problem.n * weight_size) * problem.k + problem.m * problem.n * sum(
        output_sizes(problem)
    )
    once = model.torch.launch * (2 if work.splits else 1) + problem.batch * moved / device.bandwidth_gb_s / 1e3
    return Candidate(problem.repeats * once, config, "split_k", work, thin=True)


def _shortlist(problem: Problem, device: Device, request: Request, model: Model) -> list[Candidate]:
    """A few of the `candidates`, among them the cheapest; none unless the call is the usual kind.

    Kernels are priced in the order of their floors, until a floor is above the best price.
    """
    backend, sms = kernel_backend(problem, device, request), budget(device, request)
    if backend is None or request.schedule != "auto" or problem.groups or problem.coding or 0 in problem[:4]:
        return []
    pricing = cost.Pricing(problem, device, sms, model.of(backend, problem))
    kernels = _rated_menu(backend, _sizeless(problem), device, request.batch_invariant, model)
    best_us, found = math.inf, []
    floors = [floor for kernel in kernels for floor in pricing.floors(*kernel)]
    for floor, place in sorted(zip(floors, itertools.count(), strict=False)):
        if floor > best_us * _ROUNDING:
            break
        (config, rates, _), shares = kernels[place // 2], place % 2
        if is_outdone(problem, device, request, config):
            continue
        divisions = dense_divisions(problem, device, config, request)
        whole = next(divisions)
        for schedule, work in divisions if shares else (whole,):
            if pricing.floor(config, rates, work) > best_us * _ROUNDING:
                continue
            sharings = sharings_for(problem, device, request, config, schedule, work)
            times = pricing.times(config, rates, work, sharings)
            if min(times) <= best_us and _within_scratch(problem, config, work) and work.tiles <= _MAX_TILES:
                best_us = min(times)
                work = work._replace(sharing=sharings[times.index(best_us)])
                found.append((place, Candidate(best_us, config, schedule, work)))
    return [candidate for _, candidate in sorted(found, key=lambda pair: pair[0])]  # the first of equals wins


def choose(problem: Problem, device: Device, request: Request, model: Model = BUILT_IN) -> Plan:
    try:
        return _cheapest(at_capacity(problem), device, request, model)
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from None


def torch_plan(problem: Problem, device: Device, model: Model) -> Plan:
    return Plan("torch", None, "auto", 0, predicted_us=cost.predict_torch(problem, device, model.torch))


def kernel_backend(problem: Problem, device: Device, request: Request) -> str | None:
    """The kernel family that would run; None if only torch would. Under `batch_invariant` it does not depend on M."""
    named = request.named_backend
    if named not in BACKENDS:
        raise ValueError(f"schedule=<a plan for {named!r}> names no backend; take one from tw.explain")
    if named == "hopper" and not device.is_hopper:
        raise ValueError(f"backend='hopper' needs an sm_90 GPU such as an H100, not {device.name}; use backend='auto'")
    if problem.dtype in FP8_DTYPES and not device.has_fp8 and named != "torch":
        if request != Request():
            raise ValueError(
                f"only torch can run FP8 on {device.name}, which has no FP8 tensor cores; "
                "leave backend, schedule, batch_invariant and any budget unset"
            )
        return None
    if named == "auto" and device.is_gpu:
        # Triton leaves the tensor cores of older cards unused.
        if 0 < device.capability < 80 and request == Request():
            return None
        if problem.dtype.itemsize <= 2:
            return "hopper" if device.is_hopper else "triton"
        converts = device.is_hopper and not request.batch_invariant and repays_conversion(at_capacity(problem))
        return "hopper" if converts else "triton"
    if named == "hopper" and is_full_fp32(problem) and problem.k > _DEEPEST_PLANES:
        raise ValueError("backend='hopper' takes fp32 only with a K of at most 2**29; use backend='auto'")
    return named if named in _FAMILIES else None


def candidates(
    problem: Problem,
    device: Device,
    request: Request,
    model: Model = BUILT_IN,
    configs: Iterable[KernelConfig] | None = None,
) -> list[Candidate]:
    """Our kernels' ways to run a problem at its capacity, or torch's if they have none.

    `configs` replace the family's menu, and must fit the problem.
    """
    backend = kernel_backend(problem, device, request)
    if backend is None:
        return [Candidate(cost.predict_torch(problem, device, model.torch))]
    sms = budget(device, request)
    if not (problem.batch and problem.m and problem.n and problem.k):
        found = [_epilogue_only(problem, device, backend, sms, model)]
    elif isinstance(request.schedule, Plan):
        found = [pinned(problem, device, request, request.schedule, model)]
    else:
        in_place, expands = decoding.ways(problem, request) if problem.coding else (True, False)
        kernels = in_place_menu(backend, problem, device, request) if in_place else ()
        found = [
            _priced(problem, device, request, config, schedule, work, model)
            for config in (kernels if configs is None else configs)
            if configs is not None or not is_outdone(problem, device, request, config)
            for schedule, work in _divisions(problem, device, config, request)
            if _within_scratch(problem, config, work)
        ]
        if expands and configs is None:
            found += _expanding(problem, device, request._replace(backend=backend), model)
        found += thin_candidates(problem, device, request, model) if configs is None else []
        # A named schedule is run for real wherever some tile allows it.
        if definition_of(request.schedule).cuts:
            found = [each for each in found if each.work and each.work.slots] or found
        elif request.grid:
            fullest = max((each.work.ctas for each in found if each.work), default=0)
            found = [each for each in found if each.work and each.work.ctas == fullest]
    if not found:
        raise ValueError(f"no tile of backend={backend!r} fits on {device.name}; use backend='torch'")
    found = [each for each in found if each.work and each.work.tiles <= _MAX_TILES]
    if not found:
        raise ValueError("the product has more than 2**30 tiles; split the call")
    found = [each for each in found if _parked_bytes(each.config, each.work) <= _MOST_GRID_SCRATCH_BYTES]
    if not found:
        raise ValueError(f"schedule={request.grid} would park over 2 GiB of partial sums; lower k, or split the call")
    return found


def in_place_menu(backend: str, problem: Problem, device: Device, request: Request) -> tuple[KernelConfig, ...]:
    """The `menu`. A quantised weight that the Hopper kernel cannot decode has the portable kernel's, if it may."""
    if problem.coding is None:
        return menu(backend, problem, device, request.batch_invariant)
    own = () if request.batch_invariant else menu(backend, problem, device, False)
    return own or (
        () if request.named_backend == "hopper" else menu("triton", problem, device, request.batch_invariant)
    )


def _expanding(problem: Problem, device: Device, request: Request, model: Model) -> list[Candidate]:
    """The ways to expand a quantised weight: those of its first slab's ordinary product."""
    sms, slab = budget(device, request), decoding.slabs_of(problem)[0]
    return [
        each._replace(
            predicted_us=decoding.time_expanded(problem, device, sms, each.predicted_us),
            config=each.config._replace(repack=(*each.config.repack, "b")),
        )
        for each in candidates(slab.problem, device, request, model)
        if each.config
    ]


def plan_for_slab(problem: Problem, device: Device, request: Request, plan: Plan) -> Plan:
    """The plan of a whole call, fitted to the ordinary product of one slab."""
    try:
        return to_plan(pinned(problem, device, request, plan), problem)
    except ValueError:  # a small slab would cut its tiles in a way that the call forbids
        whole_tiles = replace(plan, schedule="data_parallel", splits=1, grid=None)
        return to_plan(pinned(problem, device, request, whole_tiles), problem)


def to_plan(candidate: Candidate, problem: Problem) -> Plan:
    predicted_us, config, schedule, work, _, is_thin = candidate
    if config is None or work is None:
        return Plan("torch", None, schedule, 0, predicted_us=predicted_us)
    if problem.coding and "b" in config.repack:
        problem = decoding.slabs_of(problem)[0].problem
    band = 1 if work.grid else config.band or band_for(problem, config.tile, work)
    stacks_tiles = work.sharing in ("b", "ab") or (work.sharing == "a" and count_tiles(problem, config.tile)[1] % 2)
    return Plan(
        **config.choices,
        schedule="data_parallel" if definition_of(schedule).cuts and not work.slots else schedule,
        ctas=work.ctas,
        predicted_us=predicted_us,
        splits=max(work.splits, 1),
        band=round_up(band, 2) if stacks_tiles else band,
        **shared_by(work.sharing),
        grid=work.grid,
        thin=is_thin,
    )


def config_of(plan: Plan) -> KernelConfig:
    assert plan.tile is not None
    kernel = (plan.backend, Tile(*plan.tile), plan.warps, plan.stages, plan.swapped, plan.repack, plan.band)
    return KernelConfig(*kernel, compiler_options=plan.compiler_options, ping_pong=plan.ping_pong)


def menu(backend: str, problem: Problem, device: Device, batch_invariant: bool) -> tuple[KernelConfig, ...]:
    """The kernels that an untuned call chooses among."""
    return _configs(backend, _sizeless(problem), device, batch_invariant)


def _sizeless(problem: Problem) -> Problem:
    """The problem reduced to what a menu depends on, as the key of the menus' caches."""
    return Problem(0, problem.n if problem.eight_bit else hopper.stand_in_width(problem.n), 0, 1, *problem[4:])


@functools.lru_cache(maxsize=1024)
def _rated_menu(
    backend: str, problem: Problem, device: Device, batch_invariant: bool, model: Model
) -> tuple[tuple[KernelConfig, cost.Rates, float], ...]:
    """Each kernel with what its floors need that no size changes."""
    costs = model.of(backend, problem)
    return tuple(
        (config, cost.rates_of(problem, device, config, costs), cost.least_partials_time(config, costs))
        for config in _configs(backend, problem, device, batch_invariant)
    )


@functools.lru_cache(maxsize=1024)
def _configs(backend: str, problem: Problem, device: Device, batch_invariant: bool) -> tuple[KernelConfig, ...]:
    return tuple(dict.fromkeys(_FAMILIES[backend].configs(problem, device, batch_invariant)))


def _priced(
    problem: Problem,
    device: Device,
    request: Request,
    config: KernelConfig,
    schedule: str,
    work: Work | Division,
    model: Model,
) -> Candidate:
    sms, costs = budget(device, request), model.of(config.backend, problem)
    if problem.coding:
        costs = decoding.costs_in_place(problem, config, costs)
    if isinstance(work, Division):
        likely, other = (
            grouped.predict(problem, device, config, work, load, not request.batch_invariant, sms, costs)
            for load in grouped.typical_loads(problem)
        )
    elif definition_of(schedule).by_ticket:
        crowded = divide(schedule, work.tiles, work.steps, sms - int(sms * _NEIGHBOUR_SHARE), work.splits)
        likely, other = (
            cost.predict(problem, device, config, each, sms, costs) + cost.ticket_time(problem)
            for each in (work, crowded)
        )
    else:
        likely = other = cost.predict(problem, device, config, work, sms, costs)
    # Where a few rows decode a whole weight each, a crowded load is far the quicker on any tile, and so no risk.
    is_sparse = problem.coding and problem.groups and problem.m <= _FEW_ROWS * problem.groups.number
    caution = 1.0 if is_sparse and other < likely else (other / likely) ** _OTHER_LOAD_WEIGHT
    return Candidate(likely, config, schedule, work, caution)


def _divider(problem: Problem) -> Callable[..., Work | Division]:
    return grouped.division if problem.groups else divide_problem


def _divisions(
    problem: Problem, device: Device, config: KernelConfig, request: Request
) -> Iterator[tuple[str, Work | Division]]:
    sms = budget(device, request)
    if isinstance(request.schedule, Grid):
        work = _divider(problem)(problem, config.tile, "grid", sms, grid=request.schedule)
        if not (work.slots and config.whole_tiles_only):
            yield "grid", work
        return
    found: Iterable[tuple[str, Work | Division]]
    if problem.groups:
        found = ((each.schedule, each) for each in grouped.divisions(problem, device, config, sms, request))
    else:
        found = dense_divisions(problem, device, config, request)
    for schedule, work in found:
        for sharing in sharings_for(problem, device, request, config, schedule, work):
            yield schedule, work._replace(sharing=sharing)


def _within_scratch(problem: Problem, config: KernelConfig, work: Work | Division) -> bool:
    """Whether it keeps to the limit on scratch.

    Only a grid's slices, and the copy of an operand that the kernel cannot read, may take more.
    """
    padding = 1 + 64 / min(problem.m, problem.n, problem.k)
    optional = 0 if unreadable_operands(problem, config.backend) else repacked_bytes(problem, config) * padding
    return (0 if work.grid else _parked_bytes(config, work)) + optional <= _MOST_SCRATCH_BYTES


def _parked_bytes(config: KernelConfig | None, work: Work | Division | None) -> int:
    return 4 * work.slots * config.tile.m * config.tile.n if config and work else 0


def pinned(problem: Problem, device: Device, request: Request, plan: Plan, model: Model = BUILT_IN) -> Candidate:
    """The plan's choices, with the counts cut down to what this problem and this budget have."""
    schedules = ("grid",) if plan.grid else tuple(SCHEDULES)
    if not plan.tile or plan.schedule not in schedules or min(*plan.tile, plan.ctas, plan.splits, plan.band) < 1:
        raise ValueError(f"schedule={plan.summary!r} is not a whole plan for this call; take one from tw.explain")
    config = config_of(plan)
    if plan.thin:
        return _pinned_thin(problem, device, request, plan, model)
    if problem.coding and "b" in plan.repack:
        return _expanding(problem, device, request._replace(schedule=plan), model)[0]
    ctas = min(plan.ctas, budget(device, request))
    work = _divider(problem)(problem, config.tile, plan.schedule, ctas, plan.splits, plan.grid)
    in_place = hopper.may_read_in_place(problem, config)
    needed = tuple(name for name in unreadable_operands(problem, plan.backend) if name in plan.repack or not in_place)
    wanted = tuple(name for name in straddling_operands(problem) if name in plan.repack)
    widest_band = max(count_tiles(problem, config.tile)[0], band_for(problem, config.tile, work))
    config = config._replace(repack=needed or wanted, band=min(plan.band, widest_band))
    if not _within_scratch(problem, config, work):
        config = config._replace(repack=needed)
    if plan._sharing in sharings_for(problem, device, request, config, plan.schedule, work):
        work = work._replace(sharing=plan._sharing)

    fault = None
    if request.batch_invariant and work.adds_partials:
        fault = "it adds partial sums, which batch_invariant=True forbids"
    elif not _within_scratch(problem, config, work):
        fault = _TOO_MUCH_SCRATCH
    else:
        # A heavier epilogue may leave room for fewer stages, which changes no bits.
        for stages in range(max(min(plan.stages, _MOST_STAGES), 2), 1, -1):
            config = config._replace(stages=stages)
            needs = _FAMILIES[plan.backend].resources(problem, device, config, request.batch_invariant)
            if not isinstance(needs, str):
                return _priced(problem, device, request, config, plan.schedule, work, model)
            fault = needs
    raise _refusal(plan, fault)


def _pinned_thin(problem: Problem, device: Device, request: Request, plan: Plan, model: Model) -> Candidate:
    config, ctas = config_of(plan), min(plan.ctas, thin.most_ctas(device, budget(device, request)))
    if fault := thin.fault_of(problem, config, plan.schedule, request.batch_invariant):
        raise _refusal(plan, fault)
    work = divide_problem(problem, config.tile, plan.schedule, ctas, plan.splits)
    if not _within_scratch(problem, config, work):
        raise _refusal(plan, _TOO_MUCH_SCRATCH)
    return _on_thin_kernel(problem, device, config, work, model)


def _refusal(plan: Plan, fault: str | None) -> ValueError:
    return ValueError(f"schedule={plan.summary!r} cannot run: {fault}; take a plan from tw.explain for this call")


def adopted(problem: Problem, device: Device, request: Request, plan: Plan, model: Model = BUILT_IN) -> Plan:
    """`plan` as that of a call that does not pin it. Raises ValueError unless it keeps to all that the call asks."""
    expands = "b" in plan.repack
    if problem.coding and not decoding.ways(problem, request)[expands]:
        raise ValueError(f"its plan {'expands the weight' if expands else 'decodes the weight in place'}")
    backend = kernel_backend(problem, device, request)
    if backend and problem.coding and not (expands or plan.thin):
        backend = next((each.backend for each in in_place_menu(backend, problem, device, request)), None)
    if plan.backend != backend:
        raise ValueError(f"its plan is for backend={plan.backend!r}")
    if not _keeps_to(plan, request) or (plan.grid and plan.grid.ctas > budget(device, request)):
        raise ValueError(f"its plan, {plan.summary}, does not keep to schedule={request.schedule!r} and the budget")
    if request.batch_invariant and not is_on_menu(problem, device, request, plan):
        raise ValueError("its kernel is not among those that give the bits of batch_invariant=True")
    (found,) = candidates(problem, device, request._replace(schedule=plan), model)
    return to_plan(found, problem)


def is_on_menu(problem: Problem, device: Device, request: Request, plan: Plan) -> bool:
    """Whether untuned calls may take the plan's kernel, but for the stages, which change no bits."""
    if "b" in plan.repack:
        problem = problem._replace(coding=None)
    kernels = menu(plan.backend, problem, device, request.batch_invariant)
    return any(plan._kernel == replace(plan, **each.choices, thin=False)._kernel for each in kernels)


def _keeps_to(plan: Plan, request: Request) -> bool:
    if asked := request.grid:
        return plan.grid is not None and plan.grid.m <= asked.m and plan.grid.n <= asked.n and plan.grid.k <= asked.k
    # A schedule that finds no tile to cut is data-parallel.
    uncut = plan.schedule == "data_parallel" and definition_of(request.schedule).cuts is not None
    return uncut or request.schedule in ("auto", plan.schedule)


def _epilogue_only(problem: Problem, device: Device, backend: str, sms: int, model: Model) -> Candidate:
    """The candidate for K = 0, which has nothing to multiply, or for an empty output, which launches nothing."""
    rows, cols = count_tiles(problem, _EPILOGUE_ONLY_TILE)
    tiles = problem.batch * rows * cols
    work = Work(min(sms, tiles), tiles, 0, 0, 0)
    predicted_us = cost.predict_torch(problem, device, model.torch) if tiles else 0.0
    return Candidate(predicted_us, KernelConfig(backend, _EPILOGUE_ONLY_TILE, 0, 0), "data_parallel", work)
