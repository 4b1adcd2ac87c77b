"""The `budget` suite: products on part of the GPU, and a kernel that holds SMs as another stream's would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

import tilewright as tw
from tilewright.commands.bench.candidates import Candidate, Torch, against_torch, ours, with_auto
from tilewright.commands.bench.cases import AnyCase, Case, GroupedCase
from tilewright.commands.bench.grouped_suites import GROUPED
from tilewright.measure.stand_ins import StandIns
from tilewright.measure.timing import IDLE_CARD, Conditions
from tilewright.runtime.devices import device_of
from tilewright.runtime.launch import Constant
from tilewright.spec.problem import Device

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
LIMIT_NS = 2_000_000_000
"""After this the kernel that holds SMs ends by itself, so whatever waits for it is only delayed."""


@dataclass(frozen=True, kw_only=True)
class BudgetCase(Case):
    setting: str
    """Its family: how the GPU is shared."""
    sms: int
    """The SMs of the budget or the partition, or those that the other kernel holds."""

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


@dataclass
class CarvedOut(Torch):
    """torch on the case's SMs. Both settings are process-wide, so they last for one call; a graph keeps them."""

    case: BudgetCase

    def __call__(self, operands: StandIns) -> torch.Tensor:
        library, carve_out = torch.backends.cuda.preferred_blas_library(), torch._C._get_sm_carveout_experimental()
        try:
            torch.backends.cuda.preferred_blas_library("cublaslt")  # plain cuBLAS ignores the carve-out
            torch._C._set_sm_carveout_experimental(_card_sms() - self.case.sms)
            return super().__call__(operands)
        finally:
            torch._C._set_sm_carveout_experimental(carve_out)
            torch.backends.cuda.preferred_blas_library(library)


def on_part_of_the_card(case: BudgetCase | GroupedCase, backend: str) -> list[Candidate]:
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
def conditions_of(case: BudgetCase | GroupedCase) -> Iterator[Conditions]:
    if isinstance(case, BudgetCase) and case.setting == GREEN:
        (partition,) = tw.partition_sms([case.sms])
        with contextlib.closing(partition), partition:
            yield Conditions(capture_stream=partition.stream)
    elif isinstance(case, BudgetCase) and case.setting == BESIDE:
        yield Conditions(while_timing=Holder(case.sms).holding, is_brief=True)
    else:
        yield IDLE_CARD


def _on_each_budget(case: GroupedCase, backend: str) -> list[Candidate]:
    whole = _card_sms()
    parts = [replace(ours(case, backend, sms=sms), name=f"{sms} SMs", role="part") for sms in BUDGETS if sms < whole]
    return [ours(case, backend, sms=whole), *parts]


def _card_sms() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


class Holder:
    """A sleeping kernel on `sms` whole SMs."""

    def __init__(self, sms: int) -> None:
        if torch.version.hip:
            raise RuntimeError("the kernel that holds SMs runs only on NVIDIA GPUs")
        # It does not synchronise with the default stream, and its kernel is placed ahead of others.
        self._stream = torch.cuda.Stream(torch.cuda.current_device(), priority=-1)
        self._starts, self._ends, self._release = (_words(count) for count in (sms, sms, 1))
        # Loading a kernel may wait for those that run, so each that `holding` needs is used once before.
        self._start(limit_ns=0)
        self._stop()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Raise unless the SMs were held from the start of the block to the end of its work on the current stream.

        The block must not wait for the whole device, as loading a kernel, freeing memory and capturing a graph do.
        """
        try:
            self._start(LIMIT_NS)
            yield
            left_early = any(self._ends.tolist())
        finally:
            self._stop()
        if left_early:
            raise RuntimeError(
                f"the kernel that holds {len(self._ends)} SMs reached its limit of {LIMIT_NS / 1e9:g} s before the "
                "timed work ended, so the time would not be that beside it"
            )

    def _start(self, limit_ns: int) -> None:
        for words in (self._starts, self._ends, self._release):
            words.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            _launch(self._starts, self._ends, self._release, limit_ns)
        while not all(self._starts.tolist()) and not self._stream.query():
            pass

    def _stop(self) -> None:
        self._release.fill_(1)
        torch.cuda.synchronize()


def launch_of(
    starts: torch.Tensor, ends: torch.Tensor, release: torch.Tensor, limit_ns: int, device: Device
) -> tuple[Any, int, int, tuple[Any, ...]]:
    """The kernel, its CTAs, their threads and its arguments."""
    from tilewright.kernels.hold import hold_sms  # imports Triton, which only a GPU run needs

    arguments = (starts, ends, release, limit_ns, Constant(device.shared_bytes // 1024))
    return hold_sms, len(starts), device.warp_size, arguments


def _launch(starts: torch.Tensor, ends: torch.Tensor, release: torch.Tensor, limit_ns: int) -> None:
    from tilewright.runtime import direct  # imports Triton too

    direct.launch(*launch_of(starts, ends, release, limit_ns, device_of(starts.device)), dependent=False)


def _words(count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int64, device="cuda")
