"""Every form of grouped product, with the sizes that break other libraries."""

import itertools

import numpy as np
import pytest
import torch
from targets import BF16, FORMS, FP16, FP32, dimensions, on_cpu_targets, short_name

import tilewright as tw
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.ops import group_bounds

pytestmark = pytest.mark.usefixtures("poisoned_memory")

SIZES = [5, 0, 19, 9]
INT64 = torch.iinfo(torch.int64)


def operands(target, form, groups=4, extent=40, dtype=BF16):
    return target.grouped_operands(form, groups, *dimensions(form, extent), dtype)


def result_shape(form, groups=4, extent=40):
    return (*[groups] * (form in ("depth", "slabs")), *dimensions(form, extent)[:2])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", [(5, 0, 19, 9), (0, 0, 0, 0), (0, 40, 0, 0), (1, 1, 1, 1)], ids=short_name)
def test_forms(target, form, sizes):
    target.check_grouped(*operands(target, form), sizes=target.integers(sizes))


def test_without_sizes_slabs_are_a_batch(target):
    target.check_grouped(*operands(target, "slabs"))


def test_the_forms_are_those_of_torch():
    offs = torch.tensor([8, 8, 24, 40], dtype=torch.int32)
    for a_shape, b_shape in [((40, 16), (4, 16, 8)), ((8, 40), (40, 16)), ((4, 8, 16), (16, 40))]:
        a, b = torch.randn(a_shape), torch.randn(b_shape)
        torch.testing.assert_close(tw.grouped_matmul(a, b, offs), torch._grouped_mm(a, b, offs))


@on_cpu_targets
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=short_name)
def test_dtypes(target, form, dtype):
    target.check_grouped(*operands(target, form, dtype=dtype), sizes=SIZES)


