"""The candidates of a race: the ways to run a case, how each is checked, and which ones a dense suite races."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.cases import AnyProduct, Case
from tilewright.measure.baselines import baseline_for
from tilewright.measure.results import Role
from tilewright.measure.stand_ins import StandIns
from tilewright.spec.activations import activate, resolve
from tilewright.spec.plan import Plan

ENABLED = "tw.enable"
"""The name of stock code that runs within `enabled`."""


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    tw.enable()
    try:
        yield
    finally:
        tw.disable()


@dataclass
class Candidate:
    """One way to run a case, which is a column of its row."""

    name: str
    role: Role
    case: Any

    def __call__(self, operands: Any) -> object:
        raise NotImplementedError

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        """The products that tilewright would run, by name; a lone one needs no name. Empty if it is torch that runs."""
        return {}

    def check(self, operands: Any) -> None:
        """Raise AssertionError unless the result agrees with float64."""
        self.case.verify_other(self, operands)


@dataclass
class OurCandidate(Candidate):
    options: dict[str, Any]


def describe_plans(plans: Mapping[str, Plan]) -> str:
    return "; ".join(f"{name}: {plan.summary}" if name else plan.summary for name, plan in plans.items())


@dataclass
class Tilewright(OurCandidate):
    """`tw.matmul` or `tw.grouped_matmul`, with `options` over the case's own keywords."""

    case: AnyProduct

    def __call__(self, operands: StandIns) -> object:
        workload = self.case.workload
        product: Any = tw.grouped_matmul if workload.shape.groups else tw.matmul
        return product(operands.a, operands.b, **workload.keywords(operands) | self.options)

    def plan(self, device: torch.device | str) -> Plan:
        return self.case.plan(device, self.options)

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        return {"": self.plan(device)}

    def check(self, operands: StandIns) -> None:
        self.case.workload.verify(self, operands)


@dataclass
class Torch(Candidate):
    """The same product in torch."""

    case: AnyProduct
    run: Callable[[StandIns], Tensor] | None = None
    """By default, the best baseline that torch accepts."""

    def __call__(self, operands: StandIns) -> Tensor:
        self.run = self.run or baseline_for(self.case.workload, operands).run
        return self.run(operands)


def compiled_anew(function: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    torch.compiler.reset()  # Dynamo refuses to compile one function for more than a few shapes
    return torch.compile(function, fullgraph=True, dynamic=False, **options)


def _compiled(activation: str | None) -> Callable[[StandIns], Tensor]:
    """A dense baseline whose epilogue Inductor fuses. Nothing is imported or compiled before its first call."""
    product = functools.cache(lambda: compiled_anew(_functional_product))
    return lambda operands: product()(*operands[:4], activation)


def _functional_product(a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, activation: str | None) -> Tensor:
    result = activate(torch.mm(a, b) if bias is None else torch.addmm(bias, a, b), resolve(activation))
    return result if c is None else result + c


def ours(case: AnyProduct, backend: str, **options: Any) -> Tilewright:
    return Tilewright("ours", "ours", case, {"backend": backend, **options})


def with_auto(candidate: OurCandidate) -> list[Candidate]:
    """`candidate`, and the same call with the backend left to the planner."""
    if candidate.options["backend"] == "auto":
        return [candidate]
    return [candidate, replace(candidate, name="auto", role="extra", options=candidate.options | {"backend": "auto"})]


def against_torch(case: AnyProduct, backend: str) -> list[Candidate]:
    return [Torch("torch", "baseline", case), *with_auto(ours(case, backend))]


def against_torch_and_neighbour(case: Case, backend: str) -> list[Candidate]:
    neighbour = [Torch("neighbour", "reference", case.neighbour)] if case.neighbour != case else []
    return [*against_torch(case, backend), *neighbour]


def against_torch_and_portable(case: AnyProduct, backend: str) -> list[Candidate]:
    portable = [Tilewright("portable", "extra", case, {"backend": "triton"})] if backend != "triton" else []
    return [*against_torch(case, backend), *portable]


def against_compiled_torch(case: Case, backend: str) -> list[Candidate]:
    has_epilogue = case.bias or case.activation or case.residual
    compiled = [Torch("compiled", "baseline", case, _compiled(case.activation))] if has_epilogue else []
    return [*against_torch(case, backend), *compiled]


def against_data_parallel(case: Case, backend: str) -> list[Candidate]:
    stream_k = ours(case, backend, schedule="stream_k")
    same_tile = replace(stream_k.plan(torch.device("cuda")), schedule="data_parallel")
    data_parallel = Tilewright("data-parallel", "baseline", case, {"backend": backend, "schedule": same_tile})
    return [data_parallel, stream_k, Torch("torch", "reference", case)]


def compile_ahead(candidates: Iterable[Candidate]) -> None:
    """Compile the candidates' kernels on all cores. What fails here fails again when it runs, and is reported there."""
    from tilewright.measure.precompile import precompile  # imports Triton, which only a GPU run needs

    plans: list[Plan] = []
    for candidate in candidates:
        with contextlib.suppress(Exception):
            plans += candidate.plans(torch.device("cuda")).values()
    try:
        precompile(plans)
    except Exception as error:
        warnings.warn(f"kernels will compile one at a time, after {type(error).__name__}: {error}", stacklevel=2)
