"""What the host hands to a kernel.

Named tuples hold run-time values. Frozen dataclasses are compile-time choices, and have fields only:
Triton's cache is keyed by their `repr`, so it would not see a change in a property.
"""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.spec.problem import MAX_RANKS


class Matrix(NamedTuple):
    """A batch of matrices, addressed by pointer. Strides count elements; None is a stride of 1."""

    base: Any
    rows: Any
    cols: Any
    """Either may be None: that dimension is ragged, and ends at each unit's `stop`."""
    outer_stride: Any
    inner_stride: Any
    row_stride: Any
    col_stride: Any
    members: Any
    """For a list, points to each member's distance from `base`, in outer strides. The outer index picks the member, or
    the inner one if its stride is not 0."""
    row_strides: Any
    col_strides: Any
    """For a list whose members' strides differ, these point to them."""


class Operand(NamedTuple):
    """A matrix as a product reads it: a descriptor where TMA can, a `Matrix` where it cannot, or both if windowed."""

    descriptor: Any
    matrix: Any


class Edge(NamedTuple):
    """A descriptor whose box has only the `rows` of A's last block; or 0 of them, if the usual one must serve.

    TMA takes several times as long to fill a row with zeros as to load it.
    """

    descriptor: Any
    rows: Any


class Gather(NamedTuple):
    """How A's runs are gathered: run r lies at run `slots[r] // repeats` of its matrix."""

    slots: Any
    repeats: Any


class Table(NamedTuple):
    """The table of groups that `tabulate` writes. `kernels/tiles.py` lists its columns."""

    base: Any
    groups: Any
    pitch: Any


class Reciprocals(NamedTuple):
    """The host's reciprocal of each divisor that a CTA needs to find its units. With None, the CTA divides."""

    matrix_tiles: Any = None
    band_tiles: Any = None
    last_band: Any = None
    """The divisor is the rows of tiles in a last band that is not full."""
    band: Any = None
    inner_batches: Any = None
    steps: Any = None
    shared: Any = None
    splits: Any = None
    sharers: Any = None
    stream_columns: Any = None
    length: Any = None
    """From `band` on, the divisor is the field of the same name in `Tiling` or `Schedule`."""


class Tiling(NamedTuple):
    """The tiles of one matrix. Where groups differ in `rows` or `steps`, the table has them."""

    rows: Any
    cols: Any
    steps: Any
    band: Any
    inner_batches: Any
    table: Any
    common: Any = 0
    """The operands that the tiles of a cluster should have in common: 1 for A, plus 2 for B. None if the kernel
    is not built for clusters."""
    reciprocals: Any = Reciprocals()
    height: Any = None
    """A dense product's M, if the kernel skips the blocks of rows beyond it."""


class Schedule(NamedTuple):
    """Which tiles are computed whole, and how the others are cut along K."""

    whole: Any
    shared: Any
    blank: Any
    splits: Any
    """Slices of each shared tile under split-K; otherwise 0."""
    sharers: Any
    """The CTAs that have a share under Stream-K; otherwise 0."""
    stream_columns: Any
    """Under Stream-K, this many adjacent CTAs walk as many adjacent tiles in step."""
    resumes: Any
    """No tile is longer than a share, so a tail can resume its head's accumulators and keep the order of the sum."""
    dynamic: Any
    """Units are dealt by ticket."""
    length: Any
    """The steps of all shares, in 64 bits."""


class Scheduler(NamedTuple):
    """What the tile scheduler needs to deal by ticket or on a grid. Fields that the plan does not use are None."""

    tickets: Any
    """Points to the counter, and the mailboxes after it."""
    grid_rows: Any
    grid_cols: Any
    """The CTAs that a grid has along M and along N."""


class Log(NamedTuple):
    """Where a traced kernel appends its `TraceRecord`s."""

    base: Any
    capacity: Any
    launch: Any


class TraceRecord(NamedTuple):
    """A trace's entry for one unit; or with `end` below 0, for a whole CTA, which comes after its units.

    The log's first record holds the count.
    """

    launch: Any
    cta: Any
    sm: Any
    started: Any
    ended: Any
    """In nanoseconds."""
    outer: Any
    inner: Any
    row: Any
    col: Any
    begin: Any
    end: Any


