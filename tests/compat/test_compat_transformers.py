"""`experts_implementation="tilewright"` against the library's own `eager` experts."""

import contextlib
import copy
import functools
import importlib
import re
import sys
import types
import warnings

import pytest
import torch
from manual import fragments
from targets import BF16, FP32
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.planning import few_tokens

transformers = pytest.importorskip("transformers")

from transformers.activations import ACT2FN  # noqa: E402
from transformers.integrations import moe as library  # noqa: E402
from transformers.integrations.moe import use_experts_implementation  # noqa: E402
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts  # noqa: E402

from tilewright.compat import transformers as ours  # noqa: E402

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("error:.*(tilewright|tw.nn.convert):UserWarning")]

VOCABULARY = 61
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,  # or the experts would hardly move the logits
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "olmoe": {"num_experts": 6},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 24,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 4},
}
GPT_OSS_GATE = tw.Gated(interleaved=True, limit=7.0, gate_scale=1.702, up_offset=1.0)
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def _nothing_said_yet(monkeypatch):
    monkeypatch.setattr(ours, "_warned", set())


@pytest.fixture
def keywords_used(monkeypatch):
    """The keywords of `convert` in each call of `tw.moe`."""
    used, moe = [], tw.moe

    def watched(*arguments, **options):
        used.append({name: options[name] for name in options.keys() & {"sms", "batch_invariant", "backend"}})
        return moe(*arguments, **options)

    monkeypatch.setattr(tw, "moe", watched)
    return used


@contextlib.contextmanager
def one_warning(pattern):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    texts = [str(each.message) for each in caught if re.search("tilewright|tw.nn.convert", str(each.message))]
    assert len(texts) == 1 and re.search(pattern, texts[0], re.DOTALL), texts


@pytest.fixture
def activations_used(monkeypatch):
    """The `activation` of each call of `tw.moe`."""
    used, moe = [], tw.moe

    def watched(*arguments, activation, **options):
        used.append(activation)
        return moe(*arguments, activation=activation, **options)

    monkeypatch.setattr(tw, "moe", watched)
    return used


def assert_near(got, expected, tolerance):
    """By the norm of each tensor of two dictionaries."""
    assert got.keys() == expected.keys()
    for name, exact in expected.items():
        assert got[name].shape == exact.shape, name
        assert (got[name] - exact).float().norm() <= tolerance * exact.float().norm(), name


def model_and_eager_twin(name, device="cpu"):
    config = transformers.AutoConfig.for_model(name, **COMMON, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="tilewright").to(device)
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):  # they start at zero; these reach gpt-oss's limit
            nn.init.normal_(parameter, std=4.0)
    eager = copy.deepcopy(model)
    eager.set_experts_implementation("eager")
    return model, eager


def logits_and_gradients(model, tokens):
    out = model(tokens, labels=tokens, use_cache=False)
    names, parameters = zip(*model.named_parameters(), strict=True)
    return {"logits": out.logits.detach()} | dict(zip(names, torch.autograd.grad(out.loss, parameters), strict=True))


@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_and_greedy_text_match(name, device, activations_used):
    model, eager = model_and_eager_twin(name, device)
    tokens = torch.randint(VOCABULARY, (3, 7), device=device)
    assert_near(logits_and_gradients(model, tokens), logits_and_gradients(eager, tokens), 1e-4)
    assert activations_used == [GPT_OSS_GATE if name == "gpt_oss" else tw.Gated()] * 2

    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(model.eval().generate(tokens, **options), eager.eval().generate(tokens, **options))
    assert len(activations_used) == 2 + 2 * 6


def test_from_pretrained_and_gradient_checkpointing(tmp_path, activations_used):
    _, eager = model_and_eager_twin("mixtral")
    eager.save_pretrained(tmp_path)
    (example,) = (code for code in fragments("coming-from.md") if "from_pretrained" in code)
    exec(example, names := {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "name": tmp_path})
    model = names["model"].train()
    model.gradient_checkpointing_enable()
    tokens = torch.randint(VOCABULARY, (3, 7))
    assert_near(logits_and_gradients(model, tokens), logits_and_gradients(eager, tokens), 1e-4)
    assert len(activations_used) == 4


