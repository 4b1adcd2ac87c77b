"""The benchmark suites. Shapes are M×N×K, in bf16, and `x @ weight.T` unless marked."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tilewright.commands.bench import (
    budget,
    drawn_cases,
    four_bit,
    fp8,
    grouped_suites,
    host,
    layer_suites,
    lone_rank,
    startup,
)
from tilewright.commands.bench.budget import conditions_of, on_part_of_the_card
from tilewright.commands.bench.candidates import (
    Candidate,
    against_compiled_torch,
    against_data_parallel,
    against_torch,
    against_torch_and_neighbour,
    against_torch_and_portable,
)
from tilewright.commands.bench.cases import AnyCase, Case, FamilyCase, GroupedCase, ShapeCase
from tilewright.commands.bench.drawn_cases import RANDOM_SIZES, Sizes, random_sizes
from tilewright.commands.bench.grouped_suites import (
    against_compact,
    against_gather_and_bmm,
    against_grouped_mm,
    against_loop_and_padded,
)
from tilewright.commands.bench.lone_rank import against_plain_product
from tilewright.commands.bench.models.cases import WHOLE_MODELS, ModelCase
from tilewright.commands.bench.results import Figure
from tilewright.measure.timing import IDLE_CARD, Conditions


class Race(NamedTuple):
    """A suite of cases, and the candidates that race each when given our backend."""

    name: str
    description: str
    cases: tuple[AnyCase, ...]
    candidates: Callable[[Any, str], list[Candidate]] = against_torch
    weight_bandwidth: bool = False
    """Also report how fast the weights in use are read."""
    conditions: Callable[[Any], contextlib.AbstractContextManager[Conditions]] = lambda case: contextlib.nullcontext(
        IDLE_CARD
    )
    """Entered round all the work on a case."""
    fits: Callable[[Any, int], bool] = lambda case, sms: True
    """Whether a case is run on a card of this many SMs."""
    family_descriptions: Mapping[str, str] = {}
    """For families that measure different things, and so are reported apart."""
    checks_twice: bool = False
    """Check after the race too, for a kernel whose calls share state: one that fails midway would look fast."""
    sustained: bool = False
    """Also time the baseline and ours for seconds on end, where the conditions allow."""
    admits_peers: bool = True
    """False where ours does more than the case's product, or does it on part of the card."""


class Survey(NamedTuple):
    """A suite of probes that each measure some figures when given our backend."""

    name: str
    description: str
    probes: tuple[Callable[[str], Iterable[Figure]], ...]
    products: Callable[[str], Iterable[Candidate]] = lambda backend: ()
    """Those whose kernels may be compiled ahead, as the probes do not time that."""


class ModelRace(NamedTuple):
    """A suite of whole models of transformers. They are switched as a user would, so they take no backend."""

    name: str
    description: str
    cases: tuple[ModelCase, ...]


Suite = Race | ModelRace | Survey

