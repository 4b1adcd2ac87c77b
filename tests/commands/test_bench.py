"""The benchmark method, dry-run on a CPU against a mock of torch.cuda."""

import functools
import itertools
import json
import statistics
import subprocess
import sys
import types
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from command_line import bench
from disks import full_disk
from mock_cuda import LEAD_IN, MockCuda
from rich.console import Console

import tilewright as tw
from tilewright.commands.bench import candidates, drawn_cases, environment, host, startup, suites
from tilewright.commands.bench.cases import LAYOUTS, Case, GroupedCase
from tilewright.commands.bench.moe import MoeCase
from tilewright.commands.bench.report import print_suite
from tilewright.commands.bench.results import Row, SuiteResult, suite_from_json
from tilewright.commands.bench.suites import SUITES, Race
from tilewright.measure import baselines, timing
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.results import Measurement
from tilewright.planning import tuned
from tilewright.spec.plan import Request

TORCH_US, HOPPER_US, AUTO_US, NEIGHBOUR_US = 300.0, 200.0, 150.0, 100.0


@pytest.fixture
def cuda(monkeypatch):
    return MockCuda(monkeypatch)


@pytest.fixture
def card(cuda, monkeypatch):
    """A mock H100: the planner is real, the CPU computes every product, and each takes a set time."""
    if not environment.has_triton():
        pytest.skip("bench needs Triton")
    make_operands, explain, torch_product = Case.operands, tw.explain, baselines._dense
    cuda.precompiled, cuda.products, cuda.kernels, cuda.tamper = [], [], 0, lambda out, backend: None

    def operands(case, device, seed=0):
        return make_operands(case, "cpu" if device == "cuda" else device, seed)

    def matmul(a, b, *, backend, out=None, bias=None, activation=None, c=None, **options):
        cuda.products.append((len(a), backend))
        cuda.launch(backend, AUTO_US if backend == "auto" else HOPPER_US)
        if out is not None and cuda.capturing is None:
            wide = [None if each is None else each.double() for each in (a, b, bias, c)]
            out.copy_(candidates._functional_product(*wide, activation))
            cuda.tamper(out, backend)

    def timed_torch_product(a, *rest):
        cuda.launch("torch", NEIGHBOUR_US if len(a) % 8 == 0 else TORCH_US)
        return torch_product(a, *rest)

    monkeypatch.setattr(Case, "operands", operands)
    monkeypatch.setattr(tw, "matmul", matmul)
    monkeypatch.setattr(tw, "explain", lambda a, b, device, **options: explain(a, b, device="h100", **options))
    monkeypatch.setattr(baselines, "_dense", timed_torch_product)
    monkeypatch.setattr(environment, "copy_bandwidth_gb_s", lambda: 3000.0)
    compilers = {
        "tilewright.measure.precompile": types.SimpleNamespace(precompile=cuda.precompiled.extend),
        "tilewright.runtime.compiler": types.SimpleNamespace(compiled_count=lambda: cuda.kernels),
    }
    for name, module in compilers.items():
        monkeypatch.setitem(sys.modules, name, module)
    return cuda


def test_race_gives_microseconds_a_call_free_of_the_graph_launch(cuda):
    calls = {"short": lambda: cuda.launch("short", 3.0), "long": lambda: cuda.launch("long", 2500.0)}
    assert timing.time_graphs(calls, [(), ()]) == pytest.approx({"short": 3.0, "long": 2500.0}, rel=0.02)
    longest = {kernels[1][0]: sum(us for _, us in kernels) for kernels in cuda.replays}
    assert longest["short"] < 2 * timing.REPLAY_US
    assert longest["long"] == 5000


def test_race_rotates_operands_and_who_goes_first(cuda):
    calls = {name: lambda index, name=name: cuda.launch((name, index), 100.0) for name in "abc"}
    timing.time_graphs(calls, [(0,), (1,), (2,)])
    timed = cuda.replays[-2 * 3 * timing.ROUNDS :: 2]
    assert "".join(kernels[1][0][0] for kernels in timed) == "abcbcacab" * 3
    assert [index for (_, index), _ in timed[0][1::2]] == [0, 1, 2] * 4


