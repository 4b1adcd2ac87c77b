"""Records of tuned plans."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.planning import cost, evidence, planner
from tilewright.planning.coefficients import Model
from tilewright.planning.tiles import quantizes
from tilewright.planning.work import at_capacity
from tilewright.shapes.describing import shape_of
from tilewright.shapes.fields import from_fields
from tilewright.shapes.shape import Shape
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import Device, Problem
from tilewright.storage.record import MALFORMED, Record, fault_of
from tilewright.storage.store import Kind


def _parse(value: dict[str, Any]) -> list[Plan]:
    plans = [
        replace(Plan.from_dict(each["plan"]), source="tuned", measured_us=float(each["us"])) for each in value["plans"]
    ]
    if not plans or not all(0 < (plan.measured_us or 0) < math.inf for plan in plans):
        raise ValueError("it holds no plan, or one with no time")
    return plans


def _describe(record: Record) -> tuple[str, str]:
    winner = _parse(record.value)[0]
    return str(from_fields(record.key["shape"])), f"{winner.description}: {winner.measured_us:.1f} us"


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


def won_by_kernels(device: Device) -> list[Shape]:
    """The products that this card's records take from torch."""
    shapes = []
    for key, plans in PLANS.load_all():
        if key.get("card") == card_key(device) and plans[0].backend != "torch":
            with contextlib.suppress(*MALFORMED):  # no call has such a key
                shapes.append(from_fields(key["shape"]))
    return shapes


def is_tunable(problem: Problem) -> bool:
    """A product that quantises its result takes the plan of the one that does not."""
    has_work = problem.batch and problem.m and problem.n and problem.reads_operands
    return bool(has_work) and not (problem.groups and problem.groups.number == 0) and not quantizes(problem)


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
            if evidence.obstacle_to_torch(problem, device, request) is None:
                return replace(plan, predicted_us=cost.predict_torch(problem, device, model.torch))
            continue
        if problem.groups and problem.groups.gathered and not planner.is_on_menu(problem, device, request, plan):
            continue  # the record is that of the product on copied rows, and few kernels can gather
        try:
            adopted = planner.adopted(problem, device, request, plan, model)
            return replace(adopted, source="tuned", measured_us=plan.measured_us)
        except ValueError as error:
            PLANS.reject(key, fault_of(error))
    return None
