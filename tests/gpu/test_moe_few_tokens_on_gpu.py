"""The expert layer for a few tokens at the sizes of real models, in graphs, and behind other kernels."""

import pytest
import torch
from moe_fp8_reference import expected_of
from moe_layers import GPT_OSS, assert_close, make_fp8_layer, make_layer, reference
from profiled import grids_of

import tilewright as tw
from tilewright.planning import few_tokens

# Top-k, experts, H and I. Fewer experts than the models have keep each test within 4 GB.
MODELS = {
    "qwen3-30b-a3b": (8, 32, 2048, 768),
    "deepseek-v3-at-tp8": (8, 16, 7168, 256),
    "mixtral": (2, 3, 4096, 14336),
    "gpt-oss-20b": (4, 4, 2880, 2880),
}
SMALL = (4, 16, 512, 256)
KERNELS = ["project_up", "project_down"]


def kernels_of(function):
    return [name for name, _ in grids_of(function)]


@pytest.mark.much_memory
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("tokens", "sms"), [(1, None), (5, None), (2, 7)])
@pytest.mark.parametrize("model", MODELS)
def test_models(gpu_target, model, tokens, sms):
    activation, options = (GPT_OSS, {"biased": True, "spread": 4}) if model == "gpt-oss-20b" else ("swiglu", {})
    layer = make_layer(gpu_target, tokens, *MODELS[model], **options)
    layer["expert_ids"][0, 1] = -1
    with few_tokens.forced("few_tokens"):
        out = tw.moe(**layer, activation=activation, sms=sms, backend=gpu_target.backend)
    assert_close("out", out, reference(layer, activation, torch.zeros_like(out))[0], out.dtype)


@pytest.mark.parametrize("sms", [None, 7])
@pytest.mark.parametrize(("size", "width"), [(2048, 768), (7168, 256), (512, 14336)])
def test_fp8(gpu_target, size, width, sms):
    layer = make_fp8_layer(gpu_target, 2, size, width)
    with few_tokens.forced("few_tokens"):
        out = tw.moe(**layer, sms=sms, backend=gpu_target.backend)
    assert_close("out", out.cpu(), expected_of(layer, "swiglu"), out.dtype)


def test_one_token_takes_two_launches_by_default_eager_and_compiled(gpu_target):
    torch.compiler.reset()
    layer = make_layer(gpu_target, 1, *SMALL, biased=True)
    for function in (tw.moe, torch.compile(tw.moe, fullgraph=True)):
        assert torch.equal(function(**layer), tw.moe(**layer))
        assert kernels_of(lambda function=function: function(**layer)) == KERNELS


@pytest.mark.much_memory
def test_offsets_past_32_bits(gpu_target):
    layer = make_layer(gpu_target, 2, 2, 3)
    layer["expert_ids"][0] = 2
    expected, memory = tw.moe(**layer), layer["x"].new_empty(2**31 + 2048)
    for name, start in (("gate_up", 0), ("down", 1024)):
        layer[name] = memory.as_strided(layer[name].shape, (2**30, *layer[name].stride()[1:]), start).copy_(layer[name])
    assert torch.equal(tw.moe(**layer), expected)


def test_a_graph_of_chained_layers_sees_what_each_earlier_kernel_wrote(gpu_target):
    """The second kernel reads the routing before its wait. Here a kernel that itself starts early has just made it."""
    layer = make_layer(gpu_target, 2, *SMALL)
    router, bias = gpu_target.randn(SMALL[0], SMALL[2]) * 0.01, layer["x"].new_full(SMALL[:1], 2.0)

    def chain(settle):
        x = layer["x"]
        for _ in range(8):
            weights = tw.linear(x, router, bias, backend=gpu_target.backend)
            settle()
            x = tw.moe(**layer | {"x": x, "expert_weights": weights}, activation=tw.Gated(limit=1.0))
            settle()
        return x

    chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = chain(lambda: None)
    for lowest, end in ((0, 16), (5, 6), (-2, 18), (-2, 0)) * 5:
        layer["expert_ids"].random_(lowest, end)
        layer["x"].normal_()
        graph.replay()
        assert torch.equal(captured, chain(torch.cuda.synchronize))
