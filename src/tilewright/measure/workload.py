"""A dense or grouped product on stand-in tensors, which can be allocated, planned, run and checked."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.grouped_call import GroupedCall, GroupedForm, form_of
from tilewright.lowering.grouped_operands import HostWords, describe_grouped
from tilewright.lowering.operands import DenseCall, Operands, describe
from tilewright.measure.accuracy import assert_accurate, assert_near, reference_blocks
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.measure.stand_in_weights import fill_weight, weight_from, weight_specs
from tilewright.measure.stand_ins import (
    Allocator,
    StandIns,
    TensorSpec,
    dequantized_in_groups,
    dtype_of,
    fill_operand,
    float_dtype_of,
    out_dtype_of,
    scale_spec,
    typical_sizes,
    weight_indices,
)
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

_ALPHA = 0.5
_CUTS: dict[str | None, Cut] = {"wgrad": "depth", "slabs": "slabs", "masked": "slabs"}
_SAMPLED_ROWS, _WIDEST_GAP = 16, 61
"""A sample has at least so many rows, and one in every tile of 64."""
_NO_INTEGER_SUM = -(2**31)
_META = torch.device("meta")


@dataclass(frozen=True)
class Workload:
    """A shape, and the few things about a call that a shape does not say."""

    shape: Shape
    group_sizes: tuple[int, ...] | None = None
    """None for typical ones."""
    _: KW_ONLY
    factors: tuple[float, float] | None = None
    """`alpha` and `beta`, in place of the usual ones."""
    in_place: bool = False
    """The shape's residual is `out` itself."""
    listed: bool = False
    """Each group's matrices are allocated separately, and passed in lists."""
    shares_b: bool = False
    """One `b` serves the whole batch."""
    cuts_columns: bool = False
    """The groups share out N and not M, so `a` is the stack of weights. Its plan and baseline are not known here."""

    def __str__(self) -> str:
        return str(self.shape)

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        return typical_sizes(self.shape) if self.group_sizes is None else self.group_sizes

    @functools.cached_property
    def activation(self) -> str | Gated | None:
        shape = self.shape
        if shape.activation not in GATES:
            return shape.activation
        gating: Any = {name: getattr(shape, name) for name in ("interleaved", "limit", "gate_scale", "up_offset")}
        return Gated(GATES[shape.activation], **gating)

    @property
    def alpha(self) -> float:
        return self.factors[0] if self.factors else _ALPHA if self.shape.scaled else 1.0

    @property
    def beta(self) -> float:
        return self.factors[1] if self.factors else 1.0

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
        if shape.is_weight_only:
            stored = sum(
                math.prod(each.shape) * each.dtype.itemsize for name, each in self.specs.items() if "." in name
            )
            return size * self._rows * (shape.n + shape.k) + stored * (weights if shape.groups else 1) // (
                shape.weights or shape.groups or 1
            )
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

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """The tensors that the call takes, under their names in `StandIns`."""
        shape = self.shape
        (m, n, k), (a_order, b_order) = shape.product, (shape.layout or shape.usual_layout).split("-")
        a_stack, b_stack, out_stack, bias_stack = self._stacks
        a = TensorSpec((*a_stack, m, k), dtype_of(shape), a_order, shape.a_align)
        b = TensorSpec(
            (*b_stack, k, n), dtype_of(shape, None if shape.is_weight_only else shape.b_dtype), b_order, shape.b_align
        )
        out_n = n // 2 if shape.activation in GATES else n
        out = TensorSpec((*out_stack, m, out_n), out_dtype_of(shape), shape.out_layout, shape.out_align)
        specs = {"a": a, **(weight_specs(shape, b) if shape.is_weight_only else {"b": b}), "out": out}
        if shape.preact:
            specs["preact_out"] = out._replace(shape=(*out_stack, m, n), dtype=float_dtype_of(shape, shape.preact))
        if shape.residual and not self.in_place:
            specs["c"] = out._replace(dtype=float_dtype_of(shape, shape.residual))
        if shape.bias:
            specs["bias"] = TensorSpec((*bias_stack, m if self.cuts_columns else n), float_dtype_of(shape, shape.bias))
        if shape.groups and shape.pass_name != "slabs":
            specs["bounds"] = TensorSpec((shape.groups,), torch.int32)
        if shape.groups and shape.weights:
            specs["weight_indices"] = TensorSpec((shape.groups,), torch.int32)
        if shape.scale_a and shape.scale_b:
            restarts = (shape.groups or 1) - 1 if shape.pass_name == "wgrad" else 0
            specs["scale_a"] = scale_spec(a, shape.scale_a, restarts)._replace(order="row")
            specs["scale_b"] = scale_spec(b.mT, shape.scale_b, restarts).mT
        return specs

    @property
    def bounds(self) -> list[int]:
        """The values of `StandIns.bounds`."""
        return list(self.sizes if self.shape.pass_name == "masked" else itertools.accumulate(self.sizes))

    def allocate(self, allocator: Allocator) -> StandIns:
        """The call's tensors, with no values yet."""
        return self.named({name: allocator(name, spec) for name, spec in self.specs.items()})

    def named(self, tensors: Mapping[str, Tensor]) -> StandIns:
        """The call's tensors, from those that were allocated for `specs`."""
        found = StandIns._make(map(tensors.get, StandIns._fields))
        if self.shape.is_weight_only:
            found = found._replace(b=weight_from(self.shape, tensors))
        return found._replace(c=found.out) if self.in_place else found

    def fill(self, tensors: StandIns, generator: torch.Generator, exact: bool = False) -> None:
        """Give the operands, scales, bias and `c` random values, in place. `exact` is that of `fill_operand`.

        The product's elements are then of order 1, where an activation bends, unless 8-bit operands have no scales.
        """
        fill_operand(tensors.a, tensors.scale_a, 1.0, generator, exact)
        std = max(self.shape.product[2], 1) ** -0.5
        if self.shape.is_weight_only:
            fill_weight(tensors.b, std, generator)
        else:
            fill_operand(tensors.b.mT, tensors.scale_b, std, generator, exact)
        for addend in (tensors.bias, tensors.c):
            if addend is not None:
                addend.normal_(generator=generator)

    def operands(self, place: torch.device | str, seed: int = 0, exact: bool = False) -> StandIns:
        """New tensors that are ready for the call. The groups are the same for every seed."""
        tensors = self.allocate(lambda name, spec: spec.empty(place))
        if not tensors.a.is_meta:
            self.fill(tensors, torch.Generator(place).manual_seed(seed), exact)
            if tensors.bounds is not None:
                tensors.bounds.copy_(torch.tensor(self.bounds))
            if tensors.weight_indices is not None:
                tensors.weight_indices.copy_(torch.tensor(weight_indices(self.shape)))
        if tensors.scale_a is not None and self.shape.scale_a == "1x128":
            tensors = tensors._replace(
                scale_a_for_torch=tensors.scale_a.mT.clone(memory_format=torch.contiguous_format).mT
            )
        return self._in_lists(tensors) if self.listed else tensors

    def by_group(self, tensors: StandIns) -> list[StandIns]:
        """Views of each group's `a`, `b`, bias, `c` and `out`, which make a dense product. Spare rows are in none."""
        shape, parts = self.shape, []
        if not shape.groups:
            return [tensors]
        a, b, bias, c, out = tensors[:5]
        starts = itertools.accumulate(self.sizes, initial=0)
        for group, (start, size, weight) in enumerate(zip(starts, self.sizes, weight_indices(shape), strict=False)):
            span = slice(start, start + size)
            region: Any = (group, slice(size)) if shape.pass_name in ("slabs", "masked") else span
            if isinstance(a, list):
                left, right, region = a[group], b[weight], group
            elif shape.pass_name == "wgrad":
                left, right, region = a[:, span], b[span], group
            else:
                left, right = a[region], b[weight]
            addends = None if bias is None else bias[weight], None if c is None else c[region]
            parts.append(StandIns(left, right, *addends, out[region], None))
        return parts

    def checkable(self, tensors: StandIns) -> StandIns:
        """Tensors like these, on which `check` is sharp. The bound on any FP8 sum would pass a wrong one if long."""
        return self.operands(tensors.a.device, exact=True) if self.shape.dtype in FP8 else tensors

    def dequantized(self, tensors: StandIns) -> StandIns:
        """The same tensors, with no scales: 8-bit operands in float64, or a quantised weight in the tokens' dtype."""
        if self.shape.is_weight_only:
            return tensors._replace(b=tensors.b.dequantize(tensors.a.dtype))
        if not self.shape.is_eight_bit:
            return tensors
        depths = self.sizes if self.shape.pass_name == "wgrad" else None
        a, b = dequantized_in_groups(tensors.a, tensors.b, self._scales(tensors), depths)
        return tensors._replace(a=a, b=b, scale_a=None, scale_b=None, scale_a_for_torch=None)

    def request_on(self, device: Device) -> Request:
        """The shape's options, settled for a card. Raises ValueError, as the call would, if they conflict."""
        shape = self.shape
        options = Request(shape.sms, self._schedule, shape.batch_invariant, shape.backend)
        return requests.settle(check_request(options, _META), device, None)

    def problem_on(self, device: Device) -> Problem:
        """The problem of `described`, found sooner: alignment depends only on the powers of two in the sizes."""
        shape = self.shape
        if (
            shape.groups or shape.scale_a or shape.is_weight_only
        ):  # what a scale's shape means depends on the sizes themselves
            return self.described(device).problem
        alike = [3 * math.gcd(size, CACHE_LINE) if size > 2 else size for size in (shape.m, shape.n, shape.k)]
        return Problem(shape.m, shape.n, shape.k, *_small_problem(Shape._make((0, *alike, *shape[4:])), device)[3:])

    def described(self, device: Device, allocator: Allocator | None = None) -> Operands:
        """The call as the planner and the kernels will see it. A dense one's tensors may come from `allocator`."""
        if self.shape.groups:
            return describe_grouped(self._form(device), HostWords())
        tensors = self.allocate(allocator) if allocator else self.operands("meta")
        how = (self.shape.scaled, self.activation, tuple(tensors.out.shape), tensors.out.dtype, self._is_tf32(device))
        return describe(DenseCall(*tensors[:6], *how, self._scales(tensors)))

    def explain(self, device: Device) -> Plan:
        plan = choice.explain(self.problem_on(device), device, self.request_on(device))
        return replace(plan, _form=self._form(device)) if self.shape.groups else plan

    def keywords(self, tensors: StandIns) -> dict[str, Any]:
        """All arguments of the call but `a`, `b` and `backend`."""
        shape = self.shape
        named = {name: getattr(tensors, name) for name in ("c", "out", "preact_out", "scale_a", "scale_b")}
        how = {"sms": shape.sms, "schedule": self._schedule, "batch_invariant": shape.batch_invariant}
        formula = {"activation": self.activation, "beta": self.beta, "fast_accum": shape.fast_accum}
        return self._linear(tensors) | named | how | formula

    def run(self, tensors: StandIns, **how: Any) -> None:
        """Make the call, within `precision()`. `how` has `schedule` or `backend`."""
        product: Any = grouped_matmul if self.shape.groups else matmul
        product(tensors.a, tensors.b, **self.keywords(tensors) | how)

    def check(self, tensors: StandIns, sampled: bool = False) -> None:
        """Raise AssertionError unless the outputs are as near to float64's as a call promises.

        The tensors come from `checkable` and `blank_outputs`. A sample of a dense product has rows from every tile,
        and looks for blanks in all the others.
        """
        tensors = self.dequantized(tensors)
        if sampled and not self.shape.groups:
            if any(map(_has_blanks, outputs_of(tensors))):
                raise AssertionError("part of the result is NaN, or was never written")
            tensors = _sample(tensors)
        judge: Any = assert_grouped_accurate if self.shape.groups else assert_accurate
        # Unless the shape demands TF32, the bound follows torch's setting.
        linear = self._linear(tensors) | {"tf32": self.shape.dtype == "tf32" or None}
        whole = linear | {"activation": self.activation, "c": tensors.c, "beta": self.beta}
        for name, formula in (("out", whole), ("preact_out", linear)):
            if (output := getattr(tensors, name)) is not None:
                with naming(name):
                    judge(output, tensors.a, tensors.b, **formula)

    def verify(self, call: Callable[[StandIns], object], tensors: StandIns) -> None:
        """Make a call of ours, and raise AssertionError unless every element that it writes is within its bound."""
        tensors = self.checkable(tensors)
        before = blank_outputs(tensors)
        call(tensors)
        self.check(before)

    def verify_baseline(self, call: Callable[[StandIns], Any], tensors: StandIns) -> None:
        """Make a call of torch's, and raise AssertionError unless each group of what it returns is near float64's."""
        tensors = self.checkable(tensors)
        before = blank_outputs(tensors)
        formula: dict[str, Any] = {"activation": self.activation, "alpha": self.alpha, "beta": self.beta}
        for a, b, bias, c, out, *_ in self.by_group(self.dequantized(before)._replace(out=call(tensors))):
            blocks = reference_blocks(out, a, b, bias=bias, c=c, **formula)
            assert_near((block, expected.value) for *_, block, expected in blocks)

    @contextlib.contextmanager
    def precision(self) -> Iterator[None]:
        """Turn torch's TF32 setting on or off for an fp32 shape, as the shape says."""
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

    @property
    def _stacks(self) -> tuple[tuple[int, ...], ...]:
        """The leading dimension, if any, of `a`, `b`, the outputs and the bias."""
        shape = self.shape
        if shape.groups is None:
            batch = (shape.batch,) if shape.batch > 1 else ()
            return batch, () if self.shares_b or shape.is_weight_only else batch, batch, ()
        groups, weights = (shape.groups,), (shape.weights or shape.groups,)
        if shape.pass_name == "wgrad":
            return (), (), groups, groups
        if self.cuts_columns:
            return weights, (), (), weights
        slabs = groups if shape.pass_name in ("slabs", "masked") else ()
        return slabs, weights, slabs, weights

    def _in_lists(self, tensors: StandIns) -> StandIns:
        """Copies of each group's matrices. Their shapes give the sizes, so there are no bounds."""
        parts = self.by_group(tensors)
        matrices = {name: [getattr(part, name) for part in parts] for name in ("a", "b", "c", "out")}
        if self.shape.weights:
            matrices["b"] = list(tensors.b)
        lists: Any = {name: [each.clone() for each in matrices[name]] for name in matrices.keys() & self.specs.keys()}
        return self.named(tensors._asdict() | lists | {"bounds": None})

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
    return Workload(shape).described(device).problem