class Sizes(NamedTuple):
    """The groups as the caller gave them."""

    bounds: Any
    bounds_stride: Any
    cumulative: Any
    extent: Any
    """The length of the dimension that is ragged."""
    weight_indices: Any
    indices_stride: Any
    weights: Any
    window: Any = None
    """The first weight and the count of those that this launch holds, if not all. Others' groups get no tiles."""


class Policy(NamedTuple):
    """The planner's choices, from which a grouped problem's `Schedule` is made on the device."""

    ctas: Any
    splits: Any
    splits_all: Any
    """Every tile is cut, as on a grid, and not only the last wave."""
    streams: Any
    dynamic: Any
    adds_partials: Any
    """Whether Stream-K may add partial sums, which changes their order."""
    hand_over_steps: Any
    """A fix-up's cost in steps. Stream-K, even one that adds partials, is declined if fewer steps a CTA are wasted."""
    long_depth: Any
    """The tiles of a group with more K than this are dealt first."""


class TableJob(NamedTuple):
    """The arguments of `tabulate`."""

    sizes: Any
    policy: Any
    tiling: Any
    tile_m: Any
    tile_k: Any
    schedule: Any
    """Where the `Schedule` is written. The tiling's table is written too."""
    zero_spare: Any
    """Whether rows in no group get blank tiles. Otherwise nothing visits them."""


class Partials(NamedTuple):
    """Scratch memory for parked accumulators."""

    slots: Any
    flags: Any
    token: Any
    """The value of a raised flag."""


class Weighting(NamedTuple):
    """The rows' weights in a backward epilogue. Row r has `weights[slots[r]]`."""

    slots: Any
    weights: Any
    dots: Any
    """Where the parts of the weights' gradients go: for each slice, one for each row."""
    rows: Any


class Sources(NamedTuple):
    """fp32 operands as the caller gave them, from which `settle` computes an element again. B is N×K."""

    a: Any
    bs: Any
    table: Any
    """Where groups cut K."""


class EpilogueInputs(NamedTuple):
    """The epilogue's inputs. Those that the call does not use are None."""

    alpha: Any
    biases: Any
    """One matrix for each part of the tile: the gates and the ups, or all of it."""
    beta: Any
    c: Any
    limit: Any
    gate_scale: Any
    up_offset: Any
    row_scales: Any
    column_scales: Any
    """The scales of 8-bit operands, if they do not change along K. There are as many of B's as of the biases."""
    out_scales: Any
    """Where the scales of a quantised result go: one for each row of each slice."""
    weighting: Any
    sources: Any


class BlockScale(NamedTuple):
    """An operand's block scales.

    Line r takes row `r >> shift` of the matrix, whose `rows` counts lines. A column is a step.
    """

    matrix: Any
    shift: Any


class BlockScales(NamedTuple):
    a: Any
    b: Any


class CodedMatrix(NamedTuple):
    """A quantised weight, as matrices whose rows are its stored lines. Those that it lacks are None."""

    codes: Any
    """The values, as bytes."""
    scales: Any
    scale_shift: Any
    """Line r takes row `r >> scale_shift` of the scales."""
    adjustments: Any
    """The zero points, or the global scales."""
    k_order: Any


class Region(NamedTuple):
    """The part of a stack of quantised weights that `expand` writes. Its target gives the height and the width."""

    first_matrix: Any
    matrices: Any
    first_line: Any
    first_col: Any
    first_block: Any
    blocks_across: Any
    """The blocks of stored columns that hold those."""


class PackJob(NamedTuple):
    """The arguments of one operand's copy."""

    source: Any
    target: Any
    pitch: Any
    """The target's pitch, in vectors."""
    first_cta: Any
    stretch: Any
    """The vectors that each CTA from `first_cta` on copies."""
    batches: Any
    """None for a single matrix."""
    inner_batches: Any
    starts: Any
    """For the pieces of a ragged matrix, points to the row at which each begins. `batches` counts them."""


