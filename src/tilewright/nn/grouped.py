"""`tw.nn.GroupedLinear`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tilewright.nn.options import check_sizes, describe, keywords_of
from tilewright.ops.products import grouped_matmul
from tilewright.spec.call import Indices
from tilewright.spec.plan import Grid, Plan


class GroupedLinear(nn.Module):
    """A linear layer for each group of rows, in one `tw.grouped_matmul`.

    `weight` is `[num_groups, out_features, in_features]` and `bias` is `[num_groups, out_features]`. Each group starts
    as a `torch.nn.Linear` does. The keywords after `dtype` are those of `tw.matmul`.

    Example:
        >>> GroupedLinear(3, 8, 6)(torch.randn(10, 8), sizes=[7, 0, 3]).shape
        torch.Size([10, 6])
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sms: int | None = None,
        schedule: str | Grid | Plan = "auto",
        batch_invariant: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_sizes(num_groups=num_groups, in_features=in_features, out_features=out_features)
        self._matmul_keywords = keywords_of(sms, schedule, batch_invariant, backend)
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self.weight = nn.Parameter(torch.empty(num_groups, out_features, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(num_groups, out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.in_features**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(
        self,
        input: Tensor,
        offs: Indices | None = None,
        *,
        sizes: Indices | None = None,
        weight_indices: Indices | None = None,
    ) -> Tensor:
        """`input` is `[rows, in_features]`, sorted by group, or one slab for each group. See `tw.grouped_matmul`."""
        keywords = self._matmul_keywords
        return grouped_matmul(
            input, self.weight.mT, offs, sizes=sizes, weight_indices=weight_indices, bias=self.bias, **keywords
        )

    def extra_repr(self) -> str:
        sizes = f"num_groups={self.num_groups}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {describe(self._matmul_keywords)}"
