"""Record which SM did what, and when. A kernel whose `log` is None has none of this code."""

import triton
import triton.language as tl
from triton.experimental import gluon

from tilewright.kernels.arguments import TraceRecord
from tilewright.kernels.matrices import INTERPRETED
from tilewright.kernels.schedules import no_unit

RECORD_FIELDS = tl.constexpr(len(TraceRecord._fields))


@triton.jit
def clock():
    """The time in nanoseconds, which is the same on every SM."""
    return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)


@triton.jit
def now(log):
    if log is None:
        time = 0
    elif INTERPRETED:  # it has no clock, so each look is one microsecond
        time = tl.atomic_add(log.base + 1, 1000)
    else:
        time = clock()
    return time


@triton.jit
def this_sm():
    if INTERPRETED:
        sm = tl.program_id(0)
    else:
        sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, False, 1)
    return sm


@triton.jit
def record(log, unit, started):
    """Append a unit's record to the log. Those past its capacity are only counted."""
    if log is not None:
        where = (log.launch, tl.program_id(0), this_sm(), started, now(log))
        fields = where + (unit.outer, unit.inner, unit.row, unit.col, unit.begin, unit.end)
        number = tl.atomic_add(log.base, 1, sem="relaxed")
        if number < log.capacity:
            for index in tl.static_range(RECORD_FIELDS):
                tl.store(log.base + (number + 1) * RECORD_FIELDS + index, fields[index])


@triton.jit
def recorded(log, arguments, KERNEL: tl.constexpr, CONFIG: tl.constexpr):
    """The kernel that wraps any kernel without units, and logs one record for each CTA."""
    started = now(log)
    KERNEL(*arguments, CONFIG)
    tl.debug_barrier()
    record(log, no_unit(), started)


recorded_in_gluon = gluon.jit(recorded.fn)
