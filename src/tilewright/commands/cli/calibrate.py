"""`tilewright calibrate`: refit the cost model to a card's sweeps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tilewright.commands import terminal
from tilewright.commands.cli.arguments import CommandError
from tilewright.commands.cli.records import check_records_were_saved
from tilewright.commands.sweep.fit import fit
from tilewright.commands.sweep.judge import judge
from tilewright.commands.sweep.results import read_results
from tilewright.commands.sweep.samples import Sample, drawn_evenly, samples_of
from tilewright.commands.sweep.summary import ratio_table
from tilewright.planning import calibration
from tilewright.planning.coefficients import BUILT_IN
from tilewright.spec.problem import Device
from tilewright.storage.record import staleness_of

FEWEST_FITTED, FEWEST_HELD_OUT = 40, 10
_MOST_SHAPES = 2500
_CURE = "run `tilewright sweep --random 1000 --plans menu` on that card"


def calibrate(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Results of `sweep --plans menu` on one card.")],
    no_save: Annotated[bool, typer.Option("--no-save", help="Only report: keep no record.")] = False,
) -> None:
    """Refit the cost model to the card of some sweeps. Needs no GPU.

    One shape in five is held out. The fit is kept only if it does better on those than the model in use.
    """
    card, samples = _read(files, will_save=not no_save)
    fitted, held_out = ([each for each in samples if each.is_held_out == side] for side in (False, True))
    if len(fitted) < FEWEST_FITTED or len(held_out) < FEWEST_HELD_OUT:
        fault = f"too few distinct dense shapes ({len(samples)}) have timings of several plans and over 8 bits"
        raise CommandError(f"{fault}; {_CURE}")
    with terminal.status("fitting") as show:
        steps = itertools.count(1)
        model = fit(fitted, lambda: show(f"step {next(steps)}"))

    in_use = calibration.model_for(card)
    old_name = "built-in" if in_use is BUILT_IN else "saved"
    verdicts = {old_name: judge(held_out, in_use), "refitted": judge(held_out, model)}
    console, name = terminal.output(), terminal.printable(card.name)
    console.print(f"{name}: fitted to {len(fitted)} shapes, and judged on {len(held_out)} others\n")
    ratios = {f"{kind}: chosen plan's speed over the best timed": each.choice for kind, each in verdicts.items()}
    ratio_table(ratios).print(console)
    console.print(
        "median error of a prediction: " + ", ".join(f"{kind} {each.error:.1%}" for kind, each in verdicts.items())
    )
    if not verdicts["refitted"].improves_on(verdicts[old_name]):
        console.print(f"The fit is no better, so the {old_name} model stays.")
    elif not no_save:
        calibration.save(card, model, len(fitted))
        check_records_were_saved()
        console.print(f"Saved. Untuned calls on {name} now use it.")


def _read(paths: Sequence[Path], will_save: bool) -> tuple[Device, list[Sample]]:
    sweeps = [(path, *read_results(path)) for path in paths]
    card = sweeps[0][1].card
    for path, header, _ in sweeps:
        if not header.is_measured:
            raise CommandError(f"{str(path)!r} has predictions and no timings; {_CURE}")
        if header.card != card:
            raise CommandError(f"{str(path)!r} is of {header.card.name!r}, not {card.name!r}; fit one card at a time")
        if will_save and (staleness := staleness_of(header.versions)):
            cure = "sweep again, or calibrate where that release is installed, or add --no-save"
            raise CommandError(terminal.printable(f"{str(path)!r} is stale: {staleness}; {cure}"))
    return card, drawn_evenly(samples_of(itertools.chain(*(rows for _, _, rows in sweeps)), card), _MOST_SHAPES)
