"""`define`: the one way to add an operator, which is how autograd, `torch.compile` and subclasses see a call."""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tilewright.ops import flops
from tilewright.ops.aliasing import check_memory
from tilewright.ops.bypass import AUTOGRAD, NOTHING, watcher_of
from tilewright.runtime import budgets
from tilewright.spec.call import Grouping, Indices
from tilewright.spec.plan import Grid, Plan, Request
from tilewright.spec.problem import Gated

NO_FORWARD_MODE = "tilewright has no forward-mode derivative; use reverse mode (backward, torch.func.grad or vjp)"

Function = Callable[..., Any]

_library = torch.library.Library("tilewright", "DEF")
_transformable: dict[str, Function] = {}


class Gradient(NamedTuple):
    """The methods of a `torch.autograd.Function`.

    If an operator's first argument is a list of tensors, these get a tuple of the other arguments and then the list's
    members, as autograd looks into no list.
    """

    setup_context: Function
    backward: Function
    vmap: Function | None = None


def refusing(message: str) -> Gradient:
    """The gradient of an operator that cannot be differentiated."""

    def refuse(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError(message)

    return Gradient(lambda ctx, inputs, output: None, refuse)


def define(
    schema: str,
    run: Function,
    fake: Function,
    gradient: Gradient | Function | None = None,
    *,
    multiply_adds: Function | None = None,
    named: Function | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> Function:
    """Add an operator to `torch.ops.tilewright`. Returns a function that calls it in the cheapest way that will do.

    `fake` gives empty results, `multiply_adds` the count for `FlopCounterMode`, and `named` each tensor with the name
    that its caller knows, where the schema's differ. All three take the operator's arguments. So may
    `gradient`, as a function that computes the same through operators that have one.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator = getattr(torch.ops.tilewright, name).default
    tensors_of = _finder_of_tensors(operator)
    _library.impl(name, _on_live_memory(operator, run, named), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, _keying_caches(fake), lib=_library)
    if multiply_adds is not None:
        flops.count(name, multiply_adds)
    direct, dispatched = _recorders(operator, run, gradient) if isinstance(gradient, Gradient) else (gradient,) * 2
    _library.impl(name, _autograd_kernel(operator, run, dispatched), "Autograd", with_keyset=True)

    def apply(*arguments: Any) -> Any:
        if is_dynamo_compiling():
            if dispatched is None or not torch._C._are_functorch_transforms_active():
                return operator(*arguments)
            _keep_whole_in_graphs(name)
            return transformable(*arguments)
        watcher = watcher_of(tensors_of(arguments))
        if watcher == NOTHING:
            return run(*arguments)
        if watcher == AUTOGRAD and direct is not None:
            return direct(*arguments)
        return transformable(*arguments)

    def transformable(*arguments: Any) -> Any:
        # An operator's own gradient fails under `torch.func.grad`, as transforms come before its autograd kernel.
        differentiates = dispatched is not None and _transform_differentiates()
        return (dispatched if differentiates else operator)(*arguments)  # type: ignore[misc]

    _transformable[name] = transformable
    return apply


def _keying_caches(fake: Function) -> Function:
    """`torch.compile` stores traced backward passes on disk, under a key that would not change with our release."""

    def keyed(*arguments: Any, **keywords: Any) -> Any:
        config: Any = sys.modules.get("torch._inductor.config")
        if config:
            keys = config.unsafe_marked_cacheable_functions
            if keys.get("tilewright") != _digest_of_operators():  # torch would miss a change in place
                config.unsafe_marked_cacheable_functions = keys | {"tilewright": _digest_of_operators()}
        return fake(*arguments, **keywords)

    return keyed


@functools.cache
def _digest_of_operators() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).hexdigest()


def _keep_whole_in_graphs(name: str) -> None:
    """Dynamo calls this while it traces. Doing so any sooner would import the compiler."""
    torch.compiler.allow_in_graph(_transformable[name])


_keep_whole_in_graphs._dynamo_marked_constant = True  # type: ignore[attr-defined]


def define_composite(schema: str, run: Function) -> Function:
    """Add an operator that is one only to Dynamo. Everything after it sees what `run` calls."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeImplicitAutograd")
    operator = getattr(torch.ops.tilewright, name).default
    return lambda *arguments: (operator if is_dynamo_compiling() else run)(*arguments)


def refuse_compiled_tangents() -> None:
    """An eager call learns of forward mode from autograd. An operator in a compiled graph would drop its tangents."""
    if forward_ad._current_level >= 0 and is_dynamo_compiling():
        raise NotImplementedError(NO_FORWARD_MODE)


def needed_gradients(ctx: Any, note_leaf: Callable[[], None] = lambda: None) -> list[bool]:
    """`ctx.needs_input_grad`, less the gradients that this backward pass, such as `autograd.grad`'s, leaves out."""
    needed = ctx.needs_input_grad
    # Compiled autograd traces this with Dynamo, which cannot pass a node to the engine, and drops unused results.
    if sum(needed) < 2 or is_dynamo_compiling() or torch._C._are_functorch_transforms_active():
        return list(needed)
    will_run = []
    for node, _ in ctx.next_functions:
        try:
            if node is not None:
                will_run.append(torch._C._will_engine_execute_node(node))
        except RuntimeError:  # it is a leaf that `autograd.grad` returns, or no engine is running
            will_run.append(True)
            note_leaf()
    return list(needed) if all(will_run) else [need and will_run.pop(0) for need in needed]


def _transform_differentiates() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(
        transform.key() == torch._C._functorch.TransformType.Grad for transform in transforms
    )


def _tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    listed = (each for argument in arguments for each in (argument if type(argument) in (list, tuple) else (argument,)))
    return [each for each in listed if isinstance(each, Tensor)]


def _finder_of_tensors(operator: Any) -> Callable[[Sequence[Any]], list[Any]]:
    """From an operator's arguments to the tensors among them, and any Nones in their places."""
    kinds = [str(each.type) for each in operator._schema.arguments]
    single = [at for at, kind in enumerate(kinds) if "Tensor" in kind and "List" not in kind]
    listed = [at for at, kind in enumerate(kinds) if "Tensor" in kind and "List" in kind]

    def find(arguments: Sequence[Any]) -> list[Any]:
        tensors = [arguments[at] for at in single] if single else []
        for at in listed:
            tensors += arguments[at]
        return tensors

    return find


def _records(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def _recorders(operator: Any, run: Function, gradient: Gradient) -> tuple[Function, Function]:
    """Two ways to call an operator and record its gradient: without the dispatcher, and through it."""
    leads_with_list = str(operator._schema.arguments[0].type) == "List[Tensor]"

    def packed(function: Function) -> Function:
        return (lambda rest, *tensors: function(list(tensors), *rest)) if leads_with_list else function

    def spread(function: Function) -> Function:
        return (lambda tensors, *rest: function(rest, *tensors)) if leads_with_list else function

    def run_and_save(ctx: Any, *arguments: Any) -> Any:
        outputs = packed(run)(*arguments)
        gradient.setup_context(ctx, arguments, outputs)
        return outputs

    def refuse_forward_mode(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(NO_FORWARD_MODE)

    def recorder(**methods: Function | None) -> Function:
        members = {key: staticmethod(method) for key, method in methods.items() if method is not None}
        kind: Any = type(operator._opname, (torch.autograd.Function,), members)
        return spread(kind.apply)

    def run_batched(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        assert gradient.vmap and leads_with_list
        return gradient.vmap(info, (None, *dims[0]), arguments[1:], *arguments[0])

    def run_on_batched_gradients(tensors: list[Tensor], *rest: Any) -> Any:
        """`is_grads_batched` uses torch's older vmap, which has no fallback for a list of tensors."""
        is_batched = torch._C._functorch.is_legacy_batchedtensor
        dims = [0 if is_batched(each) else None for each in tensors]
        whole = [torch._remove_batch_dim(each, 1, 0, 0) if is_batched(each) else each for each in tensors]
        if any(map(is_batched, whole)):
            raise NotImplementedError("tilewright cannot nest is_grads_batched; use torch.func.vmap")
        outputs, dims = run_batched(SimpleNamespace(batch_size=len(whole[dims.index(0)])), (dims,), whole, *rest)
        return tuple(
            each if dim is None else torch._add_batch_dim(each, dim, 1) for each, dim in zip(outputs, dims, strict=True)
        )

    if gradient.vmap is not None:
        _library.impl(operator, run_on_batched_gradients, "Batched")
        torch.library.register_vmap(operator, run_batched, lib=_library)
    forward = packed(lambda *arguments: operator(*arguments))
    return recorder(forward=run_and_save, backward=gradient.backward), recorder(
        forward=forward, jvp=refuse_forward_mode, **gradient._asdict()
    )


def _on_live_memory(operator: Any, run: Function, named: Function | None) -> Function:
    """A compiled graph and a backward pass call the operator with no public function to check its tensors."""
    tensors_of = _finder_of_tensors(operator)

    def checked(*arguments: Any) -> Any:
        if any(each is not None and not each.untyped_storage().nbytes() for each in tensors_of(arguments)):
            for name, each in named(*arguments) if named else ():
                check_memory(name, each)
            for declared, given in zip(operator._schema.arguments, arguments, strict=False):
                for each in _tensors_in([given]):
                    check_memory(declared.name, each)
        return run(*arguments)

    return checked


def _autograd_kernel(operator: Any, run: Function, record: Function | None) -> Function:
    """With no `record`, the operator has no gradient.

    A program that was traced without gradients may later be trained. torch's default would then drop them and go on,
    so the results are tied to a node that raises.
    """
    written = [at for at, each in enumerate(operator._schema.arguments) if each.alias_info]
    tensors_of = _finder_of_tensors(operator)

    def kernel(keys: Any, *arguments: Any) -> Any:
        if watcher_of(tensors_of(arguments)) == NOTHING:
            return run(*arguments)
        tensors = _tensors_in(arguments)
        has_tangents = forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
        if record is not None and (has_tangents or _records(tensors)):
            return record(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            results = operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
        if _records(tensors):
            tracked = [tensor for tensor in tensors if tensor.requires_grad]
            for output in _tensors_in([results, *[arguments[at] for at in written]]):
                if output.is_floating_point():
                    _NoGradient.apply(output, operator._opname, *tracked)
        return results

    return kernel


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


# A schema has no type for our classes, so a `Gated` travels as four numbers, and a `Plan` or a `Grid` as text.
ACTIVATION = "str? activation, float[]? gating"
GROUPING = "Tensor? bounds, SymInt[]? host_bounds, bool cumulative, Tensor? indices, SymInt[]? host_indices"
REQUEST = "SymInt? sms, str schedule, bool batch_invariant, str backend"
_GRID = "grid "


def encode_activation(activation: str | Gated | None) -> tuple[str | None, list[float] | None]:
    """The arguments of `ACTIVATION`, for a resolved one."""
    if not isinstance(activation, Gated):
        return activation, None
    numbers = (activation.interleaved, activation.limit or 0, activation.gate_scale, activation.up_offset)
    return activation.activation, [float(number) for number in numbers]


def decode_activation(name: Any, gating: Sequence[float] | None) -> str | Gated:
    return name if gating is None else _gated(name, *gating)


def encode_grouping(grouping: Grouping) -> tuple[Any, ...]:
    """The arguments of `GROUPING`."""
    bounds, cumulative, indices, *_ = grouping
    return *_tensor_or_integers(bounds), cumulative, *_tensor_or_integers(indices)


def decode_grouping(
    bounds: Any, host_bounds: Any, cumulative: bool, indices: Any, host_indices: Any, *rest: Any
) -> Grouping:
    bounds, indices = host_bounds if bounds is None else bounds, host_indices if indices is None else indices
    return Grouping(bounds, cumulative, indices, *rest)


def _tensor_or_integers(indices: Indices | None) -> tuple[Tensor | None, Sequence[int] | None]:
    return (indices, None) if isinstance(indices, Tensor) else (None, indices)


def encode_request(request: Request) -> tuple[Any, ...]:
    """The arguments of `REQUEST`, for a checked one."""
    sms, schedule, batch_invariant, backend = request
    text = schedule._text if isinstance(schedule, Plan) else schedule
    if isinstance(schedule, Grid):
        text = f"{_GRID}{int(schedule.m)} {int(schedule.n)} {int(schedule.k)}"
    return sms, text, batch_invariant, backend


def decode_request(sms: Any, schedule: Any, batch_invariant: bool, backend: str) -> Request:
    if schedule.startswith("["):
        schedule = _plan(schedule)
    elif schedule.startswith(_GRID):
        schedule = Grid(*map(int, schedule.removeprefix(_GRID).split()))
    return Request(sms, schedule, batch_invariant, backend)


def for_backward(request: Request, result: Tensor) -> Request:
    """With the enclosing budget, which an exported program's arguments lack. A graph being traced must not keep it."""
    budget = budgets.enclosing()
    if budget is None or type(result) is not Tensor:
        return request
    return request._replace(sms=budgets.least(request.sms, budget))


_plan = functools.lru_cache(maxsize=256)(Plan._from_text)


@functools.lru_cache(maxsize=256)
def _gated(activation: str, interleaved: float, limit: float, gate_scale: float, up_offset: float) -> Gated:
    return Gated(
        activation, interleaved=bool(interleaved), limit=limit or None, gate_scale=gate_scale, up_offset=up_offset
    )
