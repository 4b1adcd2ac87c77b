"""Note the launches of one call, so that they can be made again on other tensors of the same form."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.runtime.launch import NO_FACTORS, BoundLaunch, leaves

Tensors = Sequence[Tensor | None]


class _Kernel(NamedTuple):
    """A launch that needs no plan. Here and below, a slot is an index into a call's inputs, then its allocations."""

    bound: BoundLaunch
    words: list[int]
    slots: list[tuple[int, int]]
    """Each word that is an address, and its tensor's slot."""

    def run(self, tensors: Sequence[Any], stream: int) -> None:
        words = self.words
        for at, slot in self.slots:
            words[at] = tensors[slot].data_ptr()
        self.bound(words, 0, NO_FACTORS, stream)


class _Product(NamedTuple):
    program: Callable[..., None]
    slots: list[int | None]
    rows: int
    factors: tuple[float, float]

    def run(self, tensors: Sequence[Any], stream: int) -> None:
        self.program([None if slot is None else tensors[slot] for slot in self.slots], self.rows, self.factors)


class Replay:
    """It holds no tensor, and belongs to the thread that made it."""

    def __init__(
        self, steps: list[_Kernel | _Product], allocations: list[Tensor], result_slot: int, place: torch.device
    ) -> None:
        self._steps = steps
        self._allocations = [(tuple(tensor.shape), tensor.dtype) for tensor in allocations]
        self._result_slot = result_slot
        self._gpu = place.index if place.type == "cuda" else None

    def __call__(self, inputs: Sequence[Any]) -> Tensor:
        if self._gpu is not None and torch._C._cuda_getDevice() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self(inputs)
        stream = 0 if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)
        # Fresh from torch's allocator, which keeps streams and graphs apart.
        new_empty = inputs[0].new_empty
        tensors: list[Tensor] = [*inputs, *[new_empty(*shape, dtype=dtype) for shape, dtype in self._allocations]]
        for step in self._steps:
            step.run(tensors, stream)
        return tensors[self._result_slot]


class Tape:
    """Inside `with`, this thread's launches are noted. Torch's own work is not seen, so the call must do none.

    A tensor is known by its address: it begins where an input does, or else it is one that the call allocated.
    Those are kept alive, so that no address comes twice.
    """

    def __init__(self, inputs: Tensors) -> None:
        given = [(tensor.data_ptr(), slot) for slot, tensor in enumerate(inputs) if tensor is not None]
        self._slots = dict(given)
        self._first_allocated = len(inputs)
        self._allocations: list[Tensor] = []
        self._steps: list[_Kernel | _Product] = []
        self._is_spoilt = len(self._slots) < len(given) or 0 in self._slots

    def __enter__(self) -> Tape:
        this_thread.tape = self
        return self

    def __exit__(self, *exception: object) -> None:
        this_thread.tape = None

    def note_kernel(self, bound: BoundLaunch, arguments: tuple[Any, ...], words: list[int]) -> None:
        """`words` has one for each tensor and `int` of the arguments."""
        given = [leaf for _, leaf in leaves(arguments) if type(leaf) is int or isinstance(leaf, Tensor)]
        slots = [(at, self._slot_of(each)) for at, each in enumerate(given) if isinstance(each, Tensor)]
        self._steps.append(_Kernel(bound, words, slots))

    def note_product(
        self, program: Callable[..., None], buffers: Sequence[Any], rows: int, factors: tuple[float, float]
    ) -> None:
        slots = [None if each is None else self._slot_of(each) for each in buffers]
        self._steps.append(_Product(program, slots, rows, factors))

    def spoil(self) -> None:
        """The call does something that a replay would not."""
        self._is_spoilt = True

    def replay(self, result: Tensor) -> Replay | None:
        """None unless the launches that were noted are all that it takes to make `result`."""
        slot = self._slots.get(result.data_ptr(), -1)
        if self._is_spoilt or slot < self._first_allocated or not _is_whole(result):
            return None
        self._allocations[slot - self._first_allocated] = result  # it may be a view in another shape
        return Replay(self._steps, self._allocations, slot, result.device)

    def _slot_of(self, tensor: Tensor) -> int:
        address = tensor.data_ptr()
        if address not in self._slots:
            if not _is_whole(tensor):
                self.spoil()
            self._slots[address] = self._first_allocated + len(self._allocations)
            self._allocations.append(tensor)
        return self._slots[address]


def _is_whole(tensor: Tensor) -> bool:
    """Whether `new_empty` of its shape would give the same extent of memory."""
    return tensor.dim() > 0 and tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tape: Tape | None = None


this_thread = _Thread()
