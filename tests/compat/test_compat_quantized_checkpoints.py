"""transformers loads small checkpoints in each real format, and runs them quantised.

The reference is the same checkpoint as transformers itself dequantises it.
"""

import copy
import json
import re

import pytest
import torch
from targets import BF16

import tilewright as tw

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("compressed_tensors")

from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

from tilewright.compat import transformers as _adapter  # noqa: E402, F401
from tilewright.nn.quantized import QuantizedLinear, stored_weight  # noqa: E402

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("ignore:You passed `quantization_config`")]

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
# Every token takes every expert, so that no rounding changes a choice.
ROUTED = SIZES | {"num_experts_per_tok": 3, "moe_intermediate_size": 128}
# transformers dequantises as if all blocks were of one size, so no matrix here has a partial block after a whole one.
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
MODELS = {
    "qwen3": SIZES | {"head_dim": 64},
    "qwen3_moe": ROUTED | {"num_experts": 3},
    "mixtral": ROUTED | {"num_local_experts": 3},
    "deepseek_v3": ROUTED | LATENT | {"n_routed_experts": 3, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
    "gpt_oss": ROUTED | {"num_local_experts": 3, "head_dim": 64, "intermediate_size": 96},
}
PROJECTION = re.compile(r"(_proj|_mqa|\.w\d)\.weight$")
TOKENS = torch.arange(1, 19).view(2, 9)


def as_fp8(scaling, suffix="_scale_inv", dtype=torch.float8_e4m3fn):
    def convert(key, weight):
        values, scale = tw.quantize(weight, scaling, dtype)
        return {key: values, key + suffix: scale if suffix == "_scale_inv" else torch.atleast_1d(scale).to(BF16)}

    return convert


def as_int4(group, symmetric):
    def convert(key, weight):
        scale = (weight.unflatten(1, (-1, group)).abs().amax(2) / 6).to(BF16)
        zeros = torch.randint(-2, 2, scale.shape, dtype=torch.int8) * (not symmetric)
        codes = (weight / scale.repeat_interleave(group, 1)).round().to(torch.int8) + zeros.repeat_interleave(group, 1)
        stored = {"_packed": pack_to_int32(codes, 4), "_scale": scale, "_shape": torch.tensor(weight.shape)}
        stored |= {} if symmetric else {"_zero_point": pack_to_int32(zeros, 4, packed_dim=0)}
        return {key + suffix: each for suffix, each in stored.items()}

    return convert


def as_mxfp4(key, weight):
    values, scale = tw.quantize(weight.mT, "mxfp4")
    return {f"{key}_blocks": values.unflatten(2, (-1, 16)), f"{key}_scales": scale}


def compressed(form, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True} | weights}}
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    return config | {"ignore": ["lm_head"], "quantization_status": "compressed"}


BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4, FP8 = {"type": "int", "num_bits": 4, "strategy": "group"}, {"type": "float", "num_bits": 8}
FORMATS = {
    "block-fp8": (BLOCK_FP8, as_fp8((128, 128))),
    "tensor-fp8": (BLOCK_FP8 | {"weight_block_size": None}, as_fp8("tensor")),
    "mxfp4": ({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, as_mxfp4),
    "int4": (compressed("pack-quantized", **INT4, group_size=32), as_int4(32, True)),
    "int4-zeros": (compressed("pack-quantized", **INT4, group_size=64, symmetric=False), as_int4(64, False)),
    "fp8-channel": (compressed("float-quantized", **FP8, strategy="channel"), as_fp8("row", "_scale")),
    "int8-channel": (
        compressed("int-quantized", type="int", num_bits=8, strategy="channel"),
        as_fp8("row", "_scale", torch.int8),
    ),
    "fp8-tensor": (compressed("float-quantized", **FP8, strategy="tensor"), as_fp8("tensor", "_scale")),
}


def write(folder, kind, form, changes=None, spared="no layer", **sizes):
    """Save a random model, and quantise its file. Returns the tensors."""
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=BF16)
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # so that a scale in the wrong place shows
            parameter.normal_(std=0.1) if "bias" in name else None
            parameter.mul_(torch.logspace(-0.5, 0.3, parameter.shape[1])[:, None] if parameter.dim() == 3 else 1)
    model.save_pretrained(folder)
    (quantization, convert), tensors = FORMATS[form], {}
    for key, weight in load_file(folder / "model.safetensors").items():
        is_quantized = key.endswith("_proj") if form == "mxfp4" else PROJECTION.search(key)
        tensors |= convert(key, weight) if is_quantized and spared not in key else {key: weight}
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    fields = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization | (changes or {})}
    (folder / "config.json").write_text(json.dumps(fields))
    return tensors


