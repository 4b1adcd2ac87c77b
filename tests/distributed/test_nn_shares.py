"""What users do with the parallel layers' shares: train beside plain parameters, save, load and replicate them."""

import copy
import functools
import io
import pickle
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.optimizer import _default_to_fused_or_foreach
from torch.testing import assert_close

import tilewright as tw
from tilewright.compat import transformer_engine as te
from tilewright.nn import ColumnParallelLinear, RowParallelLinear

pytestmark = pytest.mark.newest

RELEASED = Path(__file__).parents[1] / "released"
WHOLE = StateDictOptions(full_state_dict=True)


@pytest.fixture(scope="module")
def world(worlds):
    return worlds[4]


@functools.cache
def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def group_of(kind):
    """Of two ranks, but for the default group's four and a rank by itself."""
    if kind == "alone":
        return dist.new_subgroups(1)[0]
    return {"default": None, "group": grid().get_group("tp"), "mesh": grid()["tp"]}[kind]


def whole_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))


def parallel_model(kind, seed=0):
    model, group = whole_model(seed), group_of("mesh" if kind == "fsdp" else kind)
    model[1] = ColumnParallelLinear.from_linear(model[1], group=group)
    model[3] = RowParallelLinear.from_linear(model[3], group=group)
    if kind != "fsdp":
        return model
    # Torch clips only gradients that lie on one mesh.
    distribute_module(
        model[0],
        group,
        input_fn=lambda _, inputs, mesh: DTensor.from_local(inputs[0], mesh),
        output_fn=lambda _, output, mesh: output.to_local(),
    )
    return fully_shard(model, mesh=grid()["dp"])


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3, **options)


def loss_of(model, step=0, rows=slice(None)):
    x = torch.arange(48.0).view(6, 8).add(step).square().sin()[rows].to(next(model.parameters()).device)
    return (model(x) - x).square().mean()


def train(model, optimiser, steps=range(2), rows=slice(None), **clipping):
    norms = []
    for step in steps:
        loss_of(model, step, rows).backward()
        if clipping:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), **clipping))
        optimiser.step()
        optimiser.zero_grad()
    return [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]


def assert_trained_as_one_process(model, optimiser, steps=range(2), **clipping):
    """In every parameter and every state of the optimiser. Returns the one process's norms."""
    whole = whole_model()
    whole_optimiser = adam(whole)
    norms = train(whole, whole_optimiser, steps, **clipping)
    found, expected = get_state_dict(model, optimiser, options=WHOLE), get_state_dict(whole, whole_optimiser)
    assert_close((found[0], found[1]["state"]), (expected[0], expected[1]["state"]))
    return norms


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


# Saving and loading


def state_of(model, optimiser, plain):
    states = (model.state_dict(), optimiser.state_dict()) if plain else get_state_dict(model, optimiser)
    return dict(zip(("model", "optimiser"), states, strict=True))