@pytest.mark.parametrize("sustained", [False, True])
@pytest.mark.parametrize("race", [timing.time_graphs, timing.time_eagerly])
def test_every_call_follows_the_lead_in_which_stays_in_its_time(cuda, monkeypatch, race, sustained):
    monkeypatch.setattr(timing, "SUSTAINED_US", 1e4)
    cuda.lead_in_us = 2.0
    calls = {"one": lambda: cuda.launch("one", 3.0), "two": lambda: [cuda.launch("two", 4.0) for _ in range(2)]}
    assert race(calls, [(), ()], sustained=sustained) == pytest.approx({"one": 5, "two": 10}, rel=0.01)
    for names in ([name for name, _ in kernels] for kernels in cuda.replays):
        assert names in ([LEAD_IN, "one"] * (len(names) // 2), [LEAD_IN, "two", "two"] * (len(names) // 3))
    assert timing.lead_in_us() == pytest.approx(2, rel=0.02)


def test_a_speedup_has_the_lead_in_and_a_rate_has_not(card, tmp_path, capsys):
    card.lead_in_us = 100.0
    assert bench("17x33x20", "--json", tmp_path / "out.json") == 0
    (stored,) = json.loads((tmp_path / "out.json").read_text())["suites"]
    suite = suite_from_json(stored, [Case(17, 33, 20)])
    (row,) = suite.rows
    assert (suite.method, row.lead_in_us) == ("after a torch kernel", pytest.approx(100, rel=0.01))
    assert (row.timings["ours"].us, row.ratios["ours"]) == pytest.approx((300, 4 / 3), rel=0.01)
    assert (row.tflops * 1e6, row.gb_s * 1e3) == pytest.approx((row.case.flops / 200, row.case.bytes_moved / 200), 0.01)
    assert "Each call follows a torch kernel of 100.0 us" in capsys.readouterr().out


def test_race_takes_the_median(cuda, monkeypatch):
    times = iter([2000, *[2000, 9000, 1500] * 3])
    monkeypatch.setattr(timing, "elapsed_us", lambda enqueue: next(times))
    assert timing.time_graphs({"noisy": lambda: None}, [()]) == {"noisy": 2000}


@pytest.mark.parametrize("race", [timing.time_graphs, timing.time_eagerly])
def test_a_sustained_race_runs_each_for_seconds_and_a_slowing_chip_favours_none(cuda, monkeypatch, race):
    stints, elapsed_us = [], timing.elapsed_us

    def on_a_slowing_chip(enqueue, warm_up=None):
        us = elapsed_us(enqueue, warm_up)
        if us < 1e6:
            return us
        stints.append(us)
        return us * (1 + len(stints) / 10)

    monkeypatch.setattr(timing, "elapsed_us", on_a_slowing_chip)
    calls = {"slow": lambda: cuda.launch("slow", 8000.0), "fast": lambda: cuda.launch("fast", 2000.0)}
    assert race(calls, [(), ()], sustained=True) == pytest.approx({"slow": 10000, "fast": 2500}, rel=0.01)
    assert stints == pytest.approx([3e6] * 4, rel=0.01)


def test_a_call_that_raises_leaves_no_capture_open(cuda):
    def uncapturable():
        if cuda.capturing:
            raise RuntimeError("not while capturing")

    with pytest.raises(RuntimeError, match="not while capturing"):
        timing.time_graphs({"bad": uncapturable}, [()])
    assert cuda.capturing is None


def test_bandwidth_counts_bytes_read_and_written(cuda, monkeypatch):
    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda size, dtype, device: zeros(size, dtype=dtype))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (4_000_000, 8_000_000))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: cuda.launch("copy", 1.0))
    assert timing.copy_bandwidth_gb_s() == pytest.approx(2000)


