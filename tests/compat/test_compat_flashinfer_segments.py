"""FlashInfer's `SegmentGEMMWrapper`."""

import itertools

import pytest
import torch
from processes import run_python
from quantized import E5M2, quantized
from targets import BF16, FP16, on_cpu_targets, short_name

import tilewright as tw
import tilewright.compat.flashinfer as flashinfer

pytestmark = pytest.mark.newest

BACKENDS = {"torch": "auto", "triton": "sm80", "hopper": "sm90"}
LENGTHS = [5, 0, 9]
# FlashInfer's own grid.
BATCHES = [batch for batch in itertools.product((1, 77, 199), (3, 10, 99)) if batch[0] * batch[1] <= 8192]
WIDTHS = (128, 1024, 4096)
NUM_CTAS = (0, 4, 16, 64)
INDEXED_WEIGHTS = 1024


def wrapper_for(backend="torch"):
    return flashinfer.gemm.SegmentGEMMWrapper(torch.empty(0, dtype=torch.int8), backend=BACKENDS[backend])


def operands(target, rows, count, d_in, d_out, column_major=True, dtype=FP16):
    weights = target.randn(count, *((d_out, d_in) if column_major else (d_in, d_out)), dtype=dtype)
    return target.randn(rows, d_in, dtype=dtype), weights.mul_(d_in**-0.5)


def expected_of(x, weights, lengths, indices=None, column_major=True):
    weights = weights.mT if column_major else weights
    expected, start = x.new_zeros(len(x), weights.shape[2], dtype=torch.float64), 0
    for length, index in zip(lengths, indices or itertools.count(), strict=False):
        expected[start : start + length] = x[start : start + length].double() @ weights[index].double()
        start += length
    return expected


def assert_near(result, expected, case=""):
    tolerance = torch.finfo(result.dtype).eps
    torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=1e-3, msg=lambda text: f"{case} {text}")


@on_cpu_targets
def test_fp8_gives_bf16(target):
    x, weights = (quantized(target, *shape, dtype=E5M2).values for shape in ((16, 32), (3, 8, 32)))
    result = wrapper_for(target.backend).run(x, weights, 3, True, seg_lens=torch.tensor(LENGTHS))
    assert result.dtype == BF16
    assert_near(result, expected_of(x, weights, LENGTHS))


def check_grid(target, batches, d_in, d_out, column_major, indexed_weights, limits):
    """Equal segments, with their lengths on the CPU and their indices beside `x`, as FlashInfer's tests have them."""
    wrapper, most_rows = wrapper_for(target.backend), max(segments * rows for segments, rows in batches)
    count = indexed_weights or max(segments for segments, _ in batches)
    all_x, all_weights = operands(target, most_rows, count, d_in, d_out, column_major)
    for segments, rows in batches:
        x, weights = all_x[: segments * rows], all_weights if indexed_weights else all_weights[:segments]
        indices = [(count - 1 - 5 * segment) % count for segment in range(segments)] if indexed_weights else None
        expected = expected_of(x, weights, [rows] * segments, indices, column_major)
        for num_ctas in limits:
            wrapper.plan(num_ctas)
            result = wrapper.run(
                x,
                weights,
                segments,
                weight_column_major=column_major,
                seg_lens=torch.full((segments,), rows),
                weight_indices=indices and target.integers(indices, torch.int64),
            )
            assert result.dtype == FP16
            assert_near(result, expected, f"{segments} × {rows} rows, {d_in} to {d_out}, num_ctas={num_ctas}:")


@on_cpu_targets
@pytest.mark.parametrize(("column_major", "indexed_weights"), [(False, 0), (True, 0), (False, 2), (True, 7)])
def test_a_small_grid(target, column_major, indexed_weights):
    check_grid(target, [(1, 10), (3, 3)], 40, 24, column_major, indexed_weights, (0, 4))


