"""A backend on a device, with the means to make operands for it and to check its results."""

import contextlib
import itertools
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.measure.grouped_accuracy import assert_grouped_accurate
from tilewright.ops import programs
from tilewright.runtime import cache

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMS = ("rows", "depth", "columns", "slabs")

# For tests of many variants, each of which a GPU would have to compile.
on_cpu_targets = pytest.mark.parametrize("target", ["torch", "interpreter", "simulator"], indirect=True)
on_hopper = pytest.mark.parametrize(
    "kernel_target", ["simulator", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True
)


def under_schedules(*schedules):
    """Each kernel backend under each schedule, and torch, which has none, once."""
    cases = [("torch", "auto"), *itertools.product(("interpreter", "simulator"), schedules)]
    cases += [pytest.param(*case, marks=pytest.mark.gpu) for case in itertools.product(("hopper", "triton"), schedules)]
    return pytest.mark.parametrize(("target", "schedule"), cases, indirect=["target"])


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def tf32(self):
        """The simulator truncates to TF32 as a GPU does, though its tensors are on the CPU."""
        return torch.backends.cuda.matmul.fp32_precision == "tf32" if self.backend == "hopper" else None

    def randn(self, *shape, dtype=BF16, order="row"):
        if order == "column":
            return self.randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
        return torch.randn(shape, dtype=dtype, device=self.device)

    def nans(self, *shape, dtype=BF16):
        return torch.full(shape, torch.nan, dtype=dtype, device=self.device)

    def operands(self, m, n, k, dtype=BF16, orders=("row", "column")):
        """`a` and `b`, by default laid out as in a linear layer, and scaled so that the product is of order 1.

        Every other dtype, layout or epilogue is one more kernel for a GPU to compile, so tests keep to the defaults
        unless those are their subject.
        """
        a, b = self.randn(m, k, dtype=dtype, order=orders[0]), self.randn(k, n, dtype=dtype, order=orders[1])
        return a, b.mul_(max(k, 1) ** -0.5)

    def matmul(self, a, b, **options):
        if self.backend == "torch":
            options.pop("schedule", None)
        with _keeping_to(options.get("schedule")):
            return tw.matmul(a, b, backend=self.backend, **options)

    def check(self, a, b, **options):
        """Run a product, compare its outputs with float64, and return the result."""
        formula = {name: options[name] for name in ("bias", "activation", "c", "alpha", "beta") if name in options}
        if formula.get("c") is not None:
            formula["c"] = formula["c"].clone()
        out, preact_out = options.get("out"), options.get("preact_out")

        result = self.matmul(a, b, **options)

        if out is None:
            assert result.dtype == (options.get("out_dtype") or a.dtype)
            assert result.device == a.device
            assert result.is_contiguous()
        else:
            assert result is out
        assert_accurate(result, a, b, tf32=self.tf32, **formula)
        if preact_out is not None:
            assert_accurate(preact_out, a, b, bias=options.get("bias"), alpha=options.get("alpha", 1.0))
        return result

    def integers(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def grouped_operands(self, form, groups, m, n, k, dtype=BF16):
        """`a` and `b` for a product whose whole dimensions are M, N and K, laid out as in an expert layer.

        Ragged K is then its weight gradient, and ragged columns are its forward pass, transposed.
        """
        a_order, b_order = ("column", "row") if form == "depth" else ("row", "column")
        a = self.randn(*[groups] * (form in ("columns", "slabs")), m, k, dtype=dtype, order=a_order)
        b = self.randn(*[groups] * (form in ("rows", "slabs")), k, n, dtype=dtype, order=b_order)
        return a, b.mul_(max(k, 1) ** -0.5)

    def grouped_matmul(self, a, b, offs=None, **options):
        if self.backend == "torch":
            options.pop("schedule", None)
        with _keeping_to(options.get("schedule")):
            return tw.grouped_matmul(a, b, offs, backend=self.backend, **options)

    def check_grouped(self, a, b, offs=None, **options):
        """`check` for a grouped product."""
        linear = {name: options[name] for name in ("sizes", "weight_indices", "bias", "alpha") if name in options}
        rest = {name: options[name] for name in ("activation", "c", "beta") if name in options}
        if rest.get("c") is not None:
            rest["c"] = each_of(torch.clone, rest["c"])
        out, preact_out = options.get("out"), options.get("preact_out")

        result = self.grouped_matmul(a, b, offs, **options)

        if out is None:
            like = members(a)[0]
            assert (members(result)[0].dtype, members(result)[0].device) == (
                options.get("out_dtype") or like.dtype,
                like.device,
            )
            assert isinstance(result, list) or result.is_contiguous()
        else:
            assert result is out
        assert_grouped_accurate(result, a, b, offs, tf32=self.tf32, **linear, **rest)
        if preact_out is not None:
            assert_grouped_accurate(preact_out, a, b, offs, tf32=self.tf32, **linear)
        return result


@contextlib.contextmanager
def launched_plans():
    """The plans of the products that run inside, in order. Prepared calls are dropped first, so each is planned."""
    plans, program_for = [], programs.program_for

    def noting(operands, plan, *rest):
        plans.append(plan)
        return program_for(operands, plan, *rest)

    cache.forget()
    with mock.patch.object(programs, "program_for", noting):
        yield plans


@contextlib.contextmanager
def _keeping_to(schedule):
    """Many plans give the same bits, so only the launch shows that a pinned one ran."""
    if not isinstance(schedule, tw.Plan):
        yield
        return
    with launched_plans() as plans:
        yield
    kernels = {plan._kernel for plan in (schedule, *plans)}
    assert len(kernels) == 1 and all(plan.schedule in (schedule.schedule, "data_parallel") for plan in plans), plans


def members(matrices):
    return [matrices] if isinstance(matrices, torch.Tensor) else list(matrices)


def each_of(function, matrices):
    return function(matrices) if isinstance(matrices, torch.Tensor) else [function(matrix) for matrix in matrices]


def accepted_lists(form, listed, given):
    """Those of the `listed` arguments that may be lists, in a call that has the `given` keywords."""
    listed, given = set(listed), set(given)
    if form == "depth" and ("a" in listed) != ("b" in listed):
        return listed - {"a", "b"}
    if form == "slabs" and "sizes" in given:
        return listed - {"a"}
    if form == "columns" and (given & {"bias", "weight_indices"} or ("sizes" in given and "a" not in listed)):
        return listed - {"b"}
    return listed


def apart(whole, dim=None, sizes=None):
    """The members of a stack, or the pieces of a matrix, each in an allocation of its own and in the same layout."""
    return [part.detach().clone() for part in (whole.unbind() if dim is None else whole.split(list(sizes), dim))]


def cut_dims(form):
    """The dimension that a form cuts in `a`, in `b` and in the result; None in a stack."""
    return {"rows": (0, None, 0), "depth": (1, 0, None), "columns": (None, 1, 1), "slabs": (None, None, None)}[form]


def dimensions(form, extent, other=24, depth=40):
    """M, N and K, with `extent` for the one that the groups' sizes count."""
    return {"depth": (other, depth, extent), "columns": (other, extent, depth)}.get(form, (extent, other, depth))


def short_name(value):
    """Test ids for dtypes and tuples, which pytest would only number."""
    if isinstance(value, tuple):
        return "x".join(map(str, value)) or "scalar"
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None
