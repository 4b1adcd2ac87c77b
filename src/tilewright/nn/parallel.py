"""The two linear layers of tensor parallelism."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tilewright.distributed.checks import METHODS
from tilewright.distributed.functions import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from tilewright.distributed.groups import check_group
from tilewright.nn.options import check_sizes, describe, keywords_of
from tilewright.nn.projection import project
from tilewright.ops.checks import check_choice

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Layer = TypeVar("_Layer", bound="_ParallelLinear")
_PART_OF = re.compile(r"(?:parametrizations\.)?(weight|bias)(?:_orig|_g|_v|\.original\d*)?")
"""The names under which torch's pruning, `weight_norm` and parametrisations keep a weight or a bias."""


class _Ranks:
    """A process group cannot be copied, so copies of a layer share this."""

    mesh: DeviceMesh | None = None

    def __init__(self, group: ProcessGroup | DeviceMesh | None) -> None:
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"group is a mesh of {group.ndim} dimensions; pass one of them, such as mesh['tp']")
            self.mesh, group = group, group.get_group()
        members = check_group(group)
        self.group, self.own, self.count = group, members.rank(), members.size()

    @property
    def name(self) -> str:
        """A pickled layer, whose group is the default one, may be read before that exists. torch will name it 0."""
        return check_group(self.group).group_name if dist.is_initialized() else "0"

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
        group: ProcessGroup | DeviceMesh | None = None,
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
        self.weight = self._parameter("weight", torch.empty(shape, device=device, dtype=dtype))
        self.bias = self._parameter("bias", torch.empty(shape[0], device=device, dtype=dtype)) if bias else None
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
        for name, whole in (("weight", weight), ("bias", bias)):
            if whole is not None:
                own = layer._share_of(name, whole.detach()).clone(memory_format=torch.contiguous_format)
                setattr(layer, name, layer._parameter(name, own).requires_grad_(whole.requires_grad))
        return layer

    def reset_parameters(self) -> None:
        """Whether or not the ranks have one seed, their shares must differ, and a bias that all hold must not."""
        bound, weight = self.in_features**-0.5, self.weight
        with torch.no_grad():
            whole = torch.empty(self.out_features, self.in_features, device=weight.device, dtype=weight.dtype)
            weight.copy_(_states().to_load("weight", whole.uniform_(-bound, bound), weight))
            if self.bias is not None:
                self.bias.zero_()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"ranks={self._ranks.count}, sequence_parallel={self.sequence_parallel}, method={self.method!r}, "
            f"{describe(self._matmul_keywords)}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 and DDP put their own parameters in this way, as does `load_state_dict(assign=True)`."""
        if name in ("weight", "bias") and isinstance(value, nn.Parameter):
            self._check_kind(name, value)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark_all()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_all()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._mark_all()
        return self

    def _dim_of(self, name: str) -> int | None:
        """None for a row layer's bias, which every rank holds whole."""
        return self._cut_dim if name == "weight" or self._cut_dim == 0 else None

    def _share_of(self, name: str, whole: Tensor) -> Tensor:
        dim = self._dim_of(name)
        return whole if dim is None else whole.chunk(self._ranks.count, dim)[self._ranks.own]

    def _parameter(self, name: str, own: Tensor) -> nn.Parameter:
        mesh = self._ranks.mesh
        return nn.Parameter(own if mesh is None else _states().on_mesh(own, mesh, self._dim_of(name)))

    def _check_kind(self, name: str, parameter: Tensor) -> None:
        if self._ranks.mesh is not None and not isinstance(parameter, _states().DTensor):
            raise TypeError(
                f"{name} is given a plain parameter, as DDP does, but the layer's group is a mesh, so it holds "
                "DTensors; build it with group=mesh.get_group()"
            )
        if self._ranks.mesh is None and self._ranks.count > 1 and isinstance(parameter, _states().DTensor):
            raise TypeError(
                f"{name} is given a DTensor, as fully_shard does, which would not know that it is one rank's share; "
                "build the layer with group=mesh['tp'], its own dimension of the same mesh"
            )

    def _mark_all(self) -> None:
        """After whatever may have replaced the parameters."""
        for name, parameter in self.named_parameters():
            if part := _PART_OF.fullmatch(name):
                dim = self._dim_of(part[1])
                if self._ranks.mesh is not None or (dim is not None and self._ranks.count > 1):
                    _states().track(parameter, self._ranks.name, dim or 0)

    def _operands(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, as the plain tensors that our products take."""
        weight, bias = self.weight, self.bias
        if self._ranks.mesh is not None:
            return weight.to_local(), None if bias is None else bias.to_local()  # type: ignore[attr-defined]
        return weight.view_as(weight), None if bias is None else bias.view_as(bias)

    def _with_summed_gradient(self, tensor: Tensor) -> Tensor:
        is_tracked = tensor.requires_grad and torch.is_grad_enabled()
        return _SumGradient.apply(tensor, self._ranks.group) if is_tracked else tensor


class ColumnParallelLinear(_ParallelLinear):
    """A linear layer of which each rank holds, and returns, an equal share of the output features.

    Args:
        in_features, out_features: Those of the whole layer.
        group: By default, the default group. Every rank of it calls the layer. With one dimension of a `DeviceMesh`,
            the parameters are DTensors, as FSDP2 needs.
        sequence_parallel: Each rank passes a shard of the sequence, and the layer gathers them. Otherwise all pass the
            same input, and the backward pass sums its gradient.
        sequence_dim: The input's dimension that holds the sequence.
        method, sms, backend: As in `tw.distributed.all_gather_matmul`.
    """

    _cut_dim = 0

    def forward(self, input: Tensor, sequence_length: int | None = None) -> Tensor:
        """`sequence_length` is that of the whole sequence, which is needed only if its shards are unequal."""
        weight, bias = self._operands()
        if not self.sequence_parallel:
            return project(self._with_summed_gradient(input), weight, bias, self._matmul_keywords)
        return all_gather_matmul(
            input,
            weight.mT,
            self._ranks.group,
            gather_dim=self.sequence_dim,
            gathered_size=sequence_length,
            return_gathered=False,
            bias=bias,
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
        weight, bias = self._operands()
        operands, keywords = (input, weight.mT, self._ranks.group), self._matmul_keywords
        if not self.sequence_parallel:
            return matmul_all_reduce(*operands, bias=bias, method=self.method, **keywords)
        bias = None if bias is None else self._with_summed_gradient(bias)
        return matmul_reduce_scatter(
            *operands, scatter_dim=self.sequence_dim, bias=bias, method=self.method, **keywords
        )


def _states() -> Any:
    """It is imported late, as DTensor loads torch's compiler."""
    from tilewright.nn import share_states

    return share_states
