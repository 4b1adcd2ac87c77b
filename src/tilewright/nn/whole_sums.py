"""Keep cuBLAS from dropping terms where a layer must be torch's own operations: under `torch.func` and `torch.jit`."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tilewright.ops import requests
from tilewright.ops.autocast import autocast_dtype
from tilewright.planning.dropped_terms import layer_may_lose_terms


def transformed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on wider operands if cuBLAS might drop terms. Every transform has rules for both."""
    if is_dynamo_compiling():
        _keep_whole_in_graphs()
    return _linear(x, weight, bias)


class TransformedProducts(TorchFunctionMode):
    """A mode that runs `F.linear`, and `@` with a matrix, as `transformed_linear` does. It is for others' code."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            return _linear(args[0], args[1], args[2] if len(args) > 2 else None)
        if func is Tensor.matmul and args[1].dim() == 2:
            return _linear(args[0], args[1].mT, None)
        return func(*args, **(kwargs or {}))


def can_be_jit_traced(weight: Tensor, step: int) -> bool:
    """Whether cuBLAS keeps all terms of `F.linear` at every count of rows, as a traced graph takes any count."""
    n, k = (1, *torch.ops.aten.size(weight)[::step])[-2:]  # its `shape` would hold tensors
    card = requests.device_of(weight.device)
    return not layer_may_lose_terms(None, n, k, autocast_dtype(weight), card, weight.requires_grad)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = autocast_dtype(weight)
    if weight.dim() != 2 or autocast_dtype(x) != dtype or dtype.itemsize != 2 or not _may_lose_terms(x, weight, dtype):
        return F.linear(x, weight, bias)
    # Autocast would narrow fp32 again, in the backward pass too.
    wide = torch.float64 if torch.is_autocast_enabled(x.device.type) else torch.float32
    x, weight = x.to(dtype).to(wide), weight.to(dtype).to(wide)
    return F.linear(x, weight, None if bias is None else bias.to(dtype).to(wide)).to(dtype)


def _may_lose_terms(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether cuBLAS might drop terms in either pass of a transformed layer.

    A transform may yet ask for any gradient, and `vmap` folds its dimension into the rows or the outputs.
    """
    k, card = int(weight.shape[1]), requests.device_of(weight.device)
    return any(
        layer_may_lose_terms(rows if isinstance(rows, int) else None, int(n), k, dtype, card, trained=True)
        for rows, n in itertools.product(_counts_of_rows(x, k), _counts_of_rows(weight, k))
    )


def _counts_of_rows(matrix: Tensor, k: int) -> list[int]:
    """The tensor's rows as each transform sees them, and then as they lie in memory."""
    beneath = _counts_of_rows(get_unwrapped(matrix), k) if is_functorch_wrapped_tensor(matrix) else []
    return [matrix.numel() // max(k, 1), *beneath]


def _keep_whole_in_graphs() -> None:
    """Tell Dynamo not to look inside `_linear`.

    Dynamo cannot unwrap a tensor, and what traces its graph can. Saying so any sooner would import the compiler.
    """
    torch.compiler.allow_in_graph(_linear)


_keep_whole_in_graphs._dynamo_marked_constant = True  # type: ignore[attr-defined]
