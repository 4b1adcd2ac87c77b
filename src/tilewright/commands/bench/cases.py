"""The cases that are one product: dense, grouped, with a collective, or as a shape file describes it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Protocol

import torch

import tilewright as tw
from tilewright.measure.stand_ins import COLLECTIVE_DTYPE, StandIns, weight_indices
from tilewright.measure.timing import sets_to_rotate
from tilewright.measure.workload import Workload
from tilewright.ops.requests import place_of
from tilewright.runtime.devices import device_of
from tilewright.shapes import Shape
from tilewright.shapes.fields import from_fields
from tilewright.spec.plan import Plan
from tilewright.spec.problem import Collective, Device, Exchange, ceil_div, round_up

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
LAYOUTS = ("row-col", "row-row", "col-row", "col-col")
"""Whether `a`, then `b`, is row- or column-major. `x @ weight.T` is row-col."""
PASSES = ("forward", "dgrad", "wgrad")
COLLECTIVES: tuple[Collective, ...] = ("reduce_scatter", "all_gather", "all_reduce")


class AnyCase(Protocol):
    """What the runner and the tables need of a dense, grouped or mixture-of-experts case: a frozen dataclass."""

    @property
    def title(self) -> str: ...
    @property
    def family(self) -> str:
        """The cases of a suite that share this name get a summary of their own."""

    @property
    def flops(self) -> int: ...
    @property
    def bytes_moved(self) -> int: ...
    @property
    def operand_sets(self) -> int: ...

    def operands(self, device: str, seed: int = 0) -> Any: ...


def normal_source(dtype: str, device: str, seed: int) -> Callable[..., torch.Tensor]:
    """A function `normal(*shape, std=1.0)` that draws one tensor after another from `seed`."""
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)

    def normal(*shape: int, std: float = 1.0) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=DTYPES[dtype], device=device)
        return tensor if generator is None else tensor.normal_(std=std, generator=generator)

    return normal


class ProductCase:
    """A case that is one dense or grouped product. Its fields name it in results, and its workload does the rest."""

    @property
    def workload(self) -> Workload:
        raise NotImplementedError

    @property
    def flops(self) -> int:
        return self.workload.flops

    @property
    def bytes_moved(self) -> int:
        return self.workload.bytes_moved

    @property
    def operand_sets(self) -> int:
        return sets_to_rotate(self.bytes_moved)

    def operands(self, device: str, seed: int = 0) -> StandIns:
        return self.workload.operands(device, seed)

    def verify_other(self, call: Callable[[StandIns], torch.Tensor], operands: StandIns) -> None:
        """Raise AssertionError unless what another library's call returns is near float64's result."""
        self.workload.verify_baseline(call, operands)

    def plan(self, device: torch.device | str, options: Mapping[str, Any]) -> Plan:
        """What our call would run with these further keywords."""
        tensors = self.operands("meta")
        return tw.explain(tensors.a, tensors.b, device=device, **{**self.workload.keywords(tensors), **options})


@dataclass(frozen=True)
class Case(ProductCase):
    """`activation(a @ b + bias) + c`, with `a` M×K and `b` K×N."""

    m: int
    n: int
    k: int
    _: KW_ONLY
    dtype: str = "bf16"
    layout: str = "row-col"
    batch: int = 1
    bias: bool = False
    activation: str | None = None
    residual: bool = False
    title: str = field(default="", compare=False)
    """The layer of a model that has this shape."""

    def __str__(self) -> str:
        """The shape, and whatever differs from a plain bf16 `x @ weight.T`."""
        words = (
            f"{self.m}x{self.n}x{self.k}",
            f"batch {self.batch}" if self.batch != 1 else "",
            self.dtype if self.dtype != Case.dtype else "",
            self.layout if self.layout != Case.layout else "",
            "+".join(filter(None, ("bias" * self.bias, self.activation, "residual" * self.residual))),
        )
        return " ".join(filter(None, words))

    @property
    def family(self) -> str:
        return ""

    @property
    def neighbour(self) -> Case:
        """The same product on the next multiples of 8."""
        return replace(self, m=round_up(self.m, 8), n=round_up(self.n, 8), k=round_up(self.k, 8))

    @property
    def bytes_moved(self) -> int:
        """The least memory traffic, the epilogue's included: every operand read once, and the result written once."""
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self.workload.specs.values())

    @functools.cached_property
    def workload(self) -> Workload:
        epilogue: Any = {"bias": self.bias, "activation": self.activation, "residual": self.residual}
        return Workload(Shape(0, self.m, self.n, self.k, self.dtype, self.layout, self.batch, **epilogue))


