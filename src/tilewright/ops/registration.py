"""Define an operator, and call it in the cheapest form that whatever watches the call can differentiate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

from tilewright.ops.aliasing import check_memory
from tilewright.ops.bypass import needs_dispatcher

NO_FORWARD_MODE = "tilewright has no forward-mode derivative; use reverse mode (backward, torch.func.grad or vjp)"

Function = Callable[..., Any]
Tags = tuple[torch.Tag, ...]

_library = torch.library.Library("tilewright", "DEF")


def define(
    schema: str, run: Function, fake: Function, setup_context: Function, backward: Function, tags: Tags = ()
) -> Function:
    operator = register(schema, run, fake, tags, (setup_context, backward))
    name = operator._opname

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
    operator = register(schema, run, fake, tags)

    def apply(*arguments: Any) -> Any:
        watched = needs_dispatcher(*[each for argument in arguments for each in _tensors_in(argument)])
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


def register(
    schema: str, run: Function, fake: Function, tags: Tags = (), gradient: tuple[Function, Function] | None = None
) -> Any:
    """Add an operator to `torch.ops.tilewright`. `gradient` holds its `setup_context` and its `backward`."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator = getattr(torch.ops.tilewright, name).default
    _library.impl(name, _on_live_memory(operator, run), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=_library)
    if gradient is None:
        _library.impl(name, _refusing_gradients(operator), "Autograd", with_keyset=True)
    else:
        torch.library.register_autograd(operator, gradient[1], setup_context=gradient[0], lib=_library)
    return operator


def _tensors_in(argument: Any) -> list[Tensor]:
    listed = argument if isinstance(argument, (list, tuple)) else (argument,)
    return [each for each in listed if isinstance(each, Tensor)]


def _on_live_memory(operator: Any, run: Function) -> Function:
    """A compiled graph and a backward pass call the operator with no public function to check its tensors."""
    places = [(at, each.name) for at, each in enumerate(operator._schema.arguments) if "Tensor" in str(each.type)]

    def checked(*arguments: Any) -> Any:
        for at, name in places:
            for tensor in arguments[at] if type(arguments[at]) is list else arguments[at : at + 1]:
                if tensor is not None and not tensor.untyped_storage().nbytes():
                    check_memory(name, tensor)
        return run(*arguments)

    return checked


def _refusing_gradients(operator: Any) -> Function:
    """The autograd kernel of an operator that has no gradient.

    A program that was traced without gradients may later be trained. torch's default would then drop them and go on.
    """
    written = [at for at, each in enumerate(operator._schema.arguments) if each.alias_info]

    def run(keys: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            results = operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            tracked = [each for argument in arguments for each in _tensors_in(argument) if each.requires_grad]
            for output in [
                each for held in (results, *[arguments[at] for at in written]) for each in _tensors_in(held)
            ]:
                if output.is_floating_point():
                    _NoGradient.apply(output, operator._opname, *tracked)
        return results

    return run


class _NoGradient(torch.autograd.Function):
    """Ties an output to the inputs that need a gradient, and raises if a backward pass gets there."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, name: str, *inputs: Tensor) -> Tensor:
        ctx.operator = name
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError(
            f"tilewright.{ctx.operator} has no gradient, and was traced where none was needed; trace or export the "
            "program again with gradients enabled, or freeze the tensors that reach it"
        )


def _function(name: str, **methods: Function) -> Any:
    return type(name, (torch.autograd.Function,), {key: staticmethod(method) for key, method in methods.items()})


def _refuse_forward_mode(ctx: Any, *tangents: Any) -> Any:
    raise NotImplementedError(NO_FORWARD_MODE)
