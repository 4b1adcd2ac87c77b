"""Autocast's rule for the inputs of a product."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.ops import requests
from tilewright.ops.checks import Options
from tilewright.ops.passes.choice import passes_for
from tilewright.spec.problem import INPUT_DTYPES


def autocast(argument: Any, options: Options | None = None) -> Any:
    """Cast a tensor as autocast casts the arguments of `linear`. Anything else is left for the checks to name.

    The cast and its gradient keep to the budget in the call's `options`, which are not yet checked.
    """
    if not (isinstance(argument, Tensor) and argument.dtype in INPUT_DTYPES):
        return argument
    kind = argument.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind) or argument.dtype == torch.get_autocast_dtype(kind):
        return argument
    dtype = torch.get_autocast_dtype(kind)
    if options is None or argument.is_nested or argument.layout != torch.strided:
        return argument.to(dtype)
    return passes_for(argument, requests.unchecked(options)).cast(argument, dtype)
