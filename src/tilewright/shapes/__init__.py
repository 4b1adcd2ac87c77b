"""Shape files: lists of problems, as people and other tools write them."""

from tilewright.shapes.errors import ShapeFileError
from tilewright.shapes.reader import read_shapes
from tilewright.shapes.shape import Shape

__all__ = ["Shape", "ShapeFileError", "read_shapes"]
