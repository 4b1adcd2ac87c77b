"""Files that released versions wrote. They must open in every later release, so never change them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from manual import ROOT

import tilewright as tw
from tilewright.commands.bench.cases import Case
from tilewright.commands.bench.results import RESULTS_FILE, Report
from tilewright.commands.bench.suites import shapes_suite
from tilewright.commands.cli import main
from tilewright.commands.cli.performance import page
from tilewright.commands.cli.records import EXPORT_FILE
from tilewright.commands.sweep.results import read_results
from tilewright.planning.tuned import CALIBRATIONS
from tilewright.storage import record, store
from tilewright.tuning import ranking


@pytest.fixture
def run(capsys, monkeypatch, tmp_path, records_folder):
    """A command among copies of the files of 0.2. It gives the status, and the output with single spaces."""
    shutil.copytree(ROOT / "tests/released/0.2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def command(line):
        with pytest.raises(SystemExit) as ending:
            main(line.split())
        return ending.value.code, " ".join("".join(capsys.readouterr()).split())

    return command


def stored_records():
    return {path.name: json.loads(path.read_text()) for path in store.paths()}


def explained():
    a, b = (torch.empty(rows, 24576, dtype=torch.bfloat16, device="meta") for rows in (640, 896))
    return tw.explain(a, b.T, device="h200", backend="hopper")


def test_records_are_listed_as_stale_and_not_applied(run):
    status, printed = run("records list")
    assert status == 0 and printed.count("2027-01-01 stale") == 2 and "2 records in" in printed
    assert "640x896x24576" in printed and "64x224x64 stream_k on 120 CTAs" in printed and "50.7 us" in printed
    assert "384x1001x515" in printed and "repack a and b" in printed and "6.9 us" in printed
    with pytest.warns(store.RecordWarning, match="it was timed with"):
        assert explained().source == "model"


def test_a_record_would_serve_its_call_if_nothing_had_changed(run, monkeypatch):
    monkeypatch.setattr(record, "versions", lambda: {"torch": "2.11.0", "triton": "3.6.0"})
    plan = explained()
    assert (plan.source, plan.tile, plan.measured_us) == ("tuned", (64, 224, 64), 50.67885489690872)


def test_records_are_exported_and_imported_whole(run):
    before = stored_records()
    assert run("records export new.json") == (0, "2 records exported")
    assert json.loads(Path("new.json").read_text()) == json.loads(Path("records.json").read_text())
    run("records clear")
    status, printed = run("records import records.json")
    assert (status, stored_records()) == (0, before) and "2 of 2 records imported" in printed


def test_a_calibration_is_imported_and_listed(run):
    assert "1 stale" in run("records import calibration.json")[1] and "fitted to 50 shapes" in run("records list")[1]
    (found,) = (each for each in stored_records().values() if each["kind"] == "calibration")
    assert CALIBRATIONS.parse(found["value"]).torch.launch == 3.0


@pytest.mark.parametrize("name", ["tuning.json", "tuning.csv"])
def test_rankings_are_shape_files(run, name):
    status, printed = run(f"explain --shapes {name} --device h100")
    assert status == 0 and {word for word in printed.split() if word[0].isdigit() and word.endswith(":")} == {
        "640x896x24576:",
        "333x1001x515:",
    }


def test_ranked_plans_can_be_pinned(run):
    ranked = [each for shape in json.loads(Path("tuning.json").read_text())["shapes"] for each in shape["ranked"]]
    assert len(ranked) == 6 and all(tw.Plan.from_dict(each["plan"]).to_dict() == each["plan"] for each in ranked)


def test_a_sweep_is_reported(run):
    status, printed = run("report sweep.jsonl --worst 1")
    assert status == 0 and "12 shapes measured on NVIDIA H200; tilewright 0.2.0" in printed
    assert "timed back to back" in printed
    assert "our kernels' speedup over torch 12 2.646 100.0%" in printed and "249x3524x228 1.09 7.1 7.8 ours" in printed
    assert "too few distinct dense shapes" in run("calibrate sweep.jsonl --no-save")[1]


def test_a_sweep_s_rows_are_written_as_they_were_read(run):
    _, rows = read_results(Path("sweep.jsonl"))
    assert [row.to_line() for row in rows] == Path("sweep.jsonl").read_text().splitlines(keepends=True)[1:]


def test_the_results_of_bench_are_read(run, monkeypatch):
    shutil.copy(ROOT / "docs/performance.md", "page.md")
    assert "suite 'shapes' is not on the page" in run("report bench.json --update page.md")[1]
    monkeypatch.setitem(page._SHOWN, "333x1001x515", (shapes_suite([Case(333, 1001, 515)]), "hopper"))
    (found,) = page.read_runs(Path("bench.json"), pytest.fail)
    (row,) = found.result.rows
    assert (found.environment.card, row.timings["ours"].us) == ("NVIDIA H200", 7.02866663535436)
    assert (found.result.method, row.timings["ours"].alone_us) == ("back to back", row.timings["ours"].us)
    assert row.ratios["ours"] == pytest.approx(2.0155173906)
    texts = Report(found.environment, "hopper", [found.result]).as_json(), Path("bench.json").read_text()
    new, old = (json.loads(text)["suites"][0]["rows"][0]["timings"] for text in texts)
    assert new == old


def test_each_file_may_be_replaced_only_by_the_command_that_wrote_it(run):
    kinds = {"bench.json": RESULTS_FILE, "records.json": EXPORT_FILE}
    kinds |= {"tuning.json": ranking.JSON_FILE, "tuning.csv": ranking.CSV_FILE}
    for name, kind in kinds.items():
        assert [path.name for path in Path().glob("*.*") if kind.matches(path)] == [name]
