"""Sum up a benchmark's results, and print them as tables that fit the terminal."""

from __future__ import annotations

import functools
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from rich.console import Console

from tilewright.commands.bench import projection
from tilewright.commands.bench.cases import AnyCase, CollectiveCase
from tilewright.commands.bench.environment import Environment
from tilewright.commands.bench.fp8 import MEMORY_BOUND
from tilewright.commands.bench.lone_rank import fused_plan
from tilewright.commands.bench.models.cases import ModelCase
from tilewright.commands.bench.moe import MoeCase
from tilewright.commands.bench.projection import Projection, project, was_reported
from tilewright.commands.bench.results import (
    ALL_PARTS,
    AUTO,
    COLLECTIVE,
    FUSED_WAY,
    GEMM,
    NO_LINK,
    OVER_PEER,
    PAIR,
    PIPELINED,
    TORCH_FUSED,
    Figure,
    NodeResult,
    NodeRow,
    Row,
    SuiteResult,
    Summary,
    families,
    fastest_peers,
    summarise,
)
from tilewright.commands.table import Table
from tilewright.commands.terminal import print_failure
from tilewright.measure.results import Measurement

# With fewer operations for each byte moved, a product is limited by memory on any recent card.
_MEMORY_BOUND_FLOPS_PER_BYTE = 100

Item = TypeVar("Item")


def case_table(items: Sequence[Item], case_of: Callable[[Item], AnyCase | ModelCase]) -> Table[Item]:
    """A table whose first column names each item's case."""
    table = Table(items)
    header = "layer" if all(isinstance(case_of(item), MoeCase) for item in items) else "MxNxK"
    table.text(header, lambda item: f"{case.title}\n  {case}" if (case := case_of(item)).title else case)
    return table


def lead_in_note(us: float) -> str:
    return (
        f"Each call follows a torch kernel of {us:.1f} us. Times and speedups include it; rates and predictions do not."
    )


def print_suite(console: Console, suite: SuiteResult, bandwidth_gb_s: float) -> None:
    console.print(f"\n{suite.name}: {suite.description}\n", style="bold")
    if suite.family_descriptions:
        for family, rows in families(suite.rows).items():
            console.print(f"{family}: {suite.family_descriptions[family]}\n")
            _race_table(rows, bandwidth_gb_s).print(console)
    else:
        _race_table(suite.rows, bandwidth_gb_s).print(console)
    _figure_table(suite.figures).print(console)
    if not suite.family_descriptions:
        _print_summaries(console, suite.rows)
    for family, rows in families(suite.rows).items():
        _print_summaries(console, rows, f"{family}: ")
    if suite.projections:
        _print_projections(console, suite.projections)
    if lead_ins := [row.lead_in_us for row in suite.rows if row.lead_in_us]:
        console.print(lead_in_note(statistics.median(lead_ins)))
    if eager := [str(row.case) for row in suite.rows if row.eager]:
        which = "every case" if len(eager) == len(suite.rows) else ", ".join(eager)
        console.print(f"Timed eagerly on both sides, as one waits for the GPU and so cannot be captured: {which}")
    for failure in suite.failures:
        print_failure(console, f"FAILED {failure}")


def print_node_suite(console: Console, suite: NodeResult) -> None:
    console.print(f"\n{suite.name}: {suite.description}\n", style="bold")
    rows = [row for row in suite.rows if isinstance(row, NodeRow) and row.timings]
    _node_table(rows).print(console)
    counts = Counter(obstacle for row in rows for obstacle in row.obstacles.items())
    obstacles = [f"{name} cannot run in {count} of {len(rows)} cases: {why}" for (name, why), count in counts.items()]
    for lines in filter(None, ([f"{row.case}: {row.limit}" for row in rows if row.limit], obstacles)):
        console.print("\n".join(lines), end="\n\n", soft_wrap=True)
    _figure_table(suite.figures).print(console)
    if suite.caveat:
        console.print(suite.caveat, style="bold")
    for failure in suite.failures:
        print_failure(console, f"FAILED {failure}")


