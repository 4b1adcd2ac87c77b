"""Print how ratios are spread over many shapes."""

from __future__ import annotations

from rich.console import Console

from tilewright.commands.cli.tables import Column, print_columns
from tilewright.commands.sweep.summary import PERCENTILES, Ratios

BOUNDS = (0.9, 0.95)


def print_ratios(console: Console, named: dict[str, Ratios]) -> None:
    if present := {name: ratios for name, ratios in named.items() if ratios.values}:
        all_ratios = present.values()
        overall = [
            Column("shapes", [f"{len(each.values):,}" for each in all_ratios]),
            Column("geomean", [f"{each.geomean:.3f}" for each in all_ratios]),
            *(
                Column(f"above\n{bound:.2f}", [f"{each.share_above(bound):.1%}" for each in all_ratios])
                for bound in BOUNDS
            ),
        ]
        by_percentile = zip(PERCENTILES, *(each.percentiles for each in all_ratios), strict=True)
        spread = [Column(f"p{percent}", [f"{value:.2f}" for value in values]) for percent, *values in by_percentile]
        print_columns(console, Column("ratio", list(present), numeric=False), overall, spread)
