"""The consumer layouts: which consumer multiplies which rows of which tile, and when.

    cooperative   all work on each tile, and each has its own block of rows
    ping-pong     two take the CTA's units in turn, and each has all rows of its tiles

In ping-pong the mainloops run in the order of their units, so one consumer's epilogue always lies behind the other's
products. The loader is the same for both layouts: it fills the stages in that order, whoever reads them.

The rest of the kernel sees only a tile's `row_blocks`, and the `ROW_BLOCK` that a consumer or a storer has.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.kernels.hopper.pipeline import PipelineState, allocate_barriers
from tilewright.runtime.triton_versions import partition_barrier


class Order(NamedTuple):
    """A unit's place in the order of the mainloops."""

    barriers: Any
    """Under ping-pong, one mbarrier for each consumer, at which it arrives as a mainloop ends. Otherwise empty."""
    number: Any
    """How many units the CTA had before this one."""


@gluon.jit
def make_order_barriers(CONFIG: gl.constexpr):
    barriers = ()
    if CONFIG.ping_pong:
        gl.static_assert(CONFIG.consumers == 2, "a unit with no consumer would never end")
        gl.static_assert(CONFIG.collective is None, "a collective's units pass no order on")
        barriers = allocate_barriers(2, 1, CONFIG)
    return barriers


@gluon.constexpr_function
def row_block_of(consumer, config):
    return 0 if config.ping_pong else consumer


@gluon.jit
def is_own(number, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    """Whether this consumer, and its storer, take part in the CTA's unit with this number."""
    return number & 1 == CONSUMER if CONFIG.ping_pong else True


@gluon.jit
def await_order(order, CONFIG: gl.constexpr):
    """Wait until the previous unit has issued all its products. The first unit passes at once.

    That also keeps the wait for a stage sound. A wait by parity passes at once while the phase before is still open.
    """
    if CONFIG.ping_pong:
        previous = order.number - 1
        mbarrier.wait(order.barriers.index(previous & 1), (previous >> 1) & 1)


@gluon.jit
def pass_order(order, CONFIG: gl.constexpr):
    """Let the next unit's mainloop begin. Each unit calls this once, even if it has no steps."""
    if CONFIG.ping_pong:
        partition_barrier()
        mbarrier.arrive(order.barriers.index(order.number & 1))


@gluon.jit
def state_after(state, steps, CONFIG: gl.constexpr):
    """The position in the operand pipeline after the other consumer's steps."""
    position = state.slot + steps
    return PipelineState(position % CONFIG.stages, state.phase ^ ((position // CONFIG.stages) & 1))


@gluon.jit
def outlasts_other(order, CONSUMER: gl.constexpr, CONFIG: gl.constexpr):
    """Whether this consumer writes the CTA's closing trace record. Under ping-pong it first waits for the other."""
    if CONFIG.ping_pong:
        speaks = order.number & 1 != CONSUMER
        await_order(Order(order.barriers, order.number + speaks.to(gl.int32)), CONFIG)
        if not speaks:
            pass_order(order, CONFIG)
    else:
        speaks = True
    return speaks
