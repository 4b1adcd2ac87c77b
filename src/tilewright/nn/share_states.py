"""Shares in state dicts, where they are DTensors: `torch.distributed.checkpoint` takes plain tensors for replicas."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from tilewright.nn.share_guards import ZeroRedundancyOptimizer, guard
from tilewright.nn.shares import Cut, cut_of, mark, register

State = dict[str, Any]
Convert = Callable[[str, Tensor, Tensor], Tensor]
Position = list[tuple[int, int]]
"""For each cut of a tensor, which share a rank holds, and along which dimension."""


def track(parameter: Tensor, group_name: str, dim: int) -> None:
    """From now on, state dicts, clipping and data parallelism know how the parameter is shared out."""
    register()
    guard()
    _hook_modules()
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
    return on_mesh(torch.atleast_1d(value.detach()), mesh, min(cut.dim, max(value.dim() - 1, 0)))


def to_load(name: str, value: Tensor, parameter: Tensor) -> Tensor:
    """A saved value in the form that the parameter has. It may be a DTensor, this rank's share, or the whole."""
    cut = cut_of(parameter)
    if cut is None:
        return value
    if isinstance(parameter, DTensor):
        return _like_dtensor(name, value, parameter)
    if isinstance(value, DTensor):
        _check_is_own(name, value, [(cut.group.rank(), min(cut.dim, value.dim() - 1))])
        return value.to_local() if parameter.dim() else value.to_local().squeeze(0)
    if value.shape == parameter.shape or cut.dim >= parameter.dim():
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
def _hook_modules() -> None:
    """Have every module convert the shares that it holds. Other entries are untouched.

    Torch's hooks for this belong to one module, and a parameter is never told which modules are tied to it.
    """
    save, load = nn.Module._save_to_state_dict, nn.Module._load_from_state_dict

    @functools.wraps(save)
    def save_shares(self: nn.Module, destination: State, prefix: str, keep_vars: bool) -> None:
        save(self, destination, prefix, keep_vars)
        if not keep_vars:
            _convert_entries(self, destination, prefix, to_save)

    @functools.wraps(load)
    def load_shares(self: nn.Module, state_dict: State, prefix: str, *arguments: Any, **keywords: Any) -> None:
        cuts = {name: cut for name, parameter in self._parameters.items() if (cut := cut_of(parameter))}
        _convert_entries(self, state_dict, prefix, to_load)
        load(self, state_dict, prefix, *arguments, **keywords)
        for name, cut in cuts.items():  # loading may assign or swap them
            mark(getattr(self, name), cut)

    nn.Module._save_to_state_dict = save_shares  # type: ignore[method-assign]
    nn.Module._load_from_state_dict = load_shares  # type: ignore[method-assign]


def _convert_entries(module: nn.Module, state: State, prefix: str, convert: Convert) -> None:
    for name, parameter in module._parameters.items():
        if parameter is not None and cut_of(parameter):
            # Pruning's mask is shared out as its parameter is.
            for key in {prefix + name, prefix + name.replace("_orig", "_mask")}:
                if isinstance(state.get(key), Tensor):
                    state[key] = convert(key, state[key], parameter)


@functools.cache
def _hook_optimisers() -> None:
    """Have optimisers save and load their state for shares as a layer does its parameters. Other state is untouched.

    Torch's hooks for this belong to one optimiser, and a parameter is never told which optimiser takes it.
    """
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


def _converted(optimiser: Optimizer, saved: State, convert: Convert) -> State:
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    if not any(map(cut_of, parameters)):
        return saved
    # Torch pairs the keys with the parameters by their order, and refuses a state that has too few or too many.
    keys, states = [key for group in saved["param_groups"] for key in group["params"]], dict(saved["state"])
    for key, parameter in zip(keys, parameters, strict=False):
        if cut_of(parameter) and states.get(key):
            states[key] = {
                # A scalar, such as the step, is the same on all ranks, unless the share is a scalar too.
                name: convert(name, value, parameter)
                if torch.is_tensor(value) and (value.dim() or not parameter.dim())
                else value
                for name, value in states[key].items()
            }
    return {**saved, "state": states}
