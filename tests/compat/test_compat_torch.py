"""`tilewright.compat.torch`, beside torch's own operators. On a CPU those with a collective run as their fallbacks."""

import inspect
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from collective_cases import seeded_operand
from quantized import E4M3, E5M2
from rank_helpers import fusing_group, is_last, new_group
from targets import BF16, FORMS, FP16, FP32, Target, dimensions, short_name

from tilewright.compat.torch import (
    _scaled_grouped_mm,
    _scaled_mm,
    fused_all_gather_matmul,
    fused_all_gather_scaled_matmul,
    fused_matmul_reduce_scatter,
    fused_scaled_matmul_reduce_scatter,
    grouped_mm,
)
from tilewright.distributed.groups import state_of
from tilewright.distributed.routes import FUSED
from tilewright.measure.grouped_accuracy import assert_grouped_accurate

pytestmark = pytest.mark.newest

CPU = Target("torch", "cpu")
ENDS = [8, 8, 32, 40]


def assert_near(result, expected):
    """Within a few roundings of the largest element, as sums of rounded parts may cancel."""
    assert (result.shape, result.device) == (expected.shape, expected.device)
    tolerance = 4 * torch.finfo(result.dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=tolerance)


def test_the_parameters_are_torch_s():
    def parameters(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    assert parameters(grouped_mm) == parameters(torch.nn.functional.grouped_mm)
    for function in (fused_matmul_reduce_scatter, fused_all_gather_matmul):
        schema = getattr(torch.ops.symm_mem, function.__name__).default._schema
        assert parameters(function) == [
            (each.name, each.default_value if each.has_default_value() else inspect.Parameter.empty)
            for each in schema.arguments
        ]


# grouped_mm


def check_form(target, form, ends, other, depth, dtype):
    """The result against float64, and with both gradients against torch's."""
    operands = target.grouped_operands(form, len(ends), *dimensions(form, ends[-1], other, depth), dtype)
    a, b = (each.requires_grad_() for each in operands)
    offs = None if form == "slabs" else target.integers(ends)
    result, expected = grouped_mm(a, b, offs=offs), torch.nn.functional.grouped_mm(a, b, offs=offs)
    assert result.dtype == expected.dtype
    assert_grouped_accurate(result, a, b, offs)
    grad = torch.randn_like(result)
    ours, theirs = ((each, *torch.autograd.grad(each, (a, b), grad)) for each in (result, expected))
    for pair in zip(ours, theirs, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("target", "dtype"),
    [("torch", BF16), ("torch", FP16), ("torch", FP32), ("simulator", BF16)],
    indirect=["target"],
    ids=short_name,
)
def test_each_form_matches_torch(target, form, dtype):
    check_form(target, form, ENDS, 24, 40, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_each_form_matches_torch_at_full_size(form):
    ends = [512, 640, 2048, 2064, 3072, 3584, 4000, 4096]
    check_form(Target("auto", "cuda"), form, ends, 1536, 2048, BF16)
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("a_depth", "b_depth"), [(48, 40), (40, 56)])
def test_either_operand_of_a_ragged_k_may_be_padded(a_depth, b_depth):
    a, b, offs = torch.randn(8, a_depth), torch.randn(b_depth, 16), CPU.integers(ENDS)
    assert_near(grouped_mm(a, b, offs), torch._grouped_mm(a, b, offs))


def test_what_torch_refuses_or_leaves_unwritten(poisoned_memory):
    (a, b), bias, offs = CPU.grouped_operands("rows", 2, 9, 5, 7), torch.randn(2, 5), torch.tensor([3, 6])
    result = grouped_mm(a, b, offs, bias, FP32)
    assert result.dtype == FP32
    assert_grouped_accurate(result, a, b, offs, bias=bias)
    assert not result[6:].any()


def test_grouped_mm_keeps_its_dtype_under_autocast_and_compiles():
    (a, b), offs = CPU.grouped_operands("rows", 4, 40, 16, 8, FP32), CPU.integers(ENDS)
    with torch.autocast("cpu"):
        expected = torch._grouped_mm(a, b, offs)
        for function in (grouped_mm, torch.compile(grouped_mm, fullgraph=True, dynamic=True, backend="aot_eager")):
            torch.testing.assert_close(function(a, b, offs), expected)


def test_grouped_mm_names_an_8_bit_operand():
    with pytest.raises(TypeError, match="mat_b has dtype float8_e4m3fn; use one of"):
        grouped_mm(torch.ones(2, 4, 16), torch.ones(2, 16, 16).to(torch.float8_e4m3fn))


def test_scaled_mm_gives_torch_s_result_and_refuses_an_fp8_one():
    (a, scale_a, _), (b, scale_b, _) = seeded_operand((9, 32), E4M3, (1,), 0), seeded_operand((16, 32), E5M2, (1,), 1)
    arguments = (a, b.T, scale_a, scale_b, torch.randn(16, dtype=BF16))
    result, expected = (function(*arguments, None, BF16, True) for function in (_scaled_mm, torch._scaled_mm))
    assert result.dtype == BF16
    assert_near(result, expected)
    with pytest.raises(TypeError, match="out_dtype=None, which means an 8-bit result"):
        _scaled_mm(*arguments)
    with pytest.raises(ValueError, match="scale_result is given"):
        _scaled_mm(*arguments, scale_a, BF16)


def test_scaled_grouped_mm_takes_torch_s_flat_scales():
    (a, scale_a, exact_a), (b, scale_b, exact_b) = (
        seeded_operand((40, 16), E4M3, (40, 1), 0),
        seeded_operand((4, 16, 8), E4M3, (4, 1, 8), 1),
    )
    result = _scaled_grouped_mm(a, b, scale_a[:, 0], scale_b[:, 0], torch.tensor(ENDS, dtype=torch.int32))
    assert result.dtype == BF16
    assert_near(result, torch.cat(list(map(torch.matmul, exact_a.tensor_split(ENDS[:-1]), exact_b))))


# The products with a collective


@pytest.fixture(scope="module")
def world(worlds):
    return worlds[2]


def everyones(shapes, dtype=FP32, device="cpu"):
    """For each shape, a float64 leaf for every rank, which the dtype holds exactly. All ranks draw the same."""
    generator, ranks = torch.Generator(device).manual_seed(0), range(dist.get_world_size())

    def leaf(shape):
        return torch.randn(shape, generator=generator, device=device).to(dtype).double().requires_grad_()

    return [[leaf(shape) for _ in ranks] for shape in shapes]


def own(leaves, dtype):
    return leaves[dist.get_rank()].detach().to(dtype).requires_grad_()


def check_with_gradients(results, inputs, everyones_results, everyones_inputs):
    """The loss is the sum, over the ranks and their results, of half the squares."""
    rank = dist.get_rank()
    loss = sum(each.square().sum() / 2 for expected in everyones_results for each in expected)
    expected_grads = torch.autograd.grad(loss, [leaves[rank] for leaves in everyones_inputs])
    grads = torch.autograd.grad(results, inputs, [result.detach() for result in results])
    for pair in zip((*results, *grads), (*everyones_results[rank], *expected_grads), strict=True):
        assert_near(*pair)
    assert all(result.is_contiguous() and result.dtype == inputs[0].dtype for result in results)


def check_reduce_scatter(shape, n, dtype, device, group=None):
    name, ranks = (group or dist.group.WORLD).group_name, dist.get_world_size()
    for dim, reduce_op in itertools.product(range(len(shape)), ("sum", "avg")):
        all_a, all_b = everyones([shape, (shape[-1], n)], dtype, device)
        a, b = own(all_a, dtype), own(all_b, dtype)
        result = fused_matmul_reduce_scatter(a, b, reduce_op, dim, name)
        total = sum(map(torch.matmul, all_a, all_b)) / (ranks if reduce_op == "avg" else 1)
        check_with_gradients([result], (a, b), [[shard] for shard in total.chunk(ranks, dim)], (all_a, all_b))
        if device == "cpu":
            with torch.no_grad():
                assert_near(result, symm_mem._fused_matmul_reduce_scatter_fallback(a, b, reduce_op, dim, name))


def check_all_gather(shape, n, dtype, device, group=None):
    name, ranks = (group or dist.group.WORLD).group_name, dist.get_world_size()
    for dim, (count, return_a) in itertools.product(
        range(len(shape)), [(0, True), (1, True), (1, False), (3, True), (2, False)]
    ):
        depth = shape[-1] * (ranks if dim == len(shape) - 1 else 1)
        all_inputs = everyones([shape, *[(depth, n * (place + 1)) for place in range(count)]], dtype, device)
        a, *bs = (own(leaves, dtype) for leaves in all_inputs)
        gathered, products = fused_all_gather_matmul(a, bs, dim, name, return_A=return_a)
        assert (gathered is not None) == return_a
        results, whole = [gathered] * return_a + products, torch.cat(all_inputs[0], dim)
        expected = [[whole] * return_a + [whole @ all_b[rank] for all_b in all_inputs[1:]] for rank in range(ranks)]
        check_with_gradients(results, (a, *bs), expected, all_inputs)
        if device == "cpu":
            with torch.no_grad():
                theirs = symm_mem._fused_all_gather_matmul_fallback(a, bs, dim, name)
            for pair in zip(results, [theirs[0]] * return_a + theirs[1], strict=True):
                assert_near(*pair)


@pytest.mark.parametrize("check", [check_reduce_scatter, check_all_gather])
@pytest.mark.parametrize(("shape", "dtype"), [((6, 8), BF16), ((4, 6, 5), FP32)], ids=short_name)
def test_every_dimension_matches_float64_and_torch(world, check, shape, dtype):
    world.run(check, shape, 10, dtype, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("check", [check_reduce_scatter, check_all_gather])
def test_every_dimension_on_a_gpu(world, check):
    world.run(check, (8, 64, 1024), 256, BF16, "cuda", seconds=240)


def check_the_fused_route():
    with fusing_group() as (group, stand_in):
        state_of(group).forced = FUSED
        for check in (check_reduce_scatter, check_all_gather):
            before = stand_in.launches
            check((6, 8), 10, BF16, "cpu", group)
            assert stand_in.launches > before


def test_the_named_group_s_route_is_taken(world):
    world.run(check_the_fused_route)


def check_compiled():
    def block(x, up, down, name):
        _, (gate, hidden) = fused_all_gather_matmul(x, [up, up], 1, name, return_A=False)
        return fused_matmul_reduce_scatter(gate * hidden, down, "avg", -1, name)

    x, up, down = (own(leaves, FP32).detach() for leaves in everyones([(2, 3, 8), (8, 4), (4, 8)]))
    with new_group() as group:
        expected = block(x, up, down, group)
        assert expected.shape == (2, 6, 4)
        compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
        with torch.autocast("cpu"):
            for function in (block, compiled):
                torch.testing.assert_close(function(x, up, down, group.group_name), expected)


def test_they_keep_their_dtype_under_autocast_and_compile(world):
    world.run(check_compiled)


def check_scaled():
    name, rank, ranks = dist.group.WORLD.group_name, dist.get_rank(), range(dist.get_world_size())
    all_a = [seeded_operand((2, 4, 16), E4M3, (2, 4, 1), each) for each in ranks]
    all_b = [seeded_operand((16, 8), E5M2, (1, 8), 2 + each) for each in ranks]
    biases = [torch.arange(8.0) * (1 + each) for each in ranks]
    (a, scale_a, _), (b, scale_b, exact_b) = all_a[rank], all_b[rank]

    total = sum(a.meant @ b.meant + bias for a, b, bias in zip(all_a, all_b, biases, strict=True))
    scatter = torch.compile(fused_scaled_matmul_reduce_scatter, fullgraph=True, backend="eager")
    for function, reduce_op, share in ((fused_scaled_matmul_reduce_scatter, "sum", 1), (scatter, "avg", 0.5)):
        operands = (a.flatten(0, 1), b, scale_a.flatten(0, 1), scale_b)
        result = function(*operands, reduce_op, 1, 0, name, [2, 4, 8], biases[rank], None, FP32)
        assert_near(result, total.chunk(2, 1)[rank] * share)

    values, scales = (torch.cat([each[field].float() for each in all_a], 1) for field in (0, 1))
    gather = torch.compile(fused_all_gather_scaled_matmul, fullgraph=True, backend="eager")
    lists = ([biases[rank], None], [None, None], [FP32, BF16], [False, True])
    for function, given, meant in (
        (gather, scale_a, scales),
        (fused_all_gather_scaled_matmul, scales, scales),
        (fused_all_gather_scaled_matmul, scale_a[0, 0], scale_a[0, 0]),
    ):
        whole, (first, second) = function(a, [b, b[:, :4]], given, [scale_b, scale_b[:, :4]], 1, name, *lists)
        assert torch.equal(whole.float(), values) and (whole.dtype, first.dtype, second.dtype) == (E4M3, FP32, BF16)
        assert_near(first, (values.double() * meant) @ exact_b + biases[rank])
        assert_near(second, (values.double() * meant) @ exact_b[:, :4])
    assert torch.equal(fused_all_gather_scaled_matmul(a, [], scale_a, [], 1, name, [], [], [], [])[0].float(), values)


def test_the_scaled_products_with_a_collective(world):
    world.run(check_scaled)


def check_errors():
    a, b, name = torch.ones(4, 8), torch.ones(8, 6), dist.group.WORLD.group_name
    scatter, gather = fused_matmul_reduce_scatter, fused_all_gather_matmul
    scaled_scatter, scaled_gather = fused_scaled_matmul_reduce_scatter, fused_all_gather_scaled_matmul
    a8, b8, one, lists = a.to(E4M3), b.to(E4M3), torch.ones(1), ([None], [None], [BF16], [False])
    for function, arguments, error, message in (
        (scaled_scatter, (a8, b8, one, one, "sum", 0, 0, name, None), TypeError, "out_dtype=None"),
        (scaled_scatter, (a8, b8, one, one, "sum", 0, 0, name, [5, 6], None, None, BF16), ValueError, "output_shape"),
        (scaled_gather, (a8, [b8], one, [one], 1, name, *lists), ValueError, "gather_dim=1 is the last"),
        (scaled_gather, (a8, [b8], torch.ones(6, 1), [one], 0, name, *lists), ValueError, r"A_scale .* \[8, 1\]"),
        (scaled_gather, (a8, [b8], one, [], 0, name, *lists), ValueError, "B_scales is a list of 0"),
        (scatter, (a, b, "max", 0, name), ValueError, "reduce_op='max' is unknown; use one of sum, avg"),
        (scatter, (a, b, "sum", 2, name), ValueError, "scatter_dim=2 is outside A"),
        (scatter, (a, b, "sum", 0, "tp"), ValueError, "group_name='tp' names no group"),
        (scatter, (a, b, "sum", 0, None), TypeError, "group_name=None is not a name"),
        (scatter, (a[0], b, "sum", 0, name), ValueError, r"A has shape \[8\]"),
        (scatter, (a.to(torch.float8_e4m3fn), b, "sum", 0, name), TypeError, "A has dtype float8_e4m3fn"),
        (gather, (a, b, 0, name), TypeError, "Bs has type Tensor"),
        (gather, (a, [b], 0.0, name), TypeError, r"gather_dim=0\.0 is not an integer"),
        (gather, (a, [b, b.half()], 0, name), TypeError, r"A has dtype float32 and Bs\[1\] has float16"),
        (gather, (a, [b], 1, name), ValueError, r"Bs\[0\] has shape \[8, 6\] .* a matrix of 16 rows"),
    ):
        with pytest.raises(error, match=message):
            function(*arguments)
    assert scatter(a, b, "sum", 0, name).tolist() == [[16] * 6] * 2


def test_a_wrong_argument_is_named_and_leaves_the_group_usable(world):
    world.run(check_errors)


def check_one_rank_s_error():
    a, b, name = torch.ones(4, 8), torch.ones(8, 6), dist.group.WORLD.group_name
    for product, right in (
        (lambda a, b: fused_matmul_reduce_scatter(a, b, "sum", 0, name), 16),
        (lambda a, b: fused_all_gather_matmul(a, [b], 0, name)[1][0], 8),
    ):
        with pytest.raises(TypeError if is_last() else RuntimeError, match="has float16"):
            product(a * 10, b.half() if is_last() else b)
        assert product(a, b).eq(right).all()


def test_one_rank_s_wrong_argument_raises_on_all_and_keeps_them_in_step(world):
    world.run(check_one_rank_s_error)


def check_different_dimensions():
    square, name = torch.ones(4, 4), dist.group.WORLD.group_name
    for product, argument in (
        (lambda dim: fused_matmul_reduce_scatter(square, square, "sum", dim, name), "scatter_dim"),
        (lambda dim: fused_all_gather_matmul(square, [], dim, name)[0], "gather_dim"),
    ):
        with pytest.raises(RuntimeError, match=f"calls differ: .*{argument} is 0 on rank 0 but 1"):
            product(1 if is_last() else 0)
        assert product(1).shape == product(0).mT.shape


def test_ranks_that_name_different_dimensions_of_a_square_all_raise(world):
    world.run(check_different_dimensions)
