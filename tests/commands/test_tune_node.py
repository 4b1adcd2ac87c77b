"""What `tilewright tune` runs on each rank for a collective, on CPUs over gloo."""

import os
import socket
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from collective_cases import GATHER, SCATTER, Case
from fused_stand_in import TILES, StandIn, standing_in
from rank_helpers import cache_of_its_own, is_last
from worlds import World

import tilewright as tw
from tilewright.commands.cli.arguments import CommandError
from tilewright.commands.cli.node import node_tuner
from tilewright.distributed import probes, tuning, unfused
from tilewright.distributed.routes import WHOLE, fused_with, pipelined
from tilewright.shapes import Shape, read_shapes
from tilewright.storage import store
from tilewright.tuning import collectives
from tilewright.tuning.collectives import obstacle
from tilewright.tuning.world import Seat

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")

CPU, TIMEOUT_S = torch.device("cpu"), 2.0
WIDE, NARROW, _ = map(fused_with, TILES)
PLAIN = Shape(1, 12, 8, 16, world_size=2, collective="reduce_scatter")
GATED = Shape(2, 7, 8, 16, "bf16", "row-row", bias=True, activation="swiglu", limit=3.0, residual=True, scaled=True)
GATED = GATED._replace(world_size=2, collective="all_gather", out_dtype="fp32", sms=4)


def timed_as(times):
    def seconds(self, runner, repeats):
        real(self, runner, 1)
        return times.get(runner, 100) / 1e6

    real = tuning.RouteRace._seconds
    return mock.patch.object(tuning.RouteRace, "_seconds", seconds)


def failing(owner, name, is_due, failure):
    """On the last rank, once the real function has run."""

    def function(*arguments):
        result = real(*arguments)
        return failure() if is_last() and is_due(*arguments) else result

    real = getattr(owner, name)
    return mock.patch.object(owner, name, function)


def crash():
    raise MemoryError("no room")


def oversleep():
    time.sleep(TIMEOUT_S + 1)


def play_a_rank(cache, port):
    """The rankings of one run, by what befell them."""
    seat, found = Seat(dist.get_rank(), 2, CPU), {}
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    tuning._ROUNDS, tuning._PIPELINES = 2, ((2, 16), (4, 16))
    with cache_of_its_own(cache), node_tuner(seat, TIMEOUT_S) as tuner:

        def tune(name, shape=PLAIN, save=False):
            found[name] = tuner.tune(shape, save=save, exhaustive=False)

        assert tuner.gather(seat.rank) == [0, 1]
        with timed_as({pipelined(2): 97, pipelined(4): 120, tuning.BASELINE: 110}):
            tune("close")
        with standing_in(dist.group.WORLD) as stand_in, timed_as({WIDE: 60, NARROW: 50, pipelined(2): 80}):
            with failing(StandIn, "_launch", lambda _, call, arena: call.tile == WIDE.tile, oversleep):
                tune("hung")
            stand_in.error = 9.0 * is_last()
            tune("wrong")
        with failing(unfused, "run", lambda call, route, group: route.chunks == 2, crash):
            tune("crashed")
        with failing(collectives, "torch_pair", lambda *_: True, crash):
            tune("no baseline")
        with failing(unfused, "run", lambda call, route, group: call.out.add_(9).numel(), lambda: None):
            tune("whole is wrong", save=True)
        with failing(tuning.RouteRace, "_fill", lambda *_: True, crash):
            tune("no room", save=True)
        assert not store.paths()
        with timed_as({pipelined(4): 50}):
            tune("plain", save=True)
            tune("gated", GATED, save=True)
        for collective in ("reduce_scatter", "all_gather"):
            tune(f"batched {collective}", PLAIN._replace(m=7, batch=3, bias=True, collective=collective))
        with mock.patch.object(torch.cuda, "empty_cache", crash if is_last() else lambda: None):
            with pytest.raises(CommandError, match=r"stopped at 12x8x16 .*no room \(rank 1\)"):
                tune("lost")
            tuner.gather(None)
    assert not dist.is_initialized()
    return found


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def world(tmp_path):
    world = World(2, tmp_path)
    yield world
    world.close()