def ours(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="tilewright", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def offloaded(folder, model, **options):
    names = ("lm_head", *[f"model.{each}" for each, _ in model.model.named_children()])
    places = {name: "disk" if name == "model.layers" else "cpu" for name in names}
    return ours(folder, device_map=places, offload_folder=folder / "offloaded", **options)


def theirs(folder):
    stored = json.loads((folder / "config.json").read_text())["quantization_config"]
    kind = transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING[stored["quant_method"]]
    options = {"quantization_config": kind(dequantize=True), "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=BF16, **options)


def outputs_of(model):
    """The logits, and the gradient of the embedded tokens."""
    embedded = model.get_input_embeddings()(TOKENS.to(model.device)).detach().requires_grad_()
    logits = model(inputs_embeds=embedded).logits
    return logits, *torch.autograd.grad(logits.float().square().sum(), embedded)


def assert_near(found, expected):
    for each, other in zip(found, expected, strict=True):
        assert (each.float().cpu() - other.float()).norm() <= 0.03 * other.float().norm()


CASES = [
    *[(kind, "block-fp8") for kind in ("qwen3", "qwen3_moe", "deepseek_v3")],
    ("gpt_oss", "mxfp4"),
    *[("qwen3_moe", form) for form in ("tensor-fp8", "int4", "fp8-channel", "fp8-tensor")],
    ("mixtral", "int4"),
    ("qwen3", "int4-zeros"),
]


@pytest.mark.parametrize(("kind", "form"), CASES)
def test_it_runs_as_the_dequantised_model_and_saves_as_it_was(tmp_path, kind, form):
    tensors = write(tmp_path, kind, form)
    model = ours(tmp_path)
    assert_near(outputs_of(model), outputs_of(theirs(tmp_path)))
    held = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert held <= 1.05 * sum(each.nbytes for each in tensors.values())

    model.save_pretrained(tmp_path / "again")
    saved = load_file(tmp_path / "again" / "model.safetensors")
    assert saved.keys() == tensors.keys()
    for key, tensor in tensors.items():
        assert saved[key].shape == tensor.shape and torch.equal(saved[key].double(), tensor.double()), key
    assert torch.equal(ours(tmp_path / "again")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("form", ["block-fp8", "int4-zeros"])
def test_experts_whose_gates_end_inside_a_block_or_have_zero_points(tmp_path, form):
    """transformers decodes neither, so each expert is compared with its weight before it was quantised."""
    torch.manual_seed(0)
    write(tmp_path / "fine", "qwen3_moe", "fp8-channel", moe_intermediate_size=192)
    torch.manual_seed(0)
    write(tmp_path / "own", "qwen3_moe", form, moe_intermediate_size=192)
    for name in ("gate_up_proj", "down_proj"):
        found, expected = (
            stored_weight(ours(tmp_path / each).model.layers[0].mlp.experts, name).dequantize()
            for each in ("own", "fine")
        )
        assert ((found - expected).norm(dim=2) <= 0.22 * expected.norm(dim=2)).all()


def test_a_linear_layer_whose_last_block_is_partial(tmp_path):
    """DeepSeek-V3 has one of 576 rows."""
    tensors, key = (
        write(tmp_path, "deepseek_v3", "block-fp8", kv_lora_rank=128),
        "model.layers.0.self_attn.kv_a_proj_with_mqa",
    )
    expected = tensors[f"{key}.weight"].float() * tensors[f"{key}.weight_scale_inv"].repeat_interleave(128, 0)[:192]
    assert torch.equal(ours(tmp_path).get_submodule(key)(torch.eye(128, dtype=BF16)), expected.T.to(BF16))


def test_a_layer_that_is_not_quantised_beside_one_that_is(tmp_path):
    tensors = write(tmp_path, "qwen3_moe", "int4", spared="layers.0.", num_hidden_layers=2)
    model = ours(tmp_path)
    assert [stored_weight(each.mlp.experts, "down_proj") is None for each in model.model.layers] == [True, False]
    model.save_pretrained(tmp_path / "again")
    assert load_file(tmp_path / "again" / "model.safetensors").keys() == tensors.keys()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "form"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "block-fp8")])
