"""TransformerEngine's grouped products, over `tw.grouped_matmul`. It stands for `transformer_engine.pytorch`."""

from tilewright.compat.transformer_engine.cpp_extensions import general_grouped_gemm
from tilewright.compat.transformer_engine.grouped_linear import GroupedLinear

__all__ = ["GroupedLinear", "general_grouped_gemm"]
