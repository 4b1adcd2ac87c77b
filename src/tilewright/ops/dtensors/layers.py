"""`tw.mlp` and `tw.moe` on DTensors. Each rank runs the whole layer, on its hidden columns, experts or tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.ops import pairs
from tilewright.ops.checks import check_activation
from tilewright.ops.dtensors.products import finished
from tilewright.ops.dtensors.sharding import ANY, Sharding, broadcast, is_dtensor, leading_letters
from tilewright.spec.problem import Gated

_Named = dict[str, tuple[Any, str]]


def mlp(run: Callable[..., Tensor], x: Any, gate_up: Any, down: Any, biases: Any, c: Any, **options: Any) -> Tensor:
    """Run `tw.mlp`, given as `run`, on this rank's shards. `biases` are those of `gate_up` and `down`."""
    tokens = _letters_of_tokens(x)
    first, whole, even = _first_weights(gate_up, biases[0], down, "", options["activation"])
    others = {"down": (down, "ni"), "x": (x, tokens + "h"), "down_bias": (biases[1], "n")}
    sharding = Sharding(first | others | {"c": (c, broadcast(c, tokens + "n"))}, whole + "h", even)
    sharding.check_sum("i", options["batch_invariant"])
    gate_up, gate_up_bias = _local_first(sharding, first)
    is_summed, down_bias = sharding.ranks_along("i") > 1, sharding.once(sharding.local("down_bias"), "i")
    addends = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "c": None if is_summed else sharding.local("c")}
    out = sharding.result(run(sharding.local("x"), gate_up, sharding.local("down"), **addends, **options), tokens + "n")
    return finished(out, tokens + "n", None, c, broadcast(c, tokens + "n"), 1.0) if is_summed and c is not None else out


def moe(
    run: Callable[..., Tensor], x: Any, gate_up: Any, down: Any, choices: Any, biases: Any, scales: Any, **options: Any
) -> Tensor:
    """Run `tw.moe`, given as `run`, on this rank's shards. `choices` are the ids and their weights."""
    if scales[0] is not None or scales[1] is not None:
        raise TypeError("gate_up_scale and down_scale cannot be used with DTensors; call to_local() on all tensors")
    tokens = _letters_of_tokens(x)
    first, whole, even = _first_weights(gate_up, biases[0], down, "e", options["activation"])
    others = {"down": (down, "ehi"), "x": (x, tokens + "h"), "down_bias": (biases[1], "eh")}
    routing = {"expert_ids": (choices[0], tokens + "k"), "expert_weights": (choices[1], tokens + "k")}
    sharding = Sharding(first | others | routing, whole + "hk", even + "e")
    sharding.check_sum("ei", options["batch_invariant"])
    gate_up, gate_up_bias = _local_first(sharding, first)
    down, ids = sharding.local("down"), sharding.local("expert_ids")
    if first_id := sharding.position_along("e") * down.shape[0]:
        ids = ids - first_id  # those of other ranks' experts then name none
    addends = {"gate_up_bias": gate_up_bias, "down_bias": sharding.once(sharding.local("down_bias"), "i")}
    out = run(sharding.local("x"), gate_up, down, ids, sharding.local("expert_weights"), **addends, **options)
    return sharding.result(out, tokens + "h")


def _letters_of_tokens(x: Any) -> str:
    return leading_letters(x.dim() - 1 if isinstance(x, Tensor) else 0)


def _first_weights(gate_up: Any, bias: Any, down: Any, lead: str, activation: Any) -> tuple[_Named, str, str]:
    """The gates and ups with their letters; and the letters that must stay whole, or be shared out evenly."""
    gate, up, gate_bias, up_bias = pairs.parts_of(gate_up, bias)
    is_function = callable(activation) and activation is not Gated
    fused = None if is_function else check_activation(activation)
    if up is not None:
        rows, whole, even = "i", "i" if is_function else "", ""
    elif is_function:  # it may mix any of its columns
        rows, whole, even = ANY, "i", ""
    elif not isinstance(fused, Gated):
        rows, whole, even = "i", "", ""
    elif fused.interleaved:
        rows, whole, even = "I", "", "i"
    elif _is_cut(gate, -2) or _is_cut(down, -1):
        halves = _halves(gate, -2), None if gate_bias is None else _halves(gate_bias, -1)
        return _first_weights(*halves, down, lead, activation)
    else:
        rows, whole, even = "I", "i", ""
    if up is None:
        return {"gate_up": (gate, lead + rows + "h"), "gate_up_bias": (gate_bias, lead + rows)}, whole, even
    weights = {f"gate_up[{at}]": (each, lead + "ih") for at, each in enumerate((gate, up))}
    return weights | {f"gate_up_bias[{at}]": (b, lead + "i") for at, b in enumerate((gate_bias, up_bias))}, whole, even


def _local_first(sharding: Sharding, first: _Named) -> tuple[Any, Any]:
    parts = [sharding.local(name) for name in first]
    if len(parts) == 2:
        return parts[0], parts[1]
    return tuple(parts[:2]), None if parts[2] is None and parts[3] is None else tuple(parts[2:])


def _mesh_dims_that_cut(tensor: Any, dim: int) -> list[int]:
    if not is_dtensor(tensor):
        return []
    return [at for at, each in enumerate(tensor.placements) if getattr(each, "dim", None) == tensor.dim() + dim]


def _is_cut(tensor: Any, dim: int) -> bool:
    return len(_mesh_dims_that_cut(tensor, dim)) > 0


def _halves(tensor: Any, dim: int) -> tuple[Any, ...]:
    """The gates and the ups. Nothing travels if each rank has its share of both, as transformers packs them."""
    from torch.distributed.tensor import DTensor, Shard

    if not is_dtensor(tensor) or tensor.dim() < -dim or tensor.shape[dim] % 2:
        return tensor, tensor  # `Sharding` names the fault
    cuts, mesh, placements = _mesh_dims_that_cut(tensor, dim), tensor.device_mesh, list(tensor.placements)
    is_packed = len(cuts) == 1 and getattr(placements[cuts[0]], "split_factor", 1) == 2
    if not is_packed or tensor.shape[dim] % (2 * mesh.size(cuts[0])):
        return tuple(tensor.chunk(2, dim))
    placements[cuts[0]], shape = Shard(tensor.dim() + dim), list(tensor.shape)
    shape[dim] //= 2
    whole = {"shape": torch.Size(shape), "stride": tensor.stride()}
    return tuple([DTensor.from_local(each, mesh, placements, **whole) for each in tensor.to_local().chunk(2, dim)])
