"""Clusters of CTAs, and the placeholders that stand for PTX which Gluon lacks."""

import triton.language as tl

from simulator import mbarrier, tma
from simulator.faults import KernelFault
from simulator.scheduler import current
from simulator.tensors import Tensor


def _reach(rank, what):
    cta = current().cta
    if rank >= len(cta.cluster):
        raise KernelFault(f"{what} goes to rank {rank} of a cluster of {len(cta.cluster)}")
    other = cta.cluster[rank]
    if other is not cta and not cta.knows_cluster:
        raise KernelFault(f"{what} may reach CTA {other.index} before its mbarriers are initialised")
    if other.has_ended:
        raise KernelFault(f"{what} reaches CTA {other.index}, which has ended")
    return other


def async_load(tensor_desc, coord, barrier, result, pred=True):
    edit, operands = current().edit
    if edit == "multicast":
        for cta in [_reach(rank, "a multicast") for rank in range(16) if int(operands[0]) >> rank & 1]:
            tma.async_load(tensor_desc, coord, barrier.of(cta), result.of(cta), pred)
    elif edit != "prefetch":
        tma.async_load(tensor_desc, coord, barrier, result, pred)


def arrive(barrier, *, count=1, pred=True):
    edit, operands = current().edit
    if edit == "arrive_at":
        for rank in range(int(operands[1])):
            mbarrier.arrive(barrier.of(_reach(rank, "an arrival")))
    elif edit == "by_warps":
        for _ in range(current().warps * int(operands[0])):
            mbarrier.arrive(barrier)
    else:
        mbarrier.arrive(barrier, count=count, pred=pred)


def expect(barrier, size, pred=True):
    edit, operands = current().edit
    mbarrier.expect(barrier, operands[0] if edit == "expect" else size, pred)


def init(barrier, count):
    edit, operands = current().edit
    mbarrier.init(barrier, int(operands[0]) if edit == "initialise" else count)


def _announce():
    cta = current().cta
    cta.has_announced = True
    current().wake(cta.awaiting_it)


def _await_cluster():
    for other in current().cta.cluster:
        while not other.has_announced:
            current().block(other.awaiting_it, "the cluster's barrier")
    current().cta.knows_cluster = True


def _set_ready(is_ready):
    if current().is_ready == is_ready:
        raise KernelFault("a role must wait for the CTA's barriers exactly once")
    current().is_ready = is_ready


def _placeholder(edit):
    def enter(*operands):
        current().edit = edit, operands

    return enter


INSTRUCTIONS = {
    "%cluster_nctarank": lambda: Tensor(len(current().cta.cluster), tl.int32),
    "barrier.cluster.arrive": _announce,
    "barrier.cluster.wait": _await_cluster,
    **{
        f"tilewright.{edit}": _placeholder(edit)
        for edit in ("multicast", "prefetch", "arrive_at", "by_warps", "initialise", "merge", "expect", "disjoint")
    },
    "tilewright.end": _placeholder(None),
    "tilewright.roles": lambda: None,
    "tilewright.role ": lambda: _set_ready(False),
    "tilewright.ready": lambda: _set_ready(True),
    "tilewright.leave": lambda: _set_ready(False),
}
