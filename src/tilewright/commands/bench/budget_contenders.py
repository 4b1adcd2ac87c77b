"""Who races each case of the `budget` suite, and where."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

import tilewright as tw
from tilewright.commands.bench.budget_cases import BESIDE, BUDGETS, CARVE_OUT, GREEN, BudgetCase
from tilewright.commands.bench.cases import Operands
from tilewright.commands.bench.contenders import Contender, Torch, against_torch, ours, with_auto
from tilewright.commands.bench.grouped_cases import GroupedCase
from tilewright.commands.bench.grouped_contenders import grouped_ours
from tilewright.commands.bench.holder import Holder
from tilewright.measure.timing import IDLE_CARD, Venue


@dataclass
class CarvedOut(Torch):
    """torch on the case's SMs. Both settings are process-wide, so they last for one call; a graph keeps them."""

    case: BudgetCase

    def __call__(self, operands: Operands) -> torch.Tensor:
        library, carve_out = torch.backends.cuda.preferred_blas_library(), torch._C._get_sm_carveout_experimental()
        try:
            torch.backends.cuda.preferred_blas_library("cublaslt")  # plain cuBLAS ignores the carve-out
            torch._C._set_sm_carveout_experimental(_card_sms() - self.case.sms)
            return super().__call__(operands)
        finally:
            torch._C._set_sm_carveout_experimental(carve_out)
            torch.backends.cuda.preferred_blas_library(library)


def on_part_of_the_card(case: BudgetCase | GroupedCase, backend: str) -> list[Contender]:
    if isinstance(case, GroupedCase):
        return _on_each_budget(case, backend)
    if case.setting == CARVE_OUT:
        return [CarvedOut("cuBLASLt", "baseline", case), *with_auto(ours(case, backend, sms=case.sms))]
    if case.setting == GREEN:
        return against_torch(case, backend)
    dynamic, static = ours(case, backend, schedule="dynamic"), replace(ours(case, backend), name="static")
    if case.setting == BESIDE:
        return [Torch("torch", "baseline", case), dynamic, replace(static, role="extra")]
    return [replace(static, role="baseline"), dynamic]


@contextlib.contextmanager
def venue_of(case: BudgetCase | GroupedCase) -> Iterator[Venue]:
    if isinstance(case, BudgetCase) and case.setting == GREEN:
        (partition,) = tw.partition_sms([case.sms])
        with contextlib.closing(partition), partition:
            yield Venue(capture_stream=partition.stream)
    elif isinstance(case, BudgetCase) and case.setting == BESIDE:
        yield Venue(while_timing=Holder(case.sms).holding, is_brief=True)
    else:
        yield IDLE_CARD


def _on_each_budget(case: GroupedCase, backend: str) -> list[Contender]:
    whole = _card_sms()
    parts = [
        replace(grouped_ours(case, backend, sms=sms), name=f"{sms} SMs", role="part") for sms in BUDGETS if sms < whole
    ]
    return [grouped_ours(case, backend, sms=whole), *parts]


def _card_sms() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
