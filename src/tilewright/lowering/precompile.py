"""Compile the kernels of many plans at once, on all cores, into Triton's cache on disk."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.lowering.engine import lower
from tilewright.lowering.grouped_operands import HostWords, describe_grouped
from tilewright.lowering.operands import DenseCall, Operands, describe
from tilewright.planning.tiles import output_width
from tilewright.runtime.compiler import Variant, compile_variant, is_compiled, variant_of
from tilewright.runtime.launch import Recipe
from tilewright.runtime.workers import Pool
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import TMA_ALIGNMENT, Device, Problem, Scaling, Storage, round_up
from tilewright.spec.scaling import UNSCALED, Scales, matrix_shapes

_TIMEOUT_S = 300.0


class Job(NamedTuple):
    operands: Operands
    plan: Plan
    device: Device
    request: Request = Request()

    @property
    def variants(self) -> list[Variant]:
        return [variant_of(launch, self.device) for launch in lower(*self).launches]


def precompile(plans: Iterable[Plan]) -> None:
    """The plans come from `tw.explain`. A kernel that fails here is left to fail, and say why, when it is called."""
    with contextlib.closing(Pool()) as pool:
        compile_jobs([_example_job(plan) for plan in plans if plan.tile and plan.device and plan.device.is_gpu], pool)


def compile_jobs(
    jobs: Sequence[Job], pool: Pool, progress: Callable[[int, int], None] = lambda done, total: None
) -> dict[int, str]:
    """Why each job that failed did so, by its place. No process is started for kernels that are in the cache."""
    users: dict[Variant, list[tuple[int, int]]] = {}
    for place, job in enumerate(jobs):
        for launch, variant in enumerate(job.variants):
            users.setdefault(variant, []).append((place, launch))
    missing = [places for variant, places in users.items() if not is_compiled(variant)]
    failures: dict[int, str] = {}
    launches = [(jobs[place], launch) for (place, launch), *_ in missing]
    for done, (index, fault) in enumerate(pool.run_each(_compile, launches, _TIMEOUT_S), 1):
        failures |= {place: fault for place, _ in missing[index] if fault}
        progress(done, len(missing))
    return failures


def variants_of(plan: Plan) -> list[Variant]:
    return _example_job(plan).variants


def example_recipe(plan: Plan, sms: int | None = None) -> Recipe:
    return lower(*_example_job(plan)._replace(request=Request(sms)))


def _example_job(plan: Plan) -> Job:
    """`plan` on the most ordinary tensors that fit its problem."""
    assert plan.problem and plan.device, "only a plan from tw.explain knows its problem and its device"
    operands = describe_grouped(plan._form, HostWords()) if plan._form else describe(_example_call(plan.problem))
    return Job(operands, plan, plan.device)


def _example_call(problem: Problem) -> DenseCall:
    m, n, k, epilogue = problem.m, problem.n, problem.k, problem.epilogue
    out_n = output_width(problem, n)

    def matrix(rows: int, cols: int, dtype: torch.dtype, storage: Storage) -> Tensor:
        runs, run = (rows, cols) if storage.order == "row" else (cols, rows)
        nudge = 0 if storage.aligned else 4 // dtype.itemsize if storage.whole_words else 1
        pitch = round_up(run, TMA_ALIGNMENT) + nudge
        start = nudge * (runs == 1)
        memory = torch.empty(problem.batch, runs, pitch + start, dtype=dtype, device="meta")[..., start : start + run]
        return memory if storage.order == "row" else memory.mT

    def operand(rows: int, cols: int, dtype: torch.dtype, storage: Storage, along_k: str) -> Tensor:
        if dtype.itemsize == 1 and storage.order != along_k:  # it counts as unaligned whatever its pitch
            storage = storage._replace(aligned=storage.pitch_alignment >= TMA_ALIGNMENT)
        return matrix(rows, cols, dtype, storage)

    return DenseCall(
        operand(m, k, problem.dtype, problem.a, "row"),
        operand(k, n, problem.eight_bit.b_dtype if problem.eight_bit else problem.dtype, problem.b, "column"),
        torch.empty(n, dtype=epilogue.bias, device="meta") if epilogue.bias else None,
        matrix(m, out_n, epilogue.addend, problem.out) if epilogue.addend else None,
        matrix(m, out_n, problem.out_dtype, problem.out),
        matrix(m, n, epilogue.preact, problem.out) if epilogue.preact else None,
        epilogue.scaled,
        epilogue.activation,
        (problem.batch, m, out_n),
        problem.out_dtype,
        problem.tf32,
        _example_scales(problem),
    )


def _example_scales(problem: Problem) -> Scales:
    """They lie as `tw.quantize` leaves those of `x` and `weight` in `x @ weight.T`."""
    if problem.eight_bit is None:
        return UNSCALED
    _, scalings, fast_accum = problem.eight_bit
    if scalings is None:
        return Scales(fast_accum=fast_accum)

    def scale(lines: int, scaling: Scaling) -> Tensor:
        batch = 1 if scaling == "tensor" else problem.batch
        return torch.empty(batch, *matrix_shapes(lines, problem.k)[scaling], dtype=torch.float32, device="meta")

    return Scales(scale(problem.m, scalings[0]), scale(problem.n, scalings[1]).mT, fast_accum)


def _compile(job: Job, launch: int) -> Iterator[None]:
    compile_variant(job.variants[launch])
    yield None
