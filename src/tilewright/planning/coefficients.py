"""The constants of the cost model, fitted to timings of plans in bf16 and in block FP8.

All come from an H200. Those of the Hopper kernel's dense products, and torch's, were timed after a torch kernel, and
the rest back to back. A constant of 0 is a cost that was not seen in that kernel.

Times are microseconds. An area is a tile's share of 128×256 elements. A kilobyte is 1,000 bytes.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.planning.tiles import promotes
from tilewright.spec.problem import Problem


class Coefficients(NamedTuple):
    """One kernel family's constants. Calibration records store them by name, in which "team" is a consumer."""

    launch: float
    """Starting the kernel, and waiting for its first operands."""
    early: float
    """More for a launch by PDL, which gains nothing after a torch kernel."""
    in_order: float
    in_order_after_pack: float
    """In its place, for a kernel that waits for an idle card; and what that forgoes after a copy of ours."""
    cluster: float

    # One K step of one CTA.
    multiply: float
    """Over the time at the card's rate."""
    throttle: float
    """How much longer that takes with every SM busy than with one: the chip is power-limited."""
    second_panel: float
    """By this share more if a tile's width takes two instructions."""
    promotion: float
    """What the tensor cores wait while a lone consumer adds one panel's FP8 sums in fp32."""
    shared_per_kb: float
    feed_per_kb: float
    thread_feed_per_kb: float
    thread_step: float
    copy_per_kb: float
    step: float
    """The least for a step, whatever its size."""
    straddling_per_kb: float
    quarter_line_per_kb: float
    straddling_pair: float
    """Rows on only 16 or 32 bytes fill an SM's port; and by this share sooner when its neighbour is busy too."""

    # The whole card's memory.
    l2_per_mb: float
    split_lines: tuple[float, float, float]
    """What rows cost L2 over aligned ones, when their pitch is a multiple of only 16, 32 or 64 bytes."""
    split_store_l2_per_mb: tuple[float, float, float]
    """What such rows of the output add."""
    merging: float
    merging_in_order: float
    """The further reads of B that one serves, as neighbouring SMs ask for a line at once: by chance, and by order."""
    merging_a: float
    merging_out_of_step: float
    merging_split_lines: float
    merging_after_pack: float
    """What is left of that: for A; beyond one wave of equal units; for rows off L2's lines; and after a copy."""
    even_start: float
    """A weight on the reads of a kernel that follows a reduce kernel."""
    multicast_l2: float
    multicast_port: float
    """What is left of an operand's cost when two CTAs take turns to load it."""
    fill_per_mb: float
    fill_l2_per_mb: float
    """Zeros for rows past the edge: as a resource of their own, and as a load on L2."""
    thread_store_l2_per_mb: float
    dram: float
    """Over the time at the card's bandwidth."""
    dram_writes: float
    stream_per_kb: float
    """One SM has only so many bytes in flight, so a few cannot draw all of that."""
    uneven_l2: float
    uneven_dram: float
    """Exponents: 0 if a partly filled card has all its bandwidth, 1 if it has only its SMs' share."""

    # Finishing tiles.
    tile: float
    tile_per_area: float
    slice: float
    """A tile is handed to its storer in slices of up to 64 columns."""
    drain_per_area: float
    drain_l2_per_area: float
    """Nothing hides the stores of the last tile. They take this much more when all SMs have one."""
    thread_store_per_area: float
    thread_store_teams: float
    """By this share more with two consumers, whose storers have two warps each."""

    # Partial tiles.
    hand_over: float
    hand_over_per_area: float
    park_per_area: float
    add: float
    add_per_area: float
    spanning: float
    """More when Stream-K's shares span two tiles, so that a CTA both parks and adds."""
    lone_team_per_area: float
    """More when four warps move a whole partial tile."""
    reduce: float
    reduce_late: float
    """Two consumers leave no registers for the reduce kernel to start early in."""
    reduce_per_slice: float
    reduce_per_mb: float
    scattered: float
    """The share of the reads that miss L2 when a step is out of step with the rest of the card."""

    pack: float
    pack_dram: float


