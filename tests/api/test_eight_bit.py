"""FP8 and int8 products, against float64 products of the dequantised operands."""

from dataclasses import replace

import pytest
import torch
from quantized import BLOCKS, E4M3, E5M2, INT8, Quantized, joined_along_k, operands, quantized
from targets import BF16, FP32, on_cpu_targets, short_name, under_schedules

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.planning import planner

ROWS = ("row", "row")
FORMULA = ("bias", "activation", "c", "alpha", "beta", "sizes", "weight_indices")
SIZES = [70, 0, 3, 140]


def formula(options):
    return {name: options[name] for name in FORMULA if name in options}


def check(target, a, b, **options):
    result = target.matmul(a.values, b.values, scale_a=a.scale, scale_b=b.scale, **options)
    assert_accurate(result, a.meant, b.meant, **formula(options))
    return result


def check_grouped(target, a, b, **options):
    result = target.grouped_matmul(a.values, b.values, scale_a=a.scale, scale_b=b.scale, **options)
    assert_grouped_accurate(result, a.meant, b.meant, **formula(options))
    return result


@pytest.mark.parametrize(
    "scalings",
    [(None, None), ("tensor", "tensor"), ROWS, BLOCKS, ("1x128", "1x128"), ("128x128", "1x128"), ("row", "128x128")],
    ids=short_name,
)
def test_every_scaling_with_partial_last_blocks(target, scalings):
    assert check(target, *operands(target, 130, 192, 576, scalings)).dtype == BF16


@pytest.mark.parametrize("dtypes", [(E5M2, E5M2), (E5M2, E4M3)], ids=short_name)
def test_both_kinds_of_fp8(target, dtypes):
    check(target, *operands(target, 20, 64, 272, ROWS, dtypes), out_dtype=FP32)


