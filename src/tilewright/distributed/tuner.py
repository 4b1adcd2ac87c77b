"""`tw.distributed.tune`, which hands a call to the tuner of its function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.distributed.experts.layer import moe
from tilewright.distributed.experts.tuning import tune_experts
from tilewright.distributed.tuning import tune_product


def tune(
    function: Callable[..., Any], *arguments: Any, save: bool = True, exhaustive: bool = False, **options: Any
) -> Any:
    """Time `function(*arguments, **options)` by every route, so that later calls like it take the fastest.

    Every rank must call it, and it waits for the GPU. A product runs on random tensors laid out like the arguments,
    which it neither reads nor writes. Fused is chosen only if it gives the plain pair's result and saves more than 5%
    on the slowest rank. `moe` runs on its arguments, as its time depends on the ids, and changes none of them. If a
    gradient is needed, the backward pass is tuned too.

    Rank 0 stores the choice under `TILEWRIGHT_CACHE_DIR`. It holds at once, and in later processes, for a group of
    these very GPUs, about as many rows, these other sizes and dtypes, this epilogue and this budget.

    Args:
        function: `matmul_reduce_scatter`, `all_gather_matmul`, `matmul_all_reduce` or `moe`.
        arguments: That function's, with any group.
        save: With False the routes are only timed, and no later call changes.
        exhaustive: Try more pipelines, and every tile of the fused kernel.
        options: That function's keywords. With `method="unfused"`, fused is not tried, and an earlier choice of it
            stands. With a method of `moe`, only that one is tried.

    Returns:
        The timings as `trials`, and the `choice`. Print it to see them.
    """
    if function is moe:
        return tune_experts(*arguments, save=save, exhaustive=exhaustive, **options)
    return tune_product(function, *arguments, save=save, exhaustive=exhaustive, **options)
