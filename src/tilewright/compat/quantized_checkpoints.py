"""The quantiser by which transformers loads FP8, MXFP4 and compressed-tensors checkpoints for tilewright.

The files' own headers say which weights are quantised. Each such weight's module gets the checkpoint's tensors in place
of its parameter, and transformers fills them. So no weight is converted, and the model saves as it was loaded.
"""

from __future__ import annotations

import copy
import functools
import re
from collections import defaultdict
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    SplitModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright.nn import quantized
from tilewright.nn.experts import follows_interface
from tilewright.nn.projection import is_plain
from tilewright.nn.quantized import FORMAT_OF_SUFFIX, OTHER_SUFFIXES, PART_SUFFIXES, SCALE_SUFFIXES, QuantizedLinear
from tilewright.spec.call import first
from tilewright.spec.problem import EIGHT_BIT_DTYPES, SCALE_BLOCK, ceil_div
from tilewright.spec.quantized import check_quantized

METHODS = ("fp8", "mxfp4", "compressed-tensors")
OTHERWISE = "load it with another experts_implementation"
_DTYPES = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_SCALES_OF_TOKENS = re.compile(r"\.(activation_scale|input_scale|input_zero_point)$")
"""The tokens keep their 16 bits, so these are not needed."""
_END = r"(?!\w)"
"""It ends a name in a converter's pattern. Not every release of transformers takes `$` there."""
_BESIDE_VALUES = (*SCALE_SUFFIXES, "_zero_point")
_BLOCK = [SCALE_BLOCK, SCALE_BLOCK]

Stored = dict[str, Tensor]
"""Meta tensors, by their keys or their suffixes."""


def obstacle_to(config: dict[str, Any]) -> str | None:
    """What we do not understand in a checkpoint's `quantization_config`, whose method is among the `METHODS`."""
    if config["quant_method"] == "fp8" and list(config.get("weight_block_size") or _BLOCK) != _BLOCK:
        return f"blocks of {config['weight_block_size']}"
    if config["quant_method"] != "compressed-tensors":
        return None
    for field in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        if config.get(field):
            return f"a {field}"
    if config.get("quantization_status") != "compressed" or not config.get("config_groups"):
        return "weights that are not compressed"
    for group in config["config_groups"].values():
        weights, form = group.get("weights") or {}, group.get("format") or config.get("format")
        kind = (form, weights.get("type"), weights.get("num_bits"))
        is_packed = kind == ("pack-quantized", "int", 4) and weights.get("actorder") not in ("group", "dynamic", True)
        is_bytes = kind in (
            ("float-quantized", "float", 8),
            ("naive-quantized", "float", 8),
            ("int-quantized", "int", 8),
        )
        scaling = weights.get("group_size") or weights.get("block_structure")
        if is_packed and weights.get("strategy") in ("group", "channel") and scaling in (None, -1, 32, 64, 128):
            continue
        if not (is_bytes and weights.get("symmetric", True) and scaling in (None, -1, SCALE_BLOCK, _BLOCK)):
            return f"{form} weights of {weights.get('num_bits')} bits, scaled by {weights.get('strategy')} ({scaling})"
    return None


