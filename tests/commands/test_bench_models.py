"""The `models` suite, on a CPU with tiny models and a mock clock."""

import json
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from command_line import bench
from mock_cuda import MockCuda
from processes import run_python
from rich.console import Console

import tilewright as tw
from tilewright.commands.bench import environment, runner
from tilewright.commands.bench.models import tasks
from tilewright.commands.bench.models.cases import WHOLE_MODELS, ModelCase, plan_summaries, products_of
from tilewright.commands.bench.models.tasks import TASKS, Sample, assert_agree
from tilewright.commands.bench.report import print_suite
from tilewright.commands.bench.results import Row, SuiteResult
from tilewright.commands.bench.suites import SUITES
from tilewright.measure.results import Measurement
from tilewright.nn import projection, shortcut
from tilewright.shapes import read_shapes

pytestmark = pytest.mark.newest

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.modeling_utils")  # now, as it cannot be imported while torch.cuda is a mock

TINY = {
    "num_hidden_layers": 1,
    "n_layer": 1,
    "vocab_size": 67,
    "hidden_size": 32,
    "n_embd": 32,
    "num_attention_heads": 2,
    "n_head": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "intermediate_size": 40,
}
FORWARD_US, PROMPT_US, STOCK_LINEARS_US, STOCK_EXPERTS_US = 1000.0, 50_000.0, 500.0, 1500.0


def shrunk(case):
    """Wider weights make up for the narrow layers, whose results would otherwise be lost beside the embeddings."""
    config = {name: TINY.get(name, value) for name, value in case.config.items()} | {"initializer_range": 0.16}
    return replace(case, config=config, batch=3, length=6, steps=min(case.steps, 3))


CASES = QWEN_TRAINING, QWEN_DECODING, GPT2_TRAINING, LLAMA_TRAINING, LLAMA_DECODING = [*map(shrunk, WHOLE_MODELS[:5])]


@pytest.fixture
def card(monkeypatch):
    """A mock H100, whose clock moves at each forward pass by what the model has not switched."""
    if not environment.has_triton():
        pytest.skip("bench needs Triton")
    cuda, make_operands = MockCuda(monkeypatch), ModelCase.operands
    cuda.passes, cuda.compiled, cuda.is_enabled = [], [], False
    monkeypatch.setattr(tw, "enable", lambda: setattr(cuda, "is_enabled", True))
    monkeypatch.setattr(tw, "disable", lambda: setattr(cuda, "is_enabled", False))

    def tick(model, arguments, keywords):
        stock_experts = hasattr(model.config, "num_experts") and model.config._experts_implementation != "tilewright"
        stock_linears = not isinstance(model.lm_head, tw.nn.Linear)
        is_prompt = not model.training and keywords["input_ids"].shape[1] > 1
        us = FORWARD_US + STOCK_LINEARS_US * stock_linears + STOCK_EXPERTS_US * stock_experts
        us /= 2 if cuda.is_enabled else 1
        cuda.launch("forward", PROMPT_US if is_prompt else us)
        cuda.passes.append(us)

    def operands(case, device):
        model, tokens = make_operands(case, "cpu")
        model.register_forward_pre_hook(tick, with_kwargs=True)
        return model, tokens

    monkeypatch.setattr(ModelCase, "operands", operands)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)  # optimisers ask it for its stream
    monkeypatch.setattr(environment, "copy_bandwidth_gb_s", lambda: 3000.0)
    monkeypatch.setattr(runner, "compile_ahead", cuda.compiled.extend)
    for task in TASKS.values():
        monkeypatch.setattr(task, "rounds", 2)
    monkeypatch.setitem(SUITES, "models", SUITES["models"]._replace(cases=CASES))
    return cuda