def test_every_spelling_of_the_sizes_gives_the_same_bits(target):
    a, b = operands(target, "rows")
    expected = target.check_grouped(a, b, sizes=target.integers(SIZES))
    spellings = [list, tuple, np.array, torch.tensor, lambda values: [np.int32(value) for value in values]]
    spellings += [target.integers, lambda values: target.integers(values, torch.int64).repeat_interleave(3)[::3]]
    for spell in spellings:
        assert torch.equal(target.grouped_matmul(a, b, sizes=spell(SIZES)), expected)
        assert torch.equal(target.grouped_matmul(a, b, spell(list(itertools.accumulate(SIZES)))), expected)


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 257), (FP16, 2049)], ids=short_name)
def test_sizes_that_the_operands_dtype_cannot_hold_are_exact(target, dtype, size):
    a, b = target.grouped_operands("rows", 2, size + 3, 8, 16, dtype)
    target.check_grouped(a, b, sizes=torch.tensor([size, 2]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("groups", "m", "n", "k"), [(4, 224, 256, 0), (3, 0, 8, 8), (3, 8, 0, 8), (0, 8, 8, 8)])
def test_nothing_to_multiply(target, form, groups, m, n, k):
    a, b = target.grouped_operands(form, groups, m, n, k)
    assert not target.check_grouped(a, b, sizes=target.integers([0] * groups)).any()


@on_cpu_targets
@pytest.mark.parametrize("form", ["rows", "slabs"])
def test_with_k_of_0_only_rows_in_a_group_get_the_bias(target, form):
    a, b = target.grouped_operands(form, 4, 40, 24, 0)
    target.check_grouped(a, b, sizes=SIZES, bias=target.randn(4, 24), activation="relu")


@pytest.mark.parametrize("rows", [8, 16, 32])
def test_no_store_reaches_the_next_slab(target, rows):
    a, b = target.grouped_operands("slabs", 4, rows, 24, 40)
    sizes = [rows, 0, rows - 3, 1]
    for slab, size in zip(a, sizes, strict=True):
        slab[size:] = torch.nan
    buffer = target.nans(9, rows, 24)
    target.check_grouped(a, b, sizes=target.integers(sizes), out=buffer[1::2])
    assert buffer[::2].isnan().all()


def test_an_odd_k_with_transposed_weights(target):
    n, k = (512, 1025) if target.device == "cuda" else (24, 129)
    target.check_grouped(*target.grouped_operands("rows", 4, 8, n, k), target.integers([2, 4, 6, 8]))


def test_2000_groups(target):
    sizes = [0] * 2000
    for group in range(3, 2000, 1 if target.device == "cuda" else 222):
        sizes[group] = group % 5
    a, b = target.grouped_operands("rows", 2000, sum(sizes) + 3, 8, 16)
    target.check_grouped(a, b, sizes=target.integers(sizes))


@on_cpu_targets
@pytest.mark.parametrize("form", FORMS)
def test_the_whole_epilogue(target, form):
    a, b = operands(target, form)
    shape = result_shape(form)
    bias = target.randn(4, shape[-2 if form == "columns" else -1])
    options = {"bias": bias, "activation": "gelu", "alpha": 0.5, "c": target.randn(*shape), "beta": -2.0}
    target.check_grouped(a, b, sizes=SIZES, preact_out=target.nans(*shape), out_dtype=FP32, **options)


def test_gated_experts_with_a_bias(target):
    a, b = target.grouped_operands("rows", 4, 40, 48, 40)
    options = {"bias": target.randn(4, 48), "activation": "swiglu", "preact_out": target.nans(40, 48)}
    target.check_grouped(a, b, sizes=target.integers(SIZES), **options)


@on_cpu_targets
@pytest.mark.parametrize("form", ["rows", "depth", "slabs"])
def test_an_interleaved_gate_with_a_shared_bias_and_a_broadcast_addend(target, form):
    a, b = operands(target, form)
    gated = tw.Gated(interleaved=True, limit=1.5, gate_scale=1.702, up_offset=1.0)
    n = b.shape[-1]
    target.check_grouped(a, b, sizes=SIZES, bias=target.randn(n), activation=gated, c=target.randn(n // 2))


def test_a_weight_gradient_accumulates_in_fp32(target):
    a, b = operands(target, "depth")
    total = target.randn(*result_shape("depth"), dtype=FP32)
    before = total.clone()
    target.check_grouped(a, b, sizes=target.integers(SIZES), c=total, out=total)
    assert torch.equal(total[1], before[1])


def test_c_is_not_read_with_beta_0(target):
    target.check_grouped(*operands(target, "rows"), sizes=target.integers(SIZES), c=target.nans(40, 24), beta=0)


@pytest.mark.parametrize("form", FORMS)
def test_nan_outside_the_groups_reaches_nothing(target, form):
    a, b = operands(target, form)
    spare = {"rows": [a[33:]], "depth": [a[:, 33:], b[33:]], "columns": [b[..., 33:]], "slabs": [a[..., 19:, :]]}
    for region in spare[form]:
        region.fill_(torch.nan)
    target.check_grouped(a, b, sizes=target.integers(SIZES))


def test_nan_in_one_group_of_k_reaches_no_other(target):
    a, b = operands(target, "depth")
    expected = target.check_grouped(a, b, sizes=target.integers(SIZES))
    a[:, 5:24] = b[5:24] = torch.nan
    result = target.grouped_matmul(a, b, sizes=target.integers(SIZES))
    assert torch.equal(result[[0, 1, 3]], expected[[0, 1, 3]])


@on_cpu_targets
@pytest.mark.parametrize("form", ["rows", "columns", "slabs"])
@pytest.mark.parametrize("on_host", [False, True])
def test_weight_indices_pick_the_weight_and_the_bias(target, form, on_host):
    a, b = operands(target, form, groups=5)
    a, b = (a[:2], b) if form == "columns" else (a, b[:2])
    indices = [1, -1, 1, 0, 2**80] if on_host else target.integers([1, INT64.min, 1, 0, 2**32], torch.int64)
    target.check_grouped(a, b, sizes=[5, 7, 9, 11, 3], weight_indices=indices, bias=target.randn(2, 24))


def test_a_group_without_a_weight_is_zero_or_left_as_it_was(target):
    a, b = operands(target, "rows")
    a[5:24] = torch.nan
    groups = {"sizes": target.integers(SIZES), "weight_indices": target.integers([3, 0, -1, 3])}
    assert not target.check_grouped(a, b, **groups)[5:24].any()
    base = target.randn(40, 24)
    before = base.clone()
    target.check_grouped(a, b, c=base, out=base, **groups)
    assert torch.equal(base[5:24], before[5:24])


@pytest.mark.parametrize("rank", [8, 16, 32, 64])
def test_each_request_adds_its_own_adapter(target, rank):
    groups = {"sizes": target.integers([1, 7, 1, 1, 6]), "weight_indices": target.integers([2, 0, -1, 2, 1])}
    x, shrink = target.grouped_operands("rows", 3, 16, rank, 72)
    expand = target.randn(3, rank, 72, order="column")
    y = target.randn(16, 72)
    target.check_grouped(target.check_grouped(x, shrink, **groups), expand, c=y, out=y, **groups)


BAD_BOUNDS = [
    ("offs", [20, 7, 30, 12]),
    ("offs", [-5, 9, 41, 2**31 - 1]),
    ("offs", [INT64.min, 2**32 + 3, INT64.max, 0]),
    ("sizes", [9, -4, 50, 2]),
    ("sizes", [3, 2**31 - 1, 2**31 - 1, 2**31 - 1]),
    ("sizes", [INT64.min, 2, INT64.max, INT64.max]),
]


@pytest.mark.parametrize(
    ("form", "name", "values"),
    [(form, *bad) for form in ("rows", "depth", "slabs") for bad in BAD_BOUNDS if (form, bad[0]) != ("slabs", "offs")],
)
def test_bad_bounds_on_the_device_are_clamped(target, form, name, values, monkeypatch):
    if target.device == "cpu":
        monkeypatch.setattr(group_bounds, "values_to_check", lambda _: None)  # as if the tensor lay on a GPU
    tensor = target.integers(values, torch.int32 if max(map(abs, values)) < 2**31 else torch.int64)
    shape = result_shape(form)
    buffer = target.nans(3, *shape)
    target.check_grouped(*operands(target, form), out=buffer[1], **{name: tensor})
    assert buffer[::2].isnan().all()


@pytest.mark.parametrize("form", ["rows", "depth", "slabs"])
@pytest.mark.parametrize("schedule", ["data_parallel", "split_k", "stream_k", "dynamic"])
def test_schedules(kernel_target, form, schedule):
    sizes = [70, 0, 190, 9] if form == "depth" else [70, 0, 3, 9]
    a, b = kernel_target.grouped_operands(
        form, 4, *dimensions(form, sum(sizes) + 6, depth=264 if form != "depth" else 40)
    )
    for sms in (3, None):
        kernel_target.check_grouped(a, b, sizes=kernel_target.integers(sizes), schedule=schedule, sms=sms)


def test_a_batch_invariant_row_ignores_the_other_groups(target):
    a, b = target.grouped_operands("rows", 3, 90, 24, 200)
    alone = target.check_grouped(a[:3], b, sizes=target.integers([0, 3, 0]), batch_invariant=True)
    for sizes, options in [([1, 5, 80], {}), ([70, 9, 0], {"sms": 3, "schedule": "stream_k"})]:
        start = sizes[0] + 2
        crowd = a.flip(0)
        crowd[start : start + 3] = a[:3]
        result = target.grouped_matmul(crowd, b, sizes=target.integers(sizes), batch_invariant=True, **options)
        assert torch.equal(result[start : start + 3], alone)


def test_an_explained_plan_can_be_pinned(kernel_target):
    a, b = operands(kernel_target, "rows")
    options = {"sizes": kernel_target.integers(SIZES), "backend": kernel_target.backend}
    plan = tw.explain(a, b, **options)
    assert plan.backend == kernel_target.backend
    assert torch.equal(tw.grouped_matmul(a, b, schedule=plan, **options), tw.grouped_matmul(a, b, **options))


@pytest.mark.parametrize("form", FORMS)
def test_explain_needs_no_memory(form):
    a = torch.empty(*[8] * (form in ("columns", "slabs")), 4096, 2048, dtype=BF16, device="meta")
    b = torch.empty(*[8] * (form in ("rows", "slabs")), 2048, 1024, dtype=BF16, device="meta")
    for sizes in ([100] * 8, torch.empty(8, dtype=torch.int32, device="meta")):
        plan = tw.explain(a, b, sizes=sizes, device="h100")
        assert (plan.backend, plan.problem.groups.number) == ("hopper", 8)
    assert tw.grouped_matmul(a, b, sizes=sizes).shape[-2:] == (4096, 1024)


@pytest.mark.parametrize("form", FORMS)
def test_the_checker_sees_one_wrong_element_anywhere(form):
    a = torch.randn(*[2] * (form in ("columns", "slabs")), 4, 4)
    b = torch.randn(*[2] * (form in ("rows", "slabs")), 4, 4)
    result = tw.grouped_matmul(a, b, sizes=[1, 2])
    for position in range(result.numel()):
        wrong = result.clone()
        wrong.view(-1)[position] += 1e-3
        with pytest.raises(AssertionError, match="group"):
            assert_grouped_accurate(wrong, a, b, sizes=[1, 2])
