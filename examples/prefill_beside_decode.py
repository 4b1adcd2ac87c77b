"""Run a prefill GEMM and a latency-critical decode step side by side, and compare three ways to share the GPU.

shared       No limits. The decode's stream has priority, but its kernels still wait for the prefill's to leave an SM.
budgeted     `tw.sm_budget` on each side bounds how many SMs it uses, so the other side finds some free.
partitioned  `tw.partition_sms` also fixes which SMs those are, for the kernels of any library.

Both sides share the memory's bandwidth and the card's power in all three.
"""

import argparse
import contextlib
import gc
import importlib.util
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

import tilewright as tw

HIDDEN, INTERMEDIATE = 4096, 14336  # Llama-3 8B
PREFILL_TOKENS, DECODE_BATCH = 4096, 16
QUEUE_DEPTH = 128
WARM_UP_STEPS = 10
STARVED_SECONDS = 5.0


class Lane(NamedTuple):
    """Where one side runs. A partition's stream needs no budget: calls size themselves to it."""

    stream: torch.cuda.Stream
    budget: int | None = None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with torch.cuda.stream(self.stream), tw.sm_budget(self.budget):
            yield


class Scenario(NamedTuple):
    name: str
    sms: str
    decode: Lane
    prefill: Lane | None


def normal(rows: int, columns: int, std: float = 1.0) -> torch.Tensor:
    return torch.empty(rows, columns, dtype=torch.bfloat16, device="cuda").normal_(std=std)


def weight(rows: int, columns: int) -> torch.Tensor:
    return normal(rows, columns, std=columns**-0.5)


class Decode:
    """Llama's feed-forward layers on a few tokens. The weights of each are several times the L2 cache."""

    def __init__(self, layers: int) -> None:
        self.x = normal(DECODE_BATCH, HIDDEN)
        self.layers = [(weight(2 * INTERMEDIATE, HIDDEN), weight(HIDDEN, INTERMEDIATE)) for _ in range(layers)]
        self.expected = self.x.float()
        for gate_up, down in self.layers:
            gate, up = F.linear(self.expected, gate_up.float()).chunk(2, dim=-1)
            self.expected = self.expected + F.linear(F.silu(gate) * up, down.float())

    def __call__(self) -> torch.Tensor:
        x = self.x
        for gate_up, down in self.layers:
            x = tw.linear(tw.linear(x, gate_up, activation="swiglu"), down, c=x)
        return x


class Prefill:
    """One large product, which fills any SMs that it is given."""

    FLOPS = 2 * PREFILL_TOKENS * INTERMEDIATE * HIDDEN

    def __init__(self) -> None:
        self.x, self.weight = normal(PREFILL_TOKENS, HIDDEN), weight(INTERMEDIATE, HIDDEN)
        self.out = normal(PREFILL_TOKENS, INTERMEDIATE)
        self.expected = F.linear(self.x.float(), self.weight.float())

    def __call__(self) -> None:
        tw.linear(self.x, self.weight, out=self.out)


class PrefillQueue:
    """Keeps products waiting on the prefill's stream. With no lane, it does nothing."""

    def __init__(self, prefill: Prefill, lane: Lane | None) -> None:
        self.prefill, self.lane = prefill, lane
        self.waiting: deque[torch.cuda.Event] = deque()
        self.finished = 0

    def fill_to(self, depth: int) -> None:
        if self.lane is None:
            return
        while self.waiting and self.waiting[0].query():
            self.waiting.popleft()
            self.finished += 1
            if not self.waiting:
                sys.exit("The prefill's queue ran dry, which would flatter the decode; try again on a quieter host.")
        while len(self.waiting) < depth:
            with self.lane.entered():
                self.prefill()
            self.waiting.append(self.lane.stream.record_event())


def capture(decode: Decode, lane: Lane) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """The graph keeps the budget, or the partition, that it was captured with."""
    graph = torch.cuda.CUDAGraph()
    with lane.entered():
        decode()  # compiles
        with torch.cuda.graph(graph, stream=lane.stream):
            out = decode()
        graph.replay()  # the first replay uploads it
    torch.cuda.synchronize()
    return graph, out


