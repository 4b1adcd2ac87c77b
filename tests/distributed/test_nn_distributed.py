"""`tw.nn` on two ranks over gloo: the parallel layers, and converted models under torch's own parallelism."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from rank_helpers import new_group
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.nn import ColumnParallelLinear, RowParallelLinear

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed"),
]

RANKS = 2


@pytest.fixture(scope="module")
def world(worlds):
    return worlds[RANKS]


def mlp(bias=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12, bias), nn.GELU(), nn.Linear(12, 8, bias))


def own(tensor, dim):
    shard = -(-tensor.shape[dim] // RANKS)
    return tensor.tensor_split([shard], dim)[dist.get_rank()]


# Tensor parallelism


def check_parallel_mlp(shape, dim, sequence_parallel, bias=True, wrap=lambda function: function, group=None):
    whole = mlp(bias)
    keywords = {"group": group, "sequence_parallel": sequence_parallel, "sequence_dim": dim}
    up, down = (
        ColumnParallelLinear.from_linear(whole[0], **keywords),
        RowParallelLinear.from_linear(whole[2], **keywords),
    )
    up, down = copy.deepcopy((up, down))
    x, grad = torch.randn(shape, requires_grad=True), torch.randn(shape)
    part_of = (lambda tensor: own(tensor, dim)) if sequence_parallel else (lambda tensor: tensor)
    own_x = part_of(x.detach()).requires_grad_()
    expected = whole(x)
    expected.backward(grad)

    y = wrap(lambda x: down(whole[1](up(x, shape[dim]))))(own_x)
    y.backward(part_of(grad))

    torch.testing.assert_close(y, part_of(expected))
    torch.testing.assert_close(own_x.grad, part_of(x.grad))
    torch.testing.assert_close(up.weight.grad, own(whole[0].weight.grad, 0))
    torch.testing.assert_close(down.weight.grad, own(whole[2].weight.grad, 1))
    if bias:
        torch.testing.assert_close(up.bias.grad, own(whole[0].bias.grad, 0))
        torch.testing.assert_close(down.bias.grad, whole[2].bias.grad)
    with torch.no_grad():
        torch.testing.assert_close(down(whole[1](up(own_x, shape[dim]))), y)


def check_every_sharding(sequence_parallel):
    shardings = [((6, 8), -2), ((2, 5, 8), -2), ((4, 3, 8), 0), ((2, 1, 8), 1)]
    for (shape, dim), bias in itertools.product(shardings, (True, False)):
        check_parallel_mlp(shape, dim, sequence_parallel, bias)
    with new_group() as group:
        check_parallel_mlp((6, 8), 0, sequence_parallel, group=group)


def check_checkpointed_and_compiled(sequence_parallel):
    for wrap in (
        lambda function: lambda x: checkpoint(function, x, use_reentrant=False),
        lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    ):
        check_parallel_mlp((2, 5, 8), 1, sequence_parallel, wrap=wrap)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("check", [check_every_sharding, check_checkpointed_and_compiled])
def test_a_parallel_mlp_matches_the_whole_one(world, check, sequence_parallel):
    world.run(check, sequence_parallel)


def check_initialisation():
    for kind, dim in ((ColumnParallelLinear, 0), (RowParallelLinear, 1)):
        torch.manual_seed(0)
        whole = nn.Linear(8, 12)
        torch.manual_seed(0)
        layer = kind(8, 12)
        torch.testing.assert_close(layer.weight, own(whole.weight, dim))
        assert layer.bias.tolist() == [0] * len(layer.weight)
        frozen = kind.from_linear(whole.requires_grad_(False).half())
        assert [(each.dtype, each.requires_grad) for each in frozen.parameters()] == [(torch.float16, False)] * 2


def test_with_one_seed_the_shares_make_up_torch_s_weight(world):
    world.run(check_initialisation)


def check_errors():
    with pytest.raises(ValueError, match="out_features=7 cannot be shared equally among 2 ranks"):
        ColumnParallelLinear(8, 7)
    with pytest.raises(ValueError, match="in_features=7 cannot be shared equally among 2 ranks"):
        RowParallelLinear(7, 8)
    with pytest.raises(ValueError, match="method='ring' is unknown"):
        RowParallelLinear(8, 8, method="ring")
    with pytest.raises(TypeError, match="linear has type GELU"):
        RowParallelLinear.from_linear(nn.GELU())
    x = torch.ones(4, 8, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(ColumnParallelLinear(8, 8)(x).sum(), x, create_graph=True)
    for layer in (ColumnParallelLinear(8, 8, sequence_parallel=True), RowParallelLinear(16, 8)):
        layer.method = "fused"
        with pytest.raises(RuntimeError, match="fused"):
            layer(x)


def test_errors(world):
    world.run(check_errors)
    with pytest.raises(ValueError, match=r"call dist\.init_process_group"):
        ColumnParallelLinear(8, 8)


# Converted models


def cpu_mesh():
    return dist.device_mesh.init_device_mesh("cpu", (RANKS,))


def replicated(model):
    return nn.parallel.DistributedDataParallel(model)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = cpu_mesh()
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def whole_of(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def check_data_parallel(parallelise, converts_first, checkpointed):
    stock = mlp()
    model = parallelise(tw.nn.convert(mlp())) if converts_first else tw.nn.convert(parallelise(mlp()))
    if checkpointed:
        layers = getattr(model, "module", model)
        layers.forward = lambda x: checkpoint(nn.Sequential.forward, layers, x, use_reentrant=False)
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.5, foreach=False) for each in (stock, model)]
    for x in torch.randn(3, 6, 8):
        stock(x).square().mean().backward()
        with tw.trace() as trace:
            loss = model(own(x, 0)).square().mean()
        assert trace.torch_products == 2
        loss.backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    torch.testing.assert_close(list(map(whole_of, model.parameters())), list(stock.parameters()))
    with torch.no_grad():
        torch.testing.assert_close(model(x), stock(x))


@pytest.mark.parametrize("parallelise", [replicated, sharded], ids=["ddp", "fsdp2"])
def test_data_parallel_training_matches_one_process(world, parallelise):
    for converts_first, checkpointed in itertools.product((True, False), repeat=2):
        world.run(check_data_parallel, parallelise, converts_first, checkpointed)


def check_dtensor_weights():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    stock, x = mlp(), torch.randn(6, 8)
    model = parallelize_module(tw.nn.convert(mlp()), cpu_mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for each in (stock, model):
        each(x).square().mean().backward()
    gradients = [[whole_of(weight.grad) for weight in each.parameters()] for each in (stock, model)]
    torch.testing.assert_close(*gradients)


def test_torch_s_tensor_parallelism_still_works(world):
    world.run(check_dtensor_weights)
