"""Parameters of which each rank holds a share, and their gradients.

A share is no DTensor, as those cannot join plain parameters in a `foreach` optimiser or in `clip_grad_norm_`, nor go
under DDP. It computes as a plain tensor, but for the few reductions by which all ranks must come to one decision.

This module loads torch's compiler, so the layers import it when the first is built.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim.optimizer import _foreach_supported_types as _foreach_parameters
from torch.utils._foreach_utils import _foreach_supported_types as _foreach_gradients

from tilewright.ops.bypass import PLAIN_TYPES

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Cut(NamedTuple):
    """How a tensor is shared out. It names the group, which can be neither copied nor pickled."""

    group_name: Any
    dim: int

    @property
    def group(self) -> ProcessGroup:
        return dist.distributed_c10d._resolve_process_group(self.group_name)


def cut_of(tensor: object) -> Cut | None:
    return getattr(tensor, "_tilewright_cut", None)


def mark(tensor: Tensor, cut: Cut) -> None:
    """In place, so that optimisers and tied layers keep their parameter. A DTensor keeps its class."""
    vars(tensor)["_tilewright_cut"] = cut
    if type(tensor) is nn.Parameter:
        tensor.__class__ = Share


class Share(nn.Parameter):
    """This rank's share of a parameter."""

    _tilewright_cut: Cut

    @property
    @torch.compiler.disable
    def grad(self) -> Tensor | None:
        # Autograd, DDP and users all put plain tensors here, so it is marked as it is read.
        grad = self._grad
        if type(grad) is Tensor:
            grad.__class__ = ShareGradient
            mark(grad, self._tilewright_cut)
        return grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        self._grad = grad

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Share:
        copy = super().__deepcopy__(memo)
        mark(copy, self._tilewright_cut)
        return copy


class ShareGradient(Tensor):
    """The gradient of a `Share`. What is computed from it is a plain tensor, and so is a copy."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _OVER_ALL_SHARES.get(func, func)(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


@functools.cache
def register() -> None:
    """Keep our kernels and torch's `foreach` ones for models with shares, and follow parameters made from them."""
    PLAIN_TYPES.append(Share)
    _foreach_parameters.append(Share)
    _foreach_gradients.append(ShareGradient)
    register_module_module_registration_hook(_mark_originals)
    new = nn.Parameter.__new__

    @functools.wraps(new)
    def new_parameter(cls: type[nn.Parameter], data: Any = None, requires_grad: bool = True) -> nn.Parameter:
        # Torch takes a subclass only if `detach` keeps it, and a detached share must not pass for a parameter.
        if not isinstance(data, Share):
            return new(cls, data, requires_grad)
        parameter = new(cls, data.detach(), requires_grad)
        mark(parameter, data._tilewright_cut)
        return parameter

    nn.Parameter.__new__ = staticmethod(new_parameter)  # type: ignore[assignment]


def _mark_originals(_: nn.Module, __: str, module: nn.Module | None) -> None:
    """What a parametrisation keeps beside a share, such as `weight_norm`'s magnitudes, differs among the ranks too."""
    if isinstance(module, ParametrizationList):
        originals = list(module.parameters(recurse=False))
        if cut := next(filter(None, map(cut_of, originals)), None):
            for original in originals:
                mark(original, cut)


def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, *arguments: Any, **keywords: Any) -> Tensor:
    norm = torch.linalg.vector_norm(x, ord, dim, *arguments, **keywords)
    if dim is None:
        _join_norms([x], [norm], ord)
    return norm


def _foreach_norm(tensors: Sequence[Tensor], ord: float = 2, *arguments: Any, **keywords: Any) -> Sequence[Tensor]:
    norms = torch._foreach_norm(list(tensors), ord, *arguments, **keywords)
    _join_norms(tensors, norms, ord)
    return norms


def _join_norms(tensors: Sequence[Tensor], norms: Sequence[Tensor], ord: float) -> None:
    """Replace each share's norm with that of the whole gradient, which has the same bits on every rank."""
    for group, places in _by_group(tensors).items():
        own = torch.stack([norms[place] for place in places])
        gathered = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(gathered, own, group)
        # The "norm" of order 0 is a count.
        wholes = torch.linalg.vector_norm(torch.stack(gathered), ord or 1, dim=0)
        torch._foreach_copy_([norms[place] for place in places], wholes.unbind())


def _check_and_unscale(grads: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """If one share has overflowed, every rank's `GradScaler` must skip the step."""
    torch._amp_foreach_non_finite_check_and_unscale_(list(grads), found_inf, inv_scale)
    for group in _by_group(grads):
        dist.all_reduce(found_inf, dist.ReduceOp.MAX, group)


def _by_group(tensors: Sequence[Tensor]) -> dict[ProcessGroup, list[int]]:
    """Where each group's shares are among the tensors."""
    places: dict[ProcessGroup, list[int]] = {}
    for place, tensor in enumerate(tensors):
        if cut := cut_of(tensor):
            places.setdefault(cut.group, []).append(place)
    return places


_OVER_ALL_SHARES: dict[Any, Callable[..., Any]] = {
    torch.linalg.vector_norm: _vector_norm,
    torch._foreach_norm: _foreach_norm,
    torch._amp_foreach_non_finite_check_and_unscale_: _check_and_unscale,
}
"""What `clip_grad_norm_` and `GradScaler` call."""
