"""The `collective` suite: its sentences, a world of one, and two real processes over gloo."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from disks import full_disk
from fused_stand_in import standing_in

import tilewright as tw
from tilewright.commands.bench.node import racing, stress, suite, ways
from tilewright.commands.bench.results import COLLECTIVE, FUSED_WAY, GEMM, LATENCY, NO_LINK, PAIR, PIPELINED
from tilewright.commands.cli import main, node
from tilewright.distributed import tuning
from tilewright.storage import store
from tilewright.tuning import world

SENT_BYTES = 7 * 2**24
TINY_STRESS = stress._Size((1, 21), 16, 1)
LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def times(gemm, collective, fused=None, no_link=None):
    found = {GEMM: gemm, COLLECTIVE: collective, LATENCY: 20, PAIR: gemm + collective}
    return found | {name: us for name, us in ((FUSED_WAY, fused), (NO_LINK, no_link)) if us}


@pytest.mark.parametrize(
    ("us", "words"),
    [
        (times(700, 377), ["The GEMM limits it", "save 35% at most."]),
        (times(200, 377, 450), ["The link limits it", "312 GB/s", "fused saves 22%."]),
        (times(200, 377, 990, 280), ["The link limits it", "72% slower", "sends 119 GB/s", "reaches 312 GB/s."]),
        (times(700, 377, 1238, 760), ["The GEMM limits it", "15% slower", "waits for the link", "sends 94.9 GB/s"]),
        (times(700, 100, 900, 850), ["its kernel takes 850 us even with no link."]),
        (times(700, 100, 1000), ["fused is 25% slower than the pair."]),
        (times(10, 30, 60, 25), ["Latency limits it", "20 with almost no data", "meeting its peers"]),
    ],
)
def test_one_sentence_says_what_limits_a_case(us, words):
    sentence = racing.limit(us, SENT_BYTES)
    assert [word for word in words if word not in sentence] == [] and ". " not in sentence


def test_the_hidden_share_is_that_of_the_faster_overlapping_route():
    assert racing.hidden_share(times(200, 400, 500) | {PIPELINED: 400}) == 0.5
    assert [racing.hidden_share(times(200, 400, fused)) for fused in (None, 700, 150)] == [None, 0, 1]
    assert racing.hidden_share(times(200, 400, 500) | {"ours": 500}) == 0


def test_a_round_takes_as_long_as_its_slowest_rank():
    assert racing.slowest_median([[1, 9, 2], [8, 1, 3]]) == 8


@pytest.mark.parametrize(
    ("gpus", "sharing", "expected"),
    [(8, "", ("cuda:3", "nccl", 54)), (1, "1", ("cuda:0", "gloo", 3)), (0, "", ("cpu", "gloo", 3)), (2, "", None)],
)
def test_the_gpus_decide_the_backend_and_the_sizes(monkeypatch, gpus, sharing, expected):
    for name, value in zip((*LAUNCH_VARIABLES, world.SHARING_VARIABLE), ("3", "4", "3", "4", sharing), strict=True):
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    if expected is None:
        with pytest.raises(ValueError, match=f"4 ranks need a GPU each, and torch finds 2.*{world.SHARING_VARIABLE}"):
            world.find_seat()
        return
    seat = world.find_seat()
    assert (str(seat.place), seat.backend, len(suite.cases_for(seat, []))) == expected
    assert (seat.caveat is None) == (gpus == 8)


def status_of(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["bench", "collective", *map(str, arguments)])
    return ending.value.code


@pytest.fixture
def alone(monkeypatch):
    for name in LAUNCH_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(stress, "_SMALL", TINY_STRESS)


def test_without_torchrun_it_is_a_world_of_one_and_says_so(alone, capsys):
    assert status_of("1100x8x8", "--dtype", "fp32", "--layout", "col-row") == 0
    printed = capsys.readouterr().out
    assert "world of one" in printed and "1100x8x8 fp32 col-row all-gather" in printed
    assert "fused cannot run in 3 of 3 cases" in printed and not dist.is_initialized()


def test_the_expert_layer_is_checked_and_timed(alone, monkeypatch, tmp_path, capsys):
    assert status_of("moe", "--json", tmp_path / "out.json") == 0
    figures = {each["name"] for each in json.loads((tmp_path / "out.json").read_text())["suites"][0]["figures"]}
    assert {"expert layer: auto over tw.moe", "expert layer, training: all_to_all over tw.moe"} < figures
    real = tw.distributed.moe
    monkeypatch.setattr(tw.distributed, "moe", lambda **arguments: 1.1 * real(**arguments))
    assert status_of("moe") == 1 and "stopped at 64 tokens" in capsys.readouterr().out


def test_an_output_that_is_left_from_an_earlier_call_is_wrong(alone, monkeypatch, capsys):
    def stale(a, b, **options):
        real(a, b, **options)
        return results.setdefault(len(a), a @ b)

    real, results = tw.distributed.matmul_all_reduce, {8: torch.zeros(8, 8)}
    monkeypatch.setattr(tw.distributed, "matmul_all_reduce", stale)
    assert status_of("8x8x8") == 1
    printed = capsys.readouterr().out
    assert "FAILED 8x8x8 fp16 all-reduce: ours: " in printed and "FAILED stress: all-reduce, " in printed


@pytest.mark.parametrize(
    ("arguments", "word"), [(["large"], "'large'"), (["--plot", "out.png"], "--json"), (["--json", "."], "folder")]
)
def test_bad_input_is_refused(alone, capsys, arguments, word):
    assert status_of(*arguments) == 2 and word in capsys.readouterr().err


def play_a_rank(folder, *ports):
    """Four runs, with a stand-in for the fused kernel: sound, rank 1 wrong, rank 1 failing, and a full disk."""
    is_faulty, real_run, statuses = os.environ["RANK"] == "1", node.run_suite, []
    stress._SMALL, tuning._ROUNDS, tuning._ROUND_S, racing._ROUNDS_ON_GLOO = TINY_STRESS, 1, 1e-6, 1
    racing.LoneRank = mock.Mock()  # it has tests of its own

    def run_suite(*arguments):
        with standing_in(dist.group.WORLD) as stand_in:
            stand_in.error = 100.0 * (is_faulty and len(statuses) == 1)
            if is_faulty and len(statuses) == 2:
                ways.inputs_of = mock.Mock(side_effect=MemoryError("no room"))
            real_run(*arguments)

    node.run_suite = run_suite
    for run, (port, shape) in enumerate(zip(ports[:3], ("32x24x16", "33x24x16", "8x8x8"), strict=True)):
        os.environ["MASTER_PORT"] = port
        statuses.append(status_of(shape, "--dtype", "bf16", "--json", Path(folder, f"{run}.json")))
    os.environ["MASTER_PORT"] = ports[3]
    with full_disk():
        statuses.append(status_of("8x8x8", "--json", Path(folder, "0.json")))
    assert not store.paths()
    print(statuses, file=sys.stderr)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Each run's suite, from its JSON; and each rank's output and errors."""
    folder = tmp_path_factory.mktemp("collective")
    with contextlib.ExitStack() as stack:
        ports = [str(stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]) for _ in range(4)]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, folder, *ports],
            env=shared | dict(zip(LAUNCH_VARIABLES, (rank, "2", rank, "2"), strict=True)),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=120) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(errors.endswith("[0, 1, 1, 2]\n") for _, errors in outputs), outputs
    return [json.loads((folder / f"{run}.json").read_text())["suites"][0] for run in range(3)], outputs


