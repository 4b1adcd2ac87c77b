"""Lists of matrices at separate addresses, and TransformerEngine's table of unaligned sizes."""

import itertools

import pytest
import torch
from targets import BF16, FORMS, FP16, accepted_lists, apart, cut_dims, dimensions, on_cpu_targets, short_name

import tilewright as tw

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def as_one(matrices, dim):
    if isinstance(matrices, torch.Tensor):
        return matrices
    return torch.stack(matrices) if dim is None else torch.cat(matrices, dim)


@pytest.mark.parametrize(
    ("form", "name"), [case for case in itertools.product(FORMS, ["sizes", "offs", None]) if case != ("slabs", "offs")]
)
@pytest.mark.parametrize("sizes", [(5, 0, 3), (2, 2, 2), (6,)], ids=short_name)
def test_any_argument_may_be_a_list(form, sizes, name):
    m, n, k = dimensions(form, sum(sizes), other=7, depth=9)
    groups = len(sizes)
    a = torch.randn(*[groups] * (form in ("columns", "slabs")), m, k)
    b = torch.randn(*[groups] * (form in ("rows", "slabs")), k, n)
    shape = (*[groups] * (form in ("depth", "slabs")), m, n)
    whole = {"a": a, "b": b, "bias": torch.randn(groups, m if form == "columns" else n), "c": torch.randn(shape)}
    bounds = {} if name is None else {name: sizes if name == "sizes" else list(itertools.accumulate(sizes))}
    expected = tw.grouped_matmul(**whole, sizes=None if (form, name) == ("slabs", None) else sizes)

    a_dim, b_dim, result_dim = cut_dims(form)
    dims = {"a": a_dim, "b": b_dim, "bias": None, "c": result_dim, "out": result_dim}
    for flags in itertools.product([False, True], repeat=len(dims)):
        listed = accepted_lists(form, itertools.compress(dims, flags), [*whole, *bounds])
        if name is None and form != "slabs" and all(dims[each] is None for each in listed):
            continue
        given = {**whole, "out": torch.empty(shape)}
        given.update({each: apart(given[each], dims[each], sizes) for each in listed})
        result = tw.grouped_matmul(**given, **bounds)
        assert result is given["out"]
        torch.testing.assert_close(as_one(result, result_dim), expected, msg=f"with lists for {listed}")


@pytest.mark.parametrize(
    ("form", "listed"),
    [case for case in itertools.product(FORMS, ["a", "b", "ab"]) if case[0] != "depth" or case[1] == "ab"],
)
def test_the_result_is_a_list_if_the_groups_come_in_one(form, listed):
    sizes = [5, 0, 3]
    m, n, k = dimensions(form, 8)
    a_dim, b_dim, result_dim = cut_dims(form)
    a, b = torch.randn(*[3] * (a_dim is None), m, k), torch.randn(*[3] * (b_dim is None), k, n)
    bounds = {} if form == "slabs" else {"offs": [5, 5, 8]}
    expected = tw.grouped_matmul(a, b, **bounds)
    result = tw.grouped_matmul(
        apart(a, a_dim, sizes) if "a" in listed else a, apart(b, b_dim, sizes) if "b" in listed else b, **bounds
    )
    carriers = {"rows": "a", "depth": "ab", "columns": "b", "slabs": "a"}[form]
    assert isinstance(result, list) == bool(set(carriers) & set(listed))
    torch.testing.assert_close(as_one(result, result_dim), expected)


@on_cpu_targets
@pytest.mark.parametrize("form", FORMS)
def test_members_may_have_any_strides_or_be_empty(target, form):
    sizes = [5, 0, 19, 9]
    a, b = target.grouped_operands(form, 4, *dimensions(form, 33))
    layouts = [torch.clone, torch.clone, lambda x: x.mT.contiguous().mT, lambda x: x.repeat_interleave(2, 1)[:, ::2]]
    a, b = (
        [layout(part) for layout, part in zip(layouts, apart(whole, dim, sizes), strict=True)]
        for whole, dim in zip((a, b), cut_dims(form), strict=False)
    )
    result = target.check_grouped(a, b)
    out = [layout(torch.full_like(part, torch.nan)) for layout, part in zip(layouts[::-1], result, strict=True)]
    target.check_grouped(a, b, out=out)


