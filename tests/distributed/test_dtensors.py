"""The public functions and converted models on DTensors, over gloo, against the same calls on whole tensors."""

import copy
import functools
import itertools
import tempfile
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from manual import fragments
from moe_layers import GPT_OSS
from rank_helpers import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_leaves, tree_map

import tilewright as tw
from tilewright.compat import torch as adapter
from tilewright.nn import projection
from tilewright.runtime import budgets
from tilewright.spec.plan import Request

pytestmark = pytest.mark.newest
R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, 2) if dist.get_world_size() == 4 else (dist.get_world_size(),))


class Placed:
    """A whole tensor, which is the same on every rank, and its placements."""

    def __init__(self, whole, *placements):
        self.whole, self.placements = torch.randn(whole) if isinstance(whole, tuple) else whole, placements

    def plain(self):
        return self.whole.clone().requires_grad_(self.whole.dtype == torch.float32)

    def sharded(self):
        if self.placements == (Partial(),):
            tensor = DTensor.from_local(self.whole / dist.get_world_size(), mesh(), self.placements)
        else:
            tensor = distribute_tensor(self.whole.clone(), mesh(), self.placements, src_data_rank=None)
        return tensor.requires_grad_(self.whole.dtype == torch.float32)


def check(function, *arguments, placements=None, transfers=None, tolerance=1e-5, **keywords):
    """Compare the result and every gradient. `transfers` counts the collectives of the forward pass."""
    plain, sharded = (
        tree_map(lambda each, how=how: how(each) if isinstance(each, Placed) else each, (arguments, keywords))
        for how in (Placed.plain, Placed.sharded)
    )
    expected = function(*plain[0], **plain[1])
    with CommDebugMode() if transfers is not None else mock.MagicMock() as counted:
        found = function(*sharded[0], **sharded[1])
    assert transfers is None or counted.get_total_counts() == transfers
    assert placements is None or found.placements == placements
    pairs = [(found, expected)]
    if expected.requires_grad:
        grad = torch.randn_like(expected)
        expected.backward(grad), found.full_tensor().backward(grad)
        leaves = zip(tree_leaves(sharded), tree_leaves(plain), strict=True)
        pairs += [(ours.grad, whole.grad) for ours, whole in leaves if getattr(whole, "requires_grad", False)]
    for ours, whole in pairs:
        allowed = tolerance * float(whole.detach().abs().max())
        if isinstance(ours.placements[0], _StridedShard):  # torch 2.11 cannot gather it
            ours, whole = ours.to_local(), Placed(whole, *ours.placements).sharded().to_local()
        torch.testing.assert_close(whole_of(ours), whole, rtol=0, atol=allowed)


