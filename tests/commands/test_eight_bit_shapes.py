"""8-bit problems in shape files, recordings, the tuner, records, sweeps and the commands."""

import json

import pytest
import torch
from tuning_doubles import H100, InlineWorker, PaperWorker

import tilewright as tw
from tilewright.commands.cli import main, problems, tune
from tilewright.commands.sweep import rows
from tilewright.commands.sweep.fit import samples_of
from tilewright.commands.sweep.results import read_results
from tilewright.measure.baselines import baseline_for
from tilewright.measure.workload import Workload, blank_outputs
from tilewright.planning.coefficients import BUILT_IN
from tilewright.shapes import Shape, read_shapes
from tilewright.shapes.fields import from_fields
from tilewright.shapes.shape import shape_of
from tilewright.spec.plan import Plan, Request
from tilewright.storage import store
from tilewright.storage.record import versions
from tilewright.tuning import collectives, trials
from tilewright.tuning import worker as tuning_worker

pytestmark = pytest.mark.usefixtures("records_folder")

CPU, SIZES = torch.device("cpu"), {"m": 144, "n": 144, "k": 272}
BY_ROW, IN_BLOCKS = {"scale_a": "row", "scale_b": "row"}, {"scale_a": "1x128", "scale_b": "128x128"}
SHAPES = [
    from_fields(SIZES | fields)
    for fields in (
        {"dtype": "int8"},
        {"dtype": "int8", "out_dtype": "bf16", "bias": "fp32", "layout": "col-row"},
        {"dtype": "int8", **BY_ROW, "groups": 3, "pass": "forward", "bias": True},
        {"dtype": "e4m3", "b_dtype": "e5m2", "fast_accum": True, "out_dtype": "fp32", "a_align": 1},
        {"dtype": "e5m2", "scale_a": "tensor", "scale_b": "row", "batch": 2, "residual": True, "scaled": True},
        {"dtype": "e4m3", **IN_BLOCKS, "activation": "swiglu", "preact": True},
        {"dtype": "e4m3", "scale_a": "128x128", "scale_b": "1x128", "layout": "row-row"},
        {"dtype": "e4m3", **IN_BLOCKS, "groups": 3, "pass": "masked", "weights": 2},
        {"dtype": "e4m3", **BY_ROW, "groups": 3, "pass": "dgrad", "fast_accum": True},
        {"dtype": "e4m3", "scale_a": "1x128", "scale_b": "1x128", "groups": 3, "pass": "wgrad", "m": 512},
    )
]


def run(*arguments):
    with pytest.raises(SystemExit) as ending:
        main([*map(str, arguments)])
    return ending.value.code


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"dtype": "FP8", "b_dtype": "bf8"}, {"dtype": "e4m3", "b_dtype": "e5m2"}),
        ({"dtype": "torch.float8_e4m3fn", "fast_accum": "yes"}, {"dtype": "e4m3", "fast_accum": True}),
        ({"dtype": "S8", "scale_a": "per-token", "scale_b": "column"}, {"dtype": "int8", **BY_ROW}),
        ({"dtype": "E5M2", "world_size": 8}, {"dtype": "e5m2", "world_size": 8}),
    ],
)
def test_the_usual_spellings(given, meant):
    assert from_fields(SIZES | given).fields() == SIZES | meant


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (BY_ROW, "scale_a is for 8-bit operands"),
        ({"dtype": "fp16", "fast_accum": True}, "fast_accum is for 8-bit operands"),
        ({"dtype": "e4m3", "scale_a": "row"}, "scale_b is missing"),
        ({"dtype": "e4m3", "scale_a": "1x32"}, "scale_a '1x32' is unknown; use one of tensor, row"),
        ({"dtype": "int8", "b_dtype": "e4m3"}, "b_dtype 'e4m3' differs"),
        ({"dtype": "int8", **IN_BLOCKS}, "scale_a '1x128' is for FP8"),
        ({"dtype": "int8", "k": 2**17}, "could overflow int32"),
        ({"dtype": "int8", "bias": True}, "bias cannot apply to int32"),
        ({"dtype": "int8", **BY_ROW, "out_dtype": "int32"}, "out_dtype 'int32' is for int8 without scales"),
    ],
)
def test_fields_that_cannot_go_together(fields, words):
    with pytest.raises(ValueError, match=words):
        from_fields(SIZES | fields)


