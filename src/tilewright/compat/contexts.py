"""What several adapters put round a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright.distributed.groups import state_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def without_autocast(operand: Tensor) -> contextlib.AbstractContextManager[Any]:
    """For the peers' products that keep their operands' dtype under autocast."""
    if torch._C._is_any_autocast_enabled() and not operand.is_meta:
        return torch.autocast(operand.device.type, enabled=False)
    return contextlib.nullcontext()


@contextlib.contextmanager
def refusing_together(group: ProcessGroup) -> Iterator[None]:
    """Round the checks of a call. Peers that were not told of an error would pair their call with this rank's next."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not torch.compiler.is_compiling():
            state_of(group).refuse(error)
        raise