def test_a_list_of_weights_takes_sizes_and_indices_from_the_device(target):
    a, b = target.grouped_operands("rows", 3, 40, 24, 40)
    groups = {"sizes": target.integers([5, 0, 19, 9]), "weight_indices": target.integers([2, 1, 3, 2])}
    target.check_grouped(a, apart(b), bias=apart(target.randn(3, 24)), **groups)


@pytest.mark.parametrize("sizes", [[4, 4], [3, 5], [5]], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_sizes_beside_two_lists_never_mask(sizes, compiled):
    dy, x = ([torch.randn(size, width) for size in sizes] for width in (16, 6))

    def wgrad(dy, x, sizes):
        return tw.grouped_matmul([piece.T for piece in dy], x, sizes=sizes)

    torch.compiler.reset()
    call = torch.compile(wgrad, backend="aot_eager", fullgraph=True) if compiled else wgrad
    torch.testing.assert_close(call(dy, x, torch.tensor(sizes)), [d.T @ p for d, p in zip(dy, x, strict=True)])


@pytest.mark.parametrize("counts", [[8, 8], [8, 7]], ids=str)
def test_a_list_of_slabs_is_not_masked_only_sometimes(counts):
    a, b = list(torch.randn(2, 16, 8)), torch.randn(2, 8, 5)
    with pytest.raises(ValueError, match="sizes gives group 0 a size of 8, and a gives it 16"):
        tw.grouped_matmul(a, b, sizes=counts)


@pytest.mark.parametrize(
    ("a", "b", "options", "cure"),
    [
        ((8, 5), [(2, 6), (3, 6)], {}, "pass both a and b as lists"),
        ([(8, 2), (8, 3)], (5, 6), {}, "pass both a and b as lists"),
        ((2, 8, 4), [(4, 3), (4, 5)], {"sizes": [3, 5]}, "sizes would count the rows"),
        ((2, 8, 4), [(4, 3), (4, 5)], {}, "pass their ends as offs"),
        ((2, 4, 6), [(6, 3), (6, 5)], {"bias": torch.zeros(2, 4)}, "pass b as one matrix"),
        ([(4, 6), (4, 6)], [(6, 3), (6, 5)], {"weight_indices": [1, 0]}, "pass b as one matrix"),
    ],
)
def test_a_call_that_equal_sizes_would_give_another_meaning_is_refused(a, b, options, cure):
    a, b = (
        [torch.randn(each) for each in shape] if isinstance(shape, list) else torch.randn(shape) for shape in (a, b)
    )
    with pytest.raises(ValueError, match=cure):
        tw.grouped_matmul(a, b, **options)


@pytest.mark.parametrize("widths", [[3, 5], [4, 4]], ids=str)
def test_listed_columns_give_the_same_kind_of_result_for_any_widths(widths):
    a, b = torch.randn(2, 6, 4), [torch.randn(4, width) for width in widths]
    expected = [weight @ piece for weight, piece in zip(a, b, strict=True)]
    result = tw.grouped_matmul(a, b, offs=[widths[0], 8])
    assert isinstance(result, list)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(tw.grouped_matmul(a, b, out=torch.empty(6, 8)), torch.cat(expected, 1))


def test_a_parameter_list_is_a_list_and_any_integer_an_index():
    x, weights = torch.randn(5, 4), torch.nn.ParameterList(list(torch.randn(2, 4, 6)))
    tw.grouped_matmul(x, weights, sizes=[2, 3], weight_indices=[1, 2**70]).sum().backward()
    torch.testing.assert_close([weight.grad for weight in weights], [torch.zeros(4, 6), x[:2].T @ torch.ones(2, 6)])


def test_equal_pieces_are_read_in_place_in_either_order(target):
    target.check_grouped(list(target.randn(3, 24, 40, order="column")), list(target.randn(3, 40, 16)))
    dy, x = (list(torch.empty(8, 256, 2048, dtype=BF16, device="meta")) for _ in "ab")
    assert tw.explain([piece.T for piece in dy], x, device="h100").repack == ()


def test_lazily_negated_members():
    a, b, out = [torch.randn(2, 4), torch.randn(3, 4)], torch.randn(2, 4, 6), [torch.empty(2, 6), torch.empty(3, 6)]
    tw.grouped_matmul([torch._neg_view(a[0]), a[1]], b, out=[out[0], torch._neg_view(out[1])])
    torch.testing.assert_close(out, [-a[0] @ b[0], -a[1] @ b[1]])


def test_a_list_of_1024():
    a, b = [torch.randn(group % 3, 4) for group in range(1024)], list(torch.randn(1024, 4, 2))
    out = list(torch.empty(1023, 2).split([len(piece) for piece in a]))
    tw.grouped_matmul(a, b, out=out)
    torch.testing.assert_close(out, [x @ w for x, w in zip(a, b, strict=True)])


def table_sizes(unaligned, on_gpu):
    """The groups' rows, K and N. The small ones miss tiles and 16-byte boundaries just as the large ones do."""
    if on_gpu:
        rows = [100, 300, 150, 200, 50, 350, 250, 180] if "M" in unaligned else [256] * 8
        return rows, 2026 if "K" in unaligned else 2048, 2032 if "N" in unaligned else 2048
    return [12, 70] if "M" in unaligned else [64] * 2, 42 if "K" in unaligned else 64, 48 if "N" in unaligned else 64


def table_call(target, layout, unaligned, dtype):
    """The form, the sizes, `a`, `b` and `out`. Every matrix is row-major as stored."""
    rows, k, n = table_sizes(unaligned, target.device == "cuda")
    x, groups = target.randn(sum(rows), k, dtype=dtype), len(rows)
    if layout == "NT":
        dy = target.randn(sum(rows), n, dtype=dtype)
        return "depth", rows, dy.mT, x, target.randn(groups, n, k, dtype=dtype)
    weights = target.randn(groups, k, n, dtype=dtype, order="column" if layout == "TN" else "row")
    return "rows", rows, x, weights, target.randn(sum(rows), n, dtype=dtype)


def table():
    """All of it on torch, and as lists on Hopper. Elsewhere a share, as kernels are slow to compile or emulate."""
    columns = (["TN", "NN", "NT"], ["M", "N", "K", "MK", "MKN"], [BF16, FP16], [False, True], [False, True])
    for case in itertools.product(*columns):
        _, unaligned, dtype, accumulate, listed = case
        in_share = dtype is BF16 and accumulate == listed
        emulated = in_share or (unaligned == "MKN" and dtype is FP16 and accumulate != listed)
        runs = {"torch": True, "interpreter": emulated, "simulator": emulated}
        runs |= {"hopper": listed or dtype is BF16, "triton": in_share}
        words = [
            *case[:2],
            short_name(dtype),
            "accumulate" if accumulate else "overwrite",
            "lists" if listed else "whole",
        ]
        for name in itertools.compress(runs, runs.values()):
            marks = [pytest.mark.gpu] * (name in ("hopper", "triton"))
            yield pytest.param(name, *case, marks=marks, id="-".join([name, *words]))


@pytest.mark.parametrize(
    ("target", "layout", "unaligned", "dtype", "accumulate", "listed"), list(table()), indirect=["target"]
)
def test_transformer_engines_table(target, layout, unaligned, dtype, accumulate, listed):
    form, rows, *matrices = table_call(target, layout, unaligned, dtype)
    if listed:
        a, b, out = (apart(whole, dim, rows) for whole, dim in zip(matrices, cut_dims(form), strict=True))
        if form == "rows" and unaligned != "MKN":
            out = matrices[2]  # its `single_output`
        target.check_grouped(a, b, c=out if accumulate else None, out=out)
    else:
        a, b, out = matrices
        target.check_grouped(a, b, sizes=target.integers(rows), c=out if accumulate else None, out=out)
