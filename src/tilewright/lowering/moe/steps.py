"""What a backend must do round the products.

T tokens each choose k of E experts. A slot is one choice, numbered `token * k + j`. Sorting the slots by expert gives
each a row, and each expert a group of rows. A slot whose id names no expert is dropped: its row is in no group.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tilewright.spec.problem import Gated

ROW_DTYPE = torch.float8_e4m3fn
Quantized = tuple[Tensor, Tensor]
"""Rows in `ROW_DTYPE`, and the scales of their 1×128 blocks."""


class Routing(NamedTuple):
    """Contiguous int32 tensors."""

    ends: Tensor
    """[E]: where each expert's rows end."""
    experts: Tensor
    """[T k]: each row's expert, or E if it is dropped."""
    slots: Tensor
    """[T k]: each row's slot, dropped or not."""
    rows: Tensor
    """[T, k]: each slot's row, or -1 if it is dropped."""


class RowGradients(NamedTuple):
    """The backward pass through `weights * (activation(preact) @ down + bias)`, less its products.

    Outputs that are not wanted are None, as are the inputs that only those need.
    """

    preact: Tensor
    weights: Tensor
    """[T, k]."""
    grad_rows: Tensor | None
    """The gradient of each row's token, not yet weighted."""
    grad_hidden: Tensor | None
    """`grad_rows @ down`."""
    bias: Tensor | None
    grad_preact: Tensor | None
    """Output; zero in dropped rows."""
    weighted: Tensor | None
    """Output: `weights * activation(preact)`, undefined in dropped rows. It may be `grad_hidden`."""
    grad_weights: Tensor | None
    """Output; zero for dropped slots."""


class Steps(Protocol):
    """Sums are in fp32, and are rounded once."""

    def sort(self, expert_ids: Tensor, experts: int) -> Routing:
        """An expert's rows are in the order of their slots."""

    def gather(self, tokens: Tensor, routing: Routing) -> Tensor:
        """Each row's token. Dropped rows are undefined."""

    def gather_quantized(self, tokens: Tensor, routing: Routing) -> Quantized:
        """`quantize(gather(tokens, routing))`, with each token quantised once."""

    def quantize(self, rows: Tensor) -> Quantized:
        """As `tw.quantize` does."""

    def combine(self, rows: Tensor, routing: Routing, weights: Tensor | None) -> Tensor:
        """Each token's sum over its rows, in the order of its choices."""

    def differentiate(self, job: RowGradients, routing: Routing, activation: str | Gated | None) -> None:
        """Fill the job's outputs."""

    def sum_by_expert(self, rows: Tensor, routing: Routing, weights: Tensor | None, out: Tensor) -> None:
        """Each expert's sum over its rows."""
