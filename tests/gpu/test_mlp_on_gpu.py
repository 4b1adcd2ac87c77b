"""`tw.mlp` at the sizes of real models, and in graphs."""

import pytest
import torch
from dense_layers import assert_same, check, either_form, make_layer, mlp, run
from targets import Target

pytestmark = pytest.mark.gpu
AUTO = Target("auto", "cuda")
# The activation, and the arguments of `make_layer`.
MODELS = {
    "gpt-2": ("gelu_tanh", {"sizes": (768, 3072, 768), "gated": False}),
    "llama-1b": ("swiglu", {"sizes": (2048, 8192, 2048), "full": False}),
    "llama-1b-as-a-pair": ("swiglu", {"sizes": (2048, 8192, 2048), "full": False, "pair": True}),
}


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("tokens", [1, 48, 2100])
@pytest.mark.parametrize("model", MODELS)
def test_models(model, tokens):
    activation, options = MODELS[model]
    layer = make_layer(AUTO, (tokens,), **options)
    check(AUTO, layer, activation)
    first, repeated = (check(AUTO, layer, activation, wanted=()) for _ in range(2))
    assert_same(first, repeated)


@either_form
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_graph_needs_no_warm_up_and_follows_new_inputs(backend, pair, trains):
    layer = make_layer(AUTO, (2, 150), pair=pair, sizes=(256, 512, 256))

    def step():
        leaves = {name: each.detach().requires_grad_(trains) for name, each in layer.items()}
        out = mlp(**leaves, backend=backend)
        return out.detach(), *(torch.autograd.grad(out, list(leaves.values()), layer["c"]) if trains else ())

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for _ in range(2):
        layer["x"].normal_()
        graph.replay()
        assert_same(captured, step())


@pytest.mark.much_memory
def test_offsets_past_32_bits(gpu_target):
    layer = make_layer(gpu_target, (3,), pair=True)
    far = layer["x"].new_empty(2**31 + 32).as_strided((3, 32), (2**30, 1)).copy_(layer["x"])
    assert_same(*(run(mlp, layer | {"x": x}, backend=gpu_target.backend) for x in (far, layer["x"])))
