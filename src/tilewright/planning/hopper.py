"""The tiles of the Hopper kernel, and how each spends the SM's shared memory and registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from tilewright.planning.decoding import obstacle_in_place
from tilewright.planning.tiles import (
    WIDEST_FOR_TWO_PANELS,
    KernelConfig,
    block_scales,
    converted_operands,
    copies_words,
    eight_bit_fault,
    element_bytes,
    is_full_fp32,
    late_scales,
    loaded_by_threads,
    output_sizes,
    output_width,
    panel_widths,
    permutes_tokens,
    promotes,
    quantizes,
    step_of,
    straddling_operands,
    unaligned_operands,
    unreadable_operands,
)
from tilewright.spec.plan import Tile
from tilewright.spec.problem import BACKWARD_SLICE, PLANE_STEP, SCALE_BLOCK, Device, Problem


class _Entry(NamedTuple):
    rows: int
    cols: int
    step_bytes: int
    warps: int
    most_stages: int
    swapped: bool = False


def _entries(*rows: tuple[int, int, int, int, int], swapped: bool = False) -> tuple[_Entry, ...]:
    return tuple(_Entry(*row, swapped) for row in rows)


# The lists are short because each entry is a compilation: with the pack and reduce kernels, a sweep of M should stay
# within twelve.
_TALL = _entries((128, 256, 128, 8, 4), (128, 192, 128, 8, 5), (128, 160, 128, 8, 5), (128, 128, 128, 8, 6))
# One consumer stores faster than two; and fewer stages leave more of L1 to its stores.
_FOR_THREAD_STORES = _entries((128, 192, 128, 8, 5), (128, 128, 128, 4, 4), (64, 192, 128, 4, 6), (64, 160, 128, 4, 7))
_SMALL = _entries((64, 64, 256, 4, 6), (64, 32, 256, 4, 8))
_SWAPPED = _entries((16, 64, 256, 4, 8), (16, 128, 256, 4, 6), swapped=True)
_THREAD_LOADED = _entries((16, 128, 256, 4, 3), (64, 64, 256, 4, 3), swapped=True)
_COPYING = _entries((16, 64, 256, 4, 5), (64, 64, 256, 4, 5), swapped=True)
_COPYING_FOR_GROUPS = _entries((128, 128, 128, 8, 4))
_DENSE = _entries((64, 128, 128, 4, 8), (64, 96, 128, 4, 8))
_GROUPED = _entries((64, 128, 256, 4, 4), (64, 96, 256, 4, 5))
_GROUPED_SWAPPED = _entries((32, 128, 256, 4, 5), (32, 256, 128, 4, 5), swapped=True)
# An unaligned operand brings the thread-loaded tiles in the place of these.
_DENSE_ALIGNED = _entries((128, 96, 128, 8, 7), (128, 64, 128, 4, 8))
_GROUPED_ALIGNED = _entries((128, 64, 256, 8, 4), (64, 192, 128, 4, 6))
# For 16-bit products that TMA can address throughout: those that add the most in exhaustive sweeps, by N.
_NARROW_N = 1280
_FOR_NARROW_N = (
    *_entries((192, 128, 128, 12, 5), (128, 256, 128, 8, 4), (128, 160, 128, 8, 5), (128, 128, 128, 8, 6)),
    *_entries((128, 96, 128, 8, 7), (128, 64, 128, 4, 8), (64, 128, 128, 4, 8), (64, 96, 128, 4, 10)),
    *_entries((64, 64, 256, 4, 6)),
    *_entries((16, 64, 256, 4, 8), (32, 64, 256, 4, 8), swapped=True),
)
_FOR_WIDE_N = (
    *_entries((192, 128, 128, 12, 5)),
    *_TALL,
    *_entries((64, 192, 128, 4, 6), (64, 160, 128, 4, 7), (64, 128, 128, 4, 8), (64, 96, 128, 4, 10)),
    *_SWAPPED,
    *_entries((32, 64, 256, 4, 8), swapped=True),
)
_FOR_PLANES = _entries((128, 128, 128, 8, 4), (128, 64, 128, 8, 5), (64, 128, 128, 4, 5), (64, 64, 128, 4, 6))
_EIGHT_BIT = _entries((128, 256, 128, 8, 4), (128, 128, 128, 8, 6), (128, 64, 128, 8, 8), (64, 128, 128, 4, 8))
_EIGHT_BIT_SWAPPED = _entries((32, 128, 256, 4, 5), swapped=True)
_EIGHT_BIT_WITHOUT_BLOCKS = _entries((128, 192, 128, 8, 5))  # a panel would straddle two
_EIGHT_BIT_FOR_THREAD_STORES = _entries((128, 128, 128, 4, 4))
_GATHERING_TILE = _TALL[0]
_FOR_BACKWARD = _entries((128, 256, 128, 8, 3), (128, 128, 128, 8, 5))
# With more stages the first scales would queue behind the first codes, for 2 µs.
_FOR_DECODING = (
    *_entries(*[(rows, cols, 512, 8, 4) for cols in (128, 256) for rows in (16, 32, 64)], swapped=True),
    *_entries((128, 128, 256, 8, 4), *[(rows, 256, 256, 8, 4) for rows in (32, 64, 128)], swapped=True),
)
FOR_COLLECTIVES = _entries((128, 256, 128, 8, 4), (128, 128, 128, 8, 6), (64, 128, 128, 4, 8))
# The tuner's: rows and warps, and columns.
_WIDER_TILES = (((64, 4), (128, 4), (128, 8), (192, 12), (256, 8)), (32, 64, 96, 128, 160, 192, 224, 256, 320, 384))
_WIDER_SWAPPED_TILES = (((16, 4), (32, 4), (64, 4)), (64, 128, 256))
_PING_PONG_TILES = (((64, 8), (128, 8)), (128, 160, 192, 256))
_WIDER_STAGES = 8

_BOOKKEEPING_BYTES = 2560  # barriers, the unit pipeline, and the arguments that Triton passes to each partition
_BIAS_REGISTERS = 32
_FIX_UP_REGISTERS, _MOST_PARTS_AT_ONCE = 96, 8
_USUALLY_HELD, _MOST_HELD = 160, 192  # beyond the first, a consumer takes registers from the loader and the storers
_HELD_BY_THREE = 96
_WIDEST_WGMMA, _WIDEST_AMONG_16_WARPS = 256, 192
_WIDEST_WGMMA_REGISTERS = 154  # ptxas holds each instruction to the count at launch


class Resources(NamedTuple):
    """How one kernel configuration spends the SM."""

    panels: tuple[int, ...]
    merges_panels: bool
    consumers: int
    slice_n: int
    staging_slots: int
    early_bias: bool
    worker_warps: tuple[int, ...]
    """The warps of every partition but the first consumer: the others, the loader, the storers, any scale loader."""
    worker_registers: tuple[int, ...]
    launch_registers: int


def sums_steps_apart(problem: Problem) -> bool:
    return promotes(problem) or is_full_fp32(problem)


def can_cluster(problem: Problem, config: KernelConfig) -> bool:
    """Whether the kernel is built for clusters. That costs a little, so of grouped ones only those that gain are."""
    if problem.groups and (problem.groups.cut == "depth" or config.warps == 4 or sums_steps_apart(problem)):
        return False
    return config.backend == "hopper" and not (loaded_by_threads(problem, config) or problem.coding)


def configs(problem: Problem, device: Device, batch_invariant: bool) -> Iterator[KernelConfig]:
    """The kernels that the planner chooses among."""
    for entry, repack in _menu(problem):
        config = _config_of(problem, entry, repack)._replace(ping_pong=_takes_turns(problem, entry))
        slices = 1 if config.ping_pong else _slices_to_stage(problem)  # it has the other's mainloop to wait in
        if fitted := _with_stages_that_fit(problem, device, config, batch_invariant, slices):
            yield fitted


def collective_configs(problem: Problem, device: Device) -> Iterator[KernelConfig]:
    """The kernels that a fused collective chooses among. They stage as much of a tile as they can."""
    for entry in FOR_COLLECTIVES:
        if fitted := _with_stages_that_fit(problem, device, _config_of(problem, entry, ()), False, math.inf):
            yield fitted


def _config_of(problem: Problem, entry: _Entry, repack: tuple[str, ...]) -> KernelConfig:
    m, n, k_bytes, warps, most_stages, swapped = entry
    tile = Tile(m, max(n, 128) if swapped and problem.epilogue.gated else n, step_of(problem, k_bytes))
    stages = most_stages * k_bytes // (tile.k * problem.dtype.itemsize)
    return KernelConfig("hopper", tile, warps, stages, swapped, repack)


def _takes_turns(problem: Problem, entry: _Entry) -> bool:
    """Whether the menu's entry is ping-pong.

    Its consumers have no room for wider outputs, and store narrow slices, which are slow unless they fill sectors.
    """
    if problem.epilogue.backward:  # its epilogue is the longest to hide
        return entry.cols <= 192
    out, has_16_bits = problem.out, set(output_sizes(problem)) == {2} and problem.epilogue.addend is None
    is_light = has_16_bits and out.aligned and out.pitch_alignment >= 64
    fits = (entry.rows, entry.warps) == (128, 8) and 128 <= entry.cols <= 192
    return fits and is_light and problem.dtype.itemsize == 2 and not (problem.groups or problem.coding)


def stand_in_width(n: int) -> int:
    """One N for all that have the same menu."""
    return n if n > WIDEST_FOR_TWO_PANELS else 0 if n <= _NARROW_N else 2 * _NARROW_N


def _menu(problem: Problem) -> list[tuple[_Entry, tuple[str, ...]]]:
    """The menu's entries for this problem, each with the operands that it repacks."""
    unaligned = unreadable_operands(problem, "hopper")
    if problem.coding:
        return [(entry, unaligned) for entry in _FOR_DECODING]
    if problem.epilogue.backward:
        return [(entry, unaligned) for entry in _FOR_BACKWARD]
    if _gathers(problem):
        return [(_GATHERING_TILE, unaligned)]
    if is_full_fp32(problem):
        return [(entry, unaligned) for entry in _FOR_PLANES]
    if problem.eight_bit:
        usual = (*_EIGHT_BIT, *_SMALL, *_SWAPPED, *_EIGHT_BIT_SWAPPED)
        usual += () if problem.eight_bit.has_blocks else _EIGHT_BIT_WITHOUT_BLOCKS
        usual += () if problem.out.aligned else _EIGHT_BIT_FOR_THREAD_STORES
        return [(entry, unaligned) for entry in usual]
    if problem.groups:
        wide, aligned = _TALL, _GROUPED_ALIGNED
        usual = (*wide, *_GROUPED, *_SMALL, *_SWAPPED, *_GROUPED_SWAPPED)
    elif problem.dtype.itemsize == 2 and problem.out.aligned and not (unaligned or problem.epilogue.gated):
        wide, aligned, usual = _TALL, (), _FOR_NARROW_N if problem.n <= _NARROW_N else _FOR_WIDE_N
    else:
        wide, aligned = (*(_TALL if problem.out.aligned else _FOR_THREAD_STORES), *_DENSE), _DENSE_ALIGNED
        usual = (*wide, *_SMALL, *_SWAPPED)
    if unaligned:
        return [(entry, unaligned) for entry in usual] + _reading_in_place(problem)
    repacking = [(entry, (name,)) for name in straddling_operands(problem) for entry in wide]
    return [*((entry, ()) for entry in (*usual, *aligned)), *repacking]


