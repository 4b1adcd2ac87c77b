"""`tilewright sweep`: race the untuned plan against torch on many shapes."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
import typer

from tilewright.commands import terminal
from tilewright.commands.bench.drawn_cases import RANDOM_SIZES
from tilewright.commands.cli import arguments, problems
from tilewright.commands.cli.arguments import CommandError, card_named, number_option
from tilewright.commands.sweep import rows
from tilewright.commands.sweep.results import EncodedRow, Journal, SweepHeader
from tilewright.commands.sweep.rows import Source, file_source, predicted_lines, random_source
from tilewright.planning import tuned
from tilewright.planning.coefficients import Model
from tilewright.planning.devices import CATALOG
from tilewright.shapes import Shape
from tilewright.shapes.files import MAX_ROWS
from tilewright.tuning.worker import TIMEOUT_S, CannotRace, TuningWorker

_BATCH = 1000
_LONGEST_WAIT = timedelta(days=20)
"""How long a rank waits for the others to finish. The system counts it in milliseconds, in 31 bits."""
_KERNEL_BACKENDS = ("hopper", "triton")


def sweep(
    shapes: Annotated[Path | None, problems.SHAPES_OPTION] = None,
    random: Annotated[
        int | None, number_option("Draw so many shapes, each size log-uniform in {} to {}.".format(*RANDOM_SIZES))
    ] = None,
    seed: Annotated[int, number_option("With --random: which shapes it draws.")] = 0,
    multiple_of: Annotated[int, number_option("With --random: round sizes up to multiples of this.")] = 1,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The results. If it exists, its sweep is continued.")
    ] = Path("sweep.jsonl"),
    dtype: Annotated[str | None, typer.Option(help=f"{arguments.ANY_DTYPE_HELP} By default bf16.")] = None,
    b_dtype: Annotated[str | None, typer.Option(help=arguments.WEIGHT_HELP)] = None,
    scale_a: Annotated[str | None, typer.Option(help=arguments.SCALE_HELP.format("a"))] = None,
    scale_b: Annotated[str | None, typer.Option(help=arguments.SCALE_HELP.format("b"))] = None,
    fast_accum: Annotated[bool, typer.Option("--fast-accum", help=arguments.FAST_ACCUM_HELP)] = False,
    layout: Annotated[str | None, typer.Option(help=arguments.LAYOUT_HELP)] = None,
    backend: Annotated[str | None, typer.Option(help="Ours: hopper or triton. By default what auto would use.")] = None,
    plans: Annotated[
        str,
        typer.Option(help="one: the untuned plan. menu: its rivals too, for `calibrate`. exhaustive: a whole search."),
    ] = "one",
    model_only: Annotated[bool, typer.Option("--model-only", help="Only plan and predict. Needs no GPU.")] = False,
    device: Annotated[str | None, typer.Option(help=f"With --model-only: {', '.join(CATALOG)}.")] = None,
    timeout: Annotated[int, number_option("Seconds after which a plan counts as hung.")] = int(TIMEOUT_S),
) -> None:
    """Time the untuned plan and torch on many shapes.

    Each row is stored as it comes, and the same command continues after a kill. Under torchrun each GPU takes a share.
    `tilewright report FILE` sums it up.
    """
    arguments.one_of("--plans", plans, rows.PLANS)
    arguments.in_range("--timeout", timeout, 1, 10**6)
    if model_only and plans != "one":
        raise CommandError(f"--plans {plans!r} needs timings, and --model-only takes none; drop one of them")
    if device is not None and not model_only:
        raise CommandError(f"--device {device!r} names a card to predict for; add --model-only, or drop it")
    changes = problems.parse_values(
        {"dtype": dtype, "b_dtype": b_dtype, "layout": layout, "scale_a": scale_a, "scale_b": scale_b}
    )
    changes |= {"fast_accum": True} if fast_accum else {}
    changes |= {} if backend is None else {"backend": arguments.one_of("--backend", backend, _KERNEL_BACKENDS)}
    source = _source(shapes, random, seed, multiple_of)

    def listed() -> Iterator[Shape]:
        return problems.checked((problems.changed(shape, changes) for shape in source.shapes()), shapes)

    total = sum(1 for _ in listed())  # a bad row comes before any work
    arguments.check_apart({"--out": out}, {"--shapes": shapes})
    rank, local_rank = _from_torchrun("RANK", "LOCAL_RANK", default=0)
    ranks, local_ranks = _from_torchrun("WORLD_SIZE", "LOCAL_WORLD_SIZE", default=1)
    with contextlib.ExitStack() as stack:
        if model_only:
            worker, card = None, card_named(device, say_if_assumed=rank == 0)
        else:
            worker = stack.enter_context(TuningWorker(_own_place(local_rank, local_ranks), timeout))
            card = worker.device
        if backend == "hopper" and not card.is_hopper:
            raise CommandError(f"--backend 'hopper' needs an sm_90 GPU such as an H100, not {card.name}; use triton")
        model = tuned.model_for(card)
        settings = source.identity | {"changes": changes, "plans": plans, "model_only": model_only}
        journal = Journal(out, SweepHeader.new(card, model, settings))
        mine = itertools.islice(enumerate(listed()), rank, None, ranks)
        waiting = ((place, problems.runnable_on(shape, card.is_gpu)) for place, shape in mine if place not in journal)
        with terminal.Meter("shapes", total, journal.count_below(total), is_silent=rank > 0) as meter:
            batches = iter(lambda: list(itertools.islice(waiting, _BATCH)), [])
            if worker is None:
                finished = predicted_lines(batches, card, model, local_ranks)
            else:
                finished = _measured_lines(batches, worker, model, plans, meter)
            for lines in finished:
                journal.append(lines)
                meter.update(lambda: journal.count_below(total))
    if ranks > 1 and dist.is_available() and dist.is_torchelastic_launched():
        # torchrun ends all ranks once one fails, so one on each host gives the status, after all have finished.
        _announce_end(rank, ranks, awaits_all=local_rank == 0)
        if local_rank > 0:
            return
        journal.append(())
    if rank == 0:
        others = ", and the rest are other ranks' shares" if journal.count_below(total) < total else ""
        print(f"{journal.count_below(total)} of {total} shapes are in {out}{others}; {meter.rate}")
    if failed := journal.failures_below(total):
        cure = "delete a row to have it run again"
        print(f"{failed} had a failure, which `tilewright report {out}` shows; {cure}", file=sys.stderr)
        raise typer.Exit(1)


def _announce_end(rank: int, ranks: int, awaits_all: bool) -> None:
    """Tell torchrun's store that this rank has finished. That needs no link between the ranks themselves."""
    store, _, _ = next(dist.rendezvous("env://", timeout=_LONGEST_WAIT))
    keys = [f"tilewright/sweep/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{each}" for each in range(ranks)]
    store.add(keys[rank], 1)
    if awaits_all:
        store.wait(keys)


