"""`flashinfer.green_ctx`, on the green contexts behind `tw.partition_sms`.

Unlike partitions, each split divides the whole card, so a server can keep several and choose one for each batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.nn.options import check_sizes
from tilewright.runtime import green_contexts, partitions
from tilewright.spec.problem import ceil_div

__all__ = ["get_sm_count_constraint", "split_device_green_ctx", "split_device_green_ctx_by_sm_count"]

_CONSTRAINTS = {6: (1, 1), 7: (2, 2), 8: (4, 2), 9: (8, 8)}


def get_sm_count_constraint(major: int, minor: int) -> tuple[int, int]:
    """The fewest SMs that a green context has at this compute capability, and the multiple that its count is of."""
    if major < min(_CONSTRAINTS):
        raise ValueError(f"compute capability {major}.{minor} has no green contexts; use a GPU of 6.0 or later")
    return _CONSTRAINTS[min(major, max(_CONSTRAINTS))]


def split_device_green_ctx(
    dev: torch.device, num_groups: int, min_count: int
) -> tuple[list[torch.cuda.Stream], list[Any]]:
    """`split_device_green_ctx_by_sm_count`, for `num_groups` groups of `min_count` SMs."""
    check_sizes(num_groups=num_groups, min_count=min_count)
    return split_device_green_ctx_by_sm_count(dev, [min_count] * num_groups)


def split_device_green_ctx_by_sm_count(
    dev: torch.device, sm_counts: Sequence[int]
) -> tuple[list[torch.cuda.Stream], list[Any]]:
    """Divide a GPU into disjoint groups of SMs: one for each count, which is rounded up, and a last for the rest.

    Returns:
        A stream for each group, and its `CUdevResource`, whose `sm.smCount` is the count granted. tilewright's calls
        on such a stream size themselves to it.

    Raises:
        TypeError, ValueError: For a wrong argument.
        RuntimeError: If the card has too few SMs, or the machine has no green contexts.
    """
    if not isinstance(sm_counts, (list, tuple)):
        raise TypeError(f"sm_counts={sm_counts!r} is not a list; pass a count of SMs for each group, such as [16, 32]")
    if not sm_counts:
        raise ValueError(f"sm_counts={sm_counts!r} is empty; pass a count of SMs for each group, such as [16, 32]")
    check_sizes(**{f"sm_counts[{place}]": count for place, count in enumerate(sm_counts)})
    index = partitions.ready_gpu(dev, "splitting a device")
    least, multiple = get_sm_count_constraint(*torch.cuda.get_device_capability(index))
    rounded = [ceil_div(max(int(count), least), multiple) * multiple for count in sm_counts]
    try:
        streams = partitions.split_whole_card([*rounded, None], index)
    except ValueError as error:
        raise RuntimeError(f"groups of {list(sm_counts)} SMs, and one for the rest, do not fit: {error}") from None
    return streams, [green_contexts.resource_of(stream.cuda_stream) for stream in streams]
