"""The `budget` suite, shrunk and dry-run on a CPU against a mock of torch.cuda."""

import json
import sys
import types
from collections import Counter
from dataclasses import replace

import pytest
import torch
from mock_cuda import LEAD_IN, MockCuda

import tilewright as tw
from tilewright.commands.bench import budget, environment
from tilewright.commands.bench.budget import BESIDE, CARVE_OUT, GREEN, IDLE, PER_SM
from tilewright.commands.bench.cases import Case, GroupedCase
from tilewright.commands.bench.suites import SUITES
from tilewright.commands.cli import main
from tilewright.measure import baselines, timing

SM_US = 132_000.0
"""A product takes this long on one SM."""
TORCH_FACTOR, STATIC_BESIDE_FACTOR, DYNAMIC_FACTOR, WHOLE_CARD_FACTOR = 1.25, 2.0, 1.1, 1.2


class MockPartition:
    def __init__(self, cuda, sms):
        self.cuda, self.stream, self.closed = cuda, types.SimpleNamespace(sms=sms), False

    def __enter__(self):
        self.cuda.stream = self.stream

    def __exit__(self, *exception):
        self.cuda.stream = None

    def close(self):
        self.closed = True


class MockHolderKernel:
    """It runs from its launch until it is released, or until its limit has passed in simulated time."""

    def __init__(self, cuda):
        self.cuda, self.launched = cuda, None

    def launch(self, starts, ends, release, limit_ns):
        assert self.cuda.stream is not None and not self.running
        starts.fill_(1)
        self.launched = (ends, release, self.cuda.now_us + limit_ns / 1e3)

    @property
    def running(self):
        if self.launched:
            ends, release, deadline_us = self.launched
            if release or self.cuda.now_us >= deadline_us:
                ends.fill_(1)
                self.launched = None
        return self.launched is not None


@pytest.fixture
def card(monkeypatch):
    """A mock H100 whose products take longer the fewer SMs they have."""
    if not environment.has_triton():
        pytest.skip("bench needs Triton")
    cuda = MockCuda(monkeypatch)
    cuda.partitions, cuda.holder, cuda.held_replays, cuda.tamper = [], MockHolderKernel(cuda), [], lambda out, sms: None
    real = types.SimpleNamespace(explain=tw.explain, torch_product=baselines._dense)

    def sms_at_hand(limit=None):
        return limit or getattr(cuda.stream, "sms", cuda.card.multi_processor_count)

    def ours(product):
        def call(a, b, *, backend, out, sms=None, schedule="auto", **options):
            factor = DYNAMIC_FACTOR if schedule == "dynamic" else WHOLE_CARD_FACTOR if sms == 132 else 1
            cuda.launch(schedule, factor * SM_US / sms_at_hand(sms))
            if cuda.capturing is None:
                product(a, b, out=out, backend="torch", **options)
                cuda.tamper(out, sms)

        return call

    def torch_product(*arguments):
        carve_out = torch._C._get_sm_carveout_experimental()
        carved = carve_out and torch.backends.cuda.preferred_blas_library() == torch._C._BlasBackend.Cublaslt
        cuda.launch("torch", TORCH_FACTOR * SM_US / (sms_at_hand() - (carve_out if carved else 0)))
        return real.torch_product(*arguments)

    def explain(a, b, device, sms=None, **options):
        return real.explain(a, b, device="h100", sms=sms_at_hand(sms), **options)

    def partition_sms(counts):
        cuda.partitions += [MockPartition(cuda, count) for count in counts]
        return cuda.partitions[-len(counts) :]

    def graph(make=torch.cuda.CUDAGraph):
        made = make()

        def replay(run=made.replay):
            run()
            if cuda.holder.running:
                cuda.held_replays.append(made.kernels[1][0])
                cuda.now_us += (STATIC_BESIDE_FACTOR - 1) * sum(us for name, us in made.kernels if name == "auto")

        made.replay = replay
        return made

    def synchronize(wait=torch.cuda.synchronize):
        assert not cuda.holder.running, "this would wait for the holder's limit"
        wait()

    def on_cpu(operands):
        return lambda case, device, seed=0: operands(case, "cpu" if device == "cuda" else device, seed)

    for kind in (Case, GroupedCase):
        monkeypatch.setattr(kind, "operands", on_cpu(kind.operands))
        monkeypatch.setattr(kind, "operand_sets", 2)
    for name in ("matmul", "grouped_matmul"):
        monkeypatch.setattr(tw, name, ours(getattr(tw, name)))
    monkeypatch.setattr(tw, "explain", explain)
    monkeypatch.setattr(tw, "partition_sms", partition_sms)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", graph)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "empty_cache", synchronize)
    monkeypatch.setattr(baselines, "_dense", torch_product)
    monkeypatch.setattr(budget, "_launch", cuda.holder.launch)
    monkeypatch.setattr(budget, "_words", lambda count: torch.zeros(count, dtype=torch.int64))
    monkeypatch.setattr(environment, "copy_bandwidth_gb_s", lambda: 3000.0)
    monkeypatch.setitem(sys.modules, "tilewright.measure.precompile", types.SimpleNamespace(precompile=list))
    return cuda


