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
    fill: float
    """What a row past the edge costs TMA over one that it loads."""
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
    """Exponents: 0 if a partly filled card has all its bandwidth, 1 if it has only its SMs' share."""

    # Finishing tiles.
    tile: float
    tile_per_area: float
    drain_per_area: float
    """Nothing hides the stores of the last tile."""
    thread_store_per_area: float

    # Partial tiles.
    hand_over: float
    hand_over_per_area: float
    park_per_area: float
    add: float
    add_per_area: float
    reduce: float
    reduce_late: float
    """Two teams leave no registers for the reduce kernel to start early in."""
    reduce_per_slice: float
    reduce_per_mb: float
    scattered: float
    """The share of the reads that miss L2 when a step is out of step with the rest of the card."""

    pack: float
    pack_dram: float


class TorchCoefficients(NamedTuple):
    launch: float
    multiply: float
    dram: float
    ramp: float
    """Filling and draining the card, of which a product as short as `ramp_time` pays half."""
    ramp_time: float


TORCH = TorchCoefficients(launch=2.5, multiply=1.0, dram=1.0, ramp=3.0, ramp_time=3.0)
HOPPER = Coefficients(
    launch=1.62,
    crowding=0.499,
    multiply=0.601,
    throttle=0.547,
    shared_per_kb=0.0022,
    feed_per_kb=0.00496,
    fill=1.71,
    thread_feed_per_kb=0.00913,
    thread_step=0.516,
    step=0.117,
    l2_per_mb=0.0781,
    split_lines=(1.93, 1.33, 1.24),
    dram=0.875,
    dram_writes=1.83,
    uneven_l2=0.00934,
    uneven_dram=0.271,
    tile=0.075,
    tile_per_area=0.124,
    drain_per_area=1.71,
    thread_store_per_area=4.9,
    hand_over=0.998,
    hand_over_per_area=4.45,
    park_per_area=3.68,
    add=0.775,
    add_per_area=0.477,
    reduce=1.56,
    reduce_late=1.95,
    reduce_per_slice=0.387,
    reduce_per_mb=0.548,
    scattered=0.351,
    pack=3.42,
    pack_dram=1.02,
)
PORTABLE = Coefficients(
    launch=1.63,
    crowding=0.482,
    multiply=0.794,
    throttle=0.12,
    shared_per_kb=0.00133,
    feed_per_kb=0.00949,
    fill=3.0,
    thread_feed_per_kb=0.014,
    thread_step=0.63,
    step=0.237,
    l2_per_mb=0.0646,
    split_lines=(2.01, 1.37, 1.28),
    dram=0.922,
    dram_writes=1.56,
    uneven_l2=0.2,
    uneven_dram=0.089,
    tile=0.0136,
    tile_per_area=0.4,
    drain_per_area=0.918,
    thread_store_per_area=4.81,
    hand_over=2.42,
    hand_over_per_area=17.0,
    park_per_area=2.0,
    add=1.19,
    add_per_area=1.0,
    reduce=2.16,
    reduce_late=1.0,
    reduce_per_slice=0.1,
    reduce_per_mb=0.4,
    scattered=0.67,
    pack=3.19,
    pack_dram=1.45,
)
