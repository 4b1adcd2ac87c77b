"""The `fp8` suite, shrunk and dry-run on a CPU against a mock of torch.cuda."""

import json
import statistics
import sys
import types
from dataclasses import replace

import pytest
import torch
from mock_cuda import MockCuda

import tilewright as tw
from tilewright.commands.bench import cases, drawn_cases, environment, fp8
from tilewright.commands.bench.cases import ShapeCase
from tilewright.commands.bench.fp8 import QuantizeCase
from tilewright.commands.bench.suites import SUITES
from tilewright.commands.cli import main
from tilewright.planning.devices import CATALOG

TORCH_US, OURS_US, BANDWIDTH_GB_S = 1500.0, 1000.0, 0.1
PRODUCTS = [case for case in fp8.FP8 if isinstance(case, ShapeCase)]


def shrunk(case):
    if isinstance(case, QuantizeCase):
        return replace(case, m=130, k=256)
    shape = case.shape | {"m": 24, "n": 144, "k": 256} | ({"groups": 3} if "groups" in case.shape else {})
    return replace(case, shape=shape, group_sizes=case.group_sizes and (5, 0, 19))


@pytest.fixture
def card(monkeypatch):
    """A mock H100: the planner is real, the torch backend computes every result, and each call takes a set time."""
    if not environment.has_triton():
        pytest.skip("bench needs Triton")
    cuda = MockCuda(monkeypatch)
    cuda.tamper, cuda.fast_accums = lambda name, keywords: None, {"ours": set(), "torch": set()}

    def ours(function):
        def call(*operands, backend, **keywords):
            if backend != "torch":
                cuda.launch("ours", OURS_US)
                cuda.fast_accums["ours"].add(keywords.get("fast_accum", False))
                cuda.tamper("ours", keywords)
            return () if cuda.capturing else function(*operands, backend="torch", **keywords)

        return call

    def peer(function):
        def call(a, b, scale_a, scale_b, *offs, use_fast_accum, **keywords):
            cuda.launch("torch", TORCH_US)
            cuda.fast_accums["torch"].add(use_fast_accum)
            cuda.tamper("torch", {"scale_a": scale_a})
            return function(a, b, *offs, scale_a=scale_a, scale_b=scale_b, **keywords)

        return call

    def on_cpu(operands):
        return lambda case, device, seed=0: operands(case, "cpu" if device == "cuda" else device, seed)

    monkeypatch.setattr(torch, "_scaled_mm", peer(tw.matmul))
    monkeypatch.setattr(torch, "_scaled_grouped_mm", peer(tw.grouped_matmul))
    for name in ("matmul", "grouped_matmul", "quantize"):
        monkeypatch.setattr(tw, name, ours(getattr(tw, name)))
    for kind in (ShapeCase, QuantizeCase):
        monkeypatch.setattr(kind, "operands", on_cpu(kind.operands))
        monkeypatch.setattr(kind, "operand_sets", 2)
    monkeypatch.setattr(cases, "place_of", lambda device, tensor: CATALOG["h100"])
    monkeypatch.setattr(environment, "copy_bandwidth_gb_s", lambda: BANDWIDTH_GB_S)
    monkeypatch.setitem(sys.modules, "tilewright.measure.precompile", types.SimpleNamespace(precompile=list))
    return cuda


@pytest.fixture
def bench(card, monkeypatch, tmp_path, capsys):
    """Run one case of each kind in miniature; gives the status, the suite's JSON and the output."""

    def run(*families):
        kinds = {(case.family, str(case).partition(" ")[2].split("forward")[-1]): case for case in fp8.FP8}
        chosen = tuple(shrunk(case) for case in kinds.values() if case.family in families)
        monkeypatch.setitem(SUITES, "fp8", SUITES["fp8"]._replace(cases=chosen))
        with pytest.raises(SystemExit) as ending:
            main(["bench", "fp8", "--json", str(tmp_path / "out.json")])
        return ending.value.code, json.loads((tmp_path / "out.json").read_text())["suites"][0], capsys.readouterr().out

    return run


