"""The fused kernels of several ranks at once, each on a partition of one GPU.

All ranks share one L2, so this says nothing of the ordering of writes between GPUs.
"""

import contextlib
import random

import pytest
import torch
from profiled import grids_of
from quantized import E4M3, E5M2, INT8
from ranks import COLLECTIVES, assert_right, eight_bit_exchange, exchange_of, expected_results, make_calls
from targets import FP16, FP32, Target

import tilewright as tw
from tilewright.lowering.arena import Room, virtual_arenas
from tilewright.ops import fused
from tilewright.runtime import green_contexts
from tilewright.runtime.devices import device_of
from tilewright.spec.plan import Tile

pytestmark = pytest.mark.gpu

HOPPER = Target("hopper", "cuda")
ROOM = Room(2**16, 2**25)
each_collective = pytest.mark.parametrize("collective", COLLECTIVES)


class Ranks:
    def __init__(self, count, room):
        self.partitions = tw.partition_sms([16] * count)
        self.arenas = virtual_arenas(count, room, "cuda:0")
        self.set_timeout(10)
        torch.cuda._sleep(1)  # loading a kernel later would wait for those that spin

    def set_timeout(self, seconds):
        for arena in self.arenas:
            arena.set_timeout(seconds)

    def bind(self, calls, budgets=None):
        launches = []
        for rank, call in enumerate(calls):
            with self.partitions[rank]:
                launches.append(call and fused.bind(call, self.arenas[rank], budgets and budgets[rank]))
        return launches

    def launch(self, *rounds, skew=None):
        """Nothing holds the ranks in step between rounds, and the host never waits inside one."""
        torch.cuda.synchronize()
        for launches in rounds:
            for partition, launch in zip(self.partitions, launches, strict=True):
                with partition:
                    if skew and skew.random() < 0.2:
                        torch.cuda._sleep(skew.randrange(400_000))
                    if launch:
                        launch()
        torch.cuda.synchronize()

    @property
    def faults(self):
        return [arena.fault() for arena in self.arenas if arena.fault()]

    def close(self):
        for partition in self.partitions:
            partition.close()


@pytest.fixture
def make_ranks():
    if green_contexts.obstacle() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU with green contexts")
    with contextlib.ExitStack() as stack:
        yield lambda count, room=ROOM: stack.enter_context(contextlib.closing(Ranks(count, room)))
    torch.cuda.empty_cache()


@pytest.mark.parametrize("count", [2, 4, 8])
def test_1000_mixed_calls_on_fresh_inputs_with_skewed_ranks(make_ranks, count):
    ranks, pick = make_ranks(count), random.Random(count)
    shapes = [(3, 264, 128), (333, 520, 264), (1024, 1024, 1096)]
    exchanges = [exchange_of(collective, count, *shape) for collective in COLLECTIVES for shape in shapes]
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(20):
        rounds = [make_calls(HOPPER, pick.choice(exchanges)) for _ in range(50)]
        budgets = [pick.choice([None, None, 1, 5]) for _ in range(count)]
        ranks.launch(*[ranks.bind(calls, budgets) for calls in rounds], skew=pick)
        assert ranks.faults == []
        for calls in rounds:
            for call, expected in zip(calls, expected_results(HOPPER, calls), strict=True):
                wrong += (call.out != expected).sum()
    assert wrong == 0


@each_collective
def test_full_size_in_fp16(make_ranks, collective):
    exchange = exchange_of(collective, 8, 8190, 8192, 1024, dtype=FP16)
    ranks = make_ranks(8, fused.room(exchange, device_of(torch.device("cuda:0"))))
    rounds = [make_calls(HOPPER, exchange, order="row") for _ in range(2)]
    ranks.launch(*[ranks.bind(calls) for calls in rounds])
    assert ranks.faults == []
    for calls in rounds:
        assert_right(HOPPER, calls)


@each_collective
def test_leads_and_the_epilogue(make_ranks, collective):
    ranks, activation = make_ranks(4), "swiglu" if collective == "all_gather" else "gelu"
    exchange = exchange_of(collective, 4, 1021, 2064, 520, leads=2, activation=activation)
    calls = make_calls(HOPPER, exchange, bias=True, activation=activation, c=True, alpha=0.5, beta=-2.0)
    ranks.launch(ranks.bind(calls))
    assert ranks.faults == []
    assert_right(HOPPER, calls)


