"""Sum up what a race measured besides time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from tilewright.commands.bench.cases import CollectiveCase
from tilewright.commands.bench.environment import Environment
from tilewright.commands.bench.fp8 import MEMORY_BOUND
from tilewright.commands.bench.lone_rank import fused_plan
from tilewright.commands.bench.models.cases import ModelCase
from tilewright.commands.bench.projection import Projection, project, was_reported
from tilewright.commands.bench.results import Figure, Row, Summary, families


def overall_figures(rows: Sequence[Row], bandwidth_gb_s: float) -> Iterator[Figure]:
    yield from _weight_bandwidth(rows, bandwidth_gb_s)
    for family, members in families(rows).items():
        yield from _peak_memory(family, members)
        yield from _cost_of_fusing(family, members)
        if family in MEMORY_BOUND:
            yield from _bandwidth(family, members, bandwidth_gb_s)


def projections(rows: Sequence[Row], environment: Environment) -> Iterator[Projection]:
    for row in rows:
        if isinstance(row.case, CollectiveCase) and was_reported(row.case) and "ours" in row.ratios:
            tile = fused_plan(row.case, torch.device("cuda")).tile
            assert tile
            fused_us, gemm_us = row.timings["ours"].us, row.timings["torch"].us
            yield project(row.case, fused_us, gemm_us, tile, environment.sms, environment.bandwidth_gb_s)


def _cost_of_fusing(family: str, rows: Sequence[Row]) -> Iterator[Figure]:
    """By K, since the sum costs the same however long the product takes."""
    by_depth: dict[int, list[tuple[float, str]]] = {}
    for row in rows:
        if isinstance(row.case, CollectiveCase) and "ours" in row.ratios:
            by_depth.setdefault(row.case.k, []).append((1 / row.ratios["ours"], str(row.case)))
    for k, ratios in by_depth.items():
        worst, case = max(ratios)
        name = f"{family}, K = {k}: time, ours over torch.mm"
        yield Figure(name, worst, "x", f"the highest, at {case}; lower is better")


def _weight_bandwidth(rows: Sequence[Row], bandwidth_gb_s: float) -> Iterator[Figure]:
    rates = [(row.timings["ours"].weight_gb_s, str(row.case)) for row in rows if "ours" in row.timings]
    yield from _shares("weights read", rates, bandwidth_gb_s)


def _bandwidth(family: str, rows: Sequence[Row], bandwidth_gb_s: float) -> Iterator[Figure]:
    timed = [(row.case, row.timings.get("ours")) for row in rows if not isinstance(row.case, ModelCase)]
    rates = [(case.bytes_moved / ours.us / 1e3, str(case)) for case, ours in timed if ours]
    yield from _shares(f"{family}: bandwidth", rates, bandwidth_gb_s)


def _shares(name: str, rates: Sequence[tuple[float | None, str]], bandwidth_gb_s: float) -> Iterator[Figure]:
    if shares := [(100 * rate / bandwidth_gb_s, case) for rate, case in rates if rate is not None]:
        summary = Summary.of(shares)
        share = f"of the card's {bandwidth_gb_s:.0f} GB/s"
        yield Figure(f"{name}: geomean", summary.geomean, "%", f"{share}, over {summary.cases} cases")
        yield Figure(f"{name}: worst", summary.worst, "%", f"{share}, at {summary.worst_case}")


def _peak_memory(family: str, rows: Sequence[Row]) -> Iterator[Figure]:
    ratios = []
    for row in rows:
        peaks = {each.role: each.peak_bytes for each in row.timings.values() if each.peak_bytes}
        if "ours" in peaks and "baseline" in peaks:
            ratios.append((peaks["ours"] / peaks["baseline"], str(row.case)))
    if ratios:
        worst, case = max(ratios)
        yield Figure(f"{family}: peak memory, ours over torch", worst, "x", f"the highest, at {case}; lower is better")
