"""`tilewright bench`: race tilewright against torch."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tilewright.commands import terminal
from tilewright.commands.bench.cases import LAYOUTS, Case
from tilewright.commands.bench.drawn_cases import RANDOM_SIZES
from tilewright.commands.bench.environment import gpu_backends, measure_environment
from tilewright.commands.bench.node import experts
from tilewright.commands.bench.node import suite as node_suite
from tilewright.commands.bench.node.suite import default_backend
from tilewright.commands.bench.peers import importable
from tilewright.commands.bench.report import overall_figures, print_suite, projections
from tilewright.commands.bench.results import RESULTS_FILE, Report, SuiteResult
from tilewright.commands.bench.runner import (
    compile_suites,
    for_card,
    run_suite,
    step_count,
    with_peers,
    with_tuned_plans,
)
from tilewright.commands.bench.suites import (
    SUITES,
    ModelRace,
    Race,
    Suite,
    Survey,
    drawn_suites,
    random_suite,
    shapes_suite,
)
from tilewright.commands.charts import plot_of
from tilewright.commands.cli import arguments, node, problems
from tilewright.commands.cli.arguments import CommandError, number_option
from tilewright.measure.results import AFTER_TORCH
from tilewright.shapes import Shape, read_shapes
from tilewright.spec.problem import BACKENDS
from tilewright.storage import store
from tilewright.storage.files import RunOutput

_SUITE_NAMES = ", ".join([*SUITES, node_suite.NAME])


def bench(
    targets: Annotated[
        list[str] | None, typer.Argument(metavar="SUITE|MxNxK", help=f"Shapes, or suites: {_SUITE_NAMES}.")
    ] = None,
    shapes: Annotated[Path | None, problems.SHAPES_OPTION] = None,
    backend: Annotated[
        str | None,
        typer.Option(help=f"Ours: {', '.join(BACKENDS)}. By default hopper on Hopper, and triton elsewhere."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help=f"{arguments.DTYPE_HELP} By default bf16, or fp16 for collectives.")
    ] = None,
    layout: Annotated[
        str | None, typer.Option(help=f"{arguments.LAYOUT_HELP} For dense suites; by default each case's own.")
    ] = None,
    seed: Annotated[int, number_option("For the random suites, short-k and fp32: which shapes they draw.")] = 0,
    count: Annotated[int, number_option("For the suite random: how many shapes.")] = 100,
    multiple_of: Annotated[int, number_option("For the suite random: round sizes up to multiples of this.")] = 1,
    only: Annotated[
        str | None,
        typer.Option(metavar="REGEX", help="Race only the cases in whose 'FAMILY: TITLE LABEL' it is found."),
    ] = None,
    sustained: Annotated[
        bool, typer.Option("--sustained", help="Also time torch and ours for 3 s of calls with no pause, twice.")
    ] = False,
    peers: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Also race other libraries: a file of glue, or a folder like benchmarks/peers."
        ),
    ] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Store the results, after every case.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the ratios: .png, .svg or .pdf.")] = None,
) -> None:
    """Race tilewright against torch on this GPU.

    Every result is first checked against float64. Times are medians of interleaved CUDA graph replays over
    rotating operands, and include a small torch kernel before each call. A speedup is the baseline's time over ours.

    The suite `models` needs transformers, whose stock models it checks and times ours against, eagerly.

    Start the suite `collective` as `torchrun --nproc-per-node GPUS -m tilewright bench collective [MxNxK ...]`.
    It times eager calls, and runs on CPUs too. `bench collective moe` times only its expert layer.
    """
    if not targets and shapes is None:
        raise CommandError("nothing to race; pass a SUITE, a shape or --shapes FILE (see `tilewright bench --help`)")
    changes: dict[str, Any] = {}
    if dtype is not None:
        changes["dtype"] = arguments.select_dtype(dtype)
    if layout is not None:
        changes["layout"] = arguments.one_of("--layout", layout, LAYOUTS)
    if backend is not None:
        arguments.one_of("--backend", backend, BACKENDS)
    listed = [] if shapes is None else list(read_shapes(shapes, terminal.note))  # a bad row comes before any timing
    arguments.check_apart({"--json": json, "--plot": plot}, {"--shapes": shapes})
    targets = targets or ([node_suite.NAME] if all(shape.is_collective for shape in listed) else [])
    if node_suite.NAME in targets:
        if sustained or peers or only:
            option = "--sustained" if sustained else "--peers" if peers else "--only"
            raise CommandError(f"{option} cannot time the suite {node_suite.NAME!r}; drop it")
        with store.ignored():
            _bench_on_every_rank(targets, shapes, listed, changes, backend, json, plot)
        return
    suites, cases = _select_targets(targets, [_random_suite(seed, count, multiple_of), *drawn_suites(seed)])
    if shapes is not None:
        suites += problems.suites_of(shapes, listed, cases, changes | ({"dtype": dtype} if dtype else {}))
    elif cases:
        suites.append(shapes_suite(cases))
    if only is not None:
        suites = _matching(suites, only)
    if sustained and not any(isinstance(suite, Race) for suite in suites):
        raise CommandError(f"--sustained cannot time the suite {suites[0].name!r}, which races no shapes; drop it")
    glue = [] if peers is None else _glue_files(peers, suites)
    arguments.check_writable("--json", json, RESULTS_FILE)
    if plot is not None:
        _check_plot(plot, json, suites)
    if any(isinstance(suite, ModelRace) for suite in suites):
        _check_transformers()
    suites = [_with_changes(suite, changes, sustained) for suite in suites]
    run_and_report(suites, select_backend(backend), json, plot, glue)


def select_backend(backend: str | None) -> str:
    if not torch.cuda.is_available():
        raise CommandError("bench times kernels on a GPU, and torch finds none; demo, explain and selftest need no GPU")
    available = gpu_backends()
    if not available:
        raise CommandError("bench needs Triton, which is not installed; install the one that your torch was built with")
    if backend == "hopper" and backend not in available:
        raise CommandError(f"--backend 'hopper' cannot run on {torch.cuda.get_device_name()}; use triton")
    return backend or available[0]


def run_and_report(
    suites: Sequence[Suite], backend: str, json: Path | None = None, plot: Path | None = None, glue: Sequence[Path] = ()
) -> None:
    console, peers = terminal.output(), importable(glue, terminal.note)
    report = Report(measure_environment(), backend)
    report.environment.versions.update({peer.name: peer.version for peer in peers})
    suites = [with_peers(with_tuned_plans(for_card(each, report.environment.sms), backend), peers) for each in suites]
    console.print(f"{report.environment}\nours is backend={backend!r}; a speedup is the baseline's time over ours")
    with terminal.progress_bar("compiling kernels", None), store.ignored():
        compile_suites(suites, backend)
    with RunOutput(json, report.as_json, terminal.note) as output:
        for suite in suites:
            with store.ignored():
                result = _run_with_progress(suite, report, output.save)
            print_suite(console, result, report.environment.bandwidth_gb_s)
            if not result.complete:
                break
        output.is_complete = report.is_complete
    if plot is not None and any(suite.rows for suite in report.suites):
        with RunOutput(plot, lambda: plot_of(report, plot), terminal.note) as output:
            output.save()
            output.is_complete = report.is_complete
    if not report.passed:
        raise typer.Exit(1)


def _bench_on_every_rank(
    targets: Sequence[str],
    path: Path | None,
    listed: Sequence[Shape],
    changes: dict[str, Any],
    backend: str | None,
    json: Path | None,
    plot: Path | None,
) -> None:
    others = [target for target in dict.fromkeys(targets) if target not in (node_suite.NAME, node_suite.EXPERTS)]
    if named := [target for target in others if not target[:1].isdigit()]:
        raise CommandError(
            f"suite {named[0]!r} cannot run with {node_suite.NAME!r}, which takes shapes or moe; drop it"
        )
    if plot is not None:
        raise CommandError(f"--plot cannot draw the suite {node_suite.NAME!r}; use --json")
    shapes, seat = [arguments.parse_shape(target) for target in others], node.take_seat()
    is_whole = not shapes and path is None and node_suite.EXPERTS not in targets
    cases = node_suite.cases_for(seat, shapes) if shapes or is_whole else []
    layers = experts.cases_for(seat) if is_whole or node_suite.EXPERTS in targets else []
    if path is not None:
        cases += problems.collective_cases_of(path, listed, seat)
    if backend not in (None, "auto", "torch"):
        select_backend(backend)
    node.run_and_report(seat, [*_changed_cases(cases, changes), *layers], backend or default_backend(seat), json)


def _run_with_progress(suite: Suite, report: Report, save: Callable[[], None]) -> SuiteResult:
    result = SuiteResult(suite.name, suite.description)
    if isinstance(suite, Race):
        result.family_descriptions.update(suite.family_descriptions)
        result.method = AFTER_TORCH
    report.suites.append(result)
    with terminal.progress_bar(suite.name, step_count(suite)) as advance:

        def after_step() -> None:
            save()
            advance()

        run_suite(suite, report.backend, result, after_step)
    result.figures += overall_figures(result.rows, report.environment.bandwidth_gb_s)
    result.projections += projections(result.rows, report.environment)
    save()
    return result


def _random_suite(seed: int, count: int, multiple_of: int) -> Race:
    arguments.in_range("--multiple-of", multiple_of, 1, RANDOM_SIZES[1])
    return random_suite(seed, arguments.at_least("--count", count, 1), multiple_of)


def _select_targets(targets: Sequence[str], seeded: Sequence[Race]) -> tuple[list[Suite], list[Case]]:
    """Each named suite once, and each shape."""
    known = SUITES | {suite.name: suite for suite in seeded}
    suites, cases = [], []
    for target in dict.fromkeys(targets):
        if target in known:
            suites.append(known[target])
        elif target[:1].isdigit():
            cases.append(arguments.parse_shape(target))
        else:
            raise CommandError(f"suite {target!r} is unknown; use one of {_SUITE_NAMES}, or a shape as MxNxK")
    return suites, cases


def _matching(suites: Sequence[Suite], pattern: str) -> list[Suite]:
    """The suites that have cases which `--only` names, with those cases alone."""
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise CommandError(f"--only {pattern!r} is no regular expression ({error}); escape its punctuation") from None

    def words(case: Any) -> str:
        return f"{case.family}: {case.title} {case}"

    races: list[Any] = [suite for suite in suites if not isinstance(suite, Survey)]
    if len(races) < len(suites):
        raise CommandError(f"--only {pattern!r} cannot divide `host` or `startup`, which have no cases; run them apart")
    cut = [suite._replace(cases=tuple(case for case in suite.cases if search(words(case)))) for suite in races]
    if not any(suite.cases for suite in cut):
        example = f"; a case reads like {words(races[0].cases[0])!r}" if races and races[0].cases else ""
        raise CommandError(f"--only {pattern!r} matches no case{example}")
    return [suite for suite in cut if suite.cases]


def _with_changes(suite: Suite, changes: dict[str, Any], sustained: bool) -> Suite:
    if not isinstance(suite, Race):
        return suite
    return suite._replace(cases=_changed_cases(suite.cases, changes), sustained=sustained)


def _changed_cases(cases: Sequence[Any], changes: dict[str, Any]) -> tuple[Any, ...]:
    """The cases with the options applied. Those that differed only in their layout become one."""
    changed = tuple(_changed(case, changes) for case in cases)
    return tuple(dict.fromkeys(changed)) if "layout" in changes else changed


def _changed(case: Any, changes: dict[str, Any]) -> Any:
    """The case with those options that it has a field for. A grouped case's layout is set by its pass."""
    return replace(case, **{field.name: changes[field.name] for field in fields(case) if field.name in changes})


def _glue_files(path: Path, suites: Sequence[Suite]) -> list[Path]:
    named = f"--peers {str(path)!r}"
    found = sorted(path.glob("[!_]*.py")) if path.is_dir() else [path] * (path.suffix == ".py" and path.is_file())
    if not found:
        raise CommandError(f"{named} is no Python file, nor a folder of them; name the repository's benchmarks/peers")
    if not any(isinstance(suite, Race) and suite.admits_peers for suite in suites):
        raise CommandError(f"{named} cannot join the suite {suites[0].name!r}; drop it")
    return found


def _check_transformers() -> None:
    try:
        importlib.import_module("tilewright.compat.transformers")
    except ImportError as error:
        raise CommandError(f"suite 'models' cannot run: {error}") from None


def _check_plot(plot: Path, json: Path | None, suites: Sequence[Suite]) -> None:
    named = f"--plot {str(plot)!r}"
    arguments.check_plot(plot)
    if all(isinstance(suite, Survey) for suite in suites):
        raise CommandError(f"{named} would be empty, as these suites race no shapes; add one that does, or drop it")
    if json is not None and json.resolve() == plot.resolve():
        raise CommandError(f"{named} is the --json file too; give each its own")
