"""`tw.record_shapes`, and that tuning what it wrote reaches the very calls that were recorded."""

import random
import shutil

import pytest
import torch
from manual import ROOT
from tuning_doubles import H100

import tilewright as tw
from tilewright.measure.accuracy import assert_near
from tilewright.measure.baselines import baseline_for
from tilewright.measure.workload import Workload
from tilewright.planning import tuned
from tilewright.planning.space import Space
from tilewright.planning.work import at_capacity
from tilewright.shapes import Shape, read_shapes
from tilewright.shapes.fields import from_fields
from tilewright.shapes.files import RECORDING, SUFFIXES, text_of
from tilewright.shapes.shape import shape_of
from tilewright.spec.plan import Request
from tilewright.storage.record import Record
from tilewright.tuning.vetting import VETTED_PLANS

BF16 = torch.bfloat16

EARLIER = "m,n,k,recorded_by\n1,2,3,tilewright\n"


def random_shape(generator):
    pick = generator.choice
    m, n, k = (pick((1, 2, 3, 8, 10, 16, 24, 40, 64, 130)) for _ in range(3))
    shape = Shape(
        0, m, n, k, pick(("bf16", "fp16", "fp32", "tf32")), pick((None, None, "row-row", "col-row", "col-col"))
    )
    if pick((True, False)):
        groups, pass_name = pick((1, 3)), pick(("forward", "dgrad", "wgrad", "slabs", "masked"))
        shape = shape._replace(groups=groups, pass_name=pass_name, weights=pick((None, 2)))
    else:
        shape = shape._replace(batch=pick((1, 1, 3)))
    rare = {
        "bias": (True, "fp32"),
        "residual": (True, "fp32"),
        "preact": (True,),
        "scaled": (True,),
        "activation": ("gelu", "swiglu", "reglu"),
        "out_dtype": ("fp32",),
        "out_layout": ("col",),
        **dict.fromkeys(("a_align", "b_align", "out_align"), (2, 4, 16, 32, 128)),
        "sms": (16,),
        "schedule": ("dynamic", "2x2x1"),
        "batch_invariant": (True,),
    }
    shape = shape._replace(**{name: pick(values) for name, values in rare.items() if generator.random() < 0.25})
    if shape.activation == "swiglu":
        shape = shape._replace(interleaved=pick((True, False)), limit=pick((None, 7.0)), up_offset=pick((0.0, -1e-05)))
    return random_shape(generator) if shape.conflict else shape


SHAPES = [random_shape(random.Random(seed)) for seed in range(600)]


def key_of(shape):
    product = Workload(shape)
    return tuned.key_of(product.problem_on(H100), H100, product.request_on(H100))


def test_the_stand_ins_of_a_described_problem_have_its_key():
    for shape in SHAPES:
        product = Workload(shape)
        problem = product.described(H100).problem
        assert product.problem_on(H100) == problem, shape
        assert key_of(shape_of(problem, product.request_on(H100))) == key_of(shape), shape


def test_no_record_that_the_tuner_could_write_is_taken_for_invalid():
    for shape in SHAPES[:150]:
        product = Workload(shape._replace(m=shape.m * 9, k=shape.k * 5))
        space = Space(at_capacity(product.problem_on(H100)), H100, product.request_on(H100))
        plans = [{"plan": plan.to_dict(), "us": 1} for plan in space.openings(exhaustive=True)[::7]]
        record = Record.new("plan", key_of(product.shape), {"plans": plans})
        assert VETTED_PLANS.describe(record) == tuned.PLANS.describe(record)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_holds_every_field(tmp_path, suffix):
    path, shapes = tmp_path / f"shapes{suffix}", SHAPES[:100]
    path.write_text(text_of(shapes, suffix))
    assert RECORDING.matches(path)
    assert [shape._replace(line=0) for shape in read_shapes(path)] == shapes
    assert [from_fields(shape.fields()) for shape in shapes] == shapes


def test_the_stand_ins_run_and_torch_computes_the_same():
    for shape in SHAPES[:120]:
        product = Workload(shape._replace(sms=None, schedule="auto", batch_invariant=False))
        tensors = product.operands("cpu")
        product.run(tensors)
        product.check(tensors)
        if tensors.out.numel() > 64:  # or one sum that cancels decides the norm
            exact = tensors.out.double()
            assert_near([(baseline_for(product, tensors).run(tensors), exact)])


def test_it_sees_a_training_step_that_has_run_before(tmp_path):
    x, weight = (
        torch.randn(2, 35, 16, dtype=BF16, requires_grad=True),
        torch.randn(24, 16, dtype=BF16, requires_grad=True),
    )
    experts = torch.randn(3, 8, 24, dtype=BF16, requires_grad=True)

    def step(rows):
        hidden = tw.linear(x[:, :rows].contiguous(), weight, activation="gelu").flatten(0, 1)
        tw.grouped_matmul(hidden, experts.mT, sizes=[7, 0, 50]).square().sum().backward()

    step(35)
    with tw.record_shapes(tmp_path / "model.csv"):
        step(35), step(35)
    step(30)
    assert [str(shape) for shape in read_shapes(tmp_path / "model.csv")] == [
        "70x24x16 gelu preact",
        "80x8x24 in 3 groups forward",
        "80x8x24 in 3 groups dgrad",
        "80x8x24 in 3 groups wgrad",
        "70x16x24 row-row",
        "24x16x70 col-row",
    ]