class CheckpointConfig(QuantizationConfigMixin):
    """A checkpoint's `quantization_config`, as it stands."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


class CheckpointQuantizer(HfQuantizer):
    """Keeps a checkpoint's quantised weights as they are, for tilewright's products."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: CheckpointConfig) -> None:
        super().__init__(quantization_config, pre_quantized=True)
        self._loading: tuple[nn.Module, Stored] | None = None
        self._weights: dict[str, Stored] = {}
        self._converters: list[WeightConverter] = []
        self._keeps_all = True

    def is_serializable(self) -> bool:
        return self._keeps_all

    def _process_model_before_weight_loading(self, model: Any, **named: Any) -> None:
        stored = _headers(named.get("checkpoint_files"))
        self._loading, self._keeps_all = (model, stored), not any(map(_SCALES_OF_TOKENS.search, stored))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _SCALES_OF_TOKENS.pattern}

    def update_weight_conversions(self, weight_conversions: list[Any], *more: Any, **named: Any) -> list[Any]:
        """Only here are all the rules known by which keys become parameters. So the modules change here too."""
        if self._loading is not None:
            (model, stored), self._loading = self._loading, None
            added: dict[Any, WeightConverter] = {}
            for target, (converter, parts) in _quantized_weights(model, stored, weight_conversions).items():
                tensors = _joined(target, converter, parts, stored, added)
                self._weights[target] = tensors
                _replace_parameter(model, target, tensors, len(parts))
            self._converters = list(added.values())
        return [*self._converters, *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **named: Any) -> Any:
        for target, tensors in self._weights.items():
            path, _, name = target.rpartition(".")
            module = model.get_submodule(path)
            for suffix in tensors.keys() & FORMAT_OF_SUFFIX.keys():
                values = module._parameters[name + suffix].requires_grad_(False)
                values.data = values.to(tensors[suffix].dtype)  # a model may have asked for this layer in fp32
            quantized.derive(module)
        return model


def _headers(files: list[str] | None) -> Stored:
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError(f"tilewright reads quantised checkpoints only from .safetensors files; {OTHERWISE}")
    stored, like = {}, functools.cache(lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))
    for file in files:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118  (it is no dictionary)
                found = opened.get_slice(key)
                stored[key] = like(tuple(found.get_shape()), _DTYPES.get(found.get_dtype(), torch.float64))
    return stored


def _quantized_weights(model: Any, stored: Stored, conversions: list[Any]) -> dict[str, tuple[Any, list[list[str]]]]:
    """For each parameter that is quantised: its converter if any, and for each part along N its weights' names."""
    conversions, parameters = copy.deepcopy(conversions), model.state_dict()  # a rule notes that it was used
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    names: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key, tensor in stored.items():
        name = key.removesuffix("_packed").removesuffix("_blocks")
        is_coded = name != key or (tensor.dtype in EIGHT_BIT_DTYPES and not key.endswith(_BESIDE_VALUES))
        scales = [suffix for suffix in SCALE_SUFFIXES if key + suffix in stored]
        if is_coded or scales:
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, parameters)[:2]
            if target not in parameters:  # a checkpoint may have layers that the model lacks
                continue
            if is_coded:
                names[target][pattern].append(name)
            elif target + scales[0] not in parameters:  # transformers would load the values and drop the scales
                raise _refusal(
                    target, f"{key} has scales, and its dtype is none of float8_e4m3fn, float8_e5m2 and int8"
                )
    found: dict[str, tuple[Any, list[list[str]]]] = {}
    for target, by_pattern in names.items():
        converter = next((each for each in converters if by_pattern.keys() & set(each.source_patterns)), None)
        found[target] = converter, [by_pattern[each] for each in (converter.source_patterns if converter else [None])]
    return found


def _joined(target: str, converter: Any, parts: list[list[str]], stored: Stored, added: dict[Any, Any]) -> Stored:
    """A parameter's tensors, by their suffixes. `added` gets the converters that stack and join those of experts."""
    suffixes = (*FORMAT_OF_SUFFIX, *SCALE_SUFFIXES, *PART_SUFFIXES, *OTHER_SUFFIXES, "_g_idx")
    each, *others = [
        {suffix: stored[name + suffix] for suffix in suffixes if name + suffix in stored}
        for names in parts
        for name in names
    ]
    if "_g_idx" in each or not each.keys() & {*SCALE_SUFFIXES, *PART_SUFFIXES}:
        raise _refusal(target, f"it is stored under the suffixes {list(each)}, which fit no format that we know")
    if converter is None:
        return each
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    if steps != [(MergeModulelist, 0), (Concatenate, 1)][: min(len(parts), 2)]:
        raise _refusal(target, "the model rearranges it as it loads")
    if len(set(map(len, parts))) > 1 or any(_forms(other) != _forms(each) for other in others):
        raise _refusal(target, "its experts are not all quantised alike")

    # Layers that are not quantised need a rule too, as the model's own would also match longer names.
    sources, tensors = converter._original_source_patterns, {}
    _add_rule(added, converter, sources, "", "")
    rows = next(len(each[suffix]) for suffix in FORMAT_OF_SUFFIX if suffix in each)
    for suffix, tensor in each.items():
        is_apart = suffix in SCALE_SUFFIXES and not _can_join(tensor, rows, len(parts))
        for part, group in enumerate([[source] for source in sources] if is_apart else [sources]):
            own = f"{suffix}_{part}" if is_apart else suffix
            shape = (len(group) * len(tensor), *tensor.shape[1:]) if tensor.dim() else ()
            tensors[own] = tensor.new_empty(len(parts[0]), *shape)
            _add_rule(added, converter, group, suffix, own)
    return tensors