def shrunk(case):
    if isinstance(case, GroupedCase):
        return replace(case, m=24, n=16, k=32, sizes=(5, 0, 19))
    return replace(case, m=16, n=24, k=32)


@pytest.fixture
def bench(card, monkeypatch, tmp_path, capsys):
    """Run one shape of these families; gives the status, the suite's JSON and the output."""

    def run(*families, options=()):
        cases = dict.fromkeys(shrunk(case) for case in budget.BUDGET if case.family in families)
        monkeypatch.setitem(SUITES, "budget", SUITES["budget"]._replace(cases=tuple(cases)))
        with pytest.raises(SystemExit) as ending:
            main(["bench", "budget", *options, "--json", str(tmp_path / "out.json")])
        return ending.value.code, json.loads((tmp_path / "out.json").read_text())["suites"][0], capsys.readouterr().out

    return run


def test_the_cases():
    counts = Counter(case.family for case in SUITES["budget"].cases)
    assert counts == {CARVE_OUT: 18, GREEN: 3, BESIDE: 3, IDLE: 3, PER_SM: 6}
    assert len(set(map(str, SUITES["budget"].cases))) == counts.total()


def test_each_family_has_its_own_baseline_table_and_summary(bench):
    status, suite, printed = bench(*budget.FAMILIES)
    assert status == 0 and "failed" not in printed
    geomeans = {
        (family, name): summary["geomean"]
        for family, summaries in suite["family_summaries"].items()
        for name, summary in summaries.items()
    }
    expected = {
        **{(family, name): TORCH_FACTOR for family in (CARVE_OUT, GREEN) for name in ("ours", "auto")},
        (BESIDE, "ours"): TORCH_FACTOR / DYNAMIC_FACTOR,
        (BESIDE, "static"): TORCH_FACTOR / STATIC_BESIDE_FACTOR,
        (IDLE, "ours"): 1 / DYNAMIC_FACTOR,
        **{(PER_SM, f"{sms} SMs"): WHOLE_CARD_FACTOR for sms in budget.BUDGETS},
        (PER_SM, "all budgets"): WHOLE_CARD_FACTOR,
    }
    assert geomeans == pytest.approx(expected, rel=0.005)
    assert suite["family_descriptions"] == budget.FAMILIES
    summaries = [line for line in printed.splitlines() if "geomean" in line]
    assert Counter(line.split(":")[0] for line in summaries) == Counter(family for family, _ in expected)
    assert all(("speedup" in line) != line.startswith(PER_SM) for line in summaries)
    assert all(each["plan"] in printed for row in suite["rows"] for each in row["timings"].values() if each["plan"])


def test_the_speed_for_each_sm_leaves_out_the_lead_in(bench, card):
    card.lead_in_us = SM_US / 132
    assert bench(PER_SM)[1]["summary"]["16 SMs"]["geomean"] == pytest.approx(WHOLE_CARD_FACTOR, rel=0.005)


