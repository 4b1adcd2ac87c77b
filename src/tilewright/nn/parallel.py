"""The two linear layers of tensor parallelism."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tilewright.distributed.checks import METHODS
from tilewright.distributed.functions import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from tilewright.distributed.groups import check_group
from tilewright.nn.options import check_sizes, describe, keywords_of
from tilewright.nn.projection import project
from tilewright.ops.checks import check_choice

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Layer = TypeVar("_Layer", bound="_ParallelLinear")


class _Ranks:
    """A process group cannot be copied, so copies of a layer share this."""

    def __init__(self, group: ProcessGroup | None) -> None:
        members = check_group(group)
        self.group, self.own, self.count = group, members.rank(), members.size()

    def __deepcopy__(self, memo: dict[int, Any]) -> _Ranks:
        return self


class _SumGradient(torch.autograd.Function):
    """For a tensor that all ranks hold, and of whose gradient each computes a part."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("a parallel linear layer has no second derivative; leave create_graph unset")
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None


class _ParallelLinear(nn.Module):
    _cut_dim: ClassVar[int]
    """The dimension of the whole `[out_features, in_features]` weight that the ranks share out."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        group: ProcessGroup | None = None,
        sequence_parallel: bool = False,
        sequence_dim: int = -2,
        method: str = "auto",
        sms: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_sizes(in_features=in_features, out_features=out_features)
        check_choice("method", method, METHODS)
        self._matmul_keywords, self._ranks = keywords_of(sms, backend=backend), _Ranks(group)
        self.in_features, self.out_features = in_features, out_features
        self.sequence_parallel, self.sequence_dim, self.method = sequence_parallel, sequence_dim, method

        shape = [out_features, in_features]
        shape[self._cut_dim], spare = divmod(shape[self._cut_dim], self._ranks.count)
        if spare:
            name = ("out_features", "in_features")[self._cut_dim]
            raise ValueError(
                f"{name}={getattr(self, name)} cannot be shared equally among {self._ranks.count} ranks; "
                f"pad it to a multiple of {self._ranks.count}"
            )
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(shape[0])) if bias else None
        self.reset_parameters()

    @classmethod
    def from_linear(cls: type[_Layer], linear: nn.Linear, **keywords: Any) -> _Layer:
        """With a copy of this rank's share of `linear`, which must be the same on every rank.

        The keywords are the constructor's, from `group` on.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear has type {type(linear).__name__}; pass a torch.nn.Linear")
        weight, bias = linear.weight, linear.bias
        layer = cls(linear.in_features, linear.out_features, bias is not None, "meta", weight.dtype, **keywords)
        layer.weight = _copy_of(layer._share_of(weight), weight.requires_grad)
        if bias is not None:
            layer.bias = _copy_of(layer._share_of(bias) if cls._cut_dim == 0 else bias, bias.requires_grad)
        return layer

    def reset_parameters(self) -> None:
        """Whether or not the ranks have one seed, their shares must differ, and a bias that all hold must not."""
        bound = self.in_features**-0.5
        with torch.no_grad():
            whole = self.weight.new_empty(self.out_features, self.in_features).uniform_(-bound, bound)
            self.weight.copy_(self._share_of(whole))
            if self.bias is not None:
                self.bias.zero_()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"ranks={self._ranks.count}, sequence_parallel={self.sequence_parallel}, method={self.method!r}, "
            f"{describe(self._matmul_keywords)}"
        )

    def _share_of(self, whole: Tensor) -> Tensor:
        return whole.chunk(self._ranks.count, self._cut_dim)[self._ranks.own]

    def _with_summed_gradient(self, tensor: Tensor) -> Tensor:
        is_tracked = tensor.requires_grad and torch.is_grad_enabled()
        return _SumGradient.apply(tensor, self._ranks.group) if is_tracked else tensor


class ColumnParallelLinear(_ParallelLinear):
    """A linear layer of which each rank holds, and returns, an equal share of the output features.

    Args:
        in_features, out_features: Those of the whole layer.
        group: By default, the default group. Every rank of it calls the layer.
        sequence_parallel: Each rank passes a shard of the sequence, and the layer gathers them. Otherwise all pass the
            same input, and the backward pass sums its gradient.
        sequence_dim: The input's dimension that holds the sequence.
        method, sms, backend: As in `tw.distributed.all_gather_matmul`.
    """

    _cut_dim = 0

    def forward(self, input: Tensor, sequence_length: int | None = None) -> Tensor:
        """`sequence_length` is that of the whole sequence, which is needed only if its shards are unequal."""
        if not self.sequence_parallel:
            return project(self._with_summed_gradient(input), self.weight, self.bias, self._matmul_keywords)
        return all_gather_matmul(
            input,
            self.weight.mT,
            self._ranks.group,
            gather_dim=self.sequence_dim,
            gathered_size=sequence_length,
            return_gathered=False,
            bias=self.bias,
            method=self.method,
            **self._matmul_keywords,
        )


class RowParallelLinear(_ParallelLinear):
    """A linear layer of which each rank holds, and is passed, an equal share of the input features.

    Every rank holds the whole bias, and gets its whole gradient. The arguments are those of `ColumnParallelLinear`.
    With `sequence_parallel`, each rank gets a shard of the result's sequence, and otherwise all of the result.
    """

    _cut_dim = 1

    def forward(self, input: Tensor) -> Tensor:
        operands, keywords = (input, self.weight.mT, self._ranks.group), self._matmul_keywords
        if not self.sequence_parallel:
            return matmul_all_reduce(*operands, bias=self.bias, method=self.method, **keywords)
        bias = None if self.bias is None else self._with_summed_gradient(self.bias)
        return matmul_reduce_scatter(
            *operands, scatter_dim=self.sequence_dim, bias=bias, method=self.method, **keywords
        )


def _copy_of(tensor: Tensor, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format), requires_grad)
