"""Print the `collective` suite."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from rich.console import Console

from tilewright.commands.bench.node.results import (
    AUTO,
    COLLECTIVE,
    FUSED_WAY,
    GEMM,
    NO_LINK,
    PAIR,
    PIPELINED,
    TORCH_FUSED,
    NodeResult,
    NodeRow,
)
from tilewright.commands.cli.tables import Column, case_column, print_columns, print_failures, print_figures


def print_node_suite(console: Console, suite: NodeResult) -> None:
    console.print(f"\n{suite.name}: {suite.description}\n", style="bold")
    rows = [row for row in suite.rows if isinstance(row, NodeRow) and row.timings]
    if rows:
        print_columns(console, case_column([row.case for row in rows]), *_columns(rows))
    if limits := [f"{row.case}: {row.limit}" for row in rows if row.limit]:
        console.print("\n".join(limits), end="\n\n", soft_wrap=True)
    if obstacles := _obstacles(rows):
        console.print("\n".join(obstacles), end="\n\n", soft_wrap=True)
    print_figures(console, suite.figures)
    if suite.caveat:
        console.print(suite.caveat, style="bold")
    print_failures(console, suite)


def _columns(rows: Sequence[NodeRow]) -> list[list[Column]]:
    """Without those that would be empty."""

    def column(header: str, cell: Callable[[NodeRow], str | None], numeric: bool = True) -> Column:
        return Column(header, [cell(row) or "" for row in rows], numeric)

    def time(header: str, name: str) -> Column:
        return column(f"{header}\nus", lambda row: f"{row.timings[name].us:.1f}" if name in row.timings else None)

    groups = (
        [
            time("GEMM\nalone", GEMM),
            time("collective\nalone", COLLECTIVE),
            column("link\nGB/s", lambda row: None if row.link_gb_s is None else f"{row.link_gb_s:.3g}"),
            time("plain\npair", PAIR),
        ],
        [
            time("auto, no\nrecord", AUTO),
            column("time,\nauto\n/pair", lambda row: f"{1 / row.ratios[AUTO]:.3f}" if AUTO in row.ratios else None),
            time("pipelined", PIPELINED),
            time("fused", FUSED_WAY),
        ],
        [
            time("fused,\nno link", NO_LINK),
            time("torch\nfused", TORCH_FUSED),
            column("transfer\nhidden", lambda row: None if row.hidden_share is None else f"{row.hidden_share:.0%}"),
            column("tune would keep", lambda row: row.kept, numeric=False),
        ],
    )
    return [[each for each in group if any(each.cells)] for group in groups]


def _obstacles(rows: Sequence[NodeRow]) -> list[str]:
    counts = Counter(obstacle for row in rows for obstacle in row.obstacles.items())
    return [f"{name} cannot run in {count} of {len(rows)} cases: {reason}" for (name, reason), count in counts.items()]
