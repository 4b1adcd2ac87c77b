"""The launches ahead of a product, if it needs any."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.kernels.arguments import PadConfig, PrepareConfig, Table, TableJob
from tilewright.kernels.pack import pad_groups
from tilewright.kernels.prepare import prepare
from tilewright.lowering import repack
from tilewright.lowering.views import View
from tilewright.runtime.launch import Constant, Launch, Pointer
from tilewright.spec.problem import MAX_DIMENSION, Device, Groups

_COPYING_THREADS = 512
_PADDING_THREADS, _PADDING_CTAS_PER_SM = 256, 8
_TABLE_BLOCKS = ((64, 32), (256, 256), (1024, 256))
"""Groups at once, and threads. A single warp scans with no barrier."""


def launches(
    pairs: Sequence[tuple[View, View]],
    groups: Groups | None,
    table: TableJob | None,
    tickets: Pointer | None,
    device: Device,
    sms: int,
) -> list[Launch]:
    """`pairs` has the source and the target of each copy. The table gets a CTA of its own, unless there is only one."""
    if not (pairs or groups or tickets):
        return []
    # Many short CTAs copy fastest, as the loads of one overlap the stores of another.
    most_ctas = MAX_DIMENSION if sms == device.sms else sms
    copies = repack.share_out(pairs, max(most_ctas - bool(groups), 1))
    entries = groups.number + 2 if groups else 0
    at_once, threads = next((block for block in _TABLE_BLOCKS if entries <= block[0]), _TABLE_BLOCKS[-1])
    config = PrepareConfig(copies.transposes, groups.cut if groups else None, at_once, device.has_dependent_launch)
    warps = max((_COPYING_THREADS if pairs else threads) // device.warp_size, 1)
    ctas = min(max(copies.ctas + bool(groups), 1), most_ctas)
    return [Launch(prepare, ctas, (copies.jobs or None, table, tickets, Constant(config)), {"num_warps": warps})]


def padding_launch(
    pairs: Sequence[tuple[View, View]], table: Table, scales: Sequence[View], device: Device, sms: int
) -> Launch:
    scale_blocks = min((scale.cols for scale in scales if scale.cols > 1), default=None)
    jobs, config = (
        tuple(repack.padding_job(*pair) for pair in pairs),
        PadConfig(len(pairs), device.has_dependent_launch),
    )
    ctas = sms * _PADDING_CTAS_PER_SM if sms == device.sms else sms
    return Launch(
        pad_groups,
        ctas,
        (jobs, table, scale_blocks, Constant(config)),
        {"num_warps": _PADDING_THREADS // device.warp_size},
    )
