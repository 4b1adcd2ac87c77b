"""The records of what was measured on a card: tuned plans, and the cost model's refitted constants."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.planning import cost, evidence, few_rows, planner
from tilewright.planning.coefficients import BUILT_IN, Model
from tilewright.planning.tiles import quantizes
from tilewright.planning.work import at_capacity
from tilewright.shapes.fields import from_fields
from tilewright.shapes.shape import Shape, shape_of
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import Device, Problem
from tilewright.storage.record import MALFORMED, Record, fault_of
from tilewright.storage.store import RecordKind

WIDEST_CHANGE = 100
"""A constant that is further than this factor from the built-in one is no fit's."""
_WIDEST_STORED = 10 * WIDEST_CHANGE
"""A record may come from a release whose built-in constants were others."""


def _parse_plans(value: dict[str, Any]) -> list[Plan]:
    plans = [
        replace(Plan.from_dict(each["plan"]), source="tuned", measured_us=float(each["us"])) for each in value["plans"]
    ]
    if not plans or not all(0 < (plan.measured_us or 0) < math.inf for plan in plans):
        raise ValueError("it holds no plan, or one with no time")
    return plans


def _describe_plans(record: Record) -> tuple[str, str]:
    winner = _parse_plans(record.value)[0]
    return str(from_fields(record.key["shape"])), f"{winner.description}: {winner.measured_us:.1f} us"


PLANS = RecordKind("plan", _parse_plans, _describe_plans)


def card_key(device: Device) -> dict[str, Any]:
    return {"name": device.name, "arch": device.arch, "sms": device.sms}


def key_of(problem: Problem, device: Device, request: Request) -> dict[str, Any] | None:
    """The key of a call's record; None if the call leaves nothing to choose.

    M is rounded up only as far as the count of tiles stays the same, since a plan is tuned to its waves.
    """
    family = planner.kernel_backend(problem, device, request)
    if family is None or isinstance(request.schedule, Plan) or not is_tunable(problem):
        return None
    if problem.coding and family == "hopper":  # `auto` may also decode on the portable kernel
        family = request.backend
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
    """Whether a record can hold its plan. A product that quantises its result takes the plan of one that does not.

    No shape describes a backward epilogue.
    """
    has_work = problem.batch and problem.m and problem.n and problem.reads_operands
    is_internal = quantizes(problem) or problem.epilogue.backward
    return bool(has_work) and not (problem.groups and problem.groups.number == 0) and not is_internal


def save(problem: Problem, device: Device, request: Request, ranked: Sequence[Plan]) -> bool:
    """Record the fastest plan. Behind torch goes the best of ours, for the calls that name its backend."""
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
        if plan.thin and problem.coding and not few_rows.can_run(problem):
            continue  # the record is that of aligned tokens, which its key does not say
        try:
            adopted = planner.adopted(problem, device, request, plan, model)
            return replace(adopted, source="tuned", measured_us=plan.measured_us)
        except ValueError as error:
            PLANS.reject(key, fault_of(error))
    return None


def _parse_calibration(value: dict[str, Any]) -> Model:
    """A record's model. A constant that it lacks keeps its built-in value, and an unknown one is passed over."""
    parts = {}
    for name, built_in in BUILT_IN._asdict().items():
        given = dict(value["constants"][name])
        known = {field: usual for field, usual in built_in._asdict().items() if field in given}
        parts[name] = built_in._replace(**{field: _checked(field, given[field], known[field]) for field in known})
    return Model(**parts)


def _checked(field: str, given: Any, usual: Any) -> Any:
    if isinstance(usual, tuple):
        return tuple(_checked(field, *pair) for pair in zip(given, usual, strict=True))
    if not usual / _WIDEST_STORED <= given <= usual * _WIDEST_STORED:
        raise ValueError(f"its {field} of {given!r:.40} is out of range")
    return float(given)


def _describe_calibration(record: Record) -> tuple[str, str]:
    _parse_calibration(record.value)
    return "the cost model", f"fitted to {int(record.value['shapes'])} shapes"


CALIBRATIONS = RecordKind("calibration", _parse_calibration, _describe_calibration)


def model_for(device: Device) -> Model:
    return CALIBRATIONS.load({"card": card_key(device)}) or BUILT_IN


def save_calibration(device: Device, model: Model, shapes: int) -> bool:
    constants = {name: part._asdict() for name, part in model._asdict().items()}
    return CALIBRATIONS.save({"card": card_key(device)}, {"constants": constants, "shapes": shapes})
