"""What people do with a model, done to a converted one and to the stock one."""

import collections
import copy
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from targets import BF16
from torch import func, nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewright as tw
from tilewright.ops import forms
from tilewright.storage import store

transformers = pytest.importorskip("transformers")

from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock  # noqa: E402
from transformers.pytorch_utils import Conv1D  # noqa: E402

import tilewright.compat.transformers  # noqa: E402

pytestmark = pytest.mark.newest

aten = torch.ops.aten
WIDTH = 8
KINDS = ["dense", "dense on our operator", "dense on our kernels", "experts"]
"""The second is a layer with no keywords that `auto` takes from torch. The third has `backend="triton"`."""


def dense():
    return nn.Sequential(Conv1D(16, WIDTH), nn.Tanh(), nn.Linear(16, 16, bias=False), nn.Tanh(), nn.Linear(16, WIDTH))


def with_experts(implementation):
    config = transformers.MixtralConfig(hidden_size=WIDTH, intermediate_size=16, num_local_experts=4)
    config._experts_implementation = implementation
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), MixtralSparseMoeBlock(config))


def pair_of(kind, stock_experts="eager"):
    """The stock model and a converted one with the same weights."""
    stock, model = (with_experts(each) if kind == "experts" else dense() for each in (stock_experts, "tilewright"))
    for weight in stock.parameters():
        nn.init.normal_(weight, std=0.4)
    model.load_state_dict(stock.state_dict())
    return stock, tw.nn.convert(model, backend="triton" if kind == "dense on our kernels" else "auto")


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    if request.param == "dense on our kernels" and torch.cuda.is_available():
        pytest.skip("Triton compiles its kernels when there is a GPU")
    if request.param == "dense on our operator":
        monkeypatch.setattr(forms, "goes_to_torch", lambda *_: False)
    store.plan_afresh()
    torch.compiler.reset()
    yield request.param
    store.plan_afresh()


def only(*kinds):
    return pytest.mark.parametrize("kind", kinds, indirect=True)


def tokens(rows=3):
    return torch.randn(2, rows, WIDTH)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def trained(run, model, x):
    x = x.detach().requires_grad_()
    y = run(x)
    return y.detach(), torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.counts[str(operation.overloadpacket)] += 1
        return operation(*arguments, **keywords or {})

    @property
    def products(self):
        return sum(self.counts[name] for name in ("aten.mm", "aten.addmm", "tilewright.matmul"))


# The table


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def loss_of(model):
    return lambda weights, x: func.functional_call(model, weights, (x,)).square().sum()


def weights_of(model):
    return {name: weight.detach() for name, weight in model.named_parameters()}


def per_sample_gradients(model):
    return func.vmap(func.grad(loss_of(model)), (None, 0))


def ensemble(model, x):
    stacked = {name: torch.stack([weight, weight / 2]) for name, weight in weights_of(model).items()}
    return func.vmap(loss_of(model), (0, None))(stacked, x)


def dual_numbers(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def gradient_penalty(model, x):
    def slopes(x):
        grads = torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()], create_graph=True)
        return torch.cat([each.flatten() for each in grads]) / 8

    return trained(slopes, model, x)


def frozen_hessian(model, x):
    return torch.autograd.functional.hvp(lambda x: model.requires_grad_(False)(x).sin().sum(), x, x.cos())


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return trained(model, model, x)


def within_a_memory_budget(model, x):
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        return trained(compiled(model, "aot_eager_decomp_partition"), model, x)


def exported(model, x, strict=False):
    rows = {1: torch.export.Dim("rows", min=2, max=64)}
    program = torch.export.export(model, (x,), dynamic_shapes=(rows,), strict=strict).module()
    return program(torch.cat([x, x / 2], 1))


def from_the_meta_device(model, x):
    twin = copy.deepcopy(model).to("meta")
    twin.to_empty(device="cpu").load_state_dict(model.state_dict())
    return trained(twin, twin, x)


def pickled(model, x):
    model(x)
    twin = pickle.loads(pickle.dumps(model))
    return trained(twin, twin, x)


