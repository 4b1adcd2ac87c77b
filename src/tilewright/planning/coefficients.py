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
    even_start: float
    """After a reduce kernel the CTAs start together and in order, so L2 merges more of their reads."""
    fill_per_mb: float
    fill_l2_per_mb: float
    """Zeros for rows past the edge: as a resource of their own, and as a load on L2."""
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


class GroupedCoefficients(NamedTuple):
    tabulate: float
    ticket: float
    lone_team: float
    """A tile in which only one team has rows, over a full one."""
    tail: float
    """The tiles that the last CTA runs beyond the mean."""
    drift: float
    drift_waves: float
    """Without tickets, CTAs drift apart and share less in L2. That costs up to `drift`, and half after these waves."""
    uneven_dram: float
    """Some SMs get more of DRAM than others, and only tickets give them more of the tiles."""
    longest: float
    """The longest tile of a ragged K, over the mean."""
    luck: float
    partials: float
    scattered: float
    """Over their cost in a dense product."""


class Model(NamedTuple):
    """The constants that can be refitted for a card. Those of groups describe the schedules more than the card."""

    hopper: Coefficients
    triton: Coefficients
    torch: TorchCoefficients

    def of(self, backend: str) -> Coefficients:
        return self.hopper if backend == "hopper" else self.triton


GROUPED = GroupedCoefficients(
    tabulate=2,
    ticket=0.51,
    lone_team=0.8,
    tail=0.53,
    drift=0.08,
    drift_waves=16,
    uneven_dram=0.04,
    longest=2.5,
    luck=0.45,
    partials=1.7,
    scattered=1.73,
)
_TORCH = TorchCoefficients(launch=2.07, multiply=1.09, dram=0.886, ramp=4.66, ramp_time=1.13)
_HOPPER = Coefficients(
    launch=1.7,
    crowding=0.632,
    multiply=0.751,
    throttle=0.184,
    shared_per_kb=0.00265,
    feed_per_kb=0.00595,
    thread_feed_per_kb=0.0132,
    thread_step=0.78,
    step=0.13,
    l2_per_mb=0.0819,
    split_lines=(1.83, 1.22, 1.28),
    even_start=0.915,
    fill_per_mb=0.134,
    fill_l2_per_mb=0.619,
    dram=0.936,
    dram_writes=1.83,
    uneven_l2=0.0415,
    uneven_dram=0.625,
    tile=0.00225,
    tile_per_area=0.982,
    drain_per_area=0.617,
    thread_store_per_area=6.61,
    hand_over=0.912,
    hand_over_per_area=4.78,
    park_per_area=3.22,
    add=0.756,
    add_per_area=0.707,
    reduce=1.5,
    reduce_late=9.22,
    reduce_per_slice=0.485,
    reduce_per_mb=0.276,
    scattered=0.312,
    pack=3.13,
    pack_dram=0.937,
)
_PORTABLE = Coefficients(
    launch=1.7,
    crowding=0.431,
    multiply=0.779,
    throttle=0.146,
    shared_per_kb=0.00118,
    feed_per_kb=0.0091,
    thread_feed_per_kb=0.0132,
    thread_step=0.8,
    step=0.233,
    l2_per_mb=0.0573,
    split_lines=(1.83, 1.25, 1.16),
    even_start=1.31,
    fill_per_mb=0.13,
    fill_l2_per_mb=0.35,
    dram=0.981,
    dram_writes=1.48,
    uneven_l2=0.0362,
    uneven_dram=0.128,
    tile=0.00203,
    tile_per_area=1.47,
    drain_per_area=0.883,
    thread_store_per_area=5.41,
    hand_over=2.35,
    hand_over_per_area=16.4,
    park_per_area=10.2,
    add=1.41,
    add_per_area=1.2,
    reduce=2.3,
    reduce_late=2.56,
    reduce_per_slice=0.345,
    reduce_per_mb=0.522,
    scattered=0.705,
    pack=3.37,
    pack_dram=1.01,
)
BUILT_IN = Model(_HOPPER, _PORTABLE, _TORCH)
