"""The ways to run a case, how each is checked, and the line-ups that suites race."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

import tilewright as tw
from tilewright.commands.bench.cases import AnyCase, Case, Operands
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.results import Role
from tilewright.spec.activations import activate, resolve
from tilewright.spec.plan import Plan

# torch rounds after every step of an epilogue, so it is held only to computing the same thing.
TORCH_RELATIVE_ERROR = 0.02


class Contender(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def role(self) -> Role: ...
    @property
    def case(self) -> AnyCase: ...

    def __call__(self, operands: Any) -> object: ...

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        """The products that tilewright would run, by name; a lone one needs no name. Empty if it is torch that runs."""

    def check(self, operands: Any) -> None:
        """Raise AssertionError unless the result agrees with float64."""


class OurContender(Contender, Protocol):
    name: str
    role: Role
    options: dict[str, Any]


def describe_plans(plans: Mapping[str, Plan]) -> str:
    return "; ".join(f"{name}: {plan.summary}" if name else plan.summary for name, plan in plans.items())


@dataclass
class Tilewright:
    name: str
    role: Role
    case: Case
    options: dict[str, Any]

    def __call__(self, operands: Operands) -> torch.Tensor:
        return tw.matmul(operands.a, operands.b, out=operands.out, **self._epilogue(operands), **self.options)

    def plan(self, device: torch.device | str) -> Plan:
        operands = self.case.operands("meta")
        keywords = self._epilogue(operands) | self.options
        return tw.explain(operands.a, operands.b, out=operands.out, device=device, **keywords)

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        return {"": self.plan(device)}

    def check(self, operands: Operands) -> None:
        operands.out.fill_(torch.nan)
        self(operands)
        assert_accurate(operands.out, operands.a, operands.b, **self._epilogue(operands))

    def _epilogue(self, operands: Operands) -> dict[str, Any]:
        return {"bias": operands.bias, "activation": self.case.activation, "c": operands.c}


def torch_product(operands: Operands, activation: str | None) -> torch.Tensor:
    """The case as one would write it in torch, with as much as possible left to cuBLAS."""
    a, b, out, bias, c = operands
    if activation is None and (bias is None or c is None):
        addend = c if bias is None else bias
        return _product_plus(addend, a, b, out)
    return _functional_product(a, b, bias, c, activation)


def _product_plus(
    addend: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None
) -> torch.Tensor:
    if a.dim() == 3:
        return torch.bmm(a, b, out=out) if addend is None else torch.baddbmm(addend, a, b, out=out)
    return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)


def _functional_product(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, c: torch.Tensor | None, activation: str | None
) -> torch.Tensor:
    result = activate(_product_plus(bias, a, b), resolve(activation))
    return result if c is None else result + c


@dataclass
class Torch:
    name: str
    role: Role
    case: Case
    compiled: bool = False

    def __call__(self, operands: Operands) -> torch.Tensor:
        if self.compiled:
            return self._compiled_product(operands.a, operands.b, operands.bias, operands.c, self.case.activation)
        return torch_product(operands, self.case.activation)

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        return {}

    def check(self, operands: Operands) -> None:
        operands.out.fill_(torch.nan)
        a, b, _, bias, c = operands
        exact = _functional_product(a.double(), b.double(), _double(bias), _double(c), self.case.activation)
        assert_near(self(operands), exact)

    @functools.cached_property
    def _compiled_product(self) -> Callable[..., torch.Tensor]:
        return torch.compile(_functional_product, fullgraph=True, dynamic=False)


def assert_near(result: torch.Tensor, exact: torch.Tensor) -> None:
    error, size = float((result - exact).norm()), float(exact.norm())
    if not error <= TORCH_RELATIVE_ERROR * size:
        raise AssertionError(f"the result is {error:.3g} away from float64's, whose norm is {size:.3g}")


def _double(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.double()


def ours(case: Case, backend: str, **options: Any) -> Tilewright:
    return Tilewright("ours", "ours", case, {"backend": backend, **options})


def with_auto(contender: OurContender) -> list[Contender]:
    """`contender`, and the same call with the backend left to the planner."""
    if contender.options["backend"] == "auto":
        return [contender]
    auto = copy.copy(contender)
    auto.name, auto.role, auto.options = "auto", "extra", contender.options | {"backend": "auto"}
    return [contender, auto]


def against_torch(case: Case, backend: str) -> list[Contender]:
    return [Torch("torch", "baseline", case), *with_auto(ours(case, backend))]


def against_torch_and_neighbour(case: Case, backend: str) -> list[Contender]:
    neighbour = [Torch("neighbour", "reference", case.neighbour)] if case.neighbour != case else []
    return [*against_torch(case, backend), *neighbour]


def against_compiled_torch(case: Case, backend: str) -> list[Contender]:
    return [*against_torch(case, backend), Torch("compiled", "baseline", case, compiled=True)]


def against_data_parallel(case: Case, backend: str) -> list[Contender]:
    stream_k = ours(case, backend, schedule="stream_k")
    same_tile = replace(stream_k.plan(torch.device("cuda")), schedule="data_parallel")
    data_parallel = Tilewright("data-parallel", "baseline", case, {"backend": backend, "schedule": same_tile})
    return [data_parallel, stream_k, Torch("torch", "reference", case)]
