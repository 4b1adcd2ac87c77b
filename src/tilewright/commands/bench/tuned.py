"""A column for the tuned plan. All others are timed as if nothing had been tuned."""

from __future__ import annotations

import contextlib
import copy
import os
from typing import Any

import torch

from tilewright.commands.bench.contenders import Contender
from tilewright.commands.bench.suites import Race, Suite
from tilewright.spec.plan import Plan
from tilewright.storage import store


def with_tuned_plans(suite: Suite, backend: str) -> Suite:
    """Call it where records count. The cases that are one product, and have a record, gain a contender."""
    if not isinstance(suite, Race) or not os.path.isdir(store.folder()):
        return suite
    line_up, plans = suite.contenders, {case: _tuned_plan(suite, case, backend) for case in suite.cases}

    def contenders(case: Any, backend: str) -> list[Contender]:
        usual = line_up(case, backend)
        if plans[case] is None:
            return usual
        tuned = copy.copy(_as_auto(usual))
        tuned.name, tuned.role, tuned.options = "tuned", "extra", tuned.options | {"schedule": plans[case]}
        return [*usual, tuned]

    return suite._replace(contenders=contenders)


def _tuned_plan(suite: Race, case: Any, backend: str) -> Plan | None:
    with contextlib.suppress(ValueError):  # the case's own row will report it
        if auto := _as_auto(suite.contenders(case, backend)):
            plan = auto.plans(torch.device("cuda")).get("")
            return plan if plan and plan.source == "tuned" else None
    return None


def _as_auto(contenders: list[Contender]) -> Any:
    """The contender that leaves all choices to tilewright, if there is one."""
    return next((each for each in contenders if getattr(each, "options", None) == {"backend": "auto"}), None)
