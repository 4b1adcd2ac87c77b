"""Tuning records: whom they serve, and what becomes of those that cannot be used."""

import errno
import io
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from tuning_doubles import H100

import tilewright as tw
from tilewright.commands.cli import main
from tilewright.planning import choice, fusion, hopper, planner, tuned
from tilewright.planning.coefficients import BUILT_IN
from tilewright.planning.devices import CATALOG
from tilewright.spec.plan import Request, Tile
from tilewright.spec.problem import EpilogueTypes, Groups, Problem, Storage
from tilewright.storage import files, record, store
from tilewright.storage.store import RecordWarning

pytestmark = [pytest.mark.usefixtures("records_folder"), pytest.mark.filterwarnings("error::UserWarning")]

PROBLEM, AUTO = Problem(1100, 4096, 4096), Request()
WINNER = tw.Plan("hopper", Tile(256, 128, 64), "stream_k", 128, stages=3, warps=8, band=2, measured_us=41.5)
TORCH = tw.Plan("torch", None, "auto", 0, measured_us=40.0)

# As version 1 wrote it. It must open in every release.
VERSION_1 = """{"format": "tilewright-record", "version": 1, "kind": "plan",
 "key": {"card": {"name": "NVIDIA H100", "arch": "sm_90", "sms": 132},
         "shape": {"m": 1152, "n": 4096, "k": 4096, "dtype": "bf16", "bias": true, "sms": 130, "backend": "hopper"}},
 "value": {"plans": [{"plan": {"backend": "hopper", "tile": [256, 128, 64], "schedule": "stream_k", "ctas": 128,
                               "stages": 3, "warps": 8, "splits": 1, "band": 2}, "us": 41.5}]},
 "versions": {"torch": "2.11.0+cu130", "triton": "3.6.0"}, "date": "2026-12-26T07:32:30+00:00"}"""


def keep(*plans, problem=PROBLEM, request=AUTO):
    saved = tuned.save(problem, H100, request, plans)
    return saved and tuned.PLANS.path(tuned.key_of(problem, H100, request))


def source_of(problem=PROBLEM, request=AUTO, device=H100):
    return choice.choose(problem, device, request).source


