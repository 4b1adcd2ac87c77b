"""`bench --peers`: the seam with a stand-in peer, and DeepGEMM's glue against a stand-in for its module."""

import json
import os
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

import fake_deep_gemm
import pytest
import torch
from command_line import InlinePool, bench
from manual import ROOT
from mock_cuda import LEAD_IN, MockCuda

import tilewright as tw
from tilewright.commands.bench import environment, fp8, rehearsal
from tilewright.commands.bench.cases import Case, GroupedCase, ShapeCase
from tilewright.commands.bench.peers import Peer, load_glue
from tilewright.commands.bench.runner import with_peers
from tilewright.commands.bench.suites import SUITES
from tilewright.measure import baselines

GLUE = ROOT / "benchmarks" / "peers"
US = {"torch": 300.0, "hopper": 200.0, "auto": 100.0, "Slow": 400.0, "Quick": 150.0}
STAND_IN = """
import functools
from stand_in_library import multiply, rearrange
from tilewright.commands.bench.peers import PeerCall

NAME, VERSION = "StandIn", "7.1"

def prepare(name, operands):
    a, out = rearrange(operands.a), operands.out.new_full(operands.out.shape, float("nan"))
    return PeerCall(lambda: multiply(name, a, operands.b, out), lambda: out)

def contenders(case):
    return {name: functools.partial(prepare, name) for name in ("Slow", "Quick")} if case.m == 16 else {}
"""


@pytest.fixture
def card(monkeypatch, tmp_path):
    """A mock H100, in a folder with the glue of one library that is installed and one that is not."""
    if not environment.has_triton():
        pytest.skip("bench needs Triton")
    cuda, operands, explain, torch_product = MockCuda(monkeypatch), Case.operands, tw.explain, baselines._dense
    cuda.events, cuda.tamper = [], lambda name, out: None

    def multiply(name, a, b, out):
        cuda.events.append(name)
        cuda.launch(name, US[name])
        out.copy_(a.double() @ b.double())
        cuda.tamper(name, out)

    def rearrange(a):
        cuda.launch("rearrange", 1000.0)
        return a.clone()

    monkeypatch.setattr(
        Case, "operands", lambda case, device, seed=0: operands(case, device.replace("cuda", "cpu"), seed)
    )
    monkeypatch.setattr(Case, "operand_sets", 3)
    monkeypatch.setattr(tw, "matmul", lambda a, b, backend, out, **options: multiply(backend, a, b, out))
    monkeypatch.setattr(tw, "explain", lambda a, b, device, **options: explain(a, b, device="h100", **options))
    monkeypatch.setattr(baselines, "_dense", lambda *given: cuda.launch("torch", US["torch"]) or torch_product(*given))
    monkeypatch.setattr(environment, "copy_bandwidth_gb_s", lambda: 3000.0)
    monkeypatch.setattr(rehearsal, "Pool", InlinePool)
    monkeypatch.setitem(sys.modules, "tilewright.measure.precompile", types.SimpleNamespace(precompile=list))
    monkeypatch.setitem(sys.modules, "stand_in_library", types.SimpleNamespace(multiply=multiply, rearrange=rearrange))
    monkeypatch.chdir(tmp_path)
    Path("glue").mkdir()
    Path("glue/stand_in.py").write_text(STAND_IN)
    Path("glue/absent.py").write_text("import a_library_that_is_not_installed")
    Path("glue/_shared.py").write_text("raise SystemExit")
    return cuda


def raced(*arguments):
    status = bench(*arguments, "--peers", "glue", "--json", "out.json")
    document = json.loads(Path("out.json").read_text())
    return status, document, document["suites"][0]["rows"]


def test_ours_and_auto_are_set_against_the_fastest_peer_which_is_named(card, capsys):
    status, document, (taken, declined) = raced("16x32x24", "8x32x24", "--plot", "out.svg")
    assert status == 0 and document["environment"]["versions"]["StandIn"] == "7.1"
    expected = {"ours": 1.5, "auto": 3, "ours over peer": 0.75, "auto over peer": 1.5}
    assert (taken["fastest_peer"], taken["ratios"]) == ("Quick", pytest.approx(expected, rel=0.01))
    assert (declined["fastest_peer"], list(declined["ratios"])) == (None, ["ours", "auto"])
    printed, noted = capsys.readouterr()
    assert any(line.split()[:1] == ["16x32x24"] and "Quick" in line and "0.75" in line for line in printed.splitlines())
    assert "ours speedup over peer (Quick): geomean 0.75" in printed and "over 1 of 2 cases" in printed
    assert "absent.py" in noted and "a_library_that_is_not_installed" in noted


def test_a_peer_compiles_before_any_race_and_only_its_call_is_timed_after_the_lead_in(card):
    raced("8x32x24", "16x32x24")
    assert card.events[:3] == ["Slow", "Quick", "hopper"]
    replayed = {tuple(dict.fromkeys(name for name, _ in kernels)) for kernels in card.replays}
    assert replayed == {(LEAD_IN,), *((LEAD_IN, name) for name in US)}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda card, out: out.mul_(1.1), "away from float64's"),
        (lambda card, out: out[0].fill_(torch.nan), "away from float64's"),
        (lambda card, out: 1 / 0, "ZeroDivisionError"),
        (lambda card, out: card.copy_to_host(), "waits for the GPU"),
    ],
)
def test_a_peer_that_fails_has_no_time_and_costs_no_other(card, fault, words):
    card.tamper = lambda name, out: name == "Quick" and fault(card, out)
    status, _, (row,) = raced("16x32x24")
    assert status == 1 and row["errors"][0].startswith("Quick: ") and words in row["errors"][0]
    assert (row["fastest_peer"], row["ratios"]["ours over peer"]) == ("Slow", pytest.approx(2, rel=0.01))


