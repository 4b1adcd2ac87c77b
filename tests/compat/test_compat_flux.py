"""Flux's ops on two ranks over gloo: on CPUs, and sharing one GPU."""

import contextlib
import functools
import itertools
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from collective_cases import seeded_operand
from fused_stand_in import TILES
from quantized import E4M3
from rank_helpers import cache_of_its_own, fusing_group, is_last
from targets import BF16, FP16, FP32
from worlds import World

import tilewright as tw
import tilewright.compat.flux as flux
from tilewright.distributed import probes, tuning
from tilewright.distributed.routes import FUSED, WHOLE, fused_with, pipelined
from tilewright.shapes import read_shapes

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed"),
]

RANKS = 2
SMALL = (12, 24, 16)
"""M, N and K of one rank's product."""
TOLERANCES = {FP32: 1e-5, FP16: 1e-2, BF16: 2e-2}
NO_RANK, FIRST_RANK, ALL_RANKS = (), (0,), tuple(range(RANKS))


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(RANKS, tmp_path_factory.mktemp("world"), variables={"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"})
    yield world
    world.close()


@pytest.fixture
def world_on_hopper(world):
    """The ranks take turns on the card."""
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of free GPU memory")
    yield world
    world.run(torch.cuda.empty_cache)  # other test processes share the card


def drawn(name, rank, shape, dtype, device):
    """Any rank can draw any rank's tensors. Products and biases come out alike, at a deviation of 0.3."""
    generator = torch.Generator(device).manual_seed(3 * rank + ("input", "weight", "bias").index(name))
    deviation = {"input": 1.0, "weight": 0.3 / shape[1] ** 0.5, "bias": 0.3}[name]
    return torch.empty(shape, dtype=dtype, device=device).normal_(0, deviation, generator=generator)


