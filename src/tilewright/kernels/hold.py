"""A kernel that only occupies SMs, as a neighbour for benchmarks. NVIDIA only.

A CTA is one warp. It signals its arrival to the host in `starts`, and the host lets it go by `release`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _now():
    return gl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l,~{memory}", [], gl.int64, is_pure=False, pack=1)


@gluon.jit
def _nap():
    gl.inline_asm_elementwise("nanosleep.u32 20000; // $0", "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def hold_sms(starts, ends, release, limit_ns, SHARED_KIB: gl.constexpr):
    """Each CTA, of one warp, sleeps until `release` is set or `limit_ns` has passed, and records when it came and went.

    With all the shared memory that a CTA may have, it leaves no room on its SM for any other.
    """
    taken = gl.allocate_shared_memory(gl.int32, [SHARED_KIB, 256], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    taken.index(0).store(gl.zeros([256], gl.int32, gl.BlockedLayout([1], [32], [1], [0])))  # or it would be dropped
    cta = gl.program_id(0)
    start = _now()
    gl.atomic_xchg(starts + cta, start, sem="relaxed", scope="sys")  # the host reads it while the kernel runs
    while (_now() - start < limit_ns) & (gl.load(release, volatile=True) == 0):
        _nap()
    gl.store(ends + cta, _now())
