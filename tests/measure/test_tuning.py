"""The tuner: its space, its trials, its search, and `tw.tune`."""

import contextlib
import csv
import itertools
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import tuning_doubles as doubles
from mock_cuda import LEAD_IN, MockCuda
from targets import Target
from tuning_doubles import H100, InlineWorker, PaperWorker, UnrulyWorkload

import tilewright as tw
from tilewright.commands.cli import main, problems, tune
from tilewright.measure import timing
from tilewright.measure.baselines import suits_grouped_mm
from tilewright.measure.workload import Workload
from tilewright.ops import programs
from tilewright.planning import choice, planner
from tilewright.planning.devices import CATALOG
from tilewright.planning.space import Space
from tilewright.planning.work import at_capacity
from tilewright.runtime import workers
from tilewright.shapes import Shape, read_shapes
from tilewright.spec.plan import Tile
from tilewright.storage import store
from tilewright.tuning import api, search, trials
from tilewright.tuning import worker as tuning_worker
from tilewright.tuning.ranking import Time
from tilewright.tuning.worker import CannotRace, TuningWorker

pytestmark = pytest.mark.usefixtures("records_folder")

CPU, MID = torch.device("cpu"), Shape(0, 1100, 4096, 4096)


def space_of(shape, device=H100):
    product = Workload(shape)
    return Space(at_capacity(product.problem_on(device)), device, product.request_on(device))


def random_shapes(count):
    generator = random.Random(0)
    for _ in range(count):
        pick = generator.choice
        m, n, k = (pick((1, 8, 8, 64)) * round(2 ** generator.uniform(0, 9)) for _ in range(3))
        shape = Shape(0, m, 2 * n, k, pick(("bf16", "bf16", "tf32")), activation=pick((None, None, "swiglu")))
        yield shape._replace(sms=pick((None, None, 7, 100)), batch_invariant=pick((False, False, True)))


def test_the_planners_shortcut_finds_the_cheapest_of_all_its_candidates():
    for shape, device in zip(random_shapes(300), itertools.cycle(CATALOG.values())):
        space = space_of(shape, device)
        space = space._replace(request=space.request._replace(backend=planner.kernel_backend(*space[:3])))
        cheapest = min(planner.candidates(*space), key=lambda each: each.rank)
        assert planner.choose(*space) == planner.to_plan(cheapest, space.problem), shape


def test_every_plan_of_the_space_keeps_to_the_call_and_is_pinned_as_it_is():
    schedules = itertools.cycle(("auto", "auto", "stream_k", "dynamic", "2x3x1"))
    for shape, schedule, groups in zip(random_shapes(20), schedules, itertools.cycle((None, None, 4))):
        space = space_of(shape._replace(schedule=schedule, groups=groups))
        openings = space.openings(exhaustive=False)
        assert openings[0] == planner.choose(
            *space._replace(request=space.request._replace(backend=openings[0].backend))
        )
        for plan in (*openings, *space.variations(openings[-1])):
            assert plan.ctas <= (shape.sms or H100.sms)
            assert planner.adopted(*space[:3], plan) == plan, shape


def test_the_space_spans_every_choice_and_the_model_prunes_it():
    space = space_of(Shape(0, 256, 4096, 4096))
    pruned, whole = space.openings(exhaustive=False), space.openings(exhaustive=True)
    assert set(pruned) < set(whole) and len(whole) > 4 * len(pruned)
    assert {(plan.tile.m, plan.warps) for plan in whole if not (plan.swapped or plan.ping_pong)} == {
        (64, 4),
        (128, 4),
        (128, 8),
        (192, 12),
        (256, 8),
    }
    assert {plan.tile.m for plan in whole if plan.ping_pong} == {64, 128}
    varied = space.variations(pruned[0])
    assert {plan.schedule for plan in varied} == {"data_parallel", "dynamic", "split_k", "stream_k", "grid"}
    for choice_ in ("ctas", "splits", "band", "stages", "multicast", "in_order"):
        assert len({getattr(plan, choice_) for plan in varied}) > 1, choice_
    assert not any(plan.compiler_options for plan in varied)

    amd = space_of(MID, CATALOG["mi300x"])
    options = {name for plan in amd.variations(amd.menu()[0]) for name, _ in plan.compiler_options}
    assert options == {"waves_per_eu", "kpack", "matrix_instr_nonkdim"}