def assert_close(found, expected, dtype):
    assert (found.shape, found.dtype, found.requires_grad) == (expected.shape, dtype, False)
    assert torch.allclose(found.float(), expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def check_gemm_rs(
    group, size, dtype, device, transposed, biased=NO_RANK, *, output_dtype=None, call="forward", **keywords
):
    """The `biased` ranks pass a bias."""
    (m, n, k), rank, result_dtype = size, group.rank(), output_dtype or dtype
    own_rows, expected = slice(rank * m // RANKS, (rank + 1) * m // RANKS), 0
    for peer in sorted(range(RANKS), key=lambda peer: peer == rank):  # ours last, so that its tensors remain
        x, weight = drawn("input", peer, (m, k), dtype, device), drawn("weight", peer, (n, k), dtype, device)
        bias = drawn("bias", peer, (m, n), result_dtype, device) if peer in biased else None
        expected += x[own_rows].float() @ weight.float().T + (0 if bias is None else bias[own_rows].float())

    op = flux.GemmRS(group, 1, m + 8, n, dtype, output_dtype, transposed, fuse_reduction=transposed)
    weight = torch.nn.Parameter(weight.T.contiguous() if transposed else weight)
    assert_close(getattr(op, call)(x, weight, bias, **keywords), expected, result_dtype)


def check_ag_kernel(
    group, size, dtype, device, transposed, extras=False, *, output_dtype=None, call="forward", **keywords
):
    """The extras are a bias and buffers for both results."""
    (m, n, k), rank, result_dtype = size, group.rank(), output_dtype or dtype
    shards = [drawn("input", peer, (m // RANKS, k), dtype, device) for peer in range(RANKS)]
    whole, weight = torch.cat(shards), drawn("weight", rank, (n, k), dtype, device)
    expected, bias, output = whole.float() @ weight.float().T, None, None
    if extras:
        bias = drawn("bias", rank, (m, n), result_dtype, device)
        expected, output = expected + bias, torch.full_like(bias, torch.nan)
        if call != "gemm_only":
            keywords["gathered_input"] = torch.full_like(whole, torch.nan)

    op = flux.AGKernel(group, 1, m, n, k, dtype, output_dtype)
    weight = torch.nn.Parameter(weight.T.contiguous() if transposed else weight)
    x = whole if call == "gemm_only" else shards[rank]
    found = getattr(op, call)(x, weight, bias, output, transpose_weight=transposed, **keywords)
    assert_close(found, expected, result_dtype)
    assert output is None or found is output
    assert torch.equal(keywords.get("gathered_input", whole), whole)


def check_grid(group, rs_size, ag_size, dtypes, device, route):
    flux.init_flux_shm(group)
    with probes.forced(route, group):
        for dtype, transposed in itertools.product(dtypes, (False, True)):
            for biased in (NO_RANK, FIRST_RANK, ALL_RANKS):
                check_gemm_rs(group, rs_size, dtype, device, transposed, biased)
            assert probes.last_route(group) == route
            for extras in (False, True):
                check_ag_kernel(group, ag_size, dtype, device, transposed, extras)
                assert probes.last_route(group) == route
    tw.distributed.check(group)


def grid_on_cpus(route):
    with fusing_group() as (group, stand_in):
        check_grid(group, SMALL, SMALL, (FP16, BF16, FP32), "cpu", route)
        assert stand_in.launches == 18 * route.is_fused


@pytest.mark.parametrize("route", [WHOLE, pipelined(2), FUSED], ids=lambda route: route.kind)
def test_layouts_and_biases_on_each_route(world, route):
    world.run(grid_on_cpus, route)


def grid_on_a_gpu():
    torch.cuda.set_device(0)
    check_grid(dist.group.WORLD, (4096, 12288, 49152 // 8), (4096, 49152 // 8, 12288), [FP16], "cuda", FUSED)


@pytest.mark.gpu
def test_flux_s_documented_runs_fused_with_the_shares_of_eight_ranks(world_on_hopper):
    world_on_hopper.run(grid_on_a_gpu, seconds=240)


def on_the_portable_kernel():
    def pinned(module, name):
        return mock.patch.object(module, name, functools.partial(getattr(module, name), backend="triton"))

    with (
        pinned(tw, "matmul"),
        pinned(tw.distributed, "matmul_reduce_scatter"),
        pinned(tw.distributed, "all_gather_matmul"),
    ):
        check_grid(dist.group.WORLD, SMALL, SMALL, [FP16], "cpu", WHOLE)


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_on_the_portable_kernel(world, target):
    world.run(on_the_portable_kernel)


def other_calls():
    rs, ag = (functools.partial(check, dist.group.WORLD) for check in (check_gemm_rs, check_ag_kernel))
    scatter, gather = flux.ReduceScatterOption(), flux.AllGatherOption()
    scatter.ring_mode, scatter.num_blocks, gather.mode = flux.RingMode.Ring1D, 6, flux.AGRingMode.All2All
    for biased in (NO_RANK, FIRST_RANK):
        rs(SMALL, BF16, "cpu", False, biased, output_dtype=FP32, reduce_scatter_option=scatter, fast_accum=True)
        rs(SMALL, BF16, "cpu", True, biased, call="forward_reduce_scatter")
        rs((0, 24, 16), BF16, "cpu", False, biased)
        ag(SMALL, BF16, "cpu", False, bool(biased), output_dtype=FP32, all_gather_option=gather)
        ag((0, 24, 16), BF16, "cpu", False, bool(biased))
    ag(SMALL, BF16, "cpu", False, is_last())
    if is_last():
        ag(SMALL, BF16, "cpu", True, True, call="gemm_only")


def test_output_dtypes_hints_empty_inputs_and_the_other_methods(world):
    world.run(other_calls)


def under_autocast_and_compiling():
    group, x, weight = dist.group.WORLD, torch.full((4, 3), 1.001), torch.ones(5, 3)
    scatter, gather = flux.GemmRS(group, 1, 4, 5, FP32), flux.AGKernel(group, 1, 4, 3, 5, FP32)

    def block(x):
        scatter.zero_buffers()
        hidden = scatter.forward(x, weight)
        scatter.forward_barrier(x, weight)
        return gather.forward(hidden * 2, weight, transpose_weight=True)

    with torch.autocast("cpu", BF16):
        for function in (block, torch.compile(block, backend="eager")):
            torch.testing.assert_close(function(x), torch.full((4, 3), 1.001 * 3 * RANKS * 2 * 5))


def test_autocast_changes_nothing_and_compiled_code_may_call(world):
    world.run(under_autocast_and_compiling)


def eight_bit_ops(dtype, folder):
    """Every rank has scales and a bias of its own."""
    group, rank, (m, n, k), is_int8 = dist.group.WORLD, dist.get_rank(), SMALL, dtype == torch.int8
    xs = [seeded_operand((m, k), dtype, (m, 1) if is_int8 else (1,), each) for each in ALL_RANKS]
    weights = [seeded_operand((k, n), dtype, (1, n) if is_int8 else (1, 1), RANKS + each) for each in ALL_RANKS]
    biases = [drawn("bias", each, (1, n), FP32, "cpu") for each in ALL_RANKS]
    (x, x_scale, _), (weight, weight_scale, exact_weight) = xs[rank], weights[rank]
    operands, scales = (x, weight.T), {"input_scale": x_scale, "weight_scale": weight_scale, "fast_accum": True}
    context = flux.ProfilingContext("8 bits")

    scatter = flux.GemmRS(group, 1, m, n, dtype, FP32)
    total = sum(x.meant @ weight.meant for x, weight in zip(xs, weights, strict=True)).float().chunk(RANKS)[rank]
    gather, gathered = flux.AGKernel(group, 1, RANKS * m, n, k, dtype, FP32), x.new_empty(RANKS * m, k)
    values = torch.cat([x.values.double() for x in xs])
    whole = torch.cat([x.meant for x in xs]) if is_int8 else values * x_scale
    with cache_of_its_own(folder), timed_as({}):
        assert_close(scatter.profiling(*operands, **scales, prof_ctx=context), total, FP32)
        found = gather.profiling(*operands, biases[rank], **scales, gathered_input=gathered, prof_ctx=context)
    assert_close(found, (whole @ exact_weight + biases[rank]).float(), FP32)
    assert torch.equal(gathered.double(), values)
    assert ("a=S8" if is_int8 else "a=E4M3") in context.get_latest_prof_result()
    found = gather.gemm_only(gathered, weight.T, weight_scale=weight_scale)
    assert_close(found, (values @ exact_weight).float(), FP32)
    if is_int8:
        assert_close(scatter.forward(*operands, biases[rank], **scales), total + biases[0], FP32)


@pytest.mark.parametrize("dtype", [E4M3, torch.int8], ids=str)
def test_8_bit_inputs_follow_flux_s_rules_for_scales_and_biases(world, dtype, tmp_path):
    world.run(eight_bit_ops, dtype, tmp_path)


def wrong_calls():
    group, x, weight, scale = dist.group.WORLD, torch.ones(4, 3), torch.ones(5, 3), torch.ones(1)
    scatter, gather = flux.GemmRS(group, 1, 6, 5, FP32), flux.AGKernel(group, 1, 8, 5, 3, FP32)
    fp8_scatter = flux.GemmRS(group, 1, 6, 5, E4M3, FP32) if is_last() else scatter
    int8_gather = flux.AGKernel(group, 1, 8, 5, 3, torch.int8, FP32) if is_last() else gather
    fp8, int8 = ({"input": x.to(dtype), "weight": weight.to(dtype)} for dtype in (E4M3, torch.int8))
    cases = [
        (fp8_scatter.forward, fp8 | {"bias": torch.ones(1, 5)}, "of FP8 takes none"),
        (fp8_scatter.forward, fp8 | {"input_scale": torch.ones(4)}, r"input_scale has shape \[4\].*one element"),
        (int8_gather.forward, int8 | {"input_scale": torch.ones(8)}, r"input_scale has shape \[8\].*\[4, 1\]"),
        (int8_gather.forward, int8 | {"bias": torch.ones(8, 5)}, r"bias has shape \[8, 5\].*\[1, 5\]"),
        (scatter.forward, {"input": torch.ones(8, 3)}, "max_m=6"),
        (scatter.forward, {"input": torch.ones(5, 3)}, "5 rows, which 2 ranks cannot share"),
        (scatter.forward, {"input": torch.ones(1, 4, 3)}, "pass a matrix"),
        (scatter.forward, {"input": x.to(torch.int8)}, "input has dtype int8"),
        (scatter.forward, {"weight": weight.T}, "transpose_weight=False"),
        (scatter.forward, {"bias": torch.ones(5)}, r"bias has shape \[5\].*\[4, 5\]"),
        (scatter.forward, {"input_scale": scale}, "input_scale"),
        (scatter.profiling, {"weight_scale": scale}, "weight_scale"),
        (scatter.profiling, {"prof_ctx": "name"}, "prof_ctx has type str"),
        (gather.forward, {"input": torch.ones(5, 3)}, "full_m=8"),
        (gather.forward, {"input": torch.ones(4, 2), "weight": torch.ones(5, 2)}, "k_dim=3"),
        (gather.forward, {"bias": torch.ones(4, 5)}, r"bias has shape \[4, 5\].*\[8, 5\]"),
        (gather.forward, {"output": torch.ones(8, 5, dtype=FP16)}, "output has dtype float16"),
        (gather.forward, {"gathered_input": x}, r"gathered_input has shape \[4, 3\]"),
        (gather.forward, {"gathered_input": x[0].expand(8, 3)}, "gathered_input overlaps itself"),
        (gather.profiling, {"output_scale": scale}, "output_scale"),
    ]
    for method, changes, text in cases:
        with pytest.raises((TypeError, ValueError) if is_last() else RuntimeError, match=text):
            method(**{"input": x, "weight": weight} | (changes if is_last() else {}))
    rows = 6 if is_last() else 4
    with pytest.raises(RuntimeError, match="M and N is 4 and 5 on rank 0 but 6 and 5 on rank 1"):
        scatter.forward(torch.ones(rows, 3), weight, torch.ones(rows, 5))
    assert scatter.forward(x, weight).eq(3 * RANKS).all()

    with pytest.raises(TypeError, match=r"input_dtype=torch\.float64"):
        flux.GemmRS(group, 1, 6, 5, torch.float64, BF16)
    with pytest.raises(TypeError, match=r"output_dtype=torch\.float8_e4m3fn is not supported"):
        flux.GemmRS(group, 1, 6, 5, E4M3)
    with pytest.raises(TypeError, match="max_m=None is not an integer"):
        flux.GemmRS(group, 1, None, 5, FP32)
    with pytest.raises(ValueError, match="k_dim=-3 is not positive"):
        flux.AGKernel(group, 1, 8, 5, -3, FP32)
    with pytest.raises(ValueError, match="nnodes=3"):
        flux.AGKernel(group, 3, 8, 5, 3, FP32)


def test_one_rank_s_wrong_call_raises_on_all_and_leaves_the_group_usable(world):
    world.run(wrong_calls)


# Profiling


def timed_as(seconds):
    """The routes that it leaves out take 1 ms."""
    return mock.patch.object(tuning.RouteRace, "_seconds", lambda self, route, repeats: seconds.get(route, 1e-3))


def check_profiling(group, size, dtype, device):
    """Returns the context, which has a record of each op."""
    context = flux.ProfilingContext("tuning")
    for check in (check_gemm_rs, check_ag_kernel):
        check(group, size, dtype, device, True, call="profiling", prof_ctx=context)
        record = context.get_latest_record()
        assert probes.last_route(group) == record.tuning.choice
        flux.load_tuning_record(record)
        check(group, size, dtype, device, True)
        assert probes.last_route(group) == record.tuning.choice
    return context


@contextlib.contextmanager
def untuned_group(folder):
    with cache_of_its_own(folder), fusing_group() as both:
        yield both


def profiled(folder):
    best = fused_with(TILES[1])
    with untuned_group(folder) as (group, _), timed_as({best: 0.25e-3, pipelined(4): 0.5e-3, WHOLE: 2e-3}):
        context = check_profiling(group, SMALL, FP16, "cpu")
        assert probes.last_route(group) == best
        reports = context.get_all_prof_results()

        check_gemm_rs(group, SMALL, FP16, "cpu", True, FIRST_RANK, call="profiling", prof_ctx=context)
        assert context.get_all_prof_results() == reports[::-1] and context.get_latest_prof_result() == reports[0]
        check_ag_kernel(group, SMALL, FP16, "cpu", False, True, call="profiling")
        assert probes.last_route(group) == best and len(context.get_all_records()) == 2
    return reports, context.get_code()


def test_profiling_takes_effect_and_reports_in_a_form_that_shape_files_accept(world, tmp_path):
    (reports, code), on_last_rank = world.run(profiled, tmp_path)
    assert on_last_rank == (reports, code)
    assert reports[0].splitlines() == [
        "GemmMeta(dtype=GemmDTypeConfig(a=FP16,b=FP16,c=Void,d=FP16,acc=FP32),arch=cpu,comm_op=ReduceScatter,"
        "gemm_layout=RRR,comm_spec=ReduceScatterMeta(fuse_reduction=1,comm_kind=IntraNode))",
        "RuntimeConfig(m=12,n=24,k=16,comm_spec=ReduceScatterRuntimeConfig(world_size=2,nnodes=1))",
        " * TopK=1 (0.25 ms): fused with 128x128x64 tiles  <- chosen",
        " * TopK=2 (0.5 ms): pipelined in 4 chunks",
        " * TopK=3 (1 ms): pipelined in 2 chunks",
        " * TopK=4 (1 ms): pipelined in 8 chunks",
        " * TopK=5 (1 ms): fused with 128x256x64 tiles",
    ]
    assert reports[1].splitlines()[-1] in code and all(line.startswith("//") for line in code.splitlines())
    (log := tmp_path / "tuning.prof.log").write_text("\n".join(reports))
    assert [(shape.collective, shape.m, shape.n, shape.k, shape.world_size) for shape in read_shapes(log)] == [
        (collective, *SMALL, RANKS) for collective in ("reduce_scatter", "all_gather")
    ]


def profiled_without_a_gain(folder, error):
    with untuned_group(folder) as (group, stand_in), timed_as({WHOLE: 1.01e-3}):
        stand_in.error = error
        return check_profiling(group, SMALL, FP16, "cpu").get_latest_prof_result()


def test_a_report_shows_the_choice_whatever_its_place_and_ranks_no_wrong_route(world, tmp_path):
    assert world.run(profiled_without_a_gain, tmp_path, 0.0)[0].endswith(" * TopK=6 (1.01 ms): whole  <- chosen")
    report = world.run(profiled_without_a_gain, tmp_path, 9.0)[0]
    assert not re.search("TopK.*fused", report) and " - fused with 128x256x64 tiles: its result differs" in report


def profiled_on_a_gpu(folder):
    torch.cuda.set_device(0)
    with cache_of_its_own(folder), mock.patch.multiple(tuning, _ROUNDS=1, _PIPELINES=((2, 16),), _FUSED_TILES=1):
        return check_profiling(dist.group.WORLD, (512, 12288, 6144 // 8), BF16, "cuda").get_all_prof_results()


@pytest.mark.gpu
def test_profiling_a_point_of_flux_s_tuner_on_a_gpu(world_on_hopper, tmp_path):
    for report in world_on_hopper.run(profiled_on_a_gpu, tmp_path, seconds=240)[0]:
        assert "arch=Sm90" in report and re.search("TopK.*fused", report), report


def test_misuse_of_the_bags_and_the_context_is_named():
    with pytest.raises(AttributeError, match="use_1d_rings"):
        flux.ReduceScatterOption().use_1d_rings = True
    with pytest.raises(RuntimeError, match="'empty' has no record"):
        flux.ProfilingContext("empty").get_latest_prof_result()
    with pytest.raises(TypeError, match="get_latest_record"):
        flux.load_tuning_record("a report")
