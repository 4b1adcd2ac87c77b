"""The product of a linear layer, which must do whatever `F.linear` does; and when any layer steps aside for torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting

from tilewright.nn import shortcut, whole_sums
from tilewright.nn.options import Keywords
from tilewright.ops.bypass import PLAIN_TYPES, is_transformed
from tilewright.ops.dtensors.sharding import is_dtensor
from tilewright.ops.products import linear, matmul
from tilewright.runtime import budgets
from tilewright.spec.problem import INPUT_DTYPES, dtype_name

# These stand for plain tensors while a graph is traced.
_TRACED_TYPES = (FakeTensor, FunctionalTensor)
_ONNX = "the model is being exported to ONNX"


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, keywords: Keywords, memory: shortcut.Memory | None = None
) -> Tensor:
    """`F.linear` with a layer's keywords."""
    if memory is not None and not is_dynamo_compiling() and memory.covers(x, weight, bias):
        return F.linear(x, weight, bias)
    result = _on_torch(lambda: F.linear(x, weight, bias), x, weight, bias, keywords, memory)
    return held_for_pipelines(linear(x, weight, bias, **keywords)) if result is None else result


def project_transposed(
    original: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor, bias: Tensor, keywords: Keywords, memory: Any
) -> Tensor:
    """The same for a `[K, N]` weight, of which autocast would not keep a view's cast. `original` is torch's way."""
    if memory is not None and not is_dynamo_compiling() and memory.covers(x, weight, bias):
        return original(x)
    result = _on_torch(lambda: original(x.contiguous()), x, weight, bias, keywords, memory, step=-1)
    if result is not None:
        return result
    if "precision" in keywords:  # nothing is cast then
        return held_for_pipelines(linear(x, weight.mT, bias, **keywords))
    return held_for_pipelines(matmul(x, weight, bias=bias, **keywords))


def _on_torch(
    run: Callable[[], Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    keywords: Keywords,
    memory: Any,
    step: int = 1,
) -> Tensor | None:
    """`run()` if only torch can run the product, or torch would run it anyway. Otherwise None."""
    if _runs_on_shards(x, weight, bias, keywords, step):
        return None
    if is_transformed() and is_plain(x) and is_plain(weight):
        run = lambda: whole_sums.transformed_linear(x, weight if step == 1 else weight.mT, bias)  # noqa: E731
    obstacle = obstacle_to({"input": x, "weight": weight, "bias": bias})
    # Under `torch.jit.trace`, sizes are tensors.
    is_jit_traced = not is_dynamo_compiling() and _is_tracing()
    if obstacle is None and bias is not None and not is_jit_traced and bias.shape != weight.shape[::step][:1]:
        obstacle = "the bias is not one value for each output feature"
    if obstacle is not None:
        check_torch_will_do(x, keywords, obstacle)
        return run()
    if _first_broken(keywords) is not None:
        return None
    if is_jit_traced:
        return run() if budgets.enclosing() is None and whole_sums.can_be_jit_traced(weight, step) else None
    layer = shortcut.Layer(x, weight, bias, keywords.get("backend", "auto"), step)
    if not shortcut.applies(layer, memory):
        return None
    result = run()
    shortcut.report(layer, result)
    return result


def _runs_on_shards(x: Any, weight: Any, bias: Any, keywords: Keywords, step: int) -> bool:
    """Whether `tw.linear` takes these DTensors. Ranks must agree on that, so it does not depend on a shard's shape."""
    if not (is_dtensor(weight) and is_dtensor(x) and (bias is None or is_dtensor(bias))):
        return False
    if keywords == {"backend": "torch"} or is_transformed() or weight.dim() != 2 or x.dtype not in INPUT_DTYPES:
        return False
    if bias is not None and bias.shape != weight.shape[::step][:1]:
        return False
    return obstacle_to({"weight": weight._local_tensor, "bias": None if bias is None else bias._local_tensor}) is None


def obstacle_to(tensors: dict[str, Tensor | None]) -> str | None:
    """Why only torch can run a layer on these tensors, if so."""
    if not is_dynamo_compiling() and (is_exporting() or _is_tracing()) and torch.onnx.is_in_onnx_export():
        return _ONNX
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not is_plain(tensor):
            return f"the {name} is a {type(tensor).__name__}"
        if tensor.dtype not in INPUT_DTYPES:
            return f"the {name} has dtype {dtype_name(tensor.dtype)}"
        if tensor.is_nested or tensor.layout != torch.strided:
            return f"the {name} is nested or sparse"
    return "forward-mode derivatives are on" if forward_ad._current_level >= 0 else None


def is_plain(tensor: Tensor) -> bool:
    """A subclass, such as a quantised weight, has rules for torch's product and none for ours."""
    return type(tensor) in PLAIN_TYPES or type(tensor) in _TRACED_TYPES


def steps_aside(x: Tensor, weights: dict[str, Tensor | None], keywords: Keywords) -> bool:
    """Whether a layer of groups or experts must run in torch's own operations. It raises if a keyword forbids that."""
    obstacle = obstacle_to(weights)
    if obstacle is not None:
        check_torch_will_do(x, keywords, obstacle)
        return True
    # Our operators have rules for only some transforms, and a later `vmap` over the backward pass cannot be foreseen.
    return is_transformed() and _first_broken(keywords) is None and not budgets.limits(x.device)


def check_torch_will_do(x: Tensor, keywords: Keywords, obstacle: str) -> None:
    cause = f"{obstacle}, so only torch can run this layer"
    if obstacle == _ONNX:  # the other keywords say how to launch a kernel, which is for the file's runtime to choose
        keywords = {name: value for name, value in keywords.items() if name in ("batch_invariant", "precision")}
    elif _first_broken(keywords) is None and budgets.limits(x.device):
        sms = budgets.enclosing()
        raise ValueError(f"{cause}, and it cannot keep to tw.sm_budget({sms}); use tw.partition_sms, which confines it")
    name = _first_broken(keywords)
    if name is not None:
        raise ValueError(f"{cause}, and it cannot keep to {name}={keywords[name]!r}; leave {name} unset for this layer")


def _first_broken(keywords: Keywords) -> str | None:
    """The name of a keyword that torch would ignore."""
    for name, value in keywords.items():
        if name != "backend" or value != "torch":
            return name
    return None


def held_for_pipelines(result: Tensor) -> Tensor:
    """Keep our autograd node alive for a pipeline schedule that computes the weights' gradients in a later pass.

    Such a schedule drops the graph, and keeps each layer's node and the gradient that reached it. But a node that is
    written in Python is not owned by its Python object. So one of torch's follows ours, and the gradient holds that.
    """
    if is_dynamo_compiling() or "torch.distributed.pipelining" not in sys.modules:
        return result
    if type(result) is not Tensor or result.grad_fn is None:
        return result
    result = torch.ops.aten._unsafe_view(result, result.shape)  # unlike a view, it can be detached in place
    result.grad_fn.register_hook(_tie_node_to_gradient)
    return result


def _tie_node_to_gradient(passed_on: tuple[Any, ...], received: tuple[Any, ...]) -> None:
    # A gradient with a history of its own might lead back to the node, and neither would ever be freed.
    if passed_on[0] is not None and not passed_on[0].requires_grad:
        passed_on[0]._tilewright_node = torch._C._current_autograd_node()
