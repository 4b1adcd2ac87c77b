"""Decide whether a layer is plain `F.linear`, as it is wherever `auto` would give its products to torch.

That spares the host the way through `tw.linear`, and every tool that knows torch's own operations sees them. A
checkpoint must save the same tensors when it runs again, so the answer does not depend on who watches an eager call.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled, _is_tracing
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from tilewright.ops import forms, programs
from tilewright.ops.autocast import autocast_dtype
from tilewright.ops.bypass import PLAIN_TYPES, is_transformed
from tilewright.ops.forms import Form
from tilewright.runtime import budgets, partitions, recording
from tilewright.runtime.devices import prepare_cublas
from tilewright.storage import store


class Layer(NamedTuple):
    """One call of a layer that has no keyword but a `backend` of `auto` or `torch`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    backend: str
    step: int
    """1, or -1 for a `[K, N]` weight. A view that turned it would be one more operation for a dispatch mode to see."""


class Memory:
    """What lets a layer that was `F.linear` see in a few questions that it still is.

    Eager decoding waits for the host. Inside a model the processor's caches are cold, and each question to torch costs
    about half a microsecond. Time a change there, and not in a tight loop.
    """

    __slots__ = ("known",)

    def __init__(self) -> None:
        self.known: tuple[Any, ...] = (None, None, None, None, 1)
        """The weight's address, the records' generation, the precision, the input's size if the answer is only for
        that many without gradients, and the grain of safe inputs. As one tuple, no thread sees half of a change."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer has other weights."""
        return Memory, ()

    def covers(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """Within one layer, the weight's address stands for its dtype, device and sizes."""
        address, generation, precision, size, grain = self.known
        try:
            return (
                generation == store.generation  # `record_shapes` changes it too
                and type(x) is Tensor
                and weight.data_ptr() == address
                and x.is_contiguous()
                and not x.data_ptr() % 16
                and (bias is None or x.dim() > 1)
                and (size is None or not (is_grad_enabled() or _is_tracing() or size != x.numel()))
                and (
                    grain == 1
                    or not (_is_tracing() or (is_grad_enabled() and x.numel() % grain and weight.requires_grad))
                )
                and (precision is None or precision == _precision(weight))
                and recording.active is None
                and not (budgets.ever_entered and (is_grad_enabled() or budgets.enclosing() is not None))
                and not (partitions.ever_made and _is_partitioned(x))
            )
        except RuntimeError:  # sparse and batched tensors cannot say
            return False


def applies(layer: Layer, memory: Memory | None) -> bool:
    """Whether this call, on tensors that `tw.linear` takes, should be `F.linear`."""
    x, weight, bias, _, _ = layer
    if weight.dim() != 2 or autocast_dtype(x) != autocast_dtype(weight):
        return False
    if is_dynamo_compiling() or type(x) not in PLAIN_TYPES or is_transformed():
        return _applies_in_graph(layer)
    if type(weight) not in (Parameter, Tensor) or budgets.of_forward() is not None or _is_partitioned(x):
        return False
    # On other inputs `F.linear` rounds the product, and then its sum with the bias.
    if not (bias is None or x.dim() == 2 or (x.dim() > 2 and x.is_contiguous() and bias.is_contiguous())):
        return False
    form = forms.form_of(*layer)
    is_usual = x.is_contiguous() and not x.data_ptr() % 16
    at_any_rows = is_usual and forms.goes_straight(
        Form(None, form.weight, form.bias, (False, False), form.place, form.backend)
    )
    grain = forms.grain_of_safe_inputs(form)
    answer = (at_any_rows and (grain == 1 or not form.gradients[1])) or forms.goes_straight(form)
    if answer:
        prepare_cublas(form.place)
    if answer and is_usual and memory is not None and not programs.shape_logs:
        size = None if at_any_rows else x.numel()
        memory.known = weight.data_ptr(), store.generation, _precision(weight), size, grain
    return answer


def report(layer: Layer, result: Tensor) -> None:
    """Do for an eager `F.linear` what `tw.linear` does round a product that it hands to torch, in both passes."""
    x = layer.x
    if is_dynamo_compiling() or type(x) not in PLAIN_TYPES or is_transformed():
        return
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    if not (is_captured or recording.active is not None or programs.shape_logs or budgets.ever_entered):
        return
    form = forms.form_of(*layer)
    _report_products(form, is_backward=False)
    # Writing to a view gives it a new node, so the hook goes on that of its base.
    node = (result if result._base is None else result._base).grad_fn
    if node is not None:
        node.register_prehook(lambda grads: _report_products(form, is_backward=True))


def _report_products(form: Form, is_backward: bool) -> None:
    prepare_cublas(form.place)  # autograd's thread has a handle of its own
    for _ in range(sum(form.gradients) if is_backward else 1):
        recording.count_torch_product()
    if programs.shape_logs:
        card, request = forms.settled(form)
        forward, *backward = forms.problems_of(form, card)
        for problem in backward if is_backward else [forward]:
            programs.note_product(problem, request)
    if is_backward and budgets.limits(form.place):
        warnings.warn(
            "tw.sm_budget round backward() does not limit a layer that ran as F.linear; "
            "enter a budget round the forward pass too, which may be of all the card's SMs",
            stacklevel=1,
        )


def _applies_in_graph(layer: Layer) -> bool:
    """For a call that is traced or transformed. Dynamo guards on all that is read here."""
    if budgets.enclosing() is not None or partitions.is_inside_block():
        return False
    if recording.active is not None or len(programs.shape_logs) > 0:  # only our operator can report from a graph
        return False
    return is_transformed() or forms.goes_straight_in_graph(*layer)


def _is_partitioned(x: Tensor) -> bool:
    """Asking the driver is slow, so a stream counts only once `partition_sms` has made one."""
    return partitions.ever_made and (partitions.is_inside_block() or partitions.probe_of(x.device)() is not None)


def _precision(weight: Tensor) -> object:
    """The settings that decide how a weight is multiplied. None for 16 bits, which autocast leaves at 16."""
    if weight.dtype is not torch.float32:
        return None
    return _is_any_autocast_enabled() and autocast_dtype(weight), programs.allows_tf32()
