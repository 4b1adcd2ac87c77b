"""The suites of grouped products: their cases, and the candidates that race one."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from tilewright.commands.bench.candidates import Candidate, Tilewright, Torch, ours, with_auto
from tilewright.commands.bench.cases import PASSES, GroupedCase
from tilewright.measure.baselines import grouped_mm_baseline, loop_baseline
from tilewright.measure.stand_ins import StandIns, log_normal_sizes

# The layer, its groups, K and N, and its rows in training and in decoding.
_EXPERT_WEIGHTS = (
    ("Mixtral-8x7B gate", 8, 4096, 14336, 16384, 128),
    ("Qwen3-30B gate and up", 128, 2048, 1536, 65536, 512),
    ("Qwen3-30B down", 128, 768, 2048, 65536, 512),
    ("DeepSeek-V3 gate and up", 32, 7168, 4096, 32768, 256),
    ("OLMoE gate and up", 64, 2048, 2048, 32768, 512),
    ("gpt-oss-20b gate and up", 32, 2880, 5760, 32768, 256),
)
GROUPED = tuple(
    GroupedCase(rows, n, k, log_normal_sizes(groups, rows), pass_name, title=title, family=pass_name)
    for pass_name in PASSES
    for title, groups, k, n, rows, _ in _EXPERT_WEIGHTS
)
GROUPED_DECODE = tuple(
    GroupedCase(rows, n, k, log_normal_sizes(groups, rows), title=title)
    for title, groups, k, n, _, rows in _EXPERT_WEIGHTS
)

_EVEN, _UNEVEN = (256,) * 8, (100, 300, 150, 200, 50, 350, 250, 180)
# What is unaligned, its family, the sizes, K and N. All but the last are from TransformerEngine's tests.
_UNALIGNED = (
    ("M", "only M", _UNEVEN, 2048, 2048),
    ("K", "only K or N", _EVEN, 2026, 2048),
    ("N", "only K or N", _EVEN, 2048, 2032),
    ("MK", "M and more", _UNEVEN, 2026, 2048),
    ("MKN", "M and more", _UNEVEN, 2026, 2030),
)


def _unaligned_cases(row_factor: int) -> Iterator[GroupedCase]:
    for unaligned, family, table_sizes, k, n in _UNALIGNED:
        sizes = tuple(row_factor * size for size in table_sizes)
        # The table's NN multiplies [M, K] by [K, N], which is the dgrad of a K×N weight.
        for layout, pass_name, weight in (("TN", "forward", (n, k)), ("NN", "dgrad", (k, n)), ("NT", "wgrad", (n, k))):
            title = f"{layout}, {unaligned} unaligned"
            yield GroupedCase(sum(sizes), *weight, sizes, pass_name, title=title, family=family)


GROUPED_ODD = (*_unaligned_cases(1), *_unaligned_cases(8))


def _scattered(sizes: tuple[int, ...], groups: int) -> tuple[int, ...]:
    """`sizes` in their order, at random places among empty groups."""
    places = sorted(random.Random(0).sample(range(groups), len(sizes)))
    size_at = dict(zip(places, sizes, strict=True))
    return tuple(size_at.get(group, 0) for group in range(groups))


_MOSTLY_EMPTY = GroupedCase(
    32768, 512, 1024, _scattered(log_normal_sizes(48, 32768), 2048), title="48 groups have rows", family="empty groups"
)
GROUPED_SPARSE = (
    _MOSTLY_EMPTY,
    replace(_MOSTLY_EMPTY, pass_name="wgrad"),
    GroupedCase(65536, 1536, 2048, log_normal_sizes(32, 16384), family="spare rows"),
    GroupedCase(131072, 2048, 2048, log_normal_sizes(64, 32768), family="spare rows"),
)

LORA = tuple(
    GroupedCase(requests * rows, 4096, rank, (rows,) * requests, adapters=32, accumulate=True, family=family)
    for family, requests, rows in (("decode", 256, 1), ("prefill", 32, 128))
    for rank in (16, 64)
)


@dataclass
class CompactThenZero(Tilewright):
    """The least that a sparse case could cost: our call on what is in use, and torch's `zero_` of the other output."""

    sparse: GroupedCase
    _spare_output: Tensor | None = None

    def __call__(self, operands: StandIns) -> object:
        if self._spare_output is None:
            self._spare_output = operands.out.new_empty(self.sparse.operands("meta").out.numel() - operands.out.numel())
        self._spare_output.zero_()
        return super().__call__(operands)


def gather_then_bmm(operands: StandIns) -> Tensor:
    """Add each group's product to `out`. The groups must be of one size."""
    a, b, out, indices = operands.a, operands.b, operands.out, operands.weight_indices
    assert indices is not None
    by_group = (len(indices), -1)
    out.unflatten(0, by_group).baddbmm_(a.unflatten(0, by_group), b.mT.index_select(0, indices).mT)
    return out


def against_grouped_mm(case: GroupedCase, backend: str) -> list[Candidate]:
    return [Torch("torch", "baseline", case, grouped_mm_baseline(case.workload).run), *with_auto(ours(case, backend))]


def against_loop_and_padded(case: GroupedCase, backend: str) -> list[Candidate]:
    plain, listed = ours(case, backend), replace(case, listed=True)
    return [
        Torch("loop", "baseline", listed, loop_baseline(listed.workload).run),
        *with_auto(plain),
        replace(plain, name="lists", role="extra", case=listed),
        replace(plain, name="padded", role="reference", case=case.padded),
    ]


def against_compact(case: GroupedCase, backend: str) -> list[Candidate]:
    plain = ours(case, backend)
    return [CompactThenZero("compact", "baseline", case.compact, plain.options, sparse=case), plain]


def against_gather_and_bmm(case: GroupedCase, backend: str) -> list[Candidate]:
    return [Torch("torch", "baseline", case, gather_then_bmm), *with_auto(ours(case, backend))]
