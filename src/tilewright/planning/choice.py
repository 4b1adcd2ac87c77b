"""The plan that a call gets: the one that was tuned for it, or else the cost model's."""

from __future__ import annotations

import torch

from tilewright.planning import calibration, hopper, planner, tuned
from tilewright.planning.tiles import output_width, unaligned_operands
from tilewright.spec.plan import Plan, Request
from tilewright.spec.problem import TMA_ALIGNMENT, Device, Problem

_WIDEST_GATHERED = 4096
_DEEPEST_QUANTIZED = 4096


def choose(problem: Problem, device: Device, request: Request) -> Plan:
    model = calibration.model_for(device)
    untuned = planner.choose(problem, device, request, model)  # it raises for what cannot run
    return tuned.find(problem, device, request, model) or untuned


def plan_that_quantizes(problem: Problem, device: Device, request: Request) -> Plan | None:
    """The plan of a product with a bf16 result, if its epilogue should quantise that too.

    It can where a consumer holds whole blocks. Beside a long K, a further pass costs no more than the longer epilogue.
    """
    plan, fused = choose(problem, device, request), problem._replace(out_dtype=torch.float8_e4m3fn)
    finishes_in_consumers = plan.backend == "hopper" and plan.splits == 1 and tuned.is_tunable(problem)
    if not finishes_in_consumers or problem.k > _DEEPEST_QUANTIZED or output_width(problem, problem.n) % TMA_ALIGNMENT:
        return None
    needs = hopper.resources(fused, device, planner.config_of(plan), request.batch_invariant)
    return None if isinstance(needs, str) else plan


def gains_by_gathering(problem: Problem, device: Device, request: Request) -> bool:
    """Gathering slows each step a little, and saves one copy of A. So it pays where A is used for few columns."""
    assert problem.groups
    copied = problem._replace(groups=problem.groups._replace(gathered=False))
    whole_vectors = problem.dtype.itemsize == 2 and problem.a.order == "row" and problem.k % 8 == 0 < problem.k
    if not whole_vectors or unaligned_operands(problem) or not problem.out.aligned or problem.n > _WIDEST_GATHERED:
        return False
    # The loader takes registers from the consumers, and these epilogues would then spill.
    gated = problem.epilogue.gated
    if problem.epilogue.bias is not None or (gated and gated.limit is not None):
        return False
    plan = choose(copied, device, request)
    # Copies take longer to land than TMA's loads, and with a stage fewer the gather loses.
    rows, cols, step_bytes, warps, stages, _ = hopper.GATHERING_TILE
    kernel = (plan.backend, plan.tile, plan.warps, plan.stages)
    return kernel == ("hopper", (rows, cols, step_bytes // 2), warps, stages)
