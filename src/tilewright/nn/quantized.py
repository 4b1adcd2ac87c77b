"""Modules that hold a weight as a quantised checkpoint stores it, under the checkpoint's own names.

A weight called `name` is some of these tensors. Two more, which no checkpoint holds, are derived from them.

    values   name, name_packed or name_blocks
    scales   name_scale_inv, name_scale or name_scales; and _0 or _1, if gates and ups need theirs apart
    others   name_zero_point, which is packed along N; and name_shape, which says nothing new
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook
from torch.utils._pytree import tree_leaves

from tilewright.nn.linear import Linear
from tilewright.nn.projection import held_for_pipelines
from tilewright.ops.autocast import autocast_dtype
from tilewright.ops.products import linear
from tilewright.ops.weight_only import TOKEN_DTYPES
from tilewright.spec.four_bit import nibbles
from tilewright.spec.problem import SCALE_BLOCK
from tilewright.spec.quantized import Quantized

FORMAT_OF_SUFFIX = {"": None, "_packed": "int4", "_blocks": "mxfp4"}
SCALE_SUFFIXES = ("_scale_inv", "_scale", "_scales")
PART_SUFFIXES = tuple(f"{suffix}_{part}" for suffix in SCALE_SUFFIXES for part in range(2))
OTHER_SUFFIXES = ("_zero_point", "_shape")
_DERIVED_SCALE, _DERIVED_ZEROS = "_scale_by_row", "_zero_point_by_row"
_WRITES = re.compile(r"__(set|setitem|iadd|isub|imul|idiv|itruediv)__|(?!requires_grad)[a-z]\w*_")
_PARTS, _UNDERIVED = "_parts_of_quantized_weights", "_underived_quantized_weights"


class _StoredValues(nn.Parameter):
    """A quantised layer's `weight`, which refuses to be taken for numbers: those mean nothing without the scales."""

    @classmethod
    def of(cls, values: Tensor) -> Tensor:
        guarded = Tensor._make_subclass(cls, values)
        guarded.__dict__ = values.__dict__  # libraries mark parameters with attributes
        return guarded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        with torch._C.DisableTorchFunctionSubclass():
            dtypes = {each.dtype for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
            if not (_WRITES.fullmatch(name) or len(dtypes) > 1):
                result = func(*args, **kwargs or {})
                found = result.dtype if isinstance(result, Tensor) else None
                if found in dtypes:  # offloading makes the module's next parameter from what `to` gives
                    return result if name == "to" else cls.of(result)
                if found is None or not found.is_floating_point:
                    return result
        raise ValueError(
            f"{name} was given a layer's quantised weight, which holds the stored values without their scales; to "
            "merge adapters, or to read the weight as DoRA does, load the model with a quantization_config that "
            "dequantises"
        )


class QuantizedLinear(Linear):
    """A linear layer with a frozen, quantised weight. A loader makes one by changing a `torch.nn.Linear`'s class."""

    def forward(self, input: Tensor) -> Tensor:
        weight, keywords = stored_weight(self, "weight"), self._matmul_keywords
        assert weight is not None
        if takes_quantized(input, keywords):
            return held_for_pipelines(linear(input, weight, self.bias, **keywords))
        if input.dtype.itemsize == 1 or not input.is_floating_point():
            raise TypeError(
                f"input has dtype {input.dtype}; pass it in the model's dtype, and not in that of the quantised "
                "weight. If the model's own code casts it, load a dequantised model"
            )
        if keywords:
            return linear(input, weight.dequantize(input.dtype), self.bias, **keywords)
        return F.linear(input, weight.dequantize(input.dtype), self.bias)

    def __getattr__(self, name: str) -> Any:
        # Libraries ask any linear layer's `weight` for its device.
        is_packed = name == "weight" and "weight_packed" in self._parameters
        found: Any = super().__getattr__("weight_packed" if is_packed else name)
        is_loaded = name == "weight" and _PARTS in vars(self)
        return _StoredValues.of(found) if is_loaded and not torch.compiler.is_compiling() else found

    @property
    def compute_dtype(self) -> torch.dtype:
        """PEFT gives its adapters this dtype, and not the weight's."""
        return torch.float32


def takes_quantized(tokens: Tensor, keywords: dict[str, Any]) -> bool:
    """Whether a product can read a quantised weight beside these tokens. Wider ones need it dequantised."""
    return autocast_dtype(tokens) in TOKEN_DTYPES or "precision" in keywords


def hold(module: nn.Module, name: str, parts: int) -> None:
    """Note that a module's tensors are a quantised weight, whose N is made of so many equal `parts`."""
    if _PARTS not in vars(module):
        vars(module)[_PARTS] = {}
        vars(module)["_apply"] = _WrappedHook(_apply_but_keep_dtypes, module)  # its reference is weak
        module.register_load_state_dict_pre_hook(_refuse_other_values)
        module.register_load_state_dict_post_hook(derive)
    vars(module)[_PARTS][name] = parts
    derive(module)


def _apply_but_keep_dtypes(module: nn.Module, change: Callable[[Tensor], Tensor], *more: Any, **named: Any) -> Any:
    """`module.to(dtype)` would cast FP8 values and round scales. They follow only its device."""
    names, own = tuple(getattr(module, _PARTS)), {**module._parameters, **module._buffers}
    kept = {id(each) for key, each in own.items() if key.startswith(names) and not key.endswith("_bias")}

    def changed(tensor: Tensor) -> Tensor:
        if id(tensor) in kept and (sample := change(tensor.new_empty(0))).dtype != tensor.dtype:
            return tensor.to(sample.device)
        return change(tensor)

    return type(module)._apply(module, changed, *more, **named)


def _refuse_other_values(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """`load_state_dict` would cast an ordinary weight to 8 bits, and leave it under the old scales."""
    for name in getattr(module, _PARTS):
        own, given = module._parameters.get(name), state.get(prefix + name)
        if own is not None and isinstance(given, Tensor) and given.dtype != own.dtype:
            raise TypeError(
                f"the state's {prefix}{name} has dtype {given.dtype}, and the model keeps it quantised in {own.dtype}; "
                "load this state into a model that is not quantised"
            )


def stored_weight(module: nn.Module, name: str) -> Quantized | None:
    """The weight of `[..., N, K]` that a module holds; None unless it is quantised.

    Nothing is kept, as offloading swaps a module's tensors between calls.
    """
    own: Any = {**module._parameters, **module._buffers}
    parametrized: Any = module._modules.get("parametrizations", ())
    if name in parametrized and name in module.__dict__.get(_PARTS, ()):
        raise ValueError(
            f"{type(module).__name__}.{name} is quantised, and has a parametrisation, as PEFT's adapters on experts "
            "are; name only linear layers in target_modules, or load a dequantised model"
        )
    if name in module.__dict__.get(_UNDERIVED, ()):
        own.update(_derived(own, name, getattr(module, _PARTS)[name]))
    scales = [own[name + suffix] for suffix in (_DERIVED_SCALE, *SCALE_SUFFIXES) if name + suffix in own]
    if not scales:
        return None
    ((values, form),) = [
        (own[name + suffix], form) for suffix, form in FORMAT_OF_SUFFIX.items() if name + suffix in own
    ]
    values, scale = (each.detach() if each.requires_grad else each for each in (values, scales[0]))
    return Quantized(values, scale, form, zero_point=own.get(name + _DERIVED_ZEROS))


def derive(module: nn.Module, *_: Any) -> None:
    """Keep what is `_derived` as buffers. If its source is offloaded, each call derives it."""
    vars(module)[_UNDERIVED] = underived = set()
    for name, parts in getattr(module, _PARTS).items():
        for key, tensor in _derived({**module._parameters, **module._buffers}, name, parts).items():
            if tensor.is_meta:
                underived.add(name)
            else:
                module.register_buffer(key, tensor, persistent=False)


def _derived(own: dict[str, Any], name: str, parts: int) -> dict[str, Tensor]:
    """What a `Quantized` needs in another form than the stored one."""
    values, found = next(own[name + suffix] for suffix in FORMAT_OF_SUFFIX if name + suffix in own), {}
    if apart := [own[name + suffix] for suffix in PART_SUFFIXES if name + suffix in own]:
        rows = values.shape[1] // len(apart) if len(apart) > 1 else 1
        found[name + _DERIVED_SCALE] = torch.cat([_by_row(scale, rows) for scale in apart], 1)
    if (packed := own.get(f"{name}_zero_point")) is not None:
        by_part = nibbles(packed.mT).mT.unflatten(-2, (parts, -1))[..., : values.shape[-2] // parts, :]
        found[name + _DERIVED_ZEROS] = by_part.flatten(-3, -2).contiguous()
    return found


def _by_row(scale: Tensor, rows: int) -> Tensor:
    """From a stack's scales, of which each matrix has a single one or one for each block."""
    blocks = scale if scale.dim() == 3 else scale.reshape(-1, 1, 1)
    return blocks.repeat_interleave(SCALE_BLOCK if blocks.shape[1] > 1 else rows, 1)[:, :rows]