@pytest.fixture
def records(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(["records", *map(str, arguments)])
        return ending.value.code, "".join(capsys.readouterr())

    return run


def test_a_record_serves_its_bucket_of_rows_and_nothing_else():
    keep(WINNER)
    for m in (1089, 1152):
        plan = choice.choose(PROBLEM._replace(m=m), H100, Request(backend="hopper"))
        assert (plan, plan.source, plan.measured_us) == (WINNER, "tuned", 41.5)
    others = [{"m": 1088}, {"m": 1153}, {"n": 4104}, {"k": 4104}, {"batch": 2}, {"out_dtype": torch.float32}]
    others += [{"b": Storage("row")}, {"a": Storage("row", False, 2)}, {"epilogue": EpilogueTypes(activation="relu")}]
    assert {source_of(PROBLEM._replace(**other)) for other in others} == {"model"}
    requests = [Request(sms=130), Request(schedule="dynamic"), Request(batch_invariant=True), Request(backend="triton")]
    assert {source_of(request=request) for request in requests} == {"model"}
    assert source_of(device=CATALOG["h200"]) == "model"
    with store.ignored():
        assert source_of() == "model"


def test_torch_wins_only_the_calls_that_name_no_backend():
    keep(TORCH, WINNER)
    assert choice.choose(PROBLEM, H100, AUTO) == TORCH
    assert choice.choose(PROBLEM, H100, Request(backend="hopper")) == WINNER


def test_explain_says_that_the_plan_was_tuned():
    keep(WINNER)
    a, b = (torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (1100, 4096))
    plan = tw.explain(a, b.T, device="h100")
    assert plan == WINNER and "measured 41.5 us" in str(plan) and "an untuned call would take" in str(plan)


def test_a_gathering_product_takes_its_twins_record_only_if_that_kernel_can_gather():
    copied = Problem(4096, 2048, 2048, groups=Groups("rows", 8, 8))
    gathered = copied._replace(groups=copied.groups._replace(gathered=True))
    ((_, (rows, cols, _), _, stages, *_),) = hopper.configs(gathered, H100, False)
    keep(replace(WINNER, tile=Tile(rows, cols, 64), stages=stages), problem=copied)
    assert fusion.gains_by_gathering(gathered, H100, AUTO) and source_of(gathered) == "tuned"
    keep(WINNER, problem=copied)
    assert not fusion.gains_by_gathering(gathered, H100, AUTO) and source_of(gathered) == "model"


def test_a_version_1_record_still_opens(records, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "versions", lambda: {"torch": "2.11.1", "triton": "3.6.0"})
    (tmp_path / "old.json").write_text(VERSION_1)
    assert records("import", tmp_path / "old.json")[0] == 0
    assert [path.name for path in store.paths()] == ["plan-c20756771bca0dbfdbc2ba5a59686530.json"]
    assert choice.choose(PROBLEM._replace(epilogue=EpilogueTypes(bias=torch.bfloat16)), H100, Request(130)) == WINNER


def edited(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_text(path.read_text()[:90]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"\xff\xfe\x00"), "damaged"),
        (lambda path: path.write_text("[" * 100_000), "damaged"),
        (lambda path: path.write_text("[]"), "not a record"),
        (lambda path: path.write_text(" " * 2**21), "not a small file"),
        (lambda path: edited(path, '"version": 1', '"version": null'), "version None"),
        (lambda path: edited(path, record.KERNELS, "0+older"), "kernels of another release"),
        (lambda path: edited(path, '"torch": "', '"torch": "1.'), "timed with torch 1."),
        (lambda path: edited(path, '"m": 1152', '"m": 64'), "key does not match"),
        (lambda path: edited(path, '"plans"', '"planes"'), "lacks 'plans'"),
        (lambda path: edited(path, '"ctas": 128', '"ctas": "all"'), "ctas"),
        (lambda path: edited(path, "41.5", "NaN"), "time"),
        (lambda path: edited(path, "41.5", "9" * 400), "too large"),
        (lambda path: edited(path, '"warps": 8', '"warps": 3'), "warps"),
    ],
)
def test_a_bad_record_is_a_miss_with_a_warning_and_can_be_cleared(records, damage, words):
    damage(keep(WINNER))
    with pytest.warns(RecordWarning, match=words):
        assert choice.choose(PROBLEM, H100, AUTO) == planner.choose(PROBLEM, H100, AUTO)
    keep(WINNER, request=Request(130))
    assert "IGNORED" in records("list")[1]
    assert "1 record deleted" in records("clear", "--unusable")[1]
    assert (source_of(), source_of(request=Request(130))) == ("model", "tuned")


@pytest.mark.parametrize(
    ("request_", "plan", "words"),
    [
        (AUTO, replace(WINNER, ctas=0), "not a whole plan"),
        (AUTO, replace(WINNER, tile=Tile(256, 256, 64), schedule="data_parallel"), "registers"),
        (AUTO, replace(WINNER, backend="triton"), "for backend"),
        (Request(batch_invariant=True), WINNER, "bits of batch_invariant"),
        (Request(batch_invariant=True), replace(WINNER, tile=Tile(128, 256, 64), schedule="split_k", splits=2), "adds"),
        (Request(schedule="dynamic"), WINNER, "does not keep to"),
        (Request(sms=16), replace(WINNER, schedule="grid", grid=tw.Grid(4, 8)), "does not keep to"),
    ],
)
def test_a_plan_that_the_call_cannot_take_is_a_miss_with_a_warning(records, request_, plan, words):
    keep(plan, request=request_)
    with pytest.warns(RecordWarning, match=words):
        assert source_of(request=request_) == "model"
    assert words in records("list")[1] and "1 record deleted" in records("clear", "--unusable")[1]


def test_a_record_keeps_within_the_budget():
    keep(WINNER, request=Request(sms=16))
    assert choice.choose(PROBLEM, H100, Request(sms=16)).ctas == 16
    keep(TORCH, request=Request(sms=16))
    assert source_of(request=Request(sms=16)) == "model"


def test_a_folder_that_cannot_be_written_costs_only_later_processes(records_folder):
    records_folder.parent.write_text("a file, as root may write to any folder")
    with pytest.warns(RecordWarning, match="TILEWRIGHT_CACHE_DIR"):
        assert not keep(WINNER)
    assert source_of() == "tuned"


