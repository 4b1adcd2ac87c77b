"""Tell torch's `FlopCounterMode` what our operators cost.

The counter's module imports Triton, which `import tilewright` must not. So the formulas wait until something else
imports it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tilewright.lowering.grouped_call import clamped_sizes
from tilewright.ops.call_check import check
from tilewright.spec.call import Call

_COUNTER = "torch.utils.flop_counter"
_waiting: dict[str, Callable[..., Any]] = {}


def count(name: str, formula: Callable[..., Any]) -> None:
    """`formula` takes the arguments of the operator `tilewright::name`, and returns its multiply-adds."""
    _waiting[name] = formula
    if _COUNTER in sys.modules:
        _hand_over(sys.modules[_COUNTER])
    elif _AfterImport not in sys.meta_path:
        sys.meta_path.insert(0, _AfterImport)


def holds_values(tensor: Tensor) -> bool:
    """False for the meta and fake tensors of a trace, where a count has to assume that all rows are in use."""
    if type(tensor) is not Tensor or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def multiply_adds_of(call: Call) -> Any:
    """A dense or grouped product's count. Rows in no group cost nothing. Sizes on the GPU are read, which syncs."""
    checked = check(call)
    groups, grouping = checked.groups, call.grouping
    if groups is None or grouping is None:
        return math.prod(checked.preact_shape) * call.a.values.shape[-1]
    (m, k), n, (bounds, cumulative, indices, layout, _) = groups.a[-2:], groups.b[-1], grouping
    if groups.pieces is not None:
        bounds, cumulative = groups.pieces, False
    slabs = groups.a[0] if layout == "slabs" else 1
    if any(isinstance(each, Tensor) and not holds_values(each) for each in (bounds, indices)):
        used = groups.extent * slabs
    else:
        sizes = [m] * slabs if bounds is None else clamped_sizes(bounds, cumulative, groups.extent, layout == "slabs")
        used = sum(size for at, size in enumerate(sizes) if indices is None or 0 <= indices[at] < groups.weights)
    return used * (m * n if layout == "depth" else m * k if layout == "columns" else k * n)


def _hand_over(counter: ModuleType) -> None:
    while _waiting:
        name, formula = _waiting.popitem()
        counter.register_flop_formula(getattr(torch.ops.tilewright, name), get_raw=True)(_in_flops(formula))


def _in_flops(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, out_val=None: 2 * formula(*arguments)


class _AfterImport:
    """An import finder that finds only the counter, as Python would, and hands the formulas over once it has run."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_hand_over(module: ModuleType) -> None:
                run(module)
                _hand_over(module)

            spec.loader.exec_module = run_and_hand_over
        return spec