@each_collective
def test_fp8_calls_on_fresh_scales_with_skewed_ranks(make_ranks, collective):
    """A scale that an earlier call left in the arena, or in L1, would show."""
    ranks, pick = make_ranks(4), random.Random(0)
    exchanges = [
        eight_bit_exchange(collective, 4, *shape, leads=2, dtypes=(E4M3, E4M3))
        for shape in ((3, 264, 128), (1021, 520, 1104))
    ]
    rounds = [make_calls(HOPPER, pick.choice(exchanges)) for _ in range(12)]
    tiled = [[call._replace(tile=Tile(128, 256, 128)) for call in calls] for calls in rounds]
    ranks.launch(*[ranks.bind(calls, [None, 1, 5, None]) for calls in tiled], skew=pick)
    assert ranks.faults == []
    for calls in rounds:
        assert_right(HOPPER, calls)


@pytest.mark.parametrize(
    ("collective", "activation", "types"),
    [
        ("all_gather", "swiglu", {"dtypes": (INT8, INT8), "out_dtype": FP16}),
        ("all_gather", None, {"dtypes": (E5M2, E4M3), "out_dtype": FP32, "fast_accum": True}),
        ("reduce_scatter", "gelu", {"dtypes": (INT8, INT8)}),
    ],
    ids=["gather-int8", "gather-fast", "scatter-int8"],
)
def test_other_8_bit_operands_with_an_epilogue(make_ranks, collective, activation, types):
    ranks = make_ranks(4)
    exchange = eight_bit_exchange(collective, 4, 333, 528, 272, activation=activation, **types)
    calls = make_calls(HOPPER, exchange, bias=True, activation=activation, alpha=0.5)
    ranks.launch(ranks.bind(calls))
    assert ranks.faults == []
    assert_right(HOPPER, calls)


def test_graphs_replay_with_no_help_from_the_host(make_ranks):
    ranks = make_ranks(4)
    rounds = [make_calls(HOPPER, exchange_of(collective, 4, 333, 520, 264)) for collective in COLLECTIVES]
    bound, graphs = [ranks.bind(calls) for calls in rounds], [torch.cuda.CUDAGraph() for _ in range(4)]
    for rank, graph in enumerate(graphs):
        with torch.cuda.graph(graph, stream=ranks.partitions[rank].stream):
            for launches in bound:
                launches[rank]()
    for turn in range(5):
        for calls in rounds:
            for call in calls:
                call.a.normal_()
        ranks.launch(*[[graph.replay for graph in graphs]] * (1 + turn), bound[0])
        assert ranks.faults == []
        for calls in rounds:
            assert_right(HOPPER, calls)


def test_a_call_is_one_kernel_within_its_budget(make_ranks):
    ranks = make_ranks(2)
    bound = ranks.bind(make_calls(HOPPER, exchange_of("reduce_scatter", 2, 333, 520, 264)), [3, 7])
    ranks.launch(bound)
    assert sorted(grids_of(lambda: ranks.launch(bound))) == [("hopper_gemm", 3), ("hopper_gemm", 7)]


def test_two_arenas_work_in_opposite_orders_and_one_follows_a_change_of_stream(make_ranks):
    first, second = make_ranks(2), make_ranks(2)
    rounds = [make_calls(HOPPER, exchange_of("all_reduce", 2, 333, 520, 264)) for _ in range(3)]
    (a0, a1), (b0, b1), (c0, c1) = first.bind(rounds[0]), second.bind(rounds[1]), first.bind(rounds[2])
    streams = [partition.stream for partition in (*first.partitions, *second.partitions)]
    torch.cuda.synchronize()
    for launch, stream in ((a0, 0), (b0, 2), (c0, 2), (b1, 3), (a1, 1), (c1, 3)):
        with torch.cuda.stream(streams[stream]):
            launch()
    torch.cuda.synchronize()
    assert first.faults == second.faults == []
    for calls in rounds:
        assert_right(HOPPER, calls)


@each_collective
def test_a_late_rank_is_named_and_the_output_is_nan(make_ranks, collective):
    ranks = make_ranks(4)
    ranks.set_timeout(0.5)
    calls = make_calls(HOPPER, exchange_of(collective, 4, 333, 520, 264))
    launches = ranks.bind(calls)
    for call in calls:
        call.out.zero_()
    ranks.launch([*launches[:2], None, launches[3]])
    ranks.launch([None, None, launches[2], None])
    assert [fault[:28] for fault in ranks.faults] == ["rank 2 did not make the call"] * 4
    assert all(call.out.isnan().all() for call in calls)


def test_ranks_that_differ_are_named(make_ranks):
    ranks = make_ranks(2)
    first, second = (make_calls(HOPPER, exchange_of("reduce_scatter", 2, rows, 520, 264)) for rows in (333, 334))
    ranks.launch(ranks.bind([first[0], second[1]]))
    assert ["differ" in fault for fault in ranks.faults] == [True, True]
