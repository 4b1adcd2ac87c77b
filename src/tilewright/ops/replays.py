"""Repeat a call of several steps without the Python that checked and described them.

The first call with a signature runs as it is, so that one which never comes back costs no more. The second runs on a
tape. Each later one costs a dictionary look-up, its allocations and its launches.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright.ops import eager, requests
from tilewright.runtime import recording
from tilewright.runtime.tape import Tape

_SEEN_ONCE, _NEVER = object(), object()


def run(
    function: Callable[..., Tensor],
    tensors: tuple[Any, ...],
    settings: tuple[Any, ...],
    is_replayable: Callable[[tuple[Any, ...]], bool] | None = None,
) -> Tensor:
    """`function(*tensors, *settings)`, for tensors that need no dispatcher.

    `function` may only check forms, allocate, take views and launch, and all that it allocates will be alive at once.
    If that suits only some tensors, `is_replayable` tells which, once they are known to be valid.
    """
    if recording.active is not None:
        return function(*tensors, *settings)
    try:
        signature = (
            function,
            *map(eager.form_of, tensors),
            settings,
            *map(type, settings),  # 1.0 and True equal 1, but are not valid everywhere that it is
            eager.allows_tf32(),
            requests.surroundings(tensors[0].device),
        )
        known = eager.recall_replay(signature)
    except (TypeError, ValueError, AttributeError, RuntimeError):  # `function` names the first fault
        known = _NEVER
    if known is _NEVER:
        return function(*tensors, *settings)
    if known is None:
        result, known = function(*tensors, *settings), _SEEN_ONCE
    elif known is not _SEEN_ONCE:
        return known(tensors)
    elif is_replayable is None or is_replayable(tensors):
        with Tape(tensors) as tape:
            result = function(*tensors, *settings)
        known = tape.replay(result) or _NEVER
    else:
        result, known = function(*tensors, *settings), _NEVER
    eager.remember_replay(signature, known)
    return result
