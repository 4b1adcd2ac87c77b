"""The scripts in examples/ run as a user would run them."""

import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_example(name, *arguments, **variables):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    paths = os.pathsep.join(filter(None, (str(ROOT / "src"), os.environ.get("PYTHONPATH"))))
    environment = os.environ | variables | {"PYTHONPATH": paths}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def prefill_beside_decode(*arguments, **variables):
    return run_example("prefill_beside_decode.py", *arguments, **variables)


def test_with_no_gpu_it_says_so_in_one_line():
    done = prefill_beside_decode(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "This example needs a GPU, and torch finds none.\n")


@pytest.mark.gpu
def test_it_prints_a_row_for_each_scenario(tmp_path):
    picture = tmp_path / "trace.png"
    plot = ("--plot", picture) if importlib.util.find_spec("matplotlib") else ()
    done = prefill_beside_decode("--quick", *plot)
    assert done.returncode == 0, done.stdout + done.stderr

    _, *lines = done.stdout.split("\n\n")[1].splitlines()
    rows = {name: cells for name, _, *cells in (line.rsplit(maxsplit=5) for line in lines)}
    partitioned = [] if "Skipping the partitioned" in done.stdout else ["partitioned"]
    assert list(rows) == ["decode alone", "shared", "budgeted", *partitioned]
    for name, (steps, median_us, p99_us, tflops) in rows.items():
        assert int(steps) >= 100 and 0 < int(median_us) <= int(p99_us)
        assert tflops == "-" if name == "decode alone" else int(tflops) > 0
    assert not plot or picture.read_bytes().startswith(b"\x89PNG")


def test_a_converted_distilgpt2_writes_the_same_text():
    pytest.importorskip("transformers")
    done = run_example("convert_gpt2.py", "--tokens", "12", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    if "Cannot load" in done.stderr:
        pytest.skip(f"needs the Hugging Face hub. {done.stderr.splitlines()[-1]}")
    assert done.returncode == 0, done.stdout + done.stderr

    *rows, verdict = done.stdout.splitlines()
    texts = dict(row.split(maxsplit=1) for row in rows)
    assert texts["stock"] == texts["auto"] == texts["torch"] and len(texts["stock"].split()) > 12
    assert verdict == "With 25 layers switched, the texts match."


@pytest.mark.parametrize("steps", [50, pytest.param(500, marks=pytest.mark.gpu)])
def test_the_loss_in_fp8_follows_that_in_bf16(steps):
    done = run_example("train_moe_in_fp8.py", "--steps", str(steps))
    assert done.returncode == 0, done.stdout + done.stderr
    _, bf16, fp8, _ = done.stdout.splitlines()[-2].split()
    assert bf16 != fp8 and float(fp8) < 0.7 * math.log(256)


def test_lora_trains_over_a_quantised_base():
    pytest.importorskip("peft")
    done = run_example("lora_on_quantized.py", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr
    *_, first, _, last = done.stdout.rstrip(".\n").split()
    assert float(last) < 0.95 * float(first)
