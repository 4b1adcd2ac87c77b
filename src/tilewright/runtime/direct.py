"""Launch a kernel that needs no plan, straight from its arguments."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.runtime import cache, recording
from tilewright.runtime.devices import device_of
from tilewright.runtime.launch import NO_FACTORS, BoundLaunch, Launch, Pointer, Word, leaves
from tilewright.runtime.placeholders import Placeholder
from tilewright.runtime.program import bind, bind_recorded
from tilewright.spec.problem import TMA_ALIGNMENT, Device

_TENSORS = (torch.Tensor, Placeholder)


def launch(kernel: Any, ctas: int, threads: int, arguments: tuple[Any, ...], dependent: bool, **options: Any) -> None:
    """Run a Triton kernel on the current stream of the first argument's device; or on placeholders, add that step.

    Arguments are tensors, `int`s, and whatever a `Launch` holds. An `int` has 64 bits and may change freely. Of a
    tensor, only its dtype and whether it is 16-byte aligned are compiled in. With `dependent` the kernel may start
    early, so it must call `pdl_wait`. The last argument, and no other, is a `Constant`. `options` are for Triton's
    compiler.
    """
    leading = arguments[0][0] if isinstance(arguments[0], tuple) else arguments[0]  # a matrix begins with its base
    place, is_lowering = leading.device, type(leading) is Placeholder
    if place.type == "cuda" and torch._C._cuda_getDevice() != place.index:
        with torch.cuda.device(place):
            return launch(kernel, ctas, threads, arguments, dependent, **options)
    words: list[int] = []
    recorder = None if is_lowering else recording.active
    key = (id(kernel), ctas, threads, dependent, place, recorder, _signature(arguments, words), *options.items())
    bound = cache.recall(key)
    if bound is None:
        device = device_of(place)
        binding = (describe(kernel, ctas, threads, arguments, device, **options), device, place, dependent)
        bound = cache.remember(key, bind(*binding) if recorder is None else bind_recorded(recorder, *binding))
    if is_lowering:
        _add_step(leading, bound, arguments, words)
    else:
        bound(words, 0, NO_FACTORS, torch._C._cuda_getCurrentRawStream(place.index) if place.type == "cuda" else 0)


def describe(
    kernel: Any, ctas: int, threads: int, arguments: tuple[Any, ...], device: Device, **options: Any
) -> Launch:
    """The launch with its addresses and integers left open. Meta tensors will do."""
    count = 0

    def opened(argument: Any) -> Any:
        nonlocal count
        if isinstance(argument, tuple):
            parts = [opened(part) for part in argument]
            return argument._make(parts) if hasattr(argument, "_make") else tuple(parts)
        if type(argument) is not int and not isinstance(argument, _TENSORS):
            return argument
        count += 1
        if isinstance(argument, int):
            return Word(count - 1)
        aligned = argument.data_ptr() % TMA_ALIGNMENT == 0
        return Pointer(count - 1, 0, argument.dtype, TMA_ALIGNMENT if aligned else argument.dtype.itemsize)

    return Launch(kernel, ctas, opened(arguments), {"num_warps": max(threads // device.warp_size, 1), **options})


def _add_step(leading: Placeholder, bound: BoundLaunch, arguments: tuple[Any, ...], words: list[int]) -> None:
    given = [leaf for _, leaf in leaves(arguments) if type(leaf) is int or isinstance(leaf, _TENSORS)]
    addresses = [(at, each.slot) for at, each in enumerate(given) if isinstance(each, Placeholder)]

    def step(tensors: list[Any], stream: int) -> None:
        for at, slot in addresses:
            words[at] = tensors[slot].data_ptr()
        bound(words, 0, NO_FACTORS, stream)

    leading.builder.add(step, [slot for _, slot in addresses])


def _signature(arguments: tuple[Any, ...], words: list[int]) -> tuple[Any, ...]:
    """What a bound launch depends on. The rest is appended to `words`, in the order in which `describe` numbers it."""
    signature: list[Any] = []
    for argument in arguments:
        if type(argument) is int:
            words.append(argument)
            signature.append(int)
        elif isinstance(argument, _TENSORS):
            words.append(argument.data_ptr())
            signature.append((argument.dtype, words[-1] % TMA_ALIGNMENT == 0))
        else:
            signature.append(_signature(argument, words) if isinstance(argument, tuple) else argument)
    return tuple(signature)
