"""`benchmarks/kernel_costs.py`, on the simulator with a stand-in clock."""

import importlib.util
from pathlib import Path

import pytest

from tilewright.measure import timing
from tilewright.measure.workload import Workload
from tilewright.planning.devices import CATALOG

simulator = pytest.importorskip("simulator")


@pytest.fixture
def script(monkeypatch):
    spec = importlib.util.spec_from_file_location(
        "kernel_costs", Path(__file__).parents[2] / "benchmarks/kernel_costs.py"
    )
    module, operands = importlib.util.module_from_spec(spec), Workload.operands
    spec.loader.exec_module(module)

    def time_graphs(calls, sets):
        """A step of 128 takes half a microsecond, after a lead-in of 2."""
        for call in calls.values():
            call(*sets[0])
        return dict.fromkeys(calls, 2 + sets[0][0].a.shape[1] / 256)

    monkeypatch.setattr(timing, "time_graphs", time_graphs)
    monkeypatch.setattr(timing, "lead_in_us", lambda: 2.0)
    monkeypatch.setattr(Workload, "operand_sets", 1)
    monkeypatch.setattr(
        Workload, "operands", lambda self, at, *rest, **how: operands(self, "cpu" if at == "cuda" else at, *rest, **how)
    )
    return module


def printed(script, part, capsys):
    races_of, report = script.PARTS[part]
    with simulator.simulated_hopper():
        report(list(races_of(CATALOG["h100"])))
    return [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]


def test_a_step_is_the_slope_between_two_depths_for_each_layout_of_scales(script, capsys):
    script.FP8_TILES, script.WAVE, script.DEPTHS = script.FP8_TILES[:1], (2, 4), (256, 768)
    lines = printed(script, "steps", capsys)
    assert [(us, "along M" in name) for us, name in lines] == [("0.500", False), ("0.500", False), ("0.500", True)]


def test_layouts_are_raced_beside_torch_without_the_lead_in(script, capsys):
    script.LARGE, script.SHORT_K, script.EPILOGUES = (256, 512), (128,), script.EPILOGUES[-1:]
    times, (planned, *others, last) = zip(*printed(script, "layouts", capsys), strict=True)
    assert set(times) == {"0.50"} and last == "torch"
    assert "ping-pong" not in planned and others and all("ping-pong" in name for name in others)
