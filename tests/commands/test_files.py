"""No writer replaces a file of another kind, or leaves half of one."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from disks import full_disk
from manual import ROOT

from tilewright.commands.bench.runner import recording_failure
from tilewright.commands.cli import main
from tilewright.runtime.timeline import Bar, draw_timeline
from tilewright.storage.files import RunOutput, obstacle_to_writing, write_whole

EXPLAIN = "explain 512x512x512 --device h100"
SWEEP = "sweep --model-only --device h100"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path, records_folder):
    """A command in a folder that has a file of each kind, and whose records are in use."""
    shutil.copytree(ROOT / "tests/released/0.2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def command(line):
        if "--plot" in line:
            pytest.importorskip("matplotlib.figure")
        with pytest.raises(SystemExit) as ending:
            main(line.split())
        return ending.value.code, capsys.readouterr().err

    return command


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize(
    "line",
    [
        "bench mid --json tuning.json",
        "bench mid --json later.json",
        "bench collective --json records.json",
        "bench mid --plot photo.png",
        "tune 8x8x8 --json bench.json",
        "tune 8x8x8 --csv shapes.csv",
        "report sweep.jsonl --plot paper.pdf",
        f"{EXPLAIN} --plot logo.svg",
        "records export sweep.jsonl",
    ],
)
def test_a_file_of_another_kind_is_refused(run, line):
    Path("later.json").write_text('{"format": "tilewright-bench", "version": 12}')
    Path("photo.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    Path("paper.pdf").write_bytes(b"%PDF-1.5\n/Creator (Matplotlib)")
    Path("logo.svg").write_text("<svg/>")
    Path("shapes.csv").write_text("m,n,k\n8,8,8\n")
    before = contents()
    status, error = run(line)
    assert (status, contents()) == (2, before) and f"{line.split()[-1]!r} would overwrite a file that is not" in error


@pytest.mark.parametrize(
    "line",
    [
        *(f"{EXPLAIN} --plot plan.{suffix}" for suffix in ("png", "svg", "pdf")),
        "report sweep.jsonl --plot speed.png",
        "records export all.json",
        "records import records.json --force",
    ],
)
def test_a_command_replaces_its_own_output_whole_or_not_at_all(run, line):
    assert run(line)[0] == run(line)[0] == 0
    before = contents()
    with full_disk():
        status, error = run(line)
    assert (status, contents()) == (2, before) and error.splitlines()[-1].startswith("error: '")


def test_a_sweep_that_fills_the_disk_stops_and_can_be_continued(run):
    run(f"{SWEEP} --random 12 --out whole.jsonl")
    with full_disk(2000):
        status, error = run(f"{SWEEP} --random 12 --out cut.jsonl")
    assert status == 2 and "'cut.jsonl' cannot be written" in error and Path("cut.jsonl").stat().st_size == 2000
    assert run(f"{SWEEP} --random 12 --out cut.jsonl")[0] == 0
    assert Path("cut.jsonl").read_text().splitlines()[1:] == Path("whole.jsonl").read_text().splitlines()[1:]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_printed_gives_one_line_and_status_2():
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "tilewright", *EXPLAIN.split()]
        done = subprocess.run(command, env=variables, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr == "error: No space left on device; free some space, and run the command again\n"


def test_a_full_disk_is_not_counted_as_a_wrong_result():
    with pytest.raises(OSError), recording_failure([]):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_a_timeline_drawn_from_python_spares_other_files(tmp_path):
    (path := tmp_path / "paper.pdf").write_bytes(b"%PDF-1.5\n")
    with pytest.raises(ValueError, match="not a chart"):
        draw_timeline([Bar(0, 0, 1, "")], path, title="", row_label="", time_label="")


def test_a_replaced_file_keeps_its_link_and_its_permissions(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    link.symlink_to(file)
    assert obstacle_to_writing(link, None) is None and not file.exists()
    write_whole(link, "old")
    file.chmod(0o600)
    with RunOutput(link, lambda: "new", pytest.fail) as output:
        output.save()
        assert file.read_text() == "old"
        output.is_complete = True
    assert (link.is_symlink(), file.read_text(), file.stat().st_mode & 0o777) == (True, "new", 0o600)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_pipe_gets_the_last_state_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        reading, states = pool.submit(pipe.read_text), []
        assert obstacle_to_writing(pipe, None) is None
        with RunOutput(pipe, lambda: states[-1], pytest.fail) as output:
            for state in ("first", "last"):
                states.append(state)
                output.save()
        assert reading.result() == "last"
