"""Compile the kernels of many plans at once, on all cores, into Triton's cache on disk."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tilewright.backends.engine import lower
from tilewright.backends.grouped_operands import describe_grouped
from tilewright.backends.host_words import HostWords
from tilewright.backends.operands import Call, describe
from tilewright.plan import Plan, Request
from tilewright.planning.tiles import output_width
from tilewright.problem import Problem, Storage, round_up
from tilewright.runtime.compiler import Variant, compile_variant, variant_of
from tilewright.runtime.launch import Recipe

_WORKER = "import sys; sys.path[:0] = sys.argv[1:]; from tilewright.backends.precompile import _serve; _serve()"


def precompile(plans: Iterable[Plan]) -> None:
    """The plans come from `tw.explain`. A kernel that fails here is left to fail, and say why, when it is called."""
    jobs: dict[Variant, tuple[Plan, int]] = {}
    for plan in plans:
        if plan.backend != "torch" and plan.device and plan.device.is_gpu:
            for index, variant in enumerate(variants_of(plan)):
                jobs.setdefault(variant, (plan, index))
    workers = min(len(jobs), os.cpu_count() or 1)
    if workers > 1:
        shares = [list(jobs.values())[first::workers] for first in range(workers)]
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(_run_worker, shares))


def variants_of(plan: Plan) -> list[Variant]:
    assert plan.device
    return [variant_of(launch, plan.device) for launch in example_recipe(plan).launches]


def example_recipe(plan: Plan, sms: int | None = None) -> Recipe:
    """What `plan` launches on the most ordinary tensors that fit its problem."""
    assert plan.problem and plan.device, "only a plan from tw.explain knows its problem and its device"
    operands = describe_grouped(plan._form, HostWords()) if plan._form else describe(_example_call(plan.problem))
    return lower(operands, plan, plan.device, Request(sms))


def _example_call(problem: Problem) -> Call:
    m, n, k, epilogue = problem.m, problem.n, problem.k, problem.epilogue
    out_n = output_width(problem, n)

    def matrix(rows: int, cols: int, dtype: torch.dtype, storage: Storage) -> Tensor:
        runs, run = (rows, cols) if storage.order == "row" else (cols, rows)
        nudge = 0 if storage.aligned else 4 // dtype.itemsize if storage.whole_words else 1
        pitch = round_up(run, 8) + nudge
        start = nudge * (runs == 1)
        memory = torch.empty(problem.batch, runs, pitch + start, dtype=dtype, device="meta")[..., start : start + run]
        return memory if storage.order == "row" else memory.mT

    return Call(
        matrix(m, k, problem.dtype, problem.a),
        matrix(k, n, problem.dtype, problem.b),
        torch.empty(n, dtype=epilogue.bias, device="meta") if epilogue.bias else None,
        matrix(m, out_n, epilogue.addend, problem.out) if epilogue.addend else None,
        matrix(m, out_n, problem.out_dtype, problem.out),
        matrix(m, n, epilogue.preact, problem.out) if epilogue.preact else None,
        epilogue.scaled,
        epilogue.activation,
        (problem.batch, m, out_n),
        problem.out_dtype,
        problem.tf32,
    )


def _run_worker(jobs: list[tuple[Plan, int]]) -> None:
    command = [sys.executable, "-c", _WORKER, *sys.path]
    subprocess.run(command, input=pickle.dumps(jobs), capture_output=True, check=False)


def _serve() -> None:
    for plan, index in pickle.load(sys.stdin.buffer):
        compile_variant(variants_of(plan)[index])