def test_the_ranks_refuse_an_eight_bit_collective():
    assert "dtype 'e4m3'" in collectives.obstacle(Shape(0, 64, 64, 64, "e4m3", world_size=2, collective="all_gather"))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_shape_is_the_call_that_it_runs_and_is_checked_as(shape, tmp_path):
    product = Workload(shape)
    assert shape_of(product.problem_on(H100), Request()) == shape
    tensors = product.checkable(product.operands(CPU))
    blank_outputs(tensors)
    with pytest.raises(AssertionError):
        product.check(tensors, sampled=True)
    with tw.record_shapes(tmp_path / "shapes.csv"):
        product.run(tensors)
    product.check(tensors)
    assert [each._replace(line=0) for each in read_shapes(tmp_path / "shapes.csv")] == [shape]

    exact = tensors.out.double()
    assert (baseline_for(product, tensors).run(tensors) - exact).norm() < 0.02 * exact.norm()


def test_timed_values_fill_the_range_and_give_results_of_order_one():
    product = Workload(from_fields(SIZES | {"dtype": "e4m3", **IN_BLOCKS}))
    tensors = product.operands(CPU)
    product.run(tensors)
    assert tensors.b.float().abs().max() > 400 and 0.7 < tensors.out.float().std() < 1.4


class LosesOneStep(Workload):
    def run(self, tensors, schedule):
        a = tensors.a.clone()
        a[:, :32] = 0 if schedule.band else a[:, :32]
        super().run(tensors._replace(a=a))


def test_a_plan_that_loses_one_step_of_a_long_sum_is_rejected():
    product = LosesOneStep(from_fields({"m": 8, "n": 16, "k": 16384, "dtype": "e4m3", **BY_ROW, "fast_accum": True}))
    plans = [Plan("torch", None, "auto", 0, band=band) for band in (0, 1)]
    assert list(trials.run_trials(product, CPU, plans, False, trials.QUICK).faults) == [1]


def test_tune_takes_scales(monkeypatch):
    monkeypatch.setattr(tuning_worker, "Worker", InlineWorker)
    (a, scale_a), (b, scale_b) = (tw.quantize(torch.randn(rows, 32), "row") for rows in (8, 16))
    tuning_worker.close_idle_worker()
    (plan,) = tw.tune(a, b.mT, scale_a=scale_a, scale_b=scale_b.mT, fast_accum=True)
    tuning_worker.close_idle_worker()
    assert plan.measured_us and plan.problem.eight_bit == (torch.float8_e4m3fn, ("row", "row"), True)


def test_a_record_serves_only_its_own_scales_and_accumulation(monkeypatch, capsys):
    monkeypatch.setattr(tune, "TuningWorker", lambda place, timeout_s: PaperWorker())
    monkeypatch.setattr(problems, "place_for_timing", lambda command: CPU)
    monkeypatch.setattr("tilewright.commands.cli.tune.measure_environment", lambda on_gpu: "a paper H100")
    assert run("tune", "256x512x1024", "--dtype", "fp8", "--scale-a", "row", "--scale-b", "row", "--fast-accum") == 0
    assert run("records", "list") == 0 and "invalid" not in capsys.readouterr().out

    def source(scale_a, fast_accum):
        a, b = meta(256, 1024, dtype=torch.float8_e4m3fn), meta(512, 1024, dtype=torch.float8_e4m3fn).mT
        scales = {"scale_a": meta(*scale_a, dtype=torch.float32), "scale_b": meta(512, dtype=torch.float32)}
        return tw.explain(a, b, device="h100", fast_accum=fast_accum, **scales).source

    assert source([256], True) == "tuned" and "tuned" not in (source([256], False), source([1], True))


def test_explain_takes_scales(capsys):
    options = ["--device", "h100", "--dtype", "e4m3", "--scale-a", "1x128"]
    assert run("explain", "300x512x1024", *options, "--scale-b", "128x128", "--groups", 4, "--pass", "dgrad") == 0
    assert "scales 1x128 × 128x128" in capsys.readouterr().out
    assert run("explain", "300x512x1024", *options, "--scale-b", "2x2") == 2
    assert "--scale-b '2x2' is unknown" in capsys.readouterr().err


