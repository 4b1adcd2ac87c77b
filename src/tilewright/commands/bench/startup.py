"""What tilewright costs besides its kernels' time: importing, compiling and scratch memory."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

import tilewright as tw
from tilewright.commands.bench.candidates import compile_ahead, ours
from tilewright.commands.bench.cases import Case
from tilewright.commands.bench.results import Figure
from tilewright.measure.timing import peak_bytes

FIRST_CALL = Case(4096, 4096, 4096)
SWEEP = replace(FIRST_CALL, m=8192)

_FRESH_PROCESS = """
import json, sys, time, torch
start = time.perf_counter()
import tilewright
import_seconds = time.perf_counter() - start
from tilewright.commands.bench.startup import cold_figures
print(json.dumps(list(cold_figures(import_seconds, sys.argv[1]))))
"""


def cold_start(backend: str) -> Iterator[Figure]:
    """Run `cold_figures` in a new process that has an empty kernel cache."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _FRESH_PROCESS, backend]
        child = subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, capture_output=True, text=True)
    if child.returncode:
        last_words = child.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"the fresh process ended with status {child.returncode}: {last_words}")
    for fields in json.loads(child.stdout.splitlines()[-1]):
        yield Figure(*fields)


def cold_figures(import_seconds: float, backend: str) -> Iterator[Figure]:
    yield Figure("import", import_seconds, "s", "on top of torch's")

    candidate, operands = ours(FIRST_CALL, backend), FIRST_CALL.operands("cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    candidate(operands)
    torch.cuda.synchronize()
    yield Figure("first call", time.perf_counter() - start, "s", f"{FIRST_CALL}, empty kernel cache")
    candidate.check(operands)

    from tilewright.runtime.compiler import compiled_count  # only now, so that the first call pays for Triton's import

    compile_ahead(ours(replace(SWEEP, m=m), backend) for m in (*range(1, 256, 8), *range(256, SWEEP.m, 64)))
    operands = SWEEP.operands("cuda")
    for m in range(1, SWEEP.m + 1):
        tw.matmul(operands.a[:m], operands.b, out=operands.out[:m], backend=backend)
    torch.cuda.synchronize()
    yield Figure("sweep of M", compiled_count(), "kernels", f"M from 1 to {SWEEP.m}, N = {SWEEP.n}, K = {SWEEP.k}")


def peak_scratch(cases: Sequence[Case], backend: str) -> Iterator[Figure]:
    compile_ahead(ours(case, backend) for case in cases)
    peaks = {case: _scratch_bytes(case, backend) for case in cases}
    worst = max(peaks, key=peaks.__getitem__)
    yield Figure("peak scratch", peaks[worst] / 2**20, "MiB", f"the most of {len(cases)} aligned calls, at {worst}")


def _scratch_bytes(case: Case, backend: str) -> int:
    return peak_bytes(functools.partial(ours(case, backend), case.operands("cuda")))
