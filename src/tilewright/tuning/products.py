"""A shape as a call on stand-ins, which can be planned, run and checked."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.lowering.grouped_call import GroupedCall, GroupedForm, form_of
from tilewright.lowering.grouped_operands import HostWords, describe_grouped
from tilewright.lowering.operands import DenseCall, Operands, describe
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.measure.timing import sets_to_rotate
from tilewright.ops import requests
from tilewright.ops.checks import check_request
from tilewright.ops.products import grouped_matmul, matmul
from tilewright.planning import choice
from tilewright.shapes.shape import FP8, Shape
from tilewright.spec.activation_table import GATES
from tilewright.spec.plan import Grid, Plan, Request
from tilewright.spec.problem import CACHE_LINE, Cut, Device, Gated, Problem
from tilewright.spec.scaling import Scales
from tilewright.tuning import eight_bit
from tilewright.tuning.stand_ins import StandIns, dtype_of, out_dtype_of, stand_ins, typical_sizes, weight_indices

_ALPHA = 0.5
_CUTS: dict[str | None, Cut] = {"wgrad": "depth", "slabs": "slabs", "masked": "slabs"}
_SAMPLED_ROWS, _WIDEST_GAP = 16, 61
"""A sample has at least so many rows, and one in every tile of 64."""
_NO_INTEGER_SUM = -(2**31)
_META = torch.device("meta")


@dataclass(frozen=True)
class Product:
    shape: Shape
    group_sizes: tuple[int, ...] | None = None
    """If they are known. Otherwise they are typical ones."""

    def __str__(self) -> str:
        return str(self.shape)

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        return typical_sizes(self.shape) if self.group_sizes is None else self.group_sizes

    @property
    def activation(self) -> str | Gated | None:
        shape = self.shape
        if shape.activation not in GATES:
            return shape.activation
        gating: Any = {name: getattr(shape, name) for name in ("interleaved", "limit", "gate_scale", "up_offset")}
        return Gated(GATES[shape.activation], **gating)

    @property
    def alpha(self) -> float:
        return _ALPHA if self.shape.scaled else 1.0

    @property
    def flops(self) -> int:
        return 2 * self._rows * self.shape.n * self.shape.k

    @property
    def bytes_moved(self) -> int:
        """The least traffic of the product alone: each operand read once, and the result written once."""
        shape, weights = self.shape, self.shape.batch
        if shape.groups:
            weights = len({index for index, size in zip(weight_indices(shape), self.sizes, strict=True) if size})
        rows, columns, _ = shape.product
        result = (weights * rows if shape.pass_name == "wgrad" else self._rows) * columns
        operands = self._rows * (shape.n + shape.k) + weights * shape.n * shape.k - result
        size = dtype_of(shape).itemsize
        return operands * size + result * (out_dtype_of(shape).itemsize if shape.is_eight_bit else size)

    @property
    def operand_sets(self) -> int:
        return sets_to_rotate(max(self.bytes_moved, self.shape.m * (self.shape.n + self.shape.k)))

    @property
    def _schedule(self) -> str | Grid:
        name = self.shape.schedule
        return Grid(*map(int, name.split("x"))) if name[0].isdigit() else name

    @property
    def _rows(self) -> int:
        return sum(self.sizes) if self.shape.groups else self.shape.batch * self.shape.m

    def operands(self, place: torch.device | str, seed: int = 0) -> StandIns:
        return stand_ins(self.shape, self.sizes, place, seed)

    def checkable(self, tensors: StandIns) -> StandIns:
        """Tensors like these, on which `check` is sharp. The bound on any FP8 sum would pass a wrong one if long."""
        return stand_ins(self.shape, self.sizes, tensors.a.device, exact=True) if self.shape.dtype in FP8 else tensors

    def dequantized(self, tensors: StandIns) -> StandIns:
        """With 8-bit operands in float64, and no scales."""
        if not self.shape.is_eight_bit:
            return tensors
        depths = self.sizes if self.shape.pass_name == "wgrad" else None
        a, b = eight_bit.dequantized_in_groups(tensors.a, tensors.b, self._scales(tensors), depths)
        return tensors._replace(a=a, b=b, scale_a=None, scale_b=None)

    def request_on(self, device: Device) -> Request:
        """Raises ValueError, as the call would, if the shape's options contradict each other."""
        shape = self.shape
        options = Request(shape.sms, self._schedule, shape.batch_invariant, shape.backend)
        return requests.settle(check_request(options, _META), device, None)

    def problem_on(self, device: Device) -> Problem:
        """That of `described`, sooner. How a matrix is aligned depends only on the powers of two in its sizes."""
        shape = self.shape
        if shape.groups or shape.scale_a:  # what a scale's shape means depends on the sizes themselves
            return self.described(device).problem
        alike = [3 * math.gcd(size, CACHE_LINE) if size > 2 else size for size in (shape.m, shape.n, shape.k)]
        return Problem(shape.m, shape.n, shape.k, *_small_problem(Shape._make((0, *alike, *shape[4:])), device)[3:])

    def described(self, device: Device) -> Operands:
        """As the planner and the kernels will see it."""
        if self.shape.groups:
            return describe_grouped(self._form(device), HostWords())
        tensors = self.operands("meta")
        how = (self.shape.scaled, self.activation, tuple(tensors.out.shape), tensors.out.dtype, self._is_tf32(device))
        return describe(DenseCall(*tensors[:6], *how, self._scales(tensors)))

    def explain(self, device: Device) -> Plan:
        plan = choice.explain(self.problem_on(device), device, self.request_on(device))
        return replace(plan, _form=self._form(device)) if self.shape.groups else plan

    def keywords(self, tensors: StandIns) -> dict[str, Any]:
        """All of the call but `a`, `b` and `backend`."""
        shape = self.shape
        named = {name: getattr(tensors, name) for name in ("c", "out", "preact_out", "scale_a", "scale_b")}
        how = {"sms": shape.sms, "schedule": self._schedule, "batch_invariant": shape.batch_invariant}
        return self._linear(tensors) | named | how | {"activation": self.activation, "fast_accum": shape.fast_accum}

    def run(self, tensors: StandIns, **how: Any) -> None:
        """`how` has `schedule` or `backend`. Call it within `precision()`."""
        product: Any = grouped_matmul if self.shape.groups else matmul
        product(tensors.a, tensors.b, **self.keywords(tensors) | how)

    def check(self, tensors: StandIns, sampled: bool = False) -> None:
        """Raise AssertionError unless the outputs are as near to float64's as a call promises.

        The tensors come from `checkable`. A sample of a dense product has rows from every tile, and looks for blanks
        in all the others.
        """
        tensors = self.dequantized(tensors)
        if sampled and not self.shape.groups:
            if any(map(_has_blanks, outputs_of(tensors))):
                raise AssertionError("part of the result is NaN, or was never written")
            tensors = _sample(tensors)
        judge: Any = assert_grouped_accurate if self.shape.groups else assert_accurate
        linear = self._linear(tensors) | {"tf32": self.shape.dtype == "tf32"}
        judge(tensors.out, tensors.a, tensors.b, activation=self.activation, c=tensors.c, **linear)
        if tensors.preact_out is not None:
            judge(tensors.preact_out, tensors.a, tensors.b, **linear)

    @contextlib.contextmanager
    def precision(self) -> Iterator[None]:
        """TF32 is a setting of torch's."""
        settings, wanted = torch.backends.cuda.matmul, self.shape.dtype == "tf32"
        before = settings.fp32_precision
        if dtype_of(self.shape) != torch.float32 or wanted == (before == "tf32"):
            yield
            return
        settings.fp32_precision = "tf32" if wanted else "ieee"
        try:
            yield
        finally:
            settings.fp32_precision = before

    def _is_tf32(self, device: Device) -> bool:
        return self.shape.dtype == "tf32" and device.has_tf32

    def _scales(self, tensors: StandIns) -> Scales:
        return Scales(tensors.scale_a, tensors.scale_b, self.shape.fast_accum)

    def _linear(self, tensors: StandIns) -> dict[str, Any]:
        """The keywords on which the pre-activation depends."""
        linear = {"bias": tensors.bias, "alpha": self.alpha}
        if not self.shape.groups:
            return linear
        bounds = "sizes" if self.shape.pass_name == "masked" else "offs"
        return linear | {bounds: tensors.bounds, "weight_indices": tensors.weight_indices}

    def _form(self, device: Device) -> GroupedForm:
        tensors, cut = self.operands("meta"), _CUTS.get(self.shape.pass_name, "rows")
        call = GroupedCall(cut, *tensors[:7], cut != "slabs", tensors.weight_indices, self.activation)
        return form_of(call._replace(scales=self._scales(tensors)), self.shape.scaled, self._is_tf32(device))[0]


@functools.lru_cache(maxsize=4096)
def _small_problem(shape: Shape, device: Device) -> Problem:
    return Product(shape).described(device).problem


def outputs_of(tensors: StandIns) -> list[torch.Tensor]:
    return [tensors.out] if tensors.preact_out is None else [tensors.out, tensors.preact_out]


def blank_outputs(tensors: StandIns) -> None:
    """So that an element which a call leaves out fails its check."""
    for output in outputs_of(tensors):
        output.fill_(torch.nan if output.is_floating_point() else _NO_INTEGER_SUM)


def _has_blanks(output: torch.Tensor) -> bool:
    return bool((output.isnan() if output.is_floating_point() else output == _NO_INTEGER_SUM).any())


def _sample(tensors: StandIns) -> StandIns:
    rows = tensors.a.shape[-2]
    step = min(max(rows // _SAMPLED_ROWS, 1), _WIDEST_GAP)
    chosen = (..., slice((rows - 1) % step, None, step), slice(None))  # the last row is among them
    with_rows = {name: getattr(tensors, name) for name in ("a", "c", "out", "preact_out")}
    return tensors._replace(**{name: each[chosen] for name, each in with_rows.items() if each is not None})
