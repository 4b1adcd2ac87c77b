"""Run a checked grouped product on its backend.

Its program is cached by a `GroupedForm`, which leaves out the exact length of the dimension that the groups share. So
a call with a new count of rows is checked again, but seldom planned again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering import torch_grouped
from tilewright.lowering.coded import with_weight_apart
from tilewright.lowering.grouped_call import RAGGED_DIMENSIONS, GroupedCall, GroupedForm, form_of
from tilewright.lowering.grouped_operands import HostWords, describe_grouped
from tilewright.ops import programs, requests
from tilewright.ops.group_bounds import counts_of
from tilewright.ops.group_layouts import GroupShapes
from tilewright.planning import choice, fusion
from tilewright.planning.work import ragged_capacity
from tilewright.runtime import cache, history, recording
from tilewright.runtime.launch import TensorList
from tilewright.runtime.placeholders import Placeholder, need_tensors
from tilewright.spec.call import Call, Indices, first, is_listed, members, transposed
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import Device, Gated, Problem
from tilewright.spec.quantized import Quantized
from tilewright.spec.scaling import arranged_in_groups, check_blocks_suffice


def product_of(
    call: Call, groups: GroupShapes, activation: str | Gated | None, out: Any, bounds: Sequence[int] | None
) -> GroupedCall:
    """A checked call as the backends take it. `bounds` are the values of its bounds, if the host knows them."""
    (a, b, bias, c, _, preact_out), grouping = call.matrices, call.grouping
    assert grouping is not None
    scales = arranged_in_groups(call.scales, groups.a, groups.b, groups.weights)
    if isinstance(bias, Tensor) and bias.dim() == 1:
        bias = bias.expand(groups.weights, -1)
    if call.epilogue.beta == 0:
        c = None
    elif isinstance(c, Tensor) and c.shape != groups.result:
        c = c.expand(groups.result)
    cut: Any = groups.layout
    if cut == "columns":
        cut, (b, a, c, out, preact_out) = "rows", map(transposed, (a, b, c, out, preact_out))
        scales = scales.transposed()
    sizes, cumulative = _for_backend(grouping.bounds, a), grouping.cumulative
    if groups.pieces is not None:
        sizes = bounds = groups.pieces
        cumulative = False
    if scales.given and cut == "depth" and bounds is not None:
        check_blocks_suffice(scales, counts_of(bounds, cumulative))
    indices = _for_backend(grouping.weight_indices, a)
    described = (sizes, cumulative, indices, activation)
    return GroupedCall(cut, a, b, bias, c, out, preact_out, *described, scales=scales, zero_spare=grouping.zero_spare)


def run(call: GroupedCall, alpha: float, beta: float, request: Request) -> tuple[Any, int]:
    """Run the product, or on placeholders add its step.

    Returns its program and the length to pass it, if other tensors of these layouts need no more than that.
    """
    if not any(member.numel() for member in members(call.out)):
        return None, 0
    call, like = _simplest(call), first(call.a)
    place = like.device
    form, length = form_of(call, alpha != 1, programs.uses_tf32(like.dtype, requests.device_of(place)))
    key = (form, request, place, requests.surroundings(place))
    if (known := cache.recall(key)) is None:
        known = cache.remember(key, _prepare(form, request, place))
        if known[0] is not None and not isinstance(like, Placeholder) and programs.runs_kernels(place):
            history.note(_bind_ahead, _at_length(form, 0), history.ROWS, *requests.settle_on(place, request), place)
    program, words = known
    if program is None:
        need_tensors(like)
        recording.count_torch_product()
        torch_grouped.run(call, alpha, beta, request.batch_invariant)
        return None, 0
    matrices: Sequence[Any] = call.matrices
    buffers: list[Any] = [TensorList(each) if is_listed(each) else each for each in matrices]
    indices = [None if is_listed(each) else each for each in (call.bounds, call.weight_indices)]
    routed = call.gather or call.backward
    buffers += (*call.scales[:2], *indices, routed.slots if routed else None, call.out_scale)
    buffers += (call.backward.weights, call.backward.dots, call.ups) if call.backward else (None, None, call.ups)
    if isinstance(call.b, Quantized):
        buffers = with_weight_apart(buffers)
    if isinstance(like, Placeholder):
        _add_step(like, program, buffers, length, (alpha, beta))
    elif words.count:
        from tilewright.lowering.upload import upload  # it imports Triton

        program([*buffers, upload(words.values(call), place)], length, (alpha, beta))
        return None, 0
    else:
        program(buffers, length, (alpha, beta))
    return program, length


def plan_for(call: GroupedCall, alpha: float, card: Device, request: Request) -> Plan:
    call = _simplest(call)
    form, length = form_of(call, alpha != 1, programs.uses_tf32(first(call.a).dtype, card))
    problem = describe_grouped(form, HostWords()).problem
    if call.cut != "slabs":
        problem = problem._replace(m=length) if call.cut == "rows" else problem._replace(k=length)
    return replace(choice.explain(problem, card, request), _form=form)


def gains_by_gathering(call: GroupedCall, request: Request) -> bool:
    """Whether the product should pick its tokens itself, or they should first be copied into place."""
    return bool(_ask(fusion.gains_by_gathering, call, request))


def gains_by_differentiating(call: GroupedCall, request: Request) -> bool:
    """Whether the product should run its backward epilogue, or a pass should follow a plain product."""
    return bool(_ask(fusion.gains_by_differentiating, call, request))


def plan_that_quantizes(call: GroupedCall, request: Request) -> Plan | None:
    """The plan to pin if the product should quantise its bf16 result itself; None if another kernel should."""
    return _ask(fusion.plan_that_quantizes, call, request)


def _ask(question: Callable[[Problem, Device, Request], Any], call: GroupedCall, request: Request) -> Any:
    place = first(call.a).device
    key = (form_of(call, scaled=False, tf32=False)[0], request, place, requests.surroundings(place), question)
    answers = cache.recall(key)
    if answers is None:
        problem = describe_grouped(key[0], HostWords()).problem
        device, settled = requests.settle_on(place, request)
        answers = cache.remember(key, [question(problem, device, settled)])
        if answers[0]:  # otherwise another product runs, and is noted then
            programs.note_product(problem, settled)
    return answers[0]


def _add_step(like: Placeholder, program: Any, buffers: list[Any], length: int, factors: tuple[float, float]) -> None:
    slots = [None if each is None else each.slot for each in buffers]

    def step(tensors: list[Any], stream: int) -> None:
        program([None if slot is None else tensors[slot] for slot in slots], length, factors)

    like.builder.add(step, [slot for slot in slots if slot is not None])


def _for_backend(indices: Indices | None, a: Any) -> Indices | None:
    return indices.tolist() if isinstance(indices, Tensor) and indices.is_cpu and not first(a).is_cpu else indices


def _simplest(call: GroupedCall) -> GroupedCall:
    """Equal pieces of a column-major `a` are run as full slabs, which need no copy unless they have 8 bits."""
    if call.cut != "rows" or not is_listed(call.a) or call.a[0].stride(1) == 1:
        return call
    if call.a[0].dtype.itemsize == 1 or any(piece.shape != call.a[0].shape for piece in call.a):
        return call

    def as_slabs(matrices: Any) -> Any:
        return matrices.unflatten(0, (len(call.a), len(call.a[0]))) if isinstance(matrices, Tensor) else matrices

    outputs = {name: as_slabs(getattr(call, name)) for name in ("c", "out", "preact_out")}
    return call._replace(cut="slabs", bounds=None, **outputs)


def _at_length(form: GroupedForm, capacity: int) -> GroupedForm:
    """The form with another length of the dimension that its groups share out."""
    layouts = [
        each._replace(shape=(each.shape[0], capacity) if dim else (capacity, each.shape[1]))
        if each and dim is not None
        else each
        for each, dim in zip(form.layouts, RAGGED_DIMENSIONS[form.cut], strict=True)
    ]
    return form._replace(layouts=tuple(layouts))


def _bind_ahead(form: GroupedForm, length: int, device: Device, request: Request, place: torch.device) -> None:
    programs.bind_ahead(
        describe_grouped(_at_length(form, ragged_capacity(length)), HostWords()), device, request, place
    )


def _prepare(form: GroupedForm, request: Request, place: torch.device) -> tuple[Any, HostWords]:
    """The program, or None if torch runs the product; and what each call must upload for it."""
    (device, request), words = requests.settle_on(place, request), HostWords()
    return programs.prepare(describe_grouped(form, words), device, request, place), words