def load(model, optimiser, state, plain=True):
    if plain:
        model.load_state_dict(state["model"])
        optimiser.load_state_dict(state["optimiser"])
    else:
        set_state_dict(model, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"])


def resumed(folder, kind, plain):
    model = parallel_model(kind, seed=1)
    optimiser = adam(model)
    if plain:
        train(model, optimiser, [9])  # so that there is a state to load into
    state = state_of(model, optimiser, plain)
    dcp.load(state, checkpoint_id=folder)
    load(model, optimiser, state, plain)
    return model, optimiser


def check_checkpoint(folder, saver, loaders, plain):
    model = parallel_model(saver)
    train(model, optimiser := adam(model))
    dcp.save(state_of(model, optimiser, plain), checkpoint_id=folder)
    for loader in loaders:
        model, optimiser = resumed(folder, loader, plain)
        train(model, optimiser, [2])
        assert_trained_as_one_process(model, optimiser, range(3))


@pytest.mark.parametrize("plain", [True, False], ids=["state_dict", "get_state_dict"])
@pytest.mark.parametrize("saver", ["default", "group", "fsdp"])
def test_a_distributed_checkpoint_resumes_on_any_number_of_ranks(world, tmp_path, saver, plain):
    world.run(check_checkpoint, tmp_path, saver, ("default", "group", "alone", "mesh", "fsdp"), plain)


def check_released_state(folder, kind):
    model = parallel_model(kind, seed=1)
    optimiser = adam(model)
    load(model, optimiser, torch.load(RELEASED / f"parallel-0.2-rank{grid().get_local_rank('tp')}.pt"))
    dcp.save(state_of(model, optimiser, plain=False), checkpoint_id=folder)
    for each in ((model, optimiser), resumed(folder, "default", plain=False)):
        train(*each, [2])
        assert_trained_as_one_process(*each, range(3))


@pytest.mark.parametrize("kind", ["group", "mesh"])
def test_what_release_0_2_saved_for_each_rank_loads_and_can_be_saved_anew_at_once(world, tmp_path, kind):
    """The files hold both `state_dict`s of that release's layers on two ranks, after `train`."""
    world.run(check_released_state, tmp_path, kind)


def check_files_of_each_rank(kind):
    model = parallel_model(kind)
    train(model, optimiser := adam(model))
    state = through_a_file(state_of(model, optimiser, plain=True))
    model = parallel_model(kind, seed=1)
    load(model, optimiser := adam(model), state)
    assert_trained_as_one_process(model, optimiser)

    shared = [state]
    dist.broadcast_object_list(shared, src=0)
    if dist.get_rank() % 2:
        for target, name in ((model, "model"), (optimiser, "optimiser")):
            with pytest.raises(ValueError, match="load the file that this rank saved"):
                target.load_state_dict(shared[0][name])


@pytest.mark.parametrize("kind", ["default", "mesh"])
def test_torch_save_keeps_a_rank_s_share_and_another_rank_refuses_it(world, kind):
    world.run(check_files_of_each_rank, kind)


def check_whole_state(from_rank_0):
    whole, model = whole_model(), parallel_model("default", seed=1)
    train(whole, optimiser := adam(whole))
    states = ({}, {}) if from_rank_0 and dist.get_rank() else get_state_dict(whole, optimiser)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=from_rank_0)
    optimiser = adam(model)
    set_model_state_dict(model, states[0], options=options)
    set_optimizer_state_dict(model, optimiser, states[1], options=options)
    assert_trained_as_one_process(model, optimiser)


@pytest.mark.parametrize("from_rank_0", [False, True])
def test_the_state_of_a_whole_model_loads(world, from_rank_0):
    world.run(check_whole_state, from_rank_0)


def check_factored_state(folder):
    models = [parallel_model("default", seed) for seed in (0, 1)]
    saved, loaded = optimisers = [torch.optim.Adafactor(model.parameters()) for model in models]
    for model, optimiser in zip(models, optimisers, strict=True):
        train(model, optimiser)
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    dcp.load(state := loaded.state_dict(), checkpoint_id=folder)
    loaded.load_state_dict(state)
    assert_close(list(loaded.state.values()), list(saved.state.values()))


def test_a_state_that_is_not_shaped_like_its_parameter_returns_too(world, tmp_path):
    world.run(check_factored_state, tmp_path)


def check_reparametrised(folder):
    saved, loaded = models = [parallel_model("default", seed) for seed in (0, 1)]
    for model in models:
        prune.l1_unstructured(model[1], "weight", 0.5)
        parametrize.register_parametrization(model[3], "weight", nn.Tanh())
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    dcp.load(state := loaded.state_dict(), checkpoint_id=folder)
    loaded.load_state_dict(state)
    assert_close([*loaded.parameters(), *loaded.buffers()], [*saved.parameters(), *saved.buffers()])


def test_pruned_and_parametrised_shares_return_too(world, tmp_path):
    world.run(check_reparametrised, tmp_path)


def tied(layer, to_layer):
    embedding = nn.Embedding(*layer.weight.shape)
    source, target = (layer, embedding) if to_layer else (embedding, layer)
    target.weight = source.weight
    return nn.ModuleList([layer, embedding])


