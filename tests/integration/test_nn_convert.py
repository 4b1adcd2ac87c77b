"""`tw.nn.convert`."""

import copy
import pickle

import pytest
import torch
from targets import BF16, Target
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.shapes import read_shapes

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("error:tw.nn.convert")]


class Named(nn.Linear):
    def __init__(self, name):
        super().__init__(8, 8)
        self.name = name


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


def products_in(model, *inputs):
    """How many products of one forward pass reach tilewright, on a CPU."""
    with tw.trace() as trace:
        model(*inputs)
    return trace.torch_products


def left_alone_by_convert(model, **keywords):
    """The lines of the one warning."""
    with pytest.warns(UserWarning, match="tw.nn.convert left") as caught:
        tw.nn.convert(model, **keywords)
    (warning,) = caught
    assert warning.filename == __file__
    return [line.strip() for line in str(warning.message).splitlines()[1:]]


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8, bias=False))


def assert_same_training(model, stock, run):
    outputs = [run(each) for each in (model, stock)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().mean().backward()
    gradients = [{name: weight.grad for name, weight in each.named_parameters()} for each in (model, stock)]
    torch.testing.assert_close(*gradients)


def test_layers_and_parameters_stay_the_objects_that_they_were():
    model, x, seen = mlp(), torch.randn(5, 8), []
    model[2].weight = model[0].weight
    model.append(model[0])
    stock, layers, parameters = copy.deepcopy(model), list(model.modules()), list(model.parameters())
    model[2].register_forward_pre_hook(lambda *_: seen.append("before"))
    model[2].register_forward_hook(lambda *_: seen.append("after"))
    model[0].weight.register_hook(lambda grad: seen.append("gradient"))

    assert tw.nn.convert(model) is model

    assert list(model.modules()) == layers and list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert_same_training(model, stock, lambda each: each(x))
    assert seen == ["before", "after", "gradient"]
    assert products_in(model, x) == 3


def test_converting_again_sets_the_keywords():
    layer = tw.nn.convert(nn.Linear(8, 8), sms=4)
    assert type(layer) is tw.nn.Linear and "sms=4" in repr(layer)
    assert "sms" not in repr(tw.nn.convert(layer))


def test_wrong_arguments_change_nothing():
    model = mlp()
    with pytest.raises(ValueError, match="schedule='fast' is unknown"):
        tw.nn.convert(model, schedule="fast")
    with pytest.raises(TypeError, match="model has type list"):
        tw.nn.convert([model])
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_converted_too_and_subclasses_keep_their_class(duplicate):
    model, x = nn.Sequential(nn.Linear(8, 8), Named("second")), torch.randn(5, 8)
    model[1].weight = model[0].weight
    expected = model(x)

    twin = duplicate(tw.nn.convert(model, sms=4))

    assert isinstance(twin[1], Named) and twin[1].name == "second" and repr(twin) == repr(model)
    assert twin[1].weight is twin[0].weight is not model[0].weight
    torch.testing.assert_close(twin(x), expected)
    assert products_in(twin, x) == 2


@pytest.mark.parametrize("converts_first", [False, True])
def test_parametrisations_and_pruning(converts_first):
    model, stock, x = mlp(), mlp(), torch.randn(5, 8)
    stock.load_state_dict(model.state_dict())
    if converts_first:
        tw.nn.convert(model)
    for each in (model, stock):
        parametrizations.weight_norm(each[0])
        prune.l1_unstructured(each[2], "weight", 0.5)
    tw.nn.convert(model)

    assert list(model.state_dict()) == list(stock.state_dict())
    assert_same_training(model, stock, lambda each: each(x))
    assert products_in(model, x) == 2 and products_in(copy.deepcopy(model[0]), x) == 1
    parametrize.remove_parametrizations(model[0], "weight")
    assert type(model[0]) is tw.nn.Linear
    torch.testing.assert_close(model(x), stock(x))


def test_a_lazy_layer_is_switched_by_its_first_call():
    layer = tw.nn.convert(nn.LazyLinear(3), sms=4)
    assert layer(torch.randn(5, 8)).shape == (5, 3)
    assert type(layer) is tw.nn.Linear and "sms=4" in repr(layer)


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = tw.nn.convert(mlp())
        with torch.no_grad():
            assert model(torch.empty(5, 8)).shape == (5, 8)
    stock, x = mlp(), torch.randn(5, 8)
    model.load_state_dict(stock.state_dict(), assign=True)
    assert_same_training(model, copy.deepcopy(stock), lambda each: each(x))


def test_layers_that_compute_something_else_are_left_alone_and_listed():
    patched = nn.Linear(8, 8)
    patched.forward = lambda x: x
    quantised = torch.ao.nn.qat.Linear(8, 8, qconfig=torch.ao.quantization.default_qat_qconfig)
    model = nn.ModuleList([Shifted(8, 8), patched, quantised, nn.MultiheadAttention(8, 2), nn.Conv1d(8, 8, 1)])
    model.extend([Shifted(8, 8), torch.ao.nn.quantized.Linear(8, 8)])
    classes = [type(layer) for layer in model.modules()]
    assert left_alone_by_convert(model) == [
        "Shifted (0 and 1 more): it has a forward of its own",
        "Linear (1): its forward was replaced",
        "Linear (2 and 1 more): it has a forward of its own",
        "MultiheadAttention (3): it multiplies by its weights itself",
    ]
    assert [type(layer) for layer in model.modules()] == classes


def test_a_wrapper_round_linear_layers_is_not_listed():
    adapter = mlp()
    adapter.in_features = adapter.out_features = 8
    assert products_in(tw.nn.convert(adapter), torch.randn(5, 8)) == 2


def test_our_other_layers_are_listed_if_they_lack_a_keyword():
    layer = tw.nn.GroupedLinear(2, 8, 8, sms=4)
    tw.nn.convert(tw.nn.convert(layer), sms=4)
    assert left_alone_by_convert(layer, sms=8) == ["GroupedLinear (the model itself): it keeps its own keywords"]


def add_hook(layer):
    """As Accelerate does for a `device_map`."""
    layer._old_forward, layer._hf_hook = layer.forward, torch.neg
    layer.forward = lambda x: layer._old_forward(layer._hf_hook(x))


def test_layers_that_accelerate_has_hooked_or_released():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(5, 8)
    add_hook(model[0])
    model[1].forward = model[1].forward
    model[2].forward = torch.sin
    add_hook(model[2])
    model[3].forward = nn.Linear(8, 8).forward
    expected = model(x)

    for keywords in ({}, {"sms": 4}):
        assert left_alone_by_convert(model, **keywords)[0].startswith("Linear (2 and 1 more)")

    assert ["sms=4" in repr(layer) for layer in model] == [True, True, False, False]
    assert products_in(model, x) == 2
    torch.testing.assert_close(model(x), expected)


def test_torch_s_transformer_layer():
    stock, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), torch.randn(2, 5, 8)
    model = copy.deepcopy(stock)
    assert [line.split()[0] for line in left_alone_by_convert(model)] == [type(stock).__name__, "MultiheadAttention"]
    assert_same_training(model, stock, lambda each: each(x))
    assert products_in(model, x) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    stock, x = mlp(), torch.randn(5, 8, requires_grad=True)
    model = tw.nn.convert(copy.deepcopy(stock))
    assert_same_training(model, stock, lambda each: checkpoint(each, x, use_reentrant=reentrant))


