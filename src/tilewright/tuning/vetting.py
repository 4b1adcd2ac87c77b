"""Find the plan records that no call could take, without making the call."""

from __future__ import annotations

from dataclasses import replace

from tilewright.measure.workload import Workload
from tilewright.planning import planner
from tilewright.planning.devices import CATALOG, CPU
from tilewright.planning.tuned import PLANS
from tilewright.planning.work import at_capacity
from tilewright.shapes.fields import from_fields
from tilewright.storage.record import Record


def _vet_and_describe(record: Record) -> tuple[str, str]:
    """Describe a record, or raise if its plans cannot run. One of an unknown architecture is taken on trust."""
    if record.staleness:  # the kernels that it was timed with had limits of their own
        return PLANS.describe(record)
    card, workload = record.key["card"], Workload(from_fields(record.key["shape"]))
    if relative := next((each for each in (*CATALOG.values(), CPU) if each.arch == card["arch"]), None):
        device = relative._replace(sms=max(int(card["sms"]), 1))
        for plan in (each for each in PLANS.parse(record.value) if each.tile):
            planner.adopted(at_capacity(workload.problem_on(device)), device, workload.request_on(device), plan)
    return PLANS.describe(record)


VETTED_PLANS = replace(PLANS, describe=_vet_and_describe)
