"""Whether a product should do the work of a pass beside it: gather, quantise, or differentiate an activation."""

from __future__ import annotations

import torch

from tilewright.planning import hopper, planner, tuned
from tilewright.planning.choice import choose
from tilewright.planning.tiles import output_sizes, output_width, unaligned_operands
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import TMA_ALIGNMENT, Device, EpilogueTypes, Problem

_MOST_GATHERS = 16
"""Each column of tiles gathers A anew."""
_DEEPEST_QUANTIZED = 4096
_PASS_LAUNCH_US = 2.0


def plan_that_quantizes(problem: Problem, device: Device, request: Request) -> Plan | None:
    """The plan of a product with a bf16 result, if its epilogue should quantise that too.

    It can where a consumer holds whole blocks. Beside a long K, a further pass costs no more than the longer epilogue.
    """
    plan, fused = choose(problem, device, request), problem._replace(out_dtype=torch.float8_e4m3fn)
    finishes_in_consumers = (
        plan.backend == "hopper" and not plan.thin and plan.splits == 1 and tuned.is_tunable(problem)
    )
    if not finishes_in_consumers or problem.k > _DEEPEST_QUANTIZED or output_width(problem, problem.n) % TMA_ALIGNMENT:
        return None
    needs = hopper.resources(fused, device, planner.config_of(plan), request.batch_invariant)
    return None if isinstance(needs, str) else plan


def gains_by_gathering(problem: Problem, device: Device, request: Request) -> bool:
    """Whether a grouped product should gather A's tokens as it loads them.

    That slows each step a little, and saves one copy of A. So it pays where A is used for few columns.
    """
    assert problem.groups
    order, width = ("column", problem.m) if problem.groups.cut == "depth" else ("row", problem.k)
    whole_vectors = problem.dtype.itemsize == 2 and problem.a.order == order and width % 8 == 0 < min(problem[:3])
    if problem.coding or not whole_vectors or unaligned_operands(problem) or not problem.out.aligned:
        return False
    plan = choose(_ungathered(problem), device, request)
    if plan.tile is None or problem.n > _MOST_GATHERS * plan.tile[1]:
        return False
    # Copies take longer to land than TMA's loads, and with a stage fewer the gather loses.
    kernels = [each for each in hopper.configs(problem, device, request.batch_invariant) if hopper.is_deep(each)]
    return any((plan.backend, plan.tile, plan.warps, plan.stages) == kernel[:4] for kernel in kernels)


def gains_by_differentiating(problem: Problem, device: Device, request: Request) -> bool:
    """Whether a product should run its backward epilogue, or store its plain result for a pass to differentiate.

    The two round differently, and the answer changes with M, so `batch_invariant` always takes the pass.
    """
    assert problem.epilogue.backward
    is_usual = problem.dtype.itemsize == 2 and problem.out.aligned and problem.out.order == "row"
    if request.batch_invariant or problem.coding or not is_usual or 0 in problem[:4]:
        return False
    problem = _ungathered(problem)
    fused, plain = (choose(each, device, request) for each in (problem, problem._replace(epilogue=EpilogueTypes())))
    if fused.backend == "torch":
        return False
    # The pass reads as much as it writes.
    gb_s = device.bandwidth_gb_s * planner.budget(device, request) / device.sms
    pass_us = _PASS_LAUNCH_US + 2 * problem.m * problem.n * sum(output_sizes(problem)) / gb_s / 1e3
    return fused.predicted_us < plain.predicted_us + pass_us


def _ungathered(problem: Problem) -> Problem:
    return problem._replace(groups=problem.groups and problem.groups._replace(gathered=False))
