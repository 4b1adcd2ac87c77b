"""Run a checked grouped call on its backend. It is planned and bound once for each form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.lowering import torch_grouped
from tilewright.lowering.grouped_call import GroupedCall
from tilewright.lowering.grouped_forms import GroupedForm, form_of
from tilewright.lowering.grouped_operands import describe_grouped
from tilewright.lowering.host_words import HostWords
from tilewright.ops import eager, observing, requests
from tilewright.planning import choice
from tilewright.runtime import recording
from tilewright.runtime.launch import TensorList
from tilewright.runtime.tape import this_thread
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import Device, Problem


class _Prepared(NamedTuple):
    program: Any
    """None if torch runs the product."""
    words: HostWords


def run(call: GroupedCall, alpha: float, beta: float, request: Request) -> None:
    first = _first_matrix(call)
    if first is None:
        return
    call, place = _simplest(call), first.device
    device = eager.device_of(place)
    form, length = form_of(call, alpha != 1, eager.uses_tf32(first.dtype, device))
    key = (form, request, place, requests.surroundings(place))
    program, words = eager.recall(key) or eager.remember(key, _prepare(form, request, place, device))
    tape = this_thread.tape
    if tape and (program is None or words.count or alpha == 0):  # a signature takes -0.0 for 0.0
        tape.spoil()
    if program is None:
        recording.count_torch_product()
        torch_grouped.run(call, alpha, beta, request.batch_invariant)
        return
    buffers = [each if each is None or isinstance(each, Tensor) else TensorList(each) for each in call.matrices]
    buffers += (
        call.scales.a,
        call.scales.b,
        call.bounds if isinstance(call.bounds, Tensor) else None,
        call.weight_indices if isinstance(call.weight_indices, Tensor) else None,
        call.gather.slots if call.gather else None,
        call.out_scale,
    )
    if words.count:
        from tilewright.lowering.upload import upload  # it imports Triton

        buffers.append(upload(words.values(call), place))
    elif tape:
        tape.note_product(program, buffers, length, (alpha, beta))
    program(buffers, length, (alpha, beta))


def plan_for(call: GroupedCall, alpha: float, request: Request, device: str | Device | torch.device | None) -> Plan:
    first = call.a if isinstance(call.a, Tensor) else call.a[0]
    card, request = eager.settle_on(eager.place_of(device, first), request)
    call = _simplest(call)
    form, length = form_of(call, alpha != 1, eager.uses_tf32(first.dtype, card))
    problem = describe_grouped(form, HostWords()).problem
    if call.cut != "slabs":
        problem = problem._replace(m=length) if call.cut == "rows" else problem._replace(k=length)
    return replace(choice.explain(problem, card, request), _form=form)


def gains_by_gathering(call: GroupedCall, request: Request) -> bool:
    """Whether the product should pick its rows itself, or they should first be copied into place."""
    return bool(_ask(choice.gains_by_gathering, call, request))


def plan_that_quantizes(call: GroupedCall, request: Request) -> Plan | None:
    """The plan to pin if the product should quantise its bf16 result itself; None if a pass should."""
    return _ask(choice.plan_that_quantizes, call, request)


def _ask(question: Callable[[Problem, Device, Request], Any], call: GroupedCall, request: Request) -> Any:
    assert isinstance(call.a, Tensor)
    place = call.a.device
    key = (form_of(call, scaled=False, tf32=False)[0], request, place, requests.surroundings(place), question)
    answers = eager.recall(key)
    if answers is None:
        problem = describe_grouped(key[0], HostWords()).problem
        device, settled = eager.settle_on(place, request)
        observing.note_product(problem, settled)
        answers = eager.remember(key, [question(problem, device, settled)])
    return answers[0]


def _simplest(call: GroupedCall) -> GroupedCall:
    """Equal pieces of a column-major `a` are run as full slabs, which need no copy unless they have 8 bits."""
    if call.cut != "rows" or isinstance(call.a, Tensor) or call.a[0].stride(1) == 1:
        return call
    if call.a[0].dtype.itemsize == 1 or any(piece.shape != call.a[0].shape for piece in call.a):
        return call

    def as_slabs(matrices: Any) -> Any:
        return matrices.unflatten(0, (len(call.a), len(call.a[0]))) if isinstance(matrices, Tensor) else matrices

    outputs = {name: as_slabs(getattr(call, name)) for name in ("c", "out", "preact_out")}
    return call._replace(cut="slabs", bounds=None, **outputs)


def _first_matrix(call: GroupedCall) -> Tensor | None:
    """Of `a`; None if there is no output to write."""
    if not (call.out.numel() if isinstance(call.out, Tensor) else any(member.numel() for member in call.out)):
        return None
    return call.a if isinstance(call.a, Tensor) else call.a[0]


def _prepare(form: GroupedForm, request: Request, place: torch.device, device: Device) -> _Prepared:
    request, words = requests.settle(request, device, place), HostWords()
    operands = describe_grouped(form, words)
    plan = eager.plan_to_run(operands.problem, device, request)
    return _Prepared(eager.program_for(operands, plan, device, request, place), words)