@contextlib.contextmanager
def naming(output: str) -> Iterator[None]:
    """Say which output a failed check is about."""
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"in {output}, {error}") from None


def outputs_of(tensors: StandIns) -> list[Tensor]:
    outputs = tensors.out if isinstance(tensors.out, list) else [tensors.out]
    return outputs if tensors.preact_out is None else [*outputs, tensors.preact_out]


def blank_outputs(tensors: StandIns) -> StandIns:
    """Fill the outputs with NaN, so that an element which a call leaves out fails its check.

    Returns the tensors to check after the call. If it adds to `out`, that is kept, and their `c` is a copy of it.
    """
    if tensors.c is tensors.out:
        return tensors._replace(c=copy.deepcopy(tensors.c))
    for output in outputs_of(tensors):
        output.fill_(torch.nan if output.is_floating_point() else _NO_INTEGER_SUM)
    return tensors


def _has_blanks(output: Tensor) -> bool:
    return bool((output.isnan() if output.is_floating_point() else output == _NO_INTEGER_SUM).any())


def _sample(tensors: StandIns) -> StandIns:
    rows = tensors.a.shape[-2]
    step = min(max(rows // _SAMPLED_ROWS, 1), _WIDEST_GAP)
    chosen = (..., slice((rows - 1) % step, None, step), slice(None))  # the last row is among them
    with_rows = {name: getattr(tensors, name) for name in ("a", "c", "out", "preact_out")}
    return tensors._replace(**{name: each[chosen] for name, each in with_rows.items() if each is not None})
