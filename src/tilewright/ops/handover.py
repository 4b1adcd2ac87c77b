"""Leave a repeated product to torch's own autograd node, where torch would run it and both its gradients anyway.

The bits are the same, and the host spends less. But a budget, a trace or an unaligned gradient may yet come with the
backward pass. So a hook looks for those, and can make torch's node run our products.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.ops import forms, programs
from tilewright.ops.auxiliary import passes_for_backward
from tilewright.ops.repeats import Multiply
from tilewright.runtime import budgets, recording
from tilewright.runtime.devices import prepare_cublas
from tilewright.spec.call import Call, Operand
from tilewright.spec.plan import Request
from tilewright.spec.problem import INPUT_DTYPES, TMA_ALIGNMENT
from tilewright.storage import store

Product = Callable[[Tensor, Tensor, Any], Tensor]
"""Takes `a`, `b`, and a bias or None."""


class Handover:
    """Repeats a call that is one call of the vendor library and needs gradients, on torch's node while that will do."""

    def __init__(self, call: Call, on_library: Product, recorded: Product, multiply: Multiply) -> None:
        """`recorded` repeats it on our node. `call` has no options but a backend."""
        a, b, bias, _, _, _ = call.matrices
        self._form = forms.form_of(a, b, bias, call.request.backend, 1 if call.b.transposed else -1)
        self._on_library, self._recorded, self._multiply = on_library, recorded, multiply
        self._generation = store.generation
        self._saved_names = "_saved_self" if bias is None else "_saved_mat1", "_saved_mat2"

    @functools.cached_property
    def _will_do(self) -> bool:
        """It is worked out on the first repeat, which a count of rows may never have."""
        card, request = forms.settled(self._form)
        return all(forms.goes_to_torch(each, card, request) for each in forms.problems_of(self._form, card))

    def record(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        # A checkpoint must save the same tensors in both its runs, of which only one may be a repeat.
        if not self._will_do or _top_saved_tensors_default_hooks(True) is not None:
            return self._recorded(a, b, bias)
        is_batch = a.dim() > 2
        result: Any = self._on_library(a.flatten(0, -2) if is_batch else a, b, bias)
        result.grad_fn.register_prehook(self._before_backward)
        return torch.ops.aten._unsafe_view.default(result, (*a.shape[:-1], -1)) if is_batch else result

    def _before_backward(self, grads: tuple[Any, ...]) -> None:
        if is_dynamo_compiling() or grads[0] is None:
            return
        if (
            _is_usual(grads[0])
            and self._has_operands()
            and self._generation == store.generation  # `record_shapes` changes it too
            and recording.active is None
            and not (programs.shape_logs or is_grad_enabled() or _is_any_autocast_enabled())
            and not (budgets.ever_entered and budgets.enclosing() is not None)
        ):
            prepare_cublas(self._form.place)  # autograd's thread has a handle of its own
        else:
            self._take_back()

    def _has_operands(self) -> bool:
        """False if the memory of one that the node saved has been freed, which torch would not notice."""
        node = torch._C._current_autograd_node()
        for name in self._saved_names:
            saved = getattr(node, name, None)
            if saved is not None and not saved.untyped_storage().nbytes():
                return False
        return True

    def _take_back(self) -> None:
        """Make the node that is about to run do as ours would. That is slow, so later calls get ours.

        Autograd restores this thread's modes and autocast after each node, even one that raises.
        """
        self._will_do = False
        products = _OurProducts(self._multiply, Request(backend=self._form.backend))
        torch.set_autocast_enabled(self._form.place.type, False)
        torch._C._push_on_torch_dispatch_stack(products)
        if is_grad_enabled():

            def follow_into_second_derivatives(*_: Any) -> None:
                once.remove()
                for each in products.results:
                    if each.grad_fn is not None:
                        each.grad_fn.register_prehook(lambda grads: self._take_back())

            once = torch._C._current_autograd_node().register_hook(follow_into_second_derivatives)


def _is_usual(grad: Tensor) -> bool:
    """Whether it lies as the gradient did that the planner was asked about."""
    try:
        return type(grad) is Tensor and grad.is_contiguous() and not grad.data_ptr() % TMA_ALIGNMENT
    except RuntimeError:  # sparse and batched tensors cannot say
        return False


class _OurProducts(TorchDispatchMode):
    """Runs the products of torch's node, and its sum for a bias, as those of our backward pass."""

    def __init__(self, multiply: Multiply, request: Request) -> None:
        super().__init__()
        self._multiply, self._request = multiply, request
        self.results: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import the compiler

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        # The node's other hooks run under this mode too, and may multiply in any dtype.
        if operator is torch.ops.aten.mm.default and arguments[0].dtype in INPUT_DTYPES:
            left, right = map(Operand, arguments)
            with torch.no_grad():  # autograd has recorded it already
                self.results.append(self._multiply(Call(left, right, request=self._request)))
            return self.results[-1]
        if operator is torch.ops.aten.sum.dim_IntList and arguments[1:] == ([0], True):
            grad = arguments[0]
            return passes_for_backward(grad, self._request).sum(grad, [0], grad.dtype, 1.0)
        return operator(*arguments, **keywords or {})
