"""The call that stands for a plan when kernels are compiled ahead must describe the plan's own problem."""

import pytest
import torch

import tilewright as tw
from tilewright.planning.devices import CATALOG

precompile = pytest.importorskip("tilewright.measure.precompile", exc_type=ImportError)

M, N, K = 300, 400, 528
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("a", "b", "keywords"),
    [
        (meta(M, K, dtype=torch.int8), meta(N, K, dtype=torch.int8).mT, {}),
        (meta(M, K, dtype=E4M3), meta(N, K, dtype=E5M2).mT, {"fast_accum": True}),
        (meta(M, K, dtype=E4M3)[:, :-8], meta(N, K, dtype=E4M3)[:, :-8].mT, {"scale_a": meta(), "scale_b": meta()}),
        (meta(M, K, dtype=E4M3), meta(K, N, dtype=E4M3), {"scale_a": meta(M), "scale_b": meta(N), "fast_accum": True}),
        (meta(M, K, dtype=E4M3), meta(N, K, dtype=E4M3).mT, {"scale_a": meta(M, 5), "scale_b": meta(4, 5).mT}),
        (
            meta(2, M, K, dtype=E4M3),
            meta(2, N, K, dtype=E4M3).mT,
            {"scale_a": meta(2, 3, 5), "scale_b": meta(2, N, 5).mT},
        ),
    ],
)
def test_an_eight_bit_example_has_the_same_problem_and_alignment(a, b, keywords):
    problem = tw.explain(a, b, device="h100", backend="torch", **keywords).problem
    example = precompile.example_operands(problem, CATALOG["h100"])
    assert example.problem._replace(out=problem.out) == problem
    assert example.a.aligned and example.bs[0].aligned
