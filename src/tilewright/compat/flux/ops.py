"""Flux's ops: a product and a reduce-scatter, and an all-gather and a product."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

import tilewright as tw
from tilewright.compat.common import as_extension, for_all_ranks_rows, refusing_together
from tilewright.compat.flux.arguments import AllGatherOption, ReduceScatterOption, check_extents, check_matrix, spec_of
from tilewright.compat.flux.profiling import ProfilingContext, check_context, report
from tilewright.distributed.channel import OPERATION, CallKey
from tilewright.distributed.groups import state_of
from tilewright.distributed.unfused import REDUCE_SCATTER
from tilewright.ops.checks import check_output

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
        self._spec = spec_of(tp_group, nnodes, n_dim, input_dtype, output_dtype)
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
        """Multiply, and reduce-scatter the result. Every rank must call it.

        `bias` is `[M, N]` and this rank's own: passed on all, it counts W times. With int8 it is `[1, N]`, and only
        that of rank 0 counts. FP8 takes none.
        """
        group, dtype = self._spec.group, self._spec.output_dtype
        with refusing_together(group):
            b, addend = self._right_operand(input, weight), self._addend(input, bias)
            keywords = self._spec.keywords(input, input_scale, weight_scale, output_scale, fast_accum)
        shared = {"M and N": f"{len(input)} and {b.shape[1]}", "output_dtype": str(dtype)}
        with as_extension(input):
            # To count a bias once, callers pass it on one rank alone. The others must then take the same route.
            if not _on_any_rank(group, bool(addend), "GemmRS.forward", shared):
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
        spec = self._spec
        with refusing_together(spec.group):
            check_context(prof_ctx)
            b, _ = self._right_operand(input, weight), self._addend(input, bias)
            keywords = spec.keywords(input, input_scale, weight_scale, output_scale, fast_accum)
        with as_extension(input):
            function = tw.distributed.matmul_reduce_scatter
            tuning = tw.distributed.tune(function, input, b, spec.group, **keywords)
        kind = "InterNode" if spec.nnodes > 1 else "IntraNode"
        meta = f"ReduceScatterMeta(fuse_reduction={self._fuse_reduction:d},comm_kind={kind})"
        report(prof_ctx, tuning, spec, input, has_bias=False, transpose_weight=self._transpose_weight, comm_spec=meta)
        return self.forward(input, weight, bias, input_scale, weight_scale, fast_accum=fast_accum)

    def forward_reduce_scatter(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        weight_scale: Tensor | None = None,
    ) -> Tensor:
        """Run `forward` again. Flux sums the partial results that it left behind, and we keep none."""
        return self.forward(input, weight, bias, input_scale, weight_scale)

    def forward_barrier(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        """No effect, as `forward` itself waits for its peers' results."""

    def zero_buffers(self) -> None:
        """No effect, as no call leaves anything that the next must clear."""

    def _right_operand(self, input: Tensor, weight: Tensor) -> Tensor:
        b = self._spec.right_operand(input, weight, self._transpose_weight)
        m, ranks = len(input), self._spec.group.size()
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
        spec = self._spec
        if bias is None:
            return {}
        if spec.is_fp8:
            raise ValueError("bias is given, but as in Flux a GemmRS of FP8 takes none; add it to the result")
        if spec.is_8_bit:
            vector = spec.bias_vector(input, bias)
            return {"bias": vector} if spec.group.rank() == 0 else {}
        spec.check_like_result(input, len(input), bias=bias)
        return {"c": bias}