def _race_table(rows: Sequence[Row], bandwidth_gb_s: float) -> Table[Row]:
    if all(isinstance(row.case, ModelCase) for row in rows):
        return _model_table(rows)
    table = case_table(rows, lambda row: row.case)
    sides = _names_of(rows, "baseline", "ours", "peer")

    def for_each_side(header: str, value: Callable[[Measurement], float | None], spec: str) -> None:
        for name in sides:
            table.figure(header.format(name), _of(name, lambda each: value(each) or None), spec)

    for name in (*_names_of(rows, "baseline"), "ours"):
        # Not every case has every baseline.
        missing = "failed" if any(row.errors for row in rows) else ""
        table.figure(f"{name}\nus", _of(name, lambda each: each.us), ".1f", missing=missing)
    if all(isinstance(row.case, CollectiveCase) for row in rows):
        table.figure("time, ours\n/torch", lambda row: row.cost, ".3f")
    else:
        _add_ratios(table, rows)
    if any(each.weight_gb_s for row in rows for each in row.timings.values()):
        for_each_side("{}\nweights\nread", lambda each: (each.weight_gb_s or 0) / bandwidth_gb_s, ".0%")
    elif all(_is_memory_bound(row.case) for row in rows):
        table.figure("share of\nbandwidth", lambda row: row.gb_s and row.gb_s / bandwidth_gb_s, ".0%")
    else:
        table.figure("ours\nTFLOP/s", lambda row: row.tflops, ".0f")
    table.figure("share of\nfloor", lambda row: row.share_of_floor, ".0%")
    table.allow_break()
    if len(libraries := _libraries(rows)) > 1:
        for library in libraries:
            table.figure(f"speedup\nover\n{library}", functools.partial(_speedup_over, library), ".2f")
        table.allow_break()
    table.text("fastest\npeer", lambda row: row.fastest_peer)
    table.figure("peer\nus", lambda row: row.fastest_peer and row.timings[row.fastest_peer].us, ".1f")
    for name in OVER_PEER:
        _add_ratio(table, rows, name)
    table.allow_break()
    for_each_side("sustained\n{}\nus", lambda each: each.sustained_us, ".1f")
    _add_ratios(table, rows, is_sustained=True)
    table.allow_break()
    for_each_side("{}\npeak\nMiB", lambda each: (each.peak_bytes or 0) / 2**20, ".1f")
    table.allow_break()
    table.figure("predicted\nus", _of("ours", lambda each: each.predicted_us), ".1f")
    table.text("what ran", _what_ran)
    return table


def _model_table(rows: Sequence[Row]) -> Table[Row]:
    table = Table(rows)
    table.text("model", lambda row: str(row.case).replace(": ", "\n  "))
    for name in ("stock", "ours"):
        table.figure(f"{name}\nms", _of(name, lambda each: each.us / 1e3), ".2f", missing="failed")
    _add_ratios(table, rows)
    table.allow_break()
    table.text("what ran", lambda row: "\n".join(f"{name}: {each.plan}" for name, each in row.timings.items()))
    return table


def _node_table(rows: Sequence[NodeRow]) -> Table[NodeRow]:
    table = case_table(rows, lambda row: row.case)

    def time(header: str, name: str) -> None:
        table.figure(f"{header}\nus", _of(name, lambda each: each.us), ".1f")

    time("GEMM\nalone", GEMM)
    time("collective\nalone", COLLECTIVE)
    table.figure("link\nGB/s", lambda row: row.link_gb_s, ".3g")
    time("plain\npair", PAIR)
    table.allow_break()
    time("auto, no\nrecord", AUTO)
    table.figure("time,\nauto\n/pair", lambda row: row.cost, ".3f")
    time("pipelined", PIPELINED)
    time("fused", FUSED_WAY)
    table.allow_break()
    time("fused,\nno link", NO_LINK)
    time("torch\nfused", TORCH_FUSED)
    table.figure("transfer\nhidden", lambda row: row.hidden_share, ".0%")
    table.text("tune would keep", lambda row: row.kept)
    return table