def make_experts(act_fn="silu", gate=None, sizes=(4, 32, 16), device="cpu", dtype=FP32, **layout):
    """A module that follows the library's interface, with a loop over the experts for its `eager` forward."""
    count, size, width = sizes
    up_name, columns = ("gate_up_proj", 2 * width) if layout.get("has_gate", True) else ("up_proj", width)

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn = ACT2FN[act_fn] if isinstance(act_fn, str) else act_fn
            self.alpha, self.limit, self.num_experts = 1.702, 7.0, count
            for name, n, k in ((up_name, columns, size), ("down_proj", size, width)):
                shape = (count, k, n) if layout.get("is_transposed") else (count, n, k)
                setattr(self, name, nn.Parameter(torch.randn(shape, device=device, dtype=dtype).mul_(k**-0.5)))
                if layout.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(count, n, device=device, dtype=dtype)))

        def project(self, name, rows, expert):
            weight = getattr(self, name)[expert]
            bias = getattr(self, f"{name}_bias")[expert] if self.has_bias else None
            return nn.functional.linear(rows, weight.T if self.is_transposed else weight, bias)

        def forward(self, x, ids, weights):
            out = torch.zeros_like(x)
            for expert in range(count):
                token, choice = torch.where(ids == expert)
                hidden = (self._apply_gate if self.has_gate else self.act_fn)(self.project(up_name, x[token], expert))
                term = self.project("down_proj", hidden, expert) * weights[token, choice, None]
                out = out.index_add(0, token, term.to(x.dtype))
            return out

    if gate:
        Experts._apply_gate = gate
    return use_experts_implementation(Experts, **layout)(types.SimpleNamespace(_experts_implementation="tilewright"))


make_gpt_oss_experts = functools.partial(
    make_experts, gate=GptOssExperts._apply_gate, is_transposed=True, has_bias=True, is_concatenated=False
)


def routed_tokens(experts, tokens=9, top_k=2, sentinels=False, dtype=None):
    down = experts.down_proj
    count, size = len(down), down.shape[2 if experts.is_transposed else 1]
    weights, ids = torch.randn(tokens, count * (1 + sentinels), device=down.device).softmax(-1).topk(top_k)
    x = torch.randn(tokens, size, device=down.device, dtype=dtype or down.dtype)
    return x, ids.clamp(max=count), weights.masked_fill(ids >= count, 0).to(x.dtype)


def result_and_gradients(experts, implementation, x, ids, weights, call=None):
    experts.config._experts_implementation = implementation
    leaves = {"x": x.detach().requires_grad_(), "weights": weights.detach().requires_grad_()}
    out = (experts if call is None else call)(leaves["x"], ids, leaves["weights"])
    assert out.dtype == x.dtype
    leaves |= dict(experts.named_parameters())
    gradients = torch.autograd.grad(out, list(leaves.values()), x.flip(0))
    return {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))


def check(experts, tolerance=1e-5, call=None, **routing):
    inputs = routed_tokens(experts, **routing)
    expected = result_and_gradients(experts, "eager", *inputs)
    assert_near(result_and_gradients(experts, "tilewright", *inputs, call), expected, tolerance)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("has_gate", [False, True])
def test_every_layout_with_expert_parallel_sentinels(has_gate, is_transposed, has_bias, activations_used):
    check(make_experts(has_gate=has_gate, is_transposed=is_transposed, has_bias=has_bias), sentinels=True)
    assert activations_used == [tw.Gated() if has_gate else "silu"]


@pytest.mark.parametrize("has_gate", [False, True])
def test_every_activation_of_the_library(has_gate, activations_used):
    fused = set()
    for name in ACT2FN.keys() - {"xielu"}:  # its parameters are in bf16
        check(make_experts(name, has_gate=has_gate), sentinels=True)
        fused |= set() if callable(activations_used[-1]) else {name}
    assert fused == {
        "silu",
        "swish",
        "relu",
        "gelu",
        "gelu_python",
        "gelu_new",
        "gelu_pytorch_tanh",
        "gelu_python_tanh",
    }