# GPT-2


def gpt2(width=16, vocabulary=51, heads=2):
    transformers = pytest.importorskip("transformers")
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    sizes = {"n_layer": 1, "n_embd": width, "n_head": heads, "vocab_size": vocabulary}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))


def check_gpt2(target, tokens, **sizes):
    """Under autocast, logits and gradients are about as near to fp32's as those of the stock model are."""
    exact = gpt2(**sizes).to(target.device)
    ids = torch.randint(exact.config.vocab_size, (2, tokens), device=target.device)
    stock, model = copy.deepcopy(exact), tw.nn.convert(copy.deepcopy(exact), backend=target.backend)

    def step(each):
        with torch.autocast(target.device, BF16, enabled=each is not exact):
            output = each(ids, labels=ids)
        output.loss.backward()
        return [output.logits.detach().float(), *(weight.grad for weight in each.parameters())]

    for ours, theirs, wanted in zip(step(model), step(stock), step(exact), strict=True):
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm()


@pytest.mark.parametrize("target", ["torch", "simulator"], indirect=True)
def test_gpt2_trains_as_before(target):
    check_gpt2(target, 8)


@pytest.mark.gpu
def test_gpt2_trains_as_before_at_full_width():
    check_gpt2(Target("auto", "cuda"), 256, width=768, vocabulary=50257, heads=12)


