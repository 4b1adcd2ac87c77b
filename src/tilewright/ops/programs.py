"""From a product's operands to the program that runs it, and from a function of many launches to its steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import _pytree

from tilewright.lowering.operands import Operands
from tilewright.ops import requests
from tilewright.planning import choice, planner
from tilewright.planning.tuned import is_tunable
from tilewright.planning.work import at_capacity
from tilewright.runtime import budgets, cache, history, placeholders, recording
from tilewright.runtime.devices import prepare_cublas
from tilewright.shapes.shape import Shape, shape_of
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import Device, Problem

if TYPE_CHECKING:
    from tilewright.lowering.launcher import Launcher

shape_logs: dict[object, dict[Shape, Shape]] = {}
"""For each `tw.record_shapes` that is open: the first shape seen of each that one record would serve."""

_ANY_PRODUCT = Problem(1, 1, 1)


def prepare(operands: Operands, device: Device, request: Request, place: torch.device) -> Callable[..., None] | None:
    """Plan a product for a settled request, and bind its launches. None if torch runs it."""
    plan = choice.choose(operands.problem, device, request)
    note_product(operands.problem, request)
    return program_for(operands, plan, device, request, place)


def program_for(
    operands: Operands, plan: Plan, device: Device, request: Request, place: torch.device
) -> Callable[..., None] | None:
    if plan.backend == "torch":
        prepare_cublas(place)
        return None
    # These import Triton, which the torch backend does without.
    from tilewright.lowering.engine import lower
    from tilewright.runtime.program import Program

    return Program(lower(operands, plan, device, request), device, place)


def run_lowered(
    function: Callable[..., Any],
    tensors: Sequence[Any],
    settings: tuple[Any, ...],
    check: Callable[..., tuple[Any, ...]] | None = None,
    by_token: Sequence[int] = (),
) -> Any:
    """`function(*tensors, *settings)`, which is lowered once for each key. The tensors need no dispatcher.

    `check` takes the same arguments, and returns the settings that the function gets. It runs once for each key too.
    `by_token` has the places of the tensors whose sizes follow the tokens, for `tw.warm_up`.
    """
    try:
        surroundings = requests.surroundings(tensors[0].device)
        # 1.0 and True equal 1, but are not valid everywhere that it is.
        key = (function, *map(cache.layout_of, tensors), settings, *map(type, settings), allows_tf32(), surroundings)
        known = cache.recall(key)
    except (TypeError, AttributeError, RuntimeError):
        if check is not None:
            check(*tensors, *settings)  # names the argument at fault
        raise
    if known is None:
        settings = settings if check is None else check(*tensors, *settings)
        known = cache.remember(key, (settings, _lower(function, tensors, settings, by_token)))
    settings, lowered = known
    # A trace needs other kernels, which write its log.
    return function(*tensors, *settings) if lowered is None or recording.active is not None else lowered(tensors)


def _lower(function: Callable[..., Any], tensors: Sequence[Any], settings: Any, by_token: Sequence[int]) -> Any:
    place = tensors[0].device
    if not runs_kernels(place):
        return placeholders.lower(function, tensors, settings)
    from tilewright.runtime.program import side_by_side  # it imports Triton

    sized = {at: tensors[at] for at in by_token if tensors[at] is not None and tensors[at].numel()}
    if sized:
        tokens = min(math.prod(each.shape[:-1] or each.shape) for each in sized.values())
        kept = [history.by_token(each, tokens) if at in sized else each for at, each in enumerate(tensors)]
        budget = budgets.least(*requests.surroundings(place)[:2])
        history.note(_lower_on_stand_ins, function, settings, place, budget, *kept)
    with side_by_side():
        return placeholders.lower(function, tensors, settings)


def _lower_on_stand_ins(function: Any, settings: Any, place: torch.device, budget: int | None, *tensors: Any) -> None:
    builder = placeholders.Builder(place, 0)

    def placed(meta: Tensor) -> placeholders.Placeholder:
        return placeholders.Placeholder(builder, 0, meta.shape, meta.stride(), meta.dtype, meta.data_ptr())

    with budgets.sm_budget(budget):
        placeholders.lower(function, _pytree.tree_map_only(Tensor, placed, tensors), settings)


def runs_kernels(place: torch.device) -> bool:
    """Whether our kernels can run there, and are compiled for it."""
    return requests.device_of(place).is_gpu and requests.obstacle_to_kernels(place) is None


def bind_ahead(operands: Operands, device: Device, request: Request, place: torch.device) -> None:
    """`prepare` for a call that is not made."""
    program_for(operands, choice.choose(operands.problem, device, request), device, request, place)


def launcher_beside_products(like: Tensor, request: Request) -> Launcher | None:
    """What launches the small kernels round a product. None where the products run on torch, and so must those."""
    device, request = requests.settle_on(like.device, request)
    if planner.kernel_backend(_ANY_PRODUCT, device, request) is None:
        placeholders.need_tensors(like)
        return None
    from tilewright.lowering.launcher import Launcher  # it imports Triton

    return Launcher(device, planner.budget(device, request))


def allows_tf32() -> bool:
    """`torch.backends.cuda.matmul.fp32_precision`, in a fraction of that attribute's time. Every fp32 call asks."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def uses_tf32(dtype: torch.dtype, device: Device) -> bool:
    return dtype is torch.float32 and device.has_tf32 and allows_tf32()


def note_product(problem: Problem, request: Request) -> None:
    if shape_logs and is_tunable(problem) and not isinstance(request.schedule, Plan):
        note_shape(shape_of(at_capacity(problem), request), shape_of(problem, request))


def note_shape(key: Shape, shape: Shape) -> None:
    for log in tuple(shape_logs.values()):
        log.setdefault(key, shape)
