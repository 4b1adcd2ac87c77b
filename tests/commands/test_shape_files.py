"""Shape files: the reader, and the commands that take `--shapes`."""

import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tilewright.commands.bench.candidates import Torch
from tilewright.commands.bench.cases import DTYPES, LAYOUTS, PASSES, Case, CollectiveCase
from tilewright.commands.cli import bench, main, node
from tilewright.planning.devices import CPU
from tilewright.shapes import ShapeFileError, read_shapes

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
FLUX_FP8 = FLUX.replace("a=BF16,b=BF16,c=Void)", "a=E4M3,b=E5M2,c=Void,d=BF16),impl_spec=GemmV3Meta(fast_accum=1)")
BLAS = "[0]:transA,transB,batch_count,m,n,k,a_type,b_type,d_type,scaleA,scaleB,activation_type\n"
ONE, TWO = "{m: 1, n: 2, k: 3}", "{m: 4, n: 5, k: 6}"
RELEASED = Path(__file__).parents[1] / "released" / "shapes"
EXPLOSION = "a0: &a0 [{m: 1}]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content, suffix=".txt"):
        (tmp_path / f"shapes{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
        return f"shapes{suffix}"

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
    monkeypatch.setattr(node, "run_and_report", lambda seat, cases, *_: found.extend(cases))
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
        f"Shapes, k: 4096 throughout\n{CLEAN}",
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


def read(path):
    """Each problem as text, and all the notes."""
    notes = []
    return [str(shape) for shape in read_shapes(path, notes.append)], "\n".join(notes)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".txt", ".json", ".jsonl", ".yaml"])
def test_what_release_0_2_recorded_is_read_whole(suffix):
    assert read(RELEASED / f"recorded{suffix}") == (
        [
            "24x48x32",
            "8x16x32 fp16 gelu bias",
            "8x40x16 row-row batch=3 out_dtype=fp32 scaled",
            "8x64x32 swiglu interleaved limit=7.0 up_offset=-1.0",
            "48x32x16 in 4 groups forward",
            "16x48x32 e4m3 b_dtype=e5m2 scale_a=row scale_b=row fast_accum",
        ],
        "",
    )


@pytest.mark.parametrize(("name", "rows_each"), [("tuning.csv", 3), ("tuning.json", 1)])
def test_the_rankings_of_release_0_2_are_shape_files(name, rows_each):
    assert read(RELEASED / name)[0] == ["640x896x24576"] * rows_each + ["333x1001x515"] * rows_each


@pytest.mark.parametrize(
    ("suffix", "content", "problems"),
    [
        (".yaml", f"defaults: {{dtype: fp16}}\nshapes: [{ONE}, {TWO}]", ["1x2x3 fp16", "4x5x6 fp16"]),
        (".yaml", "defaults: {n: 2, k: 3}\nshapes: [{m: 1}, {m: 4, k: 6}]", ["1x2x3", "4x2x6"]),
        (".yaml", "k: 3\nshapes: [{n: 2, shapes: [{m: 1}, {m: 4}]}]", ["1x2x3", "4x2x3"]),
        (".yaml", f"- {ONE}\n---\n- {TWO}", ["1x2x3", "4x5x6"]),
        (".json", '{"m": 1, "n": 2, "k": 3}\n\ufeff[{"m": 4, "n": 5, "k": 6}]', ["1x2x3", "4x5x6"]),
        (".csv", "B,M,N,K\n4,1,2,3", ["1x2x3 batch=4"]),
        (".CSV", "# SIZE: 8 8 8 TN\nm,n,k\n1,2,3 # SIZE: 8 8 8 TN", ["1x2x3"]),
        (".csv", "m,n,k,batch\n128,256,512,4", ["128x256x512 batch=4"]),
        (".csv", "m,n,k\n4.096E+03,1e3,8", ["4096x1000x8"]),
        (".txt", "m n k batch\n128 256 512 4", ["128x256x512 batch=4"]),
        (".log", "SIZE: 1 2 3 TN\n# SIZE: 8 8 8 TN\nSIZE: 4 5 6 TT", ["1x2x3", "4x5x6 row-row"]),
        (".csv", BLAS + " T,N,4,1,2,3,f16_r,f16_r,f16_r,0,0,relu", ["1x2x3 fp16 relu batch=4 out_layout=col"]),
        (
            ".log",
            BLAS + "N,T,1,1,2,3,f8_r,bf8_r,f16_r,1.0,2,none",
            ["1x2x3 e4m3 col-row out_dtype=fp16 out_layout=col b_dtype=e5m2 scale_a=tensor scale_b=row"],
        ),
        (".yaml", "- {M: 1, N: 2, K: 3, transA: N, transB: N, d_type: f32_r}", ["1x2x3 fp32 col-col out_layout=col"]),
    ],
)
def test_all_is_read_and_nothing_is_noted(file, suffix, content, problems):
    assert read(file(content, suffix)) == (problems, "")


