"""`tw.distributed` in real processes on one GPU.

Two ranks share it over gloo, and so run the fused kernel on torch's symmetric memory. NCCL refuses two ranks on a GPU,
so it gets a group of one. The ranks take turns on the card, and no timing here means anything.
"""

import contextlib
import faulthandler
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from collective_cases import FUNCTIONS, GATHER, REDUCE, SCATTER, Case
from expert_shares import ROUTES, Shares
from rank_helpers import cache_of_its_own
from targets import Target
from worlds import World

import tilewright as tw
from tilewright.distributed import (
    all_gather_matmul,
    check,
    configure,
    matmul_all_reduce,
    matmul_reduce_scatter,
    probes,
    tune,
    tuning,
)
from tilewright.distributed.groups import state_of, survey
from tilewright.distributed.routes import FUSED, WHOLE, pipelined
from tilewright.shapes import Shape
from tilewright.storage import store
from tilewright.tuning.collectives import RouteTuner
from tilewright.tuning.world import Seat
from tilewright.tuning.world import World as NodeWorld

pytestmark = pytest.mark.gpu

VARIABLES = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
TIMEOUT_S, SHORT_TIMEOUT_S = 15, 0.5
"""The first must cover the difference between the ranks' times to compile."""
LONGEST_CHECK_S = 60
SIZE = 256


def case_of(function, shape=(512, SIZE), **more):
    return Case(function, shape, SIZE, dtype=torch.bfloat16, device="cuda", **more)


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    worlds = {
        backend: World(ranks, tmp_path_factory.mktemp(backend), backend, VARIABLES)
        for backend, ranks in (("gloo", 2), ("nccl", 1))
    }
    for world in worlds.values():
        world.start()
    yield worlds
    for world in worlds.values():
        world.close()


@pytest.fixture
def on_two(worlds):
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return lambda *call, **options: worlds["gloo"].run(checked, *call, seconds=LONGEST_CHECK_S, **options)


@pytest.fixture
def on_nccl(worlds):
    return lambda *call: worlds["nccl"].run(checked, *call, seconds=LONGEST_CHECK_S)


def checked(function, *arguments):
    torch.cuda.set_device(0)
    configure(timeout=TIMEOUT_S)
    function(*arguments)
    torch.cuda.synchronize()


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_replays(case, graph, result, a, b):
    """Other inputs each time, or stale data would look right."""
    for seed in (1, 2):
        fresh = case._replace(seed=seed)
        for tensor, values in zip((a, b), fresh.arguments(), strict=False):
            tensor.copy_(values)
        graph.replay()
        check()
        fresh.assert_close("the replayed result", result, fresh.expected()[0]["result"])


# Two ranks


def fused_and_unfused(function):
    shapes = [((512, SIZE), 0), ((301, SIZE), 0), ((1, SIZE), 0), ((3, 131, SIZE), 1), ((131, 3, SIZE), 0)]
    for seed, (shape, dim) in enumerate(shapes):
        case = case_of(function, shape, dim=dim, return_gathered=function == GATHER, seed=seed)
        fused = case.check(method="fused")
        assert probes.last_route() == FUSED
        case.assert_close("fused against unfused", fused, case.check(method="unfused", backend="torch").double())
        assert torch.equal(fused, case.check(method="fused"))
    check()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_fused_matches_unfused_and_float64(on_two, function):
    on_two(fused_and_unfused, function)


