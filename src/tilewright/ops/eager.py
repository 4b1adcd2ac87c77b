"""Run a product on real tensors, with no dispatcher and no autograd.

A call is checked, planned and bound once for each form: its shapes, strides, dtypes, alignments and options.
After that it costs one dictionary look-up, one allocation and the launch.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.backends import torch_backend
from tilewright.backends.operands import Call, describe
from tilewright.ops.aliasing import check_aliasing
from tilewright.ops.checks import Checked, Options, check_matmul
from tilewright.plan import Plan, Request
from tilewright.planning import planner, reasons
from tilewright.planning.devices import named_device
from tilewright.planning.work import row_capacity
from tilewright.problem import Device
from tilewright.runtime.devices import device_of, obstacle_to_kernels

_MOST_FORMS = 1024


class _Prepared(NamedTuple):
    checked: Checked
    program: Callable[..., None] | None
    """None if torch runs the product."""
    rows: int


class _ThreadCache(threading.local):
    """A program is patched in place on each call, so threads cannot share one."""

    def __init__(self) -> None:
        self.prepared: dict[Any, _Prepared] = {}


_cache = _ThreadCache()


def run(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor | None,
    preact_out: Tensor | None,
    alpha: float,
    beta: float,
    options: Options,
) -> Tensor:
    try:
        rows = _elastic_rows(a, b) if c is None and out is None and preact_out is None else 0
        form = (
            (row_capacity(rows), a.shape[-1], a.dim() == 2 and a.stride(0)) if rows else (a.shape, a.stride()),
            (a.dtype, a.device, a.data_ptr() % 16, a.dtype is torch.float32 and _allows_tf32()),
            _form(b),
            bias is not None and _form(bias),
            not rows and (_form(c), _form(out), _form(preact_out)),
            (alpha == 1, beta == 0, options),
            (type(alpha), type(beta), type(options.sms), type(options.batch_invariant)),
        )
        prepared = _cache.prepared.get(form)
    except (TypeError, AttributeError, RuntimeError):
        check_matmul(a, b, bias, c, out, preact_out, alpha, beta, options)  # names the argument at fault
        raise
    if prepared is None:
        checked = check_matmul(a, b, bias, c, out, preact_out, alpha, beta, options)
        prepared = _prepare(a, b, bias, c, out, preact_out, alpha, beta, checked, elastic=rows > 0)
        if len(_cache.prepared) >= _MOST_FORMS:
            del _cache.prepared[next(iter(_cache.prepared))]
        _cache.prepared[form] = prepared

    checked, program, fixed_rows = prepared
    shape = (*a.shape[:-1], checked.shape[-1]) if rows else checked.shape
    if beta == 0:
        c = None
    if out is not None or preact_out is not None:
        check_aliasing(a, b, bias, c, out, preact_out)
        torch.autograd.graph.increment_version([tensor for tensor in (out, preact_out) if tensor is not None])
    if program is None:
        invariant = checked.request.batch_invariant
        return torch_backend.run(
            a, b, bias, c, out, preact_out, alpha, beta, checked.activation, invariant, shape, checked.dtype
        )
    if out is None:
        out = a.new_empty(shape, dtype=checked.dtype)
    program((a, b, bias, c, out, preact_out), rows or fixed_rows, (alpha, beta))
    return out


def plan_for(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor | None,
    preact_out: Tensor | None,
    alpha: float,
    beta: float,
    options: Options,
    device: str | Device | torch.device | None,
) -> Plan:
    checked = check_matmul(a, b, bias, c, out, preact_out, alpha, beta, options)
    place = _place(device, a)
    card = place if isinstance(place, Device) else device_of(place)
    request = checked.request if isinstance(place, Device) else _runnable(checked.request, place)
    problem = describe(_call(a, b, bias, c, out, preact_out, alpha, beta, checked, card)).problem
    return reasons.explain(problem, card, request)


def forget() -> None:
    """Drop this thread's prepared calls."""
    _cache.prepared.clear()


def _elastic_rows(a: Tensor, b: Tensor) -> int:
    """The rows of `a`, if they are all that changes with their number; else 0. One form then serves many counts."""
    if b.dim() != 2 or a.dim() < 2:
        return 0
    k, n = b.shape
    if k < 2 or n < 3 or a.shape[-1] != k or not (a.is_contiguous() or (a.dim() == 2 and a.stride(1) == 1)):
        return 0
    rows = a.numel() // k
    return rows if 1 < rows < 2**30 else 0


def _form(tensor: Tensor | None) -> tuple[Any, ...] | None:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _prepare(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor | None,
    preact_out: Tensor | None,
    alpha: float,
    beta: float,
    checked: Checked,
    elastic: bool,
) -> _Prepared:
    device, request = device_of(a.device), _runnable(checked.request, a.device)
    operands = describe(_call(a, b, bias, c, out, preact_out, alpha, beta, checked, device), elastic)
    plan = planner.choose(operands.problem, device, request)
    if plan.backend == "torch":
        return _Prepared(checked, None, 0)
    # These import Triton, which the torch backend does without.
    from tilewright.backends.engine import lower
    from tilewright.runtime.program import Program

    return _Prepared(checked, Program(lower(operands, plan, device, request), device, a.device), operands.problem.m)


def _call(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor | None,
    preact_out: Tensor | None,
    alpha: float,
    beta: float,
    checked: Checked,
    device: Device,
) -> Call:
    tf32 = a.dtype is torch.float32 and device.has_tf32 and _allows_tf32()
    addend = None if beta == 0 else c
    return Call(a, b, bias, addend, out, preact_out, alpha != 1, checked.activation, checked.shape, checked.dtype, tf32)


def _runnable(request: Request, place: torch.device) -> Request:
    """Where our kernels cannot run, `auto` means torch, unless the call asks for what only they can do."""
    named = request.schedule.backend if isinstance(request.schedule, Plan) else request.backend
    if named == "torch" or (named == "auto" and place.type != "cuda"):
        return request
    obstacle = obstacle_to_kernels(place)
    if obstacle is None:
        return request
    if request == Request():
        return Request(backend="torch")
    asked = f"backend={named!r}" if named != "auto" else "a call with sms, schedule or batch_invariant"
    raise ValueError(f"{asked} cannot run: {obstacle}")


def _place(device: object, a: Tensor) -> Device | torch.device:
    if device is None and a.is_meta:
        if not torch.cuda.is_available():
            raise ValueError("device=None leaves no card to plan meta tensors for; name one, such as device='h100'")
        device = "cuda"
    if isinstance(device, str):
        device = torch.device(device) if device.split(":")[0] in ("cpu", "cuda") else named_device(device)
    if isinstance(device, torch.device) and device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device='{device}' needs a GPU and there is none; name a card, such as device='h100'")
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    if device is None or isinstance(device, (Device, torch.device)):
        return device or a.device
    raise TypeError(f"device={device!r} is not a device; pass a name such as 'h100', or a torch.device")
