"""Instructions that Gluon lacks. Each is marked round the nearest one it has, and `runtime/ptx_edits.py` edits it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.runtime.triton_versions import tma_load


@gluon.jit
def instruction(PTX: gl.constexpr):
    gl.inline_asm_elementwise(PTX + " // $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def tma_fetch(descriptor, at, barrier, buffer, ranks):
    """`ranks` is None, or the mask of the cluster's CTAs that all get the block."""
    if ranks is None:
        tma_load(descriptor, at, barrier, buffer)
    else:
        gl.inline_asm_elementwise("tilewright.multicast $1; // $0", "=r,h,~{memory}", [ranks], gl.int32, False, 1)
        tma_load(descriptor, at, barrier, buffer)
        instruction("tilewright.end;")


@gluon.jit
def tma_prefetch(descriptor, at, barrier, buffer, ranks):
    """It leaves the barrier and the buffer alone."""
    instruction("tilewright.prefetch;")
    tma_load(descriptor, at, barrier, buffer)
    instruction("tilewright.end;")


@gluon.jit
def arrive_at_ranks(barrier, ranks):
    """At this barrier of each of the cluster's first so many CTAs."""
    rank = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    gl.inline_asm_elementwise(
        "tilewright.arrive_at $1, $2; // $0", "=r,r,r,~{memory}", [rank, ranks], gl.int32, False, 1
    )
    mbarrier.arrive(barrier)
    instruction("tilewright.end;")


@gluon.jit
def initialise_barriers(barriers, arrivals):
    SLOTS: gl.constexpr = barriers.shape[0]
    count = gl.to_tensor(arrivals)
    gl.inline_asm_elementwise("tilewright.initialise $1; // $0", "=r,r,~{memory}", [count], gl.int32, False, 1)
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), count=1)
    instruction("tilewright.end;")
