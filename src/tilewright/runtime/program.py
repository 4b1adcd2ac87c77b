"""A program: the launches of one call, bound to a device and ready to run on any tensors of the same form."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from tilewright.runtime import cache, compiler, recording, triton_launcher
from tilewright.runtime.compiler import Variant
from tilewright.runtime.devices import has_cuda_bindings
from tilewright.runtime.launch import BoundLaunch, Launch, Recipe, TensorList
from tilewright.spec.problem import Device


class _Deferred:
    """A launch that was bound while its kernel was still compiling."""

    def __init__(self, finish: Callable[[], BoundLaunch]) -> None:
        self.finished = functools.cache(finish)

    def __call__(self, addresses: Sequence[int], rows: int, factors: tuple[float, float], stream: int) -> None:
        self.finished()(addresses, rows, factors, stream)


class _OwnThread(threading.local):
    def __init__(self) -> None:
        self.collected: dict[Variant, None] | None = None
        self.deferred: list[_Deferred] | None = None


_own = _OwnThread()


@contextlib.contextmanager
def collecting() -> Iterator[dict[Variant, None]]:
    """A block in which binding a launch only names its kernel. Nothing that is bound in it can run, or is kept."""
    _own.collected = {}
    try:
        with cache.set_aside():
            yield _own.collected
    finally:
        _own.collected = None


@contextlib.contextmanager
def side_by_side() -> Iterator[None]:
    """A block whose kernels compile together. The outermost one waits for them as it ends."""
    if _own.deferred is not None:
        yield
        return
    deferred = _own.deferred = []
    try:
        yield
    finally:
        _own.deferred = None
    for each in deferred:
        each.finished()


def bind(launch: Launch, device: Device, place: torch.device, dependent: bool) -> BoundLaunch:
    if _own.collected is not None:
        _own.collected[compiler.variant_of(launch, device)] = None
        return _unbound
    if place.type == "cpu":
        return triton_launcher.bind_interpreted(launch)
    variant = compiler.variant_of(launch, device)
    if _own.deferred is None or compiler.is_loaded(variant):
        return _bind_compiled(launch, variant, device, place, dependent)
    compiler.begin_compiling(variant)
    _own.deferred.append(_Deferred(functools.partial(_bind_compiled, launch, variant, device, place, dependent)))
    return _own.deferred[-1]


def _unbound(*arguments: object) -> None:
    raise AssertionError("a launch that was only collected cannot run")


def _bind_compiled(
    launch: Launch, variant: Variant, device: Device, place: torch.device, dependent: bool
) -> BoundLaunch:
    compiled = compiler.compile_variant(variant)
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
        with side_by_side() if len(recipe.launches) > 1 else contextlib.nullcontext():
            self._launches = [bind(launch, device, place, recipe.dependent) for launch in recipe.launches]
        if _own.deferred is None:
            self._launches = [each.finished() if isinstance(each, _Deferred) else each for each in self._launches]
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