class TorchCoefficients(NamedTuple):
    launch: float
    multiply: float
    straddling: float
    """By this share more if an operand's rows straddle L2's sectors."""
    dram: float
    dram_writes: float
    depth: float
    """For the square root of K: a few tiles take that long, however they are split."""
    ramp: float
    """Filling and draining the card, of which a product as short as `ramp_time` pays half."""
    ramp_time: float


class GroupedCoefficients(NamedTuple):
    tabulate: float
    ticket: float
    lone_consumer: float
    """A tile in which only one consumer has rows, over a full one."""
    tail: float
    """The tiles that the last CTA runs beyond the mean."""
    drift: float
    drift_waves: float
    """Without tickets, CTAs drift apart and share less in L2. That costs up to `drift`, and half after these waves."""
    drift_steps: float
    """Tiles of rows with fewer steps lose less, as L2 holds more of them."""
    pair: float
    """What a tile loses by keeping step with another in a cluster."""
    uneven_dram: float
    """Some SMs get more of DRAM than others, and only tickets give them more of the tiles."""
    longest: float
    """The longest tile of a ragged K, over the mean."""
    luck: float
    fill: float
    partials: float
    scattered: float
    """Over their cost in a dense product."""


class Model(NamedTuple):
    """The constants that can be refitted for a card. Those of groups describe the schedules more than the card."""

    hopper: Coefficients
    triton: Coefficients
    torch: TorchCoefficients

    def of(self, backend: str, problem: Problem) -> Coefficients:
        if backend != "hopper":
            return self.triton
        return _HOPPER_IN_GROUPS if problem.groups else _HOPPER_PROMOTING if promotes(problem) else self.hopper


