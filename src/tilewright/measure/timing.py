"""Race candidates: check each, then time them in turns, in CUDA graphs or eagerly.

A call is timed as a model meets it: after a small torch kernel, the *lead-in*, which stays in its time. Back to back,
each of our kernels would start while the last one ends, and so hide a cost that a model pays on every call.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

ROUNDS = 9
# Long enough that a graph's launch is lost in it, short enough that the chip stays clear of its power limit.
REPLAY_US = 1000.0
SUSTAINED_US = 3e6
_WARM_UP_SHARE = 0.1
MAX_CALLS_PER_GRAPH = 1024
ROTATION_BYTES = 200_000_000
MAX_OPERAND_SETS = 16
_SPIN_CYCLES = 250_000
_LEAD_IN_ELEMENTS = 256
_LEAD_INS_PER_GRAPH = 128

Call = Callable[..., object]
OperandSets = Sequence[Sequence[Any]]
K = TypeVar("K")
T = TypeVar("T")


class Conditions(NamedTuple):
    """Where and beside what a race is timed. It runs on the current stream."""

    capture_stream: torch.cuda.Stream | None = None
    """By default, one of the whole card."""
    while_timing: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Entered round each timed run. By then, everything that the run launches has run before."""
    is_brief: bool = False
    """The conditions cannot be kept up for a sustained run."""


IDLE_CARD = Conditions()


class Replay(NamedTuple):
    run: Callable[[], object]
    calls: int


def race(
    candidates: Iterable[K],
    fault_of: Callable[[K], str | None],
    time_all: Callable[[list[K]], Mapping[K, T]],
    checks_twice: bool = False,
) -> tuple[dict[K, T], dict[K, str]]:
    """Check each candidate, then time those that pass together. Returns their times, and the faults of the others.

    Args:
        fault_of: Runs a candidate, and says what is wrong with its result, if anything.
        time_all: Times candidates `in_turns`. It may leave out some.
        checks_twice: Check after the timing too. If calls share state, one that fails midway would look fast.
    """
    faults: dict[K, str] = {}

    def passing(some: Iterable[K]) -> list[K]:
        found = {candidate: fault_of(candidate) for candidate in some}
        faults.update({candidate: fault for candidate, fault in found.items() if fault})
        return [candidate for candidate in found if candidate not in faults]

    times = time_all(passing(candidates))
    return {candidate: times[candidate] for candidate in (passing(times) if checks_twice else times)}, faults


def in_turns(candidates: Iterable[K], rounds: int, sample: Callable[[K, int], T]) -> dict[K, list[T]]:
    """`sample(candidate, round)` for each in every round. Rounds start from each in turn, so drift favours none."""
    samples: dict[K, list[T]] = {candidate: [] for candidate in candidates}
    order = collections.deque(samples)
    for turn in range(rounds):
        for candidate in order:
            samples[candidate].append(sample(candidate, turn))
        order.rotate(-1)
    return samples


def lead_in() -> None:
    """Launch the torch kernel that comes before each timed call. It is one CTA, so any budget or partition has room."""
    _counters(torch.cuda.current_device()).add_(1)


def lead_in_us(conditions: Conditions = IDLE_CARD) -> float:
    """The GPU's time for the lead-in alone. Rates and the cost model are of the call without it."""
    stream = conditions.capture_stream
    graph = _lead_ins(stream) if stream else _pool_keeper(torch.cuda.current_device())
    return _time_runs({"": graph.replay}, 3, conditions, sustained=False)[""] / _LEAD_INS_PER_GRAPH


