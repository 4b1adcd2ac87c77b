"""The commands, as a user with no GPU meets them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command_line import meta

import tilewright as tw
from tilewright.commands.bench.candidates import ours
from tilewright.commands.bench.suites import MODELS
from tilewright.commands.cli import selftest
from tilewright.commands.cli.selftest import BAD_SIZES, PRODUCTS
from tilewright.ops import group_bounds
from tilewright.planning.devices import CATALOG
from tilewright.runtime.devices import has_triton

needs_triton = pytest.mark.skipif(not has_triton(), reason="needs Triton")


def in_new_process(*arguments, **variables):
    """The output of a command that must succeed. The process starts with no Triton loaded and no interpreter set."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(tw.__file__).parents[1],
        env=inherited | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_version_and_help(tilewright):
    assert tilewright("--version") == (0, f"tilewright {tw.__version__}\n", "")
    status, printed, _ = tilewright("")
    assert status == 0
    for command in ("bench", "demo", "explain", "selftest"):
        assert command in printed
        assert tilewright(f"{command} -h")[1].startswith(f"Usage: tilewright {command}")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("bench larg", ["'larg'", "large", "MxNxK"]),
        ("bench [/red]", ["'[/red]'"]),
        ("bench 12x13", ["'12x13'", "MxNxK"]),
        ("bench 0x8x8", ["'0x8x8'", "from 1"]),
        ("bench 8x8x2147483648", ["2147483647"]),
        ("bench mid --dtype int4", ["--dtype 'int4'", "bf16"]),
        ("bench mid --layout nt", ["--layout 'nt'", "row-col"]),
        ("bench mid --backend cublas", ["--backend 'cublas'", "hopper"]),
        ("bench random --count 0", ["--count 0", "1 or more"]),
        ("bench random --count many", ["--count", "'many'"]),
        ("bench random --multiple-of 0", ["--multiple-of 0"]),
        ("bench mid --json missing/out.json", ["--json 'missing/out.json'", "folder"]),
        ("bench mid --json .", ["--json '.'", "name a file"]),
        ("bench mid --plot out.txt", ["--plot 'out.txt'", ".png"]),
        ("bench mid --plot missing/out.png", ["--plot 'missing/out.png'"]),
        ("bench mid --plot out.png --json out.png", ["--plot 'out.png'", "--json"]),
        ("bench host --plot out.png", ["--plot 'out.png'", "empty"]),
        ("bench mid 16x248077x2560 --json out.json", ["GPU", "selftest"]),
        ("bench", ["SUITE", "bench --help"]),
        ("benchmark", ["'benchmark'"]),
        ("explain 8x8", ["'8x8'"]),
        ("explain 8x8x8 --device h1000", ["'h1000'", *CATALOG]),
        ("explain 8x8x8 --schedule fast", ["--schedule 'fast'", "stream_k"]),
        ("explain 8x8x8 --activation tanh", ["--activation 'tanh'", "swiglu"]),
        ("explain 8x9x8 --activation swiglu", ["9", "even"]),
        ("explain 8x8x8 --sms -1", ["--sms -1"]),
        ("explain 8x8x8 --groups 0", ["--groups 0", "65536"]),
        ("explain 8x8x8 --groups 65537", ["--groups 65537", "65536"]),
        ("explain 8x8x8 --groups 2 --pass backward", ["--pass 'backward'", "wgrad"]),
        ("explain 8x8x8 --groups 2 --batch 3", ["--batch 3", "--groups"]),
        ("explain 8x8x8 --groups 2 --layout row-row", ["--layout 'row-row'", "--pass"]),
        ("explain 8x9x8 --groups 2 --activation swiglu", ["9", "even"]),
        ("explain 8x1000000000x1000000000 --groups 64", ["smaller"]),
        ("explain 8x8x8 --pass wgrad", ["--pass 'wgrad'", "--groups"]),
        ("explain 8x8x8 --schedule static", ["--schedule 'static'", "stream_k"]),
        ("explain 8x8x8 --batch 0", ["--batch 0"]),
        ("explain 2147483647x2147483647x8", ["smaller"]),
        ("explain 8x8x8 --device a100 --backend hopper", ["hopper"]),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_file(tilewright, tmp_path, command, words):
    status, printed, error = tilewright(command)
    assert (status, printed) == (2, "")
    assert error.startswith("error: ") and error.count("\n") == 1
    assert [word for word in words if word not in error] == []
    assert list(tmp_path.iterdir()) == []


def test_a_run_that_cannot_start_keeps_earlier_results(tilewright, tmp_path):
    (tmp_path / "out.json").write_text(earlier := '{"format": "tilewright-bench", "version": 1}')
    assert "GPU" in tilewright("bench mid --json out.json")[2]
    assert (tmp_path / "out.json").read_text() == earlier