def _figure_table(figures: Sequence[Figure]) -> Table[Figure]:
    table = Table(figures)
    table.text("figure", lambda each: each.name)
    table.figure("value", lambda each: f"{round(each.value, 2):g} {each.unit}")
    table.text("how", lambda each: each.detail)
    return table


def _print_projections(console: Console, rows: Sequence[Projection]) -> None:
    console.print(f"\n{projection.LABEL}\n", style="bold")
    table, rates = Table(rows), projection.LINK_RATES_GB_S

    def time_at(rate: int) -> None:
        table.figure(f"projected\n{rate} GB/s\nus", lambda row: row.projected_us[rate], ".0f")

    table.text("MxNxK", lambda row: row.case)
    for rate in rates:
        time_at(rate)
    table.allow_break()
    table.figure("Flux\nreported\nus", lambda row: row.reported_flux_us, ".0f")
    table.figure("GEMM + NCCL\nestimated\nus", lambda row: row.estimated_pair_us, ".0f")
    table.allow_break()
    table.figure(f"projected\nspeedup at\n{rates[-1]} GB/s", lambda row: row.projected_speedup, ".2f")
    table.figure("projected\nbreak-even\nGB/s", lambda row: row.projected_break_even_gb_s or None, ".0f", "none")
    table.print(console)
    console.print(
        f"Flux's times are from {projection.FLUX_SOURCE}. GEMM + NCCL is torch.mm here plus NCCL's times from "
        f"{projection.NCCL_SOURCE}. Both reports are of 8 H100s. Speedup and break-even are against GEMM + NCCL."
    )


def _print_summaries(console: Console, rows: Sequence[Row], prefix: str = "") -> None:
    for pace, paced_rows in (("", rows), (", sustained", [row.sustained for row in rows])):
        for name, summary in summarise(paced_rows).items():
            timed = f" over {summary.cases} of {len(rows)} cases" if summary.cases < len(rows) else ""
            peers = f" ({fastest_peers(rows)})" if name in OVER_PEER else ""
            console.print(
                f"{prefix}{' '.join(_ratio_header(rows, name))}{peers}{pace}: geomean {summary.geomean:.3f}{timed}, "
                f"worst {summary.worst:.3f} at {summary.worst_case}"
            )


def _names_of(rows: Sequence[Row], *roles: str) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name, each in row.timings.items() if each.role in roles))


def _libraries(rows: Sequence[Row]) -> list[str]:
    return sorted({library for row in rows for library in row.by_library})


def _speedup_over(library: str, row: Row) -> float | None:
    theirs, ours = row.by_library.get(library), row.timings.get("ours")
    return theirs.us / ours.us if theirs and ours else None


def _of(name: str, value: Callable[[Measurement], float | None]) -> Callable[[Row], float | None]:
    """A column's function: `value` of the named candidate, in the rows in which it was timed."""
    return lambda row: value(row.timings[name]) if name in row.timings else None


def _add_ratios(table: Table[Row], rows: Sequence[Row], is_sustained: bool = False) -> None:
    for name in dict.fromkeys(name for row in rows for name in (row.sustained if is_sustained else row).ratios):
        if name not in OVER_PEER:
            _add_ratio(table, rows, name, is_sustained)


def _add_ratio(table: Table[Row], rows: Sequence[Row], name: str, is_sustained: bool = False) -> None:
    header = "sustained\n" * is_sustained + "\n".join(_ratio_header(rows, name))
    table.figure(header, lambda row: (row.sustained if is_sustained else row).ratios.get(name), ".2f")


def _ratio_header(rows: Sequence[Row], name: str) -> tuple[str, ...]:
    if name in OVER_PEER:
        return OVER_PEER[name], "speedup", "over peer"
    role = "part" if name == ALL_PARTS else next(row.timings[name].role for row in rows if name in row.timings)
    if role == "part":
        return name, "per SM", "/whole"
    return name, "/ours" if role == "reference" else "speedup"


