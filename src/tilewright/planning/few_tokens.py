"""Whether an expert layer's forward pass runs as matrix-vector products, or on the grouped path.

The first reads an expert once for each slot. The second reads it once, but sorts, copies and sums in further launches.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tilewright.planning import decoding, few_rows
from tilewright.spec.problem import TMA_ALIGNMENT, Coding, Device
from tilewright.storage import store

Path = Literal["few_tokens", "grouped"]

GROUPED_EXTRA_US = 21.0
"""The grouped path's fixed costs beyond the other's, as timed on an H200 for one token."""
MOST_TOKENS = 8
"""Bytes alone would flatter tiny experts, whose CTAs have little to read."""
FP8_GB_S_PER_SM = 24.0
"""What an SM of an H200 multiplies by FMA, as it must first widen each weight. In 16 bits it keeps up with DRAM."""
FEW_TOKENS_GB_S_PER_SM = 20.0
GROUPED_GB_S_PER_SM = 45.0
"""Estimates of what an SM reads under a budget, where it has one CTA."""

_forced: Path | None = None


class Stack(NamedTuple):
    """The quantised weights of one of the layer's products."""

    coding: Coding
    shape: Sequence[int]


def takes_few_tokens_path(
    tokens: int, top_k: int, weights: Sequence[Tensor], device: Device, sms: int, batch_invariant: bool
) -> bool:
    """`weights` are all the experts' matrices, as `[E, N, K]`. Only their layouts are read."""
    if batch_invariant:  # the two paths add in different orders
        return False
    if not (tokens and top_k and weights[0].numel()) or (weights[0].dtype.itemsize == 1 and not device.has_fp8):
        return False
    if _forced is not None:
        return _forced == "few_tokens"
    # Triton's interpreter pays for each CTA, and not for bytes.
    if not device.is_gpu or tokens > MOST_TOKENS or not all(map(has_vector_rows, weights)):
        return False

    def expert_us(gb_s_per_sm: float) -> float:
        gb_s = min(device.bandwidth_gb_s, sms * gb_s_per_sm)
        return sum(math.prod(each.shape[1:]) * each.dtype.itemsize for each in weights) / gb_s / 1e3

    unlimited = FP8_GB_S_PER_SM if weights[0].dtype.itemsize == 1 else math.inf
    by_slot_us = expert_us(unlimited if sms == device.sms else FEW_TOKENS_GB_S_PER_SM)
    return _is_sooner(tokens, top_k, weights[0].shape[0], by_slot_us, expert_us(GROUPED_GB_S_PER_SM))


def decodes_for_few_tokens(
    tokens: int,
    top_k: int,
    stacks: Sequence[Stack],
    dtype: torch.dtype,
    device: Device,
    sms: int,
    batch_invariant: bool,
) -> bool:
    """The same for quantised experts beside 16-bit tokens. Decoding, and not DRAM, then limits both paths."""
    is_readable = device.capability >= 80 and all(
        few_rows.can_decode(each.coding) and not each.coding.ordered for each in stacks
    )
    if batch_invariant or not (is_readable and tokens and top_k and math.prod(stacks[0].shape)):
        return False
    if _forced is not None:
        return _forced == "few_tokens"
    if tokens > MOST_TOKENS or sms < device.sms:  # its CTAs are too small for an SM to have only one
        return False
    expert_us = sum(math.prod(each.shape[1:]) * decoding.element_us(each.coding, dtype, device) for each in stacks)
    return _is_sooner(tokens, top_k, stacks[0].shape[0], expert_us, expert_us)


def _is_sooner(tokens: int, top_k: int, experts: int, by_slot_us: float, grouped_us: float) -> bool:
    """From each path's time for one expert."""
    distinct = experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)  # if each token picks k at random
    return tokens * top_k * by_slot_us < distinct * grouped_us + GROUPED_EXTRA_US


def has_vector_rows(weight: Tensor) -> bool:
    """Whether its rows are contiguous, and start and end on 16 bytes."""
    pitch = math.gcd(weight.shape[2], weight.stride(0), weight.stride(1)) * weight.dtype.itemsize
    return weight.stride(2) == 1 and math.gcd(pitch, weight.data_ptr()) % TMA_ALIGNMENT == 0


@contextlib.contextmanager
def forced(path: Path) -> Iterator[None]:
    """A block, for tests and benchmarks, within which every thread takes this path wherever it gives a valid result."""
    global _forced
    before, _forced = _forced, path
    store.plan_afresh()
    try:
        yield
    finally:
        _forced = before
        store.plan_afresh()