def _reading_in_place(problem: Problem) -> list[tuple[_Entry, tuple[str, ...]]]:
    """The entries that spare an unaligned B its copy."""
    unaligned = unaligned_operands(problem)
    if converted_operands(problem, "hopper"):
        return []
    if problem.dtype.itemsize != 2 or not all(getattr(problem, name).whole_words for name in unaligned):
        return [(entry, ()) for entry in _THREAD_LOADED]
    # Threads copy only about 30 GB/s on each SM, which many rows of A would have to share.
    tall = [(entry, unaligned[:-1]) for entry in _COPYING_FOR_GROUPS if problem.groups and "b" in unaligned]
    return [*((entry, ()) for entry in _COPYING), *tall]


def may_read_in_place(problem: Problem, config: KernelConfig) -> bool:
    """Whether a pinned kernel reads the unaligned operands that its plan does not repack. Few have the registers."""
    is_for_groups = any((*config.tile[:2], config.warps) == (m, n, warps) for m, n, _, warps, *_ in _COPYING_FOR_GROUPS)
    copies = is_for_groups and bool(problem.groups) and not config.ping_pong and copies_words(problem, config)
    return (config.warps <= 4 or copies) and not (
        problem.eight_bit or problem.coding or converted_operands(problem, config.backend)
    )


