"""Define an operator, and call it in the cheapest form that whatever watches the call can differentiate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

from tilewright.ops.bypass import needs_dispatcher

NO_FORWARD_MODE = "tilewright has no forward-mode derivative; use reverse mode (backward, torch.func.grad or vjp)"

Function = Callable[..., Any]
Tags = tuple[torch.Tag, ...]

_library = torch.library.Library("tilewright", "FRAGMENT")


def define(
    schema: str, run: Function, fake: Function, setup_context: Function, backward: Function, tags: Tags = ()
) -> Function:
    name, operator = _register(schema, run, fake, tags)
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


def define_without_gradient(schema: str, run: Function, fake: Function, tags: Tags = ()) -> Function:
    operator = _register(schema, run, fake, tags)[1]

    def apply(*arguments: Any) -> Any:
        listed = [each for argument in arguments for each in (argument if isinstance(argument, list) else [argument])]
        watched = needs_dispatcher(*[each for each in listed if isinstance(each, Tensor)])
        return (operator if watched else run)(*arguments)

    return apply


def define_composite(schema: str, run: Function) -> Function:
    """An operator only to Dynamo. Everything after it sees what `run` calls."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeImplicitAutograd")
    operator = getattr(torch.ops.tilewright, name).default
    return lambda *arguments: (operator if torch.compiler.is_dynamo_compiling() else run)(*arguments)


def transform_differentiates() -> bool:
    """An operator's own gradient fails under `torch.func.grad`, and drops forward-mode tangents without a word."""
    transforms = get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(transform.key() == TransformType.Grad for transform in transforms)


def _register(schema: str, run: Function, fake: Function, tags: Tags) -> tuple[str, Any]:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator = getattr(torch.ops.tilewright, name).default
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=_library)
    return name, operator


def _function(name: str, **methods: Function) -> Any:
    return type(name, (torch.autograd.Function,), {key: staticmethod(method) for key, method in methods.items()})


def _refuse_forward_mode(ctx: Any, *tangents: Any) -> Any:
    raise NotImplementedError(NO_FORWARD_MODE)
