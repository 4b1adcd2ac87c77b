"""The row in which the benchmarks, the sweeps and the tuner all keep what they have timed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from tilewright.spec.plan import Plan

Role = Literal["ours", "baseline", "extra", "peer", "reference", "part", "component"]
"""What a candidate is compared with.

`ours` is what an untuned call runs, and an `extra` is another choice of ours, such as `auto` or another plan. Both are
set against the fastest `baseline`. A `peer` is another library, and ours and `auto` are also set against the fastest of
those. A `reference` is set against ours. A `part` is ours on fewer SMs, and is set against ours by its speed for each
SM. A `component` does only some of the job, and is set against nothing.
"""
AFTER_TORCH, BACK_TO_BACK = METHODS = ("after a torch kernel", "back to back")
"""How calls were timed, as files and reports say it. A file that does not say was timed back to back, as in 0.2."""
_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class Measurement:
    """One candidate's time on one problem, and whatever else was measured or predicted of it."""

    role: Role
    us: float = 0.0
    """The median time, with the lead-in; 0 if the candidate was not timed."""
    plan: str | None = None
    """What ran, in words."""
    predicted_us: float | None = None
    peak_bytes: int | None = None
    """The most memory that a call allocates at once, its results included."""
    weight_gb_s: float | None = None
    """The size of the weights in use, over the call's time."""
    sms: int | None = None
    """The `sms` that our call was given."""
    products: dict[str, str] | None = None
    """In a whole model, the plan of each distinct product that was switched to tilewright."""
    sustained_us: float | None = None
    """The time over seconds of calls with no pause, where `us` is of short bursts."""
    error_us: float = 0.0
    """The standard error of `us`."""
    choice: dict[str, Any] | None = None
    """What ran, as JSON that can be pinned: `Plan.to_dict()`, or a collective's route."""
    lead_in_us: float = 0.0
    """The part of `us` that the torch kernel before the call takes by itself; 0 if there was none."""

    @staticmethod
    def of_plan(
        plan: Plan, us: float = 0.0, error_us: float = 0.0, lead_in_us: float = 0.0, *, is_untuned: bool
    ) -> Measurement:
        role: Role = "ours" if is_untuned else "extra"
        timed: Any = {"error_us": error_us, "lead_in_us": lead_in_us}
        return Measurement(role, us, plan.description, plan.predicted_us, choice=plan.to_dict(), **timed)

    @property
    def alone_us(self) -> float:
        """The call's own time, for rates and to set beside a prediction. A ratio of two candidates takes `us`."""
        return without_lead_in(self.us, self.lead_in_us)

    @property
    def is_untuned(self) -> bool:
        return self.role == "ours"

    @property
    def chosen_plan(self) -> Plan:
        assert self.choice is not None
        return Plan.from_dict(self.choice)


def without_lead_in(us: float, lead_in_us: float) -> float:
    """The two are timed apart, so noise could leave nothing of a call that does next to nothing."""
    return max(us - lead_in_us, _LEAST_SHARE * us)


def method_from_json(found: Any) -> str | None:
    """The `method` of a stored suite or sweep. Raises ValueError for one that a later release has added."""
    method = found.get("method", BACK_TO_BACK)
    if method is not None and method not in METHODS:
        raise ValueError(f"its method of {method!r:.40} is unknown to this release")
    return method


def rounded(value: float | None) -> float | None:
    """A figure as the files of sweeps and of the tuner store it."""
    return None if value is None else float(f"{value:.5g}")
