"""A program: the launches of one call, bound to a device and ready to run on any tensors of the same form."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from tilewright.runtime import compiler, recording, triton_launcher
from tilewright.runtime.devices import has_cuda_bindings
from tilewright.runtime.launch import BoundLaunch, Launch, Recipe, TensorList
from tilewright.spec.problem import Device


def bind(launch: Launch, device: Device, place: torch.device, dependent: bool) -> BoundLaunch:
    if place.type == "cpu":
        return triton_launcher.bind_interpreted(launch)
    compiled = compiler.compile_variant(compiler.variant_of(launch, device))
    with torch.cuda.device(place):
        if device.capability and has_cuda_bindings():
            from tilewright.runtime import cuda_launcher

            if direct := cuda_launcher.bind(launch, compiled, place.index, dependent):
                return direct
        return triton_launcher.bind(launch, compiled, place.index)


def bind_recorded(
    recorder: recording.Recorder, launch: Launch, device: Device, place: torch.device, dependent: bool
) -> BoundLaunch:
    run = bind(recorder.instrument(launch, device), device, place, dependent)

    def call(addresses: Sequence[int], rows: int, factors: tuple[float, float], stream: int) -> None:
        run([*addresses, *recorder.enrol(launch, place, stream), addresses[-1]], rows, factors, stream)

    return call


class Program:
    """It belongs to the thread that made it."""

    def __init__(self, recipe: Recipe, device: Device, place: torch.device) -> None:
        self._launches = [bind(launch, device, place, recipe.dependent) for launch in recipe.launches]
        self._recorded: list[BoundLaunch] = []
        self._recipe, self._device = recipe, device
        self._scratch_bytes = int(recipe.scratch_bytes)
        self._loops = recipe.loops
        self._place = place
        self._gpu = place.index if place.type == "cuda" else None

    def __call__(
        self, tensors: Sequence[torch.Tensor | TensorList | None], rows: int, factors: tuple[float, float]
    ) -> None:
        """`tensors` has the buffers in order, as far as the last one in use, and without the scratch."""
        if self._gpu is not None and torch._C._cuda_getDevice() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self(tensors, rows, factors)
        recorder = recording.active
        launches = self._launches if recorder is None else self._with_records(recorder)
        stream = 0 if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)
        # Fresh from torch's allocator, which keeps streams and graphs apart.
        scratch = self.allocate_scratch() if self._scratch_bytes else None
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, scratch)]
        for shifted in self._shifts(addresses) if self._loops else (addresses,):
            for launch in launches:
                launch(shifted, rows, factors, stream)

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A new tensor on its device. On the current GPU this skips the dispatcher, as Inductor's code does."""
        if self._gpu is not None and torch._C._cuda_getDevice() == self._gpu:
            return _empty_strided_cuda(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._place)

    def allocate_scratch(self) -> torch.Tensor:
        return self.allocate((self._scratch_bytes,), (1,), torch.uint8)

    def _with_records(self, recorder: recording.Recorder) -> list[BoundLaunch]:
        if not self._recorded:
            where = (self._device, self._place, self._recipe.dependent)
            self._recorded = [bind_recorded(recorder, launch, *where) for launch in self._recipe.launches]
        return self._recorded

    def _shifts(self, addresses: list[int]) -> Iterator[list[int]]:
        for indices in itertools.product(*(range(loop.size) for loop in self._loops)):
            steps = list(zip(indices, self._loops, strict=True))
            yield [
                address + sum(index * loop.strides[buffer] for index, loop in steps if buffer < len(loop.strides))
                for buffer, address in enumerate(addresses)
            ]
