"""Run a product on real tensors, with no dispatcher and no autograd.

A call is checked, planned and bound once for each form: its shapes, strides, dtypes, alignments and options.
After that it costs one dictionary look-up, one allocation and the launch.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.lowering import torch_backend
from tilewright.lowering.operands import Call, Operands, describe
from tilewright.ops import eight_bit, observing, requests
from tilewright.ops.aliasing import check_aliasing
from tilewright.ops.checks import Checked, Options, check_matmul
from tilewright.planning import choice, evidence
from tilewright.planning.devices import named_device
from tilewright.planning.work import row_capacity
from tilewright.runtime import recording
from tilewright.runtime.devices import device_of, prepare_cublas
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import Device, Problem
from tilewright.spec.scaling import UNSCALED, Scales, arranged

_MOST_FORMS = 1024


class _Prepared(NamedTuple):
    checked: Checked
    program: Callable[..., None] | None
    """None if torch runs the product."""
    rows: int
    fits_library: bool


class _ThreadCache(threading.local):
    """A program is patched in place on each call, so threads cannot share one."""

    def __init__(self) -> None:
        self.prepared: dict[Any, Any] = {}
        # Apart, as each count of rows has its own, and they would crowd out the plans.
        self.replays: dict[Any, Any] = {}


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
    scales: Scales = UNSCALED,
) -> Tensor:
    plain = c is None and out is None and preact_out is None
    try:
        a_shape, b_shape, dtype, place = a.shape, b.shape, a.dtype, a.device
        rows, pitch = _elastic_rows(a, a_shape, b_shape) if plain else (0, 0)
        scales_form = None
        if scales is not UNSCALED:
            rows, scales_form = _form_of_scales(scales, a_shape, rows)
        form = (
            (row_capacity(rows), pitch)
            if rows
            else (a_shape, a.stride(), form_of(c), form_of(out), form_of(preact_out)),
            (dtype, place, a.data_ptr() % 16, b_shape, b.stride(), b.dtype, b.device, b.data_ptr() % 16),
            (form_of(bias), alpha == 1, beta == 0, options, dtype is torch.float32 and allows_tf32()),
            # 1.0 and True equal 1, but are not valid everywhere that it is.
            (type(options.sms), type(options.batch_invariant)),
            requests.surroundings(place),
            scales_form,
        )
        prepared = _cache.prepared.get(form)
    except (TypeError, AttributeError, RuntimeError):
        check_matmul(a, b, bias, c, out, preact_out, alpha, beta, options, scales)  # names the argument at fault
        raise
    if prepared is None:
        checked = check_matmul(a, b, bias, c, out, preact_out, alpha, beta, options, scales)
        call = call_of((a, b, bias, c, out, preact_out), alpha, beta, checked, scales)
        prepared = _prepare(call, checked, elastic=rows > 0)
        remember(form, prepared)

    checked, program, fixed_rows, fits_library = prepared
    shape = checked.shape
    if rows:
        shape = (rows, shape[-1]) if len(a_shape) == 2 else (*a_shape[:-1], shape[-1])
    if beta == 0:
        c = None
    if out is not None or preact_out is not None:
        check_aliasing(a, b, bias, c, out, preact_out)
        if scales is not UNSCALED:
            eight_bit.check_scales_apart(scales, (("out", out), ("preact_out", preact_out)))
        torch.autograd.graph.increment_version([tensor for tensor in (out, preact_out) if tensor is not None])
    if program is None:
        recording.count_torch_product()
        invariant = checked.request.batch_invariant
        return torch_backend.run(
            a,
            b,
            bias,
            c,
            out,
            preact_out,
            alpha,
            beta,
            checked.activation,
            invariant,
            shape,
            checked.dtype,
            arranged(scales, a.dim(), b.dim()),
            fits_library,
        )
    if out is None:
        out = a.new_empty(*shape) if shape and checked.dtype is dtype else a.new_empty(shape, dtype=checked.dtype)
    program((a, b, bias, c, out, preact_out, scales.a, scales.b), rows or fixed_rows, (alpha, beta))
    return out


def call_of(tensors: tuple[Any, ...], alpha: float, beta: float, checked: Checked, scales: Scales = UNSCALED) -> Call:
    a, b, bias, c, out, preact_out = tensors
    addend = None if beta == 0 else c
    return Call(
        a,
        b,
        bias,
        addend,
        out,
        preact_out,
        alpha != 1,
        checked.activation,
        checked.shape,
        checked.dtype,
        scales=arranged(scales, a.dim(), b.dim()),
    )


def plan_for(call: Call, request: Request, device: str | Device | torch.device | None) -> Plan:
    card, request = settle_on(place_of(device, call.a), request)
    return choice.explain(_operands(call, card).problem, card, request)


def settle_on(place: Device | torch.device, request: Request) -> tuple[Device, Request]:
    """The card, and what the request comes to on it."""
    if isinstance(place, Device):
        return place, requests.settle(request, place, None)
    card = device_of(place)
    return card, requests.settle(request, card, place)


def recall(form: Any) -> Any:
    return _cache.prepared.get(form)


def remember(form: Any, prepared: Any) -> Any:
    _keep(_cache.prepared, form, prepared)
    return prepared


def recall_replay(signature: Any) -> Any:
    return _cache.replays.get(signature)


def remember_replay(signature: Any, replay: Any) -> None:
    _keep(_cache.replays, signature, replay)


def forget() -> None:
    """Drop this thread's prepared calls."""
    _cache.prepared.clear()
    _cache.replays.clear()


