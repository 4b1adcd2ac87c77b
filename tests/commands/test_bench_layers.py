"""The suites `moe` and `mlp`, shrunk and dry-run against a mock of torch.cuda, and their peers against stand-ins."""

import json
import math
import subprocess
import sys
import types
from collections import Counter
from dataclasses import replace
from pathlib import Path

import fake_expert_peers
import pytest
import torch
from command_line import InlinePool, bench
from manual import ROOT
from mock_cuda import MockCuda

from tilewright.commands.bench import environment, layer_suites, moe, rehearsal
from tilewright.commands.bench.cases import Case
from tilewright.commands.bench.layer_suites import MLP, MOE, MlpCase, MoeTorch
from tilewright.commands.bench.moe import MoeCase, MoeTilewright, assert_layer_accurate
from tilewright.commands.bench.peers import Peer, PeerCall, load_glue
from tilewright.commands.bench.suites import SUITES

GLUE = ROOT / "benchmarks" / "peers"
SMALL_LAYER = MoeCase(48, experts=4, top_k=2, hidden=64, intermediate=32, backward=True)
US = {"torch": 3000.0, "compiled": 3000.0, "ours": 2000.0, "auto": 2000.0, "linears": 2500.0}
US |= {"Near": 2400.0, "Near+tuned": 2200.0, "Far": 4000.0}
MIB = {"ours": 3, "Far": 6}
RATES = (1e4, 1e5)
STAND_IN = """
import functools
from stand_in_library import layer
from tilewright.commands.bench.peers import PeerCall

NAME, VERSION = "StandIn", "1"

def prepare(name, case, operands):
    run = functools.partial(layer, name, case, operands)
    return PeerCall(run, run)

def contenders(case):
    return {name: functools.partial(prepare, name, case) for name in ("Near", "Near+tuned", "Far")}
"""


def shrunk(case):
    sizes = {"experts": min(case.experts, 4), "top_k": min(case.top_k, 2), "hidden": 128, "intermediate": 128}
    return replace(case, tokens=min(case.tokens, 64), **sizes)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """A mock card, on which the torch backend computes every layer and each takes a set time."""
    if not environment.has_triton():
        pytest.skip("bench needs Triton")
    cuda, call, operands = MockCuda(monkeypatch), moe.Layer.__call__, MoeCase.operands
    cuda.calls = []

    def timed(layer, tensors):
        cuda.calls.append((layer.name, layer.case))
        cuda.launch(layer.name, US[layer.name])
        cuda.allocate_briefly(MIB.get(layer.name, 4) * 2**20)
        return call(replace(layer, options=layer.options and {"backend": "torch"}), tensors)

    def peer(name, case, tensors):
        return MoeTilewright(name, "peer", case, {})(tensors)

    monkeypatch.setattr(moe.Layer, "__call__", timed)
    monkeypatch.setattr(MoeCase, "operands", lambda case, device, seed=0: operands(case, "cpu", seed))
    monkeypatch.setattr(MoeCase, "operand_sets", 1)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(environment, "copy_bandwidth_gb_s", lambda: 1.0)
    monkeypatch.setattr(layer_suites, "card_rates", lambda dtype: RATES)
    monkeypatch.setattr(rehearsal, "Pool", InlinePool)
    monkeypatch.setitem(sys.modules, "tilewright.measure.precompile", types.SimpleNamespace(precompile=list))
    monkeypatch.setitem(sys.modules, "stand_in_library", types.SimpleNamespace(layer=peer))
    for name in ("moe", "mlp"):
        monkeypatch.setitem(SUITES, name, SUITES[name]._replace(cases=tuple(map(shrunk, SUITES[name].cases))))
    monkeypatch.chdir(tmp_path)
    Path("glue.py").write_text(STAND_IN)
    return cuda


def raced(name, only, *arguments):
    assert bench(name, "--only", only, "--json", "out.json", *arguments) == 0
    (suite,) = json.loads(Path("out.json").read_text())["suites"]
    return suite, {figure["name"]: figure["value"] for figure in suite["figures"]}


