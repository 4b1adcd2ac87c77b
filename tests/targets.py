"""A backend on a device, with the means to make operands for it and to check its results."""

from typing import NamedTuple

import torch

import tilewright as tw
from tilewright.accuracy import assert_accurate

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Target(NamedTuple):
    backend: str
    device: str

    def randn(self, *shape, dtype=BF16, order="row"):
        if order == "column":
            return self.randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
        return torch.randn(shape, dtype=dtype, device=self.device)

    def nans(self, *shape, dtype=BF16):
        return torch.full(shape, torch.nan, dtype=dtype, device=self.device)

    def operands(self, m, n, k, dtype=BF16, orders=("row", "column")):
        """`a` and `b`, by default laid out as in a linear layer, and scaled so that the product is of order 1.

        Every other dtype, layout or epilogue is one more kernel for a GPU to compile, so tests keep to the defaults
        unless those are their subject.
        """
        a, b = self.randn(m, k, dtype=dtype, order=orders[0]), self.randn(k, n, dtype=dtype, order=orders[1])
        return a, b.mul_(max(k, 1) ** -0.5)

    def matmul(self, a, b, **options):
        if self.backend == "torch":
            options.pop("schedule", None)
        return tw.matmul(a, b, backend=self.backend, **options)

    def check(self, a, b, **options):
        """Run a product, compare its outputs with float64, and return the result."""
        formula = {name: options[name] for name in ("bias", "activation", "c", "alpha", "beta") if name in options}
        if formula.get("c") is not None:
            formula["c"] = formula["c"].clone()
        out, preact_out = options.get("out"), options.get("preact_out")

        result = self.matmul(a, b, **options)

        if out is None:
            assert result.dtype == (options.get("out_dtype") or a.dtype)
            assert result.device == a.device
            assert result.is_contiguous()
        else:
            assert result is out
        # The simulator truncates to TF32 as a GPU does, though its tensors are on the CPU.
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" if self.backend == "hopper" else None
        assert_accurate(result, a, b, tf32=tf32, **formula)
        if preact_out is not None:
            assert_accurate(preact_out, a, b, bias=options.get("bias"), alpha=options.get("alpha", 1.0))
        return result


def short_name(value):
    """Test ids for dtypes and tuples, which pytest would only number."""
    if isinstance(value, tuple):
        return "x".join(map(str, value)) or "scalar"
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None