LARGE = (
    Case(4096, 4096, 4096),
    Case(8192, 8192, 8192),
    Case(8192, 6144, 4096),
    Case(8192, 28672, 4096),
    Case(8192, 4096, 14336),
    Case(8192, 8192, 1024),
    Case(16384, 8192, 3584),
    Case(8192, 7168, 8192),
    Case(16384, 3072, 768),
    Case(4096, 16032, 8192),
    Case(8192, 4096, 6144, layout="row-row"),
    Case(6144, 4096, 8192, layout="col-row"),
)
MID = (
    Case(128, 4096, 14336),
    Case(256, 4096, 4096),
    Case(256, 1280, 8192),
    Case(384, 4096, 4096),
    Case(512, 512, 16384),
    Case(640, 6144, 4096),
    Case(768, 768, 32768),
    Case(896, 8192, 7168),
    Case(1024, 1024, 1024),
    Case(1100, 4096, 4096),
    Case(1280, 3584, 18944),
    Case(1536, 4096, 4096),
    Case(1536, 1536, 16384),
    Case(1792, 5120, 5120),
    Case(2048, 2560, 10240),
    Case(2200, 4096, 4096),
    Case(2200, 6144, 4096),
    Case(2304, 2048, 8192),
    Case(3200, 3584, 3584),
    Case(4096, 4096, 4096),
)
DECODE = tuple(
    Case(m, n, k)
    for m in (1, 16, 64)
    for n, k in ((6144, 4096), (4096, 14336), (1280, 8192), (28672, 4096), (576, 7168))
)
ODD = (
    Case(4096, 50257, 768),
    Case(4097, 4097, 4097),
    Case(4096, 4096, 4095),
    Case(2048, 3420, 1280),
    Case(2048, 1280, 3420),
    Case(8192, 30522, 768),
    Case(1500, 51865, 384),
    Case(16, 49155, 1536),
    Case(16, 4096, 4095),
    Case(4096, 768, 50257, layout="row-row"),
)
EPILOGUE = (
    Case(16384, 3072, 768, bias=True, activation="gelu"),
    Case(8192, 28672, 4096, activation="swiglu"),
    Case(4096, 3584, 4096, activation="swiglu"),
    Case(8192, 4096, 4096, residual=True),
)
MODELS = (
    Case(4096, 6144, 4096, title="Llama-3 8B QKV"),
    Case(1100, 4096, 4096, title="Llama-3 8B attention out"),
    Case(4096, 28672, 4096, activation="swiglu", title="Llama-3 8B gate and up"),
    Case(4096, 4096, 14336, title="Llama-3 8B down"),
    Case(16, 4096, 14336, title="Llama-3 8B down, decoding"),
    Case(4096, 3072, 768, layout="row-row", bias=True, activation="gelu_tanh", title="GPT-2 MLP"),
    Case(4096, 50257, 768, title="GPT-2 head"),
    Case(16, 50257, 768, title="GPT-2 head, decoding"),
)
_THIN_SHAPES = {
    "dot": ((1, 1, 16384), (1, 1, 100_003), (1, 1, 2**22), (1, 1, 3_000_001)),
    "matrix-vector": ((8192, 1, 4096), (5003, 1, 2049), (131_072, 1, 511), (1, 8192, 2048), (1, 5003, 2049)),
    "outer": ((4096, 4096, 1), (5001, 3001, 1)),
    "few columns": ((2**20, 1, 256), (2**20, 3, 64), (1_000_003, 5, 127), (2**20, 8, 256)),
    "few terms": ((2**20, 128, 1), (2**20, 32, 3), (1_000_003, 65, 7), (2**20, 64, 8)),
    "long sums": ((3, 3, 1_000_003), (8, 8, 2**20)),
}
_TINY_MATRICES = ((3, 50_000), (8, 32768), (13, 16384), (16, 16384), (23, 8192), (31, 4096), (32, 4096))
THIN = (
    *(FamilyCase(*shape, kind=kind) for kind, shapes in _THIN_SHAPES.items() for shape in shapes),
    *(FamilyCase(*shapes[-2], bias=True, kind=f"{kind}, with a bias") for kind, shapes in _THIN_SHAPES.items()),
    *(FamilyCase(side, side, side, batch=batch, kind="tiny matrices") for side, batch in _TINY_MATRICES),
)


def random_suite(seed: int = 0, count: int = 100, multiple_of: int = 1) -> Race:
    low, high = RANDOM_SIZES
    multiples = f", multiples of {multiple_of}" if multiple_of > 1 else ""
    description = f"{count} shapes, log-uniform in {low} to {high}{multiples}, seed {seed}, against torch.mm"
    cases = tuple(Case(*sizes) for sizes in itertools.islice(random_sizes(seed, multiple_of), count))
    return Race("random", description, cases, against_torch_and_neighbour)


def drawn_suites(seed: int = 0) -> list[Race]:
    """The suites that draw their cases in the likeness of some kind of call."""

    def drawn(name: str, description: str, cases: Callable[[Sizes], Iterable[AnyCase]], **how: Any) -> Race:
        return Race(name, f"{description}; seed {seed}", tuple(cases(Sizes(f"{name} {seed}"))), **how)

    return [
        drawn("random-decode", "1 to 64 rows times a large weight, against torch.mm", drawn_cases.decoding),
        drawn("random-mid", "aligned products of 128 to 4096 rows, against torch.mm", drawn_cases.mid_size),
        drawn(
            "random-odd",
            "sizes that are not multiples of 8, against torch.mm",
            drawn_cases.odd_sizes,
            candidates=against_torch_and_neighbour,
        ),
        drawn(
            "short-k",
            "large results with K of 256 to 1024, against the faster of eager and compiled torch",
            drawn_cases.short_k,
            candidates=against_compiled_torch,
        ),
        drawn(
            "random-grouped-odd",
            "small groups with an unaligned K, against a loop of torch.mm and against ours padded",
            drawn_cases.small_groups_with_odd_k,
            candidates=against_loop_and_padded,
        ),
        drawn(
            "random-fp8",
            "e4m3 products with scales in blocks of 1x128 by 128x128",
            drawn_cases.block_fp8,
            candidates=fp8.in_blocks,
            family_descriptions=fp8.BLOCK_FAMILIES,
        ),
        drawn(
            "fp32",
            "fp32 products in every layout, with TF32 off and on, against eager torch",
            drawn_cases.fp32,
            candidates=against_torch_and_portable,
            conditions=_with_its_precision,
        ),
    ]


def seed_of(description: str) -> int:
    """The seed of one of `drawn_suites`, which its results hold only in their description. It is 0 for other suites."""
    found = re.search(r"; seed (-?[0-9]+)$", description)
    return int(found[1]) if found else 0