USES = {
    "training": lambda model, x: trained(model, model, x),
    "compile": lambda model, x: trained(compiled(model, dynamic=True), model, x),
    "memory budget": within_a_memory_budget,
    "export": exported,
    "strict export": lambda model, x: exported(model, x, strict=True),
    "grad": lambda model, x: func.grad(loss_of(model))(weights_of(model), x),
    "vmap": lambda model, x: func.vmap(model)(x[:, None]),
    "per-sample gradients": lambda model, x: per_sample_gradients(model)(weights_of(model), x[:, None]),
    "ensemble": ensemble,
    "jacrev": lambda model, x: func.jacrev(model)(x[:1, :1]),
    "grad of grad": lambda model, x: func.grad(lambda x: func.grad(lambda x: model(x).sum())(x).square().sum())(x),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),)),
    "hessian": lambda model, x: func.hessian(lambda x: model(x).sum())(x[:1, :1]),
    "dual numbers": dual_numbers,
    "compiled grad": lambda model, x: compiled(func.grad(loss_of(model)))(weights_of(model), x),
    "compiled per-sample gradients": lambda model, x: compiled(per_sample_gradients(model))(
        weights_of(model), x[:, None]
    ),
    "compiled jvp": lambda model, x: compiled(lambda x: func.jvp(model, (x,), (x.cos(),)))(x),
    "gradient penalty": gradient_penalty,
    "frozen hessian": frozen_hessian,
    "vectorised jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x[:1, :1], vectorize=True),
    "checkpoint": lambda model, x: trained(lambda x: checkpoint(model, x, use_reentrant=False), model, x),
    "offloading": offloaded,
    "float64": lambda model, x: model.double()(x.double()),
    "meta device": from_the_meta_device,
    "pickle": pickled,
}
ONLY_TORCH_CAN = {"jvp", "hessian", "dual numbers", "compiled jvp", "float64"}
LOOP_OVER_EXPERTS_CAN = {"training", "grad", "jacrev", "jvp", "dual numbers", "gradient penalty", "float64"}


@pytest.mark.parametrize("use", USES)
def test_a_converted_model_does_what_the_stock_one_does(use, kind):
    stock, model = pair_of(kind, "eager" if use in LOOP_OVER_EXPERTS_CAN else "batched_mm")
    x = tokens()
    if kind == "dense on our kernels" and use in ONLY_TORCH_CAN:
        with pytest.raises(Exception, match="only torch can run this layer, and it cannot keep to backend="):
            USES[use](model, x)
    else:
        assert_same(USES[use](model, x), USES[use](stock, x))


# What the tools see


@only("dense")
@pytest.mark.parametrize("autocast", [False, True])
def test_a_layer_that_torch_runs_is_the_stock_one_to_the_dispatcher(kind, autocast):
    seen, x = [], tokens()
    for each in pair_of(kind):
        with Operations() as operations, torch.autocast("cpu", BF16, enabled=autocast):
            trained(each, each, x)
        seen.append(operations.counts)
    assert seen[0] == seen[1]


@only("dense")
def test_a_compiled_graph_is_the_stock_one_and_serves_every_size(kind):
    graphs = []

    def keep(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return graph

    for each in pair_of(kind):
        run = torch.compile(each, backend=keep, fullgraph=True, dynamic=True)
        for rows in (3, 5, 70):
            trained(run, each, tokens(rows))
    stock, converted = graphs
    assert [each for each in converted if each in stock] == stock and "tilewright" not in str(converted)


@only("dense")
def test_a_policy_that_saves_products_spares_them_a_second_run(kind):
    counts = []
    for each in pair_of(kind):
        contexts = lambda: create_selective_checkpoint_contexts([aten.mm.default, aten.addmm.default])  # noqa: E731
        with Operations() as operations:
            checkpoint(each, tokens(), use_reentrant=False, context_fn=contexts).sum().backward()
        counts.append((operations.products, operations.counts["aten.addmm"]))
    assert counts == [(3 + 5, 2)] * 2


def bytes_saved(model, x, budget):
    torch.compiler.reset()
    weights, saved = {each.untyped_storage().data_ptr() for each in model.parameters()}, []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing)
    run = compiled(model, backend="aot_eager_decomp_partition")
    with torch._functorch.config.patch(activation_memory_budget=budget):
        run(x)
        with hooks:
            run(x)
    return sum(each.nbytes for each in saved if each.untyped_storage().data_ptr() not in weights)