def test_readers_never_meet_half_a_record_among_many_writers():
    keep(WINNER)
    writing = threading.Event()

    def write(band):
        writing.set()
        for _ in range(40):
            keep(replace(WINNER, band=band))

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, band) for band in (1, 2, 3, 4)]
        writing.wait()
        while not all(writer.done() for writer in writers):
            assert source_of() == "tuned"
    assert [writer.exception() for writer in writers] == [None] * 4
    assert len(os.listdir(store.folder())) == 1


def test_a_kill_in_the_middle_of_a_write_leaves_the_old_record(records, monkeypatch):
    keep(WINNER)
    with monkeypatch.context() as dying, pytest.raises(KeyboardInterrupt):
        dying.setattr(files.Path, "unlink", lambda *_, **__: None)
        dying.setattr(os, "replace", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        keep(TORCH)
    assert len(os.listdir(store.folder())) == 2
    assert choice.choose(PROBLEM, H100, AUTO) == WINNER and "1 record in" in records("list")[1]
    records("clear")
    assert os.listdir(store.folder()) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_records_travel_by_export_and_import(records, tmp_path, encoding):
    keep(WINNER)
    model = BUILT_IN._replace(torch=BUILT_IN.torch._replace(launch=3.0))
    tuned.save_calibration(H100, model, shapes=50)
    status, listed = records("list")
    assert status == 0 and "1152x4096x4096" in listed and "256x128x64 stream_k" in listed and "50 shapes" in listed
    file = tmp_path / "all.json"
    records("export", file)
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    records("clear")
    assert (source_of(), tuned.model_for(H100)) == ("model", BUILT_IN)
    assert "2 of 2 records imported" in records("import", file)[1]
    assert (source_of(), tuned.model_for(H100), records("list")[1]) == ("tuned", model, listed)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda document: document["records"][1]["value"].clear(), "record 2: it lacks 'plans'"),
        (lambda document: document["records"][1].update(kind="../plan"), "unknown"),
        (lambda document: document.update(version=2), "version 2"),
        (lambda document: document.clear(), "holds no records"),
    ],
)
def test_a_bad_import_changes_nothing(records, tmp_path, spoil, words):
    keep(WINNER), keep(WINNER, request=Request(130))
    file = tmp_path / "all.json"
    records("export", file), records("clear")
    spoil(document := json.loads(file.read_text()))
    file.write_text(json.dumps(document))
    status, message = records("import", file)
    assert (status, store.paths()) == (2, []) and words in message


def test_a_stale_import_does_not_replace_a_good_record(records, tmp_path):
    file = tmp_path / "old.json"
    file.write_text(keep(TORCH).read_text().replace('"torch": "2', '"torch": "1'))
    keep(WINNER)
    assert "1 stale" in records("import", file)[1] and len(store.paths()) == 2
    assert choice.choose(PROBLEM, H100, AUTO) == WINNER


def dated(path, date):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"date": date}))
    return path


@pytest.mark.parametrize(
    ("date", "options", "kept"),
    [
        ("2026-06-01T11:00:00+00:00", [], WINNER),
        ("2026-06-01T13:00:00+02:00", [], WINNER),
        ("June", [], WINNER),
        ("2026-06-01T13:00:00Z", [], TORCH),
        ("2026-06-01T11:00:00+00:00", ["--force"], TORCH),
    ],
)
def test_an_import_keeps_the_newer_record(records, tmp_path, date, options, kept):
    file = dated(keep(TORCH), date).rename(tmp_path / "other.json")
    dated(keep(WINNER), "2026-06-01T12:00:00+00:00")
    assert f"{int(kept == TORCH)} of 1 record imported" in records("import", file, *options)[1]
    assert choice.choose(PROBLEM, H100, AUTO) == kept


def test_releases_that_share_a_folder_keep_a_record_each(records, tmp_path, monkeypatch):
    ours = record.versions()

    def become(changes):
        monkeypatch.setattr(record, "versions", lambda: ours | changes)

    releases = {1: {}, 2: {"kernels": "0+older"}, 3: {"torch": "9.0"}}
    for band, changes in [*releases.items()] * 2:
        become(changes)
        keep(replace(WINNER, band=band))
    records("export", tmp_path / "all.json"), records("clear")
    assert "3 of 3 records imported" in records("import", tmp_path / "all.json")[1]
    for band, changes in releases.items():
        become(changes)
        assert choice.choose(PROBLEM, H100, AUTO).band == band