def shapes_suite(cases: Iterable[Case]) -> Race:
    return Race("shapes", "the shapes given, against torch.mm", tuple(cases), against_torch_and_neighbour)


def grouped_shapes_suite(cases: Iterable[GroupedCase]) -> Race:
    description = "the grouped shapes given, against torch._grouped_mm, or a loop of torch.mm if unaligned"
    return Race("grouped-shapes", description, tuple(cases), _against_grouped_torch)


def other_shapes_suite(cases: Iterable[ShapeCase]) -> Race:
    description = "the shapes given with further fields, against eager torch on the whole card"
    return Race("other-shapes", description, tuple(cases), conditions=_with_its_precision)


@contextlib.contextmanager
def _with_its_precision(case: ShapeCase) -> Iterator[Conditions]:
    with case.workload.precision():
        yield IDLE_CARD


def _against_grouped_torch(case: GroupedCase, backend: str) -> list[Candidate]:
    """`torch._grouped_mm` takes only rows of whole 16 bytes."""
    return (against_loop_and_padded if case.n % 8 or case.k % 8 else against_grouped_mm)(case, backend)


_SUITES: tuple[Suite, ...] = (
    Race("large", "products that fill the card many times, against torch.mm", LARGE),
    Race("mid", "products of a few waves or less, against torch.mm", MID),
    Race("decode", "a few rows times a large weight, against torch.mm", DECODE),
    Race("odd", "sizes that are not multiples of 8, against torch.mm", ODD, against_torch_and_neighbour),
    Race("thin", "vectors, an N or K of a few, and batches of tiny matrices, against torch", THIN),
    random_suite(),
    *drawn_suites(),
    Race(
        "epilogue", "fused epilogues, against the faster of eager and compiled torch", EPILOGUE, against_compiled_torch
    ),
    Race(
        "stream-k",
        "Stream-K against our own data-parallel, same tile",
        (Case(2304, 2048, 8192),),
        against_data_parallel,
    ),
    Race(
        "grouped",
        "the three passes of experts' weights, against torch._grouped_mm",
        grouped_suites.GROUPED,
        against_grouped_mm,
    ),
    Race(
        "grouped-decode",
        "a few rows for each expert, against torch._grouped_mm",
        grouped_suites.GROUPED_DECODE,
        against_grouped_mm,
        weight_bandwidth=True,
    ),
    Race(
        "grouped-odd",
        "unaligned groups, against a loop of torch.mm and against ours padded",
        grouped_suites.GROUPED_ODD,
        against_loop_and_padded,
    ),
    Race(
        "grouped-sparse",
        "empty groups and spare rows, against ours without them plus zero_",
        grouped_suites.GROUPED_SPARSE,
        against_compact,
    ),
    Race(
        "lora",
        "each request's adapter added to a result, against a gather and torch.baddbmm",
        grouped_suites.LORA,
        against_gather_and_bmm,
    ),
    Race(
        "moe",
        "whole expert layers, against the same from torch._grouped_mm",
        layer_suites.MOE,
        layer_suites.against_torch_layer,
        family_descriptions=layer_suites.MOE_FAMILIES,
    ),
    Race(
        "mlp",
        "dense layers as tw.mlp and as two tw.linears, against compiled torch",
        layer_suites.MLP,
        layer_suites.against_compiled_mlp,
        family_descriptions=layer_suites.MLP_FAMILIES,
    ),
    Race(
        "budget",
        "products on part of the GPU",
        budget.BUDGET,
        on_part_of_the_card,
        conditions=conditions_of,
        fits=budget.fits_card,
        family_descriptions=budget.FAMILIES,
        admits_peers=False,
    ),
    Race(
        "fp8",
        "e4m3 products against torch with the same scales and accumulation, and tw.quantize",
        fp8.FP8,
        fp8.against_scaled_mm,
        family_descriptions=fp8.FAMILIES,
    ),
    Race(
        "four-bit",
        "products and expert layers on 4-bit weights, against the same in bf16",
        four_bit.FOUR_BIT,
        four_bit.against_16_bits,
        family_descriptions=four_bit.FAMILIES,
    ),
    Race(
        "collective-rank",
        "one rank of eight, fused, with its peers' memory on this GPU and no link, against torch.mm alone",
        lone_rank.ONE_RANK,
        against_plain_product,
        checks_twice=True,
        admits_peers=False,
    ),
    ModelRace("models", "whole models, eagerly and on backend='auto', against stock transformers", WHOLE_MODELS),
    Race("demo", "layers of Llama-3 8B and GPT-2, against eager torch", MODELS),
    Survey("host", "the host's time for a small bf16 call", host.PROBES, host.products),
    Survey(
        "startup",
        "import, compilation and scratch memory, in bf16",
        (*startup.COLD_PROBES, functools.partial(startup.peak_scratch, MID + DECODE)),
    ),
)
SUITES = {suite.name: suite for suite in _SUITES}
