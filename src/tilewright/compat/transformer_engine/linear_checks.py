"""The checks of `GroupedLinear`, in TransformerEngine's names."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence, Sized

import torch
from torch import Tensor

from tilewright.compat.transformer_engine.gemm_checks import refuse_quantized
from tilewright.ops.aliasing import check_apart
from tilewright.ops.checks import check_same_dtype, check_tensor
from tilewright.spec.problem import INPUT_DTYPES, MAX_LISTED


def refuse_overlap(**flags: bool) -> None:
    for name, is_set in flags.items():
        if is_set:
            raise ValueError(f"{name}=True has nothing to overlap, as GroupedLinear sends nothing; pass False")


def refuse_stacking(**flags: bool) -> None:
    for name, is_set in flags.items():
        if is_set:
            raise ValueError(
                f"{name}=True is not supported; pass False, which loads the same checkpoints, "
                "or use tw.nn.GroupedLinear, whose parameters are stacked"
            )


def check_parameters(num_gemms: int, dtype: torch.dtype, bias: bool, tp_size: int) -> None:
    if num_gemms > MAX_LISTED:
        raise ValueError(f"num_gemms={num_gemms} is not supported; pass 1 to {MAX_LISTED}, or use tw.nn.GroupedLinear")
    if dtype not in INPUT_DTYPES:
        raise TypeError(f"params_dtype={dtype} is not supported; use torch.bfloat16, torch.float16 or torch.float32")
    if bias and tp_size > 1:
        raise ValueError(
            f"bias=True with tp_size={tp_size} is not supported, as the layer does not combine the ranks' results; "
            "pass bias=False, and add the bias once you have combined them"
        )


def own_shape(out_features: int, in_features: int, parallel_mode: str | None, tp_size: int) -> tuple[int, int]:
    """Of a weight on this rank."""
    if parallel_mode is None:
        return out_features, in_features
    if parallel_mode not in ("column", "row"):
        raise ValueError(f"parallel_mode={parallel_mode!r} is unknown; use 'column', 'row' or None")
    name, size = ("out_features", out_features) if parallel_mode == "column" else ("in_features", in_features)
    if tp_size < 1 or size % tp_size:
        raise ValueError(f"{name}={size} cannot be divided among tp_size={tp_size} ranks; pass a multiple of it")
    return (size // tp_size, in_features) if parallel_mode == "column" else (out_features, size // tp_size)


def check_shares_known(tp_group: object, tp_size: int, parameters: Iterable[Tensor]) -> None:
    """A distributed checkpoint would keep one rank's share for all."""
    cause = f"with tp_size={tp_size} the ranks hold different weights, and a state_dict cannot say which are this one's"
    if tp_group is None:
        raise ValueError(f"{cause}; pass tp_group, or call set_tensor_parallel_group")
    if any(hasattr(parameter, "device_mesh") for parameter in parameters):
        raise ValueError(f"{cause} once they are DTensors; pass them to fully_shard as ignored_params")


def activation_dtype(inp: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype that the products run in, once `inp` is checked."""
    refuse_quantized("inp", inp)
    check_tensor("inp", inp, INPUT_DTYPES, weight, "weight0")
    if inp.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"inp has shape {list(inp.shape)}; pass rows of in_features={weight.shape[1]} values")
    if not inp.is_meta and torch.is_autocast_enabled(inp.device.type):
        return torch.get_autocast_dtype(inp.device.type)
    check_same_dtype("inp", inp, "weight0", weight)
    return inp.dtype


def check_buffer(name: str, buffer: Tensor | None, x: Tensor, width: int) -> None:
    if buffer is None:
        return
    check_tensor(name, buffer, (x.dtype,), x, "inp")
    if buffer.shape != (len(x), width):
        raise ValueError(f"{name} has shape {list(buffer.shape)}; pass shape {[len(x), width]}")
    if buffer.requires_grad:
        raise ValueError(f"{name} has requires_grad=True, and would be overwritten; pass {name}.detach()")


def check_input_survives(dgrad_out: Tensor | None, x: Tensor, weights: Sequence[Tensor]) -> None:
    """The weights' gradients read the input after `dgrad_out` is written."""
    if dgrad_out is None or x.is_meta or not (x.requires_grad and torch.is_grad_enabled()):
        return
    if any(weight.requires_grad for weight in weights):
        check_apart("dgrad_out", dgrad_out, (x,), ("inp",))


def check_leaves(kind: str, parameters: Sequence[Tensor]) -> None:
    """`backward_dw` comes after autograd, so what it leaves in any other tensor's `grad` would reach no parameter."""
    for group, parameter in enumerate(parameters):
        if not parameter.is_leaf:
            raise ValueError(
                f"{kind}{group} is computed from other tensors, which a delayed gradient cannot reach; "
                "pass delay_wgrad_compute=False"
            )


def sizes_of(m_splits: Sequence[int] | Tensor, groups: int, rows: int, is_padded: bool) -> list[int] | Tensor:
    """A tensor on the GPU, whose values cannot be checked without a sync; or a checked list of our own."""
    if not isinstance(m_splits, Sized):
        raise TypeError(f"m_splits has type {type(m_splits).__name__}; pass a list or a tensor of counts of rows")
    shape = list(m_splits.shape) if isinstance(m_splits, Tensor) else [len(m_splits)]
    if shape != [groups]:
        raise ValueError(f"m_splits has shape {shape}, and num_gemms={groups}; pass a count of rows for each group")
    if isinstance(m_splits, Tensor):
        if m_splits.is_floating_point():
            raise TypeError(f"m_splits has dtype {m_splits.dtype}; pass integers")
        if not m_splits.is_cpu:
            return m_splits if m_splits.dtype == torch.int32 else m_splits.long()
        m_splits = m_splits.tolist()
    try:
        sizes = [operator.index(size) for size in m_splits]
    except TypeError:
        raise TypeError(f"m_splits={m_splits!r} holds other values than integers; pass counts of rows") from None
    if min(sizes) < 0 or sum(sizes) > rows or (sum(sizes) < rows and not is_padded):
        raise ValueError(f"m_splits={sizes} does not share out the {rows} rows of inp; pass counts that add up to them")
    return sizes
