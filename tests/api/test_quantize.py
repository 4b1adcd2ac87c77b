"""`tw.quantize` against a reference that rounds by searching all 8-bit values in float64."""

import pytest
import torch
from quantize_reference import TINY, assert_same, bits, grid_of, on_kernels_and_torch, reference, uneven
from quantized import E4M3, E5M2, INT8
from targets import BF16, FP16, FP32, short_name
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

import tilewright as tw
from tilewright.runtime import direct

SCALINGS = ["tensor", "row", (1, 128), (128, 128)]
FORMATS = [*((scaling, E4M3) for scaling in SCALINGS), ("row", E5M2), ("row", INT8)]

pytestmark = pytest.mark.usefixtures("poisoned_memory")
on_kernels = pytest.mark.parametrize(
    "target", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


def scale_shape(shape, scaling):
    *leading, k = shape
    if scaling == (128, 128):
        leading[-1] = -(-leading[-1] // 128)
    return () if scaling == "tensor" else (*leading, 1 if scaling == "row" else -(-k // 128))


def check(target, x, scaling, dtype=E4M3, **options):
    values, scale = outputs = tw.quantize(x, scaling, dtype, backend=target.backend, **options)
    assert (values.dtype, values.shape, scale.shape) == (dtype, x.shape, scale_shape(x.shape, scaling))
    assert values.is_contiguous() and scale.is_contiguous() and values.device == scale.device == x.device
    assert_same((values.cpu().double(), scale.cpu().flatten()), reference(x, scaling, dtype))
    assert_same(bits(outputs), bits(tw.quantize(x, scaling, dtype, backend="torch")))  # signs of zeros and NaN too
    return outputs


LAYOUTS = {
    "whole blocks": lambda make: make(2, 130, 256),
    "partial blocks": lambda make: make(2, 133, 176)[:, :130, :144],
    "transposed": lambda make: make(2, 144, 136).mT,
    "unaligned": lambda make: make(3, 2, 5, 263)[..., 1::2].transpose(0, 1),
}


@on_kernels_and_torch
@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(target, layout, scaling):
    check(target, LAYOUTS[layout](lambda *shape: uneven(target, *shape)), scaling)


@on_kernels_and_torch
@pytest.mark.parametrize(
    ("shape", "scaling"),
    [((272,), (1, 128)), ((272,), "row"), ((2, 16384), "row"), ((2, 16400), "row"), ((3, 1, 144), (128, 128))],
    ids=short_name,
)
def test_vectors_and_long_rows(target, shape, scaling):
    x = uneven(target, *shape)
    x.view(-1)[-1] = -1e5
    check(target, x, scaling)


@on_kernels_and_torch
def test_fp16_and_expanded_rows(target):
    check(target, uneven(target, 1, 144, dtype=FP16).expand(3, 144), "row")


@on_kernels_and_torch
@pytest.mark.parametrize("dtype", [E4M3, E5M2, INT8], ids=short_name)
def test_ties_and_their_neighbours_round_to_nearest_even(target, dtype):
    grid = grid_of(dtype).float()
    ties = (grid[1:] + grid[:-1]) / 2
    row = torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])
    row = torch.nn.functional.pad(row, (0, 512 - len(row)))
    _, scale = check(target, torch.stack([row, -row, row * 2**-126, row * 3]).to(target.device), "row", dtype)
    assert scale.flatten().tolist() == [1, 1, TINY, 3]


@on_kernels_and_torch
@pytest.mark.parametrize(("scaling", "dtype"), FORMATS, ids=short_name)
def test_zeros_and_extremes_stay_finite(target, scaling, dtype):
    for size in (0, 1e-39, 1e-37, 3e38):
        x = (torch.rand(2, 256, device=target.device) * 2 - 1).mul(size).to(BF16)
        values, scale = check(target, x, scaling, dtype)
        assert values.float().isfinite().all() and scale.isfinite().all() and (scale >= TINY).all()


@on_kernels_and_torch
@pytest.mark.parametrize(("scaling", "dtype"), FORMATS, ids=short_name)
def test_what_is_not_finite_makes_its_own_scale_nan(target, scaling, dtype):
    for value in (torch.inf, -torch.inf, torch.nan, -torch.nan):
        x = target.randn(2, 2, 256)
        x[1, 0, 131] = value
        assert check(target, x, scaling, dtype)[1].isnan().sum() == 1


@on_kernels_and_torch
@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (0, 3, 256)], ids=short_name)
def test_empty(target, shape, scaling):
    values, scale = tw.quantize(target.randn(*shape), scaling, backend=target.backend)
    assert (values.shape, scale.shape) == (shape, scale_shape(shape, scaling))
    assert scale.eq(TINY).all()