def _keep(cache: dict[Any, Any], key: Any, value: Any) -> None:
    cache[key] = value
    if len(cache) > _MOST_FORMS:
        del cache[next(iter(cache))]


def _elastic_rows(a: Tensor, a_shape: torch.Size, b_shape: torch.Size) -> tuple[int, int]:
    """The rows of `a` and their pitch, if nothing else changes with their number: one form then serves many counts."""
    if len(b_shape) == 2 and len(a_shape) > 1 and a_shape[-1] == b_shape[0] > 1 and b_shape[1] > 2:
        if len(a_shape) == 2:
            rows, (pitch, step) = a_shape[0], a.stride()
        else:
            rows, pitch, step = a.numel() // b_shape[0], b_shape[0], a.is_contiguous()
        if step == 1 and 1 < rows < 2**30:
            return rows, pitch
    return 0, 0


def _form_of_scales(scales: Scales, a_shape: torch.Size, rows: int) -> tuple[int, Any]:
    """The rows, if they are still elastic, and the scales' part of the form."""
    a, b, fast_accum = scales
    of_a = form_of(a)
    if rows and of_a and a.numel() > 1:
        if len(a_shape) == 2 and a.shape[0] == rows:
            of_a = ("a row for each", a.shape[1:], *of_a[1:])
        elif a.shape[:-1] == a_shape[:-1] and a.is_contiguous():
            of_a = ("rows end to end", a.shape[-1], *of_a[2:])
        else:
            rows = 0
    return rows, (of_a, form_of(b), fast_accum, type(fast_accum))


def form_of(tensor: Tensor | None) -> tuple[Any, ...] | None:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


def allows_tf32() -> bool:
    """`torch.backends.cuda.matmul.fp32_precision`, in a fraction of that attribute's time. Every fp32 call asks."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def _prepare(call: Call, checked: Checked, elastic: bool) -> _Prepared:
    place = call.a.device
    device, request = settle_on(place, checked.request)
    operands = _operands(call, device, elastic)
    plan = plan_to_run(operands.problem, device, request)
    fits_library = place.type == "cuda" and evidence.fits_library(operands.problem, device)
    return _Prepared(checked, program_for(operands, plan, device, request, place), operands.problem.m, fits_library)


def plan_to_run(problem: Problem, device: Device, request: Request) -> Plan:
    plan = choice.choose(problem, device, request)
    observing.note_product(problem, request)
    return plan


def program_for(
    operands: Operands, plan: Plan, device: Device, request: Request, place: torch.device
) -> Callable[..., None] | None:
    """None if torch runs the product."""
    if plan.backend == "torch":
        prepare_cublas(place)
        return None
    # These import Triton, which the torch backend does without.
    from tilewright.lowering.engine import lower
    from tilewright.runtime.program import Program

    return Program(lower(operands, plan, device, request), device, place)


def uses_tf32(dtype: torch.dtype, device: Device) -> bool:
    return dtype is torch.float32 and device.has_tf32 and allows_tf32()


def _operands(call: Call, device: Device, elastic: bool = False) -> Operands:
    return describe(call._replace(tf32=uses_tf32(call.a.dtype, device)), elastic)


def place_of(device: object, a: Tensor) -> Device | torch.device:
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
