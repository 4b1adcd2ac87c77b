"""Quantising weights to 4 bits, in torch's own operations."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from tilewright.spec.four_bit import E2M1, FORMATS, MIDDLE, packed

GROUPS = {"mxfp4": 32, "nvfp4": 16, "int4": 128}
"""How much of K shares a scale."""
_ELEMENTS_AT_ONCE = 2**24
"""This bounds the fp32 temporaries, however many experts a stack has."""
_LARGEST_E4M3 = torch.finfo(torch.float8_e4m3fn).max
_LEAST_E4M3 = 2.0**-9


def new_outputs(x: Tensor, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The values, the scales, and the global scales, which are empty but for nvfp4."""
    form, (*lines, depth) = FORMATS[name], x.shape
    values = x.new_empty((*lines, depth // form.per_word), dtype=form.values)
    scale = x.new_empty((*lines, depth // GROUPS[name]), dtype=x.dtype if name == "int4" else form.scales[0])
    return values, scale, x.new_empty(lines[:-1] if name == "nvfp4" else (0,), dtype=torch.float32)


def quantize(x: Tensor, name: str) -> tuple[Tensor, Tensor, Tensor]:
    values, scale, global_scale = new_outputs(x, name)
    if not x.numel():
        return values, scale, global_scale.fill_(1)
    height = max(_ELEMENTS_AT_ONCE // x.shape[-1], 1)
    for index in itertools.product(*map(range, x.shape[:-2])):
        pieces = x[index].split(height)
        if name == "nvfp4":
            peak = torch.stack([piece.abs().nan_to_num(0, 0).amax() for piece in pieces]).amax().float()
            global_scale[index] = _over(peak, E2M1[-1] * _LARGEST_E4M3).clamp(min=2.0**-117)
        for piece, words, scales in zip(pieces, values[index].split(height), scale[index].split(height), strict=True):
            groups = piece.float().unflatten(1, (-1, GROUPS[name]))
            peaks = groups.abs().amax(2)
            peaks = peaks.masked_fill(peaks.isinf(), torch.nan)
            if name == "int4":
                factors = scales.copy_(_int4_scales(peaks, x.dtype)).float()
            elif name == "nvfp4":
                factors = scales.copy_(_nvfp4_scales(peaks, global_scale[index])).float() * global_scale[index]
            else:
                factors = scales.copy_(_mxfp4_scales(peaks)).view(torch.float8_e8m0fnu).float()
            scaled = (groups / factors[..., None]).nan_to_num(0).flatten(1)
            codes = scaled.round().clamp(1 - MIDDLE, MIDDLE - 1) + MIDDLE if name == "int4" else _e2m1_codes(scaled)
            words.copy_(packed(codes, words.dtype))
    return values, scale, global_scale


def _over(values: Tensor, divisor: float) -> Tensor:
    """On a GPU, torch would multiply by the reciprocal of a Python number."""
    return values / torch.full_like(values, divisor)


def _int4_scales(peaks: Tensor, dtype: torch.dtype) -> Tensor:
    """At least the dtype's least positive value, and so small that the largest element stays finite."""
    info = torch.finfo(dtype)
    return _over(peaks, MIDDLE - 1).clamp(info.tiny * info.eps, info.max / (MIDDLE - 1) * (1 - info.eps))


def _nvfp4_scales(peaks: Tensor, global_scale: Tensor) -> Tensor:
    return (_over(peaks, E2M1[-1]) / global_scale).clamp(_LEAST_E4M3, _LARGEST_E4M3)


def _mxfp4_scales(peaks: Tensor) -> Tensor:
    """The biased exponents. The largest code is 0.75 times 2**3."""
    mantissas, exponents = torch.frexp(peaks)
    biased = exponents - 3 + (mantissas > 0.75) + 127
    return biased.clamp(min=0).masked_fill(peaks == 0, 0).masked_fill(peaks.isnan(), 255)


def _e2m1_codes(values: Tensor) -> Tensor:
    """The nearest. A tie goes to the even code."""
    sizes, codes = values.abs(), values.signbit().to(torch.uint8) << 3
    for code, pair in enumerate(itertools.pairwise(E2M1)):
        middle = math.fsum(pair) / 2
        codes += sizes >= middle if code % 2 else sizes > middle
    return codes
