"""What the two kernel families have in common when a tile is fitted to a problem."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.plan import Tile
from tilewright.problem import Problem

WIDEST_FOR_TWO_PANELS = 2**31 - 512
"""Beyond it, the last tile's columns would pass 32 bits."""


class Shape(NamedTuple):
    """The choices of a plan, less its schedule."""

    backend: str
    tile: Tile
    warps: int
    stages: int
    swapped: bool = False
    repack: tuple[str, ...] = ()
    band: int = 0
    """0 leaves it to the planner."""
    whole_tiles_only: bool = False
    """Partial tiles would spill its registers."""
    compiler_options: tuple[tuple[str, int], ...] = ()


def panel_widths(problem: Problem, width: int) -> tuple[int, ...] | None:
    """The powers of two that make up a tile's width, or None if two cannot."""
    gated = problem.epilogue.gated
    widths = tuple(1 << bit for bit in range(8, 4, -1) if width >> bit & 1)
    if sum(widths) != width or not 0 < len(widths) <= (1 if gated else 2) or (gated and width < 64):
        return None
    if len(widths) > 1 and problem.n > WIDEST_FOR_TWO_PANELS:
        return None
    return (width // 2,) * 2 if gated and not gated.interleaved else widths


def output_width(problem: Problem, width: int) -> int:
    return width // 2 if problem.epilogue.gated else width


def output_sizes(problem: Problem) -> tuple[int, ...]:
    """The bytes that the epilogue writes for an element of the result: its own, then its pre-activations'."""
    preact = problem.epilogue.preact
    preacts = () if preact is None else (preact.itemsize,) * (2 if problem.epilogue.gated else 1)
    return (problem.out_dtype.itemsize, *preacts)


def unaligned_operands(problem: Problem) -> tuple[str, ...]:
    return tuple(name for name, storage in (("a", problem.a), ("b", problem.b)) if not storage.aligned)


def straddling_operands(problem: Problem) -> tuple[str, ...]:
    """Those that TMA can address, but with every other run off L2's 32-byte sectors, at over twice the requests."""
    storages = (("a", problem.a), ("b", problem.b))
    return tuple(name for name, storage in storages if storage.aligned and storage.pitch_alignment == 16)


def repacked_bytes(problem: Problem, shape: Shape) -> int:
    groups = problem.groups
    a_count = 1 if groups and groups.cut == "depth" else problem.batch
    b_count = groups.weights if groups else problem.batch
    rows = a_count * problem.m * ("a" in shape.repack) + b_count * problem.n * ("b" in shape.repack)
    return rows * problem.k * problem.dtype.itemsize


def loaded_by_threads(problem: Problem, shape: Shape) -> tuple[str, ...]:
    """The operands that are read in place although they are unaligned."""
    return tuple(name for name in unaligned_operands(problem) if name not in shape.repack)