def test_silu_as_a_function_is_fused_and_another_is_called(activations_used):
    check(make_experts(nn.functional.silu))
    check(make_experts(torch.sin, has_gate=False))
    assert activations_used == [tw.Gated(), torch.sin]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("deepseek_v4", "DeepseekV4Experts"),
        ("openai_privacy_filter", "OpenAIPrivacyFilterExperts"),
        ("nemotron_h", "NemotronHExperts"),
    ],
)
def test_other_gates_of_the_library_run_unfused(model, name, activations_used):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 16, "moe_latent_size": None}
    config = types.SimpleNamespace(
        **sizes, num_local_experts=4, n_routed_experts=4, hidden_act="silu", mlp_hidden_act="relu2", swiglu_limit=3.0
    )
    config.swiglu_alpha = 1.702
    experts = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)(config)
    for parameter in experts.parameters():
        nn.init.normal_(parameter)
    check(experts)
    assert activations_used == [experts._apply_gate if experts.has_gate else experts.act_fn]


def own_gate(self, gate_up):
    gate, up = gate_up.chunk(2, -1)
    return self.act_fn(up).clamp(max=0.5) * gate


class DoubledSiLU(nn.SiLU):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "the class's gate": lambda experts: setattr(type(experts), "_apply_gate", own_gate),
    "the module's gate": lambda experts: setattr(experts, "_apply_gate", types.MethodType(own_gate, experts)),
    "a wrapped gate": lambda experts: setattr(
        type(experts), "_apply_gate", functools.wraps(type(experts)._apply_gate)(lambda *given: own_gate(*given))
    ),
    "a subclass of an activation": lambda experts: setattr(experts, "act_fn", DoubledSiLU()),
    "an activation's forward": lambda experts: setattr(experts.act_fn, "forward", torch.tanh),
    "a hook": lambda experts: experts.act_fn.register_forward_hook(lambda module, given, out: 2 * out),
    "a pre-hook": lambda experts: experts.act_fn.register_forward_pre_hook(lambda module, given: 2 * given[0]),
    "a backward hook": lambda experts: experts.act_fn.register_full_backward_hook(lambda _, grad, __: (2 * grad[0],)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_gate_that_is_changed_after_a_call_stays_right(change):
    experts = make_experts()
    check(experts)
    CHANGES[change](experts)
    check(experts)


def test_gpt_oss_reads_its_constants_from_the_module(activations_used):
    experts = make_gpt_oss_experts()
    experts.alpha, experts.limit = 1.3, 0.5
    check(experts)
    assert activations_used == [tw.Gated(interleaved=True, limit=0.5, gate_scale=1.3, up_offset=1.0)]


@pytest.mark.parametrize(("x_dtype", "weight_dtype"), [(FP32, FP32), (FP32, BF16), (BF16, FP32)], ids=str)
def test_autocast(x_dtype, weight_dtype):
    with torch.autocast("cpu", BF16):
        check(make_experts(dtype=weight_dtype, has_bias=True), 0.02, dtype=x_dtype)


def test_without_autocast_the_tokens_take_the_dtype_of_the_weights():
    experts = make_experts(dtype=BF16)
    x, ids, weights = routed_tokens(experts, dtype=FP32)
    torch.testing.assert_close(experts(x, ids, weights), experts(x.to(BF16), ids, weights).float(), rtol=0, atol=0)


def test_8_bit_weights_are_refused():
    experts = make_experts()
    inputs = routed_tokens(experts)
    with pytest.raises(TypeError, match=r"Experts has weights of dtype torch\.float8_e4m3fn.*load the model in bf16"):
        experts.to(torch.float8_e4m3fn)(*inputs)


@pytest.mark.parametrize(
    "make",
    [make_experts, make_gpt_oss_experts, functools.partial(make_experts, gate=own_gate)],
    ids=["silu", "gpt-oss", "own"],
)
def test_one_compiled_graph_serves_every_number_of_tokens(make):
    torch.compiler.reset()
    experts = make()
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True, dynamic=True)
    check(experts, call=compiled, tokens=9)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(experts, call=compiled, tokens=13)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_whole_model_compiles_to_one_graph_with_the_gate_fused(name):
    torch.compiler.reset()
    model, eager = model_and_eager_twin(name)
    tokens, calls = torch.randint(VOCABULARY, (3, 7)), []

    def backend(graph, inputs):
        calls.extend(node for node in graph.graph.nodes if "moe_infer" in str(node.target))
        return graph

    with torch.no_grad():
        logits = torch.compile(model, backend=backend, fullgraph=True)(tokens, use_cache=False).logits
        torch.testing.assert_close(logits, eager(tokens).logits, rtol=1e-4, atol=1e-4)
    assert ["silu" in call.args for call in calls] == [True, True]


