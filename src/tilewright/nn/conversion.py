"""`tw.nn.convert`. A layer only changes its class, so whatever refers to it or to its parameters still does."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from tilewright.nn import experts, own_products
from tilewright.nn.linear import Linear
from tilewright.nn.options import Keywords, describe, keywords_of, without
from tilewright.nn.projection import project_transposed
from tilewright.nn.quantized import QuantizedLinear
from tilewright.nn.shortcut import Memory
from tilewright.spec.plan import Grid, Plan

_Model = TypeVar("_Model", bound=nn.Module)
_WRAPPERS = ("torch.nn.utils.parametrize", "torch.distributed.fsdp")
"""These put a class of their own round a layer's, and later look for the layer's among its bases."""


def convert(
    model: _Model,
    *,
    precision: str | None = None,
    sms: int | None = None,
    schedule: str | Grid | Plan = "auto",
    batch_invariant: bool = False,
    backend: str = "auto",
) -> _Model:
    """Switch a model's `torch.nn.Linear` layers, and the `Conv1D` layers of transformers, to tilewright in place.

    Each stays the same object, and an instance of its old class. So tied weights, hooks, parametrisations, optimisers
    and `state_dict` keys are kept. Experts that run on `experts_implementation="tilewright"`, now or later, take the
    keywords too, but for `schedule`. All but `precision` also hold where another module, such as a router, calls
    `F.linear` itself. One warning lists what is left alone, such as `nn.MultiheadAttention` or a layer with its own
    `forward`.

    Args:
        model: Any module, a single layer too. The keywords are those of `Linear`, and replace any that it had.

    Returns:
        `model`.

    Example:
        >>> model = convert(nn.Sequential(nn.Linear(8, 16), nn.GELU()))
        >>> isinstance(model[0], Linear)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; pass a torch.nn.Module")
    keywords = keywords_of(sms, schedule, batch_invariant, backend, precision)
    # What calls `F.linear` itself is mostly a router, whose choices FP8 would change.
    for_callers = without(keywords, "precision")
    layers: list[Any] = [layer for layer in model.modules() if _is_convertible(layer)]
    # With no keywords there is nothing to hold, but those of an earlier call must go.
    layers += [layer for layer in model.modules() if (for_callers or _is_redirected(layer)) and _can_redirect(layer)]
    # A class may refuse to be derived from, and should do so before any layer has changed.
    for layer, (name, converted) in [(layer, _change_to(layer)) for layer in layers]:
        setattr(layer, name, converted)
        layer._matmul_keywords = for_callers if _is_redirected(layer) else keywords
        layer._shortcut_memory = Memory()
        if cell := _wrapped_by_tp_plan(layer):
            cell.cell_contents = MethodType(type(layer).forward, layer)
        elif kept := _kept_forward(layer):
            setattr(layer, kept, MethodType(type(layer).forward, layer))
    all_experts: list[Any] = [layer for layer in model.modules() if experts.follows_interface(layer)]
    for layer in all_experts:
        layer._matmul_keywords = without(keywords, "schedule")
    _warn_of_what_is_left(model, keywords)
    return model


class _Conv1D(nn.Module):
    """Goes before GPT-2's layer, whose weight is `[K, N]`."""

    weight: Tensor
    bias: Tensor
    _matmul_keywords: Keywords
    _shortcut_memory: Memory | None

    def forward(self, x: Tensor) -> Tensor:
        keywords, memory = self._matmul_keywords, self._shortcut_memory
        return project_transposed(super().forward, x, self.weight, self.bias, keywords, memory)

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}, {describe(self._matmul_keywords)})"


def _is_convertible(layer: nn.Module) -> bool:
    # Attention multiplies by the weight of its `out_proj` itself, and never calls it.
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return False
    owner = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    if not _is_conv1d(owner) and owner not in (nn.Linear, Linear, QuantizedLinear, _Conv1D):
        return False
    return _runs_its_class_forward(layer)


def _can_redirect(layer: nn.Module) -> bool:
    has_other_rules = _is_linear(layer) or experts.follows_interface(layer) or hasattr(layer, "_matmul_keywords")
    is_caller = _is_redirected(layer) or (not has_other_rules and own_products.calls_linear(layer))
    return is_caller and _runs_its_class_forward(layer)


def _is_redirected(layer: object) -> bool:
    return hasattr(layer, "_redirects_linear")


def _runs_its_class_forward(layer: nn.Module) -> bool:
    kept, cell = _kept_forward(layer), _wrapped_by_tp_plan(layer)
    return kept is None or (cell.cell_contents if cell else vars(layer)[kept]) == MethodType(type(layer).forward, layer)


