"""Matrix multiplication for PyTorch on one persistent kernel engine."""

from tilewright.ops.grouped.matmul import grouped_matmul
from tilewright.ops.matmul import explain, linear, matmul
from tilewright.ops.moe.layer import moe
from tilewright.plan import Plan
from tilewright.problem import Gated

__version__ = "0.1.0"

__all__ = ["Gated", "Plan", "__version__", "explain", "grouped_matmul", "linear", "matmul", "moe"]
