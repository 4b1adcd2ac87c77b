"""When a layer should call `F.linear` itself.

Eager decoding waits for the host, which needs longer to reach any kernel through `tw.linear`. So a product that `auto`
would hand to one call of torch's goes straight there. The answer is worked out once for each form.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled, _len_torch_dispatch_stack
from torch.nn import Parameter

from tilewright.ops import eager, programs, requests
from tilewright.ops.auxiliary import autocast
from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.call_check import check
from tilewright.planning import choice, evidence
from tilewright.runtime import budgets, partitions, recording
from tilewright.runtime.cache import layout_of
from tilewright.runtime.devices import prepare_cublas
from tilewright.spec.call import Call, Epilogue, Operand
from tilewright.spec.plan import Request
from tilewright.spec.problem import Device, Problem
from tilewright.storage import store

_MOST_FORMS = 4096
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # a build without CUDA has none

_answers: dict[tuple[Any, ...], bool] = {}


class Memory:
    """A layer's last call that took the shortcut. It is one tuple, so that no thread sees half of a change."""

    __slots__ = ("last",)

    def __init__(self) -> None:
        self.last: tuple[Any, ...] = (None, -1, None, None)
        """Its sketch, GPU, stream and precision."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer has other weights."""
        return Memory, ()


def applies(x: Tensor, weight: Tensor, bias: Tensor | None, memory: Memory | None) -> bool:
    """This runs on every call. Dynamo cannot trace it.

    Inside a model the processor's caches are cold, and each question to torch costs about half a microsecond. So a
    repeat of the layer's last call is recognised by as few as will do. Time a change there, and not in a tight loop.
    """
    if (
        # A backward pass must see the budget or the recording of its own time, and a checkpoint must save the same
        # tensors when it runs again. Only one route for all calls with gradients can promise that.
        is_grad_enabled()
        or type(x) is not Tensor
        or (type(weight) is not Parameter and type(weight) is not Tensor)
        or recording.active is not None
        or programs.shape_logs
        or _len_torch_dispatch_stack()
        or (budgets.ever_entered and budgets.enclosing() is not None)
        or (partitions.ever_entered and partitions.is_inside_block())
    ):
        return False
    if memory is None:
        return _look_up(x, weight, bias)
    try:
        # Within one layer, the weight's address stands for both tensors' dtype and device, and for all sizes but one.
        sketch = (
            x.nbytes,
            x.is_contiguous() and x.dim(),
            x.data_ptr() % 16,
            weight.data_ptr(),
            bias is None,
            _is_any_autocast_enabled(),
            store.generation,
        )
    except RuntimeError:  # sparse and batched tensors cannot say
        return False
    last_sketch, gpu, stream, precision = memory.last
    if (
        sketch == last_sketch
        and (stream is None or stream == _current_stream(gpu))
        and (precision is None or precision == _precision(x.dtype))
    ):
        return True
    answer = _look_up(x, weight, bias)
    if answer and x.is_contiguous():  # a sketch cannot tell other layouts apart
        memory.last = sketch, *_setting(x)
    return answer


def _look_up(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    try:
        form = (layout_of(x), layout_of(weight), layout_of(bias), _setting(x), store.generation)
    except RuntimeError:  # some nested and sparse tensors cannot say
        return False
    answer = _answers.get(form)
    return _decide(form, x, weight, bias) if answer is None else answer


def _setting(x: Tensor) -> tuple[int, int | None, object]:
    """The GPU, the stream and the precision.

    The stream stands for its partition, as asking the driver is slow. Should a partition ever get a handle that was
    seen before, the hardware still confines torch to it.
    """
    gpu = x.get_device()
    return gpu, _current_stream(gpu) if x.is_cuda else None, _precision(x.dtype)


def _precision(dtype: torch.dtype) -> object:
    """The settings that decide how an input is multiplied. None if only turning autocast on could change that."""
    cast_to = _is_any_autocast_enabled() and torch.get_autocast_dtype("cuda")
    return (cast_to, programs.allows_tf32()) if dtype is torch.float32 else cast_to or None


def _decide(form: tuple[Any, ...], x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    with torch._C.DisableTorchFunction():  # a default device is a mode, which changes nothing here
        if needs_dispatcher(x, weight, bias):
            return False
        try:
            problem, card, request = _product_of(x, weight, bias)
        except (TypeError, ValueError):  # the long way names the fault, or finds that only torch can run it
            return False
    if len(_answers) >= _MOST_FORMS:
        _answers.clear()
    answer = _answers[form] = _rounds_once(x, bias) and goes_to_torch(problem, card, request)
    if answer:
        prepare_cublas(x.device)
    return answer


def _product_of(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Problem, Device, Request]:
    epilogue = Epilogue(None if bias is None else _as_if_cast(bias))
    call = Call(Operand(_as_if_cast(x)), Operand(_as_if_cast(weight), None, weight.dim() > 1), epilogue)
    checked = check(call)
    card, request = requests.settle_on(x.device, checked.request)
    return eager.dense_operands(call, checked, card).problem, card, request


def _as_if_cast(tensor: Tensor) -> Tensor:
    """In autocast's dtype, but unwritten. A graph that is being captured would repeat a real cast on every replay."""
    dtype = autocast(tensor.new_empty(0)).dtype
    return tensor if dtype == tensor.dtype else torch.empty_like(tensor, dtype=dtype)


def _rounds_once(x: Tensor, bias: Tensor | None) -> bool:
    """On other inputs `F.linear` rounds the product, and then its sum with the bias."""
    return bias is None or x.dim() == 2 or (x.dim() > 2 and x.is_contiguous() and bias.is_contiguous())


def goes_to_torch(problem: Problem, card: Device, request: Request) -> bool:
    """Whether `auto` runs this product on torch, and `F.linear` keeps the error bound there."""
    if choice.choose(problem, card, request).backend != "torch":
        return False
    return evidence.fits_library(problem, card) if card.is_gpu else problem.epilogue.bias in (None, problem.dtype)