def test_the_command_checks_times_prints_and_stores(card, tmp_path, capsys):
    assert bench("models", "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg") == 0

    rows = json.loads((tmp_path / "out.json").read_text())["suites"][0]["rows"]
    assert [row["label"] for row in rows] == [str(case) for case in CASES]
    assert [row["timings"]["ours"]["us"] for row in rows] == pytest.approx([FORWARD_US] * 5)
    with_experts, dense = {"ours": 3, "experts only": 2, "tw.enable": 2}, {"ours": 1.5, "tw.enable": 2}
    assert [row["ratios"] for row in rows] == [with_experts] * 2 + [dense] * 3
    stock_experts = QWEN_DECODING.operands("cpu")[0].config._experts_implementation
    assert {name: timing["plan"] for name, timing in rows[1]["timings"].items()} == {
        "stock": f"{stock_experts} experts, torch linears, sdpa attention",
        "ours": "tilewright experts, tw.nn linears, our kernels for 0 of 6 products",
        "experts only": "tilewright experts, torch linears, our kernels for 0 of 2 products",
        "tw.enable": f"{stock_experts} experts, torch linears, under tw.enable",
    }
    assert rows[1]["timings"]["experts only"]["products"] == {"experts up": "torch", "experts down": "torch"}
    assert "18x67x32" in {str(product.case) for product in card.compiled}
    printed = capsys.readouterr().out
    assert "3.00" in printed and f"stock: {stock_experts} experts" in printed
    assert "GPT-2 small" in (tmp_path / "out.svg").read_text()


def test_the_models_take_turns(card):
    runner.race_models(LLAMA_TRAINING)
    stock, ours = FORWARD_US + STOCK_LINEARS_US, FORWARD_US
    assert card.passes[3::2] == [stock, ours, stock / 2, ours, stock / 2, stock, stock / 2, stock, ours]


def test_a_slow_spell_of_the_host_favours_no_model():
    stock = [[10, 20], [10, 20], [20, 40], [20, 40], [20, 40]]
    ours = [[10, 20], [10, 90], [10, 20], [20, 40], [20, 40]]  # the spell begins between the two, and a step stalls
    times = tasks.steady_step_us([[Sample(steps, "") for steps in rounds] for rounds in (stock, ours)])
    assert times[0] == pytest.approx(times[1])


def test_a_decoding_model_takes_the_shortcut_without_looking_anything_up(monkeypatch):
    case = replace(LLAMA_DECODING, steps=6)
    stock, tokens = case.operands("cpu")
    ours, looked_up = next(tasks.switched_twins(case, stock)).model, []
    monkeypatch.setattr(projection, "linear", None)
    with mock.patch.object(shortcut, "applies", wraps=shortcut.applies) as look_up:
        ours.register_forward_hook(lambda *_: looked_up.append(look_up.call_count))
        TASKS["decoding"](case, stock, tokens).results(ours)
    assert looked_up[1] == looked_up[-1] > 0


@pytest.mark.skipif(
    not hasattr(transformers.GenerationMixin, "_optimize_model_for_decode"), reason="the experts choose for themselves"
)
def test_stock_decodes_on_the_experts_that_generate_picks_for_a_gpu(card, monkeypatch):
    optimized = transformers.GenerationMixin._optimize_model_for_decode

    class OnGpu:
        device = torch.device("cuda")

        def __init__(self, model):
            self.get_experts_implementation = model.get_experts_implementation
            self.set_experts_implementation = model.set_experts_implementation

    monkeypatch.setattr(
        transformers.GenerationMixin, "_optimize_model_for_decode", lambda model: optimized(OnGpu(model))
    )
    row = runner.race_models(QWEN_DECODING)
    assert row.errors == []
    experts = [timing.plan.split()[0] for timing in row.timings.values()]
    assert experts == ["batched_mm", "tilewright", "tilewright", "batched_mm"]


@pytest.mark.parametrize("case", [QWEN_TRAINING, QWEN_DECODING], ids=str)
def test_wrong_experts_are_not_timed(card, monkeypatch, case):
    moe = tw.moe
    monkeypatch.setattr(tw, "moe", lambda x, up, down, ids, *rest, **how: moe(x, up, down, ids.flip(1), *rest, **how))
    row = runner.race_models(case)
    assert list(row.timings) == ["stock", "tw.enable"]
    assert [error.split(": AssertionError: the logits of ")[0] for error in row.errors] == ["ours", "experts only"]


def test_a_wrong_gradient_fails_its_case_and_the_rest_still_run(card, monkeypatch, capsys):
    moe = tw.moe

    def wrong_backward(x, up, down, *rest, **how):
        return moe(x, up, 2 * down - down.detach(), *rest, **how)

    monkeypatch.setattr(tw, "moe", wrong_backward)
    monkeypatch.setitem(SUITES, "models", SUITES["models"]._replace(cases=(QWEN_TRAINING, GPT2_TRAINING)))
    assert bench("models") == 1
    printed = capsys.readouterr().out
    assert f"FAILED {QWEN_TRAINING}: ours: AssertionError: the gradients of model.layers.0.mlp.experts.down" in printed
    assert "over 1 of 2 cases" in printed