def test_flashinfer_s_sizes_and_limits(gpu_target):
    """Every layout is two dozen more kernels, so each backend takes one. Large weights are fewer, and repeat."""
    for d_in, d_out in itertools.product(WIDTHS, WIDTHS):
        count = min(INDEXED_WEIGHTS, 3 * 2**30 // (d_in * d_out * FP16.itemsize))
        check_grid(gpu_target, BATCHES, d_in, d_out, gpu_target.backend == "hopper", count, NUM_CTAS)
        torch.cuda.empty_cache()


def test_flashinfer_s_layouts_with_and_without_indices(gpu_target):
    for column_major, indexed_weights in itertools.product((False, True), (0, INDEXED_WEIGHTS)):
        check_grid(gpu_target, [(199, 10)], 1024, 1024, column_major, indexed_weights, [16])


@pytest.mark.parametrize(
    ("indexed_weights", "d_in"), [(0, 4096), (INDEXED_WEIGHTS, 1024), (INDEXED_WEIGHTS, 4096)], ids=str
)
@pytest.mark.much_memory
def test_flashinfer_s_largest_weights(gpu_target, indexed_weights, d_in):
    needed = (indexed_weights or 199) * d_in * 4096 * FP16.itemsize
    if needed > torch.cuda.mem_get_info()[0] / 4:
        pytest.skip(f"{needed / 2**30:.0f} GiB of weights would crowd the card's other users")
    check_grid(gpu_target, [(199, 10)], d_in, 4096, gpu_target.backend == "hopper", indexed_weights, [0])


def test_the_plan_and_the_backend_reach_the_kernel(kernel_target):
    x, weights = operands(kernel_target, 150, 3, 136, 24)
    lengths, wrapper = [70, 50, 30], wrapper_for(kernel_target.backend)
    expected = expected_of(x, weights, lengths)
    product = "hopper_gemm" if kernel_target.backend == "hopper" else "portable_gemm"
    for num_ctas, ctas in (((2, 1, 2), 4), (3, 3)):
        wrapper.plan(num_ctas)
        with tw.trace() as trace:
            assert_near(wrapper.run(x, weights, 3, True, seg_lens=torch.tensor(lengths)), expected)
        assert [kernel.ctas for kernel in trace.kernels if kernel.name == product] == [ctas]
        assert max(kernel.ctas for kernel in trace.kernels) == ctas
        assert ("reduce_splits" in [kernel.name for kernel in trace.kernels]) == isinstance(num_ctas, tuple)


def test_seg_indptr_overrides_seg_lens_and_spare_rows_become_zero(target):
    x, weights = operands(target, 17, 3, 40, 24)
    out, indptr = target.nans(17, 24, dtype=FP16), target.integers([0, 5, 5, 14], torch.int64)
    assert wrapper_for(target.backend).forward(x, weights, 3, True, out, torch.tensor([1, 1, 1]), indptr) is out
    assert_near(out, expected_of(x, weights, LENGTHS))


@pytest.mark.parametrize(("dtype", "length"), [(BF16, 257), (FP16, 2049)], ids=short_name)
def test_lengths_that_the_dtype_cannot_hold_are_not_rounded(dtype, length):
    x, weights = torch.ones(length + 1, 1, dtype=dtype), torch.tensor([[[2]], [[3]]], dtype=dtype)
    result = wrapper_for().run(x, weights, 2, False, seg_lens=torch.tensor([length, 1]))
    assert result.flatten().tolist() == [2] * length + [3]


def test_entries_past_batch_size_are_ignored():
    x, weights, run = torch.randn(14, 8), torch.randn(6, 4, 8), wrapper_for().run
    by_lengths = run(x, weights, 3, True, seg_lens=torch.tensor([*LENGTHS, 99]))
    assert_near(by_lengths, expected_of(x, weights, LENGTHS))
    indptr, indices = torch.tensor([0, 5, 5, 14, -1]), [5, 0, 5, 1]
    by_ends = run(x, weights, 3, True, seg_indptr=indptr, weight_indices=torch.tensor(indices))
    assert_near(by_ends, expected_of(x, weights, LENGTHS, indices))
    assert not run(x, weights, 0, True, seg_indptr=indptr).any()


def test_neither_autograd_nor_autocast_sees_it():
    x, weights, lengths = torch.randn(14, 8), torch.nn.Parameter(torch.randn(3, 4, 8)), torch.tensor(LENGTHS)
    for out in (None, torch.empty(14, 4)):
        with torch.autocast("cpu"):
            result = wrapper_for().run(x, weights, 3, True, out, lengths)
        assert (result.dtype, result.requires_grad) == (torch.float32, False)
        assert_near(result, expected_of(x, weights.detach(), LENGTHS))


def test_a_planned_wrapper_compiles_into_one_graph():
    x, weights, wrapper = torch.randn(14, 8), torch.randn(3, 4, 8), wrapper_for()
    wrapper.plan(4)
    wrapper.reset_workspace_buffer(torch.empty(0), torch.empty(0))
    run = torch.compile(wrapper.run, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_near(run(x, weights, 3, True, seg_indptr=torch.tensor([0, 5, 5, 14])), expected_of(x, weights, LENGTHS))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("indices", [None, [2, 0]])
def test_the_first_segment_starts_where_seg_indptr_says(target, indices, compiled):
    (x, weights), run = operands(target, 17, 3, 40, 24), wrapper_for(target.backend).run
    torch.compiler.reset()
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    indptr, chosen = target.integers([4, 8, 15], torch.int64), indices and target.integers(indices, torch.int32)
    result = run(x, weights, 2, True, seg_indptr=indptr, weight_indices=chosen)
    assert not result[:4].any()
    assert_near(result[4:], expected_of(x[4:], weights, [4, 7], indices))


@pytest.mark.parametrize("bounds", [{"seg_lens": [5, 10]}, {"seg_lens": [-1, 3]}, {"seg_indptr": [4, 2, 8]}], ids=str)
def test_compiling_keeps_the_checks_of_the_segments(bounds):
    torch.compiler.reset()
    run = torch.compile(wrapper_for().run, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="group"):
        run(torch.ones(14, 8), torch.ones(2, 4, 8), 2, True, **{name: torch.tensor(bounds[name]) for name in bounds})


def test_a_graph_replays_with_new_segments_and_no_host_sync(gpu_target):
    x, weights = operands(gpu_target, 30, 3, 128, 128)
    wrapper, indptr = wrapper_for(gpu_target.backend), gpu_target.integers([0, 10, 20, 30], torch.int64)
    wrapper.plan(16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a sync would end the capture
        result = wrapper.run(x, weights, 3, True, seg_indptr=indptr)
    indptr.copy_(torch.tensor([0, 5, 5, 14]))
    graph.replay()
    assert_near(result, expected_of(x, weights, LENGTHS))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"seg_lens": None}, ValueError, "seg_lens and seg_indptr are both None"),
        ({"seg_lens": torch.tensor([5, 9])}, ValueError, r"seg_lens has shape \[2\]; pass 3 entries"),
        ({"seg_lens": LENGTHS}, TypeError, "seg_lens has type list"),
        ({"seg_lens": torch.tensor([5, 1, 9])}, ValueError, "ends group 2 at 15"),
        ({"seg_indptr": torch.tensor([5, 5, 14])}, ValueError, r"seg_indptr has shape \[3\]; pass 4 entries"),
        ({"seg_indptr": torch.tensor([-2, 5, 5, 14])}, ValueError, r"\[0\]=-2"),
        ({"weight_indices": torch.tensor([0])}, ValueError, r"weight_indices has shape \[1\]"),
        ({"weights": torch.ones(2, 4, 8)}, ValueError, r"weights has shape \[2, 4, 8\]; pass 3 entries"),
        ({"weights": torch.ones(4, 8)}, ValueError, "weights has shape .* 3 dimensions"),
        ({"weights": torch.ones(3, 4, 8).half()}, TypeError, "x has dtype float32 and weights has float16"),
        ({"x": torch.ones(14, 8).to(torch.int8)}, TypeError, "x has dtype int8; use one of"),
        ({"batch_size": -1}, ValueError, "batch_size=-1 is negative"),
        ({"batch_size": 3.0}, TypeError, r"batch_size=3\.0 is not an integer"),
        ({"out": torch.ones(14, 8)}, ValueError, r"out has shape \[14, 8\]"),
    ],
)
def test_a_wrong_argument_is_named_before_out_is_written(change, error, message):
    arguments = {"x": torch.ones(14, 8), "weights": torch.ones(3, 4, 8), "batch_size": 3, "out": torch.ones(14, 4)}
    arguments |= {"weight_column_major": True, "seg_lens": torch.tensor(LENGTHS), **change}
    with pytest.raises(error, match=message):
        wrapper_for().run(**arguments)
    assert arguments["out"].eq(1).all()