def test_a_compiled_module_notices_a_new_gate():
    torch.compiler.reset()
    experts = make_experts()
    compiled = torch.compile(experts, backend="eager", fullgraph=True)
    check(experts, call=compiled)
    CHANGES["the class's gate"](experts)
    check(experts, call=compiled)


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
@pytest.mark.parametrize("make", [make_experts, make_gpt_oss_experts], ids=["silu", "gpt-oss"])
def test_on_the_kernels(target, make):
    check(tw.nn.convert(make(sizes=(2, 16, 16)), backend=target.backend), tokens=5, sentinels=True)


# The options of the interface


NORMED = {"muse_spark": "MuseSparkExperts", "ergo": "ErgoExperts"}


def make_normed_experts(model, device="cpu", dtype=FP32):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}", reason="needs a later transformers")
    sizes = {"hidden_size": 32, "moe_hidden_size": 32, "moe_intermediate_size": 16}
    config = types.SimpleNamespace(
        **sizes, num_experts=4, num_local_experts=4, hidden_act="silu", rms_norm_eps=1e-5, post_norm_eps=1e-5
    )
    experts = getattr(module, NORMED[model])(config)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.3)
    return experts.to(device, dtype)


@on_each_device
@pytest.mark.parametrize("model", NORMED)
def test_a_norm_after_each_expert(model, device, activations_used):
    experts = make_normed_experts(model, device)
    check(experts, top_k=3)
    check(experts, top_k=3, sentinels=True)
    check(experts, call=torch.compile(experts, backend="aot_eager", fullgraph=True))
    assert activations_used
    with torch.autocast(device, BF16):
        check(experts, 0.03, dtype=BF16)


def test_every_option_of_the_tested_releases_is_known():
    assert not ours._UNKNOWN_OPTIONS


def learn_the_interface_again(monkeypatch):
    monkeypatch.setattr(ours, "_UNKNOWN_OPTIONS", ours._find_unknown_options())


def test_the_norm_would_have_been_noticed_as_a_new_option(monkeypatch, activations_used):
    monkeypatch.setattr(ours, "_KNOWN_ATTRIBUTES", {name for name in ours._KNOWN_ATTRIBUTES if "norm" not in name})
    learn_the_interface_again(monkeypatch)
    with one_warning("ErgoExperts uses .*has_post_expert_norm"):
        check(make_normed_experts("ergo"))
    assert not activations_used


def gain_by_the_decorator(monkeypatch):
    def decorate(experts_class):
        experts_class.gain = None
        return use_experts_implementation(experts_class)

    monkeypatch.setattr(library, "use_experts_implementation", decorate)


def gain_by_an_attribute(monkeypatch):
    monkeypatch.setattr(library, "batched_mm_experts_forward", reads_an_attribute)


def gain_by_getattr(monkeypatch):
    monkeypatch.setattr(library, "grouped_mm_experts_forward", reads_by_getattr)


def reads_an_attribute(self, out):
    return out * self.gain


def reads_by_getattr(self, out):
    return out * getattr(self, "gain", 1)


@pytest.fixture
def later_release(monkeypatch):
    """The library's default implementation multiplies by a `gain`, which is an attribute or an argument."""
    today = library.grouped_mm_experts_forward

    def forward(experts, x, ids, weights, gain=None):
        return today(experts, x, ids, weights) * (gain or experts.gain)

    monkeypatch.setitem(type(library.ALL_EXPERTS_FUNCTIONS)._global_mapping, ours._LIBRARY_DEFAULT, forward)


