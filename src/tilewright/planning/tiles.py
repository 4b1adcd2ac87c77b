"""What the two kernel families have in common when a tile is fitted to a problem."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright.spec.plan import Tile
from tilewright.spec.problem import (
    CACHE_LINE,
    FP8_DTYPES,
    PLANES,
    SCALE_BLOCK,
    Device,
    Gated,
    Problem,
    ceil_div,
    round_up,
)

WIDEST_FOR_TWO_PANELS = 2**31 - 512
"""The largest N for tiles of two panels. Beyond it, the last tile's columns would pass 32 bits."""
_LEAST_CONVERTED = 256
MOST_CONVERTED_BYTES = 2**30
SLAB_GRAIN = 256
"""A slab's rows and columns are multiples of this, so that it has whole tiles and stays aligned."""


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
        return 1 if self.ping_pong or self.swapped else self.warps // 4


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


def is_full_fp32(problem: Problem) -> bool:
    return problem.dtype == torch.float32 and not problem.tf32


def planes(problem: Problem, device: Device) -> int:
    """How many bf16 planes an operand is multiplied as; 1 if as it is. Only Hopper's truncation has been measured."""
    return PLANES if is_full_fp32(problem) and device.is_hopper else 1


def promotes(problem: Problem) -> bool:
    """Whether each step of FP8 is summed by itself. So is each step of planes."""
    return problem.eight_bit is not None and problem.eight_bit.promotes


def permutes_tokens(problem: Problem, config: KernelConfig) -> bool:
    """Whether the Hopper kernel reorders the tokens' columns in shared memory, which makes 4 bits cheaper to decode."""
    has_four_bits = problem.coding is not None and problem.coding.bits == 4
    return has_four_bits and config.backend == "hopper" and config.tile.k == 256 and config.tile.m <= 64


def quantizes(problem: Problem) -> bool:
    """Whether the epilogue quantises the result, in blocks of 1×128."""
    return problem.out_dtype in FP8_DTYPES


def reads_along_k(problem: Problem, backend: str) -> bool:
    """Whether the kernel takes only operands that run along K. WGMMA transposes no others than those of 16 bits."""
    return problem.eight_bit is not None or (backend == "hopper" and problem.dtype == torch.float32)


def pads_depth(problem: Problem, backend: str) -> bool:
    """Whether both operands are copied so that each group of K fills whole steps."""
    return reads_along_k(problem, backend) and problem.groups is not None and problem.groups.cut == "depth"


def step_of(problem: Problem, step_bytes: int) -> int:
    """The K of a step, where the problem leaves the choice."""
    in_blocks = promotes(problem) or (problem.eight_bit and problem.groups and problem.groups.cut == "depth")
    return SCALE_BLOCK if in_blocks else step_bytes // problem.dtype.itemsize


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


def converted_operands(problem: Problem, backend: str) -> tuple[str, ...]:
    """The fp32 operands that the Hopper kernel reads only from a copy: as planes, or turned to run along K."""
    if backend != "hopper" or problem.dtype != torch.float32:
        return ()
    if not problem.tf32 or pads_depth(problem, backend):
        return "a", "b"
    return ("a",) * (problem.a.order != "row") + ("b",) * (problem.b.order != "column")


def unreadable_operands(problem: Problem, backend: str) -> tuple[str, ...]:
    """The operands that TMA cannot bring as the kernel needs them."""
    return tuple(sorted({*unaligned_operands(problem), *converted_operands(problem, backend)}))


def element_bytes(problem: Problem, backend: str) -> int:
    """The bytes that the kernel loads for an element of an operand."""
    return PLANES * 2 if backend == "hopper" and is_full_fp32(problem) else problem.dtype.itemsize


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
    return rows * problem.k * element_bytes(problem, config.backend)


def repays_conversion(problem: Problem) -> bool:
    """Whether fp32 operands should be converted in memory, for the Hopper kernel. The portable one does it as it loads.

    A copy is read once for each tile that needs it, so it must serve several.
    """
    groups, copied = problem.groups, converted_operands(problem, "hopper")
    shares = max(groups.number, groups.weights, 1) if groups else 1  # weights that no group names are copied too
    rows = problem.m // shares if groups and groups.cut == "rows" else problem.m
    depth = problem.k // shares if groups and groups.cut == "depth" else problem.k
    fits = _converted_bytes(problem) <= MOST_CONVERTED_BYTES or converted_slab(problem) is not None
    return bool(copied) and min(rows, problem.n, depth) >= _LEAST_CONVERTED and fits


def _converted_bytes(problem: Problem) -> int:
    copied = unreadable_operands(problem, "hopper")
    return repacked_bytes(problem, KernelConfig("hopper", Tile(0, 0, 0), 0, 0, repack=copied))


def may_take_slabs(m: int, n: int, k: int) -> bool:
    """Whether an fp32 product of this size has a `converted_slab` in any layout or precision."""
    return (m + n) * k * PLANES * 2 > MOST_CONVERTED_BYTES


def converted_slab(problem: Problem) -> tuple[int, int] | None:
    """The rows and columns that the Hopper kernel takes at a time, if fp32's copies would be too large.

    None if they would not; and for groups, batches and a K so long that no slab is small enough.
    """
    is_one_matrix = problem.dtype == torch.float32 and not problem.groups and problem.batch == 1
    if not is_one_matrix or _converted_bytes(problem) <= MOST_CONVERTED_BYTES:
        return None
    line_bytes = round_up(problem.k, CACHE_LINE) * element_bytes(problem, "hopper")
    m, n = ceil_div(problem.m, SLAB_GRAIN), ceil_div(problem.n, SLAB_GRAIN)
    room = MOST_CONVERTED_BYTES // line_bytes // SLAB_GRAIN
    if room < 2:
        return None
    cols = ceil_div(n, ceil_div(n, max(room // 2, room - m)))
    return ceil_div(m, ceil_div(m, room - cols)) * SLAB_GRAIN, cols * SLAB_GRAIN


def copies_words(problem: Problem, config: KernelConfig) -> bool:
    """Whether unaligned operands are read in place by asynchronous copies of 4 bytes, which need no registers."""
    in_words = [getattr(problem, name).whole_words for name in loaded_by_threads(problem, config)]
    return bool(in_words) and all(in_words) and config.backend == "hopper" and problem.dtype.itemsize == 2


def loaded_by_threads(problem: Problem, config: KernelConfig) -> tuple[str, ...]:
    """The operands that are read in place although they are unaligned."""
    return tuple(name for name in unaligned_operands(problem) if name not in config.repack)