@pytest.mark.parametrize(
    ("num_ctas", "error", "message"),
    [
        (-1, ValueError, "num_ctas=-1 is negative"),
        (4.0, TypeError, r"num_ctas=4\.0 is not an integer"),
        ((2, 2), ValueError, r"num_ctas=\(2, 2\) is not three counts"),
        ((2, 0, 1), ValueError, "n=0 is not positive"),
    ],
)
def test_a_wrong_plan_is_named(num_ctas, error, message):
    with pytest.raises(error, match=message):
        wrapper_for().plan(num_ctas)


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match="backend='sm100' is unknown; use one of auto, sm80, sm90"):
        flashinfer.SegmentGEMMWrapper(torch.empty(0), "sm100")


def test_one_import_gives_all_of_flashinfer_s_paths_and_loads_no_compiler():
    loaded = run_python(
        "import sys, torch\n"
        "by_torch = set(sys.modules)\n"
        "import tilewright.compat.flashinfer as flashinfer\n"
        "assert flashinfer.gemm.SegmentGEMMWrapper is flashinfer.SegmentGEMMWrapper\n"
        "flashinfer.triton.sm_constraint_gemm.gemm_persistent, flashinfer.green_ctx.split_device_green_ctx\n"
        "print(*set(sys.modules) - by_torch)"
    )
    assert not {"triton", "cuda.bindings", "torch._dynamo"} & set(loaded)
