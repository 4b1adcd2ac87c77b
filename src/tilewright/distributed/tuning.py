"""`tw.distributed.tune`, and what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tilewright.distributed import functions
from tilewright.distributed.arenas import is_capturing
from tilewright.distributed.checks import DIM_NAMES, FUNCTION_NAMES
from tilewright.distributed.contest import Contest
from tilewright.distributed.groups import check_group, state_of
from tilewright.distributed.library import dual_of
from tilewright.distributed.routes import Route
from tilewright.spec.call import Call, Communication, Epilogue, Operand
from tilewright.spec.plan import Request
from tilewright.spec.problem import Exchange, dtype_name

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Trial(NamedTuple):
    route: Route
    time_us: float | None
    """Of one call on the slowest rank; None if it did not run, or was wrong."""
    objection: str | None = None
    """Why it cannot be chosen."""


@dataclass(frozen=True)
class Tuning:
    """What `tune` found, which is the same on every rank. `str` gives a table."""

    exchange: Exchange
    trials: tuple[Trial, ...]
    choice: Route
    backward: Tuning | None = None
    """Of the call that the backward pass makes."""
    saved: bool = False
    """Later processes will find its record."""

    def __str__(self) -> str:
        exchange, width = self.exchange, max(len(str(trial.route)) for trial in self.trials)
        lines = [
            f"{FUNCTION_NAMES[exchange.collective]} {exchange.leads * exchange.rows}x{exchange.n}x{exchange.k} "
            f"{dtype_name(exchange.dtype)} on {exchange.ranks} rank{'s' * (exchange.ranks > 1)}"
        ]
        for route, time_us, objection in self.trials:
            outcome = objection or f"{time_us:10.1f} us{'  <- chosen' * (route == self.choice)}"
            lines.append(f"  {route!s:{width}}  {outcome}")
        return "\n".join(lines) + (f"\nbackward: {self.backward}" if self.backward else "")


def tune(
    function: Callable[..., Any],
    a: functions.Matrix,
    b: functions.Matrix,
    group: ProcessGroup | None = None,
    *,
    save: bool = True,
    exhaustive: bool = False,
    **options: Any,
) -> Tuning:
    """Time `function(a, b, group, **options)` by every route, so that later calls like it take the fastest.

    Every rank must call it, and it waits for the GPU. It runs on random tensors laid out like the arguments, which it
    neither reads nor writes. Fused is chosen only if it gives the plain pair's result and saves more than 5% on the
    slowest rank. If `a` or `b` needs a gradient, the backward pass's call is tuned too.

    Rank 0 stores the choice under `TILEWRIGHT_CACHE_DIR`. It holds at once, and in later processes, for a group of
    these very GPUs, about as many rows, these other sizes and dtypes, this epilogue and this budget.

    Args:
        function: `matmul_reduce_scatter`, `all_gather_matmul` or `matmul_all_reduce`.
        save: With False the routes are only timed, and no later call changes.
        exhaustive: Try more pipelines, and every tile of the fused kernel.
        options: That function's keywords. With `method="unfused"`, fused is not tried, and an earlier choice of it
            stands.

    Returns:
        The timings and the choice. Print it to see them.
    """
    group = check_group(group)
    state = state_of(group)
    state.raise_any_fault()
    try:
        call, tracked = parse(function, a, b, group, options)
        for name, value in (("save", save), ("exhaustive", exhaustive)):
            if not isinstance(value, bool):
                raise TypeError(f"{name}={value!r} is not a bool; pass True or False")
        if is_capturing(call.a.values.device):
            raise RuntimeError("tw.distributed.tune waits for the GPU; call it before the graph's capture begins")
    except (TypeError, ValueError, RuntimeError) as error:
        state.refuse(error)
        raise
    with torch.no_grad(), state.in_step():
        forward = Contest(group, call, tracked, save=save, exhaustive=exhaustive)
        found = _hold(forward)
        (a, b), needs = call.matrices[:2], [name in tracked.split() for name in "ab"]
        dual = dual_of(call, a.shape, a.new_empty((*forward.shape[:-1], b.shape[1])), b.mT, *needs)
        if dual is None or not needs[0]:
            return found
        return replace(found, backward=_hold(Contest(group, dual, "", save=save, exhaustive=exhaustive)))


def parse(
    function: Callable[..., Any],
    a: functions.Matrix,
    b: functions.Matrix,
    group: ProcessGroup,
    options: dict[str, Any],
) -> tuple[Call, str]:
    """A public function's arguments, as it would pass them on."""
    collective: Any = next((key for key, name in FUNCTION_NAMES.items() if function is getattr(functions, name)), None)
    if collective is None:
        names = ", ".join(FUNCTION_NAMES.values())
        raise TypeError(f"function={function!r} has no routes; pass one of tw.distributed's {names}")
    bound = inspect.signature(function).bind(a, b, **options)
    bound.apply_defaults()
    given = bound.arguments
    dim = given.get(DIM_NAMES.get(collective, ""), 0)
    gathering = (given.get("gathered_size"), given.get("return_gathered", False))
    call = Call(
        Operand(a, given["scale_a"]),
        Operand(b, given["scale_b"]),
        Epilogue(*(given[name] for name in ("bias", "activation", "c", "alpha", "beta", "out_dtype"))),
        Request(given["sms"], backend=given["backend"]),
        out=given["out"],
        fast_accum=given["fast_accum"],
        communication=Communication(collective, given["method"], dim, *gathering),
    )
    return functions.to_record(functions.normalized(call), group.rank(), group.size())


def _hold(contest: Contest) -> Tuning:
    outcome = contest.decide()
    objections = outcome.faults | {route: f"cannot run: {why}" for route, why in outcome.obstacles.items()}
    if outcome.distrusts_fused:
        objections |= {route: "the kernel failed with another tile" for route in outcome.us if route.is_fused}
    trials = tuple(Trial(route, outcome.us.get(route), objections.get(route)) for route in outcome.routes)
    return Tuning(contest.call.exchange, trials, outcome.choice.best, saved=contest.keep(outcome))