def test_the_suite_has_every_layer_in_every_kind_of_work():
    work = Counter((case.tokens, case.backward, case.precision) for case in MOE if case.is_plain and not case.skewed)
    sizes = [*((tokens, False) for tokens in (1, 2, 8, 16, 64, 512, 8192)), (8192, True), (24576, True)]
    assert work == {(*size, precision): 6 for size in sizes for precision in (None, "fp8")}
    assert len({str(case) for case in MOE + MLP}) == len(MOE + MLP)


def test_training_is_set_against_torch_each_library_and_the_floor(card, capsys):
    suite, figures = raced("moe", "^training: (Mixtral.* skewed|gpt-oss-20b [0-9])", "--peers", "glue.py")
    assert len(suite["rows"]) == 3 and suite["family_summaries"]["training"]["ours"]["geomean"] == pytest.approx(
        1.5, 0.01
    )
    floor_us = 3 * 6 * 64 * 2 * 128 * 128 / RATES[1]
    expected = {"share of the floor": floor_us / US["ours"], "speedup over Near": 1.1, "speedup over Far": 2}
    expected |= {"peak memory, ours over torch": 0.75, "peak memory, ours over Far": 0.5}
    assert {name: figures[f"training: {name}"] for name in expected} == pytest.approx(expected, rel=0.01)
    assert "training: speedup over Near" in capsys.readouterr().out


def test_few_tokens_are_floored_by_the_bytes_of_their_experts(card):
    suite, _ = raced("moe", "^1 token.*Qwen3")
    assert [row["floor_us"] * RATES[0] for row in suite["rows"]] == [size * 2 * 3 * 128**2 + 512 for size in (2, 1)]
    assert [set(row["timings"]) for row in suite["rows"]] == [{"torch", "ours", "auto"}, {"ours", "auto"}]


def test_fp8_training_is_checked_and_timed(card):
    suite, _ = raced("moe", "^training, FP8: Qwen3.* even", "--backend", "auto")
    assert [row["timings"]["ours"]["peak_bytes"] for row in suite["rows"]] == [3 * 2**20] * 2


def test_both_dense_layers_are_set_against_compiled_torch(card):
    suite, _ = raced("mlp", "GPT-2 small (64|1) |8B 64 .*training")
    assert suite["family_summaries"].keys() == {"training", "training, FP8", "1 to 64 tokens"}
    for row in suite["rows"]:
        assert row["ratios"] == pytest.approx({"ours": 1.5, "auto": 1.5, "linears": 1.2}, rel=0.01)


@pytest.mark.newest
def test_the_compiled_baseline_is_right():
    case = shrunk(MLP[0])
    layer_suites.against_compiled_mlp(case, "torch")[0].check(case.operands("cpu"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("moe --only (", "--only '(' is no regular expression"),
        ("moe --only Falcon", "matches no case; a case reads like '1 token: Qwen3"),
        ("moe host --only Qwen3", "cannot divide `host`"),
        ("collective --only Qwen3", "--only cannot time the suite 'collective'"),
    ],
)
def test_a_bad_selection_is_refused_before_anything_runs(card, capsys, line, words):
    assert bench(*line.split()) == 2 and words in " ".join(capsys.readouterr().err.split()) and not card.calls


def test_a_layer_is_rehearsed_once_for_both_routings_and_waits_for_room(card, monkeypatch):
    operands, shortages = MoeCase.operands, [torch.OutOfMemoryError()] * 2

    def when_there_is_room(case, device):
        if shortages:
            raise shortages.pop()
        return operands(case, device)

    monkeypatch.setattr(MoeCase, "operands", when_there_is_room)
    monkeypatch.setattr(rehearsal, "_PAUSE_S", 0)
    rehearsal.rehearse(MoeTorch("torch", "baseline", replace(SMALL_LAYER, skewed=each), {}) for each in (True, False))
    assert len(card.calls) == 1 and not shortages