def _source(path: Path | None, count: int | None, seed: int, multiple_of: int) -> Source:
    if (path is None) == (count is None):
        raise CommandError("pass either --shapes FILE or --random N (see `tilewright sweep --help`)")
    if path is None:
        count = arguments.in_range("--random", count or 0, 1, MAX_ROWS)
        return random_source(count, seed, arguments.in_range("--multiple-of", multiple_of, 1, RANDOM_SIZES[1]))
    if seed != 0 or multiple_of != 1:
        option = f"--seed {seed}" if seed else f"--multiple-of {multiple_of}"
        raise CommandError(f"{option} is for --random, and --shapes takes the file as it is; drop it")
    return file_source(path, terminal.note)


def _from_torchrun(*variables: str, default: int) -> list[int]:
    return [int(os.environ.get(name, default)) for name in variables]


def _own_place(local_rank: int, local_ranks: int) -> torch.device:
    if torch.cuda.is_available() and (gpus := torch.cuda.device_count()) < local_ranks:
        raise CommandError(f"{local_ranks} ranks need a GPU each, and torch finds {gpus}; start fewer")
    return problems.place_for_timing("sweep", local_rank, "add --model-only, or ")


def _measured_lines(
    batches: Iterable[Sequence[rows.Numbered]], worker: TuningWorker, model: Model, plans: str, meter: terminal.Meter
) -> Iterator[list[EncodedRow]]:
    try:
        for batch in batches:
            yield from ([EncodedRow.of(row)] for row in rows.measured(batch, worker, model, plans, meter.show_step))
    except CannotRace as error:
        raise CommandError(
            f"nothing can be timed on {worker.place}: {error}; the same command continues once that is mended"
        ) from None
