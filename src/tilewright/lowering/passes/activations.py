"""From the gradient of an activation to that of its argument."""

from __future__ import annotations

from torch import Tensor

from tilewright.kernels.passes.blocks import differentiate_blocks
from tilewright.lowering.passes.launcher import Launcher, Shape, activation_arguments, hinted, vectors
from tilewright.spec.problem import Gated, ceil_div

BLOCK = Shape(32, 256, 512)


def differentiate(launcher: Launcher, target: Tensor, grad: Tensor, preact: Tensor, activation: str | Gated) -> None:
    """All three are matrices."""
    if not isinstance(activation, Gated) and target.stride(1) != 1:
        target, grad, preact = target.mT, grad.mT, preact.mT
    rows, width = grad.shape
    gating, *config = activation_arguments(activation)
    arguments = (vectors(target), vectors(grad), vectors(preact), rows, hinted(width), gating)
    shape = BLOCK.fitted(width, preact)
    units = ceil_div(rows, shape.rows) * ceil_div(width, shape.cols)
    launcher.launch(differentiate_blocks, units, shape, arguments, *config)
