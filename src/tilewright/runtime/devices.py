"""Facts about the device that tensors live on, and the backends that can run there."""

from __future__ import annotations

import functools
import importlib.util

import torch

from tilewright.planning.devices import CPU, Reported, describe_card
from tilewright.spec.problem import Device


@functools.cache
def device_of(place: torch.device) -> Device:
    """`place` has its index, as a tensor's device does."""
    if place.type != "cuda":
        return CPU._replace(name=place.type)
    card = torch.cuda.get_device_properties(place)
    arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    shared_bytes = getattr(card, "shared_memory_per_block_optin", 0) or card.shared_memory_per_block
    # The memory's clock is in kHz, and it moves the bus's bits twice a cycle.
    memory_gb_s = card.memory_clock_rate * card.memory_bus_width / 4e6
    reported = Reported(memory_gb_s, card.clock_rate / 1e3, _sms_in_fours(place, arch, shared_bytes))
    return describe_card(card.name, arch, card.multi_processor_count, shared_bytes, card.L2_cache_size, reported)


def _sms_in_fours(place: torch.device, arch: str, shared_bytes: int) -> int:
    if arch != "sm_90" or not has_cuda_bindings():
        return 0
    from tilewright.runtime import driver

    with torch.cuda.device(place):
        return driver.sms_in_clusters(place.index, 4, shared_bytes)


def synchronize(place: torch.device) -> None:
    if place.type == "cuda":
        torch.cuda.synchronize(place)


def prepare_cublas(place: torch.device) -> None:
    """Create this thread's cuBLAS handle if a graph is being captured, as torch's own attempt would end the capture."""
    if place.type == "cuda" and torch.version.cuda and torch.cuda.is_current_stream_capturing() and has_cuda_bindings():
        from tilewright.runtime import driver

        with torch.cuda.device(place), driver.relaxed_capture():
            torch.cuda.current_blas_handle()


def obstacle_to_kernels(place: torch.device) -> str | None:
    """Why our kernels cannot run on tensors in `place`, with the cure; None if they can."""
    if not has_triton():
        return "Triton is not installed; install it, or use backend='torch'"
    from tilewright.runtime.triton_versions import INTERPRETED

    if place.type == "cuda" and INTERPRETED:
        return "TRITON_INTERPRET is set, and the interpreter takes CPU tensors only; unset it, or move the tensors"
    if place.type != "cuda" and not (place.type == "cpu" and INTERPRETED):
        return (
            f"the tensors are on {place}; move them to a GPU, use backend='auto', or for CPU tensors and "
            "backend='triton' set TRITON_INTERPRET=1 before Triton is imported"
        )
    return None


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def has_cuda_bindings() -> bool:
    return bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))