@pytest.mark.parametrize("case", [*suites.MID[::4], *suites.DECODE[::3], *suites.EPILOGUE], ids=str)
def test_rotating_operands_exceed_200_mb_in_at_most_16_sets(case):
    each = sum(tensor.nbytes for tensor in case.operands("meta") if tensor is not None)
    assert 2 <= case.operand_sets <= 16
    assert each * case.operand_sets > 200e6 or case.operand_sets == 16


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_have_the_layout_asked_for(layout):
    a, b, _, _, out, *_ = Case(3, 5, 7, layout=layout).operands("cpu")
    assert (a.shape, b.shape, out.shape) == ((3, 7), (7, 5), (3, 5))
    assert "-".join("row" if each.stride(1) == 1 else "col" for each in (a, b)) == layout


def test_random_shapes_are_log_uniform_and_follow_the_seed():
    sizes = [size for case in suites.random_suite(count=1000).cases for size in (case.m, case.n, case.k)]
    assert 128 <= min(sizes) < 140 and 8000 < max(sizes) <= 8192
    assert statistics.quantiles(sizes) == pytest.approx([362, 1024, 2896], rel=0.12)
    assert suites.random_suite(seed=1).cases == suites.random_suite(seed=1).cases != suites.random_suite(seed=2).cases
    assert suites.random_suite(multiple_of=8).cases == tuple(case.neighbour for case in SUITES["random"].cases)


# A whole layer has no plan. `test_bench_layers.py` runs those.
OF_PRODUCTS = [name for name, suite in SUITES.items() if isinstance(suite, Race) and name not in ("moe", "mlp")]


@pytest.mark.parametrize("name", [name for name in OF_PRODUCTS if "fp8" not in name and name != "four-bit"])
def test_every_case_of_a_suite_has_a_hopper_plan(card, name):
    suite = SUITES[name]
    for case in suite.cases:
        (ours,) = (each for each in suite.candidates(case, "hopper") if each.role == "ours")
        assert {plan.backend for plan in ours.plans("h100").values()} == {"hopper"}


def test_a_seed_gives_the_random_shapes_that_it_gave_in_a_released_sweep():
    assert suites.random_suite(seed=5, count=2).cases == (Case(1707, 2799, 3495), Case(6448, 2777, 5931))


DRAWN = {
    "random-decode": lambda case: case.m <= 64 and case.n % 8 == case.k % 8 == 0,
    "random-mid": lambda case: 128 <= case.m <= 4096 and case.neighbour == case,
    "random-odd": lambda case: case.n % 8 or case.k % 8,
    "short-k": lambda case: 256 <= case.k <= 1024 and all(4096 <= size <= 16384 for size in (case.m, case.n)),
    "random-grouped-odd": lambda case: case.k % 8 and not case.n % 8 and 128 <= case.m / len(case.sizes) <= 512,
    "fp32": lambda case: case.shape["dtype"] in ("fp32", "tf32"),
    "random-fp8": lambda case: case.shape["scale_b"] == "128x128" and case.shape["k"] % 128 == 0,
}


@pytest.mark.parametrize("seed", [1, 2, -3])
def test_each_seed_draws_new_cases_of_each_suite_s_kind(seed):
    drawn = {suite.name: suite.cases for suite in suites.drawn_suites(seed)}
    assert drawn == {suite.name: suite.cases for suite in suites.drawn_suites(seed)} and drawn.keys() == DRAWN.keys()
    cubes = {f"{side}x{side}x{side} fp32" for side in (512, 1024, 4096, 8192)}
    for name, cases in drawn.items():
        fixed = set(map(str, set(cases) & set(SUITES[name].cases)))
        assert all(map(DRAWN[name], cases)) and fixed == (cubes if name == "fp32" else set()), name