def test_the_tuner_tries_copying_straddling_rows():
    assert any(plan.repack for plan in space_of(Shape(0, 512, 1024, 3096)).openings(exhaustive=True))


def test_the_search_reaches_a_plan_that_the_model_knows_nothing_of():
    def time_of(plan):
        return 100 / (1 + (plan.tile == (256, 128, 64))) / (1 + (plan.band == 2) / 4) / (1 + (plan.stages == 2) / 8)

    found = search.search(PaperWorker(time_of), Workload(MID), search.EXHAUSTIVE)
    best = found.plans[0]
    assert (best.tile, best.band, best.stages, best.source) == ((256, 128, 64), 2, 2, "tuned")
    assert [plan.measured_us for plan in found.plans] == sorted(plan.measured_us for plan in found.plans)
    assert space_of(MID).menu()[0] in found.plans


def test_a_plan_that_fails_only_in_the_finals_cannot_win():
    favourite, seen = space_of(MID).menu()[1], []

    def time_of(plan):
        seen.append(plan)
        if plan == favourite and seen.count(plan) > 2:
            raise RuntimeError("its result is wrong")
        return 1.0 if plan == favourite else 2.0

    found = search.search(PaperWorker(time_of), Workload(MID))
    assert favourite not in found.plans and found.failures == {favourite: "its result is wrong"}


@pytest.mark.parametrize(
    ("changes", "winner"),
    [({}, "torch"), ({"sms": 64}, "hopper"), ({"batch_invariant": True}, "hopper"), ({"groups": 4}, "hopper")],
)
def test_torch_is_always_timed_and_wins_only_where_it_may(changes, winner):
    paper, product = PaperWorker(torch_us=0.5), Workload(MID._replace(**changes))
    found = search.search(paper, product)
    assert found.finals.baseline_time.us == 0.5 and bool(found.notes) == (winner != "torch")
    assert search.keep(found, paper)
    assert choice.choose(found.problem, H100, found.request).backend == winner


def test_noise_is_told_from_the_spread_of_the_rounds():
    steady, shaky = Time.of([10.0, 10.01, 9.99] * 3), Time.of([10.3, 9.5, 11.2] * 3)
    assert shaky.us == 10.3 and shaky.is_within_noise_of(steady)
    assert Time(10.09).is_within_noise_of(steady) and not Time(10.3).is_within_noise_of(steady)


