"""What the two kernel families have in common when a tile is fitted to a problem."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright.spec.plan import Tile
from tilewright.spec.problem import FP8_DTYPES, SCALE_BLOCK, Gated, Problem

WIDEST_FOR_TWO_PANELS = 2**31 - 512
"""The largest N for tiles of two panels. Beyond it, the last tile's columns would pass 32 bits."""


class KernelConfig(NamedTuple):
    """A kernel configuration: the choices of a plan, less its schedule."""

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
    ping_pong: bool = False

    @property
    def choices(self) -> dict[str, Any]:
        """The fields that a `Plan` takes as they are."""
        return {name: value for name, value in self._asdict().items() if name not in ("band", "whole_tiles_only")}

    @property
    def row_blocks(self) -> int:
        """How many consumers of the Hopper kernel share out a tile's rows."""
        return 1 if self.ping_pong else self.warps // 4


def panel_widths(problem: Problem, width: int) -> tuple[int, ...] | None:
    """The powers of two that make up a tile's width, or None if two cannot."""
    gated = problem.epilogue.gated
    widths = tuple(1 << bit for bit in range(8, 4, -1) if width >> bit & 1)
    if sum(widths) != width or not 0 < len(widths) <= (1 if gated else 2) or (gated and width < 64):
        return None
    if len(widths) > 1 and problem.n > WIDEST_FOR_TWO_PANELS:
        return None
    if gated and not gated.interleaved:
        return (width // 2,) * 2
    # A promoted step of so wide a panel would not fit beside its accumulators, and Triton has no such int8 WGMMA.
    if widths[0] == 256 and (promotes(problem) or problem.dtype == torch.int8):
        return (128, 128) if width == 256 and not gated else None
    return widths


def promotes(problem: Problem) -> bool:
    return problem.eight_bit is not None and problem.eight_bit.promotes


def quantizes(problem: Problem) -> bool:
    """Whether the epilogue quantises the result, in blocks of 1×128."""
    return problem.out_dtype in FP8_DTYPES


def pads_depth(problem: Problem) -> bool:
    """Whether both operands are copied so that each group of K fills whole steps."""
    return problem.eight_bit is not None and problem.groups is not None and problem.groups.cut == "depth"


def step_of(problem: Problem, step_bytes: int) -> int:
    """The K of a step, where the problem leaves the choice."""
    return SCALE_BLOCK if promotes(problem) or pads_depth(problem) else step_bytes // problem.dtype.itemsize


def late_scales(problem: Problem) -> str | None:
    """B's scaling, if the scales are applied after the mainloop."""
    eight_bit = problem.eight_bit
    return eight_bit.scalings[1] if eight_bit and eight_bit.scalings and not eight_bit.has_blocks else None


def block_scales(problem: Problem, width: int) -> str | None:
    """If the mainloop applies the scales: whether a tile this wide reads one of B's for each `panel` or `column`."""
    eight_bit, gated = problem.eight_bit, problem.epilogue.gated
    if not (eight_bit and eight_bit.scalings and eight_bit.has_blocks):
        return None
    straddles = width.bit_count() > 1 or (gated and not gated.interleaved and problem.n // 2 % SCALE_BLOCK)
    return "panel" if eight_bit.scalings[1] == "128x128" and not straddles else "column"


def eight_bit_fault(problem: Problem, config: KernelConfig) -> str | None:
    if problem.eight_bit is None:
        return None
    if loaded_by_threads(problem, config):
        return "8-bit operands that TMA cannot read must be repacked"
    if config.tile.k != step_of(problem, max(config.tile.k, 32)):
        return f"it needs a step of {step_of(problem, 32)}"
    return None


def output_width(problem: Problem, width: int) -> int:
    return width // 2 if problem.epilogue.gated else width


def output_sizes(problem: Problem) -> tuple[int, ...]:
    """The bytes that the epilogue writes for an element of the result: its own, then its pre-activations'."""
    preact, is_gated = problem.epilogue.preact, isinstance(problem.epilogue.evaluated, Gated)
    preacts = () if preact is None else (preact.itemsize,) * (2 if is_gated else 1)
    return (problem.out_dtype.itemsize, *preacts)


def addend_size(problem: Problem) -> int:
    """The bytes that the epilogue reads for an element of the result."""
    addend, backward = problem.epilogue.addend, problem.epilogue.backward
    return addend.itemsize * (backward.parts if backward else 1) if addend else 0


def unaligned_operands(problem: Problem) -> tuple[str, ...]:
    return tuple(name for name, storage in (("a", problem.a), ("b", problem.b)) if not storage.aligned)


def straddling_operands(problem: Problem) -> tuple[str, ...]:
    """The operands that TMA can address, but with every other run off L2's 32-byte sectors.

    They cost over twice the requests.
    """
    storages = (("a", problem.a), ("b", problem.b))
    return tuple(name for name, storage in storages if storage.aligned and storage.pitch_alignment == 16)


def repacked_bytes(problem: Problem, config: KernelConfig) -> int:
    groups = problem.groups
    a_count = 1 if groups and groups.cut == "depth" else problem.batch
    b_count = groups.weights if groups else problem.batch
    rows = a_count * problem.m * ("a" in config.repack) + b_count * problem.n * ("b" in config.repack)
    return rows * problem.k * problem.dtype.itemsize


def copies_words(problem: Problem, config: KernelConfig) -> bool:
    """Whether unaligned operands are read in place by asynchronous copies of 4 bytes, which need no registers."""
    in_words = [getattr(problem, name).whole_words for name in loaded_by_threads(problem, config)]
    return bool(in_words) and all(in_words) and config.backend == "hopper" and problem.dtype.itemsize == 2


def loaded_by_threads(problem: Problem, config: KernelConfig) -> tuple[str, ...]:
    """The operands that are read in place although they are unaligned."""
    return tuple(name for name in unaligned_operands(problem) if name not in config.repack)
