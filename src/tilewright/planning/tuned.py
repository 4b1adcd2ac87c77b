"""Records of tuned plans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.plan import Plan, Request
from tilewright.planning import cost, planner
from tilewright.planning.coefficients import Model
from tilewright.planning.work import at_capacity
from tilewright.problem import Device, Problem
from tilewright.records.record import Record
from tilewright.records.store import Kind
from tilewright.shapes.describing import shape_of
from tilewright.shapes.fields import from_fields


def _parse(value: dict[str, Any]) -> list[Plan]:
    plans = [
        replace(Plan.from_dict(each["plan"]), source="tuned", measured_us=float(each["us"])) for each in value["plans"]
    ]
    if not plans:
        raise ValueError("it holds no plan")
    return plans


def _describe(record: Record) -> tuple[str, str]:
    winner = _parse(record.value)[0]
    choice = ", ".join(filter(None, (winner.summary, winner.details)))
    return str(from_fields(record.key["shape"])), f"{choice}: {winner.measured_us:.1f} us"


PLANS = Kind("plan", _parse, _describe)


def card_key(device: Device) -> dict[str, Any]:
    return {"name": device.name, "arch": device.arch, "sms": device.sms}


def key_of(problem: Problem, device: Device, request: Request) -> dict[str, Any] | None:
    """None if the call leaves nothing to choose.

    M is rounded up only as far as the count of tiles stays the same, since a plan is tuned to its waves.
    """
    family = planner.kernel_backend(problem, device, request)
    if family is None or isinstance(request.schedule, Plan) or not is_tunable(problem):
        return None
    shape = shape_of(at_capacity(problem), request._replace(backend=family))
    return {"card": card_key(device), "shape": shape.fields()}


def is_tunable(problem: Problem) -> bool:
    return bool(problem.batch and problem.m and problem.n and problem.reads_operands) and not (
        problem.groups and problem.groups.number == 0
    )


def save(problem: Problem, device: Device, request: Request, ranked: Sequence[Plan]) -> bool:
    """Keep the winner. Behind torch goes the best of ours, for the calls that name its backend."""
    key = key_of(problem, device, request)
    kept = ranked[: 2 if ranked and ranked[0].backend == "torch" else 1]
    if key is None or not kept:
        return False
    return PLANS.save(key, {"plans": [{"plan": plan.to_dict(), "us": plan.measured_us} for plan in kept]})


def find(problem: Problem, device: Device, request: Request, model: Model) -> Plan | None:
    """The fastest recorded plan that this call may take."""
    key = key_of(problem, device, request)
    if key is None:
        return None
    problem = at_capacity(problem)
    for plan in PLANS.load(key) or ():
        if plan.backend == "torch":
            if planner.obstacle_to_torch(problem, device, request) is None:
                return replace(plan, predicted_us=cost.predict_torch(problem, device, model.torch))
            continue
        if problem.groups and problem.groups.gathered and not _is_on_menu(plan, problem, device, request):
            continue  # the record is that of the product on copied rows, and few kernels can gather
        try:
            return replace(_fitted(plan, problem, device, request, model), source="tuned", measured_us=plan.measured_us)
        except ValueError as error:
            PLANS.reject(key, str(error).partition(";")[0])
    return None


def _fitted(plan: Plan, problem: Problem, device: Device, request: Request, model: Model) -> Plan:
    """A file may hold anything, so the plan is held to all that the call asks."""
    family, asked = planner.kernel_backend(problem, device, request), request.schedule
    if plan.backend != family:
        raise ValueError(f"its plan is for backend={plan.backend!r}")
    if not _keeps_to(plan, request) or (plan.grid and plan.grid.ctas > planner.budget(device, request)):
        raise ValueError(f"its plan, {plan.summary}, does not keep to schedule={asked!r} and the budget")
    (found,) = planner.candidates(problem, device, request._replace(schedule=plan), model)
    if request.batch_invariant and not _is_on_menu(plan, problem, device, request):
        raise ValueError("its kernel is not among those that give the bits of batch_invariant=True")
    return planner.to_plan(found, problem)


def _keeps_to(plan: Plan, request: Request) -> bool:
    if asked := request.grid:
        return plan.grid is not None and plan.grid.m <= asked.m and plan.grid.n <= asked.n and plan.grid.k <= asked.k
    # A schedule that finds no tile to cut is data-parallel.
    uncut = plan.schedule == "data_parallel" and request.schedule in ("split_k", "stream_k")
    return uncut or request.schedule in ("auto", plan.schedule)


def _is_on_menu(plan: Plan, problem: Problem, device: Device, request: Request) -> bool:
    """An untuned call could take its kernel, but for the stages, which change no bits."""
    menu = planner.menu(plan.backend, problem, device, request.batch_invariant)
    return any((plan.tile, plan.warps, plan.swapped) == (each.tile, each.warps, each.swapped) for each in menu)