def test_plot_without_matplotlib_says_how_to_get_it(tilewright, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in tilewright("bench mid --plot out.png")[2]


@pytest.mark.parametrize("shape", ["1100x4096x2048", "1100X4096X2048", "1100×4096×2048"])
def test_explain_prints_the_plan(tilewright, shape):
    plan = tw.explain(meta(1100, 2048), meta(4096, 2048).T, device="h100")
    assert tilewright(f"explain {shape} --device h100") == (0, f"{plan}\n", "")


def test_explain_says_when_it_assumes_a_card(tilewright):
    status, printed, note = tilewright("explain 64x64x64")
    assert (status, printed) == tilewright("explain 64x64x64 --device h100")[:2]
    assert "No GPU" in note and "h100" in note


def test_explain_passes_on_every_option(tilewright):
    a, b, bias = (meta(*shape, dtype=torch.float16) for shape in ((3, 2048, 1100), (3, 2048, 4096), (4096,)))
    how = {"sms": 48, "schedule": "stream_k", "backend": "triton", "batch_invariant": True}
    plan = tw.explain(a.mT, b, device="h200", bias=bias, activation="swiglu", **how)
    _, printed, _ = tilewright(
        "explain 1100x4096x2048 --device h200 --dtype fp16 --layout col-row --batch 3 --bias --activation swiglu "
        "--sms 48 --schedule stream_k --backend triton --batch-invariant"
    )
    assert printed == f"{plan}\n"


@pytest.mark.parametrize("option", ["", "--pass forward", "--pass dgrad", "--pass wgrad"])
def test_explain_plans_each_pass_of_a_grouped_product(tilewright, option):
    x, dy, weights, offs = meta(4000, 2048), meta(4000, 768), meta(16, 768, 2048), meta(16, dtype=torch.int32)
    a, b = {"--pass dgrad": (dy, weights), "--pass wgrad": (dy.T, x)}.get(option, (x, weights.mT))
    plan = tw.explain(a, b, offs=offs, device="h100", schedule="dynamic")
    command = f"explain 4000x768x2048 --groups 16 {option} --device h100 --schedule dynamic"
    assert tilewright(command) == (0, f"{plan}\n", "")


def test_explain_needs_no_triton():
    program = "import sys; sys.modules['triton'] = None; from tilewright.commands.cli import main; main()"
    printed = in_new_process("-c", program, "explain", "512x512x512", "--device", "h100", "--dtype", "tf32")
    assert "512x512x512 tf32" in printed


@needs_triton
@pytest.mark.newest
def test_selftest_runs_the_portable_kernels_under_the_interpreter():
    printed = in_new_process("-m", "tilewright", "selftest", CUDA_VISIBLE_DEVICES="")
    assert "interpreter" in printed
    assert len(re.findall(r" ok  (up: )?triton ", printed)) == len(PRODUCTS)
    assert all(word in printed for word in ("dgrad", "wgrad", "lists", "experts"))
    assert all(schedule in printed for schedule in ("data_parallel", "split_k", "stream_k"))
    assert f"{len(PRODUCTS)} of {len(PRODUCTS)} products agree" in printed


@pytest.mark.parametrize(("case", "options"), BAD_SIZES, ids=["rows", "depth"])
def test_selftests_bad_sizes_are_clamped_once_past_the_host(kernel_target, monkeypatch, case, options):
    monkeypatch.setattr(group_bounds, "values_to_check", lambda offs: None)
    ours(case, kernel_target.backend, **options).check(case.operands(kernel_target.device))


def test_selftest_without_triton_says_that_no_kernel_ran():
    program = "import sys; sys.modules['triton'] = None; from tilewright.commands.cli import main; main()"
    printed = in_new_process("-c", program, "selftest", CUDA_VISIBLE_DEVICES="")
    assert "none of our kernels" in printed
    assert f"{len(PRODUCTS)} of {len(PRODUCTS)} products agree" in printed


@pytest.mark.parametrize("command", ["selftest", "demo"])
def test_a_wrong_result_fails_the_command(tilewright, monkeypatch, command):
    matmul, grouped_matmul, moe = tw.matmul, tw.grouped_matmul, tw.moe
    monkeypatch.setattr(selftest, "has_triton", lambda: False)
    monkeypatch.setattr(tw, "matmul", lambda *operands, **options: matmul(*operands, **options).mul_(1.05))
    monkeypatch.setattr(tw, "grouped_matmul", lambda a, b, **options: grouped_matmul(a, b, **options | {"alpha": 1.05}))
    monkeypatch.setattr(tw, "moe", lambda **arguments: 1.05 * moe(**arguments))
    status, printed, _ = tilewright(command)
    assert status == 1
    assert "FAILED" in printed and "\n0 of " in printed


@needs_triton
@pytest.mark.newest
def test_demo_labels_what_ran_and_what_is_predicted():
    checked, predicted = in_new_process("-m", "tilewright", "demo", CUDA_VISIBLE_DEVICES="").split("On an H100")
    assert "interpreter" in checked and "float64" in checked and " triton " in checked
    assert "predictions, not measurements" in predicted
    assert all(case.title in predicted for case in MODELS)


@pytest.mark.gpu
def test_selftest_on_the_gpu():
    assert torch.cuda.get_device_name() in in_new_process("-m", "tilewright", "selftest")