def whole_of(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@on_ranks(2, 3)
def test_every_placement_of_a_layer():
    torch.manual_seed(0)
    for of_x, of_weight, activation in itertools.product((R, S1, S2, Partial()), (R, S0, S1), (None, "gelu", "swiglu")):
        bias, c = Placed((10,), S0 if of_weight == S0 else R), Placed((4, 5 if activation == "swiglu" else 10), S0)
        x, weight = Placed((2, 4, 7), of_x), Placed((10, 7), of_weight)
        check(tw.linear, x, weight, bias, activation=activation, c=c if activation else None, alpha=0.5, beta=2.0)


@on_ranks(2)
def test_tensor_parallelism_moves_only_what_it_must():
    torch.manual_seed(0)
    x, weight = (functools.partial(Placed, shape) for shape in ((6, 8), (10, 8)))
    check(tw.linear, x(R), weight(S0), Placed((10,), S0), activation="relu", placements=(S1,), transfers=0)
    check(tw.linear, x(S0), weight(S0), placements=(S1,), transfers=1)
    check(tw.linear, x(S0), weight(R), activation="swiglu", placements=(S0,), transfers=0)
    check(tw.linear, x(S1), weight(S1), Placed((10,), R), placements=(Partial(),), transfers=0)
    check(tw.linear, x(S1), weight(S1), activation="relu", placements=(R,), transfers=1)
    check(tw.linear, x(S1), weight(S1), c=Placed((6, 10), S0), placements=(S0,), transfers=1)


@on_ranks(2)
def test_an_infinite_bias_masks_its_column_in_a_sum_over_ranks():
    x, weight = (Placed(torch.ones(rows, 8), S1).sharded() for rows in (3, 2))
    bias = Placed(torch.tensor([1, -torch.inf]), R).sharded()
    assert tw.linear(x, weight, bias).full_tensor().tolist() == [[9, -torch.inf]] * 3


@on_ranks(2)
def test_a_partial_result_feeds_a_sharded_layer():
    def twice(x, up, down):
        return tw.mlp(tw.mlp(x, (up, up), down), (up, up), down)

    torch.manual_seed(0)
    check(twice, Placed((6, 8), R), Placed((10, 8), S0), Placed((8, 10), S1), transfers=1)


@on_ranks(4)
def test_a_mesh_of_two_dimensions():
    torch.manual_seed(0)
    for of_x, of_weight in (((S0, R), (R, S0)), ((S0, S1), (R, S1)), ((S1, S1), (S1, S1)), ((R, S1), (S0, S1))):
        x, weight = Placed((5, 7), *of_x), Placed((6, 7), *of_weight)
        check(tw.linear, x, weight, Placed((6,), R, R), activation="silu")
    ids = Placed(torch.randint(4, (6, 2)), R, R)
    for up, down in (((S0, S1), (S0, S2)), ((S0, S0), (S0, S0))):
        layer = (Placed((6, 8), S0, R), Placed((4, 8, 8), *up), Placed((4, 8, 4), *down), ids, Placed((6, 2), R, R))
        check(tw.moe, *layer, down_bias=Placed((4, 8), R, R))
    a, b = Placed((4, 4), S1, S1).sharded(), Placed((4, 4), S0, S0).sharded()
    with pytest.raises(ValueError, match="sum over 4 ranks"):
        tw.matmul(a, b, batch_invariant=True)
    as_enabled = mock.patch.dict(budgets.of_process, cpu=Request(batch_invariant=True))
    with as_enabled, pytest.raises(ValueError, match="sum over 4 ranks"):
        tw.matmul(a, b)


@on_ranks(2)
def test_vectors_batches_and_other_dtypes():
    torch.manual_seed(0)
    for a, b in (((5,), (5,)), ((5,), (3, 5, 4)), ((3, 4, 5), (5,)), ((3, 1, 4, 5), (2, 5, 1)), ((1, 5), (5, 4))):
        for of_a, of_b in itertools.product((R, S0, Shard(len(a) - 1)), (R, S0, Shard(len(b) - 1))):
            check(tw.matmul, Placed(a, of_a), Placed(b, of_b))
    with torch.autocast("cpu", torch.bfloat16):
        check(tw.linear, Placed((6, 8), S1), Placed((4, 8), S1), Placed((4,), R), activation="gelu", tolerance=0.03)
    check(tw.linear, Placed((6, 128), R), Placed((256, 128), S0), precision="fp8", tolerance=0.03, transfers=0)


@on_ranks(2)
def test_grouped_products():
    torch.manual_seed(0)
    forms = (
        ((7, 6), (4, 6, 8), (4, 8)),
        ((7, 6), (4, 6, 8), (8,)),
        ((5, 7), (7, 8), (4, 8)),
        ((4, 5, 6), (6, 7), (4, 5)),
        ((4, 3, 6), (4, 6, 8), (4, 8)),
    )
    for a, b, bias in forms:
        for of_a, of_b in (*((R, Shard(dim)) for dim in range(len(b))), *((Shard(dim), R) for dim in range(len(a)))):
            given = {"sizes": [2, 0, 3, 1], "bias": Placed(bias, R), "activation": "gelu"}
            check(tw.grouped_matmul, Placed(a, of_a), Placed(b, of_b), **given)
    a, b = Placed((7, 6), R), Placed((4, 6, 8), S0)
    check(tw.grouped_matmul, a, b, sizes=[2, 5], weight_indices=[3, 0])
    check(tw.grouped_matmul, Placed((4, 3, 6), S0), b, placements=(S0,), transfers=0)
    offs = Placed(torch.tensor([2, 2, 6, 7], dtype=torch.int32), R)
    check(adapter.grouped_mm, a, b, offs, placements=(Partial(),), transfers=0)


@on_ranks(2)
def test_the_adapter_s_scaled_product():
    torch.manual_seed(0)
    for scaling, (of_a, of_b) in itertools.product(("row", "tensor"), ((S0, R), (R, S1), (S1, S0))):
        (a, scale_a), (b, scale_b) = (
            tw.quantize(torch.randn(6, 32), scaling),
            tw.quantize(torch.randn(4, 32), scaling).mT,
        )
        operands = Placed(a, of_a), Placed(b, of_b), Placed(scale_a, R), Placed(scale_b, R)
        with torch.no_grad():
            check(adapter._scaled_mm, *operands, out_dtype=torch.float32, transfers=0)


@on_ranks(2)
def test_feed_forward_layers():
    torch.manual_seed(0)
    x, down, rest = Placed((5, 8), R), Placed((8, 6), S1), {"down_bias": Placed((8,), R)}
    pair, biases = (Placed((6, 8), S0), Placed((6, 8), S0)), (Placed((6,), S0), Placed((6,), S0))
    local = {"placements": (Partial(),), "transfers": 0}
    check(tw.mlp, x, pair, down, gate_up_bias=biases, **rest, **local)
    check(tw.mlp, x, pair[0], down, activation="gelu", **rest, **local)
    check(tw.mlp, x, Placed((12, 8), S0), down, activation=GPT_OSS, gate_up_bias=Placed((12,), S0), **local)
    check(tw.mlp, x, Placed((12, 8), _StridedShard(0, split_factor=2)), down, **local)
    check(tw.mlp, x, Placed((12, 8), S0), down, gate_up_bias=Placed((12,), S0), **rest)
    check(tw.mlp, x, Placed((10, 8), S0), Placed((8, 5), S1), activation=GPT_OSS)
    check(tw.mlp, x, pair[0], down, activation=lambda rows: rows.softmax(-1))
    check(tw.mlp, Placed((5, 8), S0), pair, down, c=Placed((5, 8), S0), placements=(S0,), transfers=2)
    check(tw.mlp, Placed((5, 8), S0), Placed((12, 8), R), Placed((8, 6), R), c=x, placements=(S0,), transfers=0)


@on_ranks(2, 3)
def test_expert_layers():
    torch.manual_seed(0)
    ids = torch.randint(-1, 5, (5, 2))
    for of_x, of_up, of_down in ((R, S0, S0), (S0, S0, S0), (R, S1, S2), (S0, R, R), (S1, S2, S1)):
        layer = (Placed((5, 8), of_x), Placed((4, 12, 8), of_up), Placed((4, 8, 6), of_down))
        biases = {"gate_up_bias": Placed((4, 12), R), "down_bias": Placed((4, 8), R)}
        check(tw.moe, *layer, Placed(ids, R), Placed((5, 2), R), **biases)
    layer = (Placed((5, 8), R), Placed((6, 12, 8), S0), Placed((6, 8, 6), S0), Placed(ids, R), Placed((5, 2), R))
    check(tw.moe, *layer, placements=(Partial(),), transfers=0)


@on_ranks(2)
def test_compiled_with_no_graph_break():
    def block(x, up, down, bias):
        return tw.mlp(tw.linear(tw.linear(x, up, activation="gelu"), down, bias, c=x), (up, up), down)

    torch.manual_seed(0)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    check(compiled, Placed((6, 8), S0), Placed((10, 8), S0), Placed((8, 10), S1), Placed((8,), R))


@on_ranks(2)
def test_wrong_calls_are_named():
    x, weight = Placed((6, 8), S1).sharded(), Placed((4, 8), S1).sharded()
    cases = {
        "a has type Tensor, and b is a DTensor": lambda: tw.linear(torch.ones(6, 8), weight),
        "bias has type Tensor": lambda: tw.linear(x, weight, torch.ones(4)),
        "out cannot be used with DTensors": lambda: tw.linear(x, weight, out=x),
        r"a has shape \[6, 7\] and b has shape \[4, 8\]": lambda: tw.linear(Placed((6, 7), S1).sharded(), weight),
        "a has type list": lambda: tw.grouped_matmul([x], weight, sizes=[6]),
        "down has type Tensor": lambda: tw.mlp(x, weight, torch.ones(8, 2)),
        "pass each one's to_local": lambda: tw.distributed.moe(x, weight, weight, x.long(), x),
    }
    for text, case in cases.items():
        with pytest.raises((TypeError, ValueError), match=text):
            case()


def assert_same_step(model, stock, run, layers, part=whole_of):
    """Both give one result and the same gradients, and so many layers run `tw.linear`."""
    with mock.patch.object(projection, "linear", wraps=projection.linear) as ours:
        results = [run(each) for each in (model, stock)]
    assert ours.call_count == layers
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    if results[0].requires_grad:
        for result in results:
            result.square().mean().backward()
        grads = [[weight.grad for weight in each.parameters()] for each in (model, stock)]
        torch.testing.assert_close(*tree_map(part, grads), rtol=1e-4, atol=1e-5)


@on_ranks(2)
def test_layers_that_parallelize_module_has_sharded():
    torch.manual_seed(0)
    stock, x = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8), nn.Linear(8, 6)), torch.randn(6, 8)
    for keywords in ({}, {"batch_invariant": True}):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel(), "3": ColwiseParallel(output_layouts=R)}
        model = tw.nn.convert(parallelize_module(copy.deepcopy(stock), mesh(), plan), **keywords)
        assert_same_step(model, copy.deepcopy(stock), lambda each: each(x), 3)
        torch.optim.AdamW(model.parameters()).step()
    model = parallelize_module(tw.nn.convert(copy.deepcopy(stock)), mesh(), plan)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), stock(x))