def test_the_seed_reaches_a_drawn_suite_whose_kinds_are_summed_up_apart(card, monkeypatch, tmp_path):
    def shrunk(draw, short_k=drawn_cases.short_k):
        return (replace(case, m=case.m // 256, n=case.n // 128, k=8) for case in short_k(draw))

    monkeypatch.setattr(drawn_cases, "short_k", shrunk)
    monkeypatch.setattr(Case, "operand_sets", 2)
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda *arguments: timed(function, *arguments))
    timed = lambda function, *arguments: card.launch("compiled", 80.0) or function(*arguments)  # noqa: E731
    assert bench("short-k", "--seed", 7, "--json", tmp_path / "out.json") == 0
    (stored,) = json.loads((tmp_path / "out.json").read_text())["suites"]
    (expected,) = (suite for suite in suites.drawn_suites(7) if suite.name == "short-k")
    assert [row["label"] for row in stored["rows"]] == list(map(str, expected.cases))
    assert all(("compiled" in row["timings"]) == (row["family"] != "plain") for row in stored["rows"])
    assert stored["family_summaries"]["swiglu"]["ours"]["geomean"] == pytest.approx(80 / HOPPER_US, rel=0.01)


def test_the_compiled_baseline_takes_more_shapes_than_dynamo_would_recompile_for(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    with torch._dynamo.config.patch(recompile_limit=2):
        for m in (8, 16, 24):
            *_, compiled = candidates.against_compiled_torch(Case(m, 8, 8, activation="gelu"), "hopper")
            compiled.check(compiled.case.operands("cpu"))


@pytest.mark.parametrize("case", suites.THIN, ids=str)
def test_a_thin_case_can_be_run_and_checked(case):
    sizes = {name: size if (size := getattr(case, name)) <= 32 else 40 + size % 8 for name in ("m", "n", "k", "batch")}
    case = replace(case, **sizes)
    for candidate in SUITES["thin"].candidates(case, "torch"):
        candidate.check(case.operands("cpu"))


def test_stream_k_races_the_same_tile(card):
    suite = SUITES["stream-k"]
    baseline, ours = (each.plan("h100") for each in suite.candidates(suite.cases[0], "hopper")[:2])
    assert (baseline.schedule, ours.schedule) == ("data_parallel", "stream_k")
    assert (baseline.tile, baseline.stages) == (ours.tile, ours.stages)


@pytest.mark.parametrize("case", suites.EPILOGUE, ids=str)
def test_epilogues_have_an_eager_and_a_compiled_baseline_that_do_the_whole_job(monkeypatch, case):
    monkeypatch.setattr(torch, "compile", mock.Mock(wraps=functools.partial(torch.compile, backend="eager")))
    case = replace(case, m=9, n=32, k=24, dtype="fp32")
    eager, compiled = (each for each in SUITES["epilogue"].candidates(case, "hopper") if each.role == "baseline")
    operands = case.operands("cpu")
    for compilations, baseline in enumerate((eager, compiled, compiled)):
        epilogue = {"bias": operands.bias, "activation": case.activation, "c": operands.c}
        assert_accurate(baseline(operands), operands.a, operands.b, **epilogue)
        assert torch.compile.call_count == min(compilations, 1)


def test_the_ratio_is_the_fastest_baseline_over_ours():
    timings = {
        "torch": Measurement("baseline", 30),
        "compiled": Measurement("baseline", 20),
        "ours": Measurement("ours", 10),
    }
    fast, slow = Row(Case(1, 1, 1), timings), Row(Case(2, 2, 2), timings | {"ours": Measurement("ours", 40)})
    assert SuiteResult("", "", [fast, slow]).summaries == {"ours": (pytest.approx(1), 0.5, "2x2x2", 2)}


def test_a_torch_baseline_that_computes_something_else_fails(monkeypatch):
    case = Case(8, 8, 8, bias=True)
    monkeypatch.setattr(baselines, "_dense", lambda a, b, *rest: a @ b)
    with pytest.raises(AssertionError, match="float64"):
        candidates.Torch("torch", "baseline", case).check(case.operands("cpu"))


def test_a_result_that_is_never_written_fails_even_after_a_right_one(card, monkeypatch):
    candidate = candidates.ours(Case(8, 8, 8), "hopper")
    operands = candidate.case.operands("cpu")
    candidate.check(operands)
    monkeypatch.setattr(tw, "matmul", lambda *operands, **options: None)
    with pytest.raises(AssertionError, match="nan"):
        candidate.check(operands)


def test_bench_prints_stores_and_plots(card, tmp_path, capsys):
    stored, picture = tmp_path / "[red]results.json", tmp_path / "ratios.png"
    assert bench("17x33x20", "9×40X24", "--dtype", "fp16", "--json", stored, "--plot", picture) == 0

    document = json.loads(stored.read_text())
    assert (document["format"], document["version"], document["backend"]) == ("tilewright-bench", 1, "hopper")
    assert document["environment"].keys() >= {"card", "sms", "bandwidth_gb_s", "tf32", "versions", "date"}
    (suite,) = document["suites"]
    assert suite.keys() >= {"name", "description", "complete", "rows", "figures", "errors", "summary"}
    row = suite["rows"][0]
    assert row["case"].items() >= {"m": 17, "n": 33, "k": 20, "dtype": "fp16", "layout": "row-col"}.items()
    assert row["ratios"] == pytest.approx({"ours": 1.5, "auto": 2, "neighbour": 0.5}, rel=0.01)
    assert row["timings"]["ours"].keys() >= {"role", "us", "plan", "predicted_us"}
    assert row["timings"]["ours"]["plan"] in {plan.summary for plan in card.precompiled}
    assert suite["summary"]["ours"].keys() >= {"geomean", "worst", "worst_case", "cases"}

    printed = capsys.readouterr().out
    (line,) = (line for line in printed.splitlines() if line.startswith("17x33x20"))
    assert "1.50" in line and row["timings"]["ours"]["plan"] in line
    assert "Mock H100" in printed and torch.__version__ in printed and "\x1b" not in printed
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_sustained_times_are_printed_and_stored_beside_the_bursts(card, monkeypatch, tmp_path, capsys):
    def throttled(runs):
        return {name: timing.elapsed_us(run) * (2 if name == "ours" else 1) for name, run in runs.items()}

    monkeypatch.setattr(timing, "_sustained_means", throttled)
    assert bench("17x33x20", "--sustained", "--json", tmp_path / "out.json") == 0
    (suite,) = json.loads((tmp_path / "out.json").read_text())["suites"]
    (row,) = suite["rows"]
    assert row["timings"]["ours"]["sustained_us"] == pytest.approx(2 * HOPPER_US, rel=0.01)
    assert (row["ratios"]["ours"], row["sustained_ratios"]["ours"]) == pytest.approx((1.5, 0.75), rel=0.01)
    assert suite["sustained_summary"]["ours"]["geomean"] == pytest.approx(0.75, rel=0.01)
    printed = capsys.readouterr().out
    (line,) = (line for line in printed.splitlines() if line.startswith("17x33x20"))
    assert "1.50" in line and "0.75" in line and "ours speedup, sustained: geomean 0.7" in printed


@pytest.mark.parametrize("suite", ["host", "collective"])
def test_sustained_is_refused_where_it_would_time_nothing(suite, capsys):
    assert bench(suite, "--sustained") == 2
    assert f"--sustained cannot time the suite {suite!r}" in capsys.readouterr().err


def test_one_wrong_element_fails_its_case_and_the_rest_still_run(card, tmp_path, capsys):
    card.tamper = lambda out, backend: out[3, 5].add_(1) if (len(out), backend) == (17, "hopper") else None
    assert bench("17x33x20", "9x40x24", "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg") == 1
    wrong, right = json.loads((tmp_path / "out.json").read_text())["suites"][0]["rows"]
    assert "element [3, 5]" in wrong["errors"][0] and "ours" not in wrong["timings"]
    assert right["errors"] == [] and "ours" in right["ratios"]
    printed = capsys.readouterr().out
    assert "FAILED 17x33x20: ours" in printed and "over 1 of 2 cases" in printed


def test_a_broken_gpu_ends_the_run_and_keeps_what_was_measured(card, tmp_path, capsys):
    card.tamper = lambda out, backend: setattr(card, "broken", len(out) == 9)
    assert bench("17x33x20", "9x40x24", "5x8x8", "--json", tmp_path / "out.json") == 1
    (suite,) = json.loads((tmp_path / "out.json").read_text())["suites"]
    assert [bool(row["timings"]) for row in suite["rows"]] == [True, False]
    assert not suite["complete"]
    assert "illegal memory access" in capsys.readouterr().out


def test_only_a_complete_run_replaces_earlier_results(card, tmp_path, capsys):
    def labels_in(name):
        return [row["label"] for row in json.loads((tmp_path / name).read_text())["suites"][0]["rows"]]

    outputs = "--json", tmp_path / "out.json", "--plot", (picture := tmp_path / "out.svg")
    assert bench("5x8x8", *outputs) == bench("17x33x20", *outputs) == 0
    assert labels_in("out.json") == ["17x33x20"] and len(list(tmp_path.iterdir())) == 2
    drawn, card.tamper = picture.read_bytes(), lambda out, backend: setattr(card, "broken", len(out) == 9)
    assert bench("5x8x8", "9x40x24", *outputs) == 1 and "out.json.partial" in capsys.readouterr().err
    assert (labels_in("out.json"), labels_in("out.json.partial")) == (["17x33x20"], ["5x8x8", "9x40x24"])
    assert picture.read_bytes() == drawn


def test_a_full_disk_leaves_earlier_results_whole(card, tmp_path, capsys):
    stored = tmp_path / "out.json"
    assert bench("17x33x20", "--json", stored) == 0
    before = stored.read_bytes()
    with full_disk():
        assert bench("5x8x8", "--json", stored) == 2
    assert "out.json" in capsys.readouterr().err
    assert (list(tmp_path.iterdir()), stored.read_bytes()) == ([stored], before)


def test_other_cards_run_the_portable_kernels(card, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    assert bench("9x40x24") == 0
    assert {backend for _, backend in card.products} == {"triton", "auto"}
    assert bench("9x40x24", "--backend", "hopper") == 2
    assert "use triton" in capsys.readouterr().err


def test_host_times_each_new_m_once_and_takes_the_mean(card, monkeypatch):
    monkeypatch.setattr(host, "MAX_M", 64)
    monkeypatch.setattr(host, "time", types.SimpleNamespace(perf_counter_ns=lambda: card.now_us * 1e3))
    monkeypatch.setattr(torch, "mm", lambda a, b, out=None: card.launch("torch", 10) or torch.matmul(a, b, out=out))
    matmul = tw.matmul

    def uneven_matmul(a, b, **options):
        card.launch("planning", 3100 * (len(a) == 33))
        card.launch("compiling", 1e6 * (len(a) == 17))
        card.kernels += len(a) == 17
        matmul(a, b, **options)

    monkeypatch.setattr(tw, "matmul", uneven_matmul)
    figures = {figure.name: figure.value for figure in host.new_m_each_call("hopper")}
    assert figures == pytest.approx({"new M: torch": 10, "new M: ours": 300, "new M: ours over torch": 30})
    assert Counter(m for m, _ in card.products if m % 2) == Counter(range(1, 64, 2))


@pytest.fixture
def layers(card, monkeypatch):
    """The host suite's other calls: ours take 20 us under `auto` and 40 on a named backend, and torch's 10."""

    def timed(function, is_ours):
        def call(*arguments, backend="auto"):
            card.launch("host", 10 if not is_ours else 20 if backend == "auto" else 40)
            return function(*arguments) * (card.error if is_ours else 1)

        return call

    linear, grouped_mm, operands = torch.nn.functional.linear, torch._grouped_mm, GroupedCase.operands
    card.error = 1
    monkeypatch.setattr(host, "F", types.SimpleNamespace(linear=timed(linear, False)))
    monkeypatch.setattr(torch, "_grouped_mm", timed(grouped_mm, False))
    monkeypatch.setattr(tw, "linear", timed(linear, True))
    monkeypatch.setattr(tw, "grouped_matmul", timed(grouped_mm, True))
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=lambda function, **options: function))
    monkeypatch.setattr(GroupedCase, "operands", lambda case, device: operands(case, device.replace("cuda", "cpu")))
    monkeypatch.setattr(host, "time", types.SimpleNamespace(perf_counter_ns=lambda: card.now_us * 1e3))
    for name, value in (("MAX_M", 64), ("CALLS_PER_ROUND", 3), ("LAYER_CALLS_PER_ROUND", 2)):
        monkeypatch.setattr(host, name, value)
    card.mm_us = 10
    monkeypatch.setattr(tw, "enable", lambda: setattr(card, "mm_us", 13))
    monkeypatch.setattr(tw, "disable", lambda: setattr(card, "mm_us", 10))
    monkeypatch.setattr(
        torch, "mm", lambda a, b, out=None: card.launch("torch", card.mm_us) or torch.matmul(a, b, out=out)
    )
    return card


def test_host_suite_runs_from_the_command(layers, tmp_path, capsys):
    assert bench("host", "--json", tmp_path / "out.json") == 0
    stored = json.loads((tmp_path / "out.json").read_text())["suites"][0]["figures"]
    figures = {figure["name"]: figure["value"] for figure in stored}
    assert all(value > 0 for name, value in figures.items() if not name.endswith("added"))
    assert figures["mm under tw.enable: added"] == pytest.approx(3) and layers.mm_us == 10
    assert "repeated shape: ours over torch" in capsys.readouterr().out
    for row in ("linear", "grouped", "linear with backward", "grouped with backward", "linear compiled"):
        assert (figures[f"{row}: torch over ours"], figures[f"{row}: torch over auto"]) == pytest.approx((0.25, 0.5))
    assert torch.compile.call_count == 3
    assert {plan.problem.groups.cut for plan in layers.precompiled if plan.problem.groups} == {"rows", "depth"}


@pytest.mark.parametrize("mode", ["eager", "backward"])
@pytest.mark.parametrize("probe", [host.linear, host.grouped])
def test_host_times_no_layer_that_is_wrong(layers, probe, mode):
    layers.error = 1.1
    with pytest.raises(AssertionError, match="away from"):
        list(probe(mode, "hopper"))


def test_startup_counts_the_kernels_that_come_after_warming_up(card, monkeypatch):
    def moe(x, *arguments, backend, **options):
        card.kernels += len(x) in (1, 7) and len(x) not in seen
        seen.append(len(x))
        return real(x, *arguments, **options)

    seen, real, operands = [], tw.moe, MoeCase.operands
    monkeypatch.setattr(startup, "EXPERTS", MoeCase(40, experts=4, top_k=2, hidden=32, intermediate=16))
    monkeypatch.setattr(MoeCase, "operands", lambda case, device: operands(case, "cpu"))
    monkeypatch.setattr(tw, "moe", moe)
    monkeypatch.setattr(tw, "warm_up", seen.append)
    figures = {figure.name: figure.value for figure in startup.expert_figures(0.25, "hopper")}
    assert figures["compiled after warming up"] == 1 and seen == [32, 1, 40, *range(1, 41), 40]


def test_startup_sweeps_every_m(card, monkeypatch):
    monkeypatch.setattr(startup, "FIRST_CALL", Case(16, 16, 16))
    monkeypatch.setattr(startup, "SWEEP", Case(40, 16, 16))
    card.tamper = lambda out, backend: setattr(card, "kernels", len(out) // 10)
    figures = {figure.name: figure.value for figure in startup.cold_figures(0.25, "hopper")}
    assert (figures["import"], figures["sweep of M"]) == (0.25, 4)
    assert [m for m, _ in card.products] == [16, 16, *range(1, 41)]


def test_startup_reports_the_call_with_the_most_scratch(card, monkeypatch):
    peaks = iter([5 * 2**20, 9 * 2**20])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 2**20)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: next(peaks))
    (figure,) = startup.peak_scratch([Case(8, 8, 8), Case(16, 8, 8)], "hopper")
    assert figure.value == 8 and figure.detail.endswith("16x8x8")


