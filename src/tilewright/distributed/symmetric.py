"""All that we use of torch's symmetric memory, which is private and still changes."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Mapping(NamedTuple):
    memories: list[Tensor]
    """Each rank's bytes. They are valid only while the owners live."""
    owners: tuple[Any, ...]


def allocate(nbytes: int, place: torch.device) -> Tensor:
    import torch.distributed._symmetric_memory as symm_mem

    with torch.cuda.device(place):
        if (backend := symm_mem.get_backend(place)) != "CUDA":
            raise RuntimeError(f"torch's symmetric memory has the backend {backend}, and CUDA is needed")
        return symm_mem.empty(nbytes, dtype=torch.uint8, device=place)


def connect(own: Tensor, group: ProcessGroup) -> Mapping:
    """Every rank must call it, with as many bytes."""
    import torch.distributed._symmetric_memory as symm_mem

    with torch.cuda.device(own.device):
        with torch.cuda.use_mem_pool(_pool_for_tables(own.device)):
            handle = symm_mem.rendezvous(own, group)
        if handle.buffer_ptrs[handle.rank] != own.data_ptr():
            raise RuntimeError("torch mapped a block of symmetric memory that begins before ours")
        memories = [handle.get_buffer(rank, own.shape, torch.uint8, 0) for rank in range(group.size())]
    return Mapping(memories, (own, handle))


@functools.cache
def _pool_for_tables(place: torch.device) -> torch.cuda.MemPool:
    """A handle allocates tables of addresses, which Inductor would refuse in the pool of a graph that it warms up."""
    with torch.cuda.device(place):
        return torch.cuda.MemPool()
