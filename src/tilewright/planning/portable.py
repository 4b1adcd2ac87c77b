"""The tiles of the portable kernel, and which of them a card can hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from tilewright.planning.decoding import obstacle_in_place, stored_bytes
from tilewright.planning.tiles import (
    KernelConfig,
    eight_bit_fault,
    is_full_fp32,
    loaded_by_threads,
    output_sizes,
    output_width,
    pads_depth,
    panel_widths,
    planes,
    promotes,
    step_of,
    unaligned_operands,
)
from tilewright.spec.plan import Tile
from tilewright.spec.problem import BACKWARD_SLICE, PLANES, Device, EpilogueTypes, Gated, Problem

# Rows, columns, bytes of K in a step, and warps.
_TILES = ((128, 256, 128, 8), (128, 128, 128, 8), (64, 128, 128, 4), (64, 64, 128, 4), (16, 64, 256, 4))
_FMA_TILES = ((128, 128, 64, 8), (64, 64, 64, 4), (16, 64, 128, 4))
_PLANE_TILES = ((128, 128, 128, 8), (64, 64, 128, 4), (16, 64, 128, 4))
_DECODING_TILES = ((128, 128, 256, 8), (64, 128, 256, 8), (32, 128, 512, 8), (16, 128, 512, 8))
"""Here the bytes are those of the tokens. Each four warps decode 64 lines of the weight."""
_WIDER_DECODING_TILES = tuple(
    (m, n, k_bytes, n // 16)
    for m, n, k_bytes in itertools.product((16, 32, 64, 128, 256), (64, 128, 256), (128, 256, 512))
)
_WIDER_TILES = tuple(
    (m, n, k_bytes, warps)
    for m, n, k_bytes, warps in itertools.product((16, 32, 64, 128, 256), (64, 128, 256), (64, 128, 256), (4, 8))
    if warps == 4 or m * n >= 128 * 64
)
_MOST_STAGES = 4
_MOST_DECODED = 128
"""The values that a thread may decode in one step."""
_THREAD_LOADED_AREA = 64 * 64
AMD_OPTIONS = {"waves_per_eu": (1, 2, 4), "kpack": (1, 2), "matrix_instr_nonkdim": (16, 32)}
"""The options of Triton's compiler that a plan may set, and their values."""


class Resources(NamedTuple):
    panels: tuple[int, ...]
    slice_n: int


def has_tma(device: Device) -> bool:
    """Whether our kernels use TMA descriptors there. Blackwell has TMA, but ours have never run on it.

    Its driver needs a workaround for small tensors, and descriptors that wrap, as our windows do, have crashed it.
    """
    return device.is_hopper


def is_heavy(tile: Tile, warps: int, device: Device) -> bool:
    """Whether the accumulators leave no registers for partial tiles. On Blackwell, the operands' pointers take more."""
    return tile.m * tile.n // (32 * warps) > (32 if device.capability >= 100 else 64)


def configs(problem: Problem, device: Device, batch_invariant: bool) -> Iterator[KernelConfig]:
    """The kernels that the planner chooses among."""
    only = _invariant_tile(problem, device) if batch_invariant else None
    return (config for config in _fitting_configs(problem, device) if only in (None, config.tile))


def wider_configs(problem: Problem, device: Device) -> Iterator[KernelConfig]:
    """The kernels that the tuner chooses among, beside the planner's."""
    return _fitting_configs(problem, device, _WIDER_DECODING_TILES if problem.coding else _WIDER_TILES)


def _fitting_configs(problem: Problem, device: Device, tiles: Iterable[tuple[int, ...]] = ()) -> Iterator[KernelConfig]:
    """The configurations that fit the card, by default among the planner's tiles."""
    unaligned = unaligned_operands(problem)
    usual = _PLANE_TILES if planes(problem, device) > 1 else _FMA_TILES if is_full_fp32(problem) else _TILES
    for m, n, k_bytes, warps in tiles or (_decoding_tiles(problem, device) if problem.coding else usual):
        tile = Tile(m, n, step_of(problem, k_bytes))
        may_stay = unaligned and m * n <= _THREAD_LOADED_AREA and not problem.coding
        for repack in (unaligned, ()) if may_stay else (unaligned,):
            for stages in range(_MOST_STAGES, 1, -1):
                config = KernelConfig(
                    "triton", tile, warps, stages, repack=repack, whole_tiles_only=is_heavy(tile, warps, device)
                )
                if isinstance(resources(problem, device, config, batch_invariant=False), Resources):
                    yield config
                    break


