"""Print the errors of fp32 products against float64, for cuBLAS and for both of our kernels. It needs a Hopper GPU.

    python benchmarks/fp32_errors.py

Each cell has the error's norm over the result's, and then the worst element's error over `|a| @ |b|`.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

import tilewright as tw

SIDE = 1024
DEPTHS = (8, 64, 4096, 65536)
BACKENDS = {"torch": "cuBLAS", "hopper": "`hopper`", "triton": "`triton`"}


def cancelling(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    scales = 2.0 ** torch.randint_like(a[0], -90, 90)
    return a * scales, b / scales[:, None]


INPUTS: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, ...]]] = {
    "Normal": lambda *both: both,
    "All positive": lambda *both: tuple(each.abs() for each in both),
    "Magnitudes spread by e^(6·normal)": lambda *both: tuple(
        each * (6 * torch.randn_like(each)).exp() for each in both
    ),
    "Scales along K that cancel": cancelling,
    "Subnormal `a`": lambda a, b: (a * 2.0**-135, b * 2.0**100),
}


def errors(a: Tensor, b: Tensor, backend: str) -> str:
    exact = a.double() @ b.double()
    error = tw.matmul(a, b, backend=backend) - exact
    return f"{error.norm() / exact.norm():.1e}, {(error.abs() / (a.double().abs() @ b.double().abs())).max():.1e}"


def main() -> None:
    torch.manual_seed(0)
    print(f"{SIDE}×{SIDE}×K on one {torch.cuda.get_device_name()}, with torch {torch.__version__}.\n")
    print("| Inputs | K |", " | ".join(BACKENDS.values()), "|\n|---|--:|" + "--:|" * len(BACKENDS))
    for name, change in INPUTS.items():
        for k in DEPTHS:
            a, b = change(torch.randn(SIDE, k, device="cuda"), torch.randn(k, SIDE, device="cuda"))
            print(f"| {name} | {k} |", " | ".join(errors(a, b, backend) for backend in BACKENDS), "|")


if __name__ == "__main__":
    main()