def test_seeds_share_the_experts_but_not_a_dense_layer_s_weights():
    first, second = (replace(SMALL_LAYER, tokens=1).operands("cpu", seed) for seed in range(2))
    assert first.inputs.gate_up is second.inputs.gate_up and (first.expert_ids != second.expert_ids).all()
    first, second = (MlpCase(1, hidden=8, intermediate=8).operands("cpu", seed) for seed in range(2))
    assert not torch.equal(first.inputs.down, second.inputs.down)


@pytest.mark.parametrize("case", [case for case in MOE if case.family == "8192 tokens"], ids=str)
def test_routing_is_even_or_skewed_and_leaves_no_expert_idle(case):
    ids, weights = case.routing()
    loads = ids.flatten().bincount(minlength=case.experts).float()
    assert loads.min() > 0 and (
        1.4 < loads.max() / loads.mean() < 9 if case.skewed else loads.max() < 1.3 * loads.mean()
    )
    assert (ids.sort().values.diff() > 0).all() and torch.allclose(weights.sum(1), torch.ones(case.tokens))


def test_gpt_oss_is_stored_as_published_and_reaches_its_clamp():
    case = replace(SMALL_LAYER, gpt_oss=True, backward=False)
    x, gate_up, down, _, gate_up_bias, down_bias = case.operands("cpu").inputs
    assert gate_up.mT.is_contiguous() and down.mT.is_contiguous()
    assert (gate_up_bias.shape, down_bias.shape) == ((4, 64), (4, 64))
    assert (x @ gate_up[0].T).max() > case.activation.limit


@pytest.mark.parametrize("name", ["out", "x", "gate_up", "down", "expert_weights", "gate_up_bias", "down_bias"])
@pytest.mark.parametrize("factor", [0.0, 1.25, math.nan])
def test_one_wrong_row_of_a_layer_fails(name, factor):
    case = replace(SMALL_LAYER, gpt_oss=True)
    operands = case.operands("cpu")
    out, gradients = MoeTorch("torch", "baseline", case, {})(operands)
    assert_layer_accurate(out, gradients, operands, case.activation)
    wrong = out if name == "out" else getattr(gradients, name)
    wrong[(1,) * (wrong.dim() - 1)] *= factor
    with pytest.raises(AssertionError, match="the result" if name == "out" else f"gradient of {name}"):
        assert_layer_accurate(out, gradients, operands, case.activation)


@pytest.mark.parametrize("factor", [0.0, 1.25, math.nan])
def test_a_wrong_row_of_an_fp8_layer_fails(factor):
    case = replace(shrunk(SMALL_LAYER), backward=False, precision="fp8")
    operands = case.operands("cpu")
    out, _ = MoeTilewright("ours", "ours", case, {})(operands)
    case.verify_other(lambda _: (out, None), operands)
    out[out.norm(dim=1).argmax()] *= factor
    with pytest.raises(AssertionError, match="of the result"):
        case.verify_other(lambda _: (out, None), operands)


def test_a_peer_s_expert_layer_is_checked_too():
    def check(case, gain):
        def prepare(operands):
            out = layer_suites.torch_moe(operands.inputs, operands.expert_ids, case.activation)
            return PeerCall(list, lambda: (gain * out, None))

        Peer("layer", "peer", case, prepare, Path()).check(case.operands("cpu"))

    forward = replace(SMALL_LAYER, backward=False)
    check(forward, 1.0)
    for wrong, gain, words in ((forward, 1.2, "away from"), (SMALL_LAYER, 1.0, "no gradients")):
        with pytest.raises(AssertionError, match=words):
            check(wrong, gain)


@pytest.fixture
def glue(monkeypatch, tmp_path):
    """The files of glue by their peers' names, on stand-ins. `configs` has those that vLLM's kernel was given."""
    pytest.importorskip("triton")
    configs = []
    modules, operators = fake_expert_peers.vllm(tmp_path, configs)
    modules |= fake_expert_peers.triton_kernels() | fake_expert_peers.sonic_moe() | fake_expert_peers.quack()
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    for name, namespace in operators.items():
        monkeypatch.setattr(torch.ops, name, namespace)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H200")
    files = ("vllm_experts.py", "triton_kernels_experts.py", "sonic_moe.py", "quack_dense.py")
    return {each.name: each for each in (load_glue.__wrapped__(GLUE / name) for name in files)} | {"configs": configs}