def changing_m():
    cases = [
        case_of(function, (rows, SIZE), seed=seed)
        for seed, rows in enumerate((512, 300, 512, 257, 300))
        for function in FUNCTIONS
    ]
    calls, results = [case.arguments() for case in cases], []
    streams = [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for index, (case, (a, b, options)) in enumerate(zip(cases, calls, strict=True)):
        time.sleep(0.01 * (index % 4 == dist.get_rank()))
        with torch.cuda.stream(streams[index % 2]):
            results.append(getattr(tw.distributed, case.function)(a, b, method="fused", **options))
    check()
    for case, result in zip(cases, results, strict=True):
        case.assert_close("the result", result, case.expected()[0]["result"])


def test_m_changes_on_two_streams_with_the_ranks_out_of_step(on_two):
    on_two(changing_m)


def no_sync_and_a_budget():
    case = case_of(SCATTER)
    expected, (a, b, _) = case.check(method="fused"), case.arguments()
    with no_host_sync():
        result = matmul_reduce_scatter(a, b, method="fused", sms=1 + 6 * dist.get_rank())
    check()
    assert torch.equal(result, expected)


def test_unequal_budgets_give_the_same_bits_with_no_host_sync(on_two):
    on_two(no_sync_and_a_budget)


def gradients():
    # With a weight of [N, K], the backward pass runs the kernels that the other checks have compiled.
    case_of(SCATTER, (2, 151, SIZE), dim=1, tracked="a b bias", bias=True, linear=True).check(method="fused")
    assert probes.last_route() == FUSED
    case_of(GATHER, (301, SIZE), tracked="a b", linear=True, activation="silu").check(method="fused")
    assert probes.last_route() == FUSED
    check()


def test_gradients(on_two):
    on_two(gradients)


def graphs_and_growth():
    case, arenas = case_of(SCATTER), state_of(dist.group.WORLD).arenas
    a, b, _ = case.arguments()
    matmul_reduce_scatter(a, b, method="fused")
    graph, result = captured(lambda: matmul_reduce_scatter(a, b, method="fused"))
    assert_replays(case, graph, result, a, b)

    old = arenas.current
    large = case_of(SCATTER, (old.room.data_bytes // SIZE, SIZE))
    tall = large.arguments()[0]
    with pytest.raises(RuntimeError, match="reserve_bytes"):
        captured(lambda: matmul_reduce_scatter(tall + 0, b, method="fused"))
    large.check(method="fused")
    assert arenas.current is not old
    assert_replays(case, graph, result, a, b)

    old = arenas.current
    configure(reserve_bytes=2 * old.room.data_bytes)
    assert arenas.current.room.data_bytes >= 2 * old.room.data_bytes
    case.check(method="fused")


def test_a_graph_outlives_the_arena_that_it_was_captured_with(on_two):
    on_two(graphs_and_growth)


def compiled():
    def block(x, weight, size):
        hidden = all_gather_matmul(x, weight, gathered_size=size, method="fused")
        return matmul_reduce_scatter(hidden, weight, method="fused")

    function = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (500, 301):
        x, weight, _ = case_of(GATHER, (size, SIZE), tracked="a").arguments()
        found, expected = function(x, weight, size), block(x, weight, size)
        assert torch.equal(found, expected)
        assert torch.equal(*(torch.autograd.grad(each, x, expected.detach())[0] for each in (found, expected)))
    check()


def test_torch_compile(on_two):
    on_two(compiled)


def with_inductor_s_graphs():
    group = dist.new_group()  # whose arena is first built inside the compiled function

    def block(a, b):
        return matmul_all_reduce(a * 2, b, group, method="fused") + 1

    function = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        a, b, _ = case_of(REDUCE, seed=seed).arguments()
        assert torch.equal(function(a, b), block(a, b))
    check(group)


def test_reduce_overhead(on_two):
    on_two(with_inductor_s_graphs)


def beside_a_busy_default_stream():
    group, (a, b, _) = dist.new_group(), case_of(REDUCE).arguments()
    expected = matmul_all_reduce(a, b, method="fused")
    check()
    torch.cuda._sleep(10**9)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(matmul_all_reduce(a, b, group, method="fused"), expected)
    check(group)


def test_an_arena_is_built_on_a_stream_that_overtakes_the_default_one(on_two):
    on_two(beside_a_busy_default_stream)


def tuned(function, cache):
    """Fused is made to win, as the timings on one GPU mean nothing."""
    case = case_of(function, (1000, SIZE), bias=True)
    a, b, options = case.arguments()
    with (
        cache_of_its_own(cache),
        mock.patch.multiple(tuning, _ROUNDS=1, _ALL_PIPELINES=((2, 16),)),
        mock.patch.object(tuning.RouteRace, "_seconds", lambda self, route, repeats: 1 - route.is_fused / 2),
    ):
        found = tune(getattr(tw.distributed, function), a, b, exhaustive=True, **options)
        assert all(trial.objection is None for trial in found.trials), str(found)
        assert len({trial.route.tile for trial in found.trials if trial.route.is_fused}) == 3 and found.saved
        case._replace(shape=(1001, SIZE)).check()
        assert probes.last_route() == found.choice and found.choice.is_fused

        def call():
            return getattr(tw.distributed, function)(a, b, **options)

        call()
        with no_host_sync():
            call()
        graph, result = captured(call)
        assert probes.last_route() == found.choice
        graph.replay()
        check()
        case.assert_close("the replayed result", result, case.expected()[0]["result"])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_tile_is_right_and_a_record_fuses_with_no_host_sync_and_in_a_graph(on_two, function, tmp_path):
    on_two(tuned, function, tmp_path)


def surveyed():
    group, place = dist.group.WORLD, torch.device("cuda", 0)
    on_gpu, on_cpu = (survey(state_of(group).channel, group, each) for each in (place, torch.device("cpu")))
    assert on_gpu["devices"] != on_cpu["devices"] and (on_gpu["backend"], on_gpu["hosts"]) == ("gloo", 1)
    return on_gpu


def test_later_processes_know_the_group_again(worlds):
    before = worlds["gloo"].run(surveyed)
    worlds["gloo"].close()
    assert worlds["gloo"].run(surveyed) == before


def mismatch(in_graphs):
    rank = dist.get_rank()
    operands = [case_of(SCATTER, (rows, SIZE)).arguments()[:2] for rows in (512, 300)]
    for a, b in operands:
        matmul_reduce_scatter(a, b, method="fused")
    check()
    start = time.monotonic()
    if in_graphs:
        graphs = [captured(lambda pair=pair: matmul_reduce_scatter(*pair, method="fused")) for pair in operands]
        graph, result = graphs[rank]
        graph.replay()
        with pytest.raises(RuntimeError, match=r"rank \d and rank \d made calls that differ"):
            check()
        assert result.isnan().all()
    else:
        if rank == 0:
            result = matmul_reduce_scatter(*operands[0], method="fused")
        dist.barrier()
        with pytest.raises(RuntimeError, match=r"\[512, 256\] on rank 0 but \[300, 256\] on rank 1"):
            check() if rank == 0 else matmul_reduce_scatter(*operands[1], method="fused")
        assert rank == 1 or result.isnan().all()
    assert time.monotonic() - start < TIMEOUT_S / 2
    configure()
    case_of(SCATTER).check(method="fused")
    check()


@pytest.mark.parametrize("in_graphs", [False, True])
def test_familiar_calls_that_differ_fail_at_once_and_configure_recovers(on_two, in_graphs):
    on_two(mismatch, in_graphs)


def absent_peer(exits):
    a, b, _ = case_of(REDUCE).arguments()
    matmul_all_reduce(a, b, method="fused")
    state_of(dist.group.WORLD).arenas.current.set_timeout(SHORT_TIMEOUT_S)
    dist.barrier()
    if dist.get_rank() == 0:
        time.sleep(0.5 * exits)
        result = matmul_all_reduce(a, b, method="fused")
        with pytest.raises(RuntimeError, match="rank 1 did not make the call"):
            check()
        assert result.isnan().all()
    if exits:
        if dist.get_rank() == 1:
            os._exit(0)
        return
    dist.barrier()
    with pytest.raises(RuntimeError, match="rank 1 did not make the call"):
        matmul_all_reduce(a, b, method="fused")
        check()
    configure(timeout=TIMEOUT_S)
    case_of(REDUCE).check(method="fused")
    check()


def test_a_late_peer_is_named(on_two):
    on_two(absent_peer, False)


def test_a_peer_that_exits_is_named(on_two):
    on_two(absent_peer, True, exiting=(1,))


# NCCL


def on_one_rank(route):
    with probes.forced(route):
        for function in FUNCTIONS:
            case = case_of(function)
            case.check()
            assert probes.last_route() == route
            a, b, _ = case.arguments()

            def call(function=function, a=a, b=b):
                return getattr(tw.distributed, function)(a, b)

            with no_host_sync():
                call()
            assert_replays(case, *captured(call), a, b)


@pytest.mark.parametrize("route", [WHOLE, pipelined(2, 16)], ids=["whole", "pipelined"])
def test_unfused_on_nccl_and_in_a_graph(on_nccl, route):
    on_nccl(on_one_rank, route)


def experts_on_one_rank():
    shares = Shares([300], Target("auto", "cuda"), per_rank=4, dtype=torch.bfloat16, size=SIZE, width=128)
    for method, pipeline in ROUTES:
        with probes.forced(pipeline):
            shares.check(tolerance=0.02, method=method)
    own = {name: each.detach() for name, each in shares.own().items()}
    with probes.forced(pipelined(3, 16)):
        expected = tw.distributed.moe(**own, method="all_gather")
        with no_host_sync():
            tw.distributed.moe(**own, method="all_gather")
        graph, replayed = captured(lambda: tw.distributed.moe(**own))
    graph.replay()
    assert torch.equal(replayed, expected)


def test_the_expert_layer_on_nccl_and_in_a_graph(worlds):
    worlds["nccl"].run(checked, experts_on_one_rank, seconds=4 * LONGEST_CHECK_S)  # it compiles about 17 kernels


def refusal_and_a_budget():
    with pytest.raises(RuntimeError, match="method='fused' cannot run"):
        case_of(SCATTER).check(method="fused")
    case_of(SCATTER, bias=True, alpha=0.5).check(sms=116)


def test_one_rank_is_not_fused_and_keeps_to_a_budget(on_nccl):
    on_nccl(refusal_and_a_budget)


def tuned_as_the_command_does(cache):
    seat = Seat(0, 1, torch.device("cuda", 0))
    shapes = [
        Shape(0, 512, SIZE, SIZE, bias=True, activation="swiglu", collective="all_gather"),
        Shape(0, 512, SIZE, SIZE, "bf16", "row-row", out_dtype="fp32", residual=True, collective="reduce_scatter"),
        Shape(0, 512, SIZE, SIZE, "tf32", scaled=True, sms=64, collective="all_reduce"),
    ]
    torch.cuda.set_device(0)
    with cache_of_its_own(cache), contextlib.closing(RouteTuner(NodeWorld(seat, 90), TIMEOUT_S)) as tuner:
        for shape in shapes:
            ranking = tuner.tune(shape._replace(world_size=1), save=True, exhaustive=False)
            assert ranking.saved and ranking.baseline_time and not ranking.failures, ranking
        assert {store.read(path).key["group"]["backend"] for path in store.paths()} == {"nccl"}
    faulthandler.cancel_dump_traceback_later()


def test_our_routes_agree_with_torch_s_pair_on_nccl(worlds, tmp_path):
    worlds["nccl"].run(tuned_as_the_command_does, tmp_path, seconds=3 * LONGEST_CHECK_S)
