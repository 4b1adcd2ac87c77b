"""Clusters: CTAs on neighbouring tiles that load their common operands once.

Two CTAs have A or B in common, as each unit says. Four lie in a square, where the lowest bit of a rank picks the
column. All walk the same steps, and the two that need a block take turns to multicast it. So a stage is empty only when
every CTA's consumers have released it. Clustering is a choice of the launch, and the same kernel also runs without.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.hopper.marks import instruction


@gluon.jit
def cluster_size():
    return gl.inline_asm_elementwise("mov.u32 $0, %cluster_nctarank;", "=r", [], gl.int32, True, 1)


@gluon.jit
def announce_barriers():
    """The other warps have arrived on entry."""
    if cluster_size() > 1:
        instruction("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;")


@gluon.jit
def await_cluster_barriers():
    if cluster_size() > 1:
        instruction("barrier.cluster.wait.aligned;")


@gluon.jit
def with_partner(BIT: gl.constexpr):
    """The mask of this CTA and of the one whose rank differs in this bit."""
    rank = gl.program_id(0) & (cluster_size() - 1)
    return ((1 << rank) | (1 << (rank ^ (1 << BIT)))).to(gl.int16)


@gluon.jit
def has_turn(step, BIT: gl.constexpr):
    return (step ^ (gl.program_id(0) >> BIT)) & 1 == 0
