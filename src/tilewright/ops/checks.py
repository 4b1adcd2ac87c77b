"""Checks of single arguments. They read metadata only, so they also run on meta and fake tensors and under Dynamo."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.aliasing import check_memory, overlaps_itself
from tilewright.runtime.budgets import check_sms, least, of_process
from tilewright.spec.activation_table import ACTIVATION_NAMES
from tilewright.spec.activations import resolve
from tilewright.spec.plan import Grid, Plan, Request, grid_of
from tilewright.spec.problem import (
    BACKENDS,
    EIGHT_BIT_DTYPES,
    FP32_MAX,
    INPUT_DTYPES,
    Gated,
    check_fits_fp32,
    dtype_name,
)
from tilewright.spec.schedule_table import definition_of, schedule_names

OPERAND_DTYPES = (*INPUT_DTYPES, *EIGHT_BIT_DTYPES)
ADDEND_DTYPES = (*INPUT_DTYPES, torch.float64)


def check_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...], a: Tensor, a_name: str = "a") -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} has type {type(tensor).__name__}; pass a torch.Tensor")
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor; pass a dense one, such as {name}.values()")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; pass a strided tensor, such as {name}.to_dense()")
    if tensor.dtype not in dtypes:
        names = ", ".join(dtype_name(dtype) for dtype in dtypes)
        raise TypeError(f"{name} has dtype {dtype_name(tensor.dtype)}; use one of {names}")
    if tensor.device != a.device:
        raise ValueError(
            f"{name} is on {tensor.device} and {a_name} is on {a.device}; move them to one device with .to()"
        )
    if not torch.compiler.is_dynamo_compiling():
        check_memory(name, tensor)


def check_same_dtype(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.dtype != other.dtype:
        cure = "tw.quantize" if tensor.dtype in EIGHT_BIT_DTYPES or other.dtype in EIGHT_BIT_DTYPES else ".to()"
        raise TypeError(
            f"{name} has dtype {dtype_name(tensor.dtype)} and {other_name} has {dtype_name(other.dtype)}; "
            f"convert one with {cure}"
        )


def as_factor(name: str, value: Any) -> float:
    """`alpha` or `beta` as a Python float, or a symbolic one. Every public product passes both through this first."""
    if type(value) is not float:
        if isinstance(value, (torch.SymFloat, torch.SymInt)):
            return value  # type: ignore[return-value]
        if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
            raise TypeError(f"{name}={value!r} is not a real number; pass a Python float")
    elif -FP32_MAX <= value <= FP32_MAX:
        return value
    check_fits_fp32(name, value)
    return float(value)


def check_choice(name: str, value: object, choices: tuple[str, ...], otherwise: str = "") -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name}={value!r} is not a name; use one of {', '.join(choices)}{otherwise}")
    if value not in choices:
        raise ValueError(f"{name}={value!r} is unknown; use one of {', '.join(choices)}{otherwise}")


def check_activation(activation: str | Gated | None) -> str | Gated | None:
    if activation is not None and not isinstance(activation, Gated):
        check_choice("activation", activation, ACTIVATION_NAMES, ", or a tw.Gated")
    return resolve(activation)


def is_function(activation: object) -> bool:
    """Whether a layer's activation is one that torch runs. A class can be called too, but returns no tensor."""
    if isinstance(activation, type):
        name = activation.__name__
        raise TypeError(f"activation={name} is a class; pass an instance, such as {name}()")
    return callable(activation)


def check_hidden(hidden: Tensor, preact: Tensor, down: Tensor) -> None:
    """What a layer's unfused activation returned."""
    check_tensor("the result of activation", hidden, ADDEND_DTYPES, preact, "x")
    shape = [*preact.shape[:-1], down.shape[-1]]
    if list(hidden.shape) != shape:
        raise ValueError(
            f"activation turned shape {list(preact.shape)} into {list(hidden.shape)}, and down has shape "
            f"{list(down.shape)}; return shape {shape}"
        )


def check_request(given: Request, device: torch.device) -> Request:
    """`given`, with `sms` as an `int` or None, and with the keywords of `tw.enable`."""
    sms, (_, schedule, batch_invariant, backend) = check_sms("sms", given.sms), given
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant={batch_invariant!r} is not a bool; pass True or False")
    check_choice("backend", backend, BACKENDS)
    if (limits := of_process.get(device.type)) is not None:
        sms, batch_invariant = least(sms, limits.sms), batch_invariant or limits.batch_invariant

    if isinstance(schedule, Plan):
        if backend not in ("auto", schedule.backend):
            raise ValueError(
                f"backend={backend!r} contradicts schedule, a plan for {schedule.backend!r}; leave backend unset"
            )
    else:
        if not isinstance(schedule, Grid):
            check_choice("schedule", schedule, schedule_names(), ", a tw.Grid, or a plan from tw.explain")
        if backend == "torch" and schedule != "auto":
            raise ValueError(f"backend='torch' cannot run schedule={schedule!r}; leave one of them unset")

    name = schedule.schedule if isinstance(schedule, Plan) else schedule
    if batch_invariant and definition_of(name).cuts == "slices":
        raise ValueError(
            f"schedule={name!r} adds partial sums, which batch_invariant=True forbids; use 'auto' or 'stream_k'"
        )
    grid = grid_of(schedule)
    if grid is not None and grid.k > 1 and batch_invariant:
        raise ValueError(f"schedule={grid} adds partial sums, which batch_invariant=True forbids; use k=1")
    request = Request(sms, schedule, batch_invariant, backend)
    if device.type not in ("cpu", "meta"):
        check_request_on_gpu(request)
    return request


def check_request_on_gpu(request: Request) -> None:
    if request.named_backend == "torch" and request.batch_invariant:
        raise ValueError("backend='torch' cannot keep to batch_invariant=True on a GPU; leave one of them unset")


def check_paired_columns(activation: str | Gated | None, b: Sequence[int], n: int) -> None:
    if n % 2 != 0:
        raise ValueError(
            f"activation={activation!r} pairs gate and up columns, but b has shape {list(b)}, "
            f"so N = {n} is odd; pass an even number of columns"
        )


def check_addend(c: Tensor, shape: tuple[int, ...]) -> None:
    spare = len(shape) - c.dim()
    if spare < 0 or any(size != full and size != 1 for size, full in zip(c.shape, shape[spare:], strict=True)):
        raise ValueError(f"c has shape {list(c.shape)}; pass one that broadcasts to the result's, {list(shape)}")


def check_output(name: str, output: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(output.shape) != shape:
        raise ValueError(f"{name} has shape {list(output.shape)}; pass a tensor of shape {list(shape)}")
    if are_concrete(shape, output.stride()) and not output.is_contiguous() and overlaps_itself(shape, output.stride()):
        raise ValueError(
            f"{name} overlaps itself, with shape {list(shape)} and strides {list(output.stride())}; "
            "pass a tensor whose elements are distinct, not an expanded one"
        )


def are_concrete(first: Sequence[int], second: Sequence[int]) -> bool:
    """Comparing symbolic sizes would add guards to a compiled graph, so those are checked when it runs."""
    return not torch.compiler.is_dynamo_compiling() and all(type(size) is int for size in (*first, *second))
