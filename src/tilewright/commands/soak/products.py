"""Fill, run and check a dense or grouped product."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.commands.soak.arena import Arena
from tilewright.commands.soak.draws import Draw
from tilewright.commands.soak.operands import Operands, Sizes
from tilewright.commands.soak.setups import Results
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.spec.plan import Plan
from tilewright.spec.problem import Device
from tilewright.spec.scaling import Scales
from tilewright.tuning import eight_bit

_MOST_GROUPS_IN_USE = 4
"""Each costs a check of its own."""


class Product:
    def __init__(
        self, operands: Operands, sizes: Sizes, options: Mapping[str, Any], draw: Draw, place: torch.device
    ) -> None:
        self._operands, self._sizes, self._options = operands, sizes, options
        self.arena = Arena(operands.slots(sizes), place)
        self._beta = draw.choice((1.0, -0.5))
        self._group_sizes = self._draw_group_sizes(draw) if operands.bounds else None
        self._indices: list[int] | None = None

    def __str__(self) -> str:
        (m, n, k, count, _), schedule = self._sizes, self._options["schedule"]
        how = schedule.description if isinstance(schedule, Plan) else f"{self._options['backend']} {schedule}"
        groups = f", group sizes {self._group_sizes}" if self._group_sizes else f", {count} matrices" * (count > 1)
        return f"{m}x{n}x{k}{groups}; {self._operands}; {how}, sms={self._options['sms']}"

    def fill(self, draw: Draw, generator: torch.Generator) -> None:
        operands, tensors = self._operands, self.arena.tensors
        self._fill_operand("a", tensors["a"], 1.0, generator)
        self._fill_operand("b", tensors["b"].mT, self._sizes.k**-0.5, generator)
        for name in ("bias", "out" if operands.in_place else "c", "out_grad"):
            if name in tensors:
                tensors[name].normal_(generator=generator)
        if operands.bounds and not operands.bounds_on_host:  # a graph keeps those from the host
            self._group_sizes = self._draw_group_sizes(draw)
            tensors[operands.bounds].copy_(torch.tensor(self._bounds(), dtype=torch.int32))
        if operands.has_indices:
            self._indices = draw.choices(range(-1, self._sizes.weights + 1), k=self._sizes.number)
            tensors["weight_indices"].copy_(torch.tensor(self._indices))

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
        operands, before = self._operands, self.arena.before
        a, b = before["a"], before["b"]
        if operands.precision.is_eight_bit:
            depths = self._group_sizes if operands.form == "depth" else None
            a, b = eight_bit.dequantized_in_groups(a, b, Scales(before.get("scale_a"), before.get("scale_b")), depths)
        linear = {"bias": before.get("bias"), "alpha": operands.alpha}
        c = before.get("out" if operands.in_place else "c")
        self._assert_product("out", results, a, b, activation=operands.activation, c=c, beta=self._beta, **linear)
        if operands.keeps_preact:
            self._assert_product("preact_out", results, a, b, **linear)
        if operands.backward:
            grad = before["out_grad"]
            self._assert_product("a.grad", results, grad, b.mT)
            self._assert_product("b.grad", results, a.mT, grad)
            if operands.bias:
                self._assert_product("bias.grad", results, grad.new_ones(len(grad)), grad)

    def explain(self, card: Device) -> Plan:
        arguments = self._arguments()
        if self._operands.form == "slabs":  # or it would be taken for a batch
            arguments.setdefault("weight_indices", range(self._sizes.number))
        return tw.explain(**arguments, device=card)

    def _arguments(self) -> dict[str, Any]:
        operands = self._operands
        arguments: dict[str, Any] = {**self.arena.tensors, **self._options}
        arguments.pop("out_grad", None)
        arguments.update(activation=operands.activation, alpha=operands.alpha, beta=self._beta)
        arguments.update(out_dtype=operands.out_dtype, fast_accum=operands.precision.fast_accum)
        if operands.in_place:
            arguments["c"] = arguments["out"]
        if operands.bounds and operands.bounds_on_host:
            arguments[operands.bounds] = self._bounds()
        if operands.lists_b:
            arguments["b"] = list(arguments["b"].unbind())
        return arguments

    def _multiply(self, a: Tensor, b: Any, **options: Any) -> Any:
        if self._operands.is_grouped:
            return tw.grouped_matmul(a, b, **options)
        return tw.linear(a, b.mT, **options) if self._operands.form == "linear" else tw.matmul(a, b, **options)

    def _assert_product(self, name: str, results: Results, a: Tensor, b: Tensor, **formula: Any) -> None:
        judge: Callable[..., None] = assert_accurate
        if self._operands.is_grouped:
            judge, formula = (
                assert_grouped_accurate,
                formula | {"sizes": self._group_sizes, "weight_indices": self._indices},
            )
        try:
            judge(results[name], a, b, **formula)
        except AssertionError as error:
            raise AssertionError(f"in {name}, {error}") from None

    def _fill_operand(self, name: str, lines: Tensor, std: float, generator: torch.Generator) -> None:
        """FP8 operands hold small integers, whose sums the tensor cores keep whole."""
        if not self._operands.precision.is_eight_bit:
            lines.normal_(std=std, generator=generator)
            return
        scale = self.arena.tensors.get(f"scale_{name}")
        spread = eight_bit.fill(lines, generator, exact=lines.dtype != torch.int8, has_scale=scale is not None)
        if scale is not None:
            scale.uniform_(0.5 * std / spread, 1.5 * std / spread, generator=generator)

    def _draw_group_sizes(self, draw: Draw) -> list[int]:
        (m, n, k, count, _), form = self._sizes, self._operands.form
        if form == "masked":
            return [draw.choice((0, m, draw.randint(0, m), draw.randint(0, m))) for _ in range(count)]
        extent = {"rows": m, "depth": k, "columns": n}[form]
        return draw.shares(extent if draw.maybe(0.7) else draw.randint(0, extent), count, _MOST_GROUPS_IN_USE)

    def _bounds(self) -> list[int]:
        sizes = self._group_sizes or []
        return list(itertools.accumulate(sizes)) if self._operands.bounds == "offs" else sizes
