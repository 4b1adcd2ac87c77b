"""The constants of the cost model, fitted to timings of bf16 plans on an H200.

Times are microseconds. An area is a tile's share of 128×256 elements. A kilobyte is 1,000 bytes.
"""

from __future__ import annotations

from typing import NamedTuple


class Coefficients(NamedTuple):
    launch: float
    """Starting the kernel, and waiting for its first operands."""
    crowding: float
    """More for a kernel on over half of the SMs, as the next one then has no idle SMs to set itself up on."""

    # One K step of one CTA.
    multiply: float
    """Over the time at the card's rate."""
    throttle: float
    """How much longer that takes with every SM busy than with one: the chip is power-limited."""
    shared_per_kb: float
    feed_per_kb: float
    thread_feed_per_kb: float
    thread_step: float
    step: float
    """The least for a step, whatever its size."""

    # The whole card's memory.
    l2_per_mb: float
    split_lines: tuple[float, float, float]
    """What rows cost L2 over aligned ones, when their pitch is a multiple of only 16, 32 or 64 bytes."""
    dram: float
    """Over the time at the card's bandwidth."""
    dram_writes: float
    uneven_l2: float
    uneven_dram: float

    # Finishing tiles.
    tile: float
    tile_per_area: float
    drain_per_area: float
    """Nothing hides the stores of the last tile."""
    thread_store_per_area: float
    thread_stall_per_area: float

    # Partial tiles.
    hand_over: float
    hand_over_per_area: float
    park_per_area: float
    add: float
    add_per_area: float
    reduce: float
    reduce_per_slice: float
    partials_per_mb: float
    scattered: float
    """What a step of an uneven share costs memory over a plain one, as neighbours stop reading the same slice of K."""

    pack: float
    pack_dram: float


HOPPER = Coefficients(
    launch=1.6,
    crowding=0.641,
    multiply=0.687,
    throttle=0.285,
    shared_per_kb=0.00262,
    feed_per_kb=0.00521,
    thread_feed_per_kb=0.014,
    thread_step=0.63,
    step=0.117,
    l2_per_mb=0.0767,
    split_lines=(2.01, 1.37, 1.28),
    dram=0.987,
    dram_writes=1.69,
    uneven_l2=0.357,
    uneven_dram=0.126,
    tile=0.0946,
    tile_per_area=0.475,
    drain_per_area=1.29,
    thread_store_per_area=4.81,
    thread_stall_per_area=0.721,
    hand_over=1.85,
    hand_over_per_area=3.8,
    park_per_area=3.62,
    add=0.694,
    add_per_area=0.00778,
    reduce=2.16,
    reduce_per_slice=0.332,
    partials_per_mb=0.171,
    scattered=0.232,
    pack=3.19,
    pack_dram=1.45,
)
PORTABLE = Coefficients(
    launch=1.63,
    crowding=0.482,
    multiply=0.794,
    throttle=0.12,
    shared_per_kb=0.00133,
    feed_per_kb=0.00949,
    thread_feed_per_kb=0.014,
    thread_step=0.63,
    step=0.237,
    l2_per_mb=0.0646,
    split_lines=(2.01, 1.37, 1.28),
    dram=0.922,
    dram_writes=1.56,
    uneven_l2=0.988,
    uneven_dram=0.089,
    tile=0.0136,
    tile_per_area=1.5,
    drain_per_area=0.918,
    thread_store_per_area=4.81,
    thread_stall_per_area=0.721,
    hand_over=2.42,
    hand_over_per_area=17.0,
    park_per_area=7.54,
    add=1.19,
    add_per_area=0.00854,
    reduce=2.16,
    reduce_per_slice=0.277,
    partials_per_mb=0.609,
    scattered=0.67,
    pack=3.19,
    pack_dram=1.45,
)
