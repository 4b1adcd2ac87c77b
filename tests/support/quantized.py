"""8-bit operands whose sums the tensor cores keep whole, so that a check against float64 is as tight as for fp32."""

from typing import NamedTuple

import torch

E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
BLOCKS = ("1x128", "128x128")
_SHARED = {"tensor": (2**40, 2**40), "row": (1, 2**40), "1x128": (1, 128), "128x128": (128, 128)}


class Quantized(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor | None
    meant: torch.Tensor
    """In float64."""

    @property
    def mT(self):
        return Quantized(*(None if each is None else each.mT for each in self))


def quantized(target, *shape, scaling=None, dtype=E4M3):
    """Lines along K, as `a` has them and as a weight is stored."""
    *batch, lines, depth = shape
    values = torch.randint(-128, 128, shape) if dtype == INT8 else torch.randint(-2, 3, shape)
    scale, meant = None, values.double()
    if scaling:
        height, width = _SHARED[scaling]
        rows, cols = torch.arange(lines) // height, torch.arange(depth) // width
        counts = [1 if side == 2**40 else -(-size // side) for size, side in ((lines, height), (depth, width))]
        scale = (torch.rand(*batch, *counts) + 0.5) * (0.002 if dtype == INT8 else 0.2)
        meant *= scale[..., rows, :][..., cols]
    return Quantized(*(None if each is None else each.to(target.device) for each in (values.to(dtype), scale, meant)))


def operands(target, m, n, k, scalings=(None, None), dtypes=(E4M3, E4M3), batches=((), ())):
    a = quantized(target, *batches[0], m, k, scaling=scalings[0], dtype=dtypes[0])
    return a, quantized(target, *batches[1], n, k, scaling=scalings[1], dtype=dtypes[1]).mT


def joined_along_k(pieces):
    """Groups of K, each quantised by itself."""
    return Quantized(*(torch.cat(parts, -1) for parts in zip(*pieces, strict=True)))