def test_startup_uses_a_fresh_process_with_an_empty_cache(monkeypatch):
    probe = "cold_figures = lambda seconds, backend: [(backend, len(os.listdir(os.environ['TRITON_CACHE_DIR'])), 's')]"
    program = startup._FRESH_PROCESS.replace("print(", f"import os; startup.{probe}; print(")
    monkeypatch.setattr(startup, "_FRESH_PROCESS", program)
    monkeypatch.setenv("PYTHONPATH", tw.__path__[0].removesuffix("tilewright"))
    assert list(startup.in_fresh_process(startup.cold_figures, "hopper")) == [("hopper", 0, "s", "")]

    monkeypatch.setattr(startup, "_FRESH_PROCESS", "raise MemoryError('no room')")
    with pytest.raises(RuntimeError, match="status 1: MemoryError: no room"):
        list(startup.in_fresh_process(startup.cold_figures, "hopper"))


@pytest.mark.parametrize(
    ("name", "width"), list(itertools.product(["odd", "epilogue", "demo", "decode", "grouped-odd", "moe"], [80, 120]))
)
def test_tables_fit_the_terminal_with_no_shape_or_number_cut(name, width):
    suite, plan = SUITES[name], "hopper 128x256x64 data_parallel on 132 CTAs, repack a and b"
    rows = [Row(case) for case in suite.cases]
    for row in rows:
        for each in suite.candidates(row.case, "hopper"):
            row.timings[each.name] = Measurement(each.role, 12345.6, *((plan, 11111.1) if each.name == "ours" else ()))
    console = Console(width=width, record=True, markup=False)
    print_suite(console, SuiteResult(name, suite.description, rows), 3000)
    lines = console.export_text().splitlines()
    assert max(map(len, lines)) <= width
    assert not any("…" in line for line in lines)
    assert all(any(str(case).split()[0] in line for line in lines) for case in suite.cases)
    shown = [sum(each.role in ("baseline", "ours") for each in row.timings.values()) for row in rows]
    assert sorted(line.count("12345.6") for line in lines if "12345.6" in line) == sorted(shown)
    assert sum("11111.1" in line for line in lines) == len(rows)