def _can_join(scale: Tensor, rows: int, parts: int) -> bool:
    """Whether the scales of so many parts, end to end along N, lie as the joined values do."""
    if scale.dim() < 2 and scale.numel() == 1:
        return False
    has_blocks = len(scale) in (1, ceil_div(rows, SCALE_BLOCK))  # any other count is refused once it is joined
    return parts == 1 or not has_blocks or rows in (len(scale), len(scale) * SCALE_BLOCK)


def _add_rule(added: dict[Any, Any], converter: Any, sources: list[str], suffix: str, own: str) -> None:
    """A converter like the model's, from the tensors of the `sources` that have a suffix to one with its `own`."""
    patterns, (target,) = (
        [f"{each.removesuffix('$')}{suffix}{_END}" for each in sources],
        converter._original_target_patterns,
    )
    rule = WeightConverter(
        patterns, f"{target.removesuffix('$')}{own}{_END}", [_Stack(0), Concatenate(1)][: len(sources)]
    )
    rule.scope_prefix, rule.base_model_prefix = converter.scope_prefix, converter.base_model_prefix
    added[(*patterns, rule.scope_prefix)] = rule


class _Stack(MergeModulelist):
    """Stacks the experts' tensors. The library's own inverse would drop each dimension of length 1 from a scale."""

    @property
    def reverse_op(self) -> SplitModulelist:
        return _Unstack(self.dim)


class _Unstack(SplitModulelist):
    def convert(self, input_dict: Any, *more: Any, **named: Any) -> Stored:  # type: ignore[override]
        stack = first(next(iter(input_dict.values())))
        return {key: each.reshape(stack.shape[1:]) for key, each in super().convert(input_dict, *more, **named).items()}


def _forms(tensors: Stored) -> dict[str, Any]:
    return {suffix: (tensor.shape, tensor.dtype) for suffix, tensor in tensors.items()}


def _replace_parameter(model: nn.Module, target: str, tensors: Stored, parts: int) -> None:
    path, _, name = target.rpartition(".")
    module: Any = model.get_submodule(path)
    original, is_linear = getattr(module, name), type(module) is nn.Linear and name == "weight"
    if not (is_linear or follows_interface(module)):
        raise _refusal(target, f"a {type(module).__name__} has code of its own")
    if not is_plain(original):
        raise _refusal(target, "a tp_plan shards it")
    shape = original.mT.shape if getattr(module, "is_transposed", False) and "_blocks" in tensors else original.shape
    delattr(module, name)
    for suffix, tensor in tensors.items():
        if suffix in FORMAT_OF_SUFFIX:
            module.register_parameter(name + suffix, nn.Parameter(tensor, requires_grad=False))
        else:
            module.register_buffer(name + suffix, tensor.clone())
    module._is_hf_initialized = True  # or the model would look for the old parameter, to initialise it
    if is_linear:
        module.__class__, module._matmul_keywords, module._shortcut_memory = QuantizedLinear, {}, None

    quantized.hold(module, name, parts)
    weight = quantized.stored_weight(module, name)
    assert weight is not None
    check_quantized(target, weight)
    if weight.shape != shape or (getattr(module, "is_transposed", False) and "_blocks" not in tensors):
        raise _refusal(target, f"it holds a weight of {list(weight.shape)}, and the model has {list(original.shape)}")


def _refusal(target: str, cause: str) -> ValueError:
    return ValueError(f"tilewright cannot keep {target} quantised, as {cause}; {OTHERWISE}")
