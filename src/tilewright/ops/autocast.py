"""Autocast's rule for the inputs of a product."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.problem import INPUT_DTYPES


def autocast(argument: Any) -> Any:
    """Cast a tensor as autocast casts the arguments of `linear`. Anything else is left for the checks to name."""
    if isinstance(argument, Tensor) and argument.dtype in INPUT_DTYPES:
        kind = argument.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            return argument.to(torch.get_autocast_dtype(kind))
    return argument