def wider_configs(problem: Problem, device: Device) -> Iterator[KernelConfig]:
    """The kernels that the tuner chooses among, beside the planner's."""
    unaligned, straddling = unreadable_operands(problem, "hopper"), straddling_operands(problem)
    repacks = [unaligned] if unaligned else [(), *((name,) for name in straddling)]
    kinds = ((_WIDER_TILES, False, False), (_WIDER_SWAPPED_TILES, True, False), (_PING_PONG_TILES, False, True))
    for (heights, widths), swapped, ping_pong in kinds:
        copies = repacks[:1] if swapped else repacks
        for (m, warps), n, k_bytes, repack in itertools.product(heights, widths, (128, 256), copies):
            tile = Tile(m, n, step_of(problem, k_bytes))
            config = KernelConfig("hopper", tile, warps, _WIDER_STAGES, swapped, repack, ping_pong=ping_pong)
            if fitted := _with_stages_that_fit(problem, device, config, False, _slices_to_stage(problem)):
                yield fitted


def is_deep(config: KernelConfig) -> bool:
    """Whether its operand pipeline holds at least 160 KiB of 16-bit values."""
    return config.stages * (config.tile.m + config.tile.n) * config.tile.k * 2 >= 160 * 1024


def _gathers(problem: Problem) -> bool:
    return problem.groups is not None and problem.groups.gathered


