"""A product and a reduce-scatter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

import tilewright as tw
from tilewright.compat.contexts import refusing_together
from tilewright.compat.flux.options import ReduceScatterOption
from tilewright.compat.flux.products import as_extension, check_extents, product_of
from tilewright.compat.flux.profiling import ProfilingContext, check_context, report
from tilewright.compat.flux.ranks import on_any_rank

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class GemmRS:
    """Sums `input @ weight.T + bias` over the ranks, and gives each its M/W rows. No gradient flows through it.

    Args:
        nnodes: It only appears in reports.
        max_m: The most rows that `input` may have.
        output_dtype: By default `input_dtype`. An 8-bit one needs bf16, fp16 or fp32 here.
        transpose_weight: The weight is `[K, N]`, not `[N, K]`.
        fuse_reduction, ring_reduction: No effect. `profiling` chooses how the partial results are summed.
    """

    def __init__(
        self,
        tp_group: ProcessGroup,
        nnodes: int,
        max_m: int,
        n_dim: int,
        input_dtype: torch.dtype,
        output_dtype: torch.dtype | None = None,
        transpose_weight: bool = False,
        fuse_reduction: bool = False,
        ring_reduction: bool = False,
    ) -> None:
        check_extents(max_m=max_m, n_dim=n_dim)
        self._product = product_of(tp_group, nnodes, n_dim, input_dtype, output_dtype)
        self._max_m, self._transpose_weight, self._fuse_reduction = max_m, transpose_weight, bool(fuse_reduction)

    @torch.compiler.disable
    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        weight_scale: Tensor | None = None,
        output_scale: Tensor | None = None,
        fast_accum: bool = False,
        reduce_scatter_option: ReduceScatterOption | None = None,
    ) -> Tensor:
        """Every rank must call it. `bias` is `[M, N]` and this rank's own: passed on all, it counts W times.

        With int8 it is `[1, N]`, and only that of rank 0 counts. FP8 takes none.
        """
        group, dtype = self._product.group, self._product.output_dtype
        with refusing_together(group):
            b, addend = self._right_operand(input, weight), self._addend(input, bias)
            keywords = self._product.keywords(input, input_scale, weight_scale, output_scale, fast_accum)
        shared = {"M and N": f"{len(input)} and {b.shape[1]}", "output_dtype": str(dtype)}
        with as_extension(input):
            # To count a bias once, callers pass it on one rank alone. The others must then take the same route.
            if not on_any_rank(group, bool(addend), "GemmRS.forward", shared):
                return tw.distributed.matmul_reduce_scatter(input, b, group, **keywords)
            # `tw.distributed` adds after the sum. Summing the biases beforehand would cost more than fusing saves.
            return _reduce_scatter(tw.matmul(input, b, **addend, **keywords), group)

    def profiling(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        weight_scale: Tensor | None = None,
        output_scale: Tensor | None = None,
        fast_accum: bool = False,
        prof_ctx: ProfilingContext | None = None,
        reduce_scatter_option: ReduceScatterOption | None = None,
    ) -> Tensor:
        """Check and time each route of the call without a bias, keep the best, and return the result of `forward`."""
        product = self._product
        with refusing_together(product.group):
            check_context(prof_ctx)
            b, _ = self._right_operand(input, weight), self._addend(input, bias)
            keywords = product.keywords(input, input_scale, weight_scale, output_scale, fast_accum)
        with as_extension(input):
            function = tw.distributed.matmul_reduce_scatter
            tuning = tw.distributed.tune(function, input, b, product.group, **keywords)
        kind = "InterNode" if product.nnodes > 1 else "IntraNode"
        spec = f"ReduceScatterMeta(fuse_reduction={self._fuse_reduction:d},comm_kind={kind})"
        report(
            prof_ctx, tuning, product, input, has_bias=False, transpose_weight=self._transpose_weight, comm_spec=spec
        )
        return self.forward(input, weight, bias, input_scale, weight_scale, fast_accum=fast_accum)

    def forward_reduce_scatter(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        weight_scale: Tensor | None = None,
    ) -> Tensor:
        """Flux sums the partial results that `forward` left behind. We keep none, so this runs it again."""
        return self.forward(input, weight, bias, input_scale, weight_scale)

    def forward_barrier(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        """No effect, as `forward` itself waits for its peers' results."""

    def zero_buffers(self) -> None:
        """No effect, as no call leaves anything that the next must clear."""

    def _right_operand(self, input: Tensor, weight: Tensor) -> Tensor:
        b = self._product.right_operand(input, weight, self._transpose_weight)
        m, ranks = len(input), self._product.group.size()
        if m > self._max_m:
            raise ValueError(f"input has {m} rows, and max_m={self._max_m}; build the GemmRS with a larger max_m")
        if m % ranks:
            raise ValueError(
                f"input has {m} rows, which {ranks} ranks cannot share equally; "
                "pad it, or use tw.distributed.matmul_reduce_scatter, which takes any number"
            )
        return b

    def _addend(self, input: Tensor, bias: Tensor | None) -> dict[str, Any]:
        """What this rank adds to its product, if anything, as a keyword of `tw.matmul`."""
        product = self._product
        if bias is None:
            return {}
        if product.is_fp8:
            raise ValueError("bias is given, but as in Flux a GemmRS of FP8 takes none; add it to the result")
        if product.is_8_bit:
            vector = product.bias_vector(input, bias)
            return {"bias": vector} if product.group.rank() == 0 else {}
        product.check_like_result(input, len(input), bias=bias)
        return {"c": bias}


def _reduce_scatter(partial: Tensor, group: ProcessGroup) -> Tensor:
    total = partial.new_empty(len(partial) // group.size(), partial.shape[1])
    if total.numel():
        # From torch 2.13 the older name warns.
        getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(total, partial, group=group)
    return total