def test_no_peer_runs_unless_it_is_asked_for_or_where_it_would_do_less(card):
    assert bench("16x32x24") == 0 and "Quick" not in card.events
    glue = [load_glue(Path("glue/stand_in.py").resolve())]
    assert all(with_peers(SUITES[name], glue) is SUITES[name] for name in ("budget", "collective-rank", "host"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("16x32x24 --peers nowhere", "--peers 'nowhere' is no Python file"),
        ("16x32x24 --peers .", "--peers '.' is no Python file"),
        ("budget --peers glue", "cannot join the suite 'budget'"),
        ("collective --peers glue", "--peers cannot time the suite 'collective'"),
    ],
)
def test_bad_peers_are_refused_before_anything_runs(card, capsys, line, words):
    assert bench(*line.split()) == 2 and words in capsys.readouterr().err and not card.events


def test_worker_processes_get_the_glue_and_each_case_once(tmp_path):
    (glue := tmp_path / "signing.py").write_text(
        "import os, pathlib\n"
        "NAME = VERSION = 'Signing'\n"
        "def contenders(case):\n"
        "    with open(pathlib.Path(__file__).with_suffix('.log'), 'a') as log:\n"
        "        print(os.getpid(), case.workload.sizes[:2], file=log)\n"
        "    return {}\n"
    )
    case = SUITES["random-fp8"].cases[-1]
    rehearsal.rehearse(Peer(name, "peer", case, None, glue) for name in ("one", "other"))
    ((process, sizes),) = (line.split(" ", 1) for line in glue.with_suffix(".log").read_text().splitlines())
    assert int(process) != os.getpid() and sizes == str(case.group_sizes[:2])


@pytest.fixture
def deep_gemm(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", fake_deep_gemm)
    monkeypatch.setattr(fake_deep_gemm, "launches", [])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    return load_glue.__wrapped__(GLUE / "deepgemm.py")


def in_blocks(m, k=256, sizes=None, pass_name=None):
    case = fp8.product("", (m, 192, k), fp8.IN_BLOCKS, sizes and len(sizes), pass_name=pass_name)
    return replace(case, group_sizes=sizes)


FORMS = [
    ("bf16 dense", Case(1, 64, 64)),
    ("bf16 grouped", GroupedCase(135, 64, 128, (130, 0, 5))),
    ("bf16 masked", ShapeCase("masked", {"m": 16, "n": 64, "k": 64, "groups": 3, "pass": "masked"})),
    ("fp8 dense", in_blocks(1)),
    ("fp8 dense", in_blocks(7, k=128)),
    ("fp8 dense", in_blocks(64)),
    ("fp8 grouped", in_blocks(135, sizes=(130, 0, 5))),
    ("fp8 grouped", in_blocks(129, k=128, sizes=(128, 1))),
    ("fp8 masked", in_blocks(18, sizes=(18, 0, 5), pass_name="masked")),
]


@pytest.mark.parametrize(("form", "case"), FORMS, ids=str)
def test_deepgemm_gets_each_form_in_its_own_layouts(deep_gemm, form, case):
    operands = case.operands("cpu")
    for peer in deep_gemm.peers(case):
        peer.check(operands)
        peer.adopt([operands])
        peer(operands)
    assert fake_deep_gemm.launches == [(form, "nk", pdl) for pdl in (False, False, True, True)]


def test_deepgemm_takes_only_what_it_can_do_whole(deep_gemm, monkeypatch):
    def share(name):
        return sum(bool(deep_gemm.contenders(case)) for case in SUITES[name].cases), len(SUITES[name].cases)

    for name in ("random-fp8", "random-decode", "random-mid", "grouped-decode"):
        assert share(name)[0] == share(name)[1], name
    assert [share(name)[0] for name in ("odd", "epilogue", "lora", "moe", "random-grouped-odd")] == [0] * 5
    assert (share("grouped"), share("short-k"), share("grouped-sparse")) == ((6, 18), (8, 16), (1, 4))
    assert {case.shape["scale_a"] for case in fp8.FP8 if deep_gemm.contenders(case)} == {"1x128"}
    plain = Case(64, 64, 64)
    others = ({"dtype": "fp16"}, {"layout": "row-row"}, {"batch": 2}, {"k": 72})
    assert deep_gemm.contenders(plain) and not any(deep_gemm.contenders(replace(plain, **each)) for each in others)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    assert not deep_gemm.contenders(plain)


@pytest.mark.gpu
def test_the_real_deepgemm_on_the_gpu(tmp_path):
    pytest.importorskip("deep_gemm")
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the glue is for Hopper")
    forms = ("256,512,512,{},,", "1000,512,512,{},4,forward", "256,512,512,{},4,masked")
    lines = [form.format(precision) for form in forms for precision in ("bf16,,", "e4m3,1x128,128x128")]
    (tmp_path / "shapes.csv").write_text("\n".join(["m,n,k,dtype,scale_a,scale_b,groups,pass", *lines]))
    options = ["--shapes", tmp_path / "shapes.csv", "--peers", GLUE / "deepgemm.py", "--json", tmp_path / "out.json"]
    subprocess.run([sys.executable, "-m", "tilewright", "bench", *options], check=True, cwd=ROOT / "src")
    rows = [row for suite in json.loads((tmp_path / "out.json").read_text())["suites"] for row in suite["rows"]]
    assert len(rows) == 6 and all(row["fastest_peer"].startswith("DeepGEMM") for row in rows)
