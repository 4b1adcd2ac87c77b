"""One allocation for all of a call's tensors, with guard bands between them, and a copy to compare it with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tilewright.spec.problem import round_up

GUARD_BYTES = 4096
POISON = -1
"""All bits set: a NaN in every float dtype, and not the one that arithmetic makes."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALIGNED_ELEMENTS = 16

Spacing = Literal["tight", "padded", "shifted", "stepped"]


class Layout(NamedTuple):
    order: Literal["row", "column"] = "row"
    spacing: Spacing = "tight"
    """Runs may be `padded` to an aligned pitch, `shifted` off all alignment, or `stepped` over every other element."""

    def __str__(self) -> str:
        return f"{self.spacing} {self.order}s"


class Slot(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout = Layout()
    is_output: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        spacing, dims = self.layout.spacing, list(reversed(range(len(self.shape))))
        if self.layout.order == "column":
            dims[:2] = dims[1::-1]
        strides, reach = [0] * len(dims), 2 if spacing == "stepped" else 1
        for dim in dims:
            strides[dim] = reach
            reach *= self.shape[dim]
            if spacing != "tight":
                reach = round_up(reach + 1, _ALIGNED_ELEMENTS) + (spacing == "shifted")
        return tuple(strides)

    @property
    def first(self) -> int:
        return int(self.layout.spacing == "shifted")

    @property
    def bytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.first + last + 1) * self.dtype.itemsize


class Arena:
    """The soak's allocator. Whatever is no element of a tensor holds poison, so a stray read shows in a result."""

    def __init__(self, slots: Mapping[str, Slot], place: torch.device) -> None:
        self._slots, self._starts, end = slots, {}, GUARD_BYTES
        for name, slot in slots.items():
            self._starts[name] = end
            end += _room(slot) + GUARD_BYTES
        self._memory = torch.full((end - GUARD_BYTES,), POISON, dtype=torch.int8, device=place)
        self._copy = torch.empty_like(self._memory)
        self.tensors = self._views(self._memory)
        self.before = self._views(self._copy)
        """The tensors as they were at `remember`."""

    def remember(self) -> None:
        self._copy.copy_(self._memory)

    def assert_only_outputs_changed(self) -> None:
        """Raise AssertionError if anything but the outputs has changed since `remember`. It poisons the outputs."""
        for name, slot in self._slots.items():
            if slot.is_output:
                poison(self.tensors[name])
                poison(self.before[name])
        if not torch.equal(self._memory.view(torch.int64), self._copy.view(torch.int64)):
            damage = self._describe_damage()
            self._memory.fill_(POISON)
            raise AssertionError(damage)

    def _describe_damage(self) -> str:
        for name, tensor in self.tensors.items():
            if changed := (bits(tensor) != bits(self.before[name])).nonzero()[:1].tolist():
                return f"changed input: element {changed[0]} of {name}"
        strays = (self._memory != self._copy).nonzero()
        first = int(strays[0])
        name = next(name for name, start in self._starts.items() if first < start + _room(self._slots[name]))
        where = (
            f"{first - self._starts[name]:,} bytes from the start of {name}, which spans {self._slots[name].bytes:,}"
        )
        return f"stray write: {len(strays):,} bytes, the first of them {where}"

    def _views(self, memory: Tensor) -> dict[str, Tensor]:
        return {
            name: memory.view(slot.dtype).as_strided(
                slot.shape, slot.strides, self._starts[name] // slot.dtype.itemsize + slot.first
            )
            for name, slot in self._slots.items()
        }


def _room(slot: Slot) -> int:
    """The bytes of a slot and the guard band after it."""
    return round_up(slot.bytes, GUARD_BYTES) + GUARD_BYTES


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.dtype.itemsize])


def poison(tensor: Tensor) -> None:
    bits(tensor).fill_(POISON)