def test_on_a_gpu(tmp_path, kind, form):
    write(tmp_path, kind, form)
    assert_near(outputs_of(ours(tmp_path, device_map="cuda")), expected := outputs_of(theirs(tmp_path)))
    assert_near(outputs_of(ours(tmp_path).to("cuda", BF16)), expected)


def test_fp32_compiling_keywords_and_offloading(tmp_path):
    write(tmp_path, "qwen3_moe", "block-fp8")
    model = ours(tmp_path)
    expected = [model(TOKENS).logits]
    assert_near([ours(tmp_path, dtype=torch.float32)(TOKENS).logits], expected)
    assert_near([torch.compile(model, fullgraph=True, backend="aot_eager")(TOKENS).logits], expected)
    assert_near([offloaded(tmp_path, model)(TOKENS).logits], expected)
    with torch.no_grad():
        in_fp8 = tw.nn.convert(model, precision="fp8")(TOKENS).logits
    assert type(model.model.layers[0].self_attn.q_proj) is QuantizedLinear
    assert 0.02 < (in_fp8 - expected[0]).norm() / expected[0].norm() < 0.2
    with pytest.raises(ValueError, match="cannot read experts that tilewright keeps quantised"):
        model.set_experts_implementation("eager")


@pytest.mark.parametrize("form", ["block-fp8", "int4"])
def test_lora_trains_over_the_frozen_base(tmp_path, form):
    peft = pytest.importorskip("peft")
    write(tmp_path, "qwen3_moe", form)
    model = peft.get_peft_model(ours(tmp_path), peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))
    optimizer, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01), []
    for _ in range(5):
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0] and model.hf_quantizer.is_trainable


@pytest.mark.parametrize("form", ["block-fp8", "int4", "int8-channel"])
@pytest.mark.parametrize("method", ["merge", "safe merge", "IA3 merge", "DoRA"])
def test_adapters_that_need_the_weight_s_values_are_refused_and_change_nothing(tmp_path, form, method):
    peft = pytest.importorskip("peft")
    stored = write(tmp_path, "qwen3", form)
    model, layers = ours(tmp_path), {"target_modules": ["q_proj"]}
    layer = model.model.layers[0].self_attn.q_proj
    config = peft.LoraConfig(use_dora=method == "DoRA", init_lora_weights=False, **layers)
    if method == "IA3 merge":
        config = peft.IA3Config(feedforward_modules=[], init_ia3_weights=False, **layers)
    with pytest.raises(ValueError, match=r"quantised weight.*quantization_config that dequantises"):
        peft.get_peft_model(model, config).merge_and_unload(safe_merge=method == "safe merge")
    values = stored["model.layers.0.self_attn.q_proj.weight" + "_packed" * (form == "int4")]
    assert torch.equal(layer.weight.view(torch.uint8), values.view(torch.uint8))


def test_the_library_s_own_fp8_experts_can_be_switched(tmp_path, monkeypatch):
    write(tmp_path, "qwen3_moe", "block-fp8")
    expected = ours(tmp_path).model.layers[0].mlp
    quantizer = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING["fp8"]
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)  # it dequantises without a GPU
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    model.set_experts_implementation("tilewright")
    x = torch.randn(1, 5, 128, dtype=BF16)
    assert_near([model.model.layers[0].mlp(x)], [expected(x)])


