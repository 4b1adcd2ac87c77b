"""Compile a benchmark's kernels ahead of its timing."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import torch

from tilewright.bench.contenders import Contender


def compile_ahead(contenders: Iterable[Contender]) -> None:
    """Compile on every core at once. What fails here fails again when it runs, and is reported there."""
    from tilewright.backends.precompile import precompile  # imports Triton, which only a GPU run needs

    plans = []
    for contender in contenders:
        try:
            plan = contender.plan(torch.device("cuda"))
        except ValueError:
            continue
        if plan is not None:
            plans.append(plan)
    try:
        precompile(plans)
    except Exception as error:
        warnings.warn(f"kernels will compile one at a time, after {type(error).__name__}: {error}", stacklevel=2)