class CollectiveArguments(NamedTuple):
    """A fused collective, as one rank sees it."""

    rank: Any
    ranks: Any
    leads: Any
    rows: Any
    shard: Any
    """The fields from `ranks` to here are those of the `Exchange`."""
    width: Any
    """The columns of the matrix that travels."""
    piece_width: Any
    """It travels in pieces as tall as a tile and this wide, with a flag for each consumer's rows."""
    stage_tiles: Any
    """The tiles of one shard that are sent before those of the next."""
    signature: Any
    """A hash of the call, which every rank must match."""
    signals: Any
    local_state: Any
    report: Any
    """These point to `ArenaWord`s, to `LocalWord`s, and to the host's word for a fault."""
    own_scales: Any = None
    """In an all-gather, the scales of this rank's rows. The epilogue reads all ranks' from the arena."""


HASH_BITS = 24


class ArenaWord(enum.IntEnum):
    """The 64-bit words that begin an arena. Peers write them, and its own rank polls them."""

    ENTRY_BARRIER = 0
    ABORT = MAX_RANKS
    LOCAL_STATE = 2 * MAX_RANKS
    """The `LocalWord`s, which no peer touches."""
    FLAGS = 4 * MAX_RANKS


class LocalWord(enum.IntEnum):
    """The 64-bit words of a rank's local state."""

    EPOCH = 0
    """The calls that have ended."""
    TICKETS = 1
    LEFT = 2
    """The CTAs that have ended."""
    TIMEOUT = 3
    """In nanoseconds."""
    DISTANCES = 4
    """In bytes, from this rank's arena to each one's."""


class Fault(enum.IntEnum):
    """Why a collective was aborted.

    An abort word has one of these above 16 bits, then a byte for the rank at fault, and one for who saw it.
    """

    SILENT = 2
    ABSENT = 3
    DIFFERS = 4


class Access(enum.IntFlag):
    """How a kernel reaches one matrix. It is an integer so that one kernel function can pass it to another."""

    TMA = 1
    TRANSPOSED = 2
    """Memory runs down the columns. A descriptor then describes the transpose."""
    WINDOWED = 4
    """The descriptor is moved onto each block, so that it can follow a list, or clip at the end of a group."""
    WORDS = 8
    """Without TMA, threads can move it 4 bytes at a time."""
    GATHERED = 16
    """Its runs are picked by number, and copied asynchronously."""
    GAPLESS = 32
    """Without TMA, the elements of a run are adjacent."""

    @property
    def tma(self) -> bool:
        return Access.TMA in self

    @property
    def transposed(self) -> bool:
        return Access.TRANSPOSED in self

    @property
    def windowed(self) -> bool:
        return Access.WINDOWED in self

    @property
    def words(self) -> bool:
        return Access.WORDS in self

    @property
    def gathered(self) -> bool:
        return Access.GATHERED in self

    @property
    def gapless(self) -> bool:
        return Access.GAPLESS in self


@dataclass(frozen=True)
class PrepareConfig:
    transposes: tuple[bool, ...]
    """Whether each copy transposes its source."""
    cut: str | None
    """None if there are no groups."""
    groups_at_once: int
    awaits_previous: bool


@dataclass(frozen=True)
class PadConfig:
    copies: int
    step: int
    awaits_previous: bool


@dataclass(frozen=True)
class CodingConfig:
    format: str
    scales: str
    """`e8m0`, `e4m3` or `e5m2` for scales that come as bytes; otherwise `float`."""
    group: int
    """The columns that share a scale; 0 if all do."""
    adjusted: bool
    ordered: bool
    """It has `adjustments`; and a `k_order`."""
    has_ptx: bool
    converts: bool
    """The card has PTX's arithmetic on pairs of bf16; and its conversion from e4m3."""
    prefetches: bool
    """A mainloop may ask the caches for scales. Blackwell's pipeliner refuses that."""


@dataclass(frozen=True)
class ExpandConfig:
    lines: int
    cols: int
    awaits_previous: bool
    coding: CodingConfig | None


