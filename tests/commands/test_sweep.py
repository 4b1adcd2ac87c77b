"""`sweep`, `report` and `calibrate`."""

import json
import random
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from sweep_files import HEADER, VERSION_1
from tuning_doubles import H100, PaperWorker

from tilewright.commands.bench.suites import random_suite
from tilewright.commands.cli import main, sweep
from tilewright.commands.sweep import rows as sweep_rows
from tilewright.commands.sweep.results import EncodedRow, Journal, read_results
from tilewright.commands.sweep.summary import summarise_sweep
from tilewright.measure.workload import Workload
from tilewright.planning import choice, cost, planner, tuned
from tilewright.planning.coefficients import BUILT_IN
from tilewright.planning.work import at_capacity
from tilewright.tuning.worker import CannotRace

pytestmark = pytest.mark.usefixtures("records_folder")


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """A command in an empty folder, with a paper H100 to time on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sweep, "_own_place", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(sweep, "TuningWorker", lambda *_: command.worker)

    def command(line):
        with pytest.raises(SystemExit) as ending:
            main(line.split())
        return ending.value.code, "".join(capsys.readouterr())

    command.worker = PaperWorker()
    return command


@pytest.fixture
def out(tmp_path):
    return tmp_path / "sweep.jsonl"


def positions_in(path):
    return [json.loads(line)["index"] for line in path.read_text().splitlines()[1:]]


def test_the_model_alone_gives_the_plans_that_calls_would_take(run, out, monkeypatch):
    monkeypatch.setattr(sweep, "_BATCH", 7)
    monkeypatch.setattr(sweep_rows, "usable_cores", lambda: 2)
    assert run("sweep --random 60 --seed 3 --multiple-of 4 --model-only --device h100")[0] == 0
    header, rows = read_results(out)
    rows = list(rows)
    assert [row.shape[1:4] for row in rows] == [(case.m, case.n, case.k) for case in random_suite(3, 60, 4).cases]
    for row in rows:
        product = Workload(row.shape)
        plan = product.explain(H100)
        assert (plan.backend == "torch") if row.auto_takes_torch else (plan == row.trials[0].chosen_plan)
    assert len({row.auto_takes_torch for row in rows}) == 2 and not header.is_measured and not run.worker.raced
    assert "predicted, and not measured" in run("report sweep.jsonl")[1]


@pytest.mark.parametrize("cut", [1, 2, 40, 700], ids=lambda cut: f"{cut} bytes short")
def test_a_killed_sweep_resumes_with_nothing_lost_or_repeated(run, out, cut):
    run("sweep --random 12")
    whole = out.read_bytes()
    out.write_bytes(whole[:-cut])
    kept, run.worker = len(list(read_results(out)[1])), PaperWorker()
    assert run("sweep --random 12")[0] == 0
    assert out.read_bytes() == whole and len(run.worker.raced) == 12 - kept and (kept == 12) == (cut == 1)


def test_ranks_share_a_sweep_which_any_other_count_can_continue(run, out, monkeypatch):
    for rank, ranks, count in ((2, 3, 10), (0, 3, 10), (1, 2, 14), (0, 1, 14)):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", str(ranks))
        run(f"sweep --random {count}")
    assert positions_in(out) == [2, 5, 8, 0, 3, 6, 9, 1, 7, 11, 13, 4, 10, 12] and len(run.worker.raced) == 14


def test_two_writers_of_the_same_rows_store_each_once(run, out, tmp_path):
    run("sweep --random 4")
    header, rows = read_results(out)
    lines, shared = [EncodedRow.of(row) for row in rows], tmp_path / "shared.jsonl"
    one, other = Journal(shared, header), Journal(shared, header)
    one.append(lines[:2])
    with shared.open("a") as killed:
        killed.write(lines[3].text[:30])
    other.append(lines[1:3]), one.append(lines)
    assert shared.read_text() == out.read_text()


def test_a_shape_that_fails_is_stored_and_the_sweep_goes_on(run, out, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,backend,groups\n64,64,64\n65,64,64\n66,64,64,torch\n67,64,64,,4")
    race = run.worker.race

    def race_or_fail(product, *arguments):
        if product.shape.m == 65:
            raise CannotRace("out of memory")
        return race(product, *arguments)

    run.worker.race = race_or_fail
    assert run("sweep --shapes shapes.csv")[0] == 1
    assert {row.shape.m: bool(row.failures) for row in read_results(out)[1]} == {64: 0, 65: 1, 66: 1, 67: 0}
    assert "FAILED 65x64x64: out of memory" in run("report sweep.jsonl")[1]

    run.worker = PaperWorker()
    status, printed = run("sweep --shapes shapes.csv")
    assert (status, run.worker.raced) == (1, []) and "2 had a failure" in printed
    out.write_text("".join(line for line in out.read_text().splitlines(True) if '"failures"' not in line))
    assert "1 had a failure" in run("sweep --shapes shapes.csv")[1] and len(run.worker.raced) == 1


def test_under_torchrun_a_failure_gives_status_1_once_all_ranks_have_finished(out, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,backend\n8,8,8,torch\n16,16,16\n24,24,24\n32,32,32\n")
    (script := tmp_path / "late.py").write_text(
        "import os, sys, time\n"
        "from pathlib import Path\n"
        "from tilewright.commands.cli import main\n"
        "out = Path('sweep.jsonl')\n"
        "while os.environ['RANK'] == '1' and not (out.exists() and 'failures' in out.read_text()):\n"
        "    time.sleep(0.1)\n"
        "time.sleep(3 * int(os.environ['RANK']))\n"
        "main('sweep --shapes shapes.csv --model-only --device h100'.split())\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run([*torchrun, "--nproc-per-node", "2", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, positions_in(out)) == (1, [0, 2, 1, 3]), done.stderr
    assert "4 of 4 shapes" in done.stdout and done.stderr.count("1 had a failure") == 1


@pytest.mark.parametrize(
    "edit",
    [lambda text: text + "ask about row 2", lambda text: text.replace("\n", "\r"), lambda text: text + '{"index":' * 2],
    ids=["a note", "carriage returns", "rows run together"],
)
def test_only_a_row_that_was_cut_short_is_ever_removed(run, out, edit):
    run("sweep --random 3")
    out.write_bytes(edited := edit(out.read_text()).encode())
    status, printed = run("sweep --random 4")
    assert (status, out.read_bytes()) == (2, edited) and "not a sweep's row" in printed


def test_a_sweep_is_not_continued_with_another_release_or_dtype(run, out, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,world_size\n16,16,16,2")
    run("sweep --shapes shapes.csv")
    timed = out.read_text()
    out.write_text(timed.replace('"torch": "2.', '"torch": "1.'))
    assert "its torch is '1." in run("sweep --shapes shapes.csv")[1]
    assert "is stale: it was timed with torch 1." in run("calibrate sweep.jsonl")[1]
    out.write_text(timed.replace('"kernels": "', '"kernels": "0'))
    assert "its kernel generation is '0" in run("sweep --shapes shapes.csv")[1]
    assert "kernels of another release" in run("calibrate sweep.jsonl")[1]
    out.write_text(timed)
    (tmp_path / "shapes.csv").write_text("m,n,k,world_size,dtype\n16,16,16,2,bf16")
    assert "its source is" in run("sweep --shapes shapes.csv")[1]


def test_a_sweep_that_was_timed_back_to_back_is_never_mixed_with_a_new_one(run, out, tmp_path):
    run("sweep --random 2 --plans menu --out new.jsonl")
    new = (tmp_path / "new.jsonl").read_text()
    out.write_text(old := new.replace(', "method": "after a torch kernel"', ""))
    assert "timed after a torch kernel" in run("report new.jsonl")[1]
    assert "timed back to back" in run("report sweep.jsonl")[1]
    (tmp_path / "joined.jsonl").write_text(new + old)
    (tmp_path / "later.jsonl").write_text(new.replace("after a torch kernel", "in the dark"))
    refusals = {
        "sweep --random 3 --plans menu": "its timing method is 'back to back', not 'after a torch kernel'",
        "calibrate new.jsonl sweep.jsonl --no-save": "fit sweeps of one method",
        "calibrate sweep.jsonl": "was timed back to back",
        "report joined.jsonl": "another sweep begins here",
        "report later.jsonl": "its method of 'in the dark' is unknown",
    }
    for line, words in refusals.items():
        status, printed = run(line)
        assert status == 2 and words in " ".join(printed.split()) and out.read_text() == old


def test_a_speedup_has_the_lead_in_and_a_rate_and_a_prediction_have_not(run, out):
    run.worker = PaperWorker(lambda plan: plan.predicted_us, torch_us=90.0, lead_in_us=10.0)
    run("sweep --random 1")
    (row,) = read_results(out)[1]
    summary, us = summarise_sweep([row], worst=0), row.trials[0].predicted_us
    assert (row.lead_in_us, summary.accuracy.geomean) == pytest.approx((10, 1), rel=1e-3)
    assert (summary.ours.geomean, summary.speedups[0]) == pytest.approx([100 / (us + 10)] * 2, rel=1e-3)
    assert (summary.our_tflops[0], summary.torch_tflops[0]) == pytest.approx(
        (row.flops / us / 1e6, row.flops / 90e6), rel=1e-3
    )


def test_a_fault_that_no_shape_escapes_stops_the_sweep_and_costs_it_no_row(run, out):
    run("sweep --random 2")
    run.worker.race = mock.Mock(side_effect=CannotRace("the device is busy"))
    status, printed = run("sweep --random 50")
    assert status == 2 and "the device is busy" in printed and positions_in(out) == [0, 1]
    run.worker = PaperWorker()
    assert run("sweep --random 4")[0] == 0 and positions_in(out) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--random 3 --seed 1", "its seed is 0, not 1"),
        ("--random 3 --model-only", "model_only"),
        ("--random 3 --dtype fp16", "choice of --dtype"),
        ("--shapes shapes.csv --seed 3 --out new.jsonl", "--seed 3 is for --random"),
        ("--shapes shapes.csv", "its source is 'random'"),
        ("--shapes shapes.csv --out shapes.csv", "overwrite"),
        ("--random 3 --out shapes.csv", "not a sweep"),
        ("--random 3 --out absent/out.jsonl", "cannot be written"),
        ("--random 3 --out .", "not a file"),
        ("--shapes bad.csv --out new.jsonl", "line 3: k 'x'"),
        ("--random 5000001", "--random 5000001"),
        ("--random 3 --shapes shapes.csv", "either"),
        ("--random 3 --device h100", "--model-only"),
        ("--random 3 --model-only --plans menu", "needs timings"),
    ],
)
def test_a_refused_sweep_changes_no_file(run, tmp_path, line, words):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.iterdir() if path.suffix != ".lock"}

    run("sweep --random 2")
    (tmp_path / "shapes.csv").write_text("m,n,k\n8,8,8"), (tmp_path / "bad.csv").write_text("m,n,k\n8,8,8\n8,8,x")
    before = contents()
    status, printed = run(f"sweep {line}")
    assert (status, contents()) == (2, before) and words in printed


@pytest.mark.parametrize(
    "content",
    [
        VERSION_1.encode(),
        VERSION_1.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        VERSION_1.encode("utf-16"),
        (VERSION_1 * 2 + '{"index":3,"sha').encode(),
    ],
    ids=["clean", "windows", "utf-16", "joined and cut"],
)
def test_the_report_of_a_version_1_file(run, out, content):
    out.write_bytes(content)
    status, printed = run("report sweep.jsonl --worst 1")
    words = " ".join(printed.split())
    assert status == 0 and "3 shapes measured on NVIDIA H100" in words
    assert "our kernels' speedup over torch 2 2.000 50.0% 50.0%" in words
    assert "auto's speedup over torch 2 2.828 100.0% 100.0%" in words
    assert "best of those timed 1 0.800" in words and "predicted time over measured 2 1.100" in words
    assert "384x1024x512 0.50 10.0 5.0 torch" in words and "385x1025" not in words
    assert r"FAILED 8x8x8: \x1b[2J hung" in words


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "does not begin with a sweep's header"),
        ("m,n,k\n8,8,8\n", "line 1: this is not a line of JSON"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "version 2"),
        (VERSION_1.replace('"us":8', '"us":-8'), "line 2: -8 is not a positive number"),
        (VERSION_1.replace('"m":385', '"m":"x"'), "line 3: m 'x'"),
        (VERSION_1 + HEADER.replace("2.11.0", "2.12.0"), "line 5: another sweep begins here"),
        (VERSION_1 + "7\n", "line 5"),
        (VERSION_1.replace('"auto":"torch"', '"auto":"Torch"'), "line 2: its auto of 'Torch'"),
        (VERSION_1.replace(": false", ': "false"'), "line 1: its model_only of 'false'"),
        (VERSION_1 + HEADER.replace('"seed": 0', '"seed": 1'), "line 5: another sweep begins here"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_results_file_is_refused_with_its_line(run, out, content, words):
    out.write_text(content)
    status, printed = run("report sweep.jsonl")
    assert status == 2 and words in printed


def test_the_plot_has_a_point_for_each_timing(run, out, tmp_path, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure")
    drawn, save = [], figure.Figure.savefig
    monkeypatch.setattr(figure.Figure, "savefig", lambda self, *a, **k: (drawn.append(self), save(self, *a, **k)))
    out.write_text(VERSION_1)
    assert run("report sweep.jsonl --plot speed.png")[0] == 0 and (tmp_path / "speed.png").stat().st_size > 1000
    theirs, ours = drawn[0].axes[0].lines
    assert ours.get_xydata()[0].tolist() == pytest.approx([402653184 / 2228224, 40.265], 1e-4)
    assert theirs.get_ydata().tolist() == pytest.approx([80.53, 5.061], 1e-3)


def test_an_exhaustive_sweep_shows_how_far_the_untuned_plan_is_from_the_best(run, out):
    run.worker = PaperWorker(lambda plan: 40.0 if plan.tile.m == 32 else 50.0)
    run("sweep --random 2 --plans exhaustive")
    assert "best of an exhaustive search 2 0.800" in " ".join(run("report sweep.jsonl")[1].split())
    assert [len({product for product, _ in step}) for step in run.worker.compiled[:2]] == [2, 2]


def test_searches_side_by_side_find_what_each_would_alone_and_fail_alone(run, out, monkeypatch):
    def race(product, *arguments):
        if product.shape.m == random_suite(0, 2, 1).cases[1].m and len(paper.raced) > 2:
            raise CannotRace("out of memory")
        return paper.race(product, *arguments)

    run("sweep --random 4 --plans exhaustive")
    monkeypatch.setattr(sweep_rows, "_SEARCHES_ABREAST", 3)
    paper, run.worker.race = PaperWorker(), race
    run("sweep --random 4 --plans exhaustive --out other.jsonl")
    rows, others = (sorted(read_results(path)[1]) for path in (out, out.with_name("other.jsonl")))
    assert others.pop(1).failures == ("out of memory",) and others == [rows[0], *rows[2:]]


class OtherCard(PaperWorker):
    """It obeys the cost model with other constants, give or take 1%."""

    def __init__(self, truth):
        super().__init__(lead_in_us=4.0)
        self.truth, self.noise = truth, random.Random(0)

    def race(self, product, plans, method):
        problem, request = at_capacity(product.problem_on(H100)), product.request_on(H100)
        self.time_of = lambda plan: self._noisy(planner.pinned(problem, H100, request, plan, self.truth).predicted_us)
        torch_us = self._noisy(cost.predict_torch(problem, H100, self.truth.torch))
        return super().race(product, plans, method)._replace(baseline_time=self.timed(torch_us))

    def _noisy(self, us):
        return us * self.noise.gauss(1, 0.01)


def test_calibration_learns_another_card_and_is_judged_on_unseen_shapes(run, out, monkeypatch):
    hopper = BUILT_IN.hopper._replace(l2_per_mb=0.16, reduce=0.4, reduce_late=2.0, hand_over_per_area=15.0, launch=5.0)
    truth = BUILT_IN._replace(hopper=hopper, torch=BUILT_IN.torch._replace(multiply=1.4))
    run.worker = OtherCard(truth)
    run("sweep --random 70 --multiple-of 64 --plans menu")
    assert "Saved" not in run("calibrate sweep.jsonl --no-save")[1] and tuned.model_for(H100) is BUILT_IN
    with monkeypatch.context() as blocked, pytest.warns(UserWarning, match="cannot be written"):
        blocked.setenv("TILEWRIGHT_CACHE_DIR", str(out))
        assert run("calibrate sweep.jsonl")[0] == 2

    status, printed = run("calibrate sweep.jsonl")
    fitted, held_out = map(int, re.search(r"fitted to (\d+) shapes, and judged on (\d+)", printed).groups())
    before, after = map(float, re.search(r"built-in ([\d.]+)%, refitted ([\d.]+)%", printed).groups())
    assert status == 0 and "Saved" in printed and fitted > 3 * held_out and before > 10 and after < 2
    model = tuned.model_for(H100)
    assert model.torch.launch == pytest.approx(BUILT_IN.torch.launch, rel=0.2), "the lead-in is no cost of the call"
    assert model.hopper.l2_per_mb == pytest.approx(0.16, rel=0.1) and model.triton == BUILT_IN.triton

    product = Workload(next(read_results(out)[1]).shape._replace(m=3000, backend="hopper"))
    call = (product.problem_on(H100), H100, product.request_on(H100))
    assert choice.choose(*call).predicted_us == pytest.approx(planner.choose(*call, truth).predicted_us, rel=0.03)
    assert "calibrated" in str(product.explain(H100))
    assert "its calibration record is 'built in'" in run("sweep --random 71 --multiple-of 64 --plans menu")[1]


def test_a_fit_that_is_no_better_is_not_kept(run):
    run.worker = OtherCard(BUILT_IN)
    run("sweep --random 70 --multiple-of 64 --plans menu")
    assert "built-in model stays" in run("calibrate sweep.jsonl")[1] and tuned.model_for(H100) is BUILT_IN


@pytest.mark.parametrize(("options", "words"), [("--model-only", "no timings"), ("", "too few")])
def test_calibration_needs_timings_of_several_plans(run, options, words):
    run(f"sweep --random 80 {options}")
    status, printed = run("calibrate sweep.jsonl")
    assert status == 2 and words in printed and "--plans menu" in printed


def test_a_shape_that_was_swept_twice_counts_once(run):
    run("sweep --random 30 --plans menu")
    assert "too few distinct dense shapes (30)" in run("calibrate sweep.jsonl sweep.jsonl sweep.jsonl")[1]


@pytest.mark.gpu
def test_a_sweep_on_a_gpu(out):
    with pytest.raises(SystemExit) as ending:
        main(["sweep", "--random", "6", "--multiple-of", "64", "--out", str(out)])
    rows = list(read_results(out)[1])
    assert ending.value.code == 0 and len(rows) == 6
    assert all(row.trials[0].us and row.baseline.us and row.baseline.plan == "torch.mm" for row in rows)
    assert all(0 < row.lead_in_us < min(row.times_us) for row in rows)