def test_torch_accepts_every_product_as_it_is(monkeypatch):
    scaled_mm = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *operands, out, **keywords: scaled_mm(*operands, **keywords))
    assert len({str(case) for case in fp8.FP8}) == len(fp8.FP8)
    for case in PRODUCTS:
        operands = case.operands("meta")
        assert fp8.against_scaled_mm(case, "hopper")[0](operands).shape == operands.out.shape
        if case.shape["scale_a"] == "1x128":  # only the GPU's own code checks these
            m, blocks = operands.scale_a.shape
            assert operands.scale_a.is_contiguous()
            assert (operands.scale_a_for_torch.stride(), operands.scale_b.stride(), blocks % 4) == (
                (1, m),
                (1, blocks),
                0,
            )


def test_block_products_of_every_family_are_raced_and_masked_rows_stay_unwritten(card, monkeypatch, tmp_path):
    def run():
        (tmp_path / "out.json").unlink(missing_ok=True)
        with pytest.raises(SystemExit) as ending:
            main(["bench", "random-fp8", "--json", str(tmp_path / "out.json")])
        rows = json.loads((tmp_path / "out.json").read_text())["suites"][0]["rows"]
        return ending.value.code, {row["family"]: row for row in rows}

    for case in SUITES["random-fp8"].cases:
        assert case.plan("cuda", {"backend": "hopper"}).backend == "hopper"
    kinds = {case.family: case for case in SUITES["random-fp8"].cases}
    monkeypatch.setattr(drawn_cases, "block_fp8", lambda draw: map(shrunk, kinds.values()))
    status, rows = run()
    assert status == 0 and list(rows) == list(fp8.BLOCK_FAMILIES)
    assert [sorted(row["timings"]) for row in rows.values()] == [["auto", "ours", "torch"]] * 2 + [["auto", "ours"]] * 2

    card.tamper = lambda name, keywords: keywords.pop("zero_spare", None)
    status, rows = run()
    assert [family for family, row in rows.items() if row["errors"]] == [fp8.MASKED]
    assert "wrote to the rows past group 0" in rows[fp8.MASKED]["errors"][0]


def test_each_family_is_summed_up(card, bench):
    card.lead_in_us = 250.0
    status, suite, printed = bench(*fp8.FAMILIES)
    assert status == 0, printed
    assert card.fast_accums == {"ours": {False, True}, "torch": {False, True}}
    for family in (fp8.WHOLE_K, fp8.BLOCKS, fp8.FEW_ROWS, fp8.GROUPED):
        assert f"\n{family}: ours speedup: geomean 1.39" in printed
    assert all(row["timings"]["ours"]["plan"].startswith("hopper") for row in suite["rows"] if "shape" in row["case"])

    product_bytes = (24 + 144) * 256 + 24 * 144 * 2
    quantize_bytes = [130 * 256 * 3 + 4 * scales for scales in (1, 130, 260, 4)]
    expected = {
        "few rows: bandwidth: geomean": product_bytes,
        "few rows: bandwidth: worst": product_bytes,
        "quantize: bandwidth: geomean": statistics.geometric_mean(quantize_bytes),
        "quantize: bandwidth: worst": min(quantize_bytes),
    }
    moved = {each["name"]: each["value"] / 100 * BANDWIDTH_GB_S * 1e3 * OURS_US for each in suite["figures"]}
    assert moved == pytest.approx(expected, rel=0.005)


def test_a_peer_that_refuses_costs_only_its_own_column(card, bench):
    def refuse_blocks(name, keywords):
        if name == "torch" and min(keywords["scale_a"].shape) > 1:
            raise ValueError("Invalid scaling configuration")

    card.tamper = refuse_blocks
    status, suite, printed = bench(fp8.BLOCKS, fp8.FEW_ROWS)
    assert status == 1 and suite["complete"] and "blocks: torch: ValueError: Invalid scaling" in printed
    assert ["torch" in row["timings"] for row in suite["rows"]] == [False, True, True, True, True, False]
    assert all("ours" in row["timings"] for row in suite["rows"])


def test_a_scale_that_is_two_percent_off_fails(card, bench):
    card.tamper = lambda name, keywords: name == "ours" and keywords.update(scale_b=keywords["scale_b"] * 1.02)
    status, suite, _ = bench(fp8.BLOCKS, fp8.GROUPED)
    assert status == 1 and all(row["timings"].keys() == {"torch"} for row in suite["rows"])


def test_values_of_another_dtype_fail(card, bench):
    card.tamper = lambda name, keywords: keywords.update(dtype=torch.float8_e5m2)
    status, suite, _ = bench(fp8.QUANTIZE)
    assert status == 1 and all("of its values differ" in row["errors"][0] for row in suite["rows"])