def _is_memory_bound(case: AnyCase | ModelCase) -> bool:
    assert not isinstance(case, ModelCase)
    return case.family in MEMORY_BOUND or case.flops < _MEMORY_BOUND_FLOPS_PER_BYTE * case.bytes_moved


def _what_ran(row: Row) -> str | None:
    """Our plan, and that of any other candidate of ours that chose differently."""
    ours = row.timings.get("ours")
    if ours is None or ours.plan is None:
        return None
    others = [f"{name}: {each.plan}" for name, each in row.timings.items() if each.plan not in (None, ours.plan)]
    return "; ".join([ours.plan, *others])


def overall_figures(rows: Sequence[Row], bandwidth_gb_s: float) -> Iterator[Figure]:
    """Sum up what a race measured besides time: bandwidth, the cost of fusing, and the figures of layers."""
    weights = [(row.timings["ours"].weight_gb_s, str(row.case)) for row in rows if "ours" in row.timings]
    yield from _shares("weights read", weights, bandwidth_gb_s)
    for family, members in families(rows).items():
        if isinstance(members[0].case, MoeCase):
            yield from _layer_figures(family, members)
        yield from _cost_of_fusing(family, members)
        if family in MEMORY_BOUND:
            yield from _shares(f"{family}: bandwidth", [(row.gb_s, str(row.case)) for row in members], bandwidth_gb_s)


def projections(rows: Sequence[Row], environment: Environment) -> Iterator[Projection]:
    for row in rows:
        if isinstance(row.case, CollectiveCase) and was_reported(row.case) and "ours" in row.ratios:
            tile = fused_plan(row.case, torch.device("cuda")).tile
            assert tile
            fused_us, gemm_us = row.timings["ours"].alone_us, row.timings["torch"].alone_us
            yield project(row.case, fused_us, gemm_us, tile, environment.sms, environment.bandwidth_gb_s)


def _cost_of_fusing(family: str, rows: Sequence[Row]) -> Iterator[Figure]:
    """The worst slowdown of a fused collective for each K, as the sum costs the same however long the product takes."""
    by_depth: dict[int, list[tuple[float, str]]] = {}
    for row in rows:
        if isinstance(row.case, CollectiveCase) and row.cost:
            by_depth.setdefault(row.case.k, []).append((row.cost, str(row.case)))
    for k, ratios in by_depth.items():
        worst, case = max(ratios)
        name = f"{family}, K = {k}: time, ours over torch.mm"
        yield Figure(name, worst, "x", f"the highest, at {case}; lower is better")


def _shares(name: str, rates: Sequence[tuple[float | None, str]], bandwidth_gb_s: float) -> Iterator[Figure]:
    if shares := [(100 * rate / bandwidth_gb_s, case) for rate, case in rates if rate is not None]:
        summary = Summary.of(shares)
        share = f"of the card's {bandwidth_gb_s:.0f} GB/s"
        yield Figure(f"{name}: geomean", summary.geomean, "%", f"{share}, over {summary.cases} cases")
        yield Figure(f"{name}: worst", summary.worst, "%", f"{share}, at {summary.worst_case}")


def _layer_figures(family: str, rows: Sequence[Row]) -> Iterator[Figure]:
    """Each library is good at one end, so ours is also set against each by itself."""

    def mean(name: str, value: Callable[[Row], float | None]) -> Iterator[Figure]:
        if values := [(found, str(row.case)) for row in rows if (found := value(row))]:
            geomean, worst, case, count = Summary.of(values)
            yield Figure(f"{family}: {name}", geomean, "x", f"geomean of {count}; worst {worst:.3f} at {case}")

    yield from mean("share of the floor", lambda row: row.share_of_floor)
    for library in _libraries(rows):
        yield from mean(f"speedup over {library}", functools.partial(_speedup_over, library))
    for name in _names_of(rows, "baseline", "peer"):
        if ratios := [(ratio, str(row.case)) for row in rows if (ratio := row.peak_over(name))]:
            worst, case = max(ratios)
            detail = f"the highest, at {case}; lower is better"
            yield Figure(f"{family}: peak memory, ours over {name}", worst, "x", detail)
