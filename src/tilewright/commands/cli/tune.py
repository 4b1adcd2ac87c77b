"""`tilewright tune`: rank each problem's plans, and keep the winners."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch.distributed as dist
import typer
from rich.console import Console

from tilewright.commands import terminal
from tilewright.commands.bench.cases import COLLECTIVES
from tilewright.commands.bench.environment import measure_environment
from tilewright.commands.bench.report import lead_in_note
from tilewright.commands.cli import arguments, node, problems
from tilewright.commands.cli.arguments import CommandError, number_option
from tilewright.commands.cli.records import check_records_were_saved
from tilewright.commands.table import Table
from tilewright.measure.workload import Workload
from tilewright.planning import planner
from tilewright.shapes import Shape, read_shapes
from tilewright.spec.plan import counted
from tilewright.spec.problem import BACKENDS
from tilewright.storage import store
from tilewright.storage.files import RunOutput
from tilewright.tuning import collectives, search
from tilewright.tuning.ranking import CSV_FILE, JSON_FILE, Failure, Ranking, as_csv, as_json
from tilewright.tuning.worker import TIMEOUT_S, CannotRace, TuningWorker
from tilewright.tuning.world import Seat

_STORING_SHARE = 0.02
"""The files are rewritten after each problem, for as long as that takes less than this share of the time."""


def _list(description: str, *names: str) -> Any:
    return typer.Option(*names, help=description, metavar="A,B")


def _flag(name: str, description: str) -> Any:
    return typer.Option(name, help=description)


def _file(description: str) -> Any:
    return typer.Option(metavar="FILE", help=description)


class _Settings(NamedTuple):
    top: int
    exhaustive: bool
    save: bool
    timeout_s: float
    path: Path | None
    json: Path | None
    csv: Path | None


def tune(
    targets: Annotated[list[str] | None, typer.Argument(metavar="MxNxK", help="An MxK matrix times a KxN one.")] = None,
    shapes: Annotated[Path | None, problems.SHAPES_OPTION] = None,
    m: Annotated[str | None, _list("With --n and --k: every combination of these sizes.", "--m")] = None,
    n: Annotated[str | None, _list("Columns.", "--n")] = None,
    k: Annotated[str | None, _list("Depths. Under torchrun, those of one rank.", "--k")] = None,
    global_k: Annotated[str | None, _list("In place of --k: depths to divide by the world size.")] = None,
    dtype: Annotated[str | None, _list(f"{arguments.ANY_DTYPE_HELP} By default bf16, or fp16 for collectives.")] = None,
    b_dtype: Annotated[str | None, _list(arguments.WEIGHT_HELP)] = None,
    scale_a: Annotated[str | None, _list(arguments.SCALE_HELP.format("a"))] = None,
    scale_b: Annotated[str | None, _list(arguments.SCALE_HELP.format("b"))] = None,
    fast_accum: Annotated[bool, _flag("--fast-accum", arguments.FAST_ACCUM_HELP)] = False,
    layout: Annotated[str | None, _list(arguments.LAYOUT_HELP)] = None,
    bias: Annotated[bool, _flag("--bias", "Add a bias.")] = False,
    no_bias: Annotated[bool, _flag("--no-bias", "Add none. With --bias too, tune both.")] = False,
    activation: Annotated[str | None, _list("Such as gelu or swiglu.")] = None,
    batch: Annotated[str | None, _list("How many such products.")] = None,
    groups: Annotated[str | None, _list("Share the M rows among so many groups, each with an NxK weight.")] = None,
    pass_name: Annotated[str | None, _list("With --groups: forward, dgrad, wgrad.", "--pass")] = None,
    collective: Annotated[str | None, _list(f"Under torchrun: {', '.join(COLLECTIVES)}. By default all.")] = None,
    sms: Annotated[str | None, _list("Budgets of SMs.")] = None,
    schedule: Annotated[str | None, _list(f"For the calls that name it: {arguments.SCHEDULE_HELP}")] = None,
    backend: Annotated[str | None, typer.Option(help=f"For the calls that name it: {', '.join(BACKENDS)}.")] = None,
    batch_invariant: Annotated[bool, _flag("--batch-invariant", "For calls with batch_invariant=True.")] = False,
    top: Annotated[int, number_option("How many plans to report.")] = 5,
    exhaustive: Annotated[bool, _flag("--exhaustive", "Time every tile, however slow the model thinks it.")] = False,
    no_save: Annotated[bool, _flag("--no-save", "Only report: keep no record.")] = False,
    timeout: Annotated[int, number_option("Seconds after which a plan counts as hung.")] = int(TIMEOUT_S),
    json: Annotated[Path | None, _file("Store the rankings as JSON.")] = None,
    csv: Annotated[Path | None, _file("Store the rankings as CSV.")] = None,
) -> None:
    """Time each problem's plans, and keep the fastest.

    Each plan is checked against float64 first. Later calls, also in other processes, take the winner. Options that
    take a list multiply the problems, and replace a file's fields.

    For collectives, start it as `torchrun --nproc-per-node GPUS -m -- tilewright tune ...`. Without the `--`,
    torchrun takes --m and --n for its own.
    """
    texts = {"dtype": dtype, "layout": layout, "activation": activation, "batch": batch, "groups": groups}
    texts |= {"pass": pass_name, "collective": collective, "sms": sms, "schedule": schedule}
    lists = problems.parse_lists(texts | {"b_dtype": b_dtype, "scale_a": scale_a, "scale_b": scale_b})
    lists |= {"pass_name": lists.pop("pass")} if "pass" in lists else {}
    lists |= {"bias": [False] * no_bias + [True] * bias} if bias or no_bias else {}
    lists |= {"batch_invariant": [True]} if batch_invariant else {}
    lists |= {"fast_accum": [True]} if fast_accum else {}
    lists |= {} if backend is None else {"backend": [arguments.one_of("--backend", backend, BACKENDS)]}
    counts = (
        arguments.at_least("--top", top, 1),
        exhaustive,
        not no_save,
        arguments.in_range("--timeout", timeout, 1, 10**6),
    )
    settings = _Settings(*counts, shapes, json, csv)

    seat = node.take_seat() if _is_under_torchrun() else None
    given = [Shape(0, case.m, case.n, case.k) for case in map(arguments.parse_shape, targets or ())]
    given += _product_of_sizes(m, n, k, global_k, seat.ranks if seat else 1)
    given += read_shapes(shapes, terminal.note) if shapes else []
    if not given:
        raise CommandError("nothing to tune; pass MxNxK, --shapes FILE, or --m, --n and --k")
    listed = list(problems.checked(problems.combined(given, lists), shapes))
    passed = _tune_here(listed, settings) if seat is None else _tune_on_every_rank(listed, seat, settings)
    if not passed:
        raise typer.Exit(1)


def _is_under_torchrun() -> bool:
    return dist.is_available() and (dist.is_torchelastic_launched() or os.environ.get("WORLD_SIZE", "1") != "1")


def _product_of_sizes(m: str | None, n: str | None, k: str | None, global_k: str | None, ranks: int) -> list[Shape]:
    if k is not None and global_k is not None:
        raise CommandError(f"--k {k!r} and --global-k {global_k!r} both give the depth; drop one of them")
    texts = {"--m": m, "--n": n, **({"--k": k} if global_k is None else {"--global-k": global_k})}
    if missing := [option for option, text in texts.items() if text is None]:
        if len(missing) < len(texts):
            raise CommandError(f"{missing[0]} is missing; pass --m, --n and --k together")
        return []
    lists = {option[-1]: problems.parse_list(option, option[-1], text or "") for option, text in texts.items()}
    if global_k is not None:
        if uneven := [depth for depth in lists["k"] if depth % ranks]:
            raise CommandError(f"--global-k {uneven[0]} does not divide among {ranks} ranks; pass a multiple, or --k")
        lists["k"] = [depth // ranks for depth in lists["k"]]
    return list(problems.combined([Shape(0, 1, 1, 1)], lists))


def _distinct(shapes: Sequence[Shape]) -> list[Shape]:
    return list({shape._replace(line=0): shape for shape in shapes}.values())


def _tune_here(listed: Sequence[Shape], settings: _Settings) -> bool:
    local = [shape for shape in listed if not shape.is_collective]
    if not local:
        cure = "run `torchrun --nproc-per-node GPUS -m -- tilewright tune ...`"
        raise problems.refusal(listed[0], settings.path, f"a collective or a world size needs ranks; {cure}")
    _check_outputs(settings)
    with TuningWorker(problems.place_for_timing("tune"), settings.timeout_s) as worker:
        device = worker.device
        products = [Workload(problems.runnable_on(shape, device.is_gpu)) for shape in _distinct(local)]
        for product in products:
            try:
                planner.choose(product.problem_on(device), device, product.request_on(device))
            except ValueError as error:
                raise problems.refusal(product.shape, settings.path, str(error)) from None
        if left := len(listed) - len(local):
            terminal.note(f"{counted(left, 'collective')} left out; tune those under torchrun")
        with Reporter(len(products), device.is_gpu, settings.top, settings.json, settings.csv) as reporter:
            for number, product in enumerate(products, 1):
                reporter.add(_tune_one(worker, product, f"{number} of {len(products)}, {product}", settings))
    return reporter.passed


def _tune_one(worker: TuningWorker, product: Workload, title: str, settings: _Settings) -> Ranking:
    effort = search.EXHAUSTIVE if settings.exhaustive else search.PRUNED
    with terminal.status(title) as show:
        try:
            found = search.search(worker, product, effort, settings.top, show)
        except CannotRace as error:
            return Ranking(product.shape, product.flops, (), "not timed", None, 0, (Failure("all plans", str(error)),))
    return search.ranking_of(found, product, saved=settings.save and search.keep(found, worker))


def _tune_on_every_rank(listed: Sequence[Shape], seat: Seat, settings: _Settings) -> bool:
    """Tune the problems that name a collective or a world size, or all if none does."""
    chosen = [shape for shape in listed if shape.is_collective] or listed
    shapes = [
        shape._replace(collective=collective, world_size=seat.ranks)
        for shape in chosen
        for collective in ((shape.collective,) if shape.collective else COLLECTIVES)
    ]
    for shape in problems.checked(shapes, settings.path):
        if obstacle := collectives.obstacle(shape):
            raise problems.refusal(shape, settings.path, obstacle)
    problems.note_what_differs(listed, chosen, seat, "tune")
    with node.node_tuner(seat, settings.timeout_s) as tuner:
        with node.refusing_together(tuner.gather):
            if seat.rank == 0:
                _check_outputs(settings)
        shapes, is_silent = _distinct(shapes), seat.rank > 0
        with contextlib.ExitStack() as stack:
            reporter = Reporter(len(shapes), seat.on_gpu, settings.top, settings.json, settings.csv, is_silent)
            stack.enter_context(reporter)
            for shape in shapes:
                ranking = tuner.tune(shape, save=settings.save, exhaustive=settings.exhaustive)
                with node.refusing_together(tuner.gather):
                    reporter.add(ranking)
            # torchrun ends all ranks once one has failed, and rank 0 must have had its say.
            with node.refusing_together(tuner.gather):
                stack.close()
    return reporter.passed


def _check_outputs(settings: _Settings) -> None:
    arguments.check_apart({"--json": settings.json, "--csv": settings.csv}, {"--shapes": settings.path})
    arguments.check_apart({"--csv": settings.csv}, {"--json": settings.json})
    arguments.check_writable("--json", settings.json, JSON_FILE)
    arguments.check_writable("--csv", settings.csv, CSV_FILE)


class Reporter:
    """Prints and stores the rankings of `count` problems as they come."""

    def __init__(
        self, count: int, on_gpu: bool, top: int, json: Path | None, csv: Path | None, is_silent: bool = False
    ) -> None:
        self._count, self._top, self._is_silent = count, top, is_silent
        self._rankings: list[Ranking] = []
        self._console, self._store_after = terminal.output(), 0.0
        self._outputs = (
            RunOutput(json, lambda: as_json(self._rankings, top, asdict(self._environment)), terminal.note),
            RunOutput(csv, lambda: as_csv(self._rankings, top), terminal.note),
        )
        if not is_silent:
            self._environment = measure_environment(on_gpu)
            self._console.print(f"{self._environment}\na speedup is torch's time over the plan's")
            if not on_gpu:
                self._console.print(
                    "This is a rehearsal on the CPU: the checks count, and the times say nothing of GPUs."
                )

    def __enter__(self) -> Reporter:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_silent:
            return
        with contextlib.ExitStack() as stack:
            for output in self._outputs if self._rankings else ():
                stack.enter_context(output).save()
                output.is_complete = sum(bool(ranking.entries) for ranking in self._rankings) == self._count
        saved = sum(ranking.saved for ranking in self._rankings)
        self._console.print(f"\n{counted(saved, 'record')} saved{f' in {store.folder()}' if saved else ''}")

    @property
    def passed(self) -> bool:
        return all(ranking.entries and not ranking.failures for ranking in self._rankings)

    def add(self, ranking: Ranking) -> None:
        self._rankings.append(ranking)
        if not self._is_silent:
            print_ranking(self._console, ranking, self._top)
            if (start := time.monotonic()) >= self._store_after:
                for output in self._outputs:
                    output.save()
                self._store_after = start + (time.monotonic() - start) / _STORING_SHARE
            check_records_were_saved()


def print_ranking(console: Console, ranking: Ranking, top: int) -> None:
    torch_us = f": {ranking.baseline_time.us:.1f} us" if ranking.baseline_time else ""
    console.print(f"\n{ranking.shape}", style="bold")
    console.print(f"{counted(ranking.tried, 'candidate')}; {ranking.baseline}{torch_us}\n", soft_wrap=True)
    shown = ranking.reported(top)
    table = Table(shown)
    table.figure("rank", lambda rank: f"{'~' * ranking.is_tied(shown[rank])}{rank}")
    table.figure("us", lambda rank: shown[rank].us, ".1f")
    table.figure("TFLOP/s", lambda rank: ranking.tflops(shown[rank]), ".1f")
    table.figure("speedup", lambda rank: ranking.speedup(shown[rank]), ".2f")
    table.text("plan", lambda rank: f"{shown[rank].plan}{' (untuned)' * shown[rank].is_untuned}")
    table.print(console)
    notes = ["~ is within noise of the fastest"] * any(map(ranking.is_tied, shown.values()))
    notes += [lead_in_note(ranking.lead_in_us)] * bool(ranking.lead_in_us)
    for note in (*notes, *ranking.notes):
        console.print(note, soft_wrap=True)
    for name, reason in ranking.failures:
        terminal.print_failure(console, f"SKIPPED {name}: {reason}")