@pytest.mark.newest
def test_views_and_compiled_code_are_recorded_with_the_keys_that_they_look_up(tmp_path):
    qkv, weight = torch.randn(40, 200, dtype=BF16), torch.randn(64, 33, dtype=BF16)
    calls = [
        (qkv[:, :64], weight),
        (qkv[:, 1:65], weight[:, :32]),
        (qkv[0, :64], weight),
        (qkv[:, :128:2], weight[:, 0]),
    ]
    torch.compiler.reset()  # once a compiled call of it has raised, Dynamo skips the frame
    compiled = torch.compile(tw.matmul, backend="eager", fullgraph=True)
    with tw.record_shapes(tmp_path / "model.json"):
        compiled(*calls[0])
        for call in calls[1:]:
            tw.matmul(*call)
    wanted = [tuned.key_of(tw.explain(*call, device="h100").problem, H100, Request()) for call in calls]
    assert [key_of(shape) for shape in read_shapes(tmp_path / "model.json")] == wanted


def test_the_file_is_written_even_after_an_error(tmp_path):
    with pytest.raises(KeyError), tw.record_shapes(tmp_path / "model.yaml"):
        tw.matmul(torch.ones(2, 4), torch.ones(4, 8))
        tw.matmul(torch.ones(0, 4), torch.ones(4, 8))
        raise KeyError
    assert [str(shape) for shape in read_shapes(tmp_path / "model.yaml")] == ["2x8x4 fp32 row-row"]


def multiply(*widths):
    for n in widths:
        tw.matmul(torch.ones(2, 4), torch.ones(4, n))


def widths_in(path):
    return [shape.n for shape in read_shapes(path)]


def test_only_a_block_that_ends_well_replaces_an_earlier_recording(tmp_path):
    path = tmp_path / "model.csv"
    with tw.record_shapes(path):
        multiply(*range(2, 10))
    for partial, n in (("model.csv.partial", 16), ("model.csv.partial2", 24)):
        with pytest.warns(UserWarning, match=partial), pytest.raises(KeyError), tw.record_shapes(path):
            multiply(n)
            raise KeyError
        assert widths_in(path) == list(range(2, 10)) and f"2,{n},4" in (tmp_path / partial).read_text()
    with tw.record_shapes(path):
        multiply(32)
    assert widths_in(path) == [32] and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"hidden_size": 4096}'),
        ("mine.csv", "m,n,k,layer\n8,8,8,attention\n"),
        ("mine.yaml", '# from the paper\n- {"m": 8, "n": 8, "k": 8}\n'),
        ("tuning.json", None),
        ("tuning.csv", None),
    ],
)
def test_a_file_that_holds_more_than_a_recording_is_refused(tmp_path, name, text):
    path = tmp_path / name
    path.write_text(text) if text else shutil.copy(ROOT / "tests/released/0.2" / name, path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="not a recording"), tw.record_shapes(path):
        multiply(8)
    assert path.read_bytes() == before


def record_a_width_of_its_own(path):
    with tw.record_shapes(path):
        multiply(8, 16 + torch.distributed.get_rank())
        torch.distributed.barrier()


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
def test_ranks_that_share_a_path_keep_each_others_rows(worlds, tmp_path):
    (path := tmp_path / "model.csv").write_text(EARLIER)
    worlds[2].run(record_a_width_of_its_own, path)
    assert sorted(widths_in(path)) == [8, 16, 17]


def test_a_block_with_no_call_leaves_the_file_alone(tmp_path):
    (path := tmp_path / "model.csv").write_text(EARLIER)
    with pytest.raises(KeyError), tw.record_shapes(path):
        raise KeyError
    with pytest.warns(UserWarning, match="no call of tilewright"), tw.record_shapes(path):
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert path.read_text() == EARLIER


@pytest.mark.parametrize(("name", "words"), [("model.xlsx", "names no format"), ("no/model.csv", "cannot be written")])
def test_a_bad_path_is_refused_before_the_model_runs(tmp_path, name, words):
    with pytest.raises(ValueError, match=words):
        tw.record_shapes(tmp_path / name).__enter__()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mine.csv", "m,n,k\n1,2,3\n"),
        ("mine.csv", "m,n,k,dtype\n1,2,3,bf16\n"),
        ("mine.csv", EARLIER + "4,5,6\n"),
        ("mine.jsonl", '{"m": 1, "n": 2, "k": 3}\n'),
    ],
)
def test_shapes_written_by_hand_are_not_replaced(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="not a recording"), tw.record_shapes(path):
        multiply(2)
    assert path.read_text() == text


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_recording_replaces_another_and_reads_with_no_note(tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    for width in (2, 3):
        with tw.record_shapes(path):
            multiply(width)
    assert [shape.n for shape in read_shapes(path, pytest.fail)] == [3]