def step_seconds(graph: torch.cuda.CUDAGraph, lane: Lane, queue: PrefillQueue) -> float:
    """From submission to completion on the host's clock, so that waiting for SMs counts."""
    queue.fill_to(QUEUE_DEPTH)
    with torch.cuda.stream(lane.stream):
        submitted = time.perf_counter()
        graph.replay()
        done = lane.stream.record_event()
        while not done.query():
            queue.fill_to(QUEUE_DEPTH // 2)  # so only a very slow step is disturbed by launches
            if time.perf_counter() - submitted > STARVED_SECONDS:
                sys.exit(f"A decode step did not end in {STARVED_SECONDS:g} s; is another process using the GPU?")
        return time.perf_counter() - submitted


def measure(
    scenario: Scenario, decode: Decode, prefill: Prefill, least_steps: int, least_seconds: float
) -> tuple[list[float], float]:
    """The seconds of each decode step, and the prefill's TFLOP/s meanwhile."""
    graph, decoded = capture(decode, scenario.decode)
    decoded.fill_(torch.nan)
    prefill.out.fill_(torch.nan)
    torch.cuda.synchronize()

    queue = PrefillQueue(prefill, scenario.prefill)
    for _ in range(WARM_UP_STEPS):
        step_seconds(graph, scenario.decode, queue)
    steps: list[float] = []
    start, finished_before = time.perf_counter(), queue.finished
    while len(steps) < least_steps or time.perf_counter() - start < least_seconds:
        steps.append(step_seconds(graph, scenario.decode, queue))
    queue.fill_to(0)  # counts the last products, and sees that some are left
    tflops = (queue.finished - finished_before) * prefill.FLOPS / (time.perf_counter() - start) / 1e12
    torch.cuda.synchronize()

    check(f"{scenario.name}: the decode", decoded, decode.expected)
    if scenario.prefill:
        check(f"{scenario.name}: the prefill", prefill.out, prefill.expected)
    return steps, tflops


def check(what: str, result: torch.Tensor, expected: torch.Tensor) -> None:
    error = float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error < 0.02:
        sys.exit(f"{what} is wrong: a row differs from torch's fp32 result by {error:.1%}.")


def plot(path: str, scenarios: list[Scenario], decode: Decode, prefill: Prefill) -> None:
    """Draw which SM ran what, for one scenario after another."""
    for _ in range(2):  # the first pass compiles
        with tw.trace() as trace:
            for scenario in scenarios:
                assert scenario.prefill
                for _ in range(3):
                    with scenario.prefill.entered():
                        prefill()
                    with scenario.decode.entered():
                        decode()
                torch.cuda.synchronize()
    trace.plot(path)
    print(f"\n{path} shows the SMs of each kernel: {', then '.join(scenario.name for scenario in scenarios)}.")


def make_scenarios(cleanup: contextlib.ExitStack) -> list[Scenario]:
    sms = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    few = max(sms // 32 * 8, 1)  # about a quarter, in the eights by which Hopper is partitioned
    urgent, bulk = torch.cuda.Stream(priority=-1), torch.cuda.Stream()
    scenarios = [
        Scenario("decode alone", f"{sms}", Lane(urgent), None),
        Scenario("shared", f"{sms}", Lane(urgent), Lane(bulk)),
        Scenario("budgeted", f"{few}+{sms - few}", Lane(urgent, few), Lane(bulk, sms - few)),
    ]
    try:
        small, rest = tw.partition_sms([few, None])
    except (RuntimeError, ValueError) as error:
        print(f"Skipping the partitioned scenario: {error}")
        return scenarios
    cleanup.callback(small.close)
    cleanup.callback(rest.close)
    return [*scenarios, Scenario("partitioned", f"{small.sms}+{rest.sms}", Lane(small.stream), Lane(rest.stream))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one layer and few steps: a check, not a measurement")
    parser.add_argument("--plot", metavar="FILE", help="draw a short trace of the budgeted and partitioned runs")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This example needs a GPU, and torch finds none.")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        sys.exit("--plot needs matplotlib; run `pip install matplotlib`.")
    layers, least_steps, least_seconds = (1, 100, 0.1) if arguments.quick else (4, 400, 1.0)

    torch.manual_seed(0)
    decode, prefill = Decode(layers), Prefill()
    torch.cuda.synchronize()  # the lanes' streams do not wait for the default one
    gc.disable()  # a collection would pass for a slow step
    print(torch.cuda.get_device_name())
    print(f"decode: {2 * layers} products of {DECODE_BATCH} rows; prefill: {PREFILL_TOKENS}x{INTERMEDIATE}x{HIDDEN}")
    with contextlib.ExitStack() as cleanup:
        scenarios = make_scenarios(cleanup)
        row = "{:<14}{:>8}{:>8}{:>18}{:>15}{:>17}".format
        print("\n" + row("scenario", "SMs", "steps", "decode median us", "decode p99 us", "prefill TFLOP/s"))
        for scenario in scenarios:
            steps, tflops = measure(scenario, decode, prefill, least_steps, least_seconds)
            median, p99 = statistics.median(steps), statistics.quantiles(steps, n=100, method="inclusive")[-1]
            rate = f"{tflops:.0f}" if scenario.prefill else "-"
            print(row(scenario.name, scenario.sms, len(steps), f"{median * 1e6:.0f}", f"{p99 * 1e6:.0f}", rate))
        if arguments.plot:
            plot(
                arguments.plot,
                [each for each in scenarios if each.name in ("budgeted", "partitioned")],
                decode,
                prefill,
            )


if __name__ == "__main__":
    main()
