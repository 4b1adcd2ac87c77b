"""Every tile of the planner's menus under every schedule, on the simulator."""

from typing import Any, NamedTuple

import pytest
import torch
from targets import BF16, FP16, FP32, Target

import tilewright as tw
from tilewright.measure.accuracy import assert_accurate
from tilewright.planning import hopper
from tilewright.planning.devices import CATALOG
from tilewright.planning.work import divide_problem

pytest.importorskip("triton")
pytest.importorskip("greenlet")

from simulator import simulated_hopper
from simulator.menus import config_name, menu, with_config

SMS = 32
CPU = Target("hopper", "cpu")

# A product has 12 or 16 tiles of 5 steps. On 2 CTAs that takes every pipeline round more than once.
SCHEDULES = {
    "data_parallel": {"schedule": "data_parallel", "ctas": 2, "splits": 1},
    "split_k": {"schedule": "split_k", "ctas": 5, "splits": 3},
    "hand_over": {"schedule": "stream_k", "ctas": 5, "splits": 1},
    "added_partials": {"schedule": "stream_k", "ctas": 31, "splits": 1},
}


class Form(NamedTuple):
    """All of a call but its size."""

    dtype: torch.dtype = BF16
    orders: tuple[str, str, str] = ("row", "column", "row")
    """Of `a`, `b` and the outputs."""
    unaligned: tuple[str, ...] = ()
    activation: Any = None
    extras: bool = False
    """A bias, an addend, both factors and the pre-activation."""

    def call(self, m, n, k):
        out_n = n // 2 if isinstance(self.activation, tw.Gated) else n
        a, b = self._matrix("a", m, k, self.orders[0]), self._matrix("b", k, n, self.orders[1]).mul_(k**-0.5)
        options = {"activation": self.activation, "out": self._matrix("out", m, out_n, self.orders[2]).fill_(torch.nan)}
        if self.extras:
            options |= {"bias": CPU.randn(n, dtype=self.dtype), "c": CPU.randn(m, out_n), "alpha": 0.5, "beta": -2.0}
            options["preact_out"] = self._matrix("out", m, n, self.orders[2]).fill_(torch.nan)
        return a, b, options

    def _matrix(self, name, rows, cols, order):
        """A view with gaps between its runs, where the simulator allows no access."""
        if order == "column":
            return self._matrix(name, cols, rows, "row").mT
        start = int(name in self.unaligned)
        return CPU.randn(rows, (cols // 8 + 2) * 8 + start, dtype=self.dtype)[:, start : start + cols]

    def configs(self, backend):
        a, b, options = self.call(59, 64, 61)
        return menu(backend, tw.explain(a, b, device="h100", backend=backend, **options).problem, CATALOG["h100"])


FORMS = {
    "transposed": Form(FP16, ("column", "row", "column")),
    "fp32": Form(FP32, ("column", "column", "row")),
    "odd_a": Form(orders=("row", "row", "row"), unaligned=("a",)),
    "odd_b": Form(unaligned=("b",)),
    "odd_out": Form(unaligned=("out",), activation="gelu", extras=True),
    "odd_transposed": Form(orders=("column", "row", "column"), unaligned=("a", "b", "out")),
    "gated": Form(activation=tw.Gated("silu"), extras=True),
    "interleaved": Form(activation=tw.Gated("gelu_tanh", interleaved=True, limit=1.5), extras=True),
}


def config_params(form):
    return [pytest.param(each, id=config_name(each)) for name in ("hopper", "triton") for each in form.configs(name)]


def ragged_call(form, tile):
    return form.call(3 * tile.m - 5, 4 * tile.n - 16, 5 * tile.k - 3)


def run_checked(config, schedule, a, b, options, *, tf32=False, **machine):
    with simulated_hopper(SMS, **machine):
        plan = tw.explain(a, b, backend=config.backend, **options)
        plan = with_config(plan, config, band=2, **SCHEDULES[schedule])
        work = divide_problem(plan.problem, plan.tile, plan.schedule, plan.ctas, plan.splits)
        assert (work.shared > 0) == (schedule != "data_parallel")
        assert work.adds_partials == (schedule in ("split_k", "added_partials"))
        options["out"].fill_(torch.nan)
        result = tw.matmul(a, b, schedule=plan, **options)

    formula = {name: value for name, value in options.items() if name not in ("out", "preact_out")}
    assert_accurate(result, a, b, tf32=tf32, **formula)
    if "preact_out" in options:
        assert_accurate(options["preact_out"], a, b, bias=options["bias"], alpha=options["alpha"])
    return result.clone()


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("config", config_params(Form()))
def test_one_resident_cta_gives_the_bits_of_many(config, schedule):
    call = ragged_call(Form(), config.tile)
    assert torch.equal(run_checked(config, schedule, *call), run_checked(config, schedule, *call, resident=1, seed=1))


def tuners_params():
    """Of each height and count of warps, the kernel that the tuner adds with the most panels and the widest."""
    a, b, options = Form().call(59, 64, 61)
    problem = tw.explain(a, b, device="h100", backend="hopper", **options).problem
    usual = {(config.tile.m, config.warps, config.swapped) for config in Form().configs("hopper")}
    wider = sorted(
        hopper.wider_configs(problem, CATALOG["h100"]), key=lambda each: (each.tile.n.bit_count(), each.tile.n)
    )
    by_kind = {(config.tile.m, config.warps, config.swapped): config for config in wider}
    return [pytest.param(config, id=config_name(config)) for kind, config in by_kind.items() if kind not in usual]


@pytest.mark.parametrize("config", tuners_params())
def test_the_tiles_that_only_the_tuner_tries(config):
    call = ragged_call(Form(), config.tile)
    assert torch.equal(run_checked(config, "data_parallel", *call), run_checked(config, "hand_over", *call, resident=1))


def form_params():
    """The schedules take turns, and start one later for each form, so that each tile meets them all."""
    schedules = list(SCHEDULES)
    for first, (name, form) in enumerate(FORMS.items()):
        for turn, param in enumerate(config_params(form), first):
            schedule = schedules[turn % len(schedules)]
            yield pytest.param(form, *param.values, schedule, id=f"{name}-{param.id}-{schedule}")


@pytest.mark.parametrize(("form", "config", "schedule"), list(form_params()))
def test_layouts_and_epilogues(form, config, schedule):
    run_checked(config, schedule, *ragged_call(form, config.tile), resident=3)


@pytest.mark.parametrize("orders", [("row", "column", "row"), ("column", "row", "row")], ids=["k_major", "transposed"])
@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_tf32(backend, orders, tf32):
    form = Form(FP32, orders)
    for config in form.configs(backend):
        run_checked(config, "hand_over", *ragged_call(form, config.tile), tf32=True)


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_hand_over_has_the_bits_of_data_parallel_on_every_tile(backend):
    a, b = CPU.operands(136, 520, 392)
    with simulated_hopper(resident=2):
        plan = tw.explain(a, b, backend=backend, schedule="data_parallel", out_dtype=FP32)
        expected = tw.matmul(a, b, schedule=plan, out_dtype=FP32)
        for config in menu(backend, plan.problem, plan.device):
            streamed = with_config(plan, config, schedule="stream_k", ctas=4)
            assert torch.equal(tw.matmul(a, b, schedule=streamed, out_dtype=FP32), expected), config


@pytest.mark.parametrize("seed", range(6))
def test_any_interleaving_with_the_shortest_pipeline(seed):
    form = FORMS["odd_out"]
    config = form.configs("hopper")[seed]._replace(stages=2)
    schedule = ("hand_over", "added_partials")[seed % 2]
    run_checked(config, schedule, *ragged_call(form, config.tile), resident=seed + 1, seed=seed)


def test_the_menus_reach_the_thread_loaded_kernels():
    """Otherwise the forms above would test only the repacking."""
    for backend in ("hopper", "triton"):
        assert {bool(config.repack) for config in FORMS["odd_transposed"].configs(backend)} == {False, True}
