"""What a call's request comes to where it runs: inside a budget, on a partition, or where our kernels cannot."""

from __future__ import annotations

import functools
import re

import torch
from torch import Tensor

from tilewright.ops.checks import check_request_on_gpu
from tilewright.planning.devices import named_device
from tilewright.runtime import budgets, partitions
from tilewright.runtime.devices import device_of, obstacle_to_kernels
from tilewright.spec.plan import Request
from tilewright.spec.problem import Device
from tilewright.storage import store


def surroundings(place: torch.device) -> tuple[int | None, int | None, int]:
    """The enclosing budget, the stream's partition and the state of the records, which are part of a call's key."""
    return budgets.enclosing() if budgets.ever_entered else None, partitions.probe_of(place)(), store.generation


def to_record(request: Request) -> Request:
    """With the enclosing budget as `sms`, so that a compiled graph and the backward pass keep it."""
    return request._replace(sms=budgets.least(request.sms, budgets.enclosing()))


def unchecked(request: Request) -> Request:
    """`to_record` for the casts that come before a call's checks."""
    return to_record(Request(budgets.check_sms("sms", request.sms), *request[1:]))


def settle_on(place: Device | torch.device, request: Request) -> tuple[Device, Request]:
    """The card, and what the request comes to on it."""
    if isinstance(place, Device):
        return place, settle(request, place, None)
    card = device_of(place)
    return card, settle(request, card, place)


def place_of(device: object, a: Tensor) -> Device | torch.device:
    """What `explain`'s `device` names: a card of the catalog, or one at hand."""
    if device is None and a.is_meta:
        if not torch.cuda.is_available():
            raise ValueError("device=None leaves no card to plan meta tensors for; name one, such as device='h100'")
        device = "cuda"
    if isinstance(device, str):
        device = torch.device(device) if re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", device) else named_device(device)
    if isinstance(device, torch.device) and device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device='{device}' needs a GPU and there is none; name a card, such as device='h100'")
        if (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"device='{device}' does not exist; use an index below {torch.cuda.device_count()}")
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    if device is None or isinstance(device, (Device, torch.device)):
        return device or a.device
    raise TypeError(f"device={device!r} is not a device; pass a name such as 'h100', or a torch.device")


def settle(request: Request, device: Device, place: torch.device | None) -> Request:
    """`sms` becomes the least of all limits, or None if that is the whole card. A named card has no `place`.

    Where our kernels cannot run, `auto` means torch, unless the call asks for what only they can do.
    """
    budget, partition = (budgets.enclosing(), None) if place is None else surroundings(place)[:2]
    named = request.named_backend
    card = device.sms if device.is_gpu or named != "auto" else None
    _check_grid(request, functools.reduce(budgets.least, (request.sms, budget, partition, card)))
    request = _limited(request, budget, device)
    if named == "torch":  # the hardware keeps it to a partition
        if device.is_gpu and (place is None or place.type == "cuda"):
            check_request_on_gpu(request)
            _refuse_budget(request)
        return request
    if place is None or (named == "auto" and place.type != "cuda"):
        return request
    obstacle = obstacle_to_kernels(place)
    if obstacle is None:
        return _limited(request, partition, device)
    if request == Request():
        return Request(backend="torch")
    asked = f"backend={named!r}" if named != "auto" else "a call with a budget, a schedule or batch_invariant"
    raise ValueError(f"{asked} cannot run: {obstacle}")


def _limited(request: Request, limit: int | None, device: Device) -> Request:
    sms = budgets.least(request.sms, limit)
    return request._replace(sms=sms if sms is not None and sms < device.sms else None)


def _check_grid(request: Request, limit: int | None) -> None:
    grid = request.grid
    if grid and limit is not None and grid.ctas > limit:
        raise ValueError(
            f"schedule={grid} has {grid.ctas} CTAs, and the call may use {limit} SMs; "
            "pass a smaller grid, or raise the budget"
        )


def _refuse_budget(request: Request) -> None:
    if request.sms is not None:
        raise ValueError(
            f"backend='torch' cannot keep to sms={request.sms} on a GPU; "
            "leave backend unset, or drop sms and any enclosing tw.sm_budget"
        )
