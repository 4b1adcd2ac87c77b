"""Each kernel compiles, fits its card, does not spill or serialise, has no float atomics, and can be launched."""

import pytest
from targets import BF16, FP16, FP32

import tilewright as tw
from tilewright.planning import choice
from tilewright.planning.devices import CATALOG
from tilewright.spec.plan import Request
from tilewright.spec.problem import EpilogueTypes, Problem, Storage

pytest.importorskip("triton")
pytest.importorskip("greenlet")
pytest.importorskip("cuda.bindings")

from simulator.menus import config_name, menu, with_config

from tilewright.runtime.triton_versions import VERSION

ROW, COLUMN = Storage("row"), Storage("column")
ODD_ROW, ODD_COLUMN = Storage("row", aligned=False), Storage("column", aligned=False)
PLAIN = Problem(1024, 2048, 1024)
SWIGLU, INTERLEAVED = tw.Gated("silu"), tw.Gated("gelu_tanh", interleaved=True, limit=7.0, up_offset=1.0)


def widest(configs):
    """It has the least room to spare."""
    return max(configs, key=lambda config: config.tile.m * config.tile.n)


def two_panels(configs):
    return widest(config for config in configs if config.tile.n.bit_count() == 2)


def swapped(configs):
    return widest(config for config in configs if config.swapped)


def thread_loaded(configs):
    return widest(config for config in configs if not config.repack)


# Each case changes several things at once, as each costs a compilation.
CASES = {
    "fp16-transposed-bias-gelu": (
        {
            "dtype": FP16,
            "out_dtype": FP16,
            "a": COLUMN,
            "b": ROW,
            "epilogue": EpilogueTypes(bias=FP16, activation="gelu"),
        },
        widest,
        "data_parallel",
    ),
    "accumulate-into-fp32": (
        {"out_dtype": FP32, "a": COLUMN, "out": COLUMN, "epilogue": EpilogueTypes(scaled=True, addend=FP32)},
        two_panels,
        "split_k",
    ),
    "swiglu-preact": (
        {"b": ROW, "epilogue": EpilogueTypes(bias=BF16, activation=SWIGLU, preact=BF16)},
        widest,
        "split_k",
    ),
    "interleaved-swapped": ({"batch": 3, "epilogue": EpilogueTypes(activation=INTERLEAVED)}, swapped, "stream_k"),
    "odd-repacked": ({"n": 2049, "k": 1023, "a": ODD_ROW, "b": ODD_COLUMN, "out": ODD_ROW}, widest, "stream_k"),
    "odd-thread-loaded": ({"n": 2049, "b": ODD_ROW, "out": ODD_ROW}, thread_loaded, "stream_k"),
    "tf32": ({"dtype": FP32, "out_dtype": FP32, "tf32": True}, widest, "stream_k"),
    "tf32-transposed": ({"dtype": FP32, "out_dtype": FP32, "tf32": True, "b": ROW}, widest, "stream_k"),
}
PORTABLE_CASES = [
    ("a100", "fp16-transposed-bias-gelu"),
    ("h100", "odd-thread-loaded"),
    ("b200", "accumulate-into-fp32"),
    ("rtx5090", "tf32"),
    ("mi300x", "odd-repacked"),
]


@pytest.fixture
def assert_sound(in_compiler_process):
    def check(backend, card, problem, choose, schedule, known=()):
        plan = choice.explain(problem, CATALOG[card], Request(backend=backend))
        configs = menu(backend, problem, plan.device)
        config = choose([config for config in configs if schedule == "data_parallel" or not config.whole_tiles_only])
        plan = with_config(plan, config, schedule=schedule, ctas=7, splits=2 if schedule == "split_k" else 1)
        defects = in_compiler_process("offline.inspection:defects_of_plan", plan)
        assert set(defects) <= set(known), f"{plan.summary}: {'; '.join(defects)}"

    return check


@pytest.mark.parametrize("config", menu("hopper", PLAIN, CATALOG["h100"]), ids=config_name)
def test_hopper_menu(assert_sound, config):
    assert_sound("hopper", "h100", PLAIN, lambda configs: config, "stream_k")


@pytest.mark.parametrize("case", CASES)
def test_hopper_cases(assert_sound, case):
    changes, choose, schedule = CASES[case]
    # It is in one consumer's epilogue, not in a mainloop. docs/architecture.md lists the spill.
    known = ["hopper_gemm: spills 32 bytes"] * (case == "swiglu-preact" and VERSION > (3, 6))
    assert_sound("hopper", "h100", PLAIN._replace(**changes), choose, schedule, known)


@pytest.mark.parametrize("card", ["a100", "h100", "b200", "rtx5090", "mi300x"])
def test_portable_on_each_card(assert_sound, card):
    assert_sound("triton", card, PLAIN, widest, "stream_k")


def test_portable_without_partial_tiles(assert_sound):
    assert_sound("triton", "h100", PLAIN, widest, "data_parallel")


@pytest.mark.parametrize(("card", "case"), PORTABLE_CASES)
def test_portable_cases(assert_sound, card, case):
    changes, choose, schedule = CASES[case]
    # With no TMA there, the pointers to fp32 tiles take the last register. docs/architecture.md lists the spill.
    known = ["portable_gemm: spills 4 bytes"] * (card == "rtx5090" and VERSION > (3, 6))
    assert_sound("triton", card, PLAIN._replace(**changes), widest if choose is two_panels else choose, schedule, known)


@pytest.mark.parametrize(
    ("card", "options", "expected"),
    [
        ("h100", {}, ["floating-point atomic", "serialized", "shared memory"]),
        ("a100", {"maxnreg": 32}, ["spills"]),
        ("mi300x", {}, ["floating-point atomic"]),
    ],
    ids=["h100", "a100", "mi300x"],
)
def test_planted_defects_are_found(in_compiler_process, card, options, expected):
    device = CATALOG[card]._replace(shared_bytes=1024)
    found = "; ".join(in_compiler_process("offline.planted:defects", device, options))
    assert [defect for defect in expected if defect not in found] == [], found