def test_plans_that_are_wrong_or_crash_or_hang_cost_only_themselves():
    bands = (doubles.WRONG, doubles.CRASHES, doubles.FINE, doubles.UNWRITTEN, doubles.HANGS, doubles.RAISES)
    plans = {band: tw.Plan("triton", Tile(16, 64, 64), "data_parallel", 1, band=band) for band in bands}
    with TuningWorker(CPU, timeout_s=3) as judge:
        outcome = judge.race(UnrulyWorkload(Shape(0, 40, 16, 8)), list(plans.values()), trials.QUICK)
        worker = judge._worker._process.pid
        with pytest.raises(CannotRace, match="allocate"):
            endless = replace(plans[doubles.FINE], predicted_us=1e18)
            judge.race(Workload(Shape(0, 2**30, 2**28, 2**28)), [endless], trials.QUICK)
    assert list(outcome.times) == [plans[doubles.FINE]] and outcome.baseline == "torch.mm" and outcome.baseline_time
    reasons = {plan.band: reason for plan, reason in outcome.failures.items()}
    assert "float64 gives" in reasons[doubles.WRONG] and "never written" in reasons[doubles.UNWRITTEN]
    assert reasons[doubles.RAISES] == "MemoryError: no room" and "hung" in reasons[doubles.HANGS]
    assert reasons[doubles.CRASHES] == "it crashed (Killed): last words"
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_a_pools_workers_serve_the_next_batch_and_outlive_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 1)
    with contextlib.closing(workers.Pool()) as pool:
        batches = [[(tmp_path, name) for name in names] for names in (["crash", "first"], ["second"])]
        faults = [dict(pool.run_each(doubles.sign, batch, timeout_s=60)) for batch in batches]
    assert faults == [{0: "it crashed (Killed)", 1: None}, {0: None}]
    (worker,) = {int((tmp_path / name).read_text()) for name in ("first", "second")}
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_one_pause_of_the_host_does_not_drop_a_plan(monkeypatch):
    monkeypatch.setattr(timing, "elapsed_us", lambda run: run())
    paused_once = iter([900.0, 12.0])
    calls = {0: lambda _: 10.0, 1: lambda _: next(paused_once), 2: lambda _: 900.0}
    assert list(trials._without_outclassed(calls, None)) == [0, 1]


@pytest.mark.parametrize(
    ("pass_name", "layout", "takes_any_size"),
    [
        ("forward", "row-col", True),
        ("forward", "col-col", False),
        ("wgrad", "col-row", True),
        ("wgrad", "row-row", False),
        ("wgrad", "col-col", False),
    ],
)
def test_torchs_grouped_product_gets_no_group_that_would_break_it(pass_name, layout, takes_any_size):
    shape = Shape(0, 64, 32, 32, layout=layout, groups=2, pass_name=pass_name)
    products = Workload(shape, (24, 40)), Workload(shape, (25, 39))
    assert [suits_grouped_mm(each, each.operands("meta")) for each in products] == [True, takes_any_size]


def test_a_sampled_check_looks_into_every_tile():
    product = Workload(Shape(0, 1500, 8, 8, bias=True, residual=True))
    tensors = product.operands("cpu")
    for start in range(0, 1500, 64):
        product.run(tensors)
        product.check(tensors, sampled=True)
        tensors.out[start : start + 64, 3] += 1
        with pytest.raises(AssertionError):
            product.check(tensors, sampled=True)


def test_a_race_on_a_gpu_gives_each_call_its_own_time(monkeypatch):
    cuda = MockCuda(monkeypatch)
    cuda.lead_in_us, spins = 2.0, []
    monkeypatch.setattr(torch.cuda, "_sleep", spins.append)
    calls = {0: lambda each: cuda.launch(each, 5.0), 1: lambda each: cuda.launch(each, 400.0)}
    times = trials._time_in_turns(calls, ["first", "second"], {0: 4.0, 1: 500.0}, trials.QUICK, on_gpu=True)
    assert times == {0: pytest.approx([7.0] * 3, rel=0.02), 1: pytest.approx([402.0] * 3, rel=0.02)}
    assert all({name for name, _ in replay} == {LEAD_IN, "first", "second"} for replay in cuda.replays)
    assert len(spins) == 4


@pytest.fixture
def simulated(monkeypatch):
    """`tw.tune` on the simulator. Each plan runs and is checked, and is the faster the more stages it has."""
    pytest.importorskip("triton"), pytest.importorskip("greenlet")
    from simulator import simulated_hopper

    def elapsed_us(run):
        plan = getattr(run.func, "keywords", run.keywords).get("schedule")
        return 100 / plan.stages if plan and plan.tile else 1000.0

    monkeypatch.setattr(timing, "elapsed_on_host_us", elapsed_us)
    monkeypatch.setattr(tuning_worker, "Worker", InlineWorker)
    with simulated_hopper(sms=4) as card, mock.patch.object(tuning_worker, "device_of", lambda place: card):
        tuning_worker.close_idle_worker()
        yield Target("hopper", "cpu")
        tuning_worker.close_idle_worker()


