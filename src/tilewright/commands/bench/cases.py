"""A case is one product to run; it makes its own operands on any device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch

from tilewright.measure.timing import sets_to_rotate
from tilewright.spec.activation_table import GATES
from tilewright.spec.problem import round_up

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
LAYOUTS = ("row-col", "row-row", "col-row", "col-col")
"""Whether `a`, then `b`, is row- or column-major. `x @ weight.T` is row-col."""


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


class Operands(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    out: torch.Tensor
    bias: torch.Tensor | None
    c: torch.Tensor | None


@dataclass(frozen=True)
class Case:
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
    def out_columns(self) -> int:
        return self.n // 2 if self.activation in GATES else self.n

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        """The least memory traffic: every operand read once, and the result written once."""
        elements = self.m * self.k + self.k * self.n + self.m * self.out_columns * (1 + self.residual)
        return (self.batch * elements + self.n * self.bias) * DTYPES[self.dtype].itemsize

    @property
    def operand_sets(self) -> int:
        return sets_to_rotate(self.bytes_moved)

    def operands(self, device: str, seed: int = 0) -> Operands:
        """Random normal operands."""
        batch = (self.batch,) if self.batch != 1 else ()
        normal = normal_source(self.dtype, device, seed)

        def matrix(rows: int, columns: int, order: str = "row", std: float = 1.0) -> torch.Tensor:
            if order == "row":
                return normal(*batch, rows, columns, std=std)
            return normal(*batch, columns, rows, std=std).mT

        a_order, b_order = self.layout.split("-")
        return Operands(
            a=matrix(self.m, self.k, a_order),
            # An activation bends only near zero, and a gated one would overflow fp16 on larger sums.
            b=matrix(self.k, self.n, b_order, std=self.k**-0.5 if self.activation else 1.0),
            out=matrix(self.m, self.out_columns),
            bias=normal(self.n) if self.bias else None,
            c=matrix(self.m, self.out_columns) if self.residual else None,
        )