def test_what_older_kernels_left_is_listed_and_carried_but_not_applied(records, tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(record, "versions", lambda ours=record.versions(): ours | {"kernels": "0+older"})  # noqa: B008
        keep(replace(WINNER, tile=Tile(256, 256, 64)))  # which today's kernels cannot run
        tuned.save_calibration(H100, BUILT_IN._replace(torch=BUILT_IN.torch._replace(launch=3.0)), shapes=50)
    assert "2 records exported" in records("export", tmp_path / "all.json")[1]
    records("clear"), records("import", tmp_path / "all.json")
    listed = records("list")[1]
    assert listed.count(" stale") == 2 and "256x256x64" in listed and "50 shapes" in listed
    with pytest.warns(RecordWarning, match="kernels of another release"):
        assert (source_of(), tuned.model_for(H100)) == ("model", BUILT_IN)


@pytest.mark.parametrize(
    "changes",
    [
        {"version": 2},
        {"kind": "warm-up"},
        {"versions": record.versions() | {"kernels": "1000+later"}},
        {"versions": record.versions() | {"kernels": "1000+later"}, "value": {"programs": []}},
        {"versions": record.versions() | {"torch": "2.100.0"}},
    ],
)
def test_a_later_releases_record_outlives_clearing_and_tuning(records, changes):
    path = keep(WINNER)
    text, _ = json.dumps(json.loads(path.read_text()) | changes), path.unlink()
    (path := path.with_name(path.name.replace("plan", changes.get("kind", "plan")))).write_text(text)
    assert "0 records deleted" in records("clear", "--unusable")[1]
    keep(TORCH)
    assert path.read_text() == text and choice.choose(PROBLEM, H100, AUTO) == TORCH
    assert "2 records deleted" in records("clear")[1]


@pytest.mark.parametrize(
    ("typed", "options", "left"), [("\n", [], 1), ("", [], 1), ("no\n", [], 1), ("Y\n", [], 0), ("", ["--force"], 0)]
)
def test_clear_asks_at_a_terminal(records, monkeypatch, typed, options, left):
    keep(WINNER)
    monkeypatch.setattr(sys, "stdin", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})(typed))
    status, printed = records("clear", *options)
    assert (status, len(store.paths()), "Delete 1 record" in printed) == (2 * left, left, not options)


@pytest.mark.parametrize("loss", ["no records", "holds 1 record that would be lost", "not an export"])
def test_an_export_that_would_lose_something_needs_force(records, tmp_path, loss):
    first, _ = keep(WINNER), keep(WINNER, request=Request(130))
    file = tmp_path / "all.json"
    assert records("export", file)[0] == records("export", file)[0] == 0
    {"no": lambda: records("clear"), "holds": first.unlink, "not": lambda: file.write_text("{}")}[loss.split()[0]]()
    before = file.read_bytes()
    status, printed = records("export", file)
    assert (status, file.read_bytes()) == (2, before) and loss in printed
    assert records("export", file, "--force")[0] == 0
    assert len(json.loads(file.read_text())["records"]) == len(store.paths())


def test_an_export_replaces_older_records_and_not_newer_ones(records, tmp_path):
    path = keep(WINNER)
    for year, status in ((2025, 0), (2026, 0), (2024, 2)):
        dated(path, f"{year}-01-01T00:00:00+00:00")
        assert records("export", tmp_path / "all.json")[0] == status
    assert "2026-01-01" in (tmp_path / "all.json").read_text()


def test_a_folder_that_cannot_be_read_is_an_error(records, tmp_path, monkeypatch):
    def refuse(_):  # root may read any folder
        raise PermissionError(errno.EACCES, "Permission denied")

    keep(WINNER), records("export", file := tmp_path / "all.json")
    before = file.read_bytes()
    monkeypatch.setattr(os, "listdir", refuse)
    for words in (["list"], ["export", file, "--force"], ["import", file], ["clear"]):
        status, printed = records(*words)
        assert (status, file.read_bytes()) == (2, before) and "cannot be read (Permission denied)" in printed


@pytest.mark.parametrize(
    "plan",
    [
        TORCH,
        replace(WINNER, swapped=True, repack=("a", "b"), schedule="grid", grid=tw.Grid(2, 3, 4)),
        replace(WINNER, backend="triton", compiler_options=(("kpack", 2), ("waves_per_eu", 2))),
    ],
)
def test_a_plan_survives_json_and_an_operators_schema(plan):
    assert tw.Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == tw.Plan._from_text(plan._text) == plan
