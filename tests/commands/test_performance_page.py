"""`tilewright report --update`, on a copy of the manual's page and with made-up results."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from sweep_files import VERSION_1 as SWEEP

from tilewright.commands.bench.environment import Environment
from tilewright.commands.bench.projection import project
from tilewright.commands.bench.report import overall_figures
from tilewright.commands.bench.results import Figure, Report, Row, SuiteResult
from tilewright.commands.bench.suites import SUITES, drawn_suites, random_suite
from tilewright.commands.charts import SuiteBar, draw_speedups
from tilewright.commands.cli import main
from tilewright.commands.cli.performance import standings, summaries
from tilewright.commands.cli.performance.page import Page
from tilewright.measure.results import AFTER_TORCH, Measurement
from tilewright.spec.plan import Tile

MANUAL = Path(__file__).parents[2] / "docs" / "performance.md"
CARD = Environment("NVIDIA Z9 80GB HBM3", 132, 3000.0, False, {"torch": "2.11", "triton": "3.6"}, "2026-12-29")
TIMINGS = {
    **{
        name: Measurement("baseline", 30.0, peak_bytes=4, sustained_us=50.0)
        for name in ("torch", "stock", "data-parallel")
    },
    "ours": Measurement("ours", 20.0, "hopper 128x256x64 stream_k on 132 CTAs", 1.0, 3, 1500.0, 132, sustained_us=40.0),
    **{name: Measurement("extra", 24.0, "torch") for name in ("auto", "static", "linears")},
    **{name: Measurement("reference", 10.0) for name in ("neighbour", "padded")},
    **{name: Measurement("peer", us) for name, us in (("Slow", 36.0), ("Quick", 18.0))},
    "66 SMs": Measurement("part", 32.0, sms=66),
}
SURVEYED = ["import", "first call", "sweep of M", "peak scratch"]
SURVEYED += [f"{name}: {side}" for name in ("repeated shape", "new M") for side in ("ours", "torch")]


def results(name, *suites, card=CARD, backend="hopper"):
    report = Report(card, backend)
    for suite in suites:
        rows = [Row(case, TIMINGS, floor_us=15.0) for case in getattr(suite, "cases", ())]
        figures = [*overall_figures(rows, card.bandwidth_gb_s), *(Figure(each, 7.0, "s") for each in SURVEYED)]
        report.suites.append(
            SuiteResult(suite.name, suite.description, rows, figures, complete=True, method=AFTER_TORCH)
        )
        if suite.name == "collective-rank":
            report.suites[-1].projections.append(project(rows[0].case, 234, 198, Tile(128, 256, 64), 132, 4000))
    Path(name).write_text(report.as_json())
    return name


def edit(name, old, new):
    text = Path(name).read_text(encoding="utf-8")
    assert re.search(old, text)
    Path(name).write_text(re.sub(old, new, text, count=1), encoding="utf-8")


def rows(block):
    return {next(iter(row.values())): row for row in Page(Path("page.md")).rows(block)}


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.fixture
def update(tmp_path, monkeypatch, capsys):
    """The command, whose charts are only recorded."""
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    shutil.copy(MANUAL, "page.md")

    def draw(bars, path):
        command.bars = {bar.title: bar for bar in bars}
        path.touch()

    def command(*words):
        with pytest.raises(SystemExit) as ending:
            main(["report", *words, "--update", "page.md"])
        return ending.value.code, "".join(capsys.readouterr())

    monkeypatch.setattr(standings, "draw_speedups", draw)
    monkeypatch.setattr(summaries, "draw_sweep", lambda summary, title, is_measured, path: path.touch())
    return command


def test_a_whole_run_rewrites_every_block_and_no_other_text(update):
    files = [
        results("all.json", *(suite for name, suite in SUITES.items() if name not in ("random", "demo"))),
        results("random.json", random_suite(seed=1), random_suite(multiple_of=8)),
        results("portable.json", SUITES["large"], backend="triton"),
    ]
    for plans, seed, multiple in (("one", 1, 1), ("menu", 101, 1), ("menu", 102, 8)):
        sweep = SWEEP.replace('"seed": 0, "multiple_of": 1', f'"seed": {seed}, "multiple_of": {multiple}')
        files.append(f"{seed}.jsonl")
        Path(files[-1]).write_text(re.sub(".*hung.*", "", sweep.replace("menu", plans).replace("H100", "Z9")))
    status, printed = update(*files)
    assert status == 0 and "note" not in printed

    block = re.compile(r"<!-- figures: (.*?) -->(.*?)<!-- end -->", re.DOTALL)
    before, after = (path.read_text(encoding="utf-8") for path in (MANUAL, Path("page.md")))
    assert block.sub("", before) == block.sub("", after)
    for name, text in block.findall(after):
        assert ("Z9" in text or "png" in text) and not re.search("H[12]00", text), name
    assert {"speedups.png", "sweep.png"} < {path.name for path in contents()}
    ratios = "1.50 | 1.25 | 0.50 | 0.90 (Quick) | 1.25 (torch)"
    assert f"| 4096×4096×4096 | 30.0 | 20.0 | {ratios} | 128×256×64 Stream-K on 132 |" in after
    assert "| Reduce-scatter | 8192×8192×1024 | 30 | 20 | 0.67 | 0.67 |" in after
    assert rows("projection")["8192×8192×1024"]["GEMM + NCCL, estimated"] == str(198 + 377)
    assert list(rows("fp8")) == ["4096×7168", "16384×7168", "32768×2048"]
    assert rows("grouped summary")["Only M unaligned"].items() >= {"Cases": "6", "Geometric mean": "0.50"}.items()
    against_peers = {"Against": "Quick", "Cases": "8", "Geometric mean": "0.75"}
    assert rows("peer summary")["Block FP8, masked"].items() >= against_peers.items()
    assert update.bars["4-bit, 256 rows"] == SuiteBar("4-bit, 256 rows", 0.75, 0.75, "Quick", "Z9")
    assert list(rows("thin")["Dot"].values()) == ["Dot", "5", "1.25", "1.25", "1.50"]
    assert rows("sweep")["Our kernels' speedup"]["Geometric mean"] == "2.00"
    assert rows("searches")["From `--seed 101`"]["Untuned speed over the best"] == "0.800"


def test_one_suite_changes_only_its_own_figures_and_the_chart_stays_whole(update):
    summary, large = rows("dense summary"), rows("large")
    assert update(results("mid.json", SUITES["mid"]))[0] == 0
    new = rows("dense summary")
    assert list(new) == list(summary) and rows("large") == large
    assert [title for title in new if not summary[title].items() <= new[title].items()] == ["Mid-size and aligned"]
    assert list(new["Mid-size and aligned"].values())[3:] == ["20", "1.50", "1.50", "1.25", "1.25", "Z9", AFTER_TORCH]
    assert new["Large and aligned"]["Timed"] == summary["Large and aligned"]["Timed"]
    assert update.bars["Large and aligned"].speedup == float(
        rows("peer summary")["Large and aligned"]["Geometric mean"]
    )
    assert "Block FP8, masked" in update.bars and "Empty groups" not in update.bars

    once = contents()
    assert update("mid.json")[0] == 0 and contents() == once


def test_a_run_with_no_peer_keeps_the_figures_against_peers(update, monkeypatch):
    update(results("with.json", SUITES["random-fp8"]))
    before = rows("peer summary")
    for name in ("Slow", "Quick"):
        monkeypatch.delitem(TIMINGS, name)
    assert update(results("without.json", SUITES["random-fp8"], card=replace(CARD, card="Z10")))[0] == 0
    assert rows("peer summary") == before != {} and rows("fp8 summary")["Block FP8, 4096 rows, unseen"]["Card"] == "Z10"


def test_a_peer_that_torch_beats_does_not_flatter_us(update, monkeypatch):
    monkeypatch.setitem(TIMINGS, "torch", Measurement("baseline", 12.0))
    assert update(results("new.json", SUITES["random-decode"], SUITES["four-bit"]))[0] == 0
    assert update.bars["Decoding, 1 to 64 rows"][1:4] == (0.5, 0.5, "torch")
    assert update.bars["4-bit, 1 to 64 rows"][1:4] == (0.75, 0.75, "Quick")
    assert "4-bit experts, 1 token" in rows("peer summary").keys() - update.bars.keys()
    assert rows("peer summary")["4-bit experts, 8 to 512 tokens"]["Cases"] == "24"


@pytest.mark.parametrize("seed", [8, -1])
def test_a_drawn_suite_counts_with_any_seed_which_the_page_names(update, seed):
    drawn = {suite.name: suite for suite in drawn_suites(seed)}
    status, printed = update(results("new.json", *drawn.values()))
    assert status == 0 and "left out" not in printed
    assert list(rows("short-k")) == [str(case).replace("x", "×") for case in drawn["short-k"].cases]
    assert f"`tilewright bench short-k --seed {seed}` on one Z9" in Path("page.md").read_text(encoding="utf-8")
    assert rows("peer summary")["Block FP8, masked"]["`bench`"] == f"`random-fp8 --seed {seed}`"

    mislabelled = drawn["short-k"]._replace(cases=SUITES["short-k"].cases)
    assert "not on the page with these cases" in update(results("other.json", mislabelled))[1]


def test_each_whole_family_of_layers_counts_by_itself(update):
    suite, before = SUITES["moe"], rows("moe")
    some = [case for case in suite.cases if case.family in ("1 token", "2 tokens", "8192 tokens")]
    results("new.json", suite._replace(cases=some[:-1]))
    edit("new.json", r'("tokens": 2,(?s:.*?)"errors": )\[\]', r'\1["wrong"]')
    status, printed = update("new.json")
    assert status == 0 and "a family of suite 'moe' failed, lacks cases" in printed
    changed = {work: row for work, row in rows("moe").items() if row["Card"] == "Z9"}
    assert list(changed) == ["1 token, even"] and rows("moe").keys() >= before.keys()
    assert changed["1 token, even"].items() >= {"Mixtral-8x7B": "20, 1.50", "Of the floor": "75%"}.items()
    assert rows("peer summary")["Expert layer, 1 token"]["Geometric mean"] == "0.75"


def test_the_expert_layers_of_release_0_2_are_shown(update):
    layers = [
        (128, 8, 2048, 768, False),
        (64, 8, 2048, 1024, False),
        (8, 2, 4096, 14336, False),
        (32, 4, 2880, 2880, True),
    ]
    timings = {"torch": {"role": "baseline", "us": 30.0}, "ours": {"role": "ours", "us": 20.0}}
    names = ("tokens", "backward", "experts", "top_k", "hidden", "intermediate", "gpt_oss")
    cases = [dict(zip(names, work + layer, strict=True)) for work in ((8192, True), (32, False)) for layer in layers]
    document = json.loads(Path(results("old.json", SUITES["moe"])).read_text())
    document["suites"][0]["rows"] = [{"case": case, "timings": timings, "errors": []} for case in cases]
    del document["suites"][0]["method"]
    Path("old.json").write_text(json.dumps(document))
    status, printed = update("old.json")
    assert status == 0 and "left out" not in printed
    expected = {"Cases": "4", "Geometric mean": "1.50", "Card": "Z9", "Timed": "back to back"}
    for family in ("training", "8 to 512 tokens"):
        assert rows("grouped summary")[f"Expert layer, {family}"].items() >= expected.items()
    assert rows("moe")["8192 tokens, skewed, training"]["gpt-oss-20b"] == "20, 1.50"


def test_other_options_and_failures_replace_no_figure(update):
    large, before = SUITES["large"], [rows(name) for name in ("large", "mid")]
    in_fp16 = large._replace(cases=[replace(case, dtype="fp16") for case in large.cases])
    results("new.json", SUITES["mid"], in_fp16, random_suite(seed=2), SUITES["lora"])
    edit("new.json", r'"errors": \[\]', '"errors": ["wrong"]')
    status, printed = update("new.json")
    assert (status, printed.count("left out")) == (0, 3)
    assert [rows(name) for name in ("large", "mid")] == before and rows("dense summary")["Random sizes"]["Card"] != "Z9"


def test_an_older_file_opens(update):
    document = json.loads(Path(results("old.json", SUITES["large"])).read_text())
    (suite,) = document["suites"]
    del suite["projections"], suite["sustained_summary"], suite["method"]
    for row in suite["rows"]:
        del row["lead_in_us"], row["label"], row["family"], row["sustained_ratios"], row["case"]["title"]
        row["timings"] = {name: {"role": each["role"], "us": each["us"]} for name, each in row["timings"].items()}
    Path("old.json").write_text(json.dumps(document))
    assert update("old.json")[0] == 0
    row = rows("large")["8192×8192×8192"]
    assert row["Speedup"] == "1.50" and "Sustained" not in row
    assert rows("dense summary")["Large and aligned"]["Timed"] == "back to back"
    assert "`tilewright bench large` on one Z9, with torch 2.11 and Triton 3.6, timed back to back." in Path(
        "page.md"
    ).read_text(encoding="utf-8")


def test_a_picture_is_replaced_only_if_the_page_shows_it(update):
    Path("speedups.png").write_text("no chart")
    edit("page.md", r"!\[.*\]\(speedups.png\)", "")
    assert "not a chart" in update(results("mid.json", SUITES["mid"]))[1]
    assert Path("speedups.png").read_text() == "no chart"
    shutil.copy(MANUAL, "page.md")
    assert update("mid.json")[0] == 0 and Path("speedups.png").read_text() == ""


def test_text_from_a_file_stays_text(update):
    update(results("new.json", SUITES["mid"], card=replace(CARD, card="a|*b*\n<!-- end -->")))
    assert update(results("next.json", SUITES["large"]))[0] == 0
    assert rows("dense summary")["Mid-size and aligned"]["Card"] == r"a\|\*b\*\\n\<!-- end --\>"


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("bad.json", r"\}\s*$", "", "'bad.json' cannot be used, as it is damaged"),
        ("bad.json", '"version": 1', '"version": 2', "version 2"),
        ("bad.json", '"us": 20.0', '"us": NaN', "nan is not a positive number"),
        ("bad.json", '"ours": {', '"mine": {', "it lacks 'ours'"),
        ("page.md", "<!-- end -->", "", "<!-- figures: chart --> is unpaired"),
        ("page.md", "figures: mid", "figures: large", "<!-- figures: large --> is unpaired or repeated"),
        ("page.md", r"(?s).*", "Notes", "has no line <!-- figures: NAME -->"),
        ("page.md", r"(?s).*", "<!-- figures: moe -->\n<!-- end -->", "can use none of these results"),
        ("page.md", r"(Block FP8, masked.*?\| 8 \|) \S+", r"\1 fast", "'fast' under 'Geometric mean'"),
    ],
)
def test_bad_input_is_refused_before_anything_changes(update, file, old, new, words):
    files = results("good.json", SUITES["stream-k"]), results("bad.json", SUITES["mid"])
    edit(file, old, new)
    before = contents()
    status, printed = update(*files)
    assert (status, contents()) == (2, before) and words in printed


def test_the_chart_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    draw_speedups(
        [SuiteBar("win", 2.0, 1.1, "torch", "$H^"), SuiteBar("loss", 0.9, 0.5, "A", "H200")], tmp_path / "chart.svg"
    )
    drawn = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert all(text in drawn for text in ("2.00", "0.90", "loss", "H200"))