def test_a_sweep_keeps_the_scales_and_counts_each_dtype_at_its_size(tmp_path):
    options = ["--dtype", "int8", "--scale-a", "row", "--scale-b", "tensor", "--out", tmp_path / "out.jsonl"]
    assert run("sweep", "--random", 1, "--model-only", "--device", "h100", *options) == 0
    (row,) = read_results(tmp_path / "out.jsonl")[1]
    m, n, k = row.shape.product
    assert (row.shape.scale_b, row.bytes_moved) == ("tensor", (m + n) * k + 2 * m * n) and row.trials


def test_the_fit_leaves_out_eight_bit_rows():
    shapes = [Shape(0, 256, 512, 1024, dtype) for dtype in ("e4m3", "bf16")]
    timed = list(rows.measured(list(enumerate(shapes)), PaperWorker(), BUILT_IN, "menu", print))
    assert all(len(row.trials) > 1 for row in timed)
    assert [sample.problem.dtype for sample in samples_of(timed, H100)] == [torch.bfloat16]


# What follows was written by the release before 8-bit operands.
_CARD = {"name": "NVIDIA H100", "arch": "sm_90", "sms": 132}
_PLAN = {"backend": "hopper", "schedule": "data_parallel", "stages": 6, "splits": 1}


@pytest.mark.parametrize(
    ("digest", "shape", "plan", "call"),
    [
        (
            "36077ae11a5c26300b71f79393fdc05a",
            {"m": 320, "n": 256, "k": 512, "dtype": "fp16", "layout": "row-row", "bias": "bf16"}
            | {"activation": "swiglu", "out_dtype": "fp32", "a_align": 2},
            {"tile": [64, 64, 128], "ctas": 20, "warps": 4, "band": 5, "repack": ["a"]},
            {"a": meta(300, 520, dtype=torch.half)[:, 1:513], "b": meta(512, 256, dtype=torch.half)}
            | {"bias": meta(256), "activation": "swiglu", "out_dtype": torch.float32},
        ),
        (
            "c579ec9e893021562e1e1604a5831053",
            {"m": 4096, "n": 512, "k": 768, "dtype": "bf16", "groups": 8, "pass": "forward"},
            {"tile": [128, 128, 64], "ctas": 132, "warps": 8, "band": 11},
            {"a": meta(4096, 768), "b": meta(8, 512, 768).mT, "offs": meta(8, dtype=torch.int32)},
        ),
    ],
)
def test_an_earlier_record_still_matches(records_folder, digest, shape, plan, call):
    record = {"format": "tilewright-record", "version": 1, "kind": "plan", "versions": versions(), "date": ""}
    record["key"] = {"card": _CARD, "shape": shape | {"backend": "hopper"}}
    record["value"] = {"plans": [{"plan": _PLAN | plan, "us": 12.5}]}
    records_folder.mkdir(parents=True)
    (records_folder / f"plan-{digest}.json").write_text(json.dumps(record))
    store.plan_afresh()
    assert tw.explain(**call, device="h100").measured_us == 12.5


def test_an_earlier_sweep_is_continued(tmp_path, capsys):
    limits = {"shared_bytes": 232448, "l2_bytes": 52428800, "bandwidth_gb_s": 3000, "tflops": 800, "chiplets": 1}
    settings = {"source": "shapes 41ea1b0533557b62", "changes": {}, "plans": "one", "model_only": True}
    header = {"format": "tilewright-sweep", "version": 1, "card": _CARD | limits, "date": ""}
    header["settings"] = settings | {"calibration": "built in"}
    header["versions"] = {"tilewright": tw.__version__, **versions()}
    plan = _PLAN | {"tile": [64, 32, 128], "ctas": 64, "stages": 8, "warps": 4, "band": 4}
    row = {"index": 0, "shape": {"m": 256, "n": 512, "k": 1024, "dtype": "fp16", "bias": "fp32"}, "auto": "ours"}
    row |= {"flops": 268435456, "bytes": 1835008, "plans": [{"plan": plan, "predicted_us": 3.3031}]}
    shapes, out = tmp_path / "shapes.csv", tmp_path / "out.jsonl"
    shapes.write_text("m,n,k,dtype,bias\n256,512,1024,fp16,fp32\n")
    out.write_text(stored := f"{json.dumps(header)}\n{json.dumps(row)}\n")

    assert run("sweep", "--shapes", shapes, "--model-only", "--device", "h100", "--out", out) == 0
    assert "1 of 1 shapes" in capsys.readouterr().out and out.read_text() == stored
    (found,) = read_results(out)[1]
    assert found.shape.fields() == row["shape"] and Workload(found.shape).bytes_moved == row["bytes"]
