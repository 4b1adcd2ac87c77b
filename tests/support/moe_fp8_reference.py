"""The expert layer on FP8 experts in float64, quantising where `tw.moe` does."""

import torch
from moe_layers import activate
from quantize_reference import reference
from quantized import E4M3


def spread(scale, shape):
    """Scales of any kind, with one for each element."""
    for dim in (-2, -1):
        if scale.shape[dim] not in (1, shape[dim]):
            scale = scale.repeat_interleave(128, dim).narrow(dim, 0, shape[dim])
    return scale.double().expand(shape)


def requantized(rows):
    values, scales = reference(rows, (1, 128), E4M3)
    return values * spread(scales.view(len(rows), -1), rows.shape)


def expected_of(layer, activation):
    layer = {name: tensor.cpu() for name, tensor in layer.items()}

    def project(rows, name, expert):
        scale = layer[f"{name}_scale"].expand(len(layer[name]), -1, -1)[expert]
        weight = layer[name][expert].double() * spread(scale, layer[name].shape[1:])
        return requantized(rows) @ weight.T + (layer[f"{name}_bias"][expert] if f"{name}_bias" in layer else 0)

    x, ids = layer["x"], layer["expert_ids"]
    out = torch.zeros_like(x, dtype=torch.float64)
    for token, choice in ((ids >= 0) & (ids < len(layer["down"]))).nonzero().tolist():
        preact = project(x[token, None], "gate_up", ids[token, choice])
        hidden = activate(preact.to(x.dtype) if callable(activation) else preact, activation).to(x.dtype)
        out[token] += project(hidden, "down", ids[token, choice])[0] * layer["expert_weights"][token, choice]
    return out