def test_nan_agrees_with_nothing():
    with pytest.raises(AssertionError, match="nan away"):
        assert_agree({"logits": {"all": torch.tensor([1.0, torch.nan])}}, {"logits": {"all": torch.ones(2)}})


def test_twins_share_the_weights_and_training_leaves_them_as_they_were(card):
    stock, tokens = QWEN_TRAINING.operands("cpu")
    before, task = [each.clone() for each in stock.parameters()], TASKS["training"](QWEN_TRAINING, stock, tokens)
    for candidate in tasks.switched_twins(QWEN_TRAINING, stock):
        assert list(map(id, candidate.model.parameters())) == list(map(id, stock.parameters()))
        task.sample(candidate.model)
    assert all(map(torch.equal, before, stock.parameters()))
    assert stock.config._experts_implementation != "tilewright" and type(stock.lm_head) is torch.nn.Linear


def test_decoding_follows_the_given_tokens():
    case = replace(LLAMA_DECODING, dtype="fp32")
    stock, tokens = case.operands("cpu")
    stepwise = TASKS["decoding"](case, stock, tokens).results(stock)["logits"]
    torch.testing.assert_close(torch.stack(list(stepwise.values()), 1), stock(tokens).logits[:, case.length - 1 :])


@pytest.mark.parametrize("case", [QWEN_TRAINING, GPT2_TRAINING, LLAMA_TRAINING], ids=str)
def test_the_products_that_are_named_are_those_that_run(case, tmp_path):
    stock, tokens = case.operands("cpu")
    ours = next(tasks.switched_twins(case, stock)).model
    with tw.record_shapes(tmp_path / "ran.csv"):
        TASKS["training"](case, stock, tokens).results(ours)
    ran = list(read_shapes(tmp_path / "ran.csv", print))

    products = products_of(case, ours)
    dense = [each.case for each in products[: len(products) - case.has_experts]]
    assert {(each.m, each.n, each.k, each.layout, each.bias) for each in dense} == {
        (each.m, each.n, each.k, each.layout or each.usual_layout, each.bias) for each in ran if not each.groups
    }
    assert len(plan_summaries(products, "cpu")) == len(ran)


@pytest.mark.parametrize(
    ("case", "parameters", "on_our_kernels"),
    [
        (WHOLE_MODELS[1], 3_114_814_464, "experts up"),
        (WHOLE_MODELS[2], 124_439_808, "16384x50257x768"),
        (WHOLE_MODELS[3], 1_923_125_248, None),
    ],
    ids=["qwen", "gpt2", "llama"],
)
def test_the_full_models_have_their_published_sizes_and_plans_for_a_card(case, parameters, on_our_kernels):
    model = case.build("meta")
    assert model.num_parameters() == parameters and model.dtype == torch.bfloat16
    plans = plan_summaries(products_of(case, model), "h100")
    assert plans[on_our_kernels].startswith("hopper") if on_our_kernels else len(plans) == 15


@pytest.mark.parametrize("width", [80, 120])
def test_the_table_fits_the_terminal(width):
    plan = "tilewright experts, tw.nn linears, our kernels for 12 of 18 products"
    roles = {"stock": "baseline", "ours": "ours", "experts only": "extra"}
    rows = [
        Row(case, {name: Measurement(role, 123456.0, plan) for name, role in roles.items()}) for case in WHOLE_MODELS
    ]
    console = Console(width=width, record=True, markup=False)
    print_suite(console, SuiteResult("models", SUITES["models"].description, rows), 3000)
    lines = console.export_text().splitlines()
    assert max(map(len, lines)) <= width and not any("…" in line for line in lines)
    assert sum(line.count("123.46") == 2 for line in lines) == len(rows)


def test_a_missing_library_is_refused_before_anything_runs(card, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "tilewright.compat.transformers", raising=False)
    assert bench("large", "models") == 2
    assert "suite 'models' cannot run" in capsys.readouterr().err and not card.compiled


def test_the_command_line_starts_without_transformers():
    assert run_python("import sys, tilewright.commands.cli; print('transformers' in sys.modules)") == ["False"]


@pytest.mark.gpu
@pytest.mark.parametrize("case", [QWEN_TRAINING, QWEN_DECODING], ids=str)
def test_tiny_models_on_the_gpu(case):
    row = runner.race_models(case)
    assert row.errors == [] and {"ours", "tw.enable"} <= set(row.ratios)
    assert row.timings["stock"].plan.startswith("batched_mm") == (case is QWEN_DECODING)
