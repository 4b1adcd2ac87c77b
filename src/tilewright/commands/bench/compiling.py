"""Compile a benchmark's kernels ahead of its timing."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable

import torch

from tilewright.commands.bench.contenders import Contender
from tilewright.spec.plan import Plan


def compile_ahead(contenders: Iterable[Contender]) -> None:
    """Compile on every core at once. What fails here fails again when it runs, and is reported there."""
    from tilewright.lowering.precompile import precompile  # imports Triton, which only a GPU run needs

    plans: list[Plan] = []
    for contender in contenders:
        with contextlib.suppress(Exception):
            plans += contender.plans(torch.device("cuda")).values()
    try:
        precompile(plans)
    except Exception as error:
        warnings.warn(f"kernels will compile one at a time, after {type(error).__name__}: {error}", stacklevel=2)
