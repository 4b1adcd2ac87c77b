"""Dense and grouped products: how one is filled, run and checked, and the kinds that are drawn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.soak.arena import Arena, bits
from tilewright.commands.soak.draws import Draw, Results, Site, with_grain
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
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.measure.workload import naming
from tilewright.planning import hopper, planner
from tilewright.planning.tiles import KernelConfig, unreadable_operands
from tilewright.spec.plan import SHARINGS, Grid, Plan, Scheduling, Tile, shared_by
from tilewright.spec.problem import FP8_DTYPES, SCALE_BLOCK, Device
from tilewright.spec.schedule_table import SCHEDULES, definition_of, schedule_names

_FORMS = DENSE_FORMS * 2 + GROUPED_FORMS + ("rows",)
_DIFFERENTIATED_FORMS = ("linear", "batched", "rows")
_PING_PONG_SHARE = 0.2
_PINNED_KINDS, _PLANNED_KINDS = 60, 4
_PLANNED_VARIATIONS = 2
_TYPICAL_TILE = Tile(128, 128, 64)
_MOST_WAVES = 6
_MOST_PARKED_ELEMENTS = 7 * 2**20
"""The fp32 partial sums that fit in the scratch memory that a call may take."""
_MOST_GROUPS_IN_USE = 4
"""The most groups that have rows, as each costs a check of its own."""


class Product:
    """A workload in a guarded arena, whose groups change from call to call."""

    def __init__(
        self, operands: Operands, sizes: Sizes, options: Mapping[str, Any], draw: Draw, place: torch.device
    ) -> None:
        self._operands, self._sizes, self._options = operands, sizes, options
        self._workload = operands.workload(sizes, beta=draw.choice((1.0, -0.5)))
        self.arena = Arena(operands.slots(self._workload), place)
        self._group_sizes = self._draw_group_sizes(draw) if operands.bounds else None

    def __str__(self) -> str:
        (m, n, k, count, _), schedule = self._sizes, self._options["schedule"]
        how = schedule.description if isinstance(schedule, Plan) else f"{self._options['backend']} {schedule}"
        groups = f", group sizes {self._group_sizes}" if self._group_sizes else f", {count} matrices" * (count > 1)
        return f"{m}x{n}x{k}{groups}; {self._operands}; {how}, sms={self._options['sms']}"

    def fill(self, draw: Draw, generator: torch.Generator) -> None:
        operands, tensors = self._operands, self.arena.tensors
        self._workload.fill(self._workload.named(tensors), generator, exact=operands.precision.a in FP8_DTYPES)
        if operands.backward:
            tensors["out_grad"].normal_(generator=generator)
        if operands.bounds and not operands.bounds_on_host:  # a graph keeps those from the host
            self._group_sizes = self._draw_group_sizes(draw)
            tensors[operands.bounds].copy_(torch.tensor(self._bounds(), dtype=torch.int32))
        if operands.has_indices:
            indices = draw.choices(range(-1, self._sizes.weights + 1), k=self._sizes.number)
            tensors["weight_indices"].copy_(torch.tensor(indices))

    def run(self) -> Results:
        arguments = self._arguments()
        if not self._operands.backward:
            kept = {"preact_out": arguments["preact_out"]} if self._operands.keeps_preact else {}
            return {"out": self._multiply(**arguments), **kept}
        # New leaves have no tie to the stream of an earlier call.
        leaves = {name: arguments[name].detach().requires_grad_() for name in ("a", "b", "bias") if name in arguments}
        out = self._multiply(**arguments | leaves)
        gradients = torch.autograd.grad(out, list(leaves.values()), self.arena.tensors["out_grad"])
        return {"out": out.detach(), **{f"{name}.grad": each for name, each in zip(leaves, gradients, strict=True)}}

    def check(self, results: Results) -> None:
        before, workload = self.arena.before, self._workload
        outputs: dict[str, Any] = {"out": results["out"], "preact_out": results.get("preact_out")}
        if self._group_sizes is not None:
            workload = replace(workload, group_sizes=tuple(self._group_sizes))
            outputs["bounds"] = torch.tensor(workload.bounds)
        if not self._operands.zero_spare:
            outputs |= {name: self._with_spare_rows_written(name, each) for name, each in results.items()}
        workload.check(workload.named(before)._replace(**outputs))
        if not self._operands.backward:
            return
        a, b, grad = before["a"], before["b"], before["out_grad"]
        factors = {"a.grad": (grad, b.mT), "b.grad": (a.mT, grad), "bias.grad": (grad.new_ones(len(grad)), grad)}
        for name in (name for name in factors if name in results):
            with naming(name):
                if self._operands.is_grouped:
                    assert_grouped_accurate(results[name], *factors[name], sizes=self._group_sizes)
                else:
                    assert_accurate(results[name], *factors[name])

    def explain(self, card: Device) -> Plan:
        arguments = self._arguments()
        if self._operands.form == "slabs":  # or it would be taken for a batch
            arguments.setdefault("weight_indices", range(self._sizes.number))
        return tw.explain(**arguments, device=card)

    def _with_spare_rows_written(self, name: str, output: Tensor) -> Tensor:
        """Raise unless the rows in no group kept their bits. Returns a copy with what a default call writes there."""
        before, form, count = self.arena.before, self._operands.form, self._sizes.number
        spare = torch.ones_like(output, dtype=torch.bool)
        rows, sizes = spare.mT if form == "columns" else spare, self._group_sizes or [self._sizes.m] * count
        indices = before["weight_indices"].tolist() if self._operands.has_indices else range(count)
        for group, (end, size, index) in enumerate(zip(itertools.accumulate(sizes), sizes, indices, strict=True)):
            if 0 <= index < self._sizes.weights:
                rows[(group, slice(size)) if rows.dim() == 3 else slice(end - size, end)] = False
        if changed := (spare & (bits(output) != bits(before[name]))).nonzero()[:1].tolist():
            raise AssertionError(f"in {name}, element {changed[0]} is in no group, and was written")
        c = before.get("out" if self._operands.in_place else "c") if name == "out" else None
        return torch.where(spare, 0 if c is None else (c.float() * self._workload.beta).to(output.dtype), output)

    def _arguments(self) -> dict[str, Any]:
        operands = self._operands
        arguments: dict[str, Any] = {**self.arena.tensors, **self._options}
        arguments.pop("out_grad", None)
        arguments.update(activation=operands.activation, alpha=operands.alpha, beta=self._workload.beta)
        arguments.update(out_dtype=operands.out_dtype, fast_accum=operands.precision.fast_accum)
        if operands.in_place:
            arguments["c"] = arguments["out"]
        if operands.bounds and operands.bounds_on_host:
            arguments[operands.bounds] = self._bounds()
        if not operands.zero_spare:
            arguments["zero_spare"] = False
        if operands.lists_b:
            arguments["b"] = list(arguments["b"].unbind())
        return arguments

    def _multiply(self, a: Tensor, b: Any, **options: Any) -> Any:
        if self._operands.is_grouped:
            return tw.grouped_matmul(a, b, **options)
        if self._operands.form != "linear":
            return tw.matmul(a, b, **options)
        if options.get("scale_b") is not None:  # a bare one is refused where it could be read in two ways
            b = tw.Quantized(b, options.pop("scale_b"))
        return tw.linear(a, b.mT, **options)

    def _draw_group_sizes(self, draw: Draw) -> list[int]:
        (m, n, k, count, _), form = self._sizes, self._operands.form
        if form == "masked":
            return [draw.choice((0, m, draw.randint(0, m), draw.randint(0, m))) for _ in range(count)]
        extent = {"rows": m, "depth": k, "columns": n}[form]
        return draw.shares(extent if draw.maybe(0.7) else draw.randint(0, extent), count, _MOST_GROUPS_IN_USE)

    def _bounds(self) -> list[int]:
        sizes = self._group_sizes or []
        return list(itertools.accumulate(sizes)) if self._operands.bounds == "offs" else sizes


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
        """Draw a fraction of a wave, where tiles are cut along K, up to several, where they are handed over."""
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
    """Draw the kinds of products. Those with the most kernels come first."""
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
    """Pin a kind to any kernel that the planner may choose for it, or to one of the tuner's that play ping-pong."""
    if kind.backend == "torch":
        return kind
    sizes = kind.draw_sizes(draw, site, site.card.sms)
    options = {"backend": kind.backend, "schedule": "data_parallel"}
    example = Product(kind.operands, sizes, options, draw, torch.device("meta"))
    problem = example.explain(site.card).problem
    assert problem
    # A copy that is merely faster is made for some pitches only.
    menu = planner.menu(kind.backend, problem, site.card, batch_invariant=False)
    if kind.backend == "hopper" and draw.maybe(_PING_PONG_SHARE):
        menu = tuple(each for each in hopper.wider_configs(problem, site.card) if each.ping_pong) or menu
    kernel = draw.choice([each for each in menu if unreadable_operands(problem, kind.backend) or not each.repack])
    schedules = draw.deal(_schedule_sets(kind.operands.is_grouped))
    if kernel.whole_tiles_only:
        schedules = tuple(name for name in schedules if not definition_of(name).cuts)
    return replace(kind, kernel=kernel, schedules=schedules)


def _schedule_sets(is_grouped: bool) -> tuple[tuple[str, ...], ...]:
    """Sets of schedules that share a product kernel. Slices add one that sums; only dense ones differ by tickets."""
    drawn = tuple(name for name, each in SCHEDULES.items() if each.by_ticket)
    whole, streamed, sliced = (
        tuple(name for name, each in SCHEDULES.items() if each.cuts == cuts and not each.by_ticket)
        for cuts in (None, "shares", "slices")
    )
    dealt = [whole + streamed * 2] * 2 + [whole + streamed * 2 + sliced] * 3
    return (*[each + drawn for each in dealt], ("grid",)) if is_grouped else (*dealt, drawn, ("grid",))


def _plan_of(kernel: KernelConfig) -> Plan:
    return Plan(**kernel.choices, schedule="data_parallel", ctas=1)
