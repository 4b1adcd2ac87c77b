"""Shape files: lists of problems, as people and other tools write them."""

from tilewright.shapes.cells import ShapeFileError
from tilewright.shapes.files import read_shapes
from tilewright.shapes.shape import Shape

__all__ = ["Shape", "ShapeFileError", "read_shapes"]
