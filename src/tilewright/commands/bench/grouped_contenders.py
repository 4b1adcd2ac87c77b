"""The ways to run a grouped case, and the line-ups that the grouped suites race."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.bench.contenders import Contender, Role, assert_near, with_auto
from tilewright.commands.bench.grouped_cases import GroupedCase, GroupedOperands, Matrices
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.spec.plan import Plan


@dataclass
class GroupedTilewright:
    name: str
    role: Role
    case: GroupedCase
    options: dict[str, Any]

    def __call__(self, operands: GroupedOperands) -> object:
        return tw.grouped_matmul(operands.a, operands.b, **self._keywords(operands))

    def plan(self, device: torch.device | str) -> Plan:
        operands = self.case.operands("meta")
        return tw.explain(operands.a, operands.b, device=device, **self._keywords(operands))

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        return {"": self.plan(device)}

    def check(self, operands: GroupedOperands) -> None:
        before = _prepare_output(self.case, operands)
        self(operands)
        assert_grouped_accurate(operands.out, operands.a, operands.b, c=before, **self._formula(operands))

    def _formula(self, operands: GroupedOperands) -> dict[str, Any]:
        grouping = {"offs": operands.offs, "weight_indices": operands.weight_indices}
        return grouping | {"bias": operands.bias, "activation": self.case.activation}

    def _keywords(self, operands: GroupedOperands) -> dict[str, Any]:
        c = operands.out if self.case.accumulate else None
        return self._formula(operands) | self.options | {"c": c, "out": operands.out}


@dataclass
class CompactThenZero(GroupedTilewright):
    """The least that a sparse case could cost: our call on what is in use, and torch's `zero_` of the other output."""

    sparse: GroupedCase
    _spare_output: Tensor | None = None

    def __call__(self, operands: GroupedOperands) -> object:
        if self._spare_output is None:
            (whole,), (used,) = _pieces(self.sparse.operands("meta").out), _pieces(operands.out)
            self._spare_output = used.new_empty(whole.numel() - used.numel())
        self._spare_output.zero_()
        return super().__call__(operands)


@dataclass
class GroupedTorch:
    name: str
    role: Role
    case: GroupedCase
    product: Callable[..., Matrices]
    """Takes the fields of `GroupedOperands`."""

    def __call__(self, operands: GroupedOperands) -> Matrices:
        return self.product(*operands)

    def plans(self, device: torch.device | str) -> dict[str, Plan]:
        return {}

    def check(self, operands: GroupedOperands) -> None:
        _prepare_output(self.case, operands)
        exact = [out.double() if self.case.accumulate else 0 for _, _, out in self.case.by_group(operands)]
        for start, (a, b, result) in zip(exact, self.case.by_group(operands._replace(out=self(operands))), strict=True):
            assert_near(result, start + a.double() @ b.double())


def torch_grouped_mm(a: Tensor, b: Tensor, out: Tensor, offs: Tensor, *_: None) -> Tensor:
    return torch._grouped_mm(a, b, offs)


def loop_of_mm(a: list[Tensor], b: list[Tensor], out: list[Tensor], *_: None) -> list[Tensor]:
    return [torch.mm(left, right, out=result) for left, right, result in zip(a, b, out, strict=True)]


def gather_then_bmm(a: Tensor, b: Tensor, out: Tensor, offs: Tensor, bias: None, weight_indices: Tensor) -> Tensor:
    """Add each group's product to `out`. The groups must be of one size."""
    by_group = (len(weight_indices), -1)
    out.unflatten(0, by_group).baddbmm_(a.unflatten(0, by_group), b.mT.index_select(0, weight_indices).mT)
    return out


def _pieces(matrices: Matrices) -> list[Tensor]:
    return matrices if isinstance(matrices, list) else [matrices]


def _prepare_output(case: GroupedCase, operands: GroupedOperands) -> Matrices | None:
    """A copy of what the case adds to. An output that it overwrites is filled with NaN instead."""
    if case.accumulate:
        return copy.deepcopy(operands.out)
    for each in _pieces(operands.out):
        each.fill_(torch.nan)
    return None


def grouped_ours(case: GroupedCase, backend: str, **options: Any) -> GroupedTilewright:
    return GroupedTilewright("ours", "ours", case, {"backend": backend, **options})


def against_grouped_mm(case: GroupedCase, backend: str) -> list[Contender]:
    return [GroupedTorch("torch", "baseline", case, torch_grouped_mm), *with_auto(grouped_ours(case, backend))]


def against_loop_and_padded(case: GroupedCase, backend: str) -> list[Contender]:
    ours, listed = grouped_ours(case, backend), replace(case, listed=True)
    return [
        GroupedTorch("loop", "baseline", listed, loop_of_mm),
        *with_auto(ours),
        replace(ours, name="lists", role="extra", case=listed),
        replace(ours, name="padded", role="reference", case=case.padded),
    ]


def against_compact(case: GroupedCase, backend: str) -> list[Contender]:
    ours = grouped_ours(case, backend)
    return [CompactThenZero("compact", "baseline", case.compact, ours.options, sparse=case), ours]


def against_gather_and_bmm(case: GroupedCase, backend: str) -> list[Contender]:
    return [GroupedTorch("torch", "baseline", case, gather_then_bmm), *with_auto(grouped_ours(case, backend))]