def test_two_ranks_race_every_route_and_rank_0_reports(two_ranks):
    (sound, _, _), ((printed, _), (silence, _)) = two_ranks
    assert (sound["ranks"], sound["group_backend"], sound["complete"], silence) == (2, "gloo", True, "")
    assert [row["family"] for row in sound["rows"]] == ["reduce-scatter", "all-gather", "all-reduce"]
    for row in sound["rows"]:
        assert row["timings"].keys() == {GEMM, COLLECTIVE, LATENCY, PAIR, "ours", PIPELINED, FUSED_WAY, NO_LINK}
        routes = [row["timings"][name]["plan"] for name in ("ours", PIPELINED, FUSED_WAY)]
        assert [route.split()[0] for route in routes] == ["whole", "pipelined", "fused"] and row["kept"] in routes
        assert row["limit"] in printed and 0 <= row["hidden_share"] <= 1
    assert sound["caveat"] in printed and "routes: fused, pipelined, whole" in printed


def test_a_wrong_result_on_one_rank_fails_the_run_and_is_not_timed(two_ranks):
    wrong = two_ranks[0][1]
    for row in wrong["rows"]:
        (error,) = row["errors"]
        assert error.startswith("fused: 1 of ") and error.endswith("(rank 1)") and FUSED_WAY not in row["timings"]
    assert wrong["complete"] and [", fused: " in error for error in wrong["errors"]] == [True] * 3


def test_an_error_on_one_rank_stops_all(two_ranks):
    stopped = two_ranks[0][2]
    assert stopped["errors"] == ["every rank stopped at 8x8x8 reduce-scatter: MemoryError: no room (rank 1)"]
    assert not stopped["complete"]


if __name__ == "__main__":
    play_a_rank(*sys.argv[1:])