@dataclass(frozen=True, kw_only=True)
class FamilyCase(Case):
    """A dense case in a suite that sums up its kinds apart."""

    kind: str

    @property
    def family(self) -> str:
        return self.kind


@dataclass(frozen=True)
class GroupedCase(ProductCase):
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
    def weight_bytes(self) -> int:
        """The size of the weights that some row uses."""
        in_use = set(itertools.compress(weight_indices(self.workload.shape), self.sizes))
        return len(in_use) * self.n * self.k * DTYPES[self.dtype].itemsize

    @functools.cached_property
    def workload(self) -> Workload:
        groups: Any = {"groups": len(self.sizes), "pass_name": self.pass_name, "weights": self.adapters or None}
        epilogue: Any = {"bias": self.bias, "activation": self.activation, "residual": self.accumulate}
        shape = Shape(0, self.m, self.n, self.k, self.dtype, **groups, **epilogue)
        return Workload(shape, self.sizes, in_place=self.accumulate, listed=self.listed)


@dataclass(frozen=True, kw_only=True)
class CollectiveCase(Case):
    """M×N×K is the product that each rank computes: before it is summed, or after the rows of `a` are gathered."""

    collective: Collective
    ranks: int = 8
    dtype: str = COLLECTIVE_DTYPE

    def __str__(self) -> str:
        return f"{super().__str__()} {self.family}"

    @property
    def family(self) -> str:
        return self.collective.replace("_", "-")

    @property
    def gathers(self) -> bool:
        return self.collective == "all_gather"

    @property
    def shard(self) -> int:
        return ceil_div(self.m, self.ranks)

    @property
    def exchange(self) -> Exchange:
        dtype = DTYPES[self.dtype]
        return Exchange(self.collective, self.ranks, 1, self.m, self.shard, self.n, self.k, dtype, dtype)

    @property
    def message_bytes(self) -> int:
        """Of the whole matrix that the collective moves."""
        return self.m * (self.k if self.gathers else self.n) * DTYPES[self.dtype].itemsize

    @property
    def sent_bytes(self) -> int:
        """By each rank, to the others. An all-reduce is a reduce-scatter and then an all-gather."""
        hops = 2 if self.collective == "all_reduce" else 1
        return hops * self.message_bytes * (self.ranks - 1) // self.ranks


@dataclass(frozen=True)
class ShapeCase(ProductCase):
    """A shape file's problem that says more than the other cases can: a second output, say, or a budget."""

    label: str
    shape: dict[str, Any] = field(compare=False)
    """Its fields."""
    title: str = field(default="", compare=False)
    family: str = field(default="", compare=False)
    group_sizes: tuple[int, ...] | None = None
    """None for typical ones."""

    def __str__(self) -> str:
        return self.label

    @functools.cached_property
    def workload(self) -> Workload:
        return Workload(from_fields(self.shape), self.group_sizes)

    def plan(self, device: torch.device | str, options: Mapping[str, Any]) -> Plan:
        """As `tw.explain` would say, which cannot be told of TF32 or of full slabs."""
        if isinstance(pinned := options.get("schedule"), Plan):
            return pinned
        place = place_of(device, torch.empty(0))
        card = place if isinstance(place, Device) else device_of(place)
        return Workload(self.workload.shape._replace(backend=options["backend"])).explain(card)


AnyProduct = Case | GroupedCase | ShapeCase
