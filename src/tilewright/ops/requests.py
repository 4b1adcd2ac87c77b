"""What a call's request comes to where it runs: inside a budget, on a partition, or where our kernels cannot."""

from __future__ import annotations

import functools

import torch

from tilewright.ops.checks import Options, check_request_on_gpu
from tilewright.runtime import budgets, partitions
from tilewright.runtime.devices import obstacle_to_kernels
from tilewright.spec.plan import Request
from tilewright.spec.problem import Device
from tilewright.storage import store


def surroundings(place: torch.device) -> tuple[int | None, int | None, int]:
    """The enclosing budget, the stream's partition and the state of the records, which are part of a call's form."""
    return budgets.enclosing() if budgets.ever_entered else None, partitions.probe_of(place)(), store.generation


def to_record(request: Request) -> Request:
    """With the enclosing budget as `sms`, so that a compiled graph and the backward pass keep it."""
    return request._replace(sms=budgets.least(request.sms, budgets.enclosing()))


def unchecked(options: Options) -> Request:
    """`to_record` for the casts that come before a call's checks."""
    sms = budgets.check_sms("sms", options.sms)
    return to_record(Request(sms, options.schedule, options.batch_invariant, options.backend))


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