@dataclass(frozen=True)
class EpilogueConfig:
    grouped: bool
    ragged_rows: bool
    ragged_depth: bool
    padded_step: int
    """The K of a step, if the operands are copies in which each group of K fills whole ones; otherwise 0."""
    integers: bool
    """The sums are int32."""
    exact: bool
    """The output is int32, with no epilogue."""
    late_scales: str | None
    """B's scaling, `tensor` or `row`, if the scales are applied after the mainloop."""
    settles: bool
    """The sums are those of fp32's planes."""
    has_bias: bool
    has_c: bool
    activation: str | None
    gated: bool
    interleaved: bool
    backward: str | None
    """If the epilogue differentiates `activation`, how its argument lies: `plain`, in `halves` or `interleaved`."""
    outputs: tuple[Access, ...]
    """The result, then the pre-activation's parts if they are wanted."""


@dataclass(frozen=True)
class ReduceConfig(EpilogueConfig):
    awaits_previous: bool
    """The card has PDL, so the kernel must call `pdl_wait`. The other configs' fields of this name mean the same."""


@dataclass(frozen=True)
class Panel:
    """A run of B's columns that has an accumulator of its own. Its width is a power of two."""

    width: int
    start: int
    """Its first column in the tile's accumulators."""
    offset: int
    """Its first column in its matrix, from the tile's origin there. Gates and ups are separate matrices."""


@dataclass(frozen=True)
class GemmConfig(EpilogueConfig):
    """The compile-time choices that both kernel families have."""

    tile_m: int
    tile_n: int
    tile_k: int
    out_n: int
    """The tile's columns in the output: half of `tile_n` under a gated activation."""
    slice_n: int
    """The epilogue works on this many output columns at a time."""
    panels: tuple[Panel, ...]
    a: Access
    b: Access
    planes: int
    """3 if fp32 operands are multiplied as their bf16 planes; otherwise 1."""
    promotes: bool
    """Each step is summed by itself, and then added in fp32."""
    block_scales: str | None
    """B has a scale for each `panel` or for each `column`, if the mainloop applies the scales."""


@dataclass(frozen=True)
class HopperConfig(GemmConfig):
    swapped: bool
    stages: int
    consumers: int
    ping_pong: bool
    row_blocks: int
    """The blocks of `consumer_m` rows in a tile: one for each consumer warpgroup, or just one under ping-pong."""
    consumer_m: int
    staging_slots: int
    c: Access
    """With TMA, the storer brings `c` into the staging pipeline, and the consumer adds to it there."""
    early_bias: bool
    """The bias waits in registers during the mainloop."""
    parts_at_once: int
    """The partial tiles that Stream-K's fix-up loads together."""
    worker_warps: tuple[int, ...]
    worker_registers: tuple[int, ...]
    quantizes: bool
    """The result is FP8."""
    can_cluster: bool
    """The barriers count arrivals from as many CTAs as the launch puts in a cluster."""
    copies_words: bool
    """The operands that TMA cannot read are copied asynchronously, 4 bytes at a time, and pass through no register."""
    warms_up: bool
    """The loader prefetches its first steps into L2, and launches the next kernel just in time to do so too."""
    merges_panels: bool
    """One WGMMA spans all the panels."""
    collective: str | None = None
    coding: CodingConfig | None = None
    """Set if B is a quantised weight, which the consumer decodes."""
    permutes: bool = False
    """The tokens' columns are reordered in shared memory, to suit the codes."""
    packing: int = 1
    """The values in an element of B's descriptor. Those of 4 bits come in words of eight."""


@dataclass(frozen=True)
class PortableConfig(GemmConfig):
    precision: str
    chiplets: int
    awaits_previous: bool
    cuts_tiles: bool
    """Units may be parts of tiles. Otherwise each is as long as the next, and the compiler can pipeline across them."""
    coding: CodingConfig | None = None
    """Set if B is a quantised weight, which the mainloop decodes."""
    turned: bool = False
    """That weight's lines run along N."""
    swapped: bool = False
    """The tensor cores compute the transposed tile."""
