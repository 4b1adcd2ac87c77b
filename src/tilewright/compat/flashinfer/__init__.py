"""FlashInfer's segment GEMM, SM-constrained GEMMs and green contexts, under FlashInfer's own module paths."""

from tilewright.compat.flashinfer import gemm, green_ctx, triton
from tilewright.compat.flashinfer.gemm import SegmentGEMMWrapper

__all__ = ["SegmentGEMMWrapper", "gemm", "green_ctx", "triton"]