def _is_conv1d(cls: type) -> bool:
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def _warn_of_what_is_left(model: nn.Module, keywords: Keywords) -> None:
    names = defaultdict(list)
    for name, layer in model.named_modules():
        if cause := _why_left(name, layer, keywords):
            names[type(layer).__name__, cause].append(name or "the model itself")
    lines = [
        f"\n  {kind} ({first}{f' and {len(more)} more' if more else ''}): {cause}"
        for (kind, cause), (first, *more) in names.items()
    ]
    if lines:
        outcome = ", and its keywords do not hold there" if keywords else ""
        warnings.warn(f"tw.nn.convert left part of the model alone{outcome}:{''.join(lines)}", stacklevel=3)


def _why_left(name: str, layer: Any, keywords: Keywords) -> str | None:
    """None if the layer's products run as asked, or it has none that we know of."""
    if experts.runs_elsewhere(layer):
        return "until you import tilewright.compat.transformers and call set_experts_implementation('tilewright')"
    if experts.follows_interface(layer):
        return "experts take every keyword but schedule" if "schedule" in keywords else None
    if isinstance(layer, nn.MultiheadAttention):
        return "it multiplies by its weights itself"
    if isinstance(layer, nn.TransformerEncoderLayer):
        return "its fused inference path skips its linear layers"
    is_unknown = without(keywords, "precision") and not _is_linear(layer) and not hasattr(layer, "_matmul_keywords")
    if is_unknown and (own_products.holds_matrix(layer) or own_products.calls_linear(layer)):
        return "it may multiply by a weight itself"
    # A layer that holds others, as LoRA's does, is judged by them.
    if isinstance(layer, NonDynamicallyQuantizableLinear) or any(map(_is_linear, list(layer.modules())[1:])):
        return None
    is_switched = isinstance(layer, (nn.Linear, _Conv1D)) or _is_redirected(layer)
    if hasattr(layer, "_matmul_keywords") and not is_switched:  # grouped or parallel
        return None if keywords.items() <= layer._matmul_keywords.items() else "it keeps its own keywords"
    if _is_linear(layer) and not _is_convertible(layer):
        return "its forward was replaced" if _kept_forward(layer) else "it has a forward of its own"
    return "these experts have code of their own" if experts.bypasses_interface(name, layer) else None


def _is_linear(layer: nn.Module) -> bool:
    """Quantised layers seldom derive from `nn.Linear`, but they keep its sizes."""
    has_sizes = hasattr(layer, "in_features") and hasattr(layer, "out_features")
    return has_sizes or any(map(_is_conv1d, type(layer).__mro__))


def _kept_forward(layer: nn.Module) -> str | None:
    """The layer's attribute that runs in place of its class's `forward`, if it has one.

    Accelerate's hooks, which `device_map` adds, wrap the bound method. Once removed, they leave it on the layer.
    """
    own = vars(layer)
    if "forward" not in own:
        return None
    return "_old_forward" if "_hf_hook" in own and "_old_forward" in own else "forward"


def _wrapped_by_tp_plan(layer: nn.Module) -> CellType | None:
    """Where a `tp_plan` of transformers keeps the bound method: in the closure of the function that replaces it."""
    kept = _kept_forward(layer)
    wrapper = kept and vars(layer)[kept]
    if not isinstance(wrapper, FunctionType) or not wrapper.__module__.startswith("transformers."):
        return None
    return dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)).get("original_forward")


def _change_to(layer: Any) -> tuple[str, type]:
    """The attribute to set, and its value. A lazy layer replaces its own class at its first call."""
    if isinstance(layer, LazyModuleMixin) and layer.cls_to_become is nn.Linear:
        return "cls_to_become", Linear
    return "__class__", _converted(type(layer))


def _converted(cls: Any) -> type:
    if issubclass(cls, (Linear, _Conv1D)) or _is_redirected(cls) or nn.Module not in cls.__mro__:
        return cls
    if cls.__module__.startswith(_WRAPPERS):
        return type(cls.__name__, tuple(map(_converted, cls.__bases__)), dict(vars(cls)))
    return Linear if cls is nn.Linear else _derived_from(cls)


@functools.cache
def _derived_from(original: type) -> type:
    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        """Pickle cannot find this class by its name, so it stores the original's."""
        return _blank, (original,), layer.__getstate__()

    members = {"__module__": __name__, "__reduce_ex__": reduce, "_matmul_keywords": {}, "_shortcut_memory": None}
    if issubclass(original, nn.Linear):
        return type(original.__name__, (original, Linear), members)
    if any(map(_is_conv1d, original.__mro__)):
        return type(original.__name__, (_Conv1D, original), members)
    # This may be a whole model, and transformers looks up what one supports by its class's module.
    members |= {"__module__": original.__module__, "_redirects_linear": True}
    return type(original.__name__, (original,), members | own_products.redirected_methods(original))


def _blank(original: type) -> Any:
    """Pickled models name this function."""
    return object.__new__(_derived_from(original))
