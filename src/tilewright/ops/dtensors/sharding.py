"""How a function of DTensors is run on each rank's shards.

Each dimension of each argument has a letter, as in `einsum`. Along each dimension of the mesh one letter is shared
out, or none. Then everything follows: an argument without that letter is replicated and has a partial gradient, and a
result without it is a partial sum.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright.runtime.budgets import of_process

ANY = "."
"""The letter of a dimension that is never shared out, and whose size is not compared."""


def is_dtensor(argument: object) -> bool:
    return type(argument).__name__ == "DTensor"


def holds_dtensor(*arguments: object) -> bool:
    for each in arguments:  # noqa: SIM110  (plain calls pass here, and a generator takes twice as long)
        if type(each).__name__ == "DTensor":
            return True
    return False


def leading_letters(count: int) -> str:
    """The letters of batch dimensions, which line up from the right."""
    return "".join(chr(ord("α") + each) for each in reversed(range(count)))


def broadcast(tensor: Any, letters: str) -> str:
    """The letters of a tensor that broadcasts to dimensions with these."""
    shape = getattr(tensor, "shape", ())
    own = letters.rjust(len(shape), ANY)[max(len(letters) - len(shape), 0) :]
    return "".join(ANY if size == 1 else letter for size, letter in zip(shape, own, strict=True))


class Sharding:
    """One call's choice of letters.

    Args:
        arguments: By name, a DTensor or None, with its letters. The first that is sharded along a dimension of the mesh
            keeps its placement there, so weights come first. A capital stands for two entries of each of its letter's.
        whole: The letters that must not be shared out.
        even: Those that may be only in equal shards.
    """

    def __init__(self, arguments: Mapping[str, tuple[Any, str]], whole: str = "", even: str = "") -> None:
        from torch.distributed.tensor import Shard

        self._arguments = {name: pair for name, pair in arguments.items() if pair[0] is not None}
        self._mesh, self._sizes = _mesh_of(self._arguments), _sizes_of(self._arguments)
        self._chosen: list[str | None] = []
        for mesh_dim in range(self._mesh.ndim):
            placed = [(tensor.placements[mesh_dim], letters) for tensor, letters in self._arguments.values()]
            offered = [letters[placement.dim].lower() for placement, letters in placed if type(placement) is Shard]
            ranks = self._mesh.size(mesh_dim)
            possible = [
                letter
                for letter in offered
                if letter not in whole + ANY
                and (letter not in even or self._sizes[letter] % (self.ranks_along(letter) * ranks) == 0)
            ]
            self._chosen.append(possible[0] if possible else None)

    def ranks_along(self, letters: str) -> int:
        """Among how many ranks these letters are shared out."""
        return math.prod([self._mesh.size(dim) for dim in self._mesh_dims(letters)])

    def position_along(self, letters: str) -> int:
        """This rank's place among those."""
        position = 0
        for dim in self._mesh_dims(letters):
            position = position * self._mesh.size(dim) + self._mesh.get_local_rank(dim)
        return position

    def local(self, name: str) -> Any:
        """This rank's part of an argument, after any redistribution."""
        from torch.distributed.tensor import Partial, Replicate

        if name not in self._arguments:
            return None
        tensor, letters = self._arguments[name]
        placements = self._placements(letters, Replicate())
        if tuple(tensor.placements) != placements:
            tensor = tensor.redistribute(placements=placements)
        return tensor.to_local(grad_placements=self._placements(letters, Partial()))

    def once(self, addend: Tensor | None, letters: str) -> Tensor | None:
        """An addend that a sum over the ranks along these letters counts once. Every rank keeps it in its graph."""
        if addend is None or self.position_along(letters) == 0:
            return addend
        return torch.where(addend.new_zeros((), dtype=torch.bool), addend, 0)  # an infinity times 0 would be NaN

    def result(self, local: Tensor, letters: str) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial

        shape = [
            self._sizes[letter] if letter in self._chosen else size
            for size, letter in zip(local.shape, letters, strict=True)
        ]
        strides = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
        placements = self._placements(letters, Partial())
        return DTensor.from_local(local, self._mesh, placements, shape=torch.Size(shape), stride=strides)

    def check_sum(self, letters: str, batch_invariant: bool) -> None:
        """Refuse invariant bits for a sum over more than two ranks, whose order may follow the size of the message."""
        limits = of_process.get(self._mesh.device_type)
        is_invariant = batch_invariant is True or (limits is not None and limits.batch_invariant)
        if is_invariant and (ranks := self.ranks_along(letters)) > 2:
            raise ValueError(
                f"batch_invariant=True cannot hold for a sum over {ranks} ranks, whose order is the backend's; "
                "leave it unset, here and in tw.enable, or do not shard a dimension that is summed"
            )

    def _mesh_dims(self, letters: str) -> list[int]:
        return [dim for dim, letter in enumerate(self._chosen) if letter is not None and letter in letters]

    def _placements(self, letters: str, otherwise: Any) -> tuple[Any, ...]:
        """The placements of a tensor with these letters. `otherwise` is for a shared-out letter that it lacks."""
        from torch.distributed.tensor import Replicate, Shard

        own = letters.lower()
        return tuple(
            [Replicate() if c is None else Shard(own.index(c)) if c in own else otherwise for c in self._chosen]
        )


def _mesh_of(arguments: Mapping[str, tuple[Any, str]]) -> Any:
    lead = [name for name, (tensor, _) in arguments.items() if is_dtensor(tensor)][0]  # noqa: RUF015
    mesh = arguments[lead][0].device_mesh
    for name, (tensor, _) in arguments.items():
        if not is_dtensor(tensor):
            raise TypeError(
                f"{name} has type {type(tensor).__name__}, and {lead} is a DTensor; pass a DTensor for both, as "
                "DTensor.from_local makes, or call to_local() on both"
            )
        if tensor.device_mesh != mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh} and {lead} is on {mesh}; put them on one mesh")
    return mesh


def _sizes_of(arguments: Mapping[str, tuple[Any, str]]) -> dict[str, int]:
    """The whole size of each letter. They are compared here, as shards of unequal wholes may be equal on some ranks."""
    sizes: dict[str, int] = {}
    owners: dict[str, str] = {}
    for name, (tensor, letters) in arguments.items():
        if tensor.dim() != len(letters):
            raise ValueError(f"{name} has shape {list(tensor.shape)}; pass one with {len(letters)} dimensions")
        for size, letter in zip(tensor.shape, letters, strict=True):
            own, factor = letter.lower(), 2 if letter.isupper() else 1
            if letter != ANY and own not in sizes:
                sizes[own], owners[own] = size // factor, name
            if letter != ANY and size != factor * sizes[own]:
                other = list(arguments[owners[own]][0].shape)
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)} and {owners[own]} has shape {other}; pass {name} with "
                    f"{factor * sizes[own]} in place of {size}"
                )
    return sizes