@on_kernels
@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
def test_a_budget_limits_the_ctas(target, scaling, monkeypatch):
    grids, launch = [], direct.launch
    monkeypatch.setattr(direct, "launch", lambda *call: (grids.append(call[1]), launch(*call)))
    x = uneven(target, 2, 130, 256)
    check(target, x, scaling, sms=3)
    assert set(grids) == {3}
    with tw.sm_budget(2):
        tw.quantize(x, scaling, sms=3, backend=target.backend)
    assert grids[-1] == 2


@on_kernels
@pytest.mark.parametrize("at", [0, 3 * 8192, -1])
def test_a_tensors_peak_is_found_in_any_tile_of_a_share(target, at, monkeypatch):
    monkeypatch.setattr("tilewright.lowering.quantize.PEAKS", 2)
    x = target.randn(5 * 8192 + 16)
    x[at] = -56
    assert check(target, x, "tensor")[1] == 0.125


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
@pytest.mark.much_memory
def test_offsets_beyond_32_bits(scaling):
    x = torch.randn(128, 8192, dtype=BF16, device="cuda")
    tall = x.repeat(2**11 + 1, 1)
    (values, scale), expected = tw.quantize(tall, scaling), tw.quantize(x, scaling, backend="torch")
    assert_same(bits((values[-128:], scale[-len(expected[1]) :] if scale.dim() else scale)), bits(expected))
    del tall, values
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
def test_a_graph_follows_its_input(scaling):
    x, graph = torch.randn(1024, 7168, dtype=BF16, device="cuda").mul_(9), torch.cuda.CUDAGraph()
    tw.quantize(x, scaling)
    with torch.cuda.graph(graph):
        outputs = tw.quantize(x, scaling)
    for _ in range(2):
        graph.replay()
        assert_same(bits(outputs), bits(tw.quantize(x.cpu(), scaling)))
        x.normal_()


@pytest.mark.newest
def test_one_compiled_graph_serves_every_shape():
    torch.compiler.reset()

    def each_way(x):
        return [tw.quantize(x, scaling) for scaling in SCALINGS]

    compiled = torch.compile(each_way, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in (((200, 300), "default"), ((400, 513), "fail_on_recompile")):
        x = torch.randn(shape)
        with torch.compiler.set_stance(stance):
            assert_same(list(map(bits, compiled(x))), list(map(bits, each_way(x))))


@pytest.mark.parametrize("scaling", SCALINGS, ids=short_name)
def test_fake_tensors(scaling):
    with FakeTensorMode():
        values, scale = tw.quantize(torch.empty(2, 300, 130).mT, scaling, E5M2)
    assert (values.dtype, values.stride(), scale.dtype) == (E5M2, (39000, 300, 1), FP32)
    assert scale.shape == scale_shape((2, 130, 300), scaling)


def test_a_gradient_is_refused():
    x = torch.randn(2, 8, requires_grad=True)
    with pytest.raises(ValueError, match=r"x needs a gradient.*x\.detach\(\)"):
        tw.quantize(x, "row")
    with forward_ad.dual_level(), pytest.raises(ValueError, match="x needs a gradient"):
        tw.quantize(forward_ad.make_dual(x.detach(), x.detach()), "row")
    with torch.no_grad():
        assert not any(output.requires_grad for output in tw.quantize(x, "row"))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x has type list; pass a torch.Tensor"),
        ({"x": torch.ones(2, 8).double()}, TypeError, "x has dtype float64; use one of"),
        ({"x": torch.ones(())}, ValueError, r"x has shape \[\]; pass a vector"),
        ({"x": torch.ones(8), "scaling": (128, 128)}, ValueError, r"x has shape \[8\].*pass x\[None\]"),
        ({"scaling": "column"}, ValueError, "scaling='column' is unknown; use 'tensor', 'row'"),
        ({"scaling": (128, 1)}, ValueError, r"scaling=\(128, 1\) is unknown; use"),
        ({"scaling": 128}, TypeError, "scaling=128 is neither a name nor a pair of ints; use"),
        ({"dtype": BF16}, TypeError, "dtype=torch.bfloat16 is not supported; use one of"),
        ({"dtype": INT8, "scaling": [1, 128]}, ValueError, r"int8 has no blocks, and scaling=\[1, 128\]; use"),
        ({"sms": -1}, ValueError, "sms=-1"),
        ({"backend": "cuda"}, ValueError, "backend='cuda' is unknown; use one of"),
    ],
)
def test_wrong_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        tw.quantize(**{"x": torch.ones(2, 8), "scaling": "row"} | changes)
