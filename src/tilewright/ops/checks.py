"""Argument checks. They read metadata only, so they also run on meta and fake tensors and under Dynamo."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops import eight_bit
from tilewright.ops.aliasing import check_memory, overlaps_itself
from tilewright.runtime.budgets import check_sms
from tilewright.spec.activation_table import ACTIVATION_NAMES
from tilewright.spec.activations import resolve
from tilewright.spec.plan import Grid, Plan, Request, Scheduling, grid_of
from tilewright.spec.problem import (
    BACKENDS,
    EIGHT_BIT_DTYPES,
    FP8_DTYPES,
    FP32_MAX,
    INPUT_DTYPES,
    MAX_DIMENSION,
    Gated,
    check_fits_fp32,
    dtype_name,
)
from tilewright.spec.scaling import UNSCALED, Scales
from tilewright.spec.schedule_table import definition_of, schedule_names

OPERAND_DTYPES = (*INPUT_DTYPES, *EIGHT_BIT_DTYPES)
ADDEND_DTYPES = (*INPUT_DTYPES, torch.float64)


class Options(NamedTuple):
    """The caller's keywords, as given."""

    activation: str | Gated | None = None
    out_dtype: torch.dtype | None = None
    sms: int | None = None
    schedule: Scheduling = "auto"
    batch_invariant: bool = False
    backend: str = "auto"


class Checked(NamedTuple):
    """What follows from a valid call."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    preact_shape: tuple[int, ...]
    activation: str | Gated | None
    """A plain name or a `Gated`, never a name such as `swiglu`."""
    request: Request


def check_matmul(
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
) -> Checked:
    """Raise ValueError or TypeError for any call that is wrong whatever the tensors' addresses are."""
    _check_tensors(a, b, bias, c, out, preact_out, scales)
    activation = check_activation(options.activation)
    dtype = result_dtype(a, out, options.out_dtype, scales)
    check_exact(dtype, bias, c, preact_out, alpha, beta, activation)
    request = check_request(options, a.device)

    preact_shape = _product_shape(a.shape, b.shape)
    eight_bit.check_depth(a, a.shape[-1])
    eight_bit.check_dense(scales, a.dtype, a.shape, b.shape)
    n = b.shape[-1] if b.dim() > 1 else 1
    shape = preact_shape
    if isinstance(activation, Gated):
        check_paired_columns(options.activation, b.shape, n)
        shape = (*preact_shape[:-1], n // 2)
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != n):
        raise ValueError(f"bias has shape {list(bias.shape)}; pass shape [{n}], or pass any other addend as c")
    if c is not None:
        check_addend(c, shape)
    if out is not None:
        check_output("out", out, shape)
    if preact_out is not None:
        check_output("preact_out", preact_out, preact_shape)
    return Checked(shape, dtype, preact_shape, activation, request)


def _check_tensors(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    out: Tensor | None,
    preact_out: Tensor | None,
    scales: Scales,
) -> None:
    check_tensor("a", a, OPERAND_DTYPES, a)
    check_tensor("b", b, OPERAND_DTYPES, a)
    check_pair(a, b, scales)
    for name, tensor, dtypes in (
        ("bias", bias, ADDEND_DTYPES),
        ("c", c, ADDEND_DTYPES),
        ("out", out, result_dtypes(a, scales)),
        ("preact_out", preact_out, INPUT_DTYPES),
    ):
        if tensor is not None:
            check_tensor(name, tensor, dtypes, a)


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


def check_pair(a: Tensor, b: Tensor, scales: Scales) -> None:
    if not (a.dtype in FP8_DTYPES and b.dtype in FP8_DTYPES):  # tensor cores mix the two kinds of FP8
        check_same_dtype("a", a, "b", b)
    eight_bit.check_given(scales, a)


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


def result_dtypes(a: Tensor, scales: Scales) -> tuple[torch.dtype, ...]:
    """For 8-bit operands, the default first."""
    return (torch.int32, *INPUT_DTYPES) if a.dtype == torch.int8 and not scales.given else INPUT_DTYPES


def result_dtype(
    a: Tensor, out: Tensor | None, out_dtype: torch.dtype | None, scales: Scales = UNSCALED
) -> torch.dtype:
    dtypes = result_dtypes(a, scales)
    if out_dtype is None:
        return out.dtype if out is not None else a.dtype if a.dtype in dtypes else dtypes[0]
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in dtypes:
        raise TypeError(f"out_dtype={out_dtype!r} is not supported; use one of {', '.join(map(str, dtypes))}")
    if out is not None and out.dtype != out_dtype:
        raise ValueError(f"out_dtype={out_dtype} contradicts out, which has dtype {out.dtype}; leave out_dtype unset")
    return out_dtype


def check_exact(
    dtype: torch.dtype, bias: object, c: object, preact_out: object, alpha: float, beta: float, activation: object
) -> None:
    """An int32 result is the bare sum."""
    if dtype == torch.int32:
        addend, factor = None if beta == 0 else c, None if alpha == 1 else alpha
        given = (
            ("bias", bias),
            ("c", addend),
            ("preact_out", preact_out),
            ("alpha", factor),
            ("activation", activation),
        )
        for name, value in given:
            if value is not None:
                raise ValueError(f"{name} cannot apply to int32 sums; pass a float out_dtype, such as torch.float32")


def check_request(options: Options, device: torch.device) -> Request:
    sms = check_sms("sms", options.sms)
    schedule, batch_invariant, backend = options.schedule, options.batch_invariant, options.backend
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant={batch_invariant!r} is not a bool; pass True or False")
    check_choice("backend", backend, BACKENDS)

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


def _product_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    for name, shape in (("a", a), ("b", b)):
        if len(shape) == 0:
            raise ValueError(f"{name} has shape []; pass a vector, a matrix or a batch of matrices")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ValueError(
            f"a has shape {list(a)} and b has shape {list(b)}; make their K sizes, {a[-1]} and {depth}, equal"
        )
    batch = _broadcast_batch(a, b)
    rows, columns = tuple(a[-2:-1]), tuple(b[-1:]) if len(b) > 1 else ()
    if are_concrete(a, b):
        _check_limits(a, b, batch, rows)
    return (*batch, *rows, *columns)


def _broadcast_batch(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    left, right = tuple(a[:-2]), tuple(b[:-2])
    if not left or not right:
        return left or right
    rank = max(len(left), len(right))
    batch = []
    for x, y in zip((1,) * (rank - len(left)) + left, (1,) * (rank - len(right)) + right, strict=True):
        if x != 1 and y != 1 and x != y:
            raise ValueError(
                f"a has shape {list(a)} and b has shape {list(b)}, whose batch sizes {x} and {y} do not broadcast; "
                "make them equal, or one of them 1"
            )
        batch.append(y if x == 1 else x)
    return tuple(batch)


def _check_limits(a: Sequence[int], b: Sequence[int], batch: tuple[int, ...], rows: tuple[int, ...]) -> None:
    # A batch that shares one `b` runs as one tall matrix.
    folded_rows = math.prod(batch + rows) if math.prod(b[:-2]) == 1 else 0
    largest = max(*a, *b, math.prod(batch), folded_rows)
    if largest > MAX_DIMENSION:
        raise ValueError(
            f"a has shape {list(a)} and b has shape {list(b)}, which needs a count of {largest}; split the call, "
            "so that each dimension, the number of matrices and the rows that share one b stay below 2**31"
        )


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