def hooked_weight_norm(layer, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(layer, **keywords)


def grouped(mode, **keywords):
    return te.GroupedLinear(2, 8, 8, bias=False, parallel_mode=mode, device="cpu", **keywords)


def grouped_with_a_late_group():
    layer = grouped("row", tp_size=4)
    with pytest.raises(ValueError, match="call set_tensor_parallel_group"):
        layer.state_dict()
    layer.set_tensor_parallel_group(dist.group.WORLD)
    return layer


HOLDERS = {
    "tied to the layer": lambda: tied(ColumnParallelLinear(8, 8), True),
    "tied to the embedding": lambda: tied(ColumnParallelLinear(8, 8), False),
    "weight_norm": lambda: parametrizations.weight_norm(ColumnParallelLinear(8, 8)),
    "weight_norm of a row": lambda: parametrizations.weight_norm(RowParallelLinear(8, 8, bias=False)),
    "weight_norm of all": lambda: parametrizations.weight_norm(ColumnParallelLinear(8, 8), dim=None),
    "hooked weight_norm": lambda: hooked_weight_norm(ColumnParallelLinear(8, 8)),
    "new parameter": lambda: nn.ParameterList([nn.Parameter(ColumnParallelLinear(8, 8).weight)]),
    "grouped column": lambda: grouped("column", tp_group=dist.group.WORLD),
    "grouped row": lambda: grouped("row", tp_group=dist.group.WORLD).to("meta").to_empty(device="cpu"),
    "grouped late": grouped_with_a_late_group,
}


def check_holder(folder, name):
    torch.manual_seed(dist.get_rank())
    saved, loaded = pairs = [(model, adam(model)) for model in (HOLDERS[name](), HOLDERS[name]())]
    for model, optimiser in pairs:
        for parameter in model.parameters():
            nn.init.normal_(parameter).grad = torch.randn_like(parameter)
        optimiser.step()
    dcp.save(state_of(*saved, plain=True), checkpoint_id=folder)
    dcp.load(state := state_of(*loaded, plain=True), checkpoint_id=folder)
    load(*loaded, state)
    assert_close(*([[*model.parameters()], [*optimiser.state.values()]] for model, optimiser in pairs))


@pytest.mark.parametrize("name", HOLDERS)
def test_a_share_returns_from_a_checkpoint_whatever_holds_it(world, tmp_path, name):
    world.run(check_holder, tmp_path, name)


def check_released_fsdp_state():
    """Release 0.2 let FSDP2 shard each share by itself, so its DTensors know only FSDP2's mesh."""
    model, expected = parallel_model("fsdp", seed=1), parallel_model("fsdp").state_dict()
    state = {name: DTensor.from_local(each.to_local(), grid()["dp"], [Shard(0)]) for name, each in expected.items()}
    for layer in ("1", "3"):
        model.get_submodule(layer).load_state_dict({name: state[f"{layer}.{name}"] for name in ("weight", "bias")})
    assert_close(get_model_state_dict(model, options=WHOLE), whole_model().state_dict())


def test_what_release_0_2_saved_under_fsdp2_loads(world):
    world.run(check_released_fsdp_state)


# Training


def check_clipping(kind, options, clipping):
    model = parallel_model(kind)
    norms = train(model, optimiser := adam(model, **options), max_norm=0.01, **clipping)
    assert_close(norms, assert_trained_as_one_process(model, optimiser, max_norm=0.01, **clipping))


@pytest.mark.parametrize(
    ("kind", "options", "clipping"),
    [
        ("default", {"foreach": True}, {}),
        ("group", {"fused": True}, {"foreach": False}),
        ("group", {}, {"norm_type": "inf"}),
        ("alone", {"foreach": True}, {"norm_type": 1}),
        ("fsdp", {"foreach": True}, {}),
    ],
)
def test_one_optimiser_and_one_clip_serve_shares_and_plain_parameters(world, kind, options, clipping):
    world.run(check_clipping, kind, options, clipping)


def check_on_a_gpu(folder):
    model = parallel_model("default").cuda()
    train(model, optimiser := adam(model), max_norm=0.01)
    dcp.save(state_of(model, optimiser, plain=False), checkpoint_id=folder)
    assert_trained_as_one_process(*resumed(folder, "default", plain=False), max_norm=0.01)


@pytest.mark.gpu
def test_shares_on_a_gpu_train_and_save_with_torch_s_defaults(world, tmp_path):
    world.run(check_on_a_gpu, tmp_path, seconds=300)


def check_gradients():
    model = parallel_model("default")
    loss_of(model).backward()
    with mock.patch.dict(
        _default_to_fused_or_foreach.__globals__, _get_foreach_kernels_supported_devices=lambda: ["cpu"]
    ):
        assert _default_to_fused_or_foreach(list(model.parameters()), False) == (False, True)
    grad = model[1].weight.grad
    for plain in (grad * 1, copy.deepcopy(grad), through_a_file(grad)):
        assert type(plain) is torch.Tensor and torch.equal(plain, grad)
    assert_close(grad.norm(), grad.square().sum().sqrt())


def test_shares_keep_the_fast_optimisers_and_their_gradients_compute_as_plain_tensors(world):
    world.run(check_gradients)


def check_weight_norm():
    for normalise in (parametrizations.weight_norm, hooked_weight_norm):
        model, whole = models = parallel_model("default"), whole_model()
        for each in models:
            normalise(each[1])
        assert_close(*(train(each, adam(each), max_norm=0.01) for each in models))
        assert_close(get_model_state_dict(model, options=WHOLE), whole.state_dict())


def test_a_column_layer_under_weight_norm_trains_as_one_process(world):
    world.run(check_weight_norm)


def check_as_operand():
    share, x = ColumnParallelLinear(8, 32).weight, torch.randn(8, 8)
    plain, layer = nn.Parameter(share.detach().clone()), tw.nn.Linear(8, 8, bias=False, sms=4)

    def through_layer(weight):
        layer.weight = weight
        return layer(x)

    for product in (
        through_layer,
        lambda weight: tw.linear(x, weight, sms=4),
        lambda weight: tw.distributed.all_gather_matmul(x, weight, return_gathered=False),
        lambda weight: tw.distributed.matmul_reduce_scatter(x, weight),
        lambda weight: tw.distributed.matmul_all_reduce(x, weight),
    ):
        assert_close(*((y := product(each), torch.autograd.grad(y.square().sum(), each)) for each in (share, plain)))
        with torch.no_grad():
            assert_close(product(share), product(plain))
    with torch.no_grad(), pytest.raises(ValueError, match="out"):
        tw.matmul(x, share, out=share)
    share.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage was freed"):
        tw.linear(x, share)

    experts = grouped("column", tp_group=dist.group.WORLD)
    experts(x, [3, 5]).sum().backward()
    assert_close(experts.weight1.grad, x[3:].sum(0).expand(2, 8))


def test_a_share_is_multiplied_as_any_parameter_is(world):
    world.run(check_as_operand)


def check_overflow():
    model, scaler = parallel_model("default"), torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(loss_of(model)).backward()
    if dist.get_rank() == 1:
        model[3].weight.grad[0, 0] = torch.inf
    scaler.step(adam(model))
    scaler.update()
    assert scaler.get_scale() == 2 and torch.equal(model[3].bias, whole_model()[3].bias)


def test_all_ranks_skip_the_step_in_which_one_share_overflows(world):
    world.run(check_overflow)


def rebuilt_from_meta(model):
    state = model.state_dict()
    model = copy.deepcopy(model).to("meta").to_empty(device="cpu")
    model.load_state_dict(state)
    return model


def assigned(model):
    empty = copy.deepcopy(model).to("meta")
    empty.load_state_dict(model.state_dict(), assign=True)
    return empty


def swapped(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return rebuilt_from_meta(model)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def check_remade():
    for remake in (
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.double().float(),
        rebuilt_from_meta,
        assigned,
        swapped,
        functools.partial(torch.compile, backend="aot_eager", fullgraph=True),
    ):
        model = remake(parallel_model("default"))
        train(model, optimiser := adam(model), max_norm=0.01)
        assert_trained_as_one_process(model, optimiser, max_norm=0.01)


def test_shares_stay_shares_in_a_model_that_is_copied_moved_or_compiled(world):
    world.run(check_remade)


def check_compiled_step():
    model = parallel_model("default")
    optimiser = adam(model, foreach=True)

    @torch.compile(backend="eager")  # in torch 2.11, aot_eager cannot run a graph on any subclass of Tensor
    def update():
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimiser.step()

    for step in range(2):
        loss_of(model, step).backward()
        update()
        optimiser.zero_grad()
    assert_trained_as_one_process(model, optimiser, max_norm=0.01)


def test_the_clip_and_the_optimiser_s_step_compile(world):
    world.run(check_compiled_step)


def check_mesh():
    model = torch.compile(copy.deepcopy(parallel_model("mesh")), backend="aot_eager", fullgraph=True)
    train(model, optimiser := adam(model))
    assert_trained_as_one_process(model, optimiser)

    for kind in (ColumnParallelLinear, RowParallelLinear):
        layer = fully_shard(kind(8, 12, device="meta", group=grid()["tp"]), mesh=grid()["dp"]).to_empty(device="cpu")
        torch.manual_seed(0)
        layer.reset_parameters()
        torch.manual_seed(0)
        assert_close(layer.weight.full_tensor(), nn.Linear(8, 12).weight)


def test_layers_on_a_mesh_compile_and_start_on_the_meta_device(world):
    world.run(check_mesh)


# Data parallelism


def check_data_parallel(kind, options):
    model = parallel_model(kind)
    if kind == "group":
        model = DistributedDataParallel(model, device_mesh=grid()["dp"], **options)
    rows = slice(grid().get_local_rank("dp"), None, 2)
    train(model, optimiser := adam(model, foreach=True), range(3), rows, max_norm=0.01)
    assert_trained_as_one_process(model, optimiser, range(3), max_norm=0.01)


@pytest.mark.parametrize(
    ("kind", "options"), [("group", {}), ("group", {"gradient_as_bucket_view": True}), ("fsdp", {})], ids=str
)
def test_data_parallelism_over_another_dimension_matches_one_process(world, kind, options):
    world.run(check_data_parallel, kind, options)


def check_zero_redundancy():
    def new_optimiser(model):
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, grid().get_group("dp"), lr=0.05, eps=1e-3)

    model, whole = parallel_model("group"), whole_model()
    train(model, optimiser := new_optimiser(model))
    for rank in range(2):
        optimiser.consolidate_state_dict(rank)
        if rank == grid().get_local_rank("dp"):
            state = through_a_file(optimiser.state_dict())
    (optimiser := new_optimiser(model)).load_state_dict(state)
    train(model, optimiser, [2])
    train(whole, adam(whole), range(3))
    assert_close(get_model_state_dict(model, options=WHOLE), whole.state_dict())


def test_an_optimiser_that_replicas_share_out_resumes(world):
    world.run(check_zero_redundancy)


def check_fsdp1():
    model = FullyShardedDataParallel(parallel_model("group"), grid().get_group("dp"), device_id=torch.device("cpu"))
    assert_close(loss_of(model), loss_of(whole_model()))


def test_fsdp1_over_another_dimension_is_let_through(world):
    world.run(check_fsdp1)


def check_refusals():
    for kind in ("default", "group"):
        model = parallel_model(kind)
        before = model[1].weight.clone()
        with pytest.raises(ValueError, match=r"would make 1\.weight the same on ranks \[\d, \d"):
            DistributedDataParallel(model)
        with pytest.raises(ValueError, match=r"FullyShardedDataParallel would make 1\.weight the same"):
            FullyShardedDataParallel(model, device_id=torch.device("cpu"), sync_module_states=True)
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer would make parameter 2 the same"):
            ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.0)
        optimiser = ZeroRedundancyOptimizer(model[0].parameters(), torch.optim.SGD, lr=0.0)
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer would make parameter 2 the same"):
            optimiser.add_param_group({"params": [model[1].weight]})
        assert torch.equal(model[1].weight, before)
    with pytest.raises(TypeError, match=r"build the layer with group=mesh\['tp'\]"):
        fully_shard(parallel_model("group"), mesh=grid()["dp"])
    for options in ({"device_mesh": grid()["dp"]}, {"process_group": grid().get_group("dp")}):
        with pytest.raises(TypeError, match=r"build it with group=mesh\.get_group\(\)"):
            DistributedDataParallel(parallel_model("mesh"), **options)
    experts = grouped("column", tp_group=grid().get_group("tp"))
    with pytest.raises(ValueError, match="pass them to fully_shard as ignored_params"):
        fully_shard(experts, mesh=grid()["dp"]).state_dict()
    with pytest.raises(ValueError, match="group is a mesh of 2 dimensions"):
        RowParallelLinear(8, 8, group=grid())


def test_data_parallelism_that_would_mix_up_the_shares_is_refused(world):
    world.run(check_refusals)
