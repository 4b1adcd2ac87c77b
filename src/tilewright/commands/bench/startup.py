"""What tilewright costs besides its kernels' time: importing, compiling and scratch memory."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

import tilewright as tw
from tilewright.commands.bench.candidates import compile_ahead, ours
from tilewright.commands.bench.cases import Case
from tilewright.commands.bench.moe import MoeCase, moe_ours
from tilewright.commands.bench.results import Figure
from tilewright.measure.timing import peak_bytes
from tilewright.runtime.workers import usable_cores
from tilewright.spec.plan import counted

FIRST_CALL = Case(4096, 4096, 4096)
SWEEP = replace(FIRST_CALL, m=8192)
EXPERTS = MoeCase(2048, experts=32, top_k=8, hidden=1024, intermediate=512)
PROMPT = 32

_FRESH_PROCESS = """
import json, sys, time, torch
start = time.perf_counter()
import tilewright
import_seconds = time.perf_counter() - start
from tilewright.commands.bench import startup
print(json.dumps(list(getattr(startup, sys.argv[1])(import_seconds, sys.argv[2]))))
"""


def in_fresh_process(figures: Callable[[float, str], Iterator[Figure]], backend: str) -> Iterator[Figure]:
    """Measure in a process that has an empty kernel cache."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _FRESH_PROCESS, figures.__name__, backend]
        child = subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, capture_output=True, text=True)
    if child.returncode:
        last_words = child.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"the fresh process ended with status {child.returncode}: {last_words}")
    for fields in json.loads(child.stdout.splitlines()[-1]):
        yield Figure(*fields)


def cold_figures(import_seconds: float, backend: str) -> Iterator[Figure]:
    yield Figure("import", import_seconds, "s", "on top of torch's")

    candidate, operands = ours(FIRST_CALL, backend), FIRST_CALL.operands("cuda")
    yield Figure("first call", _seconds(lambda: candidate(operands)), "s", f"{FIRST_CALL}, empty kernel cache")
    candidate.check(operands)

    from tilewright.runtime.compiler import compiled_count  # only now, so that the first call pays for Triton's import

    compile_ahead(ours(replace(SWEEP, m=m), backend) for m in (*range(1, 256, 8), *range(256, SWEEP.m, 64)))
    operands = SWEEP.operands("cuda")
    for m in range(1, SWEEP.m + 1):
        tw.matmul(operands.a[:m], operands.b, out=operands.out[:m], backend=backend)
    torch.cuda.synchronize()
    yield Figure("sweep of M", compiled_count(), "kernels", f"M from 1 to {SWEEP.m}, N = {SWEEP.n}, K = {SWEEP.k}")


def expert_figures(import_seconds: float, backend: str) -> Iterator[Figure]:
    """A prompt and then one token through an expert layer; `tw.warm_up`; and then every other count of tokens."""
    layer, cores = moe_ours(EXPERTS, backend), counted(usable_cores(), "core")
    operands = EXPERTS.operands("cuda")

    def run(tokens: int) -> None:
        x, gate_up, down, weights, _, _ = operands.inputs
        tw.moe(x[:tokens], gate_up, down, operands.expert_ids[:tokens], weights[:tokens], backend=backend)

    yield Figure(
        "first token", _seconds(lambda: run(PROMPT)), "s", f"a prompt of {PROMPT}, empty kernel cache, {cores}"
    )
    yield Figure("second token", _seconds(lambda: run(1)), "s", "one token, which has kernels of its own")
    yield Figure("warm up", _seconds(lambda: tw.warm_up(EXPERTS.tokens)), "s", f"for up to {EXPERTS}, {cores}")

    from tilewright.runtime.compiler import compiled_count

    kernels = compiled_count()
    for tokens in range(1, EXPERTS.tokens + 1):
        run(tokens)
    later = compiled_count() - kernels
    layer.check(operands)
    yield Figure("compiled after warming up", later, "kernels", f"at every count of tokens, with {kernels} before")


COLD_PROBES = [functools.partial(in_fresh_process, figures) for figures in (cold_figures, expert_figures)]


def _seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_scratch(cases: Sequence[Case], backend: str) -> Iterator[Figure]:
    compile_ahead(ours(case, backend) for case in cases)
    peaks = {case: _scratch_bytes(case, backend) for case in cases}
    worst = max(peaks, key=peaks.__getitem__)
    yield Figure("peak scratch", peaks[worst] / 2**20, "MiB", f"the most of {len(cases)} aligned calls, at {worst}")


def _scratch_bytes(case: Case, backend: str) -> int:
    return peak_bytes(functools.partial(ours(case, backend), case.operands("cuda")))
