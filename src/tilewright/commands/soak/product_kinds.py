"""Kinds of dense and grouped products, and the sizes and schedules that keep a kind on its kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch

from tilewright.commands.soak.draws import Draw, Site, with_grain
from tilewright.commands.soak.operands import (
    DENSE_FORMS,
    FLOATS,
    FP8,
    GROUPED_FORMS,
    INT8,
    Operands,
    Sizes,
    draw_differentiable,
    draw_operands,
)
from tilewright.commands.soak.products import Product
from tilewright.planning import planner
from tilewright.planning.tiles import KernelConfig, unaligned_operands
from tilewright.spec.plan import SHARINGS, Grid, Plan, Scheduling, Tile, shared_by
from tilewright.spec.problem import SCALE_BLOCK
from tilewright.spec.schedule_table import SCHEDULES, definition_of, schedule_names

_FORMS = DENSE_FORMS * 2 + GROUPED_FORMS + ("rows",)
_DIFFERENTIATED_FORMS = ("linear", "batched", "rows")
_PINNED_KINDS, _PLANNED_KINDS = 60, 4
_PLANNED_VARIATIONS = 2
_TYPICAL_TILE = Tile(128, 128, 64)
_MOST_WAVES = 6
_MOST_PARKED_ELEMENTS = 7 * 2**20
"""In fp32, within the scratch memory that a call may take."""


@dataclass(frozen=True)
class ProductKind:
    operands: Operands
    backend: str
    kernel: KernelConfig | None = None
    """None leaves the choice to the planner."""
    schedules: tuple[str, ...] = field(default_factory=schedule_names)

    @property
    def family(self) -> str:
        operands = self.operands
        return f"{'grouped ' * operands.is_grouped}{operands.form}{' with backward' * operands.backward}"

    @property
    def variations(self) -> int | None:
        return None if self.kernel or self.backend == "torch" else _PLANNED_VARIATIONS

    def set_up(self, draw: Draw, site: Site) -> Product:
        sms = draw.budget(site)
        sizes = self.draw_sizes(draw, site, sms or site.card.sms)
        options = {"backend": self.backend, "sms": sms, "schedule": self._draw_schedule(draw, sms or site.card.sms)}
        return Product(self.operands, sizes, options, draw, site.place)

    def draw_sizes(self, draw: Draw, site: Site, sms: int) -> Sizes:
        """From a fraction of a wave, where tiles are cut along K, to several, where they are handed over."""
        operands, limits, tile = self.operands, site.limits, self.kernel.tile if self.kernel else _TYPICAL_TILE
        count = draw.randint(2, 4) if operands.is_grouped or operands.form == "batched" else 1
        if operands.form in ("rows", "columns") and draw.maybe(0.2):
            count = draw.randint(5, 24)
        weights = draw.randint(2, 5) if operands.has_indices else count

        waves = draw.uniform(1, _MOST_WAVES) if draw.maybe(0.55) else draw.scale(0.02, 1)
        elements = min(waves * sms * tile.m * tile.n, limits.elements * draw.uniform(0.6, 1))
        each = elements / (count if operands.has_stacked_result else 1)
        m = math.sqrt(each * tile.m / tile.n) * draw.scale(1 / 4, 4)
        n = each / m
        deepest = min(
            limits.depth, limits.products_per_sm * sms / elements, limits.elements / max(m, n) / min(count, 4)
        )
        k = draw.scale(8, deepest) if draw.maybe(0.25) else draw.uniform(deepest / 4, deepest)
        if operands.precision.scalings:  # or the scales of blocks would pass for those of rows
            k = max(k, SCALE_BLOCK + 1)

        m_grain, n_grain, k_grain = operands.grains
        runs_along_m = "column" in (operands.a.order, operands.out.order) or operands.form == "columns"
        rows = with_grain(m, m_grain) if runs_along_m else max(round(m), 2)
        parts = 2 if operands.is_gated else 1
        return Sizes(rows, parts * with_grain(n / parts, n_grain), with_grain(k, k_grain), count, weights)

    def _draw_schedule(self, draw: Draw, sms: int) -> Scheduling:
        if self.backend == "torch":
            return "auto"
        name, kernel = draw.choice(self.schedules), self.kernel
        if kernel is None:
            return name
        ctas = sms if draw.maybe(0.8) else draw.randint(1, sms)
        plan = replace(_plan_of(kernel), schedule=name, ctas=ctas, band=draw.randint(1, 12))
        plan = replace(plan, **shared_by(draw.choice(SHARINGS)))
        if plan.multicast == "ab":  # or the whole card would be too many for clusters of four
            plan = replace(plan, ctas=max(ctas * 7 // 32 * 4, 1))
            ctas = plan.ctas
        if name == "grid":
            slices = 1 if kernel.whole_tiles_only else draw.randint(1, min(ctas, 4))
            rows = round(draw.scale(1, ctas // slices))
            return replace(plan, grid=Grid(rows, ctas // slices // rows, slices))
        if definition_of(name).cuts == "slices":  # any CTA's tile may be in the last wave, which parks every slice
            splits = draw.choice((2, 2, 3, 4, 8))
            most_ctas = _MOST_PARKED_ELEMENTS // (splits * kernel.tile.m * kernel.tile.n)
            return replace(plan, splits=splits, ctas=min(ctas, most_ctas))
        return plan


def draw_product_kinds(draw: Draw, site: Site) -> list[ProductKind]:
    """Those with the most kernels come first."""
    has_fp8 = site.card.has_fp8 or site.backends == ("torch",)
    precisions = FLOATS + INT8 + FP8 * has_fp8

    def draw_kind() -> ProductKind:
        return ProductKind(draw_operands(draw, draw.deal(_FORMS), draw.deal(precisions)), draw.backend(site))

    return [
        *(ProductKind(draw_differentiable(draw, form), draw.backend(site)) for form in _DIFFERENTIATED_FORMS),
        *(draw_kind() for _ in range(_PLANNED_KINDS)),
        *(_pinned(draw_kind(), draw, site) for _ in range(_PINNED_KINDS)),
    ]


def _pinned(kind: ProductKind, draw: Draw, site: Site) -> ProductKind:
    """On any one of the kernels that the planner may choose for it."""
    if kind.backend == "torch":
        return kind
    sizes = kind.draw_sizes(draw, site, site.card.sms)
    options = {"backend": kind.backend, "schedule": "data_parallel"}
    example = Product(kind.operands, sizes, options, draw, torch.device("meta"))
    problem = example.explain(site.card).problem
    assert problem
    # A copy that is merely faster is made for some pitches only.
    menu = planner.menu(kind.backend, problem, site.card, batch_invariant=False)
    kernel = draw.choice([each for each in menu if unaligned_operands(problem) or not each.repack])
    schedules = draw.deal(_schedule_sets(kind.operands.is_grouped))
    if kernel.whole_tiles_only:
        schedules = tuple(name for name in schedules if not definition_of(name).cuts)
    return replace(kind, kernel=kernel, schedules=schedules)


def _schedule_sets(is_grouped: bool) -> tuple[tuple[str, ...], ...]:
    """Each set runs on one product kernel. Slices add a kernel that sums. Only dense kernels differ by tickets."""
    drawn = tuple(name for name, each in SCHEDULES.items() if each.by_ticket)
    whole, streamed, sliced = (
        tuple(name for name, each in SCHEDULES.items() if each.cuts == cuts and not each.by_ticket)
        for cuts in (None, "shares", "slices")
    )
    dealt = [whole + streamed * 2] * 2 + [whole + streamed * 2 + sliced] * 3
    return (*[each + drawn for each in dealt], ("grid",)) if is_grouped else (*dealt, drawn, ("grid",))


def _plan_of(kernel: KernelConfig) -> Plan:
    choices = {name: getattr(kernel, name) for name in ("stages", "warps", "swapped", "repack", "compiler_options")}
    return Plan(kernel.backend, kernel.tile, "data_parallel", 1, **choices)
