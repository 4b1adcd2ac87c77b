"""The cost model: microseconds for a plan, from the problem and the card alone."""

from __future__ import annotations

from tilewright.planning.tiles import Shape, loaded_by_threads
from tilewright.planning.work import Work
from tilewright.problem import Device, Problem, ceil_div


def predict(problem: Problem, device: Device, shape: Shape, work: Work) -> float:
    tile, size = shape.tile, problem.dtype.itemsize
    rate = device.tflops * 1e6 / device.sms / (1 if size == 2 else 2 if problem.tf32 else 25)
    step_bytes = (tile.m + tile.n) * tile.k * size
    step = max(2 * tile.m * tile.n * tile.k / rate, step_bytes / 80e3)
    if loaded_by_threads(problem, shape):
        step = max(step, step_bytes / 30e3)
    area = tile.m * tile.n / 32768
    units = ceil_div(work.whole, work.ctas)
    steps = units * work.steps
    extra = 0.0
    if work.splits:
        rounds = ceil_div(work.shared * work.splits, work.ctas)
        steps += rounds * ceil_div(work.steps, work.splits)
        extra = 2 + rounds * 3 * area + work.slots * area * 131072 / 4e6
    elif work.shared:
        steps += ceil_div(work.shared * work.steps, work.ctas)
        units += 1
        extra = (1 + 2 * area) * (1 + ceil_div(work.ctas, work.shared))
    traffic = problem.batch * (problem.m + problem.n) * problem.k * size
    time = 2.5 + max(steps * step, traffic / device.bandwidth_gb_s / 1e3) + units * area + extra
    for name in shape.repack:
        rows = problem.m if name == "a" else problem.n
        time += 1 + 2 * problem.batch * rows * problem.k * size / device.bandwidth_gb_s / 1e3
    return time


def predict_torch(problem: Problem, device: Device) -> float:
    size = problem.dtype.itemsize
    rate = device.tflops * 1e6 / (1 if size == 2 else 2 if problem.tf32 else 16)
    flops = 2 * problem.batch * problem.m * problem.n * problem.k
    traffic = problem.batch * ((problem.m + problem.n) * problem.k + problem.m * problem.n) * size
    time = 3 + flops / rate + traffic / device.bandwidth_gb_s / 1e3
    return time if problem.a.aligned and problem.b.aligned and problem.out.aligned else 4 * time
