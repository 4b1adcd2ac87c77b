"""Compile the kernels of many plans at once, on all cores, into Triton's cache on disk."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from tilewright.lowering.engine import lower
from tilewright.lowering.grouped_operands import HostWords, describe_grouped
from tilewright.lowering.operands import Operands
from tilewright.measure import stand_in_weights
from tilewright.measure.stand_ins import TensorSpec
from tilewright.measure.workload import Workload
from tilewright.runtime.compiler import Variant, compile_variant, is_compiled, is_loaded, variant_of
from tilewright.runtime.triton_versions import pickled
from tilewright.runtime.workers import Pool
from tilewright.shapes.shape import shape_of
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import TMA_ALIGNMENT, Device, Problem, round_up

_TIMEOUT_S = 300.0


class Job(NamedTuple):
    """The arguments of `lower`: a call, and the plan to compile for it."""

    operands: Operands
    plan: Plan
    device: Device
    request: Request = Request()

    @property
    def variants(self) -> list[Variant]:
        return [variant_of(launch, self.device) for launch in lower(*self).launches]


def precompile(plans: Iterable[Plan]) -> None:
    """Compile the kernels of plans from `tw.explain`. One that fails here fails again, and says why, when called."""
    with contextlib.closing(Pool()) as pool:
        compile_jobs([example_job(plan) for plan in plans if plan.tile and plan.device and plan.device.is_gpu], pool)


def compile_jobs(
    jobs: Sequence[Job], pool: Pool, progress: Callable[[int, int], None] = lambda done, total: None
) -> dict[int, str]:
    """Compile the jobs' kernels that are not in the cache. Returns why each job that failed did so, by its index."""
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


def compile_variants(variants: Sequence[Variant]) -> int:
    """Make this process have the variants. Returns how many it lacked. What fails in a worker is compiled here."""
    lacked = [variant for variant in variants if not is_loaded(variant)]
    missing = [(pickled(variant),) for variant in lacked if not is_compiled(variant)]
    with contextlib.closing(Pool()) as pool:
        list(pool.run_each(_compile_pickled, missing, _TIMEOUT_S))
    for variant in lacked:
        compile_variant(variant)
    return len(lacked)


def example_job(plan: Plan) -> Job:
    """`plan` on the most ordinary tensors that fit its problem."""
    assert plan.problem and plan.device, "only a plan from tw.explain knows its problem and its device"
    operands = describe_grouped(plan._form, HostWords()) if plan._form else example_operands(plan.problem, plan.device)
    return Job(operands, plan, plan.device)


def example_operands(problem: Problem, device: Device) -> Operands:
    """A dense problem on the most ordinary tensors that fit it. Its shape alone would lose how they are unaligned."""

    def allocate(name: str, spec: TensorSpec) -> Tensor:
        if name in ("bias", "scale_a", "scale_b", *stand_in_weights.NAMES):
            # The scales lie as `tw.quantize` leaves those of `x @ weight.T`.
            return spec._replace(order="col" if name == "scale_b" else "row").empty("meta")
        storage, along_k = {"a": (problem.a, "row"), "b": (problem.b, "column")}.get(name, (problem.out, None))
        if spec.dtype.itemsize == 1 and along_k not in (None, storage.order):  # it counts as unaligned at any pitch
            storage = storage._replace(aligned=storage.pitch_alignment >= TMA_ALIGNMENT)
        *stack, runs, run = (spec if storage.order == "row" else spec.mT).shape
        nudge = 0 if storage.aligned else 4 // spec.dtype.itemsize if storage.whole_words else 1
        start = nudge * (runs == 1)
        pitch = round_up(run, TMA_ALIGNMENT) + nudge + start
        memory = TensorSpec((*stack, runs, pitch), spec.dtype).empty("meta")[..., start : start + run]
        return memory if storage.order == "row" else memory.mT

    return Workload(shape_of(problem, Request())).described(device, allocate)


def _compile_pickled(variant: bytes) -> None:
    compile_variant(pickle.loads(variant))


def _compile(job: Job, launch: int) -> None:
    compile_variant(job.variants[launch])