@pytest.mark.usefixtures("later_release")
@pytest.mark.parametrize("introduce", [gain_by_the_decorator, gain_by_an_attribute, gain_by_getattr])
def test_an_unknown_option_hands_its_layers_to_the_library(introduce, monkeypatch, activations_used):
    introduce(monkeypatch)
    learn_the_interface_again(monkeypatch)
    experts = make_experts()
    inputs = routed_tokens(experts)
    plain = experts(*inputs)
    assert len(activations_used) == 1

    experts.gain = 3
    with one_warning("Experts uses gain, which tilewright does not know, so it runs on experts_implementation="):
        for layer in (experts, copy.deepcopy(experts)):
            torch.testing.assert_close(layer(*inputs), 3 * plain)
    assert len(activations_used) == 1

    with pytest.raises(ValueError, match=r"Experts uses gain.*cannot keep to sms=16"):
        tw.nn.convert(experts, sms=16)(*inputs)


@pytest.mark.usefixtures("later_release")
def test_an_unknown_argument_hands_the_call_to_the_library_in_one_graph():
    torch.compiler.reset()
    experts = make_experts()
    inputs = routed_tokens(experts)
    compiled = torch.compile(experts, backend="eager", fullgraph=True)
    with one_warning("Experts uses gain"):
        torch.testing.assert_close(compiled(*inputs, gain=3), 3 * experts(*inputs))
    with one_warning("Experts uses a further argument"):
        torch.testing.assert_close(experts(*inputs, 3), 3 * experts(*inputs))


# With `convert`


@pytest.mark.parametrize("converts_first", [False, True])
def test_the_keywords_of_convert_hold_for_the_experts(converts_first, keywords_used):
    model, eager = model_and_eager_twin("mixtral")
    keywords = {"sms": 16, "backend": "torch"}
    if converts_first:
        model = eager
        with one_warning(r"keywords do not hold.*MixtralExperts \(model.layers.0.mlp.experts and 1 more\): until"):
            tw.nn.convert(model, **keywords)
        model.set_experts_implementation("tilewright")
    else:
        tw.nn.convert(model, **keywords)
    tokens = torch.randint(VOCABULARY, (1, 3))
    copy.deepcopy(model)(tokens)
    tw.nn.convert(model)(tokens)
    assert keywords_used == [keywords, keywords, {}, {}]


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_a_model_that_is_converted_to_fp8_trains(name):
    model, eager = model_and_eager_twin(name)
    tw.nn.convert(model.model, precision="fp8")
    tokens, layer = torch.randint(VOCABULARY, (2, 9)), "model.layers.0.mlp"
    with FlopCounterMode(display=False) as counter:
        loss = model(tokens, labels=tokens).loss
    assert {torch.ops.tilewright.moe_in_fp8, torch.ops.tilewright.linear_fp8} <= {*counter.get_flop_counts()["Global"]}
    torch.testing.assert_close(loss, eager(tokens, labels=tokens).loss, rtol=0.02, atol=0)
    loss.backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in model.get_submodule(layer).parameters())

    # On the same tokens the router chooses as before, and the layer is as near as FP8 allows.
    x = torch.randn(2, 9, 32)
    found, expected = (first_of(each.get_submodule(layer)(x)) for each in (model, eager))
    assert 0.01 < (found - expected).norm() / expected.norm() < 0.1


def first_of(results):
    return results[0] if isinstance(results, tuple) else results