@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("vLLM", {"tokens": 1}),
        ("vLLM", {"tokens": 9, "precision": "fp8"}),
        ("triton_kernels", {"tokens": 9}),
        ("SonicMoE", {}),
        ("SonicMoE", {"backward": True}),
        ("SonicMoE", {"backward": True, "precision": "fp8"}),
    ],
    ids=str,
)
def test_each_peer_gets_the_layer_in_its_own_layouts(glue, name, work):
    case = replace(MoeCase(512, experts=4, top_k=2, hidden=256, intermediate=128), **work)
    (peer,) = glue[name].peers(case)
    peer.check(case.operands("cpu"))


def test_each_peer_takes_only_what_it_can_do_whole(glue):
    def taken(name):
        cases = [case for case in (*MOE, *MLP, *SUITES["grouped"].cases) if glue[name].contenders(case)]
        assert all(case in MOE and not case.gpt_oss for case in cases)
        return Counter(case.family for case in cases)

    forward = {"1 token": 6, "2 tokens": 6, "8 to 512 tokens": 36, "8192 tokens": 12}
    assert taken("triton_kernels") == forward
    assert taken("vLLM") == forward | {f"{family}, FP8": count * 5 // 6 for family, count in forward.items()}
    assert taken("SonicMoE") == {"8 to 512 tokens": 12, "8192 tokens": 12, "training": 24, "training, FP8": 24}


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_quack_gets_a_dense_product_in_its_own_layouts(glue, activation):
    case = Case(128, 96, 48, activation=activation)
    (peer,) = glue["QuACK"].peers(case)
    peer.check(case.operands("cpu"))


def test_quack_takes_only_what_it_can_do_whole(glue):
    suites = ("short-k", "decode", "random-odd", "fp32", "fp8", "four-bit", "grouped", "moe")
    taken = Counter(case.family for name in suites for case in SUITES[name].cases if glue["QuACK"].contenders(case))
    assert taken == {"plain": 8, "swiglu": 4}


def test_vllm_also_borrows_the_nearest_tuned_configuration(glue, tmp_path):
    (tmp_path / "configs").mkdir()
    names = ("N=32,device_name=NVIDIA_H100_80GB_HBM3", "N=32,device_name=NVIDIA_H200", "N=999,device_name=NVIDIA_H200")
    for number, name in enumerate((*names, "N=32,device_name=NVIDIA_H200,dtype=fp8_w8a8")):
        by_tokens = {"triton_version": "3", "1": {"file": -1}, "64": {"file": number}}
        (tmp_path / "configs" / f"E=4,{name}.json").write_text(json.dumps(by_tokens))
    case = replace(SMALL_LAYER, backward=False)
    for peer in glue["vLLM"].peers(case):
        peer.prepare(case.operands("cpu")).run()
    assert glue["configs"] == [fake_expert_peers.OWN_CONFIG] * 2 + [{"file": 1}] * 2


@pytest.mark.gpu
@pytest.mark.much_memory
def test_the_layers_on_the_gpu_beside_the_peers_that_are_installed(tmp_path):
    """It sets times against the card's measured rates, so run it with nothing else on the card."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the FP8 cases and the glue are for Hopper")
    only = "Qwen3.* (1|8192) tokens? .*even|GPT-2 small 16384"
    options = ["moe", "mlp", "--only", only, "--peers", GLUE, "--json", tmp_path / "out.json"]
    subprocess.run([sys.executable, "-m", "tilewright", "bench", *options], check=True, cwd=ROOT / "src")
    rows = [row for suite in json.loads((tmp_path / "out.json").read_text())["suites"] for row in suite["rows"]]
    assert len(rows) == 8 and all(0.05 < row["floor_us"] / row["timings"]["ours"]["us"] < 1.2 for row in rows)
