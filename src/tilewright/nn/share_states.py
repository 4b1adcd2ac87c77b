"""Shares in state dicts, where they are DTensors: `torch.distributed.checkpoint` takes plain tensors for replicas."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from tilewright.nn.shares import Cut, cut_of, mark, register

State = dict[str, Any]
Position = list[tuple[int, int]]
"""For each cut of a tensor, which share a rank holds, and along which dimension."""


def track(parameter: Tensor, group_name: str, dim: int) -> None:
    """From now on, optimisers, clipping and DDP know how the parameter is shared out."""
    register()
    _hook_optimisers()
    mark(parameter, Cut(group_name, dim))


def on_mesh(own: Tensor, mesh: DeviceMesh, dim: int | None) -> DTensor:
    """Equal shares along `dim`, or with None a tensor that every rank holds whole."""
    return DTensor.from_local(own, mesh, [Replicate() if dim is None else Shard(dim)])


def to_save(name: str, value: Tensor, parameter: Tensor) -> Tensor:
    """A parameter's value, or an optimiser's state for it, as a DTensor on the same memory."""
    cut = cut_of(parameter)
    if cut is None or isinstance(value, DTensor) or not dist.is_initialized():
        return value
    mesh = DeviceMesh.from_group(cut.group, "cpu" if value.is_meta else value.device.type)
    # A state of another shape, such as Adafactor's, also differs among the ranks.
    return on_mesh(value.detach(), mesh, min(cut.dim, value.dim() - 1))


def to_load(name: str, value: Tensor, parameter: Tensor) -> Tensor:
    """A saved value in the form that the parameter has. It may be a DTensor, this rank's share, or the whole."""
    cut = cut_of(parameter)
    if cut is None:
        return value
    if isinstance(parameter, DTensor):
        return _like_dtensor(name, value, parameter)
    if isinstance(value, DTensor):
        _check_is_own(name, value, [(cut.group.rank(), min(cut.dim, value.dim() - 1))])
        return value.to_local()
    if value.shape == parameter.shape:
        return value
    group, whole = cut.group, list(parameter.shape)
    whole[cut.dim] *= group.size()
    return value.chunk(group.size(), cut.dim)[group.rank()].clone() if list(value.shape) == whole else value


def _like_dtensor(name: str, value: Tensor, parameter: DTensor) -> Tensor:
    mesh, placements = parameter.device_mesh, parameter.placements
    if value.shape == parameter.shape and not isinstance(value, DTensor):
        return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)
    own = value.to_local() if isinstance(value, DTensor) else value
    if own.shape != parameter.to_local().shape:
        return value
    if isinstance(value, DTensor):  # FSDP2's own mesh may be all that it has
        _check_is_own(name, value, _position_of(parameter, value.device_mesh.ndim))
    return DTensor.from_local(own, mesh, placements, shape=parameter.shape, stride=parameter.stride())


def _position_of(tensor: DTensor, mesh_dims: int | None = None) -> Position:
    pairs = list(zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=True))[:mesh_dims]
    return [(index, placement.dim) for index, placement in pairs if hasattr(placement, "dim")]


def _check_is_own(name: str, value: DTensor, own: Position) -> None:
    """A DTensor from `torch.save` holds only the share of the rank that saved it."""
    if (found := _position_of(value)) != own:
        raise ValueError(
            f"{name} holds {_describe(found)}, and this rank needs {_describe(own)}; load the file that this rank "
            "saved, or use torch.distributed.checkpoint"
        )


def _describe(position: Position) -> str:
    return " of ".join(f"share {index} along dimension {dim}" for index, dim in position) or "the whole tensor"


@functools.cache
def _hook_optimisers() -> None:
    """Have optimisers save and load their state for shares as a layer does its parameters. Other state is untouched.

    Torch's hooks for this belong to one optimiser, and a parameter is never told which optimiser takes it.
    """
    with warnings.catch_warnings():  # of TorchScript, which that package uses in torch 2.11
        warnings.simplefilter("ignore", DeprecationWarning)
        from torch.distributed.optim import ZeroRedundancyOptimizer

    save = Optimizer.state_dict

    @functools.wraps(save)
    def state_dict(self: Optimizer) -> State:
        return _converted(self, save(self), to_save)

    Optimizer.state_dict = state_dict  # type: ignore[method-assign]
    # The second fills an inner optimiser's state by itself.
    for kind in (Optimizer, ZeroRedundancyOptimizer):
        kind.load_state_dict = _converting_first(kind.load_state_dict)  # type: ignore[method-assign, assignment]


def _converting_first(load: Callable[[Any, State], None]) -> Callable[[Any, State], None]:
    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: State) -> None:
        load(self, _converted(self, state_dict, to_load))

    return load_state_dict


def _converted(optimiser: Optimizer, saved: State, convert: Callable[[str, Tensor, Tensor], Tensor]) -> State:
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    if not any(map(cut_of, parameters)):
        return saved
    # Torch pairs the keys with the parameters by their order, and refuses a state that has too few or too many.
    keys, states = [key for group in saved["param_groups"] for key in group["params"]], dict(saved["state"])
    for key, parameter in zip(keys, parameters, strict=False):
        if cut_of(parameter) and states.get(key):
            states[key] = {
                name: convert(name, value, parameter) if torch.is_tensor(value) and value.dim() else value
                for name, value in states[key].items()
            }
    return {**saved, "state": states}