@contextlib.contextmanager
def plans_run():
    with mock.patch.object(programs, "program_for", wraps=programs.program_for) as spy:
        ran = []
        yield ran
        ran += [call.args[1] for call in spy.call_args_list]


def test_the_winner_takes_effect_at_once_in_every_thread(simulated):
    a, b = simulated.operands(20, 64, 72)
    options = {"bias": simulated.randn(64), "activation": "relu"}
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(simulated.check, a, b, **options).result()
        tw.tune(a, b, save=False, backend="hopper", **options)
        assert not store.paths()
        ranked = tw.tune(a, b, top=3, backend="hopper", **options)
        with plans_run() as ran:
            other_thread.submit(simulated.check, a, b, **options).result()
    assert len(ranked) == 3 and ran == ranked[:1] and ran[0].source == "tuned"
    assert ranked[0].measured_us == 100 / ranked[0].stages and "times the speed of torch.addmm" in str(ranked[0])
    with store.ignored():
        assert tw.explain(a, b, backend="hopper", **options) != ranked[0]
    with plans_run() as ran:
        simulated.check(a, b, schedule=tw.Plan.from_dict(ranked[2].to_dict()), **options)
    assert ran == ranked[2:]


def test_a_call_that_names_a_backend_can_pin_every_plan_that_it_gets(simulated, monkeypatch):
    paper, (a, b) = PaperWorker(torch_us=0.01), simulated.operands(20, 64, 72)
    monkeypatch.setattr(TuningWorker, "race", lambda self, *arguments: paper.race(*arguments))
    assert tw.tune(a, b, save=False)[0].backend == "torch"
    assert [plan.backend for plan in tw.tune(a, b, top=2, save=False, backend="hopper")] == ["hopper"] * 2


