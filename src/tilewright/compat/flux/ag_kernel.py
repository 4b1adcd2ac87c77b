"""An all-gather and a product."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.compat.contexts import refusing_together
from tilewright.compat.flux.options import AllGatherOption
from tilewright.compat.flux.products import as_extension, check_extents, check_matrix, product_of
from tilewright.compat.flux.profiling import ProfilingContext, check_context, report
from tilewright.compat.scales import for_all_ranks_rows
from tilewright.ops.checks import check_output

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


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
        self._product = product_of(tp_group, nnodes, n_dim, input_dtype, output_dtype)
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
        """Every rank must call it. `bias` and `output` are `[M, N]`, and `gathered_input` receives all M rows.

        With 8 bits `bias` is `[1, N]`. An int8 `input_scale` travels with its rows; an FP8 one applies to all of them.
        """
        group = self._product.group
        with refusing_together(group):
            b, keywords = self._translate(input, weight, bias, output, transpose_weight, group.size(), gathered_input)
            keywords |= self._product.keywords(input, input_scale, weight_scale, output_scale, fast_accum)
        with as_extension(input):
            if self._product.is_fp8 and input_scale is not None:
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
        keywords |= self._product.keywords(input, input_scale, weight_scale, output_scale, fast_accum)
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
        group = self._product.group
        with refusing_together(group):
            check_context(prof_ctx)
            b, keywords = self._translate(input, weight, bias, output, transpose_weight, group.size(), gathered_input)
            keywords |= self._product.keywords(input, input_scale, weight_scale, output_scale, fast_accum)
        with as_extension(input):
            keywords["return_gathered"] = gathered_input is not None
            tuning = tw.distributed.tune(tw.distributed.all_gather_matmul, input, b, group, **keywords)
        report(prof_ctx, tuning, self._product, input, has_bias=bias is not None, transpose_weight=transpose_weight)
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
        product = self._product
        b = product.right_operand(input, weight, transpose_weight)
        m, k = len(input) * shards, input.shape[1]
        if k != self._k:
            raise ValueError(f"input has {k} columns, and k_dim={self._k}; build an AGKernel for each K")
        if m > self._full_m:
            raise ValueError(f"input makes {m} rows in all, and full_m={self._full_m}; build with a larger full_m")
        product.check_like_result(input, m, bias=None if product.is_8_bit else bias, output=output)
        check_matrix("gathered_input", gathered_input, (m, k), product.input_dtype, input)
        if gathered_input is not None:
            check_output("gathered_input", gathered_input, (m, k))
        addend = {"bias": product.bias_vector(input, bias)} if product.is_8_bit else {"c": bias}
        return b, {**addend, "out": output}
