"""Launch a kernel that needs no plan, straight from its arguments."""

from __future__ import annotations

import threading
from typing import Any

import torch

from tilewright.runtime import recording
from tilewright.runtime.devices import device_of
from tilewright.runtime.launch import NO_FACTORS, BoundLaunch, Launch, Pointer, Word
from tilewright.runtime.program import bind, bind_recorded
from tilewright.runtime.tape import this_thread
from tilewright.spec.problem import TMA_ALIGNMENT, Device

_MOST_FORMS = 1024


class _ThreadCache(threading.local):
    def __init__(self) -> None:
        self.bound: dict[Any, BoundLaunch] = {}


_cache = _ThreadCache()


def launch(kernel: Any, ctas: int, threads: int, arguments: tuple[Any, ...], dependent: bool) -> None:
    """Run a Triton kernel on the current stream of the first argument's device.

    Arguments are tensors, `int`s, and whatever a `Launch` holds. An `int` has 64 bits and may change freely. Of a
    tensor, only its dtype and whether it is 16-byte aligned are compiled in. With `dependent` the kernel may start
    early, so it must call `pdl_wait`. The last argument, and no other, is a `Constant`.
    """
    place = arguments[0].device
    if place.type == "cuda" and torch._C._cuda_getDevice() != place.index:
        with torch.cuda.device(place):
            return launch(kernel, ctas, threads, arguments, dependent)
    words: list[int] = []
    recorder = recording.active
    form = (id(kernel), ctas, threads, dependent, place, recorder, _form(arguments, words))
    bound = _cache.bound.get(form)
    if bound is None:
        if len(_cache.bound) >= _MOST_FORMS:
            del _cache.bound[next(iter(_cache.bound))]
        device = device_of(place)
        binding = (describe(kernel, ctas, threads, arguments, device), device, place, dependent)
        bound = _cache.bound[form] = bind(*binding) if recorder is None else bind_recorded(recorder, *binding)
    if tape := this_thread.tape:
        if recorder is None:
            tape.note_kernel(bound, arguments, words)
        else:  # another thread has just begun a trace
            tape.spoil()
    bound(words, 0, NO_FACTORS, torch._C._cuda_getCurrentRawStream(place.index) if place.type == "cuda" else 0)


def describe(kernel: Any, ctas: int, threads: int, arguments: tuple[Any, ...], device: Device) -> Launch:
    """The launch with its addresses and integers left open. Meta tensors will do."""
    count = 0

    def opened(argument: Any) -> Any:
        nonlocal count
        if isinstance(argument, tuple):
            parts = [opened(part) for part in argument]
            return argument._make(parts) if hasattr(argument, "_make") else tuple(parts)
        if type(argument) is not int and not isinstance(argument, torch.Tensor):
            return argument
        count += 1
        if isinstance(argument, int):
            return Word(count - 1)
        aligned = argument.data_ptr() % TMA_ALIGNMENT == 0
        return Pointer(count - 1, 0, argument.dtype, TMA_ALIGNMENT if aligned else argument.dtype.itemsize)

    return Launch(kernel, ctas, opened(arguments), {"num_warps": max(threads // device.warp_size, 1)})


def _form(arguments: tuple[Any, ...], words: list[int]) -> tuple[Any, ...]:
    """What a bound launch depends on. The rest is appended to `words`, in the order in which `describe` numbers it."""
    form: list[Any] = []
    for argument in arguments:
        if type(argument) is int:
            words.append(argument)
            form.append(int)
        elif isinstance(argument, torch.Tensor):
            words.append(argument.data_ptr())
            form.append((argument.dtype, words[-1] % TMA_ALIGNMENT == 0))
        else:
            form.append(_form(argument, words) if isinstance(argument, tuple) else argument)
    return tuple(form)
