"""Time our kernels beside the torch backend, on each kind of dense product that `auto` routes. It needs a GPU.

The means that it prints are the figures in `tilewright/planning/evidence.py`. A small torch kernel runs before each
call, as one does in a model, and counts in both times. Both sides are first checked against float64.

    python benchmarks/auto_evidence.py [--seed N] [--rows FILE]
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import tilewright as tw
from tilewright.measure import timing
from tilewright.measure.accuracy import worst_deviation
from tilewright.measure.precompile import precompile
from tilewright.planning import evidence

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
THIN = [
    (1, 1, 4_194_305, 1),
    (1, 1, 65_537, 1),
    (1_000_000, 64, 3, 1),
    (100_001, 512, 7, 1),
    (4097, 4097, 1, 1),
    (65_536, 1, 1023, 1),
    (4096, 1, 4095, 1),
    (262_144, 3, 256, 1),
    (8192, 2, 4096, 1),
    (4096, 7, 768, 1),
    (3, 3, 3, 65_536),
    (1, 4097, 4096, 1),
    (1, 50_257, 768, 1),
    (1, 4096, 11_007, 1),
    (21, 21, 21, 8192),
    (9, 30, 13, 4096),
]


class Case(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1
    dtype: torch.dtype = BF16
    layout: str = "row-col"
    epilogue: str = ""
    """Any of bias, c, alpha, wide (an fp32 result) and an activation's name, joined by +."""
    scaling: str | None = None
    tf32: bool = False


