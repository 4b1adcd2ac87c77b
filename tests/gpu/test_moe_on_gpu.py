"""`tw.moe` at the sizes of real models, in graphs, and under a budget."""

import pytest
import torch
from moe_layers import GPT_OSS, assert_close, check, make_layer, run
from profiled import grids_of
from targets import Target

import tilewright as tw

# Tokens, top-k, experts, H and I. Fewer experts than the models have keep each test within 4 GB.
MODELS = {
    "qwen3-30b-a3b": (1000, 8, 32, 2048, 768),
    "olmoe": (500, 8, 16, 2048, 1024),
    "mixtral-at-tp4": (300, 2, 3, 4096, 3584),
    "gpt-oss-20b": (700, 4, 4, 2880, 2880),
}
SMALL = (600, 4, 16, 512, 256)
BIASED = {"biased": True, "order": "column", "spread": 4}


def rough_layer(target, *sizes, **options):
    """Its sums are inexact, so their bits depend on their order."""
    layer = make_layer(target, *sizes, **options)
    return layer | {"x": target.randn(*layer["x"].shape)}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("decoding", [False, True], ids=["training", "32-tokens"])
@pytest.mark.parametrize("model", MODELS)
def test_models(gpu_target, model, decoding):
    tokens, *sizes = MODELS[model]
    activation, options = (GPT_OSS, BIASED) if model == "gpt-oss-20b" else ("swiglu", {})
    layer = make_layer(gpu_target, 32 if decoding else tokens, *sizes, **options)
    out, _ = check(gpu_target, layer, activation)
    assert_close(
        "inference", tw.moe(**layer, activation=activation, backend=gpu_target.backend), out.double(), out.dtype
    )


@pytest.mark.much_memory
def test_offsets_past_32_bits(gpu_target):
    layer = make_layer(gpu_target, 3)
    far = layer["x"].new_empty(2**31 + 32).as_strided((3, 32), (2**30, 1)).copy_(layer["x"])
    assert_same(run(gpu_target, layer | {"x": far}, grad=far), run(gpu_target, layer, grad=layer["x"]))


@pytest.mark.parametrize("tokens", [32, SMALL[0]])
def test_a_graph_follows_new_routing(gpu_target, tokens):
    layer = rough_layer(gpu_target, tokens, *SMALL[1:], **BIASED)
    run(gpu_target, layer, GPT_OSS)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run(gpu_target, layer, GPT_OSS)
    for lowest, end in ((0, 16), (5, 6), (-8, 24), (-2, 0)):
        layer["expert_ids"].random_(lowest, end)
        graph.replay()
        assert_same(captured, run(gpu_target, layer, GPT_OSS))


def test_no_host_sync(gpu_target):
    layer = make_layer(gpu_target, *SMALL, **BIASED)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(gpu_target, layer, GPT_OSS)
        tw.moe(**layer, activation=GPT_OSS, backend=gpu_target.backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_repeatable(gpu_target):
    layer = rough_layer(gpu_target, *SMALL, **BIASED)
    first = run(gpu_target, layer, GPT_OSS)
    for _ in range(10):
        assert_same(run(gpu_target, layer, GPT_OSS), first)


def test_batch_invariant(gpu_target):
    layer = rough_layer(gpu_target, *SMALL)
    options = {"wanted": ["x", "expert_weights"], "batch_invariant": True}
    out, grads = run(gpu_target, layer, **options)
    for tokens, sms in ((slice(7, 8), None), (slice(100, 133), None), (slice(None), 7)):
        few = layer | {name: layer[name][tokens] for name in ("x", "expert_ids", "expert_weights")}
        expected = (out[tokens], {name: grad[tokens] for name, grad in grads.items()})
        assert_same(run(gpu_target, few, sms=sms, **options), expected)


def test_no_kernel_exceeds_the_budget(gpu_target):
    layer = make_layer(gpu_target, *SMALL, **BIASED)
    grad = gpu_target.randn(*layer["x"].shape)
    check(gpu_target, layer, GPT_OSS, grad=grad, sms=5)
    grids = grids_of(lambda: run(gpu_target, layer, GPT_OSS, grad=grad, sms=5))
    assert len(grids) >= 16
    assert [(name, ctas) for name, ctas in grids if ctas > 5] == []


def test_compiled(gpu_target):
    torch.compiler.reset()
    compiled = torch.compile(tw.moe, fullgraph=True, dynamic=True)
    for tokens in (SMALL[0], 37):
        layer = rough_layer(gpu_target, tokens, *SMALL[1:], **BIASED)
        assert_same(run(gpu_target, layer, GPT_OSS, function=compiled), run(gpu_target, layer, GPT_OSS))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_other_backends(backend):
    target = Target(backend, "cuda")
    check(target, make_layer(target, *SMALL, **BIASED), GPT_OSS)
