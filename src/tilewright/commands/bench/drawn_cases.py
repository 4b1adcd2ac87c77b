"""Cases that are drawn from a seed. A new seed gives shapes that no planner was fitted to, and no kernel tuned to."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tilewright.commands.bench import fp8
from tilewright.commands.bench.cases import LAYOUTS, PASSES, Case, FamilyCase, GroupedCase, ShapeCase
from tilewright.measure.stand_ins import log_normal_sizes
from tilewright.shapes import Shape
from tilewright.spec.problem import SCALE_BLOCK, round_up

Bounds = tuple[int, int]
RANDOM_SIZES = (128, 8192)
_WIDTH_GRAIN = 128
"""Nearly every model's widths are multiples of this."""
_SCALED_MM_DEPTH = 4 * SCALE_BLOCK
"""`torch._scaled_mm` takes the scales of blocks as they lie only if K is a multiple of this."""
_EXPERT_ELEMENTS = (2**25, 2**30)
"""Of all a case's weights, which the check holds in float64."""


class Sizes(random.Random):
    """A source of matrix sizes."""

    def size(self, low: int, high: int, multiple_of: int = 1) -> int:
        """Log-uniform between the bounds."""
        return round_up(round(low * (high / low) ** self.random()), multiple_of)

    def width(self, low: int, high: int) -> int:
        return self.size(low, high, _WIDTH_GRAIN)

    def unaligned(self, low: int, high: int) -> int:
        return self.size(low, high, 8) - self.randint(1, 7)

    def weight(self, n: Bounds, k: Bounds, elements: Bounds, depth_grain: int = _WIDTH_GRAIN) -> tuple[int, int]:
        """N and K, whose product is within `elements`."""
        drawn = ((self.width(*n), self.size(*k, depth_grain)) for _ in itertools.count())
        return next(each for each in drawn if elements[0] <= each[0] * each[1] <= elements[1])


def random_sizes(seed: int, multiple_of: int) -> Iterator[tuple[int, int, int]]:
    draw = Sizes(seed)
    while True:
        m, n, k = (draw.size(*RANDOM_SIZES, multiple_of) for _ in range(3))
        yield m, n, k


def decoding(draw: Sizes) -> Iterator[Case]:
    """The smallest weights are large enough that their rotating copies do not fit in L2."""
    for rows in ((1, 1), (2, 8), (9, 16), (17, 32), (33, 64)):
        for _ in range(4):
            yield Case(draw.size(*rows), *draw.weight((512, 32768), (1024, 16384), (2**22, 2**27)))


def mid_size(draw: Sizes) -> Iterator[Case]:
    for rows in ((128, 256), (256, 512), (512, 1024), (1024, 2048), (2048, 4096)):
        for _ in range(4):
            yield Case(draw.size(*rows, 8), draw.width(512, 8192), draw.width(1024, 16384))


def odd_sizes(draw: Sizes) -> Iterator[Case]:
    """The kinds of the suite `odd`, in its proportions."""

    def rows() -> int:
        return draw.size(1024, 8192, 8)

    for _ in range(2):
        yield from (Case(rows(), draw.unaligned(16384, 65536), draw.width(384, 1536)) for _ in range(3))
        yield Case(rows(), draw.unaligned(2048, 8192), draw.width(1024, 4096))
        yield from (Case(rows(), draw.width(1024, 4096), draw.unaligned(2048, 8192)) for _ in range(2))
        yield Case(*(draw.unaligned(2048, 6144) for _ in range(3)))
        yield Case(rows(), draw.width(512, 1536), draw.unaligned(16384, 65536), layout="row-row")
        yield Case(draw.size(8, 64, 8), draw.unaligned(16384, 65536), draw.width(768, 4096))
        yield Case(draw.size(8, 64, 8), draw.width(2048, 8192), draw.unaligned(2048, 8192))


