"""Tell whoever is recording shapes about the problems that run."""

from __future__ import annotations

from tilewright.planning.tuned import is_tunable
from tilewright.planning.work import at_capacity
from tilewright.shapes.shape import Shape, shape_of
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import Problem

logs: dict[object, dict[Shape, Shape]] = {}
"""For each recording: the first shape seen of each that one record would serve."""


def note_product(problem: Problem, request: Request) -> None:
    if logs and is_tunable(problem) and not isinstance(request.schedule, Plan):
        note(shape_of(at_capacity(problem), request), shape_of(problem, request))


def note(key: Shape, shape: Shape) -> None:
    for log in tuple(logs.values()):
        log.setdefault(key, shape)