@pytest.mark.parametrize("fails", [False, True])
def test_torchs_settings_are_restored(bench, monkeypatch, fails):
    if fails:
        monkeypatch.setattr(baselines, "_dense", lambda *arguments: 1 / 0)
    before = torch.backends.cuda.preferred_blas_library()
    assert bench(CARVE_OUT)[0] == fails
    assert (torch.backends.cuda.preferred_blas_library(), torch._C._get_sm_carveout_experimental()) == (before, None)


def test_a_green_race_keeps_to_its_stream_and_closes_the_partition(bench, card):
    assert bench(GREEN)[0] == 0
    (partition,) = card.partitions
    assert partition.closed and partition.stream.sms == 64 and card.stream is None
    assert all(captured is replayed is partition.stream for captured, replayed in card.replay_streams)


def test_sms_are_held_round_every_timed_replay_and_then_released(bench, card):
    assert bench(BESIDE)[0] == 0
    held = Counter(card.held_replays)
    assert held.pop(LEAD_IN) and held == dict.fromkeys(("torch", "dynamic", "auto"), 2 * timing.ROUNDS)
    assert not card.holder.running


def test_no_sustained_time_is_taken_beside_a_holder_that_would_leave(bench, monkeypatch):
    monkeypatch.setattr(timing, "SUSTAINED_US", 1e4)
    status, suite, _ = bench(BESIDE, IDLE, options=["--sustained"])
    assert (status, [bool(row["sustained_ratios"]) for row in suite["rows"]]) == (0, [False, True])


def test_a_holder_that_left_early_gives_no_figure(bench, monkeypatch):
    monkeypatch.setattr(budget, "LIMIT_NS", 3_000_000)
    status, suite, printed = bench(BESIDE, IDLE)
    assert status == 1 and "reached its limit" in printed
    assert [bool(row["timings"]) for row in suite["rows"]] == [False, True]


def test_an_error_while_holding_releases_the_sms(card):
    with pytest.raises(ZeroDivisionError), budget.Holder(16).holding():
        assert card.holder.running
        raise ZeroDivisionError
    assert not card.holder.running


def test_what_a_machine_lacks_fails_only_its_rows(bench, monkeypatch):
    def no_partitions(counts):
        raise RuntimeError("partition_sms needs CUDA's green contexts")

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(tw, "partition_sms", no_partitions)
    status, suite, _ = bench(GREEN, BESIDE, IDLE)
    green, beside, idle = suite["rows"]
    assert status == 1 and "green contexts" in green["errors"][0] and "only on NVIDIA" in beside["errors"][0]
    assert "ours" in idle["ratios"]


def test_budgets_that_the_card_lacks_are_left_out(bench, card):
    card.card.multi_processor_count = 64
    status, suite, _ = bench(CARVE_OUT, GREEN, PER_SM)
    *dense, grouped = suite["rows"]
    assert status == 0 and [row["case"]["sms"] for row in dense] == [16, 48]
    assert {name: each["sms"] for name, each in grouped["timings"].items()} == {"ours": 64, "16 SMs": 16, "48 SMs": 48}


def test_a_wrong_result_on_one_budget_loses_only_its_column(bench, card):
    card.tamper = lambda out, sms: out[3, 5].add_(1) if sms == 48 else None
    status, suite, printed = bench(PER_SM)
    assert status == 1 and "48 SMs: AssertionError" in printed
    assert list(suite["rows"][0]["ratios"]) == ["16 SMs", "64 SMs", "100 SMs", "116 SMs", "124 SMs"]


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")
def test_the_holder_stays_until_released_and_leaves_by_itself(monkeypatch):
    held, ones = budget.Holder(16), torch.ones(2**20, device="cuda")
    ones.sum()
    with held.holding():
        assert ones.sum().item() == 2**20
    monkeypatch.setattr(budget, "LIMIT_NS", 20_000_000)
    with pytest.raises(RuntimeError, match="reached its limit"), held.holding():
        torch.cuda.synchronize()