def check_transformers(folder, expert_parallel):
    def own_part(grad):
        return grad.to_local() if isinstance(grad, DTensor) else grad

    (example,) = (code for code in fragments("dtensors.md") if "from_pretrained" in code)
    names = {"tw": tw, "name": folder, "expert_parallel": expert_parallel}
    rank = str(dist.get_rank())
    with mock.patch.dict("os.environ", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2"), warnings.catch_warnings():
        warnings.filterwarnings("error", "tw.nn.convert left")
        exec(example, names)
        stock = names["AutoModelForCausalLM"].from_pretrained(folder, distributed_config=names["config"])
        model = tw.nn.convert(names["model"], sms=100)
    tokens = torch.arange(12).view(2, 6)
    with mock.patch.object(tw, "moe", wraps=tw.moe) as layer:
        for has_gradients in (True, False):
            with torch.set_grad_enabled(has_gradients):
                assert_same_step(
                    model, stock, lambda each: each(tokens).logits, 6, own_part
                )  # with the router and the head
    assert [len(call.args[2]) for call in layer.call_args_list] == [2 if expert_parallel else 4] * 2


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tensor", "expert"])
def test_a_model_that_transformers_has_sharded(worlds, expert_parallel):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        vocab_size=64, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, **sizes
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
        worlds[2].run(check_transformers, folder, expert_parallel)
