"""Frozen descriptions of what to compute, and on which card."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Literal, NamedTuple

import torch

from tilewright.spec.activation_table import ACTIVATIONS

BACKENDS = ("auto", "hopper", "triton", "torch")
INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
EIGHT_BIT_DTYPES = (*FP8_DTYPES, torch.int8)
BYTE_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.int8: "int8"}
SCALE_BLOCK = 128
"""The side of a block that shares a scale, and the most of K that FP8 tensor cores sum by default."""
PLANES, PLANE_STEP = 3, 32
"""The bf16 values whose sum is an fp32 one, and the K of a step in a copy that holds them."""
BACKWARD_SLICE = 32
"""The columns that a backward epilogue takes at a time, and sums for a row's weight."""
MAX_INT8_DEPTH = 2**17 - 1
"""The largest K for int8. One more product of -128 and -128 would overflow int32."""
FP32_MAX = torch.finfo(torch.float32).max
MAX_DIMENSION = 2**31 - 1
MAX_GROUPS = 2**16
MAX_LISTED = 1024
MAX_RANKS = 16
"""The most ranks in a fused collective, where one warp polls two flags from each."""
RUN_BYTES = 64
"""What a warp loads of a quantised line at once, beside a few rows."""
TMA_ALIGNMENT, CACHE_LINE = 16, 128


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_fits_fp32(name: str, value: float) -> None:
    """Raise for a finite factor that would turn into infinity in fp32, in which kernels take it."""
    if FP32_MAX < abs(value) < math.inf:
        shown = f"{value:.3g}" if isinstance(value, float) else f"about 2**{int(abs(value)).bit_length()}"
        raise ValueError(f"{name} is {shown}, beyond fp32's range; pass a number of at most {FP32_MAX:.3g}")


@dataclass(frozen=True)
class Gated:
    """A gated activation, which turns N columns of gates and ups into N/2.

    With `g = min(gate, limit)`, the result is
    `activation(gate_scale * g) / gate_scale * (clamp(up, -limit, limit) + up_offset)`.
    The gates are the first N/2 columns, or the even ones if `interleaved`.
    """

    activation: str = "silu"
    _: KW_ONLY
    interleaved: bool = False
    limit: float | None = None
    gate_scale: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"Gated: activation={self.activation!r} is unknown; use one of {', '.join(ACTIVATIONS)}")
        if not isinstance(self.interleaved, bool):
            raise TypeError(f"Gated: interleaved={self.interleaved!r} is not a bool; pass True or False")
        limit = 1.0 if self.limit is None else self.limit
        for name, value in (("limit", limit), ("gate_scale", self.gate_scale), ("up_offset", self.up_offset)):
            if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
                raise TypeError(f"Gated: {name}={value!r} is not a number; pass a Python float")
            check_fits_fp32(f"Gated: {name}", value)
            if type(value) not in (int, float):  # a NumPy number, which no record could hold
                object.__setattr__(self, name, float(value))
        if not limit > 0:
            raise ValueError(f"Gated: limit={self.limit!r} is not positive; pass a positive bound, or None for none")
        if not 0 < abs(self.gate_scale) < math.inf:
            raise ValueError(f"Gated: gate_scale={self.gate_scale!r} cannot divide; pass a finite, non-zero factor")
        if not abs(self.up_offset) < math.inf:
            raise ValueError(f"Gated: up_offset={self.up_offset!r} is not finite; pass a finite offset")


class Storage(NamedTuple):
    """How a matrix lies in memory, as far as speed depends on it."""

    order: Literal["row", "column"] = "row"
    """Whether rows or columns are the contiguous runs; for a strided matrix, the nearer of the two."""
    aligned: bool = True
    """The runs are contiguous and all start on 16-byte boundaries, so that TMA can address them."""
    pitch_alignment: int = 128
    """The bytes, up to a cache line, that divide the distance between runs."""
    whole_words: bool = False
    """Though not aligned, the runs are contiguous, and start and end on 4-byte boundaries."""


class Backward(NamedTuple):
    """An epilogue that differentiates an activation, if the product is the gradient of that one's result.

    `c` is then the saved pre-activation, `preact_out` gets its gradient, and the result is the activation again.
    """

    activation: str | Gated | None
    row_weights: torch.dtype | None = None
    """If rows have weights, these multiply all outputs, and get gradients too."""

    @property
    def gated(self) -> Gated | None:
        return self.activation if isinstance(self.activation, Gated) else None

    @property
    def parts(self) -> int:
        """The pre-activation's columns for each of the product's."""
        return 2 if self.gated else 1


class EpilogueTypes(NamedTuple):
    """What happens to the product on its way out. `bias`, `addend` (a `c` that is read) and `preact` are dtypes."""

    scaled: bool = False
    bias: torch.dtype | None = None
    activation: str | Gated | None = None
    addend: torch.dtype | None = None
    preact: torch.dtype | None = None
    backward: Backward | None = None

    @property
    def gated(self) -> Gated | None:
        """The gate that halves the product's columns."""
        return self.activation if isinstance(self.activation, Gated) else None

    @property
    def evaluated(self) -> str | Gated | None:
        """The activation that it applies or differentiates."""
        return self.backward.activation if self.backward else self.activation


Cut = Literal["rows", "slabs", "depth"]


class Groups(NamedTuple):
    """How a product is grouped. The sizes lie on the device, so no plan depends on them."""

    cut: Cut
    """The groups share out M; or each has a slab of M rows, and fills its top; or they share out K."""
    number: int
    weights: int
    """The matrices in `b`: 1 under `depth`."""
    ragged: bool = True
    """False for slabs that are all full."""
    gathered: bool = False
    """The ragged dimension of `a` is picked from a shorter matrix as it is loaded."""


