"""A shape file's problem that says more than a suite's case can: a second output, say, or a budget."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.commands.bench.contenders import Contender, Role, assert_near, with_auto
from tilewright.measure.timing import IDLE_CARD, Venue
from tilewright.runtime.devices import device_of
from tilewright.shapes.fields import from_fields
from tilewright.spec.plan import Plan
from tilewright.spec.problem import Device
from tilewright.tuning.baselines import Baseline, baseline_for
from tilewright.tuning.products import Product, blank_outputs
from tilewright.tuning.stand_ins import StandIns


@dataclass(frozen=True)
class ShapeCase:
    label: str
    shape: dict[str, Any] = field(compare=False)
    """Its fields."""
    title: str = field(default="", compare=False)
    family: str = field(default="", compare=False)

    def __str__(self) -> str:
        return self.label

    @property
    def product(self) -> Product:
        return Product(from_fields(self.shape))

    @property
    def flops(self) -> int:
        return self.product.flops

    @property
    def bytes_moved(self) -> int:
        return self.product.bytes_moved

    @property
    def operand_sets(self) -> int:
        return self.product.operand_sets

    def operands(self, device: str, seed: int = 0) -> StandIns:
        return self.product.operands(device, seed)


@dataclass
class ShapeTilewright:
    name: str
    role: Role
    case: ShapeCase
    options: dict[str, Any]

    def __post_init__(self) -> None:
        self._product = self.case.product

    def __call__(self, operands: StandIns) -> None:
        self._product.run(operands, **self.options)

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        product = Product(self._product.shape._replace(backend=self.options["backend"]))
        pinned = self.options.get("schedule")
        return {"": pinned if isinstance(pinned, Plan) else product.explain(_card_of(device))}

    def check(self, operands: StandIns) -> None:
        operands = self._product.checkable(operands)
        blank_outputs(operands)
        self(operands)
        self._product.check(operands)


@dataclass
class ShapeTorch:
    name: str
    role: Role
    case: ShapeCase
    baseline: Baseline | None = None
    """By default, the best that torch accepts."""

    def __call__(self, operands: StandIns) -> torch.Tensor:
        self.baseline = self.baseline or baseline_for(self.case.product, operands)
        return self.baseline.run(operands)

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        return {}

    def check(self, operands: StandIns) -> None:
        """Against the torch backend, which sums in fp32. Spare rows, which a loop skips, stay as that wrote them."""
        operands = self.case.product.checkable(operands)
        self.case.product.run(operands, backend="torch", schedule="auto", sms=None, batch_invariant=False)
        exact = operands.out.double()
        assert_near(self(operands), exact)


def _card_of(device: torch.device | str) -> Device:
    return device_of(torch.empty(0, device=device).device)


def against_eager_torch(case: ShapeCase, backend: str) -> list[Contender]:
    return [
        ShapeTorch("torch", "baseline", case),
        *with_auto(ShapeTilewright("ours", "ours", case, {"backend": backend})),
    ]


@contextlib.contextmanager
def venue_of(case: ShapeCase) -> Iterator[Venue]:
    with case.product.precision():
        yield IDLE_CARD