GROUPED = GroupedCoefficients(
    tabulate=2,
    ticket=0.51,
    lone_consumer=0.8,
    tail=0.53,
    drift=0.08,
    drift_waves=16,
    drift_steps=48,
    pair=0.3,
    uneven_dram=0.04,
    longest=2.5,
    luck=0.45,
    fill=2,
    partials=1.7,
    scattered=1.73,
)
_TORCH = TorchCoefficients(
    launch=0.898,
    multiply=1.06,
    straddling=0.154,
    dram=1.04,
    dram_writes=1.91,
    depth=0.101,
    ramp=2.81,
    ramp_time=0.425,
)
_HOPPER = Coefficients(
    launch=2.54,
    early=0.305,
    in_order=0.0991,
    in_order_after_pack=1.72,
    cluster=0.179,
    multiply=0.689,
    throttle=0.347,
    second_panel=0.175,
    promotion=0.11,
    shared_per_kb=0.00173,
    feed_per_kb=0.0051,
    thread_feed_per_kb=0.000831,
    thread_step=1.13,
    copy_per_kb=0.0188,
    step=0.0592,
    straddling_per_kb=0.0126,
    quarter_line_per_kb=0.0071,
    straddling_pair=0.174,
    l2_per_mb=0.0966,
    split_lines=(1.46, 1.27, 1.02),
    split_store_l2_per_mb=(0.0725, 0.0673, 0.0456),
    merging=2.07,
    merging_in_order=1.96,
    merging_a=0.151,
    merging_out_of_step=0.57,
    merging_split_lines=0.146,
    merging_after_pack=0.181,
    even_start=1.3,
    multicast_l2=0.525,
    multicast_port=0.441,
    fill_per_mb=0.225,
    fill_l2_per_mb=0.313,
    thread_store_l2_per_mb=0.302,
    dram=1.03,
    dram_writes=1.43,
    stream_per_kb=0.0104,
    uneven_l2=0.0218,
    uneven_dram=0.0782,
    tile=0.00313,
    tile_per_area=0.718,
    slice=0.0626,
    drain_per_area=0.618,
    drain_l2_per_area=0.472,
    thread_store_per_area=3.04,
    thread_store_teams=0.873,
    hand_over=1.18,
    hand_over_per_area=3.52,
    park_per_area=5.08,
    add=1.35,
    add_per_area=0.0708,
    spanning=0.167,
    lone_team_per_area=0.177,
    reduce=1.08,
    reduce_late=5.09,
    reduce_per_slice=0.42,
    reduce_per_mb=0.504,
    scattered=0.158,
    pack=0.637,
    pack_dram=0.955,
)
# The mainloop that adds each step's FP8 sums in fp32, with the first scales to wait for.
_HOPPER_PROMOTING = _HOPPER._replace(
    launch=3.16,
    early=0.381,
    multiply=0.818,
    throttle=0.42,
    promotion=0.0302,
    shared_per_kb=0.00291,
    feed_per_kb=0.00408,
    step=0.105,
    l2_per_mb=0.113,
    merging=2.4,
    merging_in_order=2.29,
    merging_out_of_step=0.717,
    dram_writes=1.21,
    stream_per_kb=0.0113,
    slice=0.108,
    hand_over_per_area=2.62,
    park_per_area=3.5,
    add=1.23,
)
# Groups stream their operands from DRAM for milliseconds. These were fitted with `GROUPED`, and stand or fall with it.
_HOPPER_IN_GROUPS = _HOPPER._replace(
    launch=1.7,
    multiply=0.751,
    throttle=0.184,
    second_panel=0,
    shared_per_kb=0.00265,
    copy_per_kb=0.025,
    multicast_l2=0.496,
    feed_per_kb=0.00595,
    thread_feed_per_kb=0.0132,
    thread_step=0.78,
    step=0.13,
    l2_per_mb=0.0819,
    split_lines=(1.83, 1.22, 1.28),
    dram=0.936,
    dram_writes=1.83,
    tile=0.00225,
    tile_per_area=0.982,
    slice=0,
    thread_store_per_area=6.61,
    thread_store_teams=0,
    hand_over=0.912,
    hand_over_per_area=4.78,
    park_per_area=3.22,
    add=0.756,
    add_per_area=0.707,
    lone_team_per_area=0,
    scattered=0.312,
    pack=3.13,
    pack_dram=0.937,
)
_PORTABLE = Coefficients(
    launch=1.7,
    early=0.431,
    in_order=0.431,
    in_order_after_pack=0,
    cluster=0,
    multiply=0.779,
    throttle=0.146,
    second_panel=0,
    promotion=0.11,
    shared_per_kb=0.00118,
    feed_per_kb=0.0091,
    thread_feed_per_kb=0.0132,
    thread_step=0.8,
    copy_per_kb=0,
    step=0.233,
    straddling_per_kb=0,
    quarter_line_per_kb=0,
    straddling_pair=0,
    l2_per_mb=0.0573,
    split_lines=(1.83, 1.25, 1.16),
    split_store_l2_per_mb=(0, 0, 0),
    merging=0,
    merging_in_order=0,
    merging_a=0,
    merging_out_of_step=0,
    merging_split_lines=0,
    merging_after_pack=0,
    even_start=1.31,
    multicast_l2=1,
    multicast_port=1,
    fill_per_mb=0.13,
    fill_l2_per_mb=0.35,
    thread_store_l2_per_mb=0,
    dram=0.981,
    dram_writes=1.48,
    stream_per_kb=0,
    uneven_l2=0.0362,
    uneven_dram=0.128,
    tile=0.00203,
    tile_per_area=1.47,
    slice=0,
    drain_per_area=0.883,
    drain_l2_per_area=0,
    thread_store_per_area=5.41,
    thread_store_teams=0,
    hand_over=2.35,
    hand_over_per_area=16.4,
    park_per_area=10.2,
    add=1.41,
    add_per_area=1.2,
    spanning=0,
    lone_team_per_area=0,
    reduce=2.3,
    reduce_late=2.56,
    reduce_per_slice=0.345,
    reduce_per_mb=0.522,
    scattered=0.705,
    pack=3.37,
    pack_dram=1.01,
)
BUILT_IN = Model(_HOPPER, _PORTABLE, _TORCH)
