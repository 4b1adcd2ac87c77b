"""Print results as tables that fit the terminal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from tilewright.commands.bench import projection
from tilewright.commands.bench.cases import AnyCase, CollectiveCase
from tilewright.commands.bench.fp8 import MEMORY_BOUND
from tilewright.commands.bench.models.cases import ModelCase
from tilewright.commands.bench.moe import MoeCase
from tilewright.commands.bench.results import ALL_PARTS, Figure, Row, SuiteResult, Timing, families, summarise

# With fewer operations for each byte moved, a product is limited by memory on any recent card.
_MEMORY_BOUND_FLOPS_PER_BYTE = 100
_NO_LIMIT = 10_000


class Column(NamedTuple):
    header: str
    cells: Sequence[str]
    numeric: bool = True


def print_columns(console: Console, key: Column, *groups: Sequence[Column]) -> None:
    """One table if it fits, and otherwise one for each group of columns, with `key` first in each."""
    whole = _table([key, *(column for group in groups for column in group)])
    fits = console.measure(whole, options=console.options.update_width(_NO_LIMIT)).maximum <= console.width
    for table in [whole] if fits else [_table([key, *group]) for group in groups if group]:
        if console.is_terminal:
            console.print(table)
        else:  # no padding at the ends of lines
            for line in console.render_lines(table, pad=False):
                console.print("".join(segment.text for segment in line).rstrip())
        console.print()


def case_column(cases: Sequence[AnyCase | ModelCase]) -> Column:
    header = "layer" if all(isinstance(case, MoeCase) for case in cases) else "MxNxK"
    return Column(header, [f"{case.title}\n  {case}" if case.title else str(case) for case in cases], numeric=False)


def print_suite(console: Console, suite: SuiteResult, bandwidth_gb_s: float) -> None:
    console.print(f"\n{suite.name}: {suite.description}\n", style="bold")
    if suite.family_descriptions:
        for family, rows in families(suite.rows).items():
            console.print(f"{family}: {suite.family_descriptions[family]}\n")
            _print_rows(console, rows, bandwidth_gb_s)
    elif suite.rows:
        _print_rows(console, suite.rows, bandwidth_gb_s)
    print_figures(console, suite.figures)
    if not suite.family_descriptions:
        _print_summaries(console, suite.rows)
    for family, rows in families(suite.rows).items():
        _print_summaries(console, rows, f"{family}: ")
    if suite.projections:
        _print_projections(console, suite.projections)
    if eager := [str(row.case) for row in suite.rows if row.eager]:
        which = "every case" if len(eager) == len(suite.rows) else ", ".join(eager)
        console.print(f"Timed eagerly on both sides, as one waits for the GPU and so cannot be captured: {which}")
    print_failures(console, suite)


def print_figures(console: Console, figures: Sequence[Figure]) -> None:
    if figures:
        names = Column("figure", [figure.name for figure in figures], numeric=False)
        values = Column("value", [f"{round(figure.value, 2):g} {figure.unit}" for figure in figures])
        print_columns(console, names, [values, Column("how", [each.detail for each in figures], numeric=False)])


def print_failures(console: Console, suite: SuiteResult) -> None:
    for failure in suite.failures:
        console.print(f"FAILED {failure}", style="bold red", soft_wrap=True)


def _print_rows(console: Console, rows: Sequence[Row], bandwidth_gb_s: float) -> None:
    if all(isinstance(row.case, ModelCase) for row in rows):
        _print_models(console, rows)
        return
    key = case_column([row.case for row in rows])
    speeds, sustained = _speed_columns(rows, bandwidth_gb_s), _sustained_columns(rows)
    print_columns(console, key, speeds, sustained, _memory_columns(rows), _plan_columns(rows))


def _print_models(console: Console, rows: Sequence[Row]) -> None:
    key = Column("model", [str(row.case).replace(": ", "\n  ") for row in rows], numeric=False)
    times = [
        Column(
            f"{name}\nms", [f"{row.timings[name].us / 1e3:.2f}" if name in row.timings else "failed" for row in rows]
        )
        for name in ("stock", "ours")
    ]
    what_ran = ["\n".join(f"{name}: {each.plan}" for name, each in row.timings.items()) for row in rows]
    print_columns(console, key, [*times, *_ratio_columns(rows)], [Column("what ran", what_ran, numeric=False)])


def _print_projections(console: Console, rows: Sequence[projection.Projection]) -> None:
    console.print(f"\n{projection.LABEL}\n", style="bold")
    rates = projection.LINK_RATES_GB_S
    ours = [Column(f"projected\n{rate} GB/s\nus", [f"{row.projected_us[rate]:.0f}" for row in rows]) for rate in rates]
    others = [
        Column("Flux\nreported\nus", [f"{row.reported_flux_us:.0f}" for row in rows]),
        Column("GEMM + NCCL\nestimated\nus", [f"{row.estimated_pair_us:.0f}" for row in rows]),
    ]
    speedups = [f"{row.projected_speedup:.2f}" for row in rows]
    break_even = [f"{rate:.0f}" if (rate := row.projected_break_even_gb_s) else "none" for row in rows]
    verdicts = [
        Column(f"projected\nspeedup at\n{rates[-1]} GB/s", speedups),
        Column("projected\nbreak-even\nGB/s", break_even),
    ]
    print_columns(console, Column("MxNxK", [row.case for row in rows], numeric=False), ours, others, verdicts)
    console.print(
        f"Flux's times are from {projection.FLUX_SOURCE}. GEMM + NCCL is torch.mm here plus NCCL's times from "
        f"{projection.NCCL_SOURCE}. Both reports are of 8 H100s. Speedup and break-even are against GEMM + NCCL."
    )


def _print_summaries(console: Console, rows: Sequence[Row], prefix: str = "") -> None:
    for pace, paced_rows in (("", rows), (", sustained", [row.sustained for row in rows])):
        for name, summary in summarise(paced_rows).items():
            timed = f" over {summary.cases} of {len(rows)} cases" if summary.cases < len(rows) else ""
            console.print(
                f"{prefix}{' '.join(_ratio_header(rows, name))}{pace}: geomean {summary.geomean:.3f}{timed}, "
                f"worst {summary.worst:.3f} at {summary.worst_case}"
            )


def _table(columns: Sequence[Column]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column in columns:
        table.add_column(
            column.header, justify="right" if column.numeric else "left", overflow="fold", no_wrap=column.numeric
        )
    for cells in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*cells)
    return table


def _speed_columns(rows: Sequence[Row], bandwidth_gb_s: float) -> list[Column]:
    baselines = dict.fromkeys(name for row in rows for name, each in row.timings.items() if each.role == "baseline")
    times = [Column(f"{name}\nus", [_time(row, name) for row in rows]) for name in (*baselines, "ours")]
    ratios = _ratio_columns(rows)
    if all(isinstance(row.case, CollectiveCase) for row in rows):
        costs = [f"{1 / row.ratios['ours']:.3f}" if "ours" in row.ratios else "" for row in rows]
        ratios = [Column("time, ours\n/torch", costs)]
    shares = _measured_columns(
        rows, "weights\nread", lambda each: each.weight_gb_s and f"{each.weight_gb_s / bandwidth_gb_s:.0%}"
    )
    return [*times, *ratios, *(shares or [_rate_column(rows, bandwidth_gb_s)])]


def _ratio_columns(rows: Sequence[Row]) -> list[Column]:
    return [
        Column(
            "\n".join(_ratio_header(rows, name)),
            [f"{row.ratios[name]:.2f}" if name in row.ratios else "" for row in rows],
        )
        for name in dict.fromkeys(name for row in rows for name in row.ratios)
    ]


def _sustained_columns(rows: Sequence[Row]) -> list[Column]:
    times = _measured_columns(rows, "us", lambda each: each.sustained_us and f"{each.sustained_us:.1f}")
    ratios = _ratio_columns([row.sustained for row in rows])
    return [column._replace(header=f"sustained\n{column.header}") for column in (*times, *ratios)]


def _memory_columns(rows: Sequence[Row]) -> list[Column]:
    return _measured_columns(rows, "peak\nMiB", lambda each: each.peak_bytes and f"{each.peak_bytes / 2**20:.1f}")


def _measured_columns(rows: Sequence[Row], header: str, cell: Callable[[Timing], object]) -> list[Column]:
    """A column for the baseline and one for ours, if the suite measured what `cell` shows."""
    sides = ("baseline", "ours")
    names = dict.fromkeys(
        name for row in rows for name, each in row.timings.items() if each.role in sides and cell(each)
    )
    return [
        Column(f"{name}\n{header}", [str(cell(row.timings[name]) or "") if name in row.timings else "" for row in rows])
        for name in names
    ]


def _ratio_header(rows: Sequence[Row], name: str) -> tuple[str, ...]:
    role = "part" if name == ALL_PARTS else next(row.timings[name].role for row in rows if name in row.timings)
    if role == "part":
        return name, "per SM", "/whole"
    return name, "/ours" if role == "reference" else "speedup"


def _time(row: Row, name: str) -> str:
    return f"{row.timings[name].us:.1f}" if name in row.timings else "failed"


def _rate_column(rows: Sequence[Row], bandwidth_gb_s: float) -> Column:
    timed = [(row.case, row.timings.get("ours")) for row in rows if not isinstance(row.case, ModelCase)]
    if all(_is_memory_bound(case) for case, _ in timed):
        shares = [f"{case.bytes_moved / ours.us / 1e3 / bandwidth_gb_s:.0%}" if ours else "" for case, ours in timed]
        return Column("share of\nbandwidth", shares)
    return Column("ours\nTFLOP/s", [f"{case.flops / ours.us / 1e6:.0f}" if ours else "" for case, ours in timed])


def _is_memory_bound(case: AnyCase) -> bool:
    return case.family in MEMORY_BOUND or case.flops < _MEMORY_BOUND_FLOPS_PER_BYTE * case.bytes_moved


def _plan_columns(rows: Sequence[Row]) -> list[Column]:
    timings = [row.timings.get("ours") for row in rows]
    if not any(ours and ours.plan for ours in timings):
        return []
    predicted = [f"{ours.predicted_us:.1f}" if ours else "" for ours in timings]
    return [Column("predicted\nus", predicted), Column("what ran", [_what_ran(row) for row in rows], numeric=False)]


def _what_ran(row: Row) -> str:
    """Our plan, and that of any other contender of ours that chose differently."""
    ours = row.timings.get("ours")
    if ours is None:
        return ""
    others = [f"{name}: {each.plan}" for name, each in row.timings.items() if each.plan not in (None, ours.plan)]
    return "; ".join([str(ours.plan), *others])
