"""What `precision="fp8"` refuses, in every layer that takes it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tilewright.lowering.orientations import count_blocks
from tilewright.ops.bypass import is_tracked
from tilewright.ops.checks import check_choice

_CURE = "leave precision unset for that"


def check_precision_name(precision: object) -> None:
    if precision is not None:
        check_choice("precision", precision, ("fp8",), ", or None")


def check_frozen(name: str, values: Tensor, scale: Tensor, trained: str | None) -> None:
    """A weight that is in FP8 already. `trained` names a tensor whose gradient must pass through it."""
    if is_tracked(values, scale):
        raise ValueError(
            f"{name} or its scale has requires_grad=True, but an FP8 weight is frozen; detach them, or to train the "
            "weight pass it in bf16, fp16 or fp32"
        )
    if trained is not None and scale.numel() > 1 and scale.shape[0] not in (1, count_blocks(values.shape[0])):
        raise ValueError(
            f"{trained} has requires_grad=True, and {name} has scales of shape {list(scale.shape)}, which differ "
            f"within the blocks that this gradient sums; pass tw.quantize({name}, (128, 128)), or call under "
            "torch.no_grad()"
        )


def refuse_transforms() -> None:
    if forward_ad._current_level >= 0 or (not is_dynamo_compiling() and torch._C._are_functorch_transforms_active()):
        raise NotImplementedError(f"precision='fp8' runs under no transform of torch.func, nor forward mode; {_CURE}")


def check_backward(*needed_and_kept: tuple[Any, Any]) -> None:
    """Each pair says whether a gradient is needed, and whether the forward pass kept what that takes."""
    if torch.is_grad_enabled():
        raise NotImplementedError(f"precision='fp8' has no second derivative, so create_graph=True fails; {_CURE}")
    if any(needed and not kept for needed, kept in needed_and_kept):
        raise NotImplementedError(
            "a layer with precision='fp8' was traced where this gradient was not needed, and kept nothing for it; "
            "trace or export the program again with gradients enabled, and with requires_grad=True on each example "
            "input that will need one"
        )
