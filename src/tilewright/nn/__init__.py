"""torch modules that run on tilewright."""

from tilewright.nn.conversion import convert
from tilewright.nn.linear import Linear

__all__ = ["Linear", "convert"]
