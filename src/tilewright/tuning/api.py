"""`tw.tune`."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright.lowering.grouped_call import clamped_sizes
from tilewright.measure.workload import Workload
from tilewright.ops import requests
from tilewright.ops.checks import check_request
from tilewright.ops.products import GroupedOperand, explain
from tilewright.planning import tuned
from tilewright.shapes.shape import shape_of
from tilewright.spec.call import Indices, Matrices, members
from tilewright.spec.plan import Grid, Plan, Request, counted
from tilewright.spec.problem import Gated, Problem
from tilewright.spec.quantized import Quantized
from tilewright.tuning import search
from tilewright.tuning.ranking import Ranking
from tilewright.tuning.worker import CannotRace, shared_worker


def tune(
    a: GroupedOperand,
    b: GroupedOperand,
    *,
    top: int = 5,
    save: bool = True,
    exhaustive: bool = False,
    offs: Indices | np.ndarray | None = None,
    sizes: Indices | np.ndarray | None = None,
    weight_indices: Indices | np.ndarray | None = None,
    bias: Matrices | None = None,
    activation: str | Gated | None = None,
    c: Matrices | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Matrices | None = None,
    out_dtype: torch.dtype | None = None,
    preact_out: Matrices | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fast_accum: bool = False,
    sms: int | None = None,
    schedule: str | Grid = "auto",
    batch_invariant: bool = False,
    backend: str = "auto",
) -> list[Plan]:
    """Time the ways to run this call of `matmul` or `grouped_matmul`, and make the fastest the plan of all like it.

    Each plan is checked against float64 first. They run in a process of their own, on random tensors laid out like the
    arguments, so one that crashes or hangs is skipped with a warning, and only the groups' sizes are read. The products
    of the backward pass are other problems: `record_shapes` collects those too.

    Args:
        top: How many plans to return.
        save: Keep the winner, for later calls and later processes. With False nothing changes.
        exhaustive: Time every tile, and not only those that the cost model finds promising. The other arguments are
            those of `explain`; a named `backend` or `schedule` narrows the search.

    Returns:
        The fastest plans first, each with its `measured_us`. `schedule=plan` pins any of them, so torch is among
        them only if the call may take it.

    Raises:
        TypeError, ValueError: For a wrong argument, before anything is timed.
        RuntimeError: If no plan could be timed.
    """
    _check_own_arguments(top, save, exhaustive, schedule)
    place = _place_of(a)
    how: dict[str, Any] = {"sms": sms, "schedule": schedule, "batch_invariant": batch_invariant, "backend": backend}
    what: dict[str, Any] = {"bias": bias, "activation": activation, "c": c, "alpha": alpha, "beta": beta}
    what |= {"scale_a": scale_a, "scale_b": scale_b, "fast_accum": fast_accum}
    where: dict[str, Any] = {"out": out, "out_dtype": out_dtype, "preact_out": preact_out}
    usual = explain(a, b, offs=offs, sizes=sizes, weight_indices=weight_indices, **what, **where, **how)
    assert usual.problem and place
    if not tuned.is_tunable(usual.problem):
        raise ValueError(f"{usual.problem} has nothing to multiply, and so nothing to tune; pass matrices that do")
    _, request = requests.settle_on(place, check_request(Request(**how), place))
    workload = Workload(shape_of(usual.problem, request), _group_sizes(usual.problem, offs, sizes))

    with shared_worker(place) as worker:
        try:
            found = search.search(worker, workload, search.EXHAUSTIVE if exhaustive else search.PRUNED, top)
        except CannotRace as error:
            raise RuntimeError(f"{workload} could not be tuned: {error}") from None
        found = found._replace(problem=usual.problem, request=request)
        ranking = search.ranking_of(found, workload, saved=save and search.keep(found, worker))
    _report_failures(ranking)
    known: dict[str, Any] = {"problem": usual.problem, "device": usual.device, "_form": usual._form}
    plans = [replace(plan, reasons=_reasons(ranking, rank), **known) for rank, plan in enumerate(found.plans)]
    if not (plans := [plan for plan in plans if backend in ("auto", plan.backend)]):
        raise RuntimeError(f"no plan with backend={backend!r} could be timed for {ranking.shape}")
    return plans[:top]


def _check_own_arguments(top: object, save: object, exhaustive: object, schedule: object) -> None:
    if isinstance(top, bool) or not isinstance(top, (int, np.integer)):
        raise TypeError(f"top={top!r} is not an integer; pass how many plans to return")
    if top < 1:
        raise ValueError(f"top={top} asks for no plan; pass 1 or more")
    for name, flag in (("save", save), ("exhaustive", exhaustive)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name}={flag!r} is not a bool; pass True or False")
    if isinstance(schedule, Plan):
        raise ValueError(f"schedule={schedule.summary!r} leaves nothing to tune; pass a schedule's name, or none")


def _place_of(a: Any) -> torch.device | None:
    """The device of `a`, or None for what `explain` will refuse."""
    held = (member.values if isinstance(member, Quantized) else member for member in members(a))
    place = next((each.device for each in held if isinstance(each, Tensor)), None)
    if place is not None and place.type not in ("cuda", "cpu"):
        raise ValueError(f"a is on {place}, where nothing can be timed; pass tensors on the GPU")
    if place is not None and place.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("tw.tune waits for the GPU; call it before the graph's capture begins")
    return place


def _group_sizes(problem: Problem, offs: Any, sizes: Any) -> tuple[int, ...] | None:
    """The call's group sizes, clamped as the kernels do. None if it gives none, or all groups are empty."""
    given, groups = sizes if offs is None else offs, problem.groups
    if given is None or groups is None or not groups.ragged:
        return None
    extent = problem.k if groups.cut == "depth" else problem.m
    values = clamped_sizes(torch.as_tensor(given), offs is not None, extent, groups.cut == "slabs")
    return tuple(values) if any(values) else None


def _report_failures(ranking: Ranking) -> None:
    listed = "".join(f"\n  {name}: {reason}" for name, reason in ranking.failures)
    if not ranking.entries:
        raise RuntimeError(f"no plan for {ranking.shape} could be timed{listed}")
    if listed:
        warnings.warn(f"tuning {ranking.shape} skipped {counted(len(ranking.failures), 'plan')}:{listed}", stacklevel=3)


def _reasons(ranking: Ranking, rank: int) -> tuple[str, ...]:
    entry = ranking.entries[rank]
    reasons = [
        f"number {rank + 1} of {ranking.tried} plans tried, at {ranking.tflops(entry):.3g} TFLOP/s: {entry.plan}"
    ]
    if speedup := ranking.speedup(entry):
        reasons.append(f"{speedup:.2f} times the speed of {ranking.baseline}")
    reasons += ["it is within noise of the fastest"] * ranking.is_tied(entry)
    reasons += ["it is what an untuned call takes"] * entry.is_untuned
    return (*reasons, *ranking.notes)