@only("dense", "dense on our operator", "experts")
def test_a_memory_budget_saves_as_much_as_it_does_in_the_stock_model(kind):
    (stock, model), x = pair_of(kind, "batched_mm"), tokens(64)
    assert bytes_saved(model, x, 0.1) <= bytes_saved(stock, x, 0.1)
    assert bytes_saved(model, x, 0.1) < bytes_saved(model, x, 1) / 2


@only(*KINDS[:3])
def test_the_input_s_gradient_alone_costs_one_product_a_layer(kind):
    for each in pair_of(kind):
        x = tokens().requires_grad_()
        loss = each(x).sum()
        with Operations() as operations:
            torch.autograd.grad(loss, x)
        assert operations.products == 3


class LinearThatSavesItsWeight(torch.autograd.Function):
    """What ZeRO-3 puts in the place of `F.linear`, since torch's own saves a view of the weight."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(weight)
        return x @ weight.T + (0 if bias is None else bias)

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0], None, None


@only(*KINDS)
def test_a_weight_that_is_swapped_out_between_the_passes_is_freed(kind):
    x, grads = tokens().requires_grad_(), []
    for each in pair_of(kind, "batched_mm"):
        with mock.patch.object(
            F, "linear", lambda x, weight, bias=None: LinearThatSavesItsWeight.apply(x, weight, bias)
        ):
            loss = each(x).square().sum()
        for name, weight in each.named_parameters():
            memory, kept = StorageWeakRef(weight.untyped_storage()), weight.detach().clone()
            weight.data = torch.empty(0)
            assert memory.expired(), name
            weight.data = kept
        grads.append(torch.autograd.grad(loss, x))
    assert_same(*grads)


@only(*KINDS[:3])
def test_autocast_keeps_one_cast_for_all_calls_of_a_layer(kind):
    for each in pair_of(kind):
        x = tokens().to(BF16)
        with Operations() as operations, torch.autocast("cpu", BF16):
            for _ in range(3):
                x = each(x)
        assert operations.counts["aten._to_copy"] == len(list(each.parameters()))


def test_a_training_loop_inside_one_block_keeps_one_cast():
    x, weight, casts = torch.ones(2, 8, requires_grad=True), nn.Parameter(torch.ones(8, 8)), []
    with torch.autocast("cpu", BF16):
        for step in range(1, 4):
            result = tw.linear(x, weight)
            assert result.eq(8 * step).all()
            casts.append(weakref.ref(result.grad_fn.saved_tensors[1]))
            with torch.no_grad():
                weight.add_(1)
        assert [each() is None for each in casts] == [True, True, False]


def test_autocast_works_where_saved_tensors_may_have_no_hooks():
    with torch.autocast("cpu", BF16), torch.autograd.graph.disable_saved_tensors_hooks("none here"):
        assert tw.linear(torch.ones(2, 8), nn.Parameter(torch.ones(8, 8))).eq(8).all()


@pytest.mark.parametrize("keywords", [{}, {"backend": "triton", "sms": 2}], ids=str)
def test_the_cast_of_a_weight_lasts_as_long_as_the_block(keywords):
    if keywords and torch.cuda.is_available():
        pytest.skip("Triton compiles its kernels when there is a GPU")
    x, weight = torch.ones(2, 8, requires_grad=True), nn.Parameter(torch.ones(8, 8))
    with torch.autocast("cpu", BF16):
        with torch.no_grad():
            tw.linear(x, weight, **keywords)
        first, second = (tw.linear(x, weight, **keywords) for _ in range(2))
    casts = [each.grad_fn.saved_tensors[1] for each in (first, second)]
    assert casts[0].data_ptr() == casts[1].data_ptr()

    weight.data.mul_(2)  # as a fused optimiser does, this leaves the version as it was
    with torch.autocast("cpu", BF16):
        assert tw.linear(x, weight, **keywords)[0, 0] == 16
    (first + second).sum().backward()
    assert (weight.grad == 4).all()
    cast = weakref.ref(casts[0])
    del casts, first, second
    assert cast() is None


# Other runtimes and other tensors


def test_an_onnx_export_captures_torch_s_operators_alone(kind):
    stock, model = pair_of(kind)
    x = tokens()
    with mock.patch.object(torch.onnx, "is_in_onnx_export", return_value=True):
        program = torch.export.export(model, (x,))
    assert "tilewright" not in str([node.target for node in program.graph.nodes])
    assert_same(program.module()(x), stock(x))


def test_an_onnx_file_computes_what_the_stock_model_does(kind):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    (stock, model), x = pair_of(kind), tokens()
    program = torch.onnx.export(model.eval(), (x,), input_names=["x"], verbose=False)
    (found,) = ReferenceEvaluator(program.model_proto).run(None, {"x": x.numpy()})
    assert_same(torch.from_numpy(found), stock(x).detach())


def test_onnx_cannot_be_batch_invariant():
    layer = tw.nn.Linear(8, 8, batch_invariant=True, sms=4)
    with (
        mock.patch.object(torch.onnx, "is_in_onnx_export", return_value=True),
        pytest.raises(ValueError, match=r"exported to ONNX, .* cannot keep to batch_invariant=True"),
    ):
        torch.export.export(layer, (tokens(),))


class Halved(torch.Tensor):
    """As a quantised weight does, it stores something else than its values, and knows only torch's operators."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, halves):
        made = cls._make_wrapper_subclass(cls, halves.shape, halves.stride(), dtype=halves.dtype)
        made.halves = halves
        return made

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        if operation.namespace != "aten":
            raise NotImplementedError(operation)
        if operation.is_view:
            return cls(operation(arguments[0].halves, *arguments[1:]))
        return operation(*tree_map_only(cls, lambda each: 2 * each.halves, arguments), **keywords or {})


