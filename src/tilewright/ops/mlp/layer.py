"""The public dense feed-forward layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._C import _is_any_autocast_enabled

from tilewright.ops import pairs, repeats, requests
from tilewright.ops.autocast import autocast
from tilewright.ops.auxiliary import passes_for
from tilewright.ops.bypass import is_transformed, needs_dispatcher
from tilewright.ops.checks import check_hidden, check_request
from tilewright.ops.dtensors import layers as on_dtensors
from tilewright.ops.dtensors.sharding import holds_dtensor
from tilewright.ops.mlp import library
from tilewright.ops.mlp.checks import check_layer
from tilewright.ops.mlp.library import Layer
from tilewright.ops.products import linear
from tilewright.runtime.cache import layout_of
from tilewright.spec.call import pack
from tilewright.spec.plan import Request
from tilewright.spec.problem import Gated
from tilewright.spec.quantized import Quantized

Weight = Tensor | Quantized


def mlp(
    x: Tensor,
    gate_up: Weight | Sequence[Tensor],
    down: Weight,
    *,
    activation: str | Gated | Callable[[Tensor], Tensor] | None = "swiglu",
    gate_up_bias: Tensor | Sequence[Tensor] | None = None,
    down_bias: Tensor | None = None,
    c: Tensor | None = None,
    precision: str | None = None,
    sms: int | None = None,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Compute `activation(x @ gate_up.T + gate_up_bias) @ down.T + down_bias + c`.

    Gradients flow to every tensor. With a fused activation, the backward pass keeps only `x` and the activation's
    argument. Under autocast, all tensors but `c` are cast first. Any strides will do.

    Args:
        x: `[..., H]`, in bf16, fp16 or fp32.
        gate_up: `[2I, H]`, or `[I, H]` with an ungated activation, in the dtype of `x`; or a pair `(gate, up)` of
            `[I, H]` each, which are copied only for a function or FP8. One weight may be a frozen `Quantized` of 4 or
            8 bits, as in `linear`.
        down: `[N, I]`, in the dtype of `x`, or a `Quantized`. N is usually H.
        activation: One of `matmul`'s, which is fused; or a function from `[..., 2I]` or `[..., I]` to `[..., I]`.
        gate_up_bias: `[2I]` or `[I]`, in any float dtype; a pair if `gate_up` is one.
        down_bias: `[N]`, in any float dtype.
        c: An addend in any float dtype that broadcasts to the result, such as the residual stream.
        precision: `fp8` runs every product in FP8, as in `linear`. The weights may then have any float dtype, or be
            frozen `Quantized` ones.
        sms: Use at most this many SMs. None, 0 or more than the card has means all.
        batch_invariant: Make the bits of a token's result, and of its gradient in `x`, independent of the other tokens
            and of `sms`.
        backend: `auto`, `hopper`, `triton` or `torch`. A named backend runs or raises.

    Returns:
        A new contiguous tensor of shape `[..., N]`, in the dtype of `x`.

    Raises:
        TypeError, ValueError: For a wrong argument, before anything is launched.

    Example:
        >>> x, gate, up, down = torch.randn(5, 8), torch.randn(16, 8), torch.randn(16, 8), torch.randn(8, 16)
        >>> mlp(x, (gate, up), down, c=x).shape
        torch.Size([5, 8])
    """
    gate, up, gate_bias, up_bias = pairs.parts_of(gate_up, gate_up_bias)
    tensors, others = (x, gate, up, down, gate_bias, up_bias, down_bias, c), (up, gate_bias, up_bias, down_bias, c)
    repeat = repeats.NEVER
    is_ordinary = precision is None and not (isinstance(gate, Quantized) or isinstance(down, Quantized))
    if is_ordinary and not (needs_dispatcher(*others) or callable(activation)):
        # 1.0 and True equal 1, but are not valid everywhere that it is.
        options = (activation, backend, sms, batch_invariant, type(sms), type(batch_invariant))
        repeat = repeats.find(("mlp", options, *map(layout_of, others)), x, gate, down)
        if repeat.run is not None:
            return repeat.run(pack(Layer, tensors))

    if holds_dtensor(x, gate, down):
        asked = {"precision": precision, "sms": sms, "batch_invariant": batch_invariant, "backend": backend}
        return on_dtensors.mlp(mlp, x, gate_up, down, (gate_up_bias, down_bias), c, activation=activation, **asked)
    layer, request = Layer(*tensors), Request(sms, "auto", batch_invariant, backend)
    if precision is None and _is_any_autocast_enabled():
        layer = Layer(*[autocast(each, request) for each in tensors[:-1]], c)  # type: ignore[call-arg]
    fused = check_layer(layer, activation, precision)
    request = requests.to_record(check_request(request, x.device))
    if fused is None or not is_ordinary or is_transformed():
        return _by_linears(layer, fused, activation if callable(activation) else None, precision, request)
    if needs_dispatcher(*layer):
        return library.record(layer, fused, request)
    result, run = library.infer(layer, fused, request)
    if repeat.is_new:
        repeat.learn(run)
    return result


def _by_linears(layer: Layer, fused: str | Gated | None, function: Any, precision: Any, request: Request) -> Tensor:
    """The layer as products that each have their own gradient, their rules for `torch.func`, and quantising."""
    x, gate, up, down, gate_bias, up_bias, down_bias, c = layer
    sms, _, batch_invariant, backend = request
    options: Any = {"precision": precision, "sms": sms, "batch_invariant": batch_invariant, "backend": backend}
    if up is not None:
        gate = pairs.join(gate, up, 0, request)
        gate_bias = None if gate_bias is None else pairs.join(gate_bias, up_bias, 0, request)
    hidden = linear(x, gate, gate_bias, activation=fused, **options)
    if function is not None:
        preact, hidden = hidden, function(hidden)
        check_hidden(hidden, preact, down)
        hidden = passes_for(hidden, request).cast(hidden, preact.dtype)
    return linear(hidden, down, down_bias, c=c, **options)