@pytest.fixture(scope="module")
def rankings(cache, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    world = World(2, tmp_path_factory.mktemp("world"))
    try:
        first, second = world.run(play_a_rank, cache, port)
    finally:
        world.close()
    assert first == second
    return first


def names(ranking):
    return [entry.plan for entry in ranking.entries]


def test_routes_are_ranked_beside_torch_and_the_notes_say_what_is_chosen(rankings):
    ranking = rankings["close"]
    assert [(entry.choice, entry.us, entry.is_untuned) for entry in ranking.entries] == [
        ({"kind": "pipelined", "chunks": 2, "spare_sms": 0}, pytest.approx(97), False),
        ({"kind": "whole"}, pytest.approx(100), True),
        ({"kind": "pipelined", "chunks": 4, "spare_sms": 0}, pytest.approx(120), False),
    ]
    assert ranking.baseline_time.us == pytest.approx(110) and "gloo" in ranking.baseline
    assert (ranking.shape.dtype, ranking.flops, ranking.tried, ranking.failures) == ("fp16", 2 * 12 * 8 * 16, 3, ())
    choice, fused, caveat = ranking.notes
    assert "is whole" in choice and "5%" in choice and "sm_90" in fused and "CPUs" in caveat and not ranking.saved


def test_a_tile_that_hangs_is_skipped_and_no_other_is_trusted(rankings):
    ranking = rankings["hung"]
    ((name, reason),) = ranking.failures
    assert name == str(WIDE) and "rank 1 did not make the call" in reason and "configure" not in reason
    assert names(ranking)[0] == str(NARROW) and ranking.notes[0].startswith("The choice is pipelined in 2 chunks")


def test_routes_that_are_wrong_or_crash_are_skipped(rankings):
    assert dict(rankings["wrong"].failures) == dict.fromkeys(
        map(str, (WIDE, NARROW)), "its result differs from the plain pair's on rank 1"
    )
    assert len(rankings["wrong"].entries) == 3 and rankings["wrong"].tried == 5
    ((name, reason),) = rankings["crashed"].failures
    assert name == str(pipelined(2)) and "no room" in reason and "rank 1" in reason
    assert set(names(rankings["crashed"])) == {str(WHOLE), str(pipelined(4))}
    ranking = rankings["no baseline"]
    assert ranking.baseline_time is None and len(ranking.entries) == 3 and "no room" in " ".join(ranking.notes)


def test_a_shape_with_no_sound_reference_gets_no_record(rankings):
    for case, name, reason in (("whole is wrong", "whole", "torch's on rank 1"), ("no room", "setting up", "no room")):
        (failure,) = rankings[case].failures
        assert failure.name == name and reason in failure.reason
        assert not rankings[case].entries and not rankings[case].saved


def test_torchs_pair_agrees_on_a_batch_with_uneven_shards(rankings):
    for ranking in (rankings["batched reduce_scatter"], rankings["batched all_gather"]):
        assert ranking.entries and ranking.baseline_time and not ranking.failures


def routes_taken(cache):
    gated = Case(GATHER, (7, 16), dtype=torch.bfloat16, out_dtype=torch.float32, bias=True, c=True, alpha=2.0)
    with cache_of_its_own(cache):
        Case(SCATTER, dtype=torch.float16, linear=True).check()
        first = probes.last_route()
        gated._replace(activation=tw.Gated(limit=3)).check(sms=4)
        return first, probes.last_route()


def test_later_processes_take_the_recorded_routes(rankings, cache, world):
    assert rankings["plain"].saved and rankings["gated"].saved
    assert world.run(routes_taken, cache) == [(pipelined(4), pipelined(4))] * 2


@pytest.mark.parametrize(
    "changes",
    [
        {"collective": "all_gather", "bias": True, "scaled": True, "layout": "col-col"},
        {"collective": "all_reduce", "dtype": "tf32", "bias": "bf16", "activation": "gelu", "out_layout": "col"},
    ],
)
def test_a_world_of_one_keeps_a_record_of_the_shape_as_given(records_folder, monkeypatch, changes):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(tuning, "_MOST_REPEATS", 1)
    shape = Shape(0, 64, 8, 16, "fp16", world_size=1)._replace(**changes)
    with node_tuner(Seat(0, 1, CPU), 30) as tuner:
        ranking = tuner.tune(shape, save=True, exhaustive=True)
    assert len(ranking.entries) == 6 and not ranking.failures and "world of one" in ranking.notes[-1]
    (path,) = store.paths()
    # A CPU has no TF32.
    assert store.read(path).key["shape"] == shape._replace(dtype=shape.dtype.replace("tf", "fp")).fields()


def test_tuning_a_recorded_training_step_reaches_its_collectives(records_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    x, up, down = (torch.randn(size, requires_grad=True) for size in ((2, 20, 8), (8, 16), (16, 8)))

    def step():
        hidden = tw.distributed.all_gather_matmul(x, up, gather_dim=1, activation="gelu")
        tw.distributed.matmul_reduce_scatter(hidden, down, scatter_dim=1).square().sum().backward()

    with node_tuner(Seat(0, 1, CPU), 30) as tuner:
        with tw.record_shapes(tmp_path / "model.csv"):
            step()
        shapes = [shape for shape in read_shapes(tmp_path / "model.csv") if shape.is_collective]
        with timed_as({pipelined(2): 50}):
            assert [tuner.tune(shape, save=True, exhaustive=False).failures for shape in shapes] == [()] * 4
        with mock.patch.object(unfused, "run", wraps=unfused.run) as spy:
            step()
    assert len(shapes) == 4 and [call.args[1] for call in spy.call_args_list] == [pipelined(2)] * 4


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"preact": True}, "for an activation"),
        ({"schedule": "stream_k"}, "schedule 'stream_k'"),
        ({"activation": "swiglu", "n": 7}, "make it even"),
        ({"out_dtype": "fp64"}, "out_dtype=torch.float64"),
    ],
)
def test_a_row_that_the_collectives_cannot_run_has_an_obstacle(changes, words):
    assert obstacle(PLAIN) is obstacle(GATED) is None and words in obstacle(PLAIN._replace(**changes))
