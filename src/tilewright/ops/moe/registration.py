"""Define an operator, and call it in the cheapest form that whatever watches the call can differentiate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.bypass import needs_dispatcher
from tilewright.ops.library import NO_FORWARD_MODE, transform_differentiates

Function = Callable[..., Any]

_library = torch.library.Library("tilewright", "FRAGMENT")


def define(schema: str, run: Function, fake: Function, setup_context: Function, backward: Function) -> Function:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.tilewright, name).default
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_library)

    def run_and_save(ctx: Any, *arguments: Any) -> Any:
        outputs = run(*arguments)
        setup_context(ctx, arguments, outputs)
        return outputs

    direct = _function(name, forward=run_and_save, backward=backward)
    transformable = _function(
        name,
        forward=lambda *arguments: operator(*arguments),
        setup_context=setup_context,
        backward=backward,
        jvp=_refuse_forward_mode,
    )

    def apply(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return operator(*arguments)
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not needs_dispatcher(*tensors, ignore_autograd=True):
            return direct.apply(*arguments) if torch.is_grad_enabled() else run(*arguments)
        return transformable.apply(*arguments) if transform_differentiates() else operator(*arguments)

    return apply


def _function(name: str, **methods: Function) -> Any:
    return type(name, (torch.autograd.Function,), {key: staticmethod(method) for key, method in methods.items()})


def _refuse_forward_mode(ctx: Any, *tangents: Any) -> Any:
    raise NotImplementedError(NO_FORWARD_MODE)
