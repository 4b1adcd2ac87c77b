"""Refuses data parallelism over ranks that hold different shares, which it would take for replicas."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_sharded_data_parallel as fsdp
from torch.nn.modules.module import register_module_module_registration_hook

from tilewright.nn.shares import Share, cut_of

with warnings.catch_warnings():  # of TorchScript, which that package uses in torch 2.11
    warnings.simplefilter("ignore", DeprecationWarning)
    from torch.distributed.optim import ZeroRedundancyOptimizer

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@functools.cache
def guard() -> None:
    """From now on, look at what DDP, FSDP1 and `ZeroRedundancyOptimizer` are given."""
    register_module_module_registration_hook(_check_ddp)
    for name in ("__init__", "add_param_group"):
        setattr(ZeroRedundancyOptimizer, name, _checking_zero(getattr(ZeroRedundancyOptimizer, name)))
    # FSDP1 has no hook between choosing its groups and overwriting the parameters.
    flatten = fsdp._init_param_handle_from_module

    @functools.wraps(flatten)
    def check_and_flatten(state: Any, module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        named = [(name, each) for name, each in module.named_parameters() if each not in state._ignored_params]
        for group in filter(None, (state.process_group, vars(state).get("_inter_node_pg"))):
            _check_replicas("FullyShardedDataParallel", named, group)
        return flatten(state, module, *arguments, **keywords)

    fsdp._init_param_handle_from_module = check_and_flatten


def _check_ddp(parent: nn.Module, _: str, module: nn.Module | None) -> None:
    """DDP takes its module before it overwrites every rank's parameters with those of its first."""
    if not isinstance(parent, nn.parallel.DistributedDataParallel) or module is None:
        return
    named = [(name, each) for name, each in module.named_parameters() if name not in parent.parameters_to_ignore]
    for name, parameter in named:
        if cut_of(parameter) and not isinstance(parameter, Share):
            raise TypeError(
                f"DistributedDataParallel takes no DTensor, and {name} is one, as its layer's group is a mesh; "
                "build it with group=mesh.get_group()"
            )
    _check_replicas("DistributedDataParallel", named, parent.process_group)


def _checking_zero(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def call_and_check(self: Any, *arguments: Any, **keywords: Any) -> None:
        method(self, *arguments, **keywords)
        if hasattr(self, "process_group"):  # its constructor adds the parameters first
            parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            named = [(f"parameter {place}", parameter) for place, parameter in enumerate(parameters)]
            _check_replicas("ZeroRedundancyOptimizer", named, self.process_group)

    return call_and_check


def _check_replicas(wrapper: str, named: Iterable[tuple[str, Tensor]], group: ProcessGroup) -> None:
    for name, parameter in named:
        if cut := cut_of(parameter):
            replicas, holders = map(dist.get_process_group_ranks, (group, cut.group))
            if len(both := sorted({*replicas} & {*holders})) > 1:
                raise ValueError(
                    f"{wrapper} would make {name} the same on ranks {both}, which hold different shares of it; "
                    f"pass a process_group of the ranks that hold the same share, or leave {wrapper} out"
                )
