"""The simulator itself, on what grouped kernels use: lists, windowed descriptors, tickets and scans."""

import pytest
import torch

from tilewright.runtime.launch import Buffer, Constant, Integer, Launch, Pointer, Recipe, TensorList, TensorMap

pytest.importorskip("triton")
pytest.importorskip("greenlet")

import triton
import triton.language as tl
from simulator import KernelFault, run_launch, simulated_hopper
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright.runtime import program
from tilewright.runtime.triton_versions import tma_load, tma_store

SIDE = tl.constexpr(8)
WINDOW_ROWS = tl.constexpr(8)


def launch(kernel, tensors, *arguments, ctas=1, **options):
    """The kernel is given a pointer to each of `tensors`, and then `arguments`."""
    pointers = [pointer(*pair) for pair in tensors.items()]
    run_launch(Launch(kernel, ctas, (*pointers, *arguments), {"num_warps": 4}), tensors, **options)


def pointer(buffer, tensor, offset=0):
    dtype = (tensor[0] if isinstance(tensor, TensorList) else tensor).dtype
    return Pointer(int(buffer), offset, dtype, dtype.itemsize)


def distance(members, member):
    """In bytes."""
    return member.data_ptr() - members.data_ptr()


@triton.jit
def gather(source, words, out):
    index = tl.arange(0, SIDE)
    item: tl.constexpr = source.dtype.element_ty.primitive_bitwidth // 8
    tl.store(out + index, tl.load(source + tl.load(words + index) // item))


def scattered_list():
    """An empty member, three views of one allocation, and one that is large enough to be mapped far away."""
    pool = torch.randn(8, 8)
    return TensorList([torch.empty(0, 4), pool[4:, :4], pool[:2, ::2].T, pool[5:7, 2:6], torch.randn(2**12, 2**12)])


def run_gather(members, elements):
    words = torch.tensor([distance(members, element) for element in elements])
    tensors = {Buffer.A: members, Buffer.HOST_WORDS: words, Buffer.OUT: torch.zeros(8)}
    launch(gather, tensors)
    return tensors[Buffer.OUT]


def test_a_pointer_reaches_every_member_of_a_list():
    members = scattered_list()
    corners = [member[at, at] for member in members[1:] for at in (0, -1)]
    assert torch.equal(run_gather(members, corners), torch.stack(corners))


@pytest.mark.parametrize("at", [(0, 1), (2, 0), (4, 4), (7, 4)], ids=str)
def test_a_pointer_between_the_members_is_reported(at):
    members = scattered_list()
    with pytest.raises(KernelFault, match="a load outside a"):
        run_gather(members, [members[1]._base[at]] * 8)


def test_a_list_of_empty_members_owns_nothing():
    with pytest.raises(KernelFault, match="a load outside a"):
        run_gather(TensorList([torch.empty(0, 4)]), [torch.zeros(1)] * 8)


@triton.jit
def clear(target):
    tl.store(target, 0)


@pytest.mark.parametrize("buffer", [Buffer.BOUNDS, Buffer.WEIGHT_INDICES, Buffer.HOST_WORDS])
def test_what_describes_the_groups_is_read_only(buffer):
    with pytest.raises(KernelFault, match="which is an input"):
        launch(clear, {buffer: torch.ones(1, dtype=torch.int32)})


@triton.jit
def corner(window, distance, rows):
    """The coordinates of a box whose first `rows` rows are in bounds, and start `distance` bytes from the base."""
    skipped = WINDOW_ROWS - rows
    start = distance - skipped * window.strides[2] * (window.dtype.primitive_bitwidth // 8)
    return [(start >> 34 & 2**30 - 1).to(tl.int32), (start >> 4 & 2**30 - 1).to(tl.int32), skipped, 0]


@triton.jit
def move_portably(source, target, source_at, target_at, loaded, stored):
    tl.static_assert(source.block_shape[2] == WINDOW_ROWS)
    tl.assume(source.shape[2] == WINDOW_ROWS)
    target.store(corner(target, target_at, stored), source.load(corner(source, source_at, loaded)))


@gluon.jit
def move_by_tma(source, target, source_at, target_at, loaded, stored):
    box = gl.allocate_shared_memory(source.dtype, source.block_shape, None)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    for turn in range(2):
        mbarrier.expect(full, source.block_type.nbytes, pred=turn == 1)
        tma_load(source, corner(source, source_at, loaded), full, box, pred=turn == 1)
    mbarrier.wait(full, 0)
    tma_store(target, corner(target, target_at, stored), box)
    tma.store_wait(0)


def run_move(kernel, member, loaded, stored, cols=4, base=0):
    """Members have three rows, and lie both sides of the anchor. Returns the source, and all around the target."""
    pools = torch.randn(3, 6, 8), torch.ones(3, 6, 8)
    lists = [TensorList(pool[at, :3, :cols] for at in (1, 0, 2)) for pool in pools]
    tensors = dict(zip((Buffer.A, Buffer.OUT), lists, strict=True))
    geometry = (2**30, 2**30, WINDOW_ROWS.value, cols), (2**32, 4, 8, 1), (1, 1, WINDOW_ROWS.value, 8)
    windows = [TensorMap(pointer(*pair, base), *geometry) for pair in tensors.items()]
    distances = [Integer(distance(members, members[member]), bits=64) for members in lists]
    run_launch(Launch(kernel, 1, (*windows, *distances, loaded, stored), {"num_warps": 4}), tensors)
    return lists[0][member], pools[1]


@pytest.mark.parametrize("kernel", [move_portably, move_by_tma], ids=["portable", "tma"])
@pytest.mark.parametrize(("member", "place"), [(0, 1), (1, 0), (2, 2)])
@pytest.mark.parametrize(("loaded", "stored"), [(3, 3), (2, 3), (3, 1), (0, 3), (3, 0), (-5, -5)])
def test_a_window_reaches_any_member_and_clips_its_rows(kernel, member, place, loaded, stored):
    source, pool = run_move(kernel, member, loaded, stored)
    expected = torch.ones_like(pool)
    for row in range(stored):
        expected[place, row, :4] = source[row] if row < loaded else 0
    assert torch.equal(pool, expected)


@pytest.mark.parametrize("kernel", [move_portably, move_by_tma], ids=["portable", "tma"])
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ({"loaded": 4}, "a TMA load outside a"),
        ({"stored": 4}, "a TMA store outside out"),
        ({"cols": 3}, "clips only to 16 bytes"),
        ({"base": 16}, "a base that is one of its elements"),
    ],
    ids=["load", "store", "ragged row", "base"],
)
def test_a_stray_window_is_reported(kernel, fault, report):
    with pytest.raises(KernelFault, match=report):
        run_move(kernel, **{"member": 1, "loaded": 3, "stored": 3, **fault})


@pytest.mark.parametrize(("rows", "report"), [(3, "no bytes between its elements"), (5, "inside its tensor")])
def test_an_ordinary_descriptor_may_not_span_a_gap_in_a_list(rows, report):
    pool = torch.zeros(4, 8)
    members = TensorList([pool[:2], pool[3:]])
    spanning = TensorMap(pointer(Buffer.A, members), (rows, 8), (8, 1), (8, 8))
    with pytest.raises(KernelFault, match=report):
        run_launch(Launch(clear, 1, (spanning,), {"num_warps": 4}), {Buffer.A: members})


@triton.jit
def take_tickets(counter, takers, count):
    ticket = tl.atomic_add(counter, 1, sem="relaxed")
    while ticket < count:
        tl.store(takers + ticket, tl.load(takers + ticket) * 10 + tl.program_id(0) + 1)
        ticket = tl.atomic_add(counter, 1, sem="relaxed")


def run_tickets(dtype=torch.int32, zeroed=True, **order):
    """Who took each ticket, counting from 1. A ticket that was taken twice shows two digits."""
    takers, counter = torch.zeros(24, dtype=torch.int32), Pointer(Buffer.SCRATCH, 0, dtype, 8)
    drawing = Launch(take_tickets, 4, (counter, pointer(Buffer.OUT, takers), len(takers)), {"num_warps": 1})
    launches = [Launch(clear, 1, (counter,), {"num_warps": 1})] * zeroed + [drawing]
    with simulated_hopper(**order) as card:
        program.Program(Recipe(launches, 8, (), False), card, takers.device)((*[None] * 4, takers), 0, (1.0, 1.0))
    return tuple(takers.tolist())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_seed_decides_who_takes_each_ticket(dtype):
    orders = [run_tickets(dtype, seed=seed) for seed in (0, 1, 2, 0)]
    assert len(set(orders)) == 3
    for order in orders:
        assert set(order) <= {1, 2, 3, 4}
        assert list(order) != sorted(order)
    assert set(run_tickets(dtype, resident=1)) == {1}


def test_a_counter_that_was_not_zeroed_is_reported():
    with pytest.raises(KernelFault, match=r"counter at byte 0 of scratch starts at int32\(-1\)"):
        run_tickets(zeroed=False)


@triton.jit
def larger(left, right):
    return tl.maximum(left, right)


@triton.jit
def difference(left, right):
    return left - right


@triton.jit
def compute(values, out, WHAT: tl.constexpr):
    index = tl.arange(0, SIDE)
    x = tl.load(values + index)
    if WHAT == "cumsum":
        x = tl.cumsum(x, 0)
    elif WHAT == "cumsum backwards":
        x = tl.cumsum(x, 0, reverse=True)
    elif WHAT == "running maximum":
        x = tl.associative_scan(x, 0, larger)
    elif WHAT == "running difference":
        x = tl.associative_scan(x, 0, difference)
    elif WHAT == "count":
        x = tl.sum(x > 0, 0)
    elif WHAT == "spread":
        x = tl.max(x, 0) - tl.min(x, 0)
    elif WHAT == "root":
        x = tl.sqrt(x.to(tl.float32)).to(tl.int32)
    elif WHAT == "integer root":
        x = tl.sqrt(x)
    else:
        x = x >> 34
    tl.store(out + index, x)


def run_compute(what, values, dtype):
    tensors = {Buffer.BOUNDS: torch.tensor(values, dtype=dtype), Buffer.OUT: torch.zeros(8, dtype=torch.int64)}
    launch(compute, tensors, Constant(what))
    return tensors.values()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("what", "reference"),
    [
        ("cumsum", lambda x: x.cumsum(0)),
        ("cumsum backwards", lambda x: x.flip(0).cumsum(0).flip(0)),
        ("running maximum", lambda x: x.cummax(0).values),
        ("count", lambda x: (x > 0).sum()),
        ("spread", lambda x: x.max() - x.min()),
        ("root", lambda x: x.sqrt().long()),
    ],
)
def test_integer_operations(what, reference, dtype):
    values, out = run_compute(what, [3, 0, 8, 4, 0, 99, 16, 7], dtype)
    assert (out == reference(values)).all()


def test_a_right_shift_keeps_the_sign():
    values, out = run_compute("shift", [-1, -(2**34), -(2**34) - 1, -(2**62), 0, 1, 2**34, 2**62], torch.int64)
    assert torch.equal(out, values >> 34)


@pytest.mark.parametrize(
    ("what", "value", "report"),
    [
        ("cumsum", 2**29, "int32 wraps around"),
        ("running difference", 1, "not associative"),
        ("root", -1, "int32 cannot hold"),
        ("integer root", 4, "takes floats"),
    ],
)
def test_a_fault_in_an_integer_operation_is_reported(what, value, report):
    with pytest.raises(KernelFault, match=report):
        run_compute(what, [value] * 8, torch.int32)
