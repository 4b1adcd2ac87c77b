"""One rank's arguments, checked before any peer is committed, and what the ranks must have in common."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.distributed.arenas import is_capturing
from tilewright.distributed.channel import OPERATION, CallKey
from tilewright.ops import programs, requests
from tilewright.ops.autocast import autocast
from tilewright.ops.bypass import is_tracked, is_transformed
from tilewright.ops.checks import check_choice, check_request
from tilewright.ops.dtensors.sharding import holds_dtensor
from tilewright.ops.moe.checks import check_tokens
from tilewright.ops.moe.layer import moe
from tilewright.runtime import cache
from tilewright.spec.plan import Request
from tilewright.spec.problem import FP8_DTYPES, Device, dtype_name

METHODS = ("all_gather", "all_to_all")


class Layer(NamedTuple):
    """The arguments of `tw.distributed.moe`, but for the group."""

    x: Tensor
    gate_up: Any
    down: Any
    expert_ids: Tensor
    expert_weights: Tensor
    method: str
    options: dict[str, Any]
    """The keywords of `tw.moe`."""

    @property
    def request(self) -> Request:
        """The request that its keywords make, which is not yet checked."""
        get = self.options.get
        return Request(get("sms"), "auto", get("batch_invariant", False), get("backend", "auto"))

    def on(self, x: Tensor, local_ids: Tensor, expert_weights: Tensor, **changes: Any) -> Tensor:
        """This rank's experts on some tokens."""
        return moe(x, self.gate_up, self.down, local_ids, expert_weights, **(self.options | changes))


class Setting(NamedTuple):
    """What all calls of one form have in common, whatever their counts of tokens."""

    call_key: CallKey
    methods: tuple[str, ...]
    """Those that the call allows."""
    device: Device
    request: Request
    """Settled, so `sms` is the least of all limits."""
    takes_budget: bool
    """Whether its products can leave SMs to a collective."""


def checked(layer: Layer) -> tuple[Layer, Setting]:
    """Check one rank's arguments. The layer comes back with its tokens autocast, so that they travel in 16 bits."""
    check_choice("method", layer.method, ("auto", *METHODS))
    if is_transformed():
        raise NotImplementedError("tw.distributed.moe has no torch.func and no forward mode; use backward()")
    if _is_any_autocast_enabled():
        layer = layer._replace(x=autocast(layer.x, layer.request))
    x, gate_up, down, ids, weights, method, options = layer
    check_tokens(x, ids, weights)
    leaves = _pytree.tree_leaves((gate_up, down, options))
    if holds_dtensor(x, ids, weights, *leaves):
        raise TypeError("tw.distributed.moe is given a DTensor; pass each one's to_local(), or call tw.moe on them")
    of_tokens = [(each.shape[-1], each.dtype, is_tracked(each)) for each in (x, ids, weights)]
    surroundings = (_is_any_autocast_enabled(), is_capturing(x.device), requests.surroundings(x.device))
    try:
        key = (Setting, x.device, method, *options, *of_tokens, *map(_form_of, leaves), *surroundings)
        setting = cache.recall(key)
    except (TypeError, RuntimeError):
        return layer, _setting_of(layer, leaves)  # names the argument at fault
    return layer, setting or cache.remember(key, _setting_of(layer, leaves))


def _form_of(leaf: Any) -> tuple[Any, ...]:
    return (leaf.shape, leaf.dtype, leaf.device, is_tracked(leaf)) if isinstance(leaf, Tensor) else (leaf, type(leaf))


def _setting_of(layer: Layer, leaves: list[Any]) -> Setting:
    x, _, down, ids, weights, method, options = layer
    # On no tokens the layer makes all its own checks. A checkpoint must not see that, as its repeat would lack it.
    unsaved = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
    with _disable_current_modes(), unsaved:
        layer.on(*(each.new_empty(0, each.shape[-1]).requires_grad_(is_tracked(each)) for each in (x, ids, weights)))
    device, request = requests.settle_on(x.device, check_request(layer.request, x.device))
    methods = _methods_for(method, request.batch_invariant, is_capturing(x.device))
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    is_fp8 = options.get("precision") == "fp8" or (isinstance(down, Tensor) and down.dtype in FP8_DTYPES)
    needs = {"x": is_tracked(x), "expert_weights": is_tracked(weights), "the experts": is_tracked(*tensors)}
    values = {
        OPERATION: "moe",
        "the shape of down": list(down.shape),
        "k": ids.shape[-1],
        "the dtypes of x, expert_ids and expert_weights": ", ".join(dtype_name(t.dtype) for t in (x, ids, weights)),
        "the device": x.device.type,
        "the products' precision": "FP8" if is_fp8 else "that of x",
        "method": " or ".join(methods),
        "requires_grad": ", ".join(name for name, need in needs.items() if need) or "unset",
    }
    has_kernels = device.is_gpu and programs.launcher_beside_products(x, request) is not None
    call_key = CallKey({name: str(value) for name, value in values.items()})
    return Setting(call_key, methods, device, request, has_kernels and (device.has_fp8 or not is_fp8))


def _methods_for(method: str, batch_invariant: bool, is_captured: bool) -> tuple[str, ...]:
    obstacles = {
        "all_gather": batch_invariant and "batch_invariant=True rules out all_gather, whose order of sums varies",
        "all_to_all": is_captured and "a CUDA graph cannot capture all_to_all, which reads its counts on the host",
    }
    asked = METHODS if method == "auto" else (method,)
    if allowed := tuple(each for each in asked if not obstacles[each]):
        return allowed
    cure = "drop one of the two" if all(obstacles.values()) else "use method='auto'"
    raise ValueError(f"method={method!r} cannot run: {', and '.join(str(obstacles[each]) for each in asked)}; {cure}")