def test_weights_that_are_a_tensor_subclass(kind):
    (stock, model), x = pair_of(kind), tokens()
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.dim() > 1:
                setattr(layer, name, nn.Parameter(Halved(weight.detach() / 2), requires_grad=False))
    if kind == "dense on our kernels":
        with pytest.raises(ValueError, match=r"weight is a Halved, .* cannot keep to backend='triton'"):
            model(x)
    else:
        assert_same(model(x), stock(x))


def test_experts_with_a_keyword_do_not_step_aside():
    stock, model = pair_of("experts")
    x = tokens()
    tw.nn.convert(model, sms=4)
    with mock.patch.object(tw, "moe", wraps=tw.moe) as moe:
        assert_same(USES["grad"](model, x), USES["grad"](stock, x))
    assert moe.call_count == 1
    with pytest.raises(ValueError, match=r"gate_up_proj has dtype float64, .* cannot keep to sms=4"):
        model[1].experts.double()(x[0], torch.zeros(3, 2, dtype=torch.long), torch.ones(3, 2))


# Pipelines


@pytest.fixture
def lone_rank():
    if not dist.is_available():
        pytest.skip("this torch has no torch.distributed")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def pipelined_gradients(model, x):
    from torch.distributed.pipelining import PipelineStage, ScheduleZBVZeroBubble

    halves = [nn.Sequential(half, nn.Tanh()) for half in (model, copy.deepcopy(model))]
    stages = [PipelineStage(half, at, 2, torch.device("cpu")) for at, half in enumerate(halves)]
    # Both stages are this rank's, and gloo cannot send the greeting between them to itself.
    with mock.patch("torch.distributed.pipelining.schedules._batch_p2p", return_value=[]):
        ScheduleZBVZeroBubble(stages, 2, loss_fn=F.mse_loss).step(x, target=x.cos())
    return [weight.grad for half in halves for weight in half.parameters()]


@pytest.mark.usefixtures("lone_rank")
def test_a_zero_bubble_pipeline(kind):
    (stock, model), x = pair_of(kind, "batched_mm"), tokens()
    assert_same(pipelined_gradients(model, x), pipelined_gradients(stock, x))