def _decoding_tiles(problem: Problem, device: Device) -> Iterable[tuple[int, ...]]:
    """Values that are transposed pass through shared memory, which holds only a short step of them."""
    assert problem.coding
    longest = 256 if problem.coding.turned or problem.coding.bits == 8 else 512
    if problem.coding.bits == 8 and device.is_amd:
        longest = 128  # a longer step spills
    return [(m, n, min(k_bytes, longest), warps) for m, n, k_bytes, warps in _DECODING_TILES]


def _invariant_tile(problem: Problem, device: Device) -> Tile:
    """The one tile of batch-invariant calls, which fits under any epilogue.

    The instruction, and so the order of the sum, may change with the tile.
    """
    heaviest = EpilogueTypes(activation=Gated(), preact=torch.float32)
    worst = Problem(
        0, 0, 0, 1, problem.dtype, torch.float32, epilogue=heaviest, tf32=problem.tf32, eight_bit=problem.eight_bit
    )
    if problem.coding:
        worst = worst._replace(coding=problem.coding, epilogue=heaviest._replace(activation=Gated(interleaved=True)))
    if pads_depth(problem, "triton"):
        worst = worst._replace(groups=problem.groups)
    return next(config.tile for config in _fitting_configs(worst, device) if not config.whole_tiles_only)


def resources(problem: Problem, device: Device, config: KernelConfig, batch_invariant: bool) -> Resources | str:
    """What the kernel needs, or why it cannot be built."""
    tile, size = config.tile, problem.dtype.itemsize
    panels = panel_widths(problem, tile.n)
    if panels is None:
        return f"its width, {tile.n}, cannot be made of panels for this activation"
    warps = (4, 8, 16) if problem.coding else (4, 8)
    if config.swapped or config.warps not in warps or config.stages < 1 or {tile.m, tile.k} - {16, 32, 64, 128, 256}:
        return "it needs 4 or 8 warps, no swapping, and rows and a step that are powers of two from 16 to 256"
    if config.ping_pong:
        return "only the Hopper kernel has ping-pong"
    if fault := eight_bit_fault(problem, config) or _decoding_fault(problem, config):
        return fault
    if config.compiler_options and (batch_invariant or not device.is_amd):
        return "compiler options are for AMD cards, and batch_invariant=True forbids them"
    if any(value not in AMD_OPTIONS.get(name, ()) for name, value in config.compiler_options):
        return f"its compiler options are not among {AMD_OPTIONS}"
    needs_pointers = not (has_tma(device) and problem.out.aligned) or loaded_by_threads(problem, config)
    is_crowded = needs_pointers or promotes(problem) or planes(problem, device) > 1 or problem.epilogue.backward
    if tile.m * tile.n // (32 * config.warps) > (64 if is_crowded else 128):
        return "its accumulators do not fit in the registers"
    if batch_invariant and tile != (invariant := _invariant_tile(problem, device)):
        return f"batch_invariant=True keeps to the tile {invariant}"
    out_bytes = sum(output_sizes(problem))
    addend = problem.epilogue.addend
    # Unaligned, each element of a slice of `c` and of the output has a pointer of its own.
    in_registers = out_bytes + (addend.itemsize if addend and not problem.out.aligned else 0)
    slice_n = min(64 if in_registers <= 4 else 32 if in_registers <= 8 else 16, output_width(problem, tile.n), *panels)
    if problem.epilogue.backward:
        slice_n = BACKWARD_SLICE
    # The compiler decides what it keeps in shared memory. This is an upper bound, which the offline tests check.
    buffers, staging = (config.stages, 2 * tile.m * slice_n * out_bytes) if has_tma(device) else (config.stages - 1, 0)
    staging += (tile.m + tile.n) * tile.k * 2 * PLANES * (planes(problem, device) > 1)
    line_bytes = tile.k * size
    if problem.coding:
        # Each line loads its scales, even if others share them.
        loaded = problem.coding._replace(block=(1, min(problem.coding.block[1] or tile.k, tile.k)))
        line_bytes = math.ceil(tile.k * stored_bytes(loaded))
        staging += tile.n * tile.k * size * (problem.coding.turned or not device.is_hopper)
    if buffers * (tile.m * tile.k * size + tile.n * line_bytes) + staging + 1024 > device.shared_bytes:
        return f"its {config.stages} stages do not fit in shared memory"
    return Resources(panels, slice_n)


def _decoding_fault(problem: Problem, config: KernelConfig) -> str | None:
    if problem.coding is None:
        return None
    (m, n, k), threads = config.tile, 32 * config.warps
    if n.bit_count() > 1 or k < 32:
        return "a weight is decoded in tiles whose width is a power of two, and in steps of 32 or more"
    if n * k > _MOST_DECODED * threads or (m * n + n * k // 2) // threads > (64 if threads > 256 else 160):
        return "its decoded values do not fit in the registers"
    return obstacle_in_place(problem)
