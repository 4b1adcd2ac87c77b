"""`tw.warm_up`: compile ahead what the calls so far could need at other counts of rows."""

from __future__ import annotations

import contextlib
from numbers import Integral
from typing import TYPE_CHECKING

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.runtime import history
from tilewright.runtime.devices import has_triton

if TYPE_CHECKING:
    from tilewright.runtime.compiler import Variant

_CLOSELY_UP_TO, _MOST_ROWS = 8192, 2**17
_LONGEST_STEP = 64
"""One plan of a dense product serves at most so many rows."""


def warm_up(max_rows: int | None = None) -> int:
    """Compile, on all cores, the kernels that the calls made so far could need at another count of rows or tokens.

    Run one step of the model first, with a backward pass if it will be trained. Nothing is launched, no memory is
    taken on the GPU, and no later result changes. The kernels stay in Triton's cache on disk for other processes.

    Args:
        max_rows: The most rows that a call will have: tokens for a layer, and all the groups' rows for a grouped
            product. By default 8192, and a sample of the counts from there to 131072.

    Returns:
        How many kernels were compiled, or read from Triton's cache. With no GPU that is 0.

    Example:
        >>> warm_up(max_rows=16) >= 0
        True
    """
    if max_rows is not None and (isinstance(max_rows, bool) or not isinstance(max_rows, Integral)):
        raise TypeError(f"max_rows={max_rows!r} is not an integer; pass a count of rows, or None")
    if max_rows is not None and not 0 < max_rows < 2**30:
        raise ValueError(f"max_rows={max_rows} is not from 1 to 2**30 - 1; pass the most rows of a call, or None")
    if not (torch.cuda.is_available() and has_triton()):
        return 0
    from tilewright.measure.precompile import compile_variants  # it imports Triton

    return compile_variants(needed_variants(None if max_rows is None else int(max_rows)))


def needed_variants(max_rows: int | None) -> list[Variant]:
    from tilewright.runtime.program import collecting

    with collecting() as variants, _disable_current_modes(), torch._C.DisableTorchFunction():
        for bind, arguments in history.replays(_row_counts(max_rows)):
            with contextlib.suppress(Exception):  # no call has this form at this count, as with scales for 128 rows
                bind(*arguments)
    return list(variants)


def _row_counts(max_rows: int | None) -> list[int]:
    """The counts of rows at which calls are bound: the first and the last of each short range.

    The first is odd, as alignment may follow the rows. It is also the likeliest to make cuBLAS drop terms.
    """
    counts, rows, most = set(), 0, max_rows or _MOST_ROWS
    while rows < most:
        counts.add(rows + 1)
        step = max(2 ** rows.bit_length() // 32, 1)  # half of what one plan of a grouped product serves
        rows = min(rows + (min(step, _LONGEST_STEP) if rows < (max_rows or _CLOSELY_UP_TO) else 2 * step), most)
        counts.add(rows)
    return sorted(counts)
