"""The `collective-rank` suite: its lone rank on the simulator, its command on a mock of torch.cuda, its projection."""

import json
import sys
import types

import pytest
import torch
from mock_cuda import MockCuda

import tilewright as tw
from tilewright.commands.bench import candidates, environment, lone_rank, projection
from tilewright.commands.bench.cases import COLLECTIVES, Case, CollectiveCase
from tilewright.commands.bench.lone_rank import ONE_RANK
from tilewright.commands.bench.suites import SUITES
from tilewright.commands.cli import main
from tilewright.spec.plan import Tile

FLUX_CASE = CollectiveCase(8192, 8192, 1024, collective="reduce_scatter")
TORCH_US, FUSED_US = 200.0, 280.0


@pytest.fixture
def simulated():
    pytest.importorskip("triton")
    pytest.importorskip("greenlet")
    from simulator import simulated_hopper
    from simulator.peers import run_ranks

    with simulated_hopper(sms=2):
        yield lambda function: run_ranks([function])


def lone(collective):
    case = CollectiveCase(12, 72, 64, collective=collective, ranks=3)
    return lone_rank.LoneRank("ours", "ours", case), case.operands("cpu")


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_lone_rank_runs_again_and_again_and_a_lost_send_is_seen(simulated, collective, monkeypatch):
    rank, operands = lone(collective)
    simulated(lambda: rank.check(operands))
    call = lone_rank.LoneRank.__call__

    def lose_a_send(self, operands):
        call(self, operands)
        self._peers.data[2][-1, 0, 3, 5] = 1000

    monkeypatch.setattr(lone_rank.LoneRank, "__call__", lose_a_send)
    with pytest.raises(AssertionError, match=r"sent to rank 2 are wrong in 1 of|element \[11, 5\]"):
        simulated(lambda: rank.check(operands))


def test_a_fault_of_the_kernel_is_the_reason_given(simulated):
    rank, operands = lone("reduce_scatter")
    arena = rank._peers_on(operands.a.device).arena
    arena.memories[0].view(torch.int64)[2] = 0
    arena.set_timeout(1e-4)
    with pytest.raises(AssertionError, match="rank 2 did not make the call"):
        simulated(lambda: rank.check(operands))


def project(fused_us, gemm_us=TORCH_US):
    return projection.project(FLUX_CASE, fused_us, gemm_us, Tile(128, 256, 64), 132, 4000.0)


@pytest.mark.parametrize(("fused_us", "tail_us"), [(280.0, 80.0), (210.0, 2**27 / 4e6)])
def test_the_projection_adds_all_that_the_link_cannot_hide(fused_us, tail_us):
    found, sent = project(fused_us), 7 * 2**24
    link_idle_us = fused_us / 15 + TORCH_US / 8 + tail_us
    assert found.projected_us == pytest.approx({rate: link_idle_us + sent / rate / 1e3 for rate in (120, 250, 350)})
    assert (found.reported_flux_us, found.estimated_pair_us) == (990, TORCH_US + 377)
    assert link_idle_us + sent / found.projected_break_even_gb_s / 1e3 == pytest.approx(found.estimated_pair_us)


def test_no_link_makes_the_kernel_faster_than_it_was_measured():
    assert project(800.0, 750.0).projected_us[350] == 800
    assert project(600.0).projected_break_even_gb_s is None


def test_only_the_reported_shapes_are_projected():
    assert sum(map(projection.was_reported, ONE_RANK)) == 12
    assert not projection.was_reported(CollectiveCase(8192, 8192, 1024, collective="reduce_scatter", dtype="fp32"))


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    """Run one Flux shape, with no operands and set times; gives the status, the suite's JSON and the output."""
    if not environment.has_triton():
        pytest.skip("bench needs Triton")
    cuda, explain, operands = MockCuda(monkeypatch), tw.explain, Case.operands
    monkeypatch.setattr(Case, "operands", lambda case, device, seed=0: operands(case, "meta"))
    monkeypatch.setattr(tw, "explain", lambda a, b, device: explain(a, b, device="h100"))
    monkeypatch.setattr(environment, "copy_bandwidth_gb_s", lambda: 3000.0)
    monkeypatch.setitem(sys.modules, "tilewright.measure.precompile", types.SimpleNamespace(precompile=list))
    monkeypatch.setitem(SUITES, "collective-rank", SUITES["collective-rank"]._replace(cases=ONE_RANK[:2]))
    for kind, us in ((candidates.Torch, TORCH_US), (lone_rank.LoneRank, FUSED_US)):
        monkeypatch.setattr(kind, "__call__", lambda self, operands, us=us: cuda.launch(self.name, us))
        monkeypatch.setattr(kind, "check", lambda self, operands: None)

    def run(*options):
        path = tmp_path / "out.json"
        with pytest.raises(SystemExit) as ending:
            main(["bench", "collective-rank", "--layout", "row-col", "--json", str(path), *options])
        return ending.value.code, json.loads(path.read_text())["suites"][0], capsys.readouterr().out

    run.cuda = cuda
    return run


def test_the_command_gives_our_time_over_torchs_and_labels_the_projection(bench):
    status, suite, printed = bench()
    (figure,), (projected,) = suite["figures"], suite["projections"]
    assert status == 0 and figure["value"] == pytest.approx(FUSED_US / TORCH_US, rel=0.01)
    assert f"{figure['value']:.3f}" in printed
    assert projected["label"].startswith("PROJECTION") and projected["label"] in printed
    assert all(source in printed for source in projected["sources"])


def test_the_projection_is_from_times_without_the_lead_in(bench):
    bench.cuda.lead_in_us = 50.0
    (projected,) = bench()[1]["projections"]
    assert (projected["measured_fused_us"], projected["measured_gemm_us"]) == pytest.approx((FUSED_US, TORCH_US), 0.01)


def test_a_kernel_that_fails_during_the_race_has_no_time(bench, monkeypatch):
    def check(self, operands):
        assert not bench.cuda.replays, "a fault"

    monkeypatch.setattr(lone_rank.LoneRank, "check", check)
    status, suite, _ = bench()
    assert status == 1 and "ours" not in suite["rows"][0]["timings"] and not suite["projections"]


@pytest.mark.parametrize(("option", "reason"), [("--backend=triton", "only the hopper"), ("--dtype=fp32", "bf16 or")])
def test_what_the_fused_kernel_cannot_run_is_refused(bench, option, reason):
    status, _, printed = bench(option)
    assert status == 1 and reason in printed