def cases(seed: int) -> Iterator[Case]:
    pick = random.Random(seed)

    def sizes(count: int, odd: bool = False) -> Iterator[tuple[int, int, int]]:
        """By turns: decoding, a middling batch, and training."""
        for turn in range(count):
            low, high = ((1, 64), (128, 2048), (4096, 16384))[turn % 3]
            m = round(math.exp(pick.uniform(math.log(low), math.log(high))))
            n, k = (128 * round(math.exp(pick.uniform(math.log(4), math.log(64)))) for _ in "nk")
            n, k = (n + turn % 2, k + 1 - turn % 2) if odd else (n, k)
            yield m if m < 64 else m // 8 * 8, n, k

    for epilogue in ("", "bias", "c", "alpha", "wide", "bias+c", "bias+gelu", "bias+relu", "swiglu"):
        yield from (Case(*size, epilogue=epilogue) for size in sizes(12))
    yield from (Case(*size, dtype=FP16, epilogue="bias") for size in sizes(6))
    yield from (Case(m // 8 + 1, n // 4, k // 4, 16, epilogue="bias") for m, n, k in sizes(6))
    for layout in ("row-col", "row-row", "col-row"):
        yield from (Case(*size, layout=layout) for size in sizes(6, odd=True))
        for tf32 in (False, True):
            yield from (Case(*size, dtype=FP32, layout=layout, tf32=tf32) for size in sizes(3))
            yield from (Case(*size, dtype=FP32, layout=layout, tf32=tf32) for size in sizes(3, odd=True))
    yield from (Case(*size, epilogue="bias") for size in sizes(6, odd=True))
    yield from (Case(m // 64 + 33, n // 32 + 1, k // 32 + 1, 64) for m, n, k in sizes(6))
    for tf32 in (False, True):
        yield from (Case(*size, dtype=FP32, epilogue="bias+gelu", tf32=tf32) for size in sizes(6))
    for dtype, scaling in ((FP8, "tensor"), (FP8, "row"), (torch.int8, "row"), (torch.int8, None)):
        yield from (Case(max(m, 17), n, k, dtype=dtype, scaling=scaling) for m, n, k in sizes(12))
    yield from (Case(*size, dtype=FP8, epilogue="bias+gelu", scaling="row") for size in sizes(6))
    for scaling in ("tensor", "row"):
        yield from (Case(max(m, 2), n, k, dtype=FP8, epilogue="bias", scaling=scaling) for m, n, k in sizes(9))
    for odd in (False, True):
        yield from (Case(*size, dtype=FP32, tf32=True) for size in sizes(6, odd))
    yield from (Case(*size) for size in THIN)


def arguments(case: Case, device: str) -> dict[str, Any]:
    batch, (a_order, b_order) = [case.batch] * (case.batch > 1), case.layout.split("-")
    dtype = BF16 if case.dtype.itemsize == 1 else case.dtype

    def matrix(rows: int, cols: int, by_column: bool = False) -> torch.Tensor:
        return matrix(cols, rows).mT if by_column else torch.randn(*batch, rows, cols, dtype=dtype, device=device)

    a, b = matrix(case.m, case.k, a_order == "col"), matrix(case.k, case.n, b_order == "col") * case.k**-0.5
    found: dict[str, Any] = {"a": a, "b": b}
    if case.dtype.itemsize == 1:
        (a, scale_a), (w, scale_w) = (
            tw.quantize(x, case.scaling or "tensor", case.dtype, backend="torch") for x in (a, b.mT)
        )
        # With few bits in the scales, the float64 reference of an int8 product is exact too.
        scale_a, scale_b = scale_a.bfloat16().float(), scale_w.bfloat16().float().reshape(1, -1)
        found = {"a": a, "b": w.mT} | ({"scale_a": scale_a, "scale_b": scale_b} if case.scaling else {})
    for part in filter(None, case.epilogue.split("+")):
        if part == "bias":
            found["bias"] = torch.randn(case.n, dtype=dtype, device=device)
        elif part == "c":
            found["c"] = matrix(case.m, case.n)
        else:
            found |= {"alpha": {"alpha": 0.5}, "wide": {"out_dtype": FP32}}.get(part, {"activation": part})
    return found


def plan_of(case: Case) -> tw.Plan:
    """Our kernels' plan."""
    torch.backends.cuda.matmul.fp32_precision = "tf32" if case.tf32 else "ieee"
    return tw.explain(**arguments(case, "cuda"), backend="triton" if case.dtype == FP32 else "hopper")


def measure(case: Case, plan: tw.Plan) -> dict[str, Any]:
    torch.backends.cuda.matmul.fp32_precision = "tf32" if case.tf32 else "ieee"
    first, counter = arguments(case, "cuda"), torch.zeros(256, device="cuda")
    copies = timing.sets_to_rotate(first["a"].nbytes + first["b"].nbytes)
    sets = [[first], *([arguments(case, "cuda")] for _ in range(copies - 1))]

    def call(backend: str, given: dict[str, Any]) -> torch.Tensor:
        counter.add_(1)
        return tw.matmul(**given, backend=backend)

    sides = {"torch": functools.partial(call, "torch"), "ours": functools.partial(call, plan.backend)}
    formula = {name: value for name, value in first.items() if name != "out_dtype"}
    errors = {side: worst_deviation(run(first), **formula).ratio for side, run in sides.items()}
    return {"case": str(case), "us": timing.time_graphs(sides, sets, rounds=5), "share_of_error_bound": errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=argparse.FileType("x"), help="a new file for each case's times, as JSON lines")
    options = parser.parse_args()
    plans = {case: plan_of(case) for case in cases(options.seed)}
    precompile(plans.values())
    speedups = defaultdict(list)
    for case, plan in plans.items():
        assert plan.problem
        row = {"kind": evidence.kind_of(plan.problem).name, **measure(case, plan)}
        speedups[row["kind"]].append(row["us"]["torch"] / row["us"]["ours"])
        if max(row["share_of_error_bound"].values()) > 1:
            print("Outside the error bound:", row)
        if options.rows:
            print(json.dumps(row), file=options.rows, flush=True)
    print(f"torch's time over ours on one {torch.cuda.get_device_name()}: cases, geometric mean, worst and best")
    for name, found in speedups.items():
        print(f"{len(found):3} {statistics.geometric_mean(found):5.2f} {min(found):5.2f} {max(found):5.2f}  {name}")


if __name__ == "__main__":
    main()