def test_gpt2_keeps_its_classes_and_its_checkpoints(tmp_path):
    stock, ids = gpt2(), torch.randint(51, (2, 5))
    model = pickle.loads(pickle.dumps(tw.nn.convert(copy.deepcopy(stock))))
    model.gradient_checkpointing_enable()

    assert model.lm_head.weight is model.transformer.wte.weight
    assert all(map(isinstance, model.modules(), map(type, stock.modules())))
    assert products_in(model, ids) == 5
    assert_same_training(model, stock, lambda each: each(ids).logits)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict())


def test_derived_classes_compile_without_a_graph_break():
    stock, x = nn.Sequential(gpt2(width=8).transformer.h[0].mlp.c_fc, nn.Linear(32, 8), Named("")), torch.randn(5, 8)
    model = tw.nn.convert(copy.deepcopy(stock))
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same_training(model, stock, lambda each: each(x))
    assert products_in(model, x) == 3


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 1024))

    def forward(self, x):
        return nn.functional.linear(x.float(), weight=self.weight.float()).relu()


class Mixer(Router):
    def forward(self, x):
        return x @ self.weight.T


@pytest.mark.parametrize(
    "carry",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
    ids=["itself", "copied", "pickled", "compiled"],
)
def test_keywords_hold_where_a_module_calls_linear_itself(carry, tmp_path):
    stock, x = nn.Sequential(Router()), torch.randn(4, 1024)
    model = carry(tw.nn.convert(copy.deepcopy(stock), batch_invariant=True))
    with tw.record_shapes(tmp_path / "calls.csv"):
        result = model(x)
        nn.functional.linear(x, x)
    assert [(shape.n, shape.batch_invariant) for shape in read_shapes(tmp_path / "calls.csv")] == [(8, True)]
    torch.testing.assert_close(result, stock(x), atol=1e-3, rtol=1e-4)
    for each in (result, stock(x)):
        each.sum().backward()
    torch.testing.assert_close(next(model.parameters()).grad, stock[0].weight.grad)


def test_with_no_keywords_such_a_module_runs_on_torch():
    router, x = tw.nn.convert(Router()), torch.randn(4, 1024)
    assert type(router) is Router
    assert products_in(tw.nn.convert(router, sms=4), x) == 1
    assert products_in(tw.nn.convert(router), x) == 0


def test_a_matrix_that_keywords_cannot_reach_is_named():
    model = tw.nn.convert(nn.Sequential(nn.Embedding(4, 1024), Mixer()))
    assert left_alone_by_convert(model, sms=4) == ["Mixer (1): it may multiply by a weight itself"]


def test_precision_holds_for_linear_layers_until_the_next_convert():
    model, x = mlp(), torch.randn(5, 8)
    stock = model(x)
    first = tw.linear(x, model[0].weight, model[0].bias, precision="fp8")
    expected = tw.linear(first.relu(), model[2].weight, precision="fp8")
    found = tw.nn.convert(model, precision="fp8")(x)
    assert "precision='fp8'" in str(model) and not torch.equal(found, stock)
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(each.sum(), model[0].weight)[0] for each in (found, expected)))
    assert torch.equal(tw.nn.convert(model)(x), stock)


def test_precision_holds_for_a_weight_that_is_stored_turned():
    layer, x = pytest.importorskip("transformers").Conv1D(16, 8), torch.randn(5, 8)
    expected = tw.linear(x, layer.weight.mT, layer.bias, precision="fp8")
    assert torch.equal(tw.nn.convert(layer, precision="fp8")(x), expected)


def test_a_layer_that_only_torch_can_run_does_not_ignore_precision():
    with pytest.raises(ValueError, match="cannot keep to precision='fp8'"):
        tw.nn.Linear(8, 8, dtype=torch.float64, precision="fp8")(torch.ones(8).double())
    with pytest.raises(ValueError, match="precision='fp4' is unknown"):
        tw.nn.convert(mlp(), precision="fp4")
