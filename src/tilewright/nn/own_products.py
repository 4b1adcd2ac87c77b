"""Make `convert`'s keywords hold in a module that calls `F.linear` itself, as Mixtral's router does."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from tilewright.nn.options import Keywords
from tilewright.nn.projection import project

_Method = Callable[..., Any]


def calls_linear(module: nn.Module) -> bool:
    """Judged by the names in its code, as `convert` has no input to run it on."""
    # A graph rewrites its own class, and `self.linear` is a layer.
    return not isinstance(module, fx.GraphModule) and not hasattr(module, "linear") and bool(_callers(type(module)))


def holds_matrix(module: nn.Module) -> bool:
    """Whether it has a weight of its own that it might multiply by."""
    is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
    weights = (each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each))
    return not is_table and any(each.ndim == 2 and 1 not in each.shape for each in weights)


def redirected_methods(cls: type) -> dict[str, _Method]:
    """For a subclass of `cls` whose instances have `_matmul_keywords`."""
    return {name: _redirected(method) for name, method in _callers(cls).items()}


def _callers(cls: type) -> dict[str, _Method]:
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    methods = {name: member for name, member in members.items() if inspect.isfunction(member) and name[:2] != "__"}
    codes = {name: getattr(inspect.unwrap(method), "__code__", None) for name, method in methods.items()}
    return {name: methods[name] for name, code in codes.items() if code and "linear" in code.co_names}


def _redirected(method: _Method) -> _Method:
    @functools.wraps(method)
    def redirected(module: Any, *args: Any, **kwargs: Any) -> Any:
        if not module._matmul_keywords:
            return method(module, *args, **kwargs)
        with _Projecting(module._matmul_keywords):
            return method(module, *args, **kwargs)

    return redirected


class _Projecting(TorchFunctionMode):
    def __init__(self, keywords: Keywords) -> None:
        super().__init__()
        self.keywords = keywords

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return project(input, weight, bias, self.keywords)
