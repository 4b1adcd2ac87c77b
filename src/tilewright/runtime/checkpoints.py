"""Make activation checkpointing repeat a function inside the context that it first ran in.

torch restores autocast and the random state for the recomputation, and has no hook for other state. So its two kinds of
checkpoint are wrapped where they store the function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.utils import checkpoint

Function = Callable[..., Any]


@functools.cache
def wrap_recomputations(bind: Callable[[Function], Function]) -> None:
    """From now on, `bind` is called as each checkpoint begins, and what it returns does the recomputing."""
    frame, reentrant = checkpoint._CheckpointFrame, checkpoint.CheckpointFunction
    start_frame, forward = frame.__init__, reentrant.forward

    @functools.wraps(start_frame)
    def start_bound_frame(self: Any, recompute: Function, *rest: Any, **keywords: Any) -> None:
        start_frame(self, bind(recompute), *rest, **keywords)

    @functools.wraps(forward)
    def bound_forward(ctx: Any, *arguments: Any) -> Any:
        outputs = forward(ctx, *arguments)
        ctx.run_function = bind(ctx.run_function)
        return outputs

    frame.__init__ = start_bound_frame  # type: ignore[assignment]
    reentrant.forward = staticmethod(bound_forward)  # type: ignore[method-assign]