def _slices_to_stage(problem: Problem) -> float:
    """The staging slots for which a kernel gives up stages.

    Most stage the whole tile, so that a consumer never waits for its storer. Some need the stages more: groups, whose
    operands come from DRAM, and light outputs, whose CTAs may be in clusters.
    """
    if problem.epilogue.backward or is_full_fp32(problem) or problem.coding:  # a slot or a stage is large
        return 1
    is_light = not problem.eight_bit and sum(output_sizes(problem)) == 2
    deep = (problem.groups is not None or is_light) and problem.out.aligned and problem.epilogue.addend is None
    return (2 if problem.eight_bit else 1) if deep else math.inf


def _with_stages_that_fit(
    problem: Problem, device: Device, config: KernelConfig, batch_invariant: bool, enough: float
) -> KernelConfig | None:
    """The configuration with the most stages that leave room to stage `enough` slices; but three stages must remain."""
    for stages in range(config.stages, 2, -1):
        fitted = config._replace(stages=stages)
        found = resources(problem, device, fitted, batch_invariant)
        if isinstance(found, Resources):
            slices = output_width(problem, config.tile.n) // found.slice_n
            if stages == 3 or found.staging_slots >= min(slices, enough):
                return fitted
    return None


def resources(problem: Problem, device: Device, config: KernelConfig, batch_invariant: bool) -> Resources | str:
    """What the kernel needs, or why it cannot be built."""
    if problem.coding:
        return _decoding_resources(problem, device, config)
    tile, size = config.tile, problem.dtype.itemsize
    merged = merged_panels(problem, config)
    panels = merged or panel_widths(problem, tile.n)
    copies = copies_words(problem, config)
    by_threads = bool(loaded_by_threads(problem, config)) and not copies
    if panels is None:
        return f"its width, {tile.n}, cannot be made of panels for this activation, layout and step"
    if config.warps not in (4, 8, 12) or tile.k * size not in (64, 128, 256) or config.stages < 2:
        return "it needs 4, 8 or 12 warps, a step of 64, 128 or 256 bytes, and at least 2 stages"
    if config.compiler_options:
        return "compiler options are for AMD cards"
    if fault := eight_bit_fault(problem, config):
        return fault
    if is_full_fp32(problem) and (tile.k != PLANE_STEP or config.swapped or config.warps > 8):
        return f"fp32 needs a step of {PLANE_STEP}, at most 8 warps, and no swapping"
    consumers, consumer_m = config.warps // 4, tile.m // config.row_blocks
    if config.ping_pong and (consumers != 2 or tile.m not in (64, 128)):
        return "ping-pong needs 8 warps, and 64 or 128 rows"
    if config.swapped:
        if consumers > 1 or min(panels) < 64 or tile.m not in (16, 32, 64, 128):
            return "swapping needs 4 warps, panels of at least 64 columns, and 16 to 128 rows"
    elif tile.m not in (64 * config.row_blocks, 128 * config.row_blocks):
        return "each 4 warps take 64 or 128 rows"
    if (
        consumer_m * tile.n // 128 > (64 if by_threads else _MOST_HELD)
        or (by_threads and consumers > 1)
        or (copies and consumers > 2)
    ):
        return "its accumulators do not fit in the registers"
    held = _held_registers(problem, config, panels)
    if consumers == 3 and (held > _HELD_BY_THREE or problem.groups or not problem.out.aligned):
        return "three consumers need a dense product, an aligned output, and at most 192 × 192 accumulators"
    if held > (_MOST_HELD if consumers == 1 or (problem.out.aligned and not copies) else 128):
        return "a step's sums do not fit in the registers beside its accumulators"

    gated, sizes = problem.epilogue.gated, output_sizes(problem)
    out_n = output_width(problem, tile.n)
    slice_n = min(64 if config.swapped or sum(sizes) == 2 else 32, out_n, *panels)
    if consumers == 3 or (config.ping_pong and tile.m == 128):  # or the stages would leave one slot
        slice_n = 32
    if problem.epilogue.backward:
        if config.swapped:
            return "a backward epilogue needs no swapping"
        slice_n = BACKWARD_SLICE
    if quantizes(problem):
        if config.swapped or min(out_n, *panels) < SCALE_BLOCK:
            return "a block of its result would not lie in one slice"
        slice_n = SCALE_BLOCK
    reshuffle_bytes = 4 * tile.m * tile.n if config.swapped and gated and gated.interleaved else 0
    scales = {None: 0, "panel": tile.m + 8, "column": tile.m + tile.n}[block_scales(problem, tile.n)]
    pipeline_bytes = config.stages * ((tile.m + tile.n) * tile.k * element_bytes(problem, "hopper") + 4 * scales)
    spare_bytes = device.shared_bytes - _BOOKKEEPING_BYTES - reshuffle_bytes - pipeline_bytes
    staging_slots = min(spare_bytes // (consumers * consumer_m * slice_n * sum(sizes)), out_n // slice_n)
    if staging_slots < 1:
        return f"its {config.stages} stages do not fit in shared memory"
    bias = problem.epilogue.bias
    # Neighbouring 16-bit values share a register, but a gate's bias and its up's do not.
    bias_bytes = 0 if bias is None else max(bias.itemsize, 4 if gated and gated.interleaved else 2)
    is_crowded = problem.eight_bit or is_full_fp32(problem) or (consumers == 3 and len(sizes) > 1)
    has_room = not (config.swapped or config.ping_pong or is_crowded)
    early_bias = has_room and 0 < bias_bytes * tile.n // 16 <= _BIAS_REGISTERS
    warps, registers, launch_registers = _workers(problem, config, held)
    if scales:
        if sum(warps) % 4 == 0:
            return "its last warpgroup has no warp left for the loader of block scales"
        warps, registers = (*warps, 1), (*registers, registers[consumers - 1])
    if (tile.n if merged else panels[0]) > _WIDEST_AMONG_16_WARPS and launch_registers < _WIDEST_WGMMA_REGISTERS:
        return "its widest WGMMA does not fit in the registers that the storers of an unaligned output leave"
    staging = (slice_n, staging_slots, early_bias)
    return Resources(panels, bool(merged), consumers, *staging, warps, registers, launch_registers)


def _decoding_resources(problem: Problem, device: Device, config: KernelConfig) -> Resources | str:
    """For one wide consumer, each of whose warps decodes 16 lines of each panel."""
    (m, n, k), coding, gated, width = config.tile, problem.coding, problem.epilogue.gated, 16 * config.warps
    assert coding
    if not (coding.aligned and problem.out.aligned and problem.a.order == "row") or coding.turned:
        return "it decodes only aligned lines that run along K, for rows of tokens and an aligned output"
    if obstacle := obstacle_in_place(problem):
        return obstacle
    panels = (width,) * (n // width)
    if not config.swapped or config.warps != 8 or k not in (128, 256) or m not in (16, 32, 64, 128):
        return "decoding needs swapping, 8 warps, a step of 128 or 256, and 16 to 128 rows"
    if config.ping_pong:
        return "decoding has one consumer, and ping-pong needs two"
    if sum(panels) != n or len(panels) not in ((1, 2) if not gated else (1,) if gated.interleaved else (2,)):
        return f"its width, {n}, cannot be made of panels of {width} for this activation"
    slice_n, sizes = min(width, output_width(problem, n)), output_sizes(problem)
    reshuffle_bytes = 4 * m * n if gated and gated.interleaved else 0
    stage_bytes = k * (2 * m + n * coding.bits // 8)
    other_bytes = m * slice_n * sum(sizes) + reshuffle_bytes + _BOOKKEEPING_BYTES
    if config.stages < 2 or config.stages * stage_bytes + other_bytes > device.shared_bytes:
        return f"its {config.stages} stages do not fit in shared memory"
    workers = (1, 1, 2) if permutes_tokens(problem, config) else (1, 1)
    return Resources(panels, False, 1, slice_n, 1, False, workers, (56,) * len(workers), 168)


def merged_panels(problem: Problem, config: KernelConfig) -> tuple[int, ...]:
    """Equal panels that one WGMMA can span, as their rows follow on in shared memory. Empty if there are none."""
    (m, n, k), gated, size = config.tile, problem.epilogue.gated, problem.dtype.itemsize
    sums_in_place = size <= 2 and not (config.swapped or promotes(problem) or problem.dtype == torch.int8)
    # Where groups cut K, a `b` that runs along K is transposed as it is repacked.
    along_k = problem.b.order == "column" and not (problem.groups and problem.groups.cut == "depth")
    follow_on = along_k and k * size <= 128 and not loaded_by_threads(problem, config)
    widest = _WIDEST_WGMMA if problem.out.aligned or config.warps == 4 else _WIDEST_AMONG_16_WARPS
    fits = (m == 16 * config.warps or config.ping_pong) and n <= widest and n % 32 == 0
    if not (config.backend == "hopper" and sums_in_place and follow_on and fits):
        return ()
    if gated:
        return () if gated.interleaved else panel_widths(problem, n) or ()
    width = n & -n
    if width == n or problem.n > WIDEST_FOR_TWO_PANELS or problem.groups:  # a group's loader lacks registers for more
        return ()
    return (width,) * (n // width)


def trims_edge(problem: Problem, config: KernelConfig) -> bool:
    """Whether A's last block of rows gets a descriptor of its own. The shortest tiles gain nothing by it."""
    by_rows = problem.a.order == "row" and "a" not in loaded_by_threads(problem, config)
    return (
        config.backend == "hopper" and not problem.groups and by_rows and (config.tile.m > 16 or bool(problem.coding))
    )


def _threads_of_a_tile(config: KernelConfig) -> int:
    return 128 if config.ping_pong else 32 * config.warps


def parts_at_once(config: KernelConfig) -> int:
    """The partial tiles that a consumer has the registers to load together."""
    held = config.tile.m * config.tile.n // _threads_of_a_tile(config) if config.backend == "hopper" else math.inf
    return max(int(min(_FIX_UP_REGISTERS // held, _MOST_PARTS_AT_ONCE)), 1)


def _held_registers(problem: Problem, config: KernelConfig, panels: tuple[int, ...]) -> int:
    """What a thread of a consumer holds in the mainloop: its accumulators, and any step's sums and their scales."""
    consumer_m, width = config.tile.m // config.row_blocks, max(panels)
    held = consumer_m * (config.tile.n + width * sums_steps_apart(problem)) // 128
    across = consumer_m if config.swapped else width * (block_scales(problem, config.tile.n) == "column")
    return held + (across // 4 if block_scales(problem, config.tile.n) else 0)


def _workers(problem: Problem, config: KernelConfig, held: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The other partitions' warps and registers, and the registers at launch.

    Registers are granted by warpgroup, out of 512 for each of its lanes. The first consumer gets what is left.
    """
    consumers, stores_by_threads = config.warps // 4, not problem.out.aligned
    if problem.epilogue.backward and config.ping_pong:
        consumer, others = (216, 72) if _gathers(problem) else (224, 56)
        return (4, 1 + _gathers(problem), 1, 1), (consumer, others, others, others), 168
    if _gathers(problem):
        return (4, 2, 1, 1), (208, 88, 88, 88), 168
    if copies_words(problem, config) and consumers == 2:
        return (4, 4, *[2 if stores_by_threads else 1] * 2), (176, 88, 72, 72), 128
    if copies_words(problem, config):
        return (4, 4 if stores_by_threads else 1), (128, 128), 168
    if loaded_by_threads(problem, config):
        return (8, 4 if stores_by_threads else 1), (152, 72), 128
    if consumers == 1:
        return (1, 4 if stores_by_threads else 1), (128, 128), 168
    if consumers == 3:
        return (4, 4, 1, 1, 1, 1), (152, 152, 56, 56, 56, 56), 128
    if stores_by_threads:
        return (4, 1, 2, 2), (176, 88, 72, 72), 128
    if held > _USUALLY_HELD:
        consumer, others = (232, 40) if late_scales(problem) else (224, 56)
        return (4, 1, 1, 1), (consumer, others, others, others), 168
    return (4, 1, 1, 1), (216, 72, 72, 72), 168