def test_a_grouped_call_is_tuned_on_its_own_sizes(simulated):
    a, b = simulated.grouped_operands("rows", 3, 20, 32, 64)
    with mock.patch.object(search, "search", wraps=search.search) as spy:
        (best,) = tw.tune(a, b, offs=[5, 5, 18], top=1, backend="hopper", schedule="dynamic")
    assert spy.call_args.args[1].sizes == (5, 0, 13)
    with plans_run() as ran:
        simulated.check_grouped(a, b, sizes=[1, 9, 10], schedule="dynamic")
    assert ran == [best]


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"top": 0}, ValueError, "top=0"),
        ({"top": 1.5}, TypeError, "top=1.5"),
        ({"save": "no"}, TypeError, "save='no'"),
        ({"a": torch.ones(4, 8, device="meta")}, ValueError, "meta"),
        ({"a": torch.ones(0, 8)}, ValueError, "nothing to tune"),
        ({"a": torch.ones(4, 9)}, ValueError, "K sizes"),
        ({"a": None}, TypeError, "a"),
        ({"schedule": tw.Plan("torch", None, "auto", 0)}, ValueError, "leaves nothing to tune"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_starts(monkeypatch, changes, error, words):
    monkeypatch.delattr(api, "shared_worker")
    with pytest.raises(error, match=words):
        tw.tune(**{"a": torch.ones(4, 8), "b": torch.ones(8, 4)} | changes)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """`tilewright tune` on a paper H100."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(problems, "place_for_timing", lambda *_: CPU)
    monkeypatch.setattr(tune, "TuningWorker", lambda *_: run.worker)
    environment = tune.measure_environment(on_gpu=False)
    monkeypatch.setattr(tune, "measure_environment", lambda on_gpu: environment)

    def run(line):
        with pytest.raises(SystemExit) as ending:
            main(["tune", *line.split()])
        return ending.value.code, "".join(capsys.readouterr())

    run.worker = PaperWorker()
    return run


def test_lists_multiply_and_every_problem_gets_a_record(command):
    status, printed = command("64x64x64 --m 128,256 --n 512 --global-k 1024 --dtype fp16 --bias --no-bias --top 2")
    tuned = {product.shape for product, _ in command.worker.raced}
    sizes = ((64, 64, 64), (128, 512, 1024), (256, 512, 1024))
    assert tuned == {Shape(0, *each, "fp16", bias=bias) for each in sizes for bias in (False, True)}
    assert status == 0 and "6 records saved" in printed and len(store.paths()) == 6


def test_the_reports_agree_and_are_shape_files(command, tmp_path):
    broken = space_of(MID).menu()[1]

    def time_of(plan):
        if plan == broken:
            raise RuntimeError("=HYPERLINK() [bold]")
        return 50.0 if plan.band == 2 else 50.2 if plan.band == 4 else 100.0

    command.worker = PaperWorker(time_of)
    status, printed = command("1100x4096x4096 --top 4 --no-save --json out.json --csv out.csv")
    assert status == 1 and "~2" in printed and "(untuned)" in printed and "=HYPERLINK() [bold]" in printed
    assert not store.paths()

    (found,) = json.loads((tmp_path / "out.json").read_text())["shapes"]
    first = found["ranked"][0]
    assert (first["us"], first["speedup"], first["tflops"]) == (50, 20, pytest.approx(2 * 1100 * 4096**2 / 50e6, 1e-4))
    assert [each["within_noise"] for each in found["ranked"]] == [
        each["rank"] > 1 and each["us"] < 51 for each in found["ranked"]
    ]
    *rows, failure = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [json.loads(row["plan"]) for row in rows] == [each["plan"] for each in found["ranked"]]
    assert [row["untuned"] for row in rows] == ["false"] * 4 + ["true"]
    assert failure["failure"] == "'=HYPERLINK() [bold]"
    for name in ("out.json", "out.csv"):
        assert {shape._replace(line=0) for shape in read_shapes(tmp_path / name)} == {MID}


def test_rankings_say_their_method_and_give_the_rate_of_the_call_alone(command, tmp_path):
    command.worker = PaperWorker(lambda plan: 40.0, torch_us=90.0, lead_in_us=10.0)
    printed = command("1100x4096x4096 --json out.json --csv out.csv")[1]
    (found,) = json.loads((tmp_path / "out.json").read_text())["shapes"]
    first, row = found["ranked"][0], next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert (first["us"], first["speedup"], first["tflops"]) == (50, 2, pytest.approx(2 * 1100 * 4096**2 / 40e6, 1e-4))
    assert (found["method"], found["lead_in_us"]) == (row["method"], float(row["lead_in_us"]))
    assert (found["method"], found["lead_in_us"]) == ("after a torch kernel", 10) and "kernel of 10.0 us" in printed
    assert Workload(MID).explain(H100).measured_us == 40


def test_the_worker_passes_on_the_lead_in_that_its_race_measured():
    found = trials.Trials({0: [7.0, 8.0, 9.0], trials.BASELINE: [6.0]}, {}, "torch.mm", lead_in_us=2.0)
    plan = space_of(MID).menu()[0]
    with tuning_worker.TuningWorker(CPU) as worker, mock.patch.object(worker._worker, "run", return_value=found):
        outcome = worker.race(Workload(MID), [plan], trials.QUICK)
    assert (outcome.times[plan].us, outcome.times[plan].alone_us, outcome.baseline_time.alone_us) == (8, 6, 4)


def test_where_torch_wins_the_best_of_ours_is_reported_too(command, tmp_path):
    command.worker = PaperWorker(torch_us=0.5)
    command("4096x4096x4096 --activation none --backend hopper --top 1 --json out.json")
    (found,) = json.loads((tmp_path / "out.json").read_text())["shapes"]
    product = Workload(Shape(0, 4096, 4096, 4096, backend="hopper"))
    assert [each["plan"] for each in found["ranked"][:2]] == [{"backend": "torch"}, product.explain(H100).to_dict()]


@pytest.mark.parametrize("ranked", [0, 1])
@pytest.mark.parametrize("stop", [KeyboardInterrupt(), tune.CannotRace("no room")], ids=repr)
def test_only_a_complete_run_replaces_older_rankings(command, tmp_path, ranked, stop):
    def rows_in(name):
        return {shape.m for shape in read_shapes(tmp_path / name)}

    def race(product, *arguments, **options):
        if product.shape.m == 32:
            raise stop
        return PaperWorker().race(product, *arguments, **options)

    command("8x64x64 --json out.json --csv out.csv")
    command.worker.race = race
    status, printed = command(f"{'16x64x64' * ranked} 32x64x64 --json out.json --csv out.csv")
    assert status != 0 and rows_in("out.json") == rows_in("out.csv") == {8}
    if ranked:
        partial = json.loads((tmp_path / "out.json.partial").read_text())
        assert "out.json.partial" in printed and partial["shapes"][0]["m"] == 16
    assert command("24x64x64 --json out.json --csv out.csv")[0] == 0
    assert rows_in("out.json") == rows_in("out.csv") == {24}


def test_a_record_that_cannot_be_saved_stops_the_command_and_keeps_its_ranking(command, records_folder, tmp_path):
    records_folder.parent.write_text("a file, as root may write to any folder")
    with pytest.warns(store.RecordWarning):
        status, printed = command("8x64x64 16x64x64 --json out.json")
    assert status == 2 and "could not be saved" in printed
    assert [shape.m for shape in read_shapes(tmp_path / "out.json")] == [8]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "nothing to tune"),
        ("--m 8 --n 8", "--k is missing"),
        ("--m 8 --n 8 --k 8 --global-k 8", "drop one"),
        ("--m 4,096 --n 8 --k 8", "digits alone"),
        ("--m 8,,9 --n 8 --k 8", "empty value"),
        ("8x8x8 --dtype bf16,int3", "--dtype 'int3' is unknown"),
        ("8x8x8 8x7x8 --activation swiglu", "n 7 is odd"),
        ("8x8x8 --schedule split_k --batch-invariant", "batch_invariant"),
        ("8x8x8 --collective all_gather", "torchrun"),
        ("8x8x8 --top 0", "--top 0"),
        ("8x8x8 --json same --csv same", "overwrite"),
        ("8x8x8 --json absent/out.json", "cannot be written"),
        ("8x8x8 --batch 0", "--batch '0'"),
    ],
)
def test_a_bad_command_is_refused_before_anything_is_timed(command, line, words):
    status, printed = command(line)
    assert (status, command.worker.raced) == (2, []) and words in printed


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [MID, Shape(0, 17, 1031, 2050, bias=True), Shape(0, 900, 512, 1024, groups=8)], ids=str
)
def test_tuning_on_a_gpu(shape):
    product = Workload(shape)
    tensors = product.operands("cuda")
    arguments = {"bias": tensors.bias, "offs": tensors.bounds}
    with mock.patch("warnings.warn", side_effect=AssertionError):
        ranked = tw.tune(tensors.a, tensors.b, **arguments)
    assert tw.explain(tensors.a, tensors.b, **arguments) == ranked[0]
    for plan in ranked:
        tensors.out.fill_(torch.nan)
        product.run(tensors, schedule=plan)
        product.check(tensors)
    tuning_worker.close_idle_worker()


@pytest.mark.gpu
def test_a_gpu_outlives_a_stuck_kernel_and_a_broken_context():
    usual = tw.explain(*Workload(MID).operands("cuda")[:2], backend="triton")
    plans = [replace(usual, band=band) for band in (doubles.STICKS, doubles.BREAKS, doubles.FINE)]
    with TuningWorker(torch.device("cuda", 0), timeout_s=15) as judge:
        outcome = judge.race(UnrulyWorkload(MID), plans, trials.QUICK)
    assert list(outcome.times) == plans[2:]
    assert "hung" in outcome.failures[plans[0]] and "assert" in outcome.failures[plans[1]]