def sets_to_rotate(bytes_moved: int) -> int:
    """How many sets of operands to rotate through, so that none is found in the cache."""
    return min(max(ROTATION_BYTES // bytes_moved + 1, 2), MAX_OPERAND_SETS)


def time_graphs(
    calls: Mapping[str, Call],
    operand_sets: OperandSets,
    rounds: int = ROUNDS,
    conditions: Conditions = IDLE_CARD,
    sustained: bool = False,
) -> dict[str, float]:
    """The median microseconds of each `call(*operands)`, counting its lead-in and every kernel that it launches.

    Each call is captured in a graph that rotates through `operand_sets`, and the graphs are replayed in turns. If
    `sustained`, each is instead replayed for seconds on end, and the time is the mean.
    """
    times = _time_graphs(calls, operand_sets, rounds, conditions, sustained)
    torch.cuda.empty_cache()  # the pools of dead graphs are not reused, and a later capture could not free them
    return times


def time_eagerly(
    calls: Mapping[str, Call],
    operand_sets: OperandSets,
    rounds: int = ROUNDS,
    conditions: Conditions = IDLE_CARD,
    sustained: bool = False,
) -> dict[str, float]:
    """As `time_graphs`, for calls that no graph can capture. The host's time counts where the GPU waits for it."""

    def one_pass(call: Call) -> None:
        for operands in operand_sets:
            lead_in()
            call(*operands)

    runs = {name: functools.partial(one_pass, call) for name, call in calls.items()}
    return {name: us / len(operand_sets) for name, us in _time_runs(runs, rounds, conditions, sustained).items()}


def captured(call: Call, operand_sets: OperandSets, expected_us: float, replay_us: float) -> Replay:
    """A graph of about `replay_us` of calls, each with its lead-in, for races in quick succession.

    All such graphs share their temporary memory, so that none has to be freed: replay one at a time. Keep those of a
    race alive until it ends, since destroying one may free the cuBLAS workspace that the others use.
    """
    device = torch.cuda.current_device()
    calls = [*operand_sets] * _passes(expected_us * len(operand_sets), len(operand_sets), replay_us)
    return Replay(_capture(call, calls, _capture_stream(device), _pool_keeper(device).pool()).replay, len(calls))


def free_memory() -> None:
    """Return torch's cached memory and that of `captured`, whose graphs must all have gone."""
    _pool_keeper.cache_clear()
    torch.cuda.empty_cache()


def free_memory_if_scarce() -> None:
    """Free the cache once it is large: growing shapes fit in no cached block, and a capture can free none."""
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory / 4:
        free_memory()


def waits_for_gpu(call: Callable[[], object]) -> bool:
    """Whether `call` synchronises, which rules out a graph. Trying a capture could leave torch's allocator broken."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return False


def peak_bytes(call: Callable[[], object]) -> int:
    """The most memory that `call` holds at once, beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def copy_bandwidth_gb_s() -> float:
    """Bytes read and written in a second by a large copy. It runs eagerly, as a graph's copy node is slower."""
    free_bytes, _ = torch.cuda.mem_get_info()
    source = torch.zeros(min(2**31, free_bytes // 4), dtype=torch.uint8, device="cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / statistics.median(elapsed_us(copy) for _ in range(ROUNDS)) / 1e3


def _time_graphs(
    calls: Mapping[str, Call], operand_sets: OperandSets, rounds: int, conditions: Conditions, sustained: bool
) -> dict[str, float]:
    stream = conditions.capture_stream or _capture_stream(torch.cuda.current_device())
    # Every graph lives to the end, since destroying one may free the cuBLAS workspace that the others use.
    one_pass = {name: _capture(call, operand_sets, stream) for name, call in calls.items()}
    passes = {name: _passes(elapsed_us(graph.replay), len(operand_sets)) for name, graph in one_pass.items()}
    graphs = {
        name: _capture(call, [*operand_sets] * passes[name], stream) if passes[name] > 1 else one_pass[name]
        for name, call in calls.items()
    }
    times = _time_runs({name: graph.replay for name, graph in graphs.items()}, rounds, conditions, sustained)
    return {name: us / (passes[name] * len(operand_sets)) for name, us in times.items()}


def _time_runs(runs: Mapping[str, Call], rounds: int, conditions: Conditions, sustained: bool) -> dict[str, float]:
    for run in runs.values():
        run()  # a graph's first replay uploads it
    if sustained:
        return _sustained_means(runs)

    def sample(name: str, turn: int) -> float:
        with conditions.while_timing():
            return elapsed_us(runs[name])

    return {name: statistics.median(times) for name, times in in_turns(runs, rounds, sample).items()}


def _sustained_means(runs: Mapping[str, Call]) -> dict[str, float]:
    """Each runs for `SUSTAINED_US` twice, in mirrored order, so that a chip that grows hotter favours none."""
    counts = {name: math.ceil(SUSTAINED_US / max(elapsed_us(run), 1.0)) for name, run in runs.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for name in [*runs, *reversed(list(runs))]:
        run, count = runs[name], counts[name]
        # The clocks first settle to this candidate's power, whether the chip was idle or ran another.
        warm_up = functools.partial(_repeat, run, math.ceil(count * _WARM_UP_SHARE))
        samples[name].append(elapsed_us(functools.partial(_repeat, run, count), warm_up) / count)
    return {name: statistics.fmean(times) for name, times in samples.items()}


def _repeat(run: Call, count: int) -> None:
    for _ in range(count):
        run()


def _passes(pass_us: float, calls_per_pass: int, replay_us: float = REPLAY_US) -> int:
    wanted = math.ceil(replay_us / max(pass_us, 1.0))
    return max(1, min(wanted, MAX_CALLS_PER_GRAPH // calls_per_pass))


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _counters(device: int) -> torch.Tensor:
    """What the lead-in adds to. Graphs hold its address, so it is never freed."""
    return torch.zeros(_LEAD_IN_ELEMENTS, dtype=torch.float32, device=torch.device("cuda", device))


@functools.cache
def _pool_keeper(device: int) -> torch.cuda.CUDAGraph:
    """A graph of lead-ins that stays, since a pool cannot be used again once its last graph has gone."""
    return _lead_ins(_capture_stream(device))


def _lead_ins(stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    return _capture(lambda: None, [()] * _LEAD_INS_PER_GRAPH, stream)


def _capture(
    call: Call, operand_sets: OperandSets, stream: torch.cuda.Stream, pool: Any = None
) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        lead_in()
        call(*operand_sets[0])  # compiles, and allocates what a library keeps for each stream
        torch.cuda.synchronize()
        graph.capture_begin(pool=pool)
        try:
            for operands in operand_sets:
                lead_in()
                call(*operands)
        finally:
            graph.capture_end()
    return graph


def spin() -> None:
    """Keep the GPU busy for about as long as the host takes to launch a graph."""
    torch.cuda._sleep(_SPIN_CYCLES)


def elapsed_us(enqueue: Callable[[], object], warm_up: Callable[[], object] | None = None) -> float:
    """The GPU's time for the work of `enqueue`, after one untimed run of it or of `warm_up`."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    (warm_up or enqueue)()  # keeps the GPU busy while the host enqueues the timed run
    start.record()
    enqueue()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def elapsed_on_host_us(run: Callable[[], object]) -> float:
    """The host's time for the second of two runs."""
    run()
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e6
