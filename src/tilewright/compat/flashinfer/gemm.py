"""`flashinfer.gemm.SegmentGEMMWrapper`, on `tw.grouped_matmul`."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from tilewright import Grid, grouped_matmul
from tilewright.compat.common import as_extension, check_operands
from tilewright.ops.checks import check_choice
from tilewright.ops.group_bounds import check_indices
from tilewright.runtime.budgets import check_sms

__all__ = ["SegmentGEMMWrapper"]

_BACKENDS = {"auto": "auto", "sm80": "triton", "sm90": "hopper"}


class SegmentGEMMWrapper:
    """Multiplies each segment of the rows of a matrix by a weight of its own.

    Args:
        float_workspace_buffer: Unused. Scratch memory comes from torch's allocator, so streams may share a wrapper.
        backend: `sm90` is the Hopper kernel, `sm80` the portable one, and `auto` whichever suits the tensors.

    Example:
        >>> x, weights = torch.randn(10, 8), torch.randn(3, 6, 8)
        >>> SegmentGEMMWrapper(torch.empty(0)).run(x, weights, 3, True, seg_lens=torch.tensor([7, 0, 3])).shape
        torch.Size([10, 6])
    """

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        check_choice("backend", backend, tuple(_BACKENDS))
        self.backend = backend
        self._sms: int | None = None
        self._schedule: str | Grid = "auto"

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """It has no effect, as no workspace is used."""

    def plan(self, num_ctas: int | tuple[int, int, int] | Grid = 0) -> None:
        """Limit the CTAs, and so the SMs, of every later `run`. A wrapper that was never planned has no limit.

        Args:
            num_ctas: At most this many; 0, or more than the card has SMs, means all. `(m, n, k)` is a `tw.Grid`: that
                many along the rows of all segments, along `d_out` and along `d_in`.
        """
        if isinstance(num_ctas, (tuple, list)):
            if len(num_ctas) != 3:
                raise ValueError(f"num_ctas={num_ctas!r} is not three counts; pass (m, n, k), or one count in all")
            num_ctas = Grid(*num_ctas)
        if isinstance(num_ctas, Grid):
            self._sms, self._schedule = None, num_ctas
        else:
            self._sms, self._schedule = check_sms("num_ctas", num_ctas), "auto"

    def run(
        self,
        x: Tensor,
        weights: Tensor,
        batch_size: int,
        weight_column_major: bool,
        out: Tensor | None = None,
        seg_lens: Tensor | None = None,
        seg_indptr: Tensor | None = None,
        weight_indices: Tensor | None = None,
    ) -> Tensor:
        """Compute the product of each segment. Rows in none become zero, and no gradient is recorded.

        Args:
            x: `[rows, d_in]`. FP8 has no scales, and gives bf16 unless `out` has another dtype.
            weights: `[count, d_out, d_in]` if `weight_column_major`, else `[count, d_in, d_out]`.
            batch_size: The number of segments. Any further entries of the three vectors below are ignored.
            out: `[rows, d_out]`, which is overwritten and returned.
            seg_lens: The rows of each segment. Like the next two, it may be on the CPU or beside `x`.
            seg_indptr: Where the first segment starts, and then where each ends. It overrides `seg_lens`.
            weight_indices: The weight of each segment; by default, segment i takes weight i.

        Raises:
            TypeError, ValueError: For a wrong argument, before anything is launched. Those that `tw.grouped_matmul`
                raises call `x`, `weights`, `seg_lens` and `seg_indptr` by the names `a`, `b`, `sizes` and `offs`.
        """
        check_operands("x", x, "weights", weights, right_dims=3)
        _check_batch_size(batch_size)
        bounds = _bounds(seg_lens, seg_indptr, batch_size)
        if weight_indices is None:
            weights = _leading("weights", weights, batch_size, batch_size)
        else:
            weight_indices = _leading("weight_indices", weight_indices, batch_size, batch_size)
        if seg_indptr is not None:
            weight_indices = _after_a_blank_group(weight_indices, seg_indptr, batch_size, x)
        with as_extension(x):
            return grouped_matmul(
                x,
                weights.mT if weight_column_major else weights,
                **bounds,
                weight_indices=weight_indices,
                out=out,
                sms=self._sms,
                schedule=self._schedule,
                backend=_BACKENDS[self.backend],
            )

    forward = run


def _check_batch_size(batch_size: int) -> None:
    if isinstance(batch_size, bool) or not isinstance(batch_size, (int, Integral)):
        raise TypeError(f"batch_size={batch_size!r} is not an integer; pass the number of segments")
    if batch_size < 0:
        raise ValueError(f"batch_size={batch_size} is negative; pass the number of segments")


def _bounds(seg_lens: Tensor | None, seg_indptr: Tensor | None, batch_size: int) -> dict[str, Any]:
    """The segments' bounds, as a keyword of `grouped_matmul`."""
    if seg_indptr is None:
        if seg_lens is None:
            raise ValueError("seg_lens and seg_indptr are both None; pass one of them, to say where the segments lie")
        return {"sizes": _leading("seg_lens", seg_lens, batch_size, batch_size)}
    return {"offs": _leading("seg_indptr", seg_indptr, batch_size + 1, batch_size)}


def _after_a_blank_group(weight_indices: Tensor | None, seg_indptr: Tensor, batch_size: int, x: Tensor) -> Tensor:
    """Weight indices that begin with a blank group for the rows above `seg_indptr[0]`, which the host never reads."""
    if weight_indices is None:
        return torch.arange(-1, batch_size, device=seg_indptr.device)
    check_indices("weight_indices", weight_indices, x)
    return torch.nn.functional.pad(weight_indices, (1, 0), value=-1)


def _leading(name: str, tensor: Tensor, count: int, batch_size: int) -> Tensor:
    """The first `count` entries. Servers keep these buffers at the size of their largest batch."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} has type {type(tensor).__name__}; pass a torch.Tensor")
    if tensor.dim() == 0 or tensor.shape[0] < count:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; pass {count} entries, as batch_size={batch_size}")
    return tensor if tensor.shape[0] == count else tensor[:count]
