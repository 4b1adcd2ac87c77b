"""The cases of the `budget` suite: products on part of the GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.commands.bench.cases import AnyCase, Case
from tilewright.commands.bench.grouped_suites import GROUPED

CARVE_OUT, GREEN, BESIDE, IDLE, PER_SM = "carve-out", "green stream", "dynamic beside", "dynamic idle", "grouped"
FAMILIES = {
    CARVE_OUT: "ours with sms=n, against cuBLASLt with torch's carve-out of the other SMs",
    GREEN: "ours with no argument on a partition's stream, against torch.mm on it",
    BESIDE: "schedule='dynamic' beside a kernel that holds some SMs, against torch.mm there",
    IDLE: "schedule='dynamic' on an idle GPU, against our static schedule",
    PER_SM: "our speed for each SM with sms=n, over that on the whole card; these are not speedups",
}
BUDGETS = (16, 48, 64, 100, 116, 124)

_SHAPES = ((4096, 4096, 4096), (2048, 6144, 4096), (1024, 4096, 14336))
_SMS = {CARVE_OUT: BUDGETS, GREEN: (64,), BESIDE: (16,), IDLE: (0,)}
_LABELS = {CARVE_OUT: "on {} SMs", GREEN: "on {} green SMs", BESIDE: "beside {} held SMs", IDLE: "on an idle GPU"}


@dataclass(frozen=True, kw_only=True)
class BudgetCase(Case):
    setting: str
    """Its family."""
    sms: int
    """Of the budget, of the partition, or that the other kernel holds."""

    def __str__(self) -> str:
        return f"{super().__str__()} {_LABELS[self.setting].format(self.sms)}"

    @property
    def family(self) -> str:
        return self.setting


BUDGET: tuple[AnyCase, ...] = (
    *(BudgetCase(*shape, setting=setting, sms=sms) for setting in _SMS for shape in _SHAPES for sms in _SMS[setting]),
    *(replace(case, family=PER_SM) for case in GROUPED if case.pass_name == "forward"),
)


def fits_card(case: AnyCase, card_sms: int) -> bool:
    return (case.sms if isinstance(case, BudgetCase) else min(BUDGETS)) < card_sms