Scaling = Literal["tensor", "row", "1x128", "128x128"]
"""What shares a scale, with the operand seen as lines along K: so a "row" of `b` is one of its columns."""


class EightBit(NamedTuple):
    """What a problem with 8-bit operands has besides: the dtype of `b`, the scalings, and how sums are kept."""

    b_dtype: torch.dtype
    scalings: tuple[Scaling, Scaling] | None = None
    """The scalings of `a` and `b`."""
    fast_accum: bool = False
    """False wherever it would change nothing."""

    @property
    def has_blocks(self) -> bool:
        """Whether a scale changes along K, so that the mainloop applies both. Otherwise the epilogue does."""
        return self.scalings is not None and not {"tensor", "row"}.issuperset(self.scalings)

    @property
    def promotes(self) -> bool:
        """Whether the tensor cores' sums are added to fp32 ones every `SCALE_BLOCK` of K."""
        return self.b_dtype in FP8_DTYPES and not self.fast_accum


class Coding(NamedTuple):
    """How a quantised `b` is stored, where `a` has 16 bits. It is made of *lines*, along which its values run."""

    format: str
    """`mxfp4`, `nvfp4`, `int4`, or one of the `BYTE_FORMATS`."""
    scale_dtype: torch.dtype
    block: tuple[int, int]
    """How many lines share a scale, and how many elements of each. 0 is all of them."""
    adjusted: bool = False
    """It has zero points, or a global scale."""
    ordered: bool = False
    """It has a `k_order`."""
    turned: bool = False
    """The lines run along N and not K, as in the input's gradient."""
    aligned: bool = True
    """TMA can read the lines."""
    repeated: bool = False
    """A line stores one scale, which is read for each of its groups."""

    @property
    def bits(self) -> int:
        return 8 if self.format in BYTE_FORMATS.values() else 4


class Problem(NamedTuple):
    """`batch` products of an M×K matrix `a` and a K×N matrix `b`. With `groups`, `batch` counts the outputs."""

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype = torch.bfloat16
    a: Storage = Storage("row")
    b: Storage = Storage("column")
    out: Storage = Storage("row")
    """Aligned only if its runs also end on 16-byte boundaries, and the second output's do too."""
    epilogue: EpilogueTypes = EpilogueTypes()
    tf32: bool = False
    repeats: int = 1
    """Kernels walk two batch dimensions. The host loops over any more that cannot be merged, this many times."""
    groups: Groups | None = None
    eight_bit: EightBit | None = None
    coding: Coding | None = None
    """Set if `b` is quantised and `a` is not. The field `b` then describes the weight as it would be expanded."""

    @property
    def reads_operands(self) -> bool:
        return self.k > 0 and not (self.groups and self.groups.weights == 0)

    def __str__(self) -> str:
        batch = f"{self.batch * self.repeats} × " if self.batch * self.repeats != 1 else ""
        if self.groups:
            noun = {"rows": "groups of rows in", "slabs": "slabs of", "depth": "groups of K in"}[self.groups.cut]
            batch = f"{self.groups.number} {noun} "
        dtype = "tf32" if self.tf32 else dtype_name(self.dtype)
        if self.eight_bit:
            b_dtype, scalings, fast_accum = self.eight_bit
            dtype += f" × {dtype_name(b_dtype)}" * (b_dtype != self.dtype)
            dtype += f", scales {' × '.join(scalings)}" if scalings else ""
            dtype += ", fast_accum" * fast_accum
        dtype += f" × {self.coding.format}" if self.coding else ""
        operands = ", ".join(
            f"{name} {storage.order}-major{'' if storage.aligned else ' unaligned'}"
            for name, storage in (("a", self.a), ("b", self.b), ("out", self.out))
        )
        return f"{batch}{self.m}x{self.n}x{self.k} {dtype} ({operands})"


Collective = Literal["reduce_scatter", "all_gather", "all_reduce"]


class Exchange(NamedTuple):
    """A product and its collective, as every rank sees them.

    Whole, the left operand is `leads` matrices of `rows` by `k`. Each one's rows are cut into a shard for each rank, of
    `shard` rows but for the last ones, which may be short or empty.
    """

    collective: Collective
    ranks: int
    leads: int
    rows: int
    shard: int
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype = torch.bfloat16
    gated: bool = False
    eight_bit: EightBit | None = None
    """Any scales count as one for each row and column, as a shard of one row cannot show which kind it has."""

    @property
    def gathers_scales(self) -> bool:
        return self.collective == "all_gather" and bool(self.eight_bit and self.eight_bit.scalings)

    def rows_of(self, rank: int) -> int:
        return min(max(self.rows - rank * self.shard, 0), self.shard)


class Device(NamedTuple):
    """The facts about a card that planning needs."""

    name: str
    arch: str
    """As the compiler names it: `sm_90`, `gfx942`, or `cpu`."""
    sms: int
    shared_bytes: int
    """The most shared memory that one CTA may have."""
    l2_bytes: int
    bandwidth_gb_s: float
    tflops: float
    """The dense bf16 rate that a good kernel reaches."""
    chiplets: int = 1
    sms_in_fours: int = 0
    """The SMs that clusters of four CTAs can fill. It depends on how the card's SMs are spread over its GPCs."""

    @property
    def is_gpu(self) -> bool:
        return self.arch != "cpu"

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_hopper(self) -> bool:
        """Whether the Hopper kernel runs on it. Later cards lack WGMMA."""
        return self.capability == 90

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80 or self.arch == "gfx942"

    @property
    def has_fp8(self) -> bool:
        return not 0 < self.capability < 89

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def capability(self) -> int:
        """CUDA's compute capability as one number, such as 90; 0 on other devices."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0
