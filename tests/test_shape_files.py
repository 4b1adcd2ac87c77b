"""Shape files: the reader, and the commands that take `--shapes`."""

import json
import tracemalloc
from dataclasses import replace

import pytest
import torch

from tilewright.bench.cases import DTYPES, LAYOUTS, Case
from tilewright.bench.collective_cases import CollectiveCase
from tilewright.bench.contenders import Torch
from tilewright.bench.grouped_cases import PASSES
from tilewright.cli import bench, bench_node, main
from tilewright.planning.devices import CPU
from tilewright.shapes import ShapeFileError, read_shapes, reader

CLEAN = "m,n,k,layout\n4096,512,64,row-col\n8,16,32,col-row\n"
OBJECTS = [{"m": 4096, "n": 512, "k": 64, "layout": "row-col"}, {"m": 8, "n": 16, "k": 32, "layout": "col-row"}]
ROCM = (
    "- {'M': 4096, 'N': 512, 'K': 64, 'rowMajorA': 'T', 'rowMajorB': 'N', 'BLOCK_SIZE_M': 64, 'time(us)': '7.5'}\n"
    "- M: 8\n  N: 16\n  K: 32\n  rowMajorA: N\n  rowMajorB: T\n"
)
FLUX = (
    "====== Profiling Results =======\n"
    "GemmMeta(dtype=GemmDTypeConfig(a=BF16,b=BF16,c=Void),comm_op=ReduceScatter,gemm_layout=RRR,impl=GemmV3)\n"
    "RuntimeConfig(m=512,n=256,k=64,comm_spec=ReduceScatterRuntimeConfig(world_size=8,nnodes=1))\n"
    " * TopK=1 (9.000 µs): GemmHParams(comm_spec=None,tile_shape=(128,256,64))\n"
)
EXPLOSION = "a0: &a0 [{m: 1}]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content):
        (tmp_path / "shapes.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        return "shapes.txt"

    return write


@pytest.fixture
def run(file, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def command(words, content):
        with pytest.raises(SystemExit) as ending:
            main([*words.split(), "--shapes", file(content)])
        return ending.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def raced(monkeypatch):
    """What `bench` would have raced."""
    found = []
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(bench, "select_backend", lambda backend: "triton")
    monkeypatch.setattr(bench, "run_and_report", lambda suites, *_: found.extend(suites))
    monkeypatch.setattr(bench_node, "run_and_report", lambda seat, cases, *_: found.extend(cases))
    return found


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", "\r\n").replace("4096", "4096,0").encode("utf-8-sig"),
        CLEAN.replace(",", "   "),
        f"```csv\n{CLEAN}```\n",
        'Shapes: a, b\n\nName, "M" , N ,K,Layout\n#1, 4096.0 ,"512",64,RCR\n,,,,\n# no\nb,8,16,32,Col_Row\nTotal,9,9,9',
        "trans,M,N,K,TFLOPS,us\nTN,4096,512,64,1.5,2\ntrans,M,N,K,TFLOPS,us\nNT,8,16,32,1.5,2\n",
        "m,n,k,layout,groups\n4096,512,64,row-col,\n\ufeffLayout,K,N,M\ncol-row,32,16,8\n",
        "# m,n,k,layout\n4096,512,64,row-col\n# k,n,m,layout\n32,16,8,col-row\n",
        f"M: tokens, N: out, K: in\n{CLEAN}",
        f"Llama 3 - K: hidden size\nGEMM shapes, M, N, K\n{CLEAN}",
        "[Llama 3] shapes\n" + CLEAN.replace(",", " "),
        CLEAN.replace("row-col", "row-col # first, and m, n, k"),
        CLEAN.replace(",", " ").replace("row-col", "row-col # the first"),
        CLEAN.replace("\n8", "\n# k, n, m\n8"),
        "name,m,n,k,layout,\n#1 qkv,4096,512,64,row-col,a remark\nout,8,16,32,col-row\n",
        "Tuning 2 sizes\nSIZE: 4096 512 64 TN nConfigs: 9\nSIZE: 8 16 32 NT nConfigs: 9\n",
        ROCM,
        f"My shapes\n# M, N, K\n{ROCM}",
        f"```yaml\n{ROCM}```".replace("M: 8", "M:\xa08"),
        "- &a {m: 4096, n: 512, k: 64, layout: row-col}\n- {<<: *a, M: 8, n: 16, k: 32, layout: col-row}",
        json.dumps(OBJECTS, indent="\t"),
        json.dumps({"layout": "row-col", "shapes": [{"m": 4096.0, "n": "512", "k": 64, "x": "😀}"}, OBJECTS[1]]}),
        "\n".join(map(json.dumps, OBJECTS)),
        str(OBJECTS),
    ],
)
def test_every_form_reads_the_same(file, content):
    found = [(shape.m, shape.n, shape.k, shape.layout) for shape in read_shapes(file(content))]
    assert found == [(4096, 512, 64, "row-col"), (8, 16, 32, "col-row")]