@pytest.mark.parametrize("form", ["int4-zeros", "fp8-tensor"])
def test_scales_and_zero_points_can_be_offloaded_too(tmp_path, form):
    write(tmp_path, "qwen3_moe", form)
    model = ours(tmp_path)
    assert torch.equal(offloaded(tmp_path, model, offload_buffers=True)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(("kind", "form"), [("qwen3_moe", "block-fp8"), ("qwen3_moe", "int4"), ("gpt_oss", "mxfp4")])
def test_a_cast_spares_the_quantised_weights(tmp_path, kind, form):
    write(tmp_path, kind, form)
    model, expected = ours(tmp_path), ours(tmp_path, dtype=torch.float16).state_dict()
    cast = copy.deepcopy(model).to(torch.float16)
    for key, tensor in cast.state_dict().items():
        assert "norm" in key or (tensor.dtype == expected[key].dtype and torch.equal(tensor, expected[key])), key
    assert_near([cast(TOKENS).logits], [model(TOKENS).logits])
    assert all(each.is_meta for each in cast.to("meta", BF16).state_dict().values())
    assert not any(each.is_meta for each in model.state_dict().values())


def test_a_layer_that_the_model_wants_in_fp32_stays_quantised(tmp_path, monkeypatch):
    write(tmp_path, "qwen3", "block-fp8")
    expected = ours(tmp_path)(TOKENS).logits
    monkeypatch.setattr(transformers.Qwen3ForCausalLM, "_keep_in_fp32_modules_strict", ["o_proj"])
    assert torch.equal(ours(tmp_path)(TOKENS).logits, expected)


def test_a_state_loads_only_if_it_is_quantised_alike(tmp_path):
    write(tmp_path / "other", "qwen3_moe", "tensor-fp8")
    write(tmp_path, "qwen3_moe", "tensor-fp8")
    model, other = ours(tmp_path), ours(tmp_path / "other")
    model.load_state_dict(other.state_dict())
    with pytest.raises(TypeError, match=r"q_proj\.weight has dtype torch\.bfloat16, and the model keeps it quantised"):
        model.load_state_dict({"model.layers.0.self_attn.q_proj.weight": torch.ones(128, 128, dtype=BF16)}, False)
    assert torch.equal(model(TOKENS).logits, other(TOKENS).logits)


@pytest.mark.parametrize(("form", "width"), [("block-fp8", 96), ("block-fp8", 224), ("tensor-fp8", 128)])
def test_experts_that_were_saved_joined_load_again(tmp_path, form, width):
    write(tmp_path, "qwen3_moe", form, moe_intermediate_size=width)
    model = ours(tmp_path)
    model.save_pretrained(tmp_path / "joined", save_original_format=False)
    ours(tmp_path / "joined").save_pretrained(tmp_path / "again")
    for folder in ("joined", "again"):
        assert torch.equal(ours(tmp_path / folder)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("dtype", [BF16, torch.uint8])
def test_no_weight_is_loaded_without_its_scales(tmp_path, dtype):
    tensors, key = write(tmp_path, "qwen3", "block-fp8"), "model.layers.0.mlp.up_proj.weight"
    tensors[key] = tensors[key].to(dtype)
    save_file({key: each.contiguous() for key, each in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"{key} has scales, and its dtype is none of"):
        ours(tmp_path)


def test_code_that_takes_the_stored_values_for_the_weight_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    write(tmp_path, "qwen3_moe", "block-fp8")
    model = ours(tmp_path)
    layer = model.model.layers[0].self_attn.q_proj
    with pytest.raises(TypeError, match=r"input has dtype torch\.float8_e4m3fn; pass it in the model's dtype"):
        layer(torch.ones(2, 128).to(layer.weight.dtype))
    adapters = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match=r"down_proj is quantised.*name only linear layers in target_modules"):
        peft.get_peft_model(model, adapters)(TOKENS)


def test_experts_with_too_many_blocks_of_scales_are_refused(tmp_path):
    tensors = write(tmp_path, "qwen3_moe", "block-fp8")
    for key in [key for key in tensors if re.search(r"(gate|up)_proj.weight_scale_inv", key)]:
        tensors[key] = tensors[key].repeat(2, 1)
    save_file({key: each.contiguous() for key, each in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"gate_up_proj\.scale has shape \[3, 4, 1\]"):
        ours(tmp_path)


def test_what_we_do_not_know_goes_to_transformers_or_is_refused(tmp_path):
    write(tmp_path / "blocks", "qwen3", "block-fp8", {"weight_block_size": [64, 64]})
    with pytest.warns(UserWarning, match=r"blocks of \[64, 64\], which tilewright does not know"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "blocks", experts_implementation="tilewright")
    assert not any(isinstance(each, QuantizedLinear) for each in model.modules())

    tensors = write(tmp_path, "qwen3_moe", "int4")
    for missing, message in (
        ("1.up_proj.weight_scale", "not all quantised alike"),
        ("q_proj.weight_scale", "fit no format"),
    ):
        kept = {key: each.contiguous() for key, each in tensors.items() if not key.endswith(missing)}
        save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
        with pytest.raises(ValueError, match=f"cannot keep .* quantised, as .*{message}"):
            ours(tmp_path)
