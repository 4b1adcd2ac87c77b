"""Megatron-Core's own grouped experts on our `GroupedLinear`, against its experts that run one by one in torch.

TransformerEngine cannot be imported without a GPU. So a stand-in has its other names, none of which is called.
"""

import importlib.machinery
import importlib.util
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from manual import fragments
from worlds import World

import tilewright as tw

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
OWN_EXPERTS, WIDTH = 3, 16


class StandIn(types.ModuleType):
    """A package in which each capitalised name is an empty class, and each other name is such a package."""

    def __init__(self, name):
        super().__init__(name)
        self.__path__, self.__version__ = [], "2.10.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        found = (
            type(name, (torch.nn.Module,), {})
            if name[0].isupper()
            else importlib.import_module(f"{self.__name__}.{name}")
        )
        setattr(self, name, found)
        return found


class StandInFinder:
    def find_spec(self, name, *rest):
        return importlib.machinery.ModuleSpec(name, self) if name.split(".")[0] == "transformer_engine" else None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


def start_megatron():
    sys.meta_path.insert(0, StandInFinder())
    (recipe,) = (code for code in fragments("coming-from.md") if "megatron" in code)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(recipe, {})
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Of its own, as the stand-in stays imported."""
    world = World(2, tmp_path_factory.mktemp("megatron"))
    world.run(start_megatron)
    yield world
    world.close()


def both_kinds_of_experts(**options):
    """The grouped experts and the sequential ones, with the same weights; and those, as pairs."""
    from megatron.core.extensions.transformer_engine import TEColumnParallelGroupedLinear, TERowParallelGroupedLinear
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.mlp import MLPSubmodules
    from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP

    def build(kind, first, second, **options):
        sizes = {"num_layers": 1, "hidden_size": WIDTH, "num_attention_heads": 2, "moe_ffn_hidden_size": 24}
        experts = {"num_moe_experts": 2 * OWN_EXPERTS, "expert_model_parallel_size": 2, "add_bias_linear": False}
        gate = {"gated_linear_unit": True, "activation_func": F.silu, "init_method_std": 0.3}
        config = TransformerConfig(**sizes, **experts, **gate, use_cpu_initialization=True, **options)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        return kind(OWN_EXPERTS, config, MLPSubmodules(linear_fc1=first, linear_fc2=second), pg_collection=groups)

    torch.manual_seed(dist.get_rank())
    grouped = build(TEGroupedMLP, TEColumnParallelGroupedLinear, TERowParallelGroupedLinear, **options)
    sequential = build(SequentialMLP, ColumnParallelLinear, RowParallelLinear)
    weights = {
        f"{layer}.weight{at}": getattr(expert, layer).weight
        for at, expert in enumerate(sequential.local_experts)
        for layer in ("linear_fc1", "linear_fc2")
    }
    grouped.load_state_dict(weights)
    return grouped, sequential, [(grouped.get_parameter(name), weight) for name, weight in weights.items()]


def train(into_main_grad):
    grouped, sequential, pairs = both_kinds_of_experts(gradient_accumulation_fusion=into_main_grad)
    x, counts, probabilities = torch.randn(12, WIDTH), torch.tensor([5, 0, 7]), torch.rand(12)
    losses = []
    for _ in range(3):
        for ours, theirs in pairs:
            ours.main_grad, ours.grad, theirs.grad = torch.zeros_like(ours), None, None
        with mock.patch.object(tw, "grouped_matmul", wraps=tw.grouped_matmul) as product:
            both = [(each(x, counts, probabilities)[0] - x).square().mean() for each in (grouped, sequential)]
            sum(both).backward()
        assert product.call_count == 5
        torch.testing.assert_close(*both)
        losses.append(float(both[0].detach()))
        with torch.no_grad():
            for ours, theirs in pairs:
                grad = ours.main_grad if into_main_grad else ours.grad
                torch.testing.assert_close(grad, theirs.grad)
                ours -= 0.2 * grad
                theirs -= 0.2 * theirs.grad
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("into_main_grad", [False, True])
def test_training_follows_the_sequential_experts(world, into_main_grad):
    world.run(train, into_main_grad)


def compare_checkpoints():
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    def shards(experts):
        state = experts.sharded_state_dict(metadata={"dp_cp_group": dist.group.WORLD})
        apply_factories(state)
        tensors = (each for each in nested_values(state) if isinstance(each, ShardedTensor))
        return {(each.key, each.global_shape, each.global_offset): each.data for each in tensors}

    grouped, sequential, _ = both_kinds_of_experts()
    assert len(shards(grouped)) == 3 * OWN_EXPERTS
    torch.testing.assert_close(shards(grouped), shards(sequential), rtol=0, atol=0)
    grouped.load_state_dict(grouped.state_dict())


def test_distributed_checkpoints_hold_the_same_shards(world):
    world.run(compare_checkpoints)
