"""Sum up what a race measured besides time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.bench.results import Figure, Row, Summary, families


def overall_figures(rows: Sequence[Row], bandwidth_gb_s: float) -> Iterator[Figure]:
    yield from _weight_bandwidth(rows, bandwidth_gb_s)
    for family, members in families(rows).items():
        yield from _peak_memory(family, members)


def _weight_bandwidth(rows: Sequence[Row], bandwidth_gb_s: float) -> Iterator[Figure]:
    rates = [(row.timings["ours"].weight_gb_s, str(row.case)) for row in rows if "ours" in row.timings]
    if shares := [(100 * rate / bandwidth_gb_s, case) for rate, case in rates if rate is not None]:
        summary = Summary.of(shares)
        share = f"of the card's {bandwidth_gb_s:.0f} GB/s"
        yield Figure("weights read: geomean", summary.geomean, "%", f"{share}, over {summary.cases} cases")
        yield Figure("weights read: worst", summary.worst, "%", f"{share}, at {summary.worst_case}")


def _peak_memory(family: str, rows: Sequence[Row]) -> Iterator[Figure]:
    ratios = []
    for row in rows:
        peaks = {each.role: each.peak_bytes for each in row.timings.values() if each.peak_bytes}
        if "ours" in peaks and "baseline" in peaks:
            ratios.append((peaks["ours"] / peaks["baseline"], str(row.case)))
    if ratios:
        worst, case = max(ratios)
        yield Figure(f"{family}: peak memory, ours over torch", worst, "x", f"the highest, at {case}; lower is better")