@pytest.mark.gpu
def test_bench_on_the_gpu(tmp_path):
    command = [sys.executable, "-m", "tilewright", "bench", "257x1031x515", "--json", tmp_path / "out.json"]
    subprocess.run(command, check=True, cwd=tw.__path__[0].removesuffix("tilewright"))
    (row,) = json.loads((tmp_path / "out.json").read_text())["suites"][0]["rows"]
    assert row["timings"].keys() == {"torch", "ours", "auto", "neighbour"}
    assert row["lead_in_us"] > 0 and all(row["lead_in_us"] < each["us"] < 1000 for each in row["timings"].values())


@pytest.mark.gpu
def test_the_host_suite_on_the_gpu(tmp_path):
    command = [sys.executable, "-m", "tilewright", "bench", "host", "--json", tmp_path / "out.json"]
    subprocess.run(command, check=True, cwd=tw.__path__[0].removesuffix("tilewright"))
    figures = json.loads((tmp_path / "out.json").read_text())["suites"][0]["figures"]
    ratios = [each["value"] for each in figures if "torch over" in each["name"]]
    assert len(ratios) == 10 and all(0.02 < ratio < 5 for ratio in ratios)


def test_a_tuned_plan_gets_a_column_and_changes_no_other(card, records_folder, tmp_path):
    usual = candidates.ours(Case(64, 128, 256), "hopper").plan("cuda")
    winner = replace(usual, ctas=3, measured_us=1.0)
    tuned.save(usual.problem, usual.device, Request(), [winner])
    assert bench("64x128x256", "72x128x256", "--json", tmp_path / "out.json") == 0
    with_record, without = (
        row["timings"] for row in json.loads((tmp_path / "out.json").read_text())["suites"][0]["rows"]
    )
    assert (with_record["ours"]["plan"], with_record["tuned"]["plan"]) == (usual.summary, winner.summary)
    assert "tuned" not in without and with_record["auto"]["plan"] != winner.summary
