"""In place of `flashinfer.triton`. Importing it does not import Triton."""

from tilewright.compat.flashinfer.triton import sm_constraint_gemm

__all__ = ["sm_constraint_gemm"]
