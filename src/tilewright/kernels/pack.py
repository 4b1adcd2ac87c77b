"""Copy operands to scratch memory whose rows TMA can address. None is transposed."""

import triton
import triton.language as tl

from tilewright.kernels.dependent_launch import await_previous_kernel
from tilewright.kernels.matrices import Block, addresses, inside


@triton.jit
def pack_matrix(job, VECTORS: tl.constexpr):
    """The copy is one run of 16-byte vectors, so that short rows keep the threads as busy as long ones."""
    WORDS: tl.constexpr = 128 // job.target.dtype.element_ty.primitive_bitwidth
    vectors = job.source.rows.to(tl.int64) * job.pitch
    chunks = (vectors + VECTORS - 1) // VECTORS
    for chunk in range(tl.program_id(0), chunks * job.batches, tl.num_programs(0)):
        batch = chunk // chunks
        first = chunk % chunks * VECTORS
        ahead = tl.arange(0, VECTORS)[:, None]
        word = tl.arange(0, WORDS)[None, :]
        along = (first % job.pitch).to(tl.int32) + ahead
        rows = first // job.pitch + along // job.pitch
        cols = (along % job.pitch).to(tl.int64) * WORDS + word
        block = Block(batch // job.inner_batches, batch % job.inner_batches, rows, cols)
        words = tl.load(addresses(job.source, block), inside(job.source, block), other=0)
        tl.store(job.target + (batch * vectors + first + ahead) * WORDS + word, words, rows < job.source.rows)


@triton.jit
def pack_operands(jobs, JOBS: tl.constexpr, VECTORS: tl.constexpr, AWAITS_PREVIOUS: tl.constexpr):
    if AWAITS_PREVIOUS:
        await_previous_kernel()
    for index in tl.static_range(JOBS):
        pack_matrix(jobs[index], VECTORS)
