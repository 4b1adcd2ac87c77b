"""torch modules that run on tilewright."""

from tilewright.nn.conversion import convert
from tilewright.nn.grouped import GroupedLinear
from tilewright.nn.linear import Linear
from tilewright.nn.parallel import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "GroupedLinear", "Linear", "RowParallelLinear", "convert"]