def short_k(draw: Sizes) -> Iterator[Case]:
    """Only the first four shapes get epilogues, as Inductor compiles a baseline for each."""
    shapes = [(draw.size(4096, 16384, 256), draw.size(4096, 16384, 256), k) for k in (256, 512, 768, 1024) * 2]
    yield from (FamilyCase(*shape, kind="plain") for shape in shapes)
    epilogues: dict[str, Any] = {"bias+gelu": {"bias": True, "activation": "gelu"}, "swiglu": {"activation": "swiglu"}}
    for kind, epilogue in epilogues.items():
        yield from (FamilyCase(*shape, kind=kind, **epilogue) for shape in shapes[:4])


def small_groups_with_odd_k(draw: Sizes) -> Iterator[GroupedCase]:
    for groups in (4, 8, 16, 32) * 3:
        rows = groups * draw.size(128, 512)
        sizes = log_normal_sizes(groups, rows, draw.getrandbits(32))
        yield GroupedCase(rows, draw.width(1024, 4096), draw.unaligned(1024, 4096), sizes)


def fp32(draw: Sizes) -> Iterator[ShapeCase]:
    def case(family: str, *sizes: int, dtype: str = "fp32", **fields: Any) -> ShapeCase:
        m, n, k = sizes
        shape = Shape(0, m, n, k, dtype=dtype, **fields)
        return ShapeCase(str(shape), shape.fields(), family=family)

    def large(size: Callable[[int, int], int] = draw.width) -> list[int]:
        return [size(1024, 8192) for _ in "mnk"]

    yield from (case("large", side, side, side) for side in (1024, 4096, 8192))
    for layout in LAYOUTS:
        yield from (case("large", *large(size), layout=layout) for size in (draw.width, draw.unaligned))
    yield from (case("large", *large(), bias=True, activation=name) for name in (None, "gelu", "swiglu"))
    yield from (case("small", *(draw.width(256, 1000) for _ in "mnk")) for _ in range(3))
    yield case("small", 512, 512, 512)
    yield from (case("few rows", rows, draw.width(2048, 8192), draw.width(2048, 8192)) for rows in (1, 16, 64))
    for groups, name in itertools.product((8, 32), PASSES):
        sizes = (groups * draw.size(512, 1024, 8), draw.width(1024, 2048), draw.width(1024, 2048))
        yield case("grouped", *sizes, groups=groups, pass_name=name)
    yield from (case("TF32", *large(), dtype="tf32", layout=layout) for layout in LAYOUTS)


def block_fp8(draw: Sizes) -> Iterator[ShapeCase]:
    def experts(groups: int) -> tuple[int, int]:
        fewest, most = _EXPERT_ELEMENTS
        return draw.weight((512, 8192), (256, 8192), (fewest // groups, most // groups))

    weights = [draw.weight((2048, 32768), (512, 16384), (2**23, 2**27), _SCALED_MM_DEPTH) for _ in range(6)]
    for family, m in ((fp8.FEW_ROWS, 64), (fp8.FEW_ROWS, 128), (fp8.MANY_ROWS, 4096)):
        yield from (fp8.product(family, (m, *weight), fp8.IN_BLOCKS) for weight in weights)
    for groups in (8, 16, 32, 32, 64, 128, 128, 256):
        rows = draw.size(16384, 65536, 1024)
        case = fp8.product(fp8.GROUPED, (rows, *experts(groups)), fp8.IN_BLOCKS, groups)
        yield replace(case, group_sizes=log_normal_sizes(groups, rows, draw.getrandbits(32)))
    for groups, slab in itertools.product((4, 32), (128, 256, 512, 1024)):
        loads = log_normal_sizes(groups, groups * draw.size(16, min(slab * 3 // 4, 256)), draw.getrandbits(32))
        sizes = tuple(min(load, slab) for load in loads)
        case = fp8.product(fp8.MASKED, (slab, *experts(groups)), fp8.IN_BLOCKS, groups, pass_name="masked")
        yield replace(case, label=f"{case}, {sum(sizes)} rows in use", group_sizes=sizes)