def test_it_knows_every_name_that_the_commands_do(file):
    for field, place, names in (
        ("dtype", "dtype", DTYPES),
        ("layout", "layout", LAYOUTS),
        ("pass", "pass_name", PASSES),
    ):
        rows = "".join(f"8,8,8,{'2' * (field == 'pass')},{name}\n" for name in names)
        assert [getattr(each, place) for each in read_shapes(file(f"m,n,k,groups,{field}\n{rows}"))] == list(names)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("m,n,k\n\n8,x,8", "line 3: n 'x' is not a whole number; write"),
        ("m,n,k\n8,8,0", "line 2: k '0' is out of range"),
        ("m,n,k\n8,8", "line 2: k is missing"),
        ("m,n,k\n4.096,8,8", "line 2: m '4.096' could have"),
        ("m,n,k\n#REF!,8,8", "line 2: m '#REF!'"),
        ("m,n,k\n4,096,8,8", "line 2: '8' lies beyond"),
        ("m,n,k,\n8,192,8,64", "line 2: '64' lies beyond"),
        ("m,n,k,note\n4,096,8,8", "line 2: n '096' looks like the end of a number"),
        ("m n k groups batch\n8 8 8        4", "line 2: spaces cannot show"),
        ("- {m: a, n: b, k: c}", "line 1: m 'a'"),
        ('m,n,k,note\n8,8,8,"open\n8,8,8,x', "line 2: the row cannot be split"),
        ("m,n,k,M\n8,8,8,8", "line 1: m is given twice"),
        ("m,n\n8,8", "no column k"),
        ("m,n,k,layout\n8,8,8,TN", "layout 'TN' is unknown; use one of row-col"),
        ("m,n,k,pass\n8,8,8,wgrad", "add groups"),
        ("m,n,k,dtype\n8,8,8,\x1b[31m[/red]", r"dtype '\x1b[31m[/red]'"),
        ('[{"m": 8, "n": 8, "k": 8, "x": {}},\n {"m": true, "n": 8, "k": 8}]', "line 2: m 'true'"),
        ("- {m: 4,096, n: 8, k: 8}", "'096' stands alone"),
        (ROCM.replace("rowMajorB: T", ""), "line 2: rowMajorB is missing"),
        ("- {m: !!python/object/apply:int [8], n: 8, k: 8}", "not plain data"),
        (EXPLOSION, "expands the file too far"),
        ("[" * 100_000, "nests"),
        ("- " * 100_000, "nests"),
        (FLUX.replace("a=BF16", "a=S4"), "line 2: dtype 'S4'"),
        (FLUX[: FLUX.index("4,comm_spec")], "line 3: RuntimeConfig"),
        ("8,8,8", "header such as m,n,k"),
        ("m,n,k\n", "has no problems"),
        (" \n", "is empty"),
        (b"PK\3\4\0\0", "is not text"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_refusal_is_one_plain_line(file, content, words):
    with pytest.raises(ShapeFileError) as refusal:
        list(read_shapes(file(content)))
    message = str(refusal.value)
    assert message.startswith("'shapes.txt'") and words in message and message.isprintable()


@pytest.mark.parametrize(("name", "words"), [("", "is a folder"), ("absent.csv", "No such file")])
def test_a_path_that_is_no_file(tmp_path, name, words):
    with pytest.raises(ShapeFileError, match=words):
        next(read_shapes(tmp_path / name))


@pytest.mark.parametrize("content", ["m,n,k\n" + "8,8,8\n" * 11, ROCM * 6, FLUX * 11], ids=["csv", "yaml", "flux"])
def test_too_many_rows_are_refused_before_the_first(file, monkeypatch, content):
    monkeypatch.setattr(reader, "MAX_ROWS", 10)
    with pytest.raises(ShapeFileError, match="more than 10 rows"):
        next(read_shapes(file(content)))


def test_a_table_is_not_held_in_memory(file, monkeypatch):
    monkeypatch.setattr(reader, "_CHUNK", 1024)
    path = file("m,n,k,note\n" + f"8,8,8,{'x' * 500}\n" * 2000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_shapes(path)) == 2000
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("command", ["explain --device h100", "bench", "sweep --model-only --device h100"])
@pytest.mark.parametrize(
    "content", ["m,n,k,dytpe,transA\n8,8,8,fp32,T", "- {m: 8, n: 8, k: 8, dytpe: fp32, transA: T}"]
)
def test_names_that_are_no_fields_are_noted_once(run, raced, command, content):
    status, _, notes = run(command, content)
    assert status == 0 and notes.count("no field has such a name: 'dytpe', 'transA'\n") == 1
    assert "note" not in run(f"{command}{' --out other.jsonl' * command.startswith('sweep')}", CLEAN)[2]


def test_an_option_replaces_a_grouped_rows_layout_and_a_new_pass_brings_its_own(run):
    content = "m,n,k,groups,layout\n64,64,64,4,col-row"
    assert run("explain --layout col-col", content)[1].startswith("64x64x64 in 4 groups forward col-col:")
    assert run("explain --pass dgrad", content)[1].startswith("64x64x64 in 4 groups dgrad:")


def test_explain_prints_a_line_for_each_problem(run):
    content = "m,n,k,groups,pass,world_size\n1100,512,64\n512,64,64,4,wgrad\n64,64,64,,,8"
    status, printed, _ = run("explain --device h100 --dtype fp16", content)
    labels = ["1100x512x64 fp16", "512x64x64 in 4 groups wgrad fp16", "64x64x64 fp16, one rank of 8 in a collective"]
    assert status == 0 and [line.split(":")[0] for line in printed.splitlines()] == labels


@pytest.mark.parametrize(
    ("command", "content", "words"),
    [
        ("explain", CLEAN + "8,8,x", "line 4: k 'x'"),
        ("bench", CLEAN + "8,8,x", "line 4: k 'x'"),
        ("bench", CLEAN + "2147483647,2147483647,8", "smaller sizes"),
        ("bench", "m,n,k,world_size,bias\n8,8,8,2,yes", "line 2: bias"),
        ("bench --json shapes.txt", CLEAN, "overwrite"),
        ("explain 8x8x8", CLEAN, "either"),
        ("explain --plot plan.png", CLEAN, "one plan"),
    ],
)
def test_a_refusal_comes_first(run, raced, command, content, words):
    status, printed, error = run(command, content)
    assert (status, printed, raced) == (2, "", []) and words in error


def test_bench_sorts_problems_into_suites(run, raced):
    status, _, note = run("bench 8x8x8", "m,n,k,groups,world_size\n16,8,8\n16,8,8\n32,8,8,2\n64,8,8,,2")
    assert status == 0 and "1 problem with a world size" in note
    assert {suite.name: [case.m for case in suite.cases] for suite in raced} == {
        "shapes": [8, 16],
        "grouped-shapes": [32],
    }


@pytest.mark.parametrize("command", ["bench", "bench collective"])
def test_a_flux_log_goes_to_the_collective_suite(run, raced, command):
    assert "world_size 8, but runs on 1 rank" in run(command, FLUX * 2)[2]
    assert raced == [CollectiveCase(512, 256, 64, dtype="bf16", layout="row-row", collective="reduce_scatter", ranks=1)]


@pytest.mark.parametrize("changes", [{}, {"bias": True}, {"bias": True, "activation": "swiglu"}])
def test_the_baseline_takes_a_batch(changes):
    case = replace(Case(4, 8, 16, dtype="fp32", batch=3), **changes)
    Torch("torch", "baseline", case).check(case.operands("cpu"))


def test_bench_honours_the_fields_that_a_recorded_file_has(run, raced):
    content = "m,n,k,groups,pass,activation,preact,out_dtype\n24,16,8,,,gelu,true\n40,16,8,3,wgrad,,,fp32"
    assert run("bench", content)[0] == 0
    (suite,) = raced
    assert list(map(str, suite.cases)) == ["24x16x8 gelu preact", "40x16x8 in 3 groups wgrad out_dtype=fp32"]
    for case in suite.cases:
        baseline, ours = suite.contenders(case, "auto")
        baseline.check(case.operands("cpu")), ours.check(case.operands("cpu"))
        assert ours.plans("cpu")[""].problem == case.product.problem_on(CPU)
