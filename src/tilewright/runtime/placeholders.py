"""Lower a function of many launches, such as the expert layer, to a list of steps that later calls only have to run.

The function is called once on `Placeholder`s, which have a layout and no memory. They can be viewed, allocated from and
passed to a launch. They are no tensors, so work that a step would not repeat cannot be done on them by mistake.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.spec.quantized import Quantized, assembled, tensors_of

Step = Callable[[list[Any], int], None]
"""Launches, given the tensor in each slot and the stream. Slots hold a call's inputs, and then what it allocates."""


class NeedsTensors(Exception):
    """The call has work for torch, so it cannot be lowered."""


def need_tensors(like: object) -> None:
    """Call this before handing `like` to torch."""
    if isinstance(like, Placeholder):
        raise NeedsTensors


class Placeholder:
    """Stands for a tensor that begins where the one in its `slot` does. Its members are those of `torch.Tensor`."""

    __slots__ = ("_address", "_strides", "builder", "dtype", "shape", "slot")

    def __init__(
        self,
        builder: Builder,
        slot: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        address: int,
    ) -> None:
        self.builder, self.slot, self.shape, self.dtype = builder, slot, tuple(shape), dtype
        self._strides, self._address = tuple(strides), address

    @property
    def device(self) -> torch.device:
        return self.builder.place

    @property
    def mT(self) -> Placeholder:
        shape, strides = self.shape, self._strides
        return self._viewed((*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))

    def data_ptr(self) -> int:
        """Only its alignment is that of the tensor."""
        return self._address

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def is_contiguous(self) -> bool:
        found = zip(self.shape, self._strides, _contiguous_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == usual for size, stride, usual in found)

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> Placeholder:
        return self.builder.allocate(_sizes(shape), dtype or self.dtype)

    def view(self, *shape: Any) -> Placeholder:
        """In another dtype that is no wider, or in a shape that only joins or parts the leading dimensions."""
        if shape and isinstance(shape[0], torch.dtype):
            sizes, strides = self.shape, self._strides
            if (ratio := self.dtype.itemsize // shape[0].itemsize) != 1:
                assert ratio and strides[-1] == 1
                sizes, strides = (*sizes[:-1], sizes[-1] * ratio), (*[each * ratio for each in strides[:-1]], 1)
            return Placeholder(self.builder, self.slot, sizes, strides, shape[0], self._address)
        sizes = _sizes(shape)
        sizes = tuple(self.numel() // -math.prod(sizes) if size == -1 else size for size in sizes)
        assert math.prod(sizes) == self.numel()
        if self.is_contiguous():
            return self._viewed(sizes, _contiguous_strides(sizes))
        leading = [(size, stride) for size, stride in zip(self.shape[:-1], self._strides, strict=False) if size > 1]
        pitch = leading[-1][1] if leading else self.shape[-1]
        evenly = [stride * pitch for stride in _contiguous_strides([size for size, _ in leading])]
        if sizes[-1] != self.shape[-1] or evenly != [stride for _, stride in leading]:
            raise NeedsTensors
        return self._viewed(sizes, (*[stride * pitch for stride in _contiguous_strides(sizes[:-1])], self._strides[-1]))

    def unsqueeze(self, dim: int) -> Placeholder:
        assert dim == 0
        return self._viewed((1, *self.shape), (self.shape[0] * self._strides[0], *self._strides))

    def select(self, dim: int, index: int) -> Placeholder:
        assert dim == index == 0
        return self._viewed(self.shape[1:], self._strides[1:])

    def _viewed(self, shape: Sequence[int], strides: Sequence[int]) -> Placeholder:
        return Placeholder(self.builder, self.slot, shape, strides, self.dtype, self._address)


class _Allocation(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Stage(NamedTuple):
    """A step, with the temporaries that are first used in it and those that are last used in it."""

    allocations: list[_Allocation]
    step: Step
    dropped: list[int]


class Lowered:
    """A lowered function. It holds no tensor, and belongs to the thread that made it."""

    def __init__(
        self, stages: list[_Stage], inputs: int, temporaries: int, results: int | list[int], place: torch.device
    ) -> None:
        self._stages, self._inputs, self._results, self._place = stages, inputs, results, place
        self._unallocated = [None] * temporaries
        self._gpu = place.index if place.type == "cuda" else None

    def __call__(self, inputs: Sequence[Any]) -> Any:
        if self._gpu is not None and torch._C._cuda_getDevice() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self(inputs)
        stream = 0 if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)
        inputs = inputs if len(inputs) == self._inputs else spread(inputs)
        tensors, place, results = [*inputs, *self._unallocated], self._place, self._results
        for allocations, step, dropped in self._stages:
            # Fresh from torch's allocator, which keeps streams and graphs apart.
            for slot, shape, strides, dtype in allocations:
                tensors[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=place)
            step(tensors, stream)
            for slot in dropped:
                tensors[slot] = None
        return tensors[results] if isinstance(results, int) else tuple([tensors[slot] for slot in results])


class Builder:
    """Collects the allocations and the steps of a function that is being lowered."""

    def __init__(self, place: torch.device, inputs: int) -> None:
        self.place, self._inputs = place, inputs
        self._allocations: dict[int, _Allocation] = {}
        self._steps: list[tuple[Step, list[int]]] = []

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Placeholder:
        slot = self._inputs + len(self._allocations)
        allocation = self._allocations[slot] = _Allocation(slot, shape, _contiguous_strides(shape), dtype)
        return Placeholder(self, *allocation, address=0)

    def add(self, step: Step, slots: list[int]) -> None:
        """`slots` are those that the step reads or writes."""
        self._steps.append((step, slots))

    def finish(self, returned: Placeholder | tuple[Placeholder, ...]) -> Lowered:
        results = returned if isinstance(returned, tuple) else (returned,)
        for result in results:  # it is allocated as it is returned, so that it is no view
            assert result.numel() == math.prod(self._allocations[result.slot].shape)
            self._allocations[result.slot] = _Allocation(result.slot, result.shape, result.stride(), result.dtype)
        kept = [result.slot for result in results]
        steps = [*self._steps, (lambda tensors, stream: None, kept)]
        stages = [_Stage([], step, []) for step, _ in steps]
        for slot, allocation in self._allocations.items():
            if users := [stage for stage, (_, slots) in zip(stages, steps, strict=True) if slot in slots]:
                users[0].allocations.append(allocation)
                users[-1].dropped.extend([slot] * (slot not in kept))
        return Lowered(
            stages, self._inputs, len(self._allocations), kept if isinstance(returned, tuple) else kept[0], self.place
        )


def lower(function: Callable[..., Any], tensors: Sequence[Any], settings: Sequence[Any]) -> Lowered | None:
    """`function(*tensors, *settings)`, for all tensors of these layouts; None if torch has a part in it.

    The function returns one new tensor, or a tuple of them.
    """
    builder, slots = (
        Builder(next(each.device for each in tensors if each is not None), len(spread(tensors))),
        itertools.count(),
    )

    def placeholder(given: Any) -> Any:
        if isinstance(given, Quantized):
            return assembled([placeholder(each) for each in tensors_of(given)], given.format, given.transposed)
        slot = next(slots)
        if given is None:
            return None
        return Placeholder(builder, slot, given.shape, given.stride(), given.dtype, given.data_ptr() % 16)

    placeholders = [placeholder(each) for each in tensors]
    try:
        return builder.finish(function(*placeholders, *settings))
    except NeedsTensors:
        return None


def spread(arguments: Sequence[Any]) -> list[Any]:
    """A lowered function's inputs by slot. A `Quantized` has one for each of its fields."""
    return [each for given in arguments for each in (tensors_of(given) if type(given) is Quantized else (given,))]


def _sizes(shape: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(shape[0]) if len(shape) == 1 and not isinstance(shape[0], int) else shape


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
