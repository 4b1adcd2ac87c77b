"""The package installs from a wheel and from a git URL, and runs away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The build backend is a development dependency, so nothing is downloaded.
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")

pytest.importorskip("hatchling")


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_of(source):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=source)
    (wheel,) = (source / "dist").glob("tilewright-*-py3-none-any.whl")
    return wheel


def git_url_of(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    settings = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *settings, "commit", "--message", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


def modules_under(folder):
    return {path.relative_to(folder) for path in folder.glob("tilewright/**/*.py")}


@pytest.mark.parametrize("requirement_of", [wheel_of, git_url_of])
def test_installs_and_runs_outside_the_checkout(requirement_of, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, requirement_of(source), cwd=tmp_path)

    assert modules_under(site) == modules_under(source / "src")
    assert (site / "tilewright" / "py.typed").is_file()
    (metadata,) = site.glob("tilewright-*.dist-info")
    assert (metadata / "licenses" / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()

    program = "import torch, tilewright as tw; print(tw.__file__, tw.__version__, sep='\\n');"
    program += "print(tw.matmul(torch.ones(2, 3), torch.ones(3, 1)).tolist())"
    location, version, product = run(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(site)).splitlines()
    assert Path(location).is_relative_to(site)
    assert metadata.name == f"tilewright-{version}.dist-info"
    assert product == "[[3.0], [3.0]]"

    script = site / "bin" / "tilewright"
    plan = run(script, "explain", "1100x4096x4096", "--device", "h100", cwd=tmp_path, PYTHONPATH=str(site))
    assert "1100x4096x4096" in plan
    assert "predicted" in plan
