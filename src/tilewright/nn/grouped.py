"""`tw.nn.GroupedLinear`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright.lowering.grouped_call import clamped_sizes
from tilewright.nn.options import Keywords, check_sizes, describe, keywords_of
from tilewright.nn.projection import held_for_pipelines, is_plain, steps_aside
from tilewright.nn.whole_sums import transformed_linear
from tilewright.ops.bypass import is_transformed
from tilewright.ops.group_bounds import check_values, grouping_of, is_on_device
from tilewright.ops.products import grouped_matmul
from tilewright.spec.call import Grouping, Indices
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
        weight, bias, keywords = self.weight, self.bias, self._matmul_keywords
        if steps_aside(input, {"weight": weight, "bias": bias}, keywords):
            return _group_by_group(input, weight, bias, grouping_of(offs, sizes, weight_indices))
        groups: Keywords = {"sizes": sizes, "weight_indices": weight_indices}
        return held_for_pipelines(grouped_matmul(input, weight.mT, offs, bias=bias, **groups, **keywords))

    def extra_repr(self) -> str:
        sizes = f"num_groups={self.num_groups}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {describe(self._matmul_keywords)}"


def _group_by_group(x: Tensor, weight: Tensor, bias: Tensor | None, grouping: Grouping) -> Tensor:
    """The layer in torch's own operations. The host reads the groups' sizes."""
    bounds, indices = (each.tolist() if isinstance(each, Tensor) else each for each in grouping.vectors)
    indices, are_slabs = range(len(weight)) if indices is None else indices, x.dim() == 3
    if are_slabs:
        bounds = [x.shape[1]] * len(x) if bounds is None else bounds
    fits = len(x) == len(indices) and not grouping.cumulative if are_slabs else x.dim() == 2
    if not fits or bounds is None or len(bounds) != len(indices):
        raise ValueError(
            f"input has shape {list(x.shape)}, which with {grouping.bounds_name}={bounds} is not {len(indices)} "
            "groups; pass [rows, in_features] with one of offs or sizes for each group, or one slab for each"
        )
    if not is_on_device(grouping.bounds):
        check_values(bounds, grouping, "slabs" if are_slabs else "rows", x.shape[-2])
    sizes = clamped_sizes(bounds, grouping.cumulative, x.shape[-2], are_slabs)
    linear = transformed_linear if is_transformed() and is_plain(x) and is_plain(weight) else F.linear

    def multiply(rows: Tensor, index: int, height: int) -> Tensor:
        """Rows in no group are zero."""
        rows, index = (rows, index) if 0 <= index < len(weight) else (rows[:0], 0)
        result = linear(rows, weight[index], None if bias is None else bias[index])
        return F.pad(result, (0, 0, 0, height - len(rows)))

    if are_slabs:
        slabs = zip(x, sizes, indices, strict=True)
        return torch.stack([multiply(slab[:size], index, len(slab)) for slab, size, index in slabs])
    pieces = zip(x.split([*sizes, len(x) - sum(sizes)]), [*indices, -1], strict=True)
    return torch.cat([multiply(rows, index, len(rows)) for rows, index in pieces])
