"""A grouped case is one pass of a layer whose groups of rows each have their own weight."""

from __future__ import annotations

import itertools
import random
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.commands.bench.cases import DTYPES, normal_source
from tilewright.measure.timing import sets_to_rotate
from tilewright.spec.activation_table import GATES
from tilewright.spec.problem import round_up

PASSES = ("forward", "dgrad", "wgrad")

Matrices = Tensor | list[Tensor]


class GroupedOperands(NamedTuple):
    a: Matrices
    b: Matrices
    out: Matrices
    offs: Tensor | None
    """None with lists, whose shapes give the sizes."""
    bias: Tensor | None
    weight_indices: Tensor | None


@dataclass(frozen=True)
class GroupedCase:
    """A layer with `x` [M, K], `dy` [M, N] and a weight `w` [N, K] for each group of rows.

    For each group, forward is `x @ w.T`, dgrad is `dy @ w` and wgrad is `dy.T @ x`.
    """

    m: int
    n: int
    k: int
    sizes: tuple[int, ...]
    """The rows of each group. Any of the M rows that are left over belong to none."""
    pass_name: str = "forward"
    _: KW_ONLY
    dtype: str = "bf16"
    listed: bool = False
    """Each group's matrices are allocated separately."""
    adapters: int = 0
    """If not 0, each group picks one of this many weights by `weight_indices`."""
    bias: bool = False
    activation: str | None = None
    accumulate: bool = False
    title: str = field(default="", compare=False)
    family: str = field(default="", compare=False)

    def __str__(self) -> str:
        words = (
            f"{self.m}x{self.n}x{self.k} in {len(self.sizes)} groups",
            self.pass_name,
            f"{self.rows_in_use} rows in use" if self.rows_in_use < self.m else "",
            self.dtype if self.dtype != GroupedCase.dtype else "",
            "lists" * self.listed,
            f"{self.adapters} adapters" if self.adapters else "",
            "+".join(filter(None, ("bias" * self.bias, self.activation, "accumulate" * self.accumulate))),
        )
        return " ".join(filter(None, words))

    @property
    def padded(self) -> GroupedCase:
        """The same layer with K and N rounded up to 64, and each group to 128 rows."""
        sizes = tuple(round_up(size, 128) for size in self.sizes)
        return replace(self, m=sum(sizes), n=round_up(self.n, 64), k=round_up(self.k, 64), sizes=sizes)

    @property
    def compact(self) -> GroupedCase:
        """The same layer without its empty groups and spare rows."""
        return replace(self, m=self.rows_in_use, sizes=tuple(filter(None, self.sizes)))

    @property
    def rows_in_use(self) -> int:
        return sum(self.sizes)

    @property
    def weight_indices(self) -> list[int]:
        groups = len(self.sizes)
        return random.Random(0).choices(range(self.adapters), k=groups) if self.adapters else list(range(groups))

    @property
    def weight_bytes(self) -> int:
        """The size of the weights that some row uses."""
        in_use = set(itertools.compress(self.weight_indices, self.sizes))
        return len(in_use) * self.n * self.k * DTYPES[self.dtype].itemsize

    @property
    def flops(self) -> int:
        return 2 * self.rows_in_use * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        return self.weight_bytes + self.rows_in_use * (self.n + self.k) * DTYPES[self.dtype].itemsize

    @property
    def operand_sets(self) -> int:
        return sets_to_rotate(self.bytes_moved)

    def operands(self, device: str, seed: int = 0) -> GroupedOperands:
        """Random normal operands. The sizes are the same for every seed."""
        normal = normal_source(self.dtype, device, seed)
        weights = self.adapters or len(self.sizes)
        depth, width = (self.n, self.k) if self.pass_name == "dgrad" else (self.k, self.n)
        if self.pass_name == "wgrad":
            depth, width = self.m, self.k
        out_width = width // 2 if self.activation in GATES else width
        std = depth**-0.5 if self.activation else 1.0  # an activation bends only near zero

        def ragged(columns: int, std: float = 1.0) -> Matrices:
            if self.listed:
                return [normal(size, columns, std=std) for size in self.sizes]
            return normal(self.m, columns, std=std)

        def stacked(columns: int, std: float = 1.0) -> Matrices:
            if self.listed:
                return [normal(self.n, columns, std=std) for _ in range(weights)]
            return normal(weights, self.n, columns, std=std)

        def on_device(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        if self.pass_name == "forward":
            a, b, out = ragged(self.k), _transposed(stacked(self.k, std)), ragged(out_width)
        elif self.pass_name == "dgrad":
            a, b, out = ragged(self.n), stacked(self.k, std), ragged(out_width)
        else:
            a, b, out = _transposed(ragged(self.n)), ragged(self.k, std), stacked(out_width)
        return GroupedOperands(
            a,
            b,
            out,
            offs=None if self.listed else on_device(list(itertools.accumulate(self.sizes))),
            bias=normal(weights, width) if self.bias else None,
            weight_indices=on_device(self.weight_indices) if self.adapters else None,
        )

    def by_group(self, operands: GroupedOperands) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Views of each group's `a`, `b` and `out`."""

        def cut(matrices: Matrices, dim: int = 0) -> list[Tensor]:
            if isinstance(matrices, list):
                return matrices
            return list(matrices.narrow(dim, 0, self.rows_in_use).split(list(self.sizes), dim))

        a, b, out, *_ = operands
        if self.pass_name == "wgrad":
            return list(zip(cut(a, 1), cut(b), out, strict=True))
        return list(zip(cut(a), (b[index] for index in self.weight_indices), cut(out), strict=True))


def _transposed(matrices: Matrices) -> Matrices:
    return [each.mT for each in matrices] if isinstance(matrices, list) else matrices.mT