@pytest.mark.parametrize("target", ["interpreter", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("kind", ["plain", "muse_spark"])
def test_converted_experts_are_batch_invariant_on_our_kernels(kind, target, keywords_used):
    experts = make_experts(device=target.device) if kind == "plain" else make_normed_experts(kind, target.device)
    experts.config._experts_implementation = "tilewright"
    keywords = {"sms": 16, "batch_invariant": True, "backend": target.backend}
    inputs = routed_tokens(tw.nn.convert(experts.to(BF16), **keywords), tokens=5)
    with torch.no_grad():
        assert torch.equal(experts(*inputs)[:1], experts(*(each[:1] for each in inputs)))
    assert keywords_used == [keywords] * 2


@pytest.mark.parametrize("target", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True)
def test_decoding_reaches_the_kernels_for_few_tokens(target):
    experts = tw.nn.convert(make_experts(sizes=(4, 8, 4), device=target.device), backend=target.backend)
    inputs = routed_tokens(experts, tokens=1)
    with torch.no_grad(), few_tokens.forced("few_tokens"), tw.trace() as traced:
        out = experts(*inputs)
    assert [kernel.name for kernel in traced.kernels] == ["project_up", "project_down"]
    torch.testing.assert_close(out, ours._eager_forward(experts, *inputs), rtol=1e-4, atol=1e-4)


def test_compiled_experts_notice_new_keywords():
    torch.compiler.reset()
    experts, budgets = make_experts(), []

    def backend(graph, inputs):
        budgets.extend(16 in node.args for node in graph.graph.nodes if "moe_up" in str(node.target))
        return graph

    compiled, inputs = torch.compile(experts, backend=backend, fullgraph=True), routed_tokens(experts)
    compiled(*inputs)
    tw.nn.convert(experts, sms=16)
    compiled(*inputs)
    assert budgets == [False, True]


def test_keywords_that_miss_the_experts_are_reported(keywords_used):
    model, _ = model_and_eager_twin("mixtral")
    with one_warning("MixtralExperts .*every keyword but schedule"):
        tw.nn.convert(model, schedule="stream_k", sms=16)
    experts = model.model.layers[0].mlp.experts
    experts(*routed_tokens(experts))
    assert keywords_used == [{"sms": 16}]
    with one_warning("gave MixtralExperts .*sms=16, which hold only on"):
        model.set_experts_implementation("eager")


# Experts that cannot be switched


FOREIGN = {
    "llama4_text": ("Llama4TextExperts", {"num_local_experts": 4, "intermediate_size_mlp": 24, "head_dim": 16}),
    "jetmoe": ("JetMoeParallelExperts", {"num_local_experts": 4, "kv_channels": 8, "num_attention_heads": 4}),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_experts_with_code_of_their_own_are_reported_once(name):
    kind, sizes = FOREIGN[name]
    config = transformers.AutoConfig.for_model(name, **COMMON | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with one_warning(f"tw.nn.convert left .*{kind} .*code of their own"):
        tw.nn.convert(model)
    with one_warning(f"left .*{kind} alone"):
        model.set_experts_implementation("tilewright")
    ours._warned.clear()
    with one_warning(f"left .*{kind} alone"):
        transformers.AutoModelForCausalLM.from_config(config, experts_implementation="tilewright")


def test_a_model_that_transformers_does_not_switch_is_reported(monkeypatch):
    _, eager = model_and_eager_twin("mixtral")
    # As for a class that a notebook defines, whose source it cannot read.
    monkeypatch.setattr(type(eager), "_can_set_experts_implementation", lambda self: False)
    with one_warning("left MixtralExperts alone"):
        eager.set_experts_implementation("tilewright")


# Each model's own widths and top k, with as many experts as one rank of an expert-parallel group might hold.
FULL_SIZES = {
    "mixtral": (make_experts, (2, 4096, 14336), 2),
    "qwen3_moe": (make_experts, (32, 2048, 768), 8),
    "olmoe": (make_experts, (16, 2048, 1024), 8),
    "deepseek_v3": (make_experts, (8, 7168, 2048), 8),
    "gpt_oss": (make_gpt_oss_experts, (8, 2880, 2880), 4),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FULL_SIZES)
@pytest.mark.much_memory
def test_full_widths_in_bf16(name):
    if torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB of free GPU memory")
    make, sizes, top_k = FULL_SIZES[name]
    experts = make(sizes=sizes, device="cuda", dtype=BF16)
    for tokens in (32, 2048):
        check(experts, 0.03, tokens=tokens, top_k=top_k, sentinels=True)
    del experts
    torch.cuda.empty_cache()


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "tilewright.compat.transformers")
    with pytest.raises(ImportError, match=r"needs transformers 5\.17 or later; run `pip install"):
        importlib.import_module("tilewright.compat.transformers")


def test_a_router_gives_a_token_the_same_bits_in_any_batch():
    config = transformers.MixtralConfig(**COMMON | {"hidden_size": 1024, "num_hidden_layers": 1})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="tilewright")
    router, tokens = tw.nn.convert(model, batch_invariant=True).model.layers[0].mlp.gate, torch.randn(16, 1024)
    assert torch.equal(router(tokens)[0], torch.cat([router(token[None])[0] for token in tokens]))
    assert len(model(torch.tensor([[1, 2]]), output_router_logits=True).router_logits) == 1
