"""The grouped suites, shrunk and dry-run on a CPU against a mock of torch.cuda."""

import json
import math
import statistics
import sys
import types
from collections import Counter
from dataclasses import replace

import pytest
import torch
from mock_cuda import LEAD_IN, MockCuda

import tilewright as tw
from tilewright.commands.bench import environment, grouped_suites
from tilewright.commands.bench.candidates import Torch, ours
from tilewright.commands.bench.cases import PASSES, GroupedCase
from tilewright.commands.bench.grouped_suites import against_compact
from tilewright.commands.bench.suites import SUITES
from tilewright.commands.cli import main
from tilewright.measure.stand_ins import log_normal_sizes

GROUPED_MM_US, MM_US, PRODUCT_US = 1500.0, 400.0, 1000.0
BANDWIDTH_GB_S = 0.01


def shrunk(case):
    sizes = tuple(math.ceil(size / 100) for size in case.sizes[:50])
    return replace(case, m=sum(sizes) * (case.m // case.rows_in_use), n=16 + case.n % 8, k=24 + case.k % 8, sizes=sizes)


@pytest.fixture
def card(monkeypatch):
    """A mock H100: the planner is real, the torch backend computes every result, and each call takes a set time."""
    if not environment.has_triton():
        pytest.skip("bench needs Triton")
    cuda = MockCuda(monkeypatch)
    cuda.precompiled, cuda.tamper, cuda.inside = [], lambda *operands, **options: None, False

    def timed(owner, name, us, **overrides):
        function = getattr(owner, name)

        def call(*operands, **options):
            if cuda.inside:
                return function(*operands, **options)
            cuda.launch(name, us)
            cuda.inside = True
            try:
                result = function(*operands, **options | overrides)
            finally:
                cuda.inside = False
            cuda.tamper(name, *operands, **options)
            return result

        monkeypatch.setattr(owner, name, call)

    timed(torch, "_grouped_mm", GROUPED_MM_US)
    timed(torch, "mm", MM_US)
    timed(torch.Tensor, "baddbmm_", GROUPED_MM_US)
    timed(tw, "grouped_matmul", PRODUCT_US, backend="torch")

    def on_cpu(operands):
        return lambda case, device, seed=0: operands(case, "cpu" if device == "cuda" else device, seed)

    monkeypatch.setattr(GroupedCase, "operands", on_cpu(GroupedCase.operands))
    monkeypatch.setattr(GroupedCase, "operand_sets", 2)
    explain = tw.explain
    monkeypatch.setattr(tw, "explain", lambda a, b, device, **options: explain(a, b, device="h100", **options))
    monkeypatch.setattr(environment, "copy_bandwidth_gb_s", lambda: BANDWIDTH_GB_S)
    compiler = types.SimpleNamespace(precompile=cuda.precompiled.extend)
    monkeypatch.setitem(sys.modules, "tilewright.measure.precompile", compiler)
    return cuda


@pytest.fixture
def bench(card, monkeypatch, tmp_path, capsys):
    """Run a suite's cases in miniature; gives the status, the suite's JSON and the output."""

    def run(name, *arguments, cases=slice(None)):
        suite = SUITES[name]
        monkeypatch.setitem(SUITES, name, suite._replace(cases=tuple(map(shrunk, suite.cases[cases]))))
        with pytest.raises(SystemExit) as ending:
            main(["bench", name, "--json", str(tmp_path / "out.json"), *map(str, arguments)])
        document = json.loads((tmp_path / "out.json").read_text())
        assert document["version"] == 1
        return ending.value.code, document["suites"][0], capsys.readouterr().out

    return run


def geomeans(suite, name):
    return {family: summaries[name]["geomean"] for family, summaries in suite["family_summaries"].items()}


def test_loads_are_log_normal_seeded_and_not_rounded():
    sizes = log_normal_sizes(4000, 4_000_000)
    assert sum(sizes) == 4_000_000
    assert statistics.stdev(map(math.log, sizes)) == pytest.approx(0.8, rel=0.05)
    assert {size % 8 for size in sizes} == set(range(8))
    assert sizes == log_normal_sizes(4000, 4_000_000) != log_normal_sizes(4000, 4_000_000, seed=1)


@pytest.mark.parametrize("case", [*grouped_suites.GROUPED, *grouped_suites.GROUPED_DECODE], ids=str)
def test_torch_can_run_the_sizes_as_they_are(case):
    a, b, _, _, out, _, offs, *_ = case.operands("meta")
    assert torch._grouped_mm(a, b, offs).shape == out.shape
    assert case.rows_in_use == case.m
    ragged_strides = (a.stride(1), b.stride(0)) if case.pass_name == "wgrad" else (a.stride(0), out.stride(0))
    assert 1 not in ragged_strides


def test_the_odd_layouts_are_transformer_engines():
    shapes = {}
    for case in grouped_suites.GROUPED_ODD[:15]:
        a, b, _, _, out, *_ = case.workload.by_group(case.operands("meta"))[0]
        shapes[case.title] = (*a.shape, out.shape[1], "row" if b.stride(1) == 1 else "col")
    assert shapes["TN, MKN unaligned"] == (100, 2026, 2030, "col")
    assert shapes["NN, MKN unaligned"] == (100, 2026, 2030, "row")
    assert shapes["NT, MKN unaligned"] == (2030, 100, 2026, "row")
    assert len({str(case) for case in grouped_suites.GROUPED_ODD}) == 30
    assert Counter(case.family for case in grouped_suites.GROUPED_ODD) == {
        "only M": 6,
        "only K or N": 12,
        "M and more": 12,
    }


def test_padding_rounds_up_every_group():
    assert GroupedCase(130, 2030, 2026, (1, 0, 129)).padded == GroupedCase(384, 2048, 2048, (128, 0, 256))


def test_only_weights_with_rows_count_as_read():
    assert GroupedCase(3, 8, 16, (1, 0, 2, 0)).weight_bytes == 2 * 8 * 16 * 2


@pytest.mark.parametrize(("pass_name", "spare"), [("forward", 7 * 8), ("wgrad", 2 * 8 * 16)])
def test_the_compact_baseline_zeroes_the_output_that_it_leaves_out(card, monkeypatch, pass_name, spare):
    baseline, _ = against_compact(GroupedCase(10, 8, 16, (1, 0, 2, 0), pass_name), "hopper")
    assert baseline.case == GroupedCase(3, 8, 16, (1, 2), pass_name)
    operands, zeroed = baseline.case.operands("cpu"), []
    monkeypatch.setattr(tw, "grouped_matmul", lambda *operands, **options: None)
    monkeypatch.setattr(torch.Tensor, "zero_", lambda tensor: zeroed.append(tensor.numel()))
    baseline(operands)
    assert zeroed == [spare]


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("pass_name", PASSES)
def test_a_result_that_is_never_written_fails_even_after_a_right_one(monkeypatch, pass_name, listed):
    candidate = ours(GroupedCase(9, 8, 16, (4, 0, 5), pass_name, listed=listed), "torch")
    operands = candidate.case.operands("cpu")
    candidate.check(operands)
    monkeypatch.setattr(tw, "grouped_matmul", lambda *operands, **options: None)
    with pytest.raises(AssertionError, match="nan"):
        candidate.check(operands)


def test_a_baseline_that_mixes_up_the_groups_fails():
    case = GroupedCase(9, 8, 16, (4, 0, 5))
    baseline = Torch("torch", "baseline", case, lambda each: torch._grouped_mm(each.a, each.b.flip(0), each.bounds))
    with pytest.raises(AssertionError, match="float64"):
        baseline.check(case.operands("cpu"))


def test_grouped_sums_up_each_pass(card, bench, tmp_path):
    status, suite, printed = bench(
        "grouped", "--layout", "col-col", "--plot", tmp_path / "out.svg", cases=slice(0, None, 3)
    )
    assert status == 0
    assert geomeans(suite, "ours") == pytest.approx(dict.fromkeys(PASSES, 1.5), rel=0.01)
    assert all(f"\n{name}: ours speedup: geomean 1.49" in printed for name in PASSES)
    for row in suite["rows"]:
        assert not row["eager"] and row["label"] in printed
        assert row["timings"]["ours"]["plan"] in {plan.summary for plan in card.precompiled}
        assert row["timings"]["ours"]["plan"].startswith("hopper") and row["timings"]["ours"]["plan"] in printed


def test_grouped_decode_gives_the_share_of_bandwidth(bench):
    status, suite, printed = bench("grouped-decode", cases=slice(2))
    assert status == 0
    shares = [100 * case.weight_bytes / PRODUCT_US / 1e3 / BANDWIDTH_GB_S for case in SUITES["grouped-decode"].cases]
    expected = {"weights read: geomean": statistics.geometric_mean(shares), "weights read: worst": min(shares)}
    assert {figure["name"]: figure["value"] for figure in suite["figures"]} == pytest.approx(expected, rel=0.01)
    assert f" {shares[0]:.0f}%" in printed


def test_grouped_odd_races_the_loop_lists_and_padding(bench):
    status, suite, printed = bench("grouped-odd", cases=slice(0, 15, 2))
    assert status == 0
    ratios = {name: summary["geomean"] for name, summary in suite["summary"].items()}
    assert ratios == pytest.approx({"ours": 3.2, "auto": 3.2, "lists": 3.2, "padded": 1}, rel=0.01)
    assert "only M: padded /ours: geomean 1.0" in printed and "only K or N: padded /ours: geomean 1.0" in printed


@pytest.mark.parametrize(
    ("name", "families"), [("grouped-sparse", {"empty groups", "spare rows"}), ("lora", {"decode", "prefill"})]
)
def test_the_small_suites_run(bench, name, families):
    status, suite, _ = bench(name)
    assert status == 0
    assert geomeans(suite, "ours").keys() == families


def test_a_baseline_that_waits_for_the_gpu_makes_both_sides_eager(card, bench):
    card.tamper = lambda name, *operands, **options: name == "_grouped_mm" and card.copy_to_host()
    status, suite, printed = bench("grouped-decode", cases=slice(1))
    replayed = {name for kernels in card.replays for name, _ in kernels}
    assert (status, replayed, card.sync_debug_mode) == (0, {LEAD_IN}, 0)
    assert suite["rows"][0]["eager"] and suite["rows"][0]["ratios"]["ours"] == pytest.approx(1.5)
    assert "Timed eagerly" in printed


def test_a_further_column_that_waits_for_the_gpu_fails_alone(card, bench):
    card.tamper = lambda name, a, *operands, **options: isinstance(a, list) and card.copy_to_host()
    status, suite, _ = bench("grouped-odd", cases=slice(1))
    (row,) = suite["rows"]
    assert status == 1 and not row["eager"]
    assert row["timings"].keys() == {"loop", "ours", "auto", "padded"} and row["errors"][0].startswith("lists: ")


def test_a_case_that_cannot_be_planned_costs_no_other(bench, monkeypatch):
    explain = tw.explain
    monkeypatch.setattr(tw, "explain", lambda a, b, **options: explain(a, b, **options) if b.dim() == 3 else 1 / 0)
    status, suite, _ = bench("grouped", cases=slice(None, None, -6))
    assert status == 1 and suite["complete"]
    assert ["ours" in row["ratios"] for row in suite["rows"]] == [False, True, True]