def _reduce_scatter(partial: Tensor, group: ProcessGroup) -> Tensor:
    total = partial.new_empty(len(partial) // group.size(), partial.shape[1])
    if total.numel():
        getattr(dist, REDUCE_SCATTER)(total, partial, group=group)
    return total


class AGKernel:
    """Joins the ranks' rows of `input`, and computes `gathered @ weight.T + bias`. No gradient flows through it.

    Args:
        nnodes: It only appears in reports.
        full_m: The most rows that all ranks may have together.
        n_dim: The width of this rank's weight.
        output_dtype: By default `input_dtype`. An 8-bit one needs bf16, fp16 or fp32 here.
        use_pdl: No effect.
    """

    def __init__(
        self,
        tp_group: ProcessGroup,
        nnodes: int,
        full_m: int,
        n_dim: int,
        k_dim: int,
        input_dtype: torch.dtype,
        output_dtype: torch.dtype | None = None,
        use_pdl: bool = False,
    ) -> None:
        check_extents(full_m=full_m, n_dim=n_dim, k_dim=k_dim)
        self._spec = spec_of(tp_group, nnodes, n_dim, input_dtype, output_dtype)
        self._full_m, self._k = full_m, k_dim

    @torch.compiler.disable
    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        output: Tensor | None = None,
        input_scale: Tensor | None = None,
        weight_scale: Tensor | None = None,
        output_scale: Tensor | None = None,
        fast_accum: bool = False,
        transpose_weight: bool = False,
        all_gather_option: AllGatherOption | None = None,
        gathered_input: Tensor | None = None,
    ) -> Tensor:
        """All-gather `input`, and multiply. Every rank must call it.

        `bias` and `output` are `[M, N]`, and `gathered_input` receives all M rows. With 8 bits `bias` is `[1, N]`.
        An int8 `input_scale` travels with its rows; an FP8 one applies to all of them.
        """
        group = self._spec.group
        with refusing_together(group):
            b, keywords = self._translate(input, weight, bias, output, transpose_weight, group.size(), gathered_input)
            keywords |= self._spec.keywords(input, input_scale, weight_scale, output_scale, fast_accum)
        with as_extension(input):
            if self._spec.is_fp8 and input_scale is not None:
                keywords["scale_a"], keywords["scale_b"] = for_all_ranks_rows(input_scale, keywords["scale_b"])
            if gathered_input is None:
                return tw.distributed.all_gather_matmul(input, b, group, **keywords)
            result, gathered = tw.distributed.all_gather_matmul(input, b, group, return_gathered=True, **keywords)
            gathered_input.copy_(gathered)
            return result

    @torch.compiler.disable
    def gemm_only(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        output: Tensor | None = None,
        input_scale: Tensor | None = None,
        weight_scale: Tensor | None = None,
        output_scale: Tensor | None = None,
        fast_accum: bool = False,
        transpose_weight: bool = False,
    ) -> Tensor:
        """The product alone, of an `input` that has all M rows already. It involves no peer."""
        b, keywords = self._translate(input, weight, bias, output, transpose_weight, shards=1)
        keywords |= self._spec.keywords(input, input_scale, weight_scale, output_scale, fast_accum)
        with as_extension(input):
            return tw.matmul(input, b, **keywords)

    def profiling(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        output: Tensor | None = None,
        input_scale: Tensor | None = None,
        weight_scale: Tensor | None = None,
        output_scale: Tensor | None = None,
        fast_accum: bool = False,
        transpose_weight: bool = False,
        all_gather_option: AllGatherOption | None = None,
        gathered_input: Tensor | None = None,
        prof_ctx: ProfilingContext | None = None,
    ) -> Tensor:
        """Check and time each route of this call, keep the best, and return the result of `forward`."""
        group = self._spec.group
        with refusing_together(group):
            check_context(prof_ctx)
            b, keywords = self._translate(input, weight, bias, output, transpose_weight, group.size(), gathered_input)
            keywords |= self._spec.keywords(input, input_scale, weight_scale, output_scale, fast_accum)
        with as_extension(input):
            keywords["return_gathered"] = gathered_input is not None
            tuning = tw.distributed.tune(tw.distributed.all_gather_matmul, input, b, group, **keywords)
        report(prof_ctx, tuning, self._spec, input, has_bias=bias is not None, transpose_weight=transpose_weight)
        arguments = (input, weight, bias, output, input_scale, weight_scale, None, fast_accum, transpose_weight)
        return self.forward(*arguments, gathered_input=gathered_input)

    def _translate(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        output: Tensor | None,
        transpose_weight: bool,
        shards: int,
        gathered_input: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Check a call whose `input` is one of so many `shards`. Returns our `b`, and the addend and `out`."""
        spec = self._spec
        b = spec.right_operand(input, weight, transpose_weight)
        m, k = len(input) * shards, input.shape[1]
        if k != self._k:
            raise ValueError(f"input has {k} columns, and k_dim={self._k}; build an AGKernel for each K")
        if m > self._full_m:
            raise ValueError(f"input makes {m} rows in all, and full_m={self._full_m}; build with a larger full_m")
        spec.check_like_result(input, m, bias=None if spec.is_8_bit else bias, output=output)
        check_matrix("gathered_input", gathered_input, (m, k), spec.input_dtype, input)
        if gathered_input is not None:
            check_output("gathered_input", gathered_input, (m, k))
        addend = {"bias": spec.bias_vector(input, bias)} if spec.is_8_bit else {"c": bias}
        return b, {**addend, "out": output}


def init_flux_shm(tp_group: ProcessGroup) -> None:
    """Set the group up now, or again after a fault. Every rank must call it. Otherwise the first product does so."""
    tw.distributed.configure(tp_group)


def _on_any_rank(group: ProcessGroup, holds: bool, operation: str, shared: dict[str, str]) -> bool:
    """Whether a condition holds anywhere. All ranks raise unless their `operation` and `shared` values are equal."""
    state = state_of(group)
    state.raise_any_fault()
    with state.in_step():
        return any(state.channel.agree(CallKey({OPERATION: operation} | shared), holds))