@pytest.mark.parametrize(
    ("log", "fields"),
    [
        (FLUX_FP8, {"dtype": "e4m3", "b_dtype": "e5m2", "fast_accum": True}),
        (FLUX_FP8.replace("E5M2", "E4M3").replace("accum=1", "accum=0"), {"dtype": "e4m3"}),
        (FLUX_FP8.replace("E4M3,b=E5M2", "S8,b=S8").replace("m=1", "m=0"), {"dtype": "int8", "out_dtype": "bf16"}),
        (FLUX_FP8.replace("E4M3,b=E5M2", "BF16,b=BF16"), {"dtype": "bf16"}),
    ],
)
def test_a_flux_log_gives_its_dtypes_and_accumulation(file, log, fields):
    rest = {"m": 512, "n": 256, "k": 64, "layout": "row-row", "world_size": 8, "collective": "reduce_scatter"}
    assert [shape.fields() for shape in read_shapes(file(log))] == [rest | fields]


@pytest.mark.parametrize(
    ("content", "problems", "words"),
    [
        (f"mlp: [{ONE}]\nhead: {TWO}", ["1x2x3", "4x5x6"], "set no field: 'mlp', 'head' (line 1); write"),
        (f"mlp: [{ONE}]\nlate: {{more: [[{TWO}]]}}", ["1x2x3", "4x5x6"], "'more' (line 2)"),
        (f"dytpe: fp16\nshapes: [{ONE}]", ["1x2x3"], "such a name: 'dytpe' (line 1); rename"),
        (f"common: {{dtype: fp16}}\nshapes: [{ONE}]", ["1x2x3"], "such a name: 'common'"),
        (f"shapes: [{ONE}]\nmore: [[4, 5, 6]]", ["1x2x3"], "such a name: 'more'"),
        (f"- {{m: 1, n: 2, k: 3, tile: {TWO}}}", ["1x2x3"], "such a name: 'tile'"),
        ("base: &b {n: 2, k: 3}\nshapes: [{<<: *b, m: 1}]", ["1x2x3"], "merges them: 'base' (line 1)"),
        (f"defaults: &d {{dtype: fp16}}\nshapes: [{{<<: *d, {ONE[1:]}, {TWO}]", ["1x2x3 fp16", "4x5x6"], "'defaults'"),
        (f"4x5x6\n- {ONE}", ["1x2x3"], "not read as problems: '4x5x6' (line 1)"),
        ("op,m,n,k\nmm,1,2,3\nmean,4,5,6\nsum,7,8,9", ["1x2x3"], "'mean,4,5,6' (line 3), 'sum,7,8,9' (line 4); rename"),
        ("4,5,6\nm,n,k\n1,2,3\nMeasured in 2026", ["1x2x3"], "'4,5,6' (line 1), 'Measured in 2026' (line 4); write"),
        ("m,n,k,\n1,2,3,fp16", ["1x2x3"], "'column 4' (line 2)"),
        ("A,B,M,N,K\nfp16,fp16,1,2,3", ["1x2x3"], "'A', 'B' (line 1)"),
        ("m,n,k,us\n128,256,512,14", ["128x256x512"], "'us' (line 1)"),
        ("name m n k batch\nqkv 128 256 512 4", ["128x256x512 batch=4"], "'name' (line 1)"),
        ("SIZE: 1 2 3 TN\nSIZ: 4 5 6 TN", ["1x2x3"], "'SIZ: 4 5 6 TN' (line 2)"),
        ("SIZE: 1 2 3 TN\nRuntimeConfig(m=4,n=5,k=6)", ["1x2x3", "4x5x6"], "layout: 'RuntimeConfig' (line 2); paste"),
        ("RuntimeConfig(m=4,n=5,k=6)\nGemmMeta(a=FP16)", ["4x5x6"], "'GemmMeta' (line 2)"),
        ("GemmMeta(a=FP16,c=FP16)\nRuntimeConfig(m=4,n=5,k=6)", ["4x5x6 fp16"], "'c=FP16' (line 1)"),
        ("SIZE: 1 2 3 TN\n" + "".join(f"step {i}\n" for i in range(999)), ["1x2x3"], "more (line 59); write"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_what_is_not_read_is_named(file, content, problems, words):
    found, notes = read(file(content))
    assert found == problems and words in notes and len(notes) < 2000


@pytest.mark.parametrize(
    ("suffix", "content", "words"),
    [
        (".csv", "Shapes, k: 4096 throughout\nm,n\n8,8", "line 2: the header has no column k"),
        (".csv", ROCM, "name it .json, .yaml or .log"),
        (".json", CLEAN, "give a table the suffix .csv"),
    ],
)
def test_a_known_suffix_gives_the_format(file, suffix, content, words):
    with pytest.raises(ShapeFileError, match=words):
        read(file(content, suffix))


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
        ("m,n,k,\n8,192,8,64", "line 2: '8,192,8,64' may have a comma between thousands"),
        ("m,n,k,note\n16,384,128,256", "line 2: '16,384,128,256' may have a comma"),
        ("m,n,k,us\n16,384,128,256\n8,8,8", "line 2: '16,384,128,256' may have a comma"),
        ("m,n,k,us\n16,384,128,256,", "line 2: '16,384,128,256' may have a comma"),
        ("name m n k batch\nlayer 1 128 256 512", "line 2: 'layer 1' may be one label"),
        ("name m n k note\nfc 1 128 256 512", "line 2: 'fc 1' may be one label"),
        ("name  m    n    k    batch\nfc 1  128  256  512", "line 2: 'fc 1' may be one label"),
        ("m,n,k\n4.10E+03,8,8", "line 2: m '4.10E+03' may have been rounded"),
        ("m,n,k\n8,8,8\n8;8;8;fp16", "line 3: m '8;8;8;fp16'"),
        ("m,n,k,transA,transB\n8,8,8,0,1", "line 2: transA '0' is unknown"),
        ("m,n,k,transA\n8,8,8,T", "give both transA and transB"),
        ("m,n,k,trans,transA,transB\n8,8,8,TT,T,N", "row-row by trans but row-col by transA and transB"),
        (f"mlp: [{ONE}]\nhead: {{m: 4, n: 5}}", "line 2: k is missing"),
        (f"dtype: fp32\ndefaults: {{dtype: fp16}}\nshapes: [{ONE}]", "dtype is given twice"),
        ('{"shapes": [[8, 8, 8]]}', "line 1: this mapping has no m, n or k"),
        (f"- {{{ONE}: 1, m: 4, n: 5, k: 6}}", "in place of a key"),
        ("- &a {m: 1, n: 2, k: 3, x: *a}", "nests"),
        (FLUX.replace(",gemm_layout", "\n,gemm_layout"), "line 2: GemmMeta"),
        ("m,n,k,us\n4,096,8,8", "line 2: n '096' looks like the end of a number"),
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
        ("- " * 100_000 + "m: 8", "nests"),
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
def test_too_many_rows_are_refused(file, monkeypatch, content):
    monkeypatch.setattr("tilewright.shapes.files.MAX_ROWS", 10)
    with pytest.raises(ShapeFileError, match="more than 10 rows"):
        list(read_shapes(file(content)))


def test_a_table_is_not_held_in_memory(file, monkeypatch):
    monkeypatch.setattr("tilewright.shapes.files._HEAD", 1024)
    path = file("m,n,k,note\n" + f"8,8,8,{'x' * 500}\n" * 2000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_shapes(path)) == 2000
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("command", ["explain --device h100", "bench", "sweep --model-only --device h100"])
@pytest.mark.parametrize("content", ["m,n,k,dytpe,lda\n8,8,8,fp32,8", "- {m: 8, n: 8, k: 8, dytpe: fp32, lda: 8}"])
def test_names_that_are_no_fields_are_noted_once(run, raced, command, content):
    status, _, notes = run(command, content)
    assert status == 0 and notes.count("no field has such a name: 'dytpe', 'lda' (line 1); rename") == 1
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
        baseline, ours = suite.candidates(case, "auto")
        baseline.check(case.operands("cpu")), ours.check(case.operands("cpu"))
        assert ours.plans("cpu")[""].problem == case.workload.problem_on(CPU)


def test_a_row_whose_label_makes_it_a_comment_is_noted(file):
    notes = []
    (shape,) = read_shapes(file("name,m,n,k\n#qkv,1,2,3\n# a, b, c, d\nout,4,5,6\n"), notes.append)
    (note,) = [each for each in notes if "comments" in each]
    assert shape.m == 4 and "'#qkv,1,2,3' (line 2);" in note


@pytest.mark.parametrize(
    ("shared", "own", "dtypes"),
    [
        ("dtype: fp16", "a_type: bf16_r, b_type: bf16_r", ("bf16", None)),
        ("a_type: bf16_r", "dtype: fp16", ("fp16", None)),
        ("d_type: f32_r", "a_type: bf16_r", ("bf16", "fp32")),
        ("", "a_type: null, dtype: fp16", ("fp16", None)),
        ("", "d_type: fp16", ("fp16", None)),
    ],
)
def test_dtype_is_never_taken_for_the_type_of_the_result(file, shared, own, dtypes):
    (shape,) = read_shapes(file(f"{shared}\nshapes:\n- {{m: 7, n: 8, k: 9, {own}}}\n", ".yaml"))
    assert (shape.dtype, shape.out_dtype) == dtypes


def test_two_names_of_one_dtype_must_agree(file):
    with pytest.raises(ShapeFileError, match="line 2: a_type is bf16 but dtype is fp16"):
        list(read_shapes(file("m,n,k,dtype,a_type\n1,2,3,fp16,bf16_r\n")))