@pytest.mark.parametrize(
    ("scalings", "options"),
    [
        (ROWS, {}),
        (ROWS, {"fast_accum": True}),
        (BLOCKS, {}),
        (("1x128", "1x128"), {}),
        (BLOCKS, {"activation": "swiglu"}),
    ],
    ids=["row", "fast", "blocks", "columns", "gated"],
)
@pytest.mark.parametrize("kernel_target", ["simulator", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
def test_every_hopper_kernel_gives_the_same_bits(kernel_target, scalings, options):
    a, b = operands(kernel_target, 140, 512, 400, scalings)
    plan = tw.explain(a.values, b.values, scale_a=a.scale, scale_b=b.scale, backend="hopper", **options)
    results = []
    for shape in planner.menu("hopper", plan.problem, plan.device, batch_invariant=False):
        kernel = {name: getattr(shape, name) for name in ("tile", "warps", "stages", "swapped")}
        pinned = replace(plan, **kernel, schedule="stream_k", ctas=3)
        results.append(check(kernel_target, a, b, schedule=pinned, **options))
    assert len(results) > 4
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("schedule", ["split_k", "stream_k", "dynamic", tw.Grid(1, 2, 2)], ids=str)
@pytest.mark.parametrize(("dtype", "scalings"), [(E4M3, ROWS), (E4M3, BLOCKS), (INT8, (None, None))], ids=short_name)
def test_schedules_under_a_budget(kernel_target, schedule, dtype, scalings):
    a, b = operands(kernel_target, 20, 136, 1168, scalings, (dtype, dtype))
    options = {"schedule": schedule, "sms": 7, "backend": kernel_target.backend}
    plan = tw.explain(a.values, b.values, scale_a=a.scale, scale_b=b.scale, **options)
    assert plan.schedule == (schedule if isinstance(schedule, str) else "grid")
    check(kernel_target, a, b, schedule=schedule, sms=7)


def test_int8_sums_are_exact_beyond_24_bits(target):
    a, b = (torch.full((24, 2064), -128, dtype=INT8, device=target.device) for _ in range(2))
    a[:, 0], b[:, 0] = 1, torch.arange(24)
    result = target.matmul(a, b.mT, schedule="split_k")
    assert result.dtype == torch.int32
    assert result.tolist() == [[2063 * 128 * 128 + column for column in range(24)]] * 24


@pytest.mark.parametrize("scalings", [(None, None), ROWS], ids=short_name)
def test_int8_with_a_float_result(target, scalings):
    a, b = operands(target, 130, 72, 272, scalings, (INT8, INT8))
    check(target, a, b, out_dtype=FP32, bias=target.randn(72), activation="relu")


@pytest.mark.parametrize(
    "kernel_target",
    ["simulator", *[pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "triton")]],
    indirect=True,
)
def test_sums_are_promoted_unless_fast_accum_opts_out(kernel_target):
    a, b = (torch.rand(16 * side, 8192, device=kernel_target.device).to(E4M3) for side in (4, 8))
    expected = a.double() @ b.double().mT
    errors = []
    for fast_accum in (False, True):
        result = kernel_target.matmul(a, b.mT, out_dtype=FP32, fast_accum=fast_accum, batch_invariant=True)
        assert_accurate(result, a, b.mT, fast_accum=fast_accum)
        errors.append((result / expected - 1).abs().max())
    assert errors[0] < 2**-7
    assert errors[1] > 8 * errors[0]


@pytest.mark.parametrize("scalings", [ROWS, BLOCKS], ids=short_name)
@pytest.mark.parametrize(
    "activation", ["gelu", "swiglu", tw.Gated(interleaved=True, limit=1.0)], ids=["gelu", "halves", "interleaved"]
)
def test_epilogues(target, scalings, activation):
    a, b = operands(target, 70, 320, 272, scalings)  # the ups begin inside a block
    bias, preact = target.randn(320), target.nans(70, 320)
    c = target.randn(70, 320 if activation == "gelu" else 160)
    check(target, a, b, bias=bias, activation=activation, c=c, alpha=0.5, beta=2.0, preact_out=preact)
    assert_accurate(preact, a.meant, b.meant, bias=bias, alpha=0.5)


@pytest.mark.parametrize("scalings", [ROWS, BLOCKS], ids=short_name)
def test_scales_with_any_strides(target, scalings):
    def strided(operand):
        spread = target.nans(*[3 * size + 1 for size in operand.scale.mT.shape], dtype=FP32)
        return operand._replace(scale=spread[1::3, 1::3].mT.copy_(operand.scale))

    check(target, *map(strided, operands(target, 40, 264, 272, scalings)))


@pytest.mark.parametrize("layout", ["a by column", "b by row", "odd sizes", "batch by row"])
def test_operands_that_the_hardware_cannot_read_are_repacked(kernel_target, layout):
    sizes = (37, 131, 261) if layout == "odd sizes" else (48, 144, 272)
    a, b = operands(kernel_target, *sizes, BLOCKS, batches=((2, 1), (3,)) if "batch" in layout else ((), ()))
    if layout == "a by column":
        a = a._replace(values=a.values.mT.contiguous().mT)
    elif "row" in layout:
        b = b._replace(values=b.values.contiguous())
    check(kernel_target, a, b)
    plan = tw.explain(a.values, b.values, scale_a=a.scale, scale_b=b.scale, backend=kernel_target.backend)
    assert plan.repack == {"a by column": ("a",), "odd sizes": ("a", "b")}.get(layout, ("b",))
    assert ("copied" if layout == "odd sizes" else "transposed") in str(plan)


@on_cpu_targets
@pytest.mark.parametrize("scalings", [("tensor", "tensor"), ROWS, ("128x128", "1x128")], ids=short_name)
@pytest.mark.parametrize(("m", "batches"), [(20, ((3,), ())), (1, ((3,), ())), (20, ((2, 1, 2), (2, 1)))], ids=str)
def test_batches(target, scalings, m, batches):
    check(target, *operands(target, m, 16, 144, scalings, batches=batches))


@on_cpu_targets
def test_vectors_and_empty_sizes(target):
    a, b = operands(target, 1, 1, 144, BLOCKS)
    result = target.matmul(a.values[0], b.values[:, 0], scale_a=a.scale, scale_b=b.scale)
    assert_accurate(result, a.meant[0], b.meant[:, 0])
    for sizes in ((0, 16, 144), (4, 16, 0)):
        check(target, *operands(target, *sizes, BLOCKS), bias=target.randn(16))
    assert not check(target, *operands(target, 4, 16, 0, dtypes=(INT8, INT8))).any()


@pytest.mark.parametrize("scalings", [ROWS, BLOCKS], ids=short_name)
def test_one_prepared_call_serves_other_rows(target, scalings):
    for m in (30, 17, 32):
        check(target, *operands(target, m, 136, 272, scalings))


def test_nan_stays_in_its_row(target):
    a, b = operands(target, 30, 136, 272, BLOCKS)
    a.values[3, 200], a.scale[7, 0] = torch.nan, torch.nan
    result = target.matmul(a.values, b.values, scale_a=a.scale, scale_b=b.scale)
    assert result.isnan().sum(1).tolist() == [136 * (row in (3, 7)) for row in range(30)]


def test_batch_invariance(kernel_target):
    a = tw.quantize(torch.randn(150, 656), (1, 128))
    b = tw.quantize(torch.randn(136, 656), (128, 128))
    a, scale_a, b, scale_b = (each.to(kernel_target.device) for each in (*a, *b))
    results = [
        kernel_target.matmul(a[:m], b.mT, scale_a=scale_a[:m], scale_b=scale_b.mT, batch_invariant=True, sms=sms)
        for m, sms in ((1, None), (150, 3), (150, None))
    ]
    assert torch.equal(results[0], results[1][:1])
    assert torch.equal(results[1], results[2])


@under_schedules("auto", "stream_k", "split_k")
@pytest.mark.parametrize("scalings", [("tensor", "tensor"), ROWS, BLOCKS], ids=short_name)
def test_ragged_rows(target, scalings, schedule):
    a, b = operands(target, 230, 136, 272, scalings, batches=((), (3,)))
    if scalings[0] != "tensor":
        a.scale[210:] = torch.nan  # in a group with no weight, and in none
    groups = {"sizes": target.integers([70, 0, 140, 3]), "weight_indices": target.integers([2, 1, 0, 5])}
    check_grouped(target, a, b, **groups, schedule=schedule)


@pytest.mark.parametrize(("dtype", "scalings"), [(E4M3, BLOCKS), (INT8, ROWS)], ids=short_name)
def test_masked_slabs(target, dtype, scalings):
    a, b = operands(target, 150, 136, 272, scalings, (dtype, dtype), batches=((4,), (4,)))
    a.scale[2, 3:] = torch.nan
    check_grouped(target, a, b, sizes=target.integers(SIZES))


def test_ragged_columns(target):
    weights, tokens = quantized(target, 4, 136, 272, scaling="128x128"), quantized(target, 216, 272, scaling="1x128")
    check_grouped(target, weights, tokens.mT, sizes=SIZES)


@under_schedules("auto", "stream_k")
@pytest.mark.parametrize("order", ["along K", "across K"])
def test_blocks_restart_at_each_group_of_k(target, order, schedule):
    a, b = (joined_along_k([quantized(target, n, size, scaling="1x128") for size in SIZES]) for n in (80, 48))
    if order == "across K":
        a, b = (each._replace(values=each.values.mT.contiguous().mT) for each in (a, b))
    check_grouped(target, a, b.mT, sizes=target.integers(SIZES), schedule=schedule)


@pytest.mark.parametrize("dtype", [E4M3, INT8], ids=short_name)
def test_each_group_of_k_has_its_own_row_scales(target, dtype):
    def stacked(lines):
        pieces = [quantized(target, lines, size, scaling="row", dtype=dtype) for size in SIZES]
        pieces[1].scale.fill_(torch.nan)  # of an empty group
        return joined_along_k(pieces)._replace(scale=torch.stack([piece.scale for piece in pieces]))

    a, b = stacked(80), stacked(48).mT
    expected = check_grouped(target, a, b, sizes=target.integers(SIZES))
    flat = {"scale_a": a.scale.flatten(), "scale_b": b.scale.flatten()}
    assert torch.equal(target.grouped_matmul(a.values, b.values, sizes=target.integers(SIZES), **flat), expected)


def test_sizes_on_the_device_that_need_more_blocks_than_there_are_give_nan(kernel_target):
    a, b = operands(kernel_target, 80, 48, 256, ("1x128", "1x128"))
    bounds = kernel_target.integers([1, 1, 1, 200])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilewright.ops.group_bounds.values_to_check", lambda bounds: None)
        result = kernel_target.grouped_matmul(a.values, b.values, sizes=bounds, scale_a=a.scale, scale_b=b.scale)
    assert result.isnan().all()


@on_cpu_targets
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_lists(target, form):
    def apart(operand, pieces):
        return Quantized([piece.clone() for piece in pieces(operand.values)], operand.scale, pieces(operand.meant))

    if form == "rows":
        a, b = operands(target, 213, 136, 144, BLOCKS, batches=((), (4,)))
        a, b = apart(a, lambda whole: whole.split(SIZES)), apart(b._replace(values=b.values.contiguous()), torch.unbind)
    else:
        a, b = (joined_along_k([quantized(target, n, size, scaling="1x128") for size in SIZES]) for n in (80, 48))
        a, b = apart(a, lambda whole: whole.split(SIZES, 1)), apart(b.mT, lambda whole: whole.split(SIZES))
    check_grouped(target, a, b)


def test_a_plan_for_16_bits_is_refused_or_fitted(kernel_target):
    a, b = operands(kernel_target, 20, 64, 272, BLOCKS)
    plan = tw.explain(a.values, b.values, scale_a=a.scale, scale_b=b.scale, backend=kernel_target.backend)
    with pytest.raises(ValueError, match="needs a step of 128"):
        check(kernel_target, a, b, schedule=replace(plan, tile=plan.tile._replace(k=64)))
