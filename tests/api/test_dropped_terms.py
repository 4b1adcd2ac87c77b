"""No way into the library gives cuBLAS a whole product whose last terms it may drop."""

import pytest
import torch
from targets import BF16, FP32, short_name
from torch.export import export

import tilewright as tw
from tilewright.lowering import torch_backend
from tilewright.ops import eager, requests
from tilewright.ops.aten import calls, routing
from tilewright.planning.devices import CATALOG
from tilewright.planning.dropped_terms import terms_at_risk
from tilewright.storage import store

pytestmark = pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
LONG = 180 * 64 + 8


@pytest.fixture
def library(monkeypatch, request):
    """CPU tensors pass for those of a card on which `auto` runs torch. Returns the K of each product that torch runs.

    Those lose terms as cuBLAS's do, if any count of up to 64 slices, each of 10 steps or more, would make them.
    """
    card, depths = CATALOG[getattr(request, "param", "b200")], []

    def product(a, b, dtype=None):
        depths.append(a.shape[-1])
        steps, tail = divmod(a.shape[-1], 64)
        is_hit = any(steps >= 10 * slices and steps % slices == 0 for slices in range(tail + 1, 65))
        k = a.shape[-1] - tail * (is_hit and a.dtype == BF16)
        return torch.linalg.vecdot(a[..., None, :k].float(), b.mT[..., None, :, :k].float()).to(dtype or a.dtype)

    monkeypatch.setattr(requests, "device_of", lambda place: card)
    monkeypatch.setattr(eager, "_has_library", lambda place: True)
    monkeypatch.setattr(torch_backend, "device_of", lambda place: card)
    store.plan_afresh()
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        for name in ("mm", "mm.dtype", "bmm", "bmm.dtype"):
            kernels.impl(name, product, "CPU")
        yield depths
    store.plan_afresh()


def last_of(*shape):
    """Zeros, but for ones at the end of the last dimension."""
    tensor = torch.zeros(shape, dtype=BF16)
    tensor[..., -1] = 1
    return tensor


def plan_for(m, n, k, **options):
    a, weight = (torch.empty(rows, k, dtype=BF16, device="meta") for rows in (m, n))
    return tw.explain(a, weight.T, device="h100", **options)


@pytest.mark.parametrize("options", [{}, {"bias": torch.empty(512, dtype=BF16, device="meta")}, {"out_dtype": FP32}])
def test_on_hopper_our_kernels_take_such_a_product_and_say_why(options):
    plan = plan_for(32, 512, LONG, **options)
    assert plan.backend == "hopper" and "cuBLAS may drop" in str(plan)
    assert plan_for(32, 512, LONG - 8, **options).backend == "torch"
    assert plan_for(1, 8, LONG).thin


def test_only_slices_that_divide_k_and_fit_the_workspace_count():
    assert [terms_at_risk(m, 512, LONG, BF16) for m in (8, 3584, 3648)] == [8, 8, 0]
    assert [terms_at_risk(m, 1152, 8 * 67 * 64 + 16, BF16) for m in (16, 729)] == [16, 0]
    assert terms_at_risk(8, 8, 64 * 64 + 8, BF16) == terms_at_risk(8, 8, 63, BF16) == 0
    assert {terms_at_risk(m, 32000, 2208, BF16) for m in range(1, 17)} == {0}


@pytest.mark.parametrize("k", [2561, 6145, LONG, 640 * 64 + 63])
@pytest.mark.parametrize(("rows", "batch"), [((), ()), ((8,), ()), ((2, 8), ()), ((2, 8), (2,))], ids=short_name)
@pytest.mark.parametrize("out_dtype", [BF16, FP32], ids=short_name)
def test_torch_adds_the_last_terms_apart(library, rows, batch, k, out_dtype):
    a, b = last_of(*rows, k), last_of(*batch, 16, k).mT
    assert not (a @ b).any() or not rows  # a vector takes another operator
    assert (tw.matmul(a, b, out_dtype=out_dtype) == 1).all()


@pytest.mark.parametrize("library", ["a100"], indirect=True)
def test_an_older_card_keeps_one_product(library):
    tw.matmul(last_of(8, LONG), last_of(16, LONG).T, out_dtype=FP32)
    assert library == [LONG]


@pytest.mark.parametrize(("k", "is_passed_on"), [(LONG, False), (6145, False), (LONG - 8, True)])
def test_under_enable_it_does_not_go_to_torch_s_own_kernel(library, k, is_passed_on):
    operands = last_of(8, k), last_of(16, k).T
    run = routing._Router("mm", calls.USUAL["mm"], torch.mm).choose(operands, {})
    assert (run(*operands) == 1).all() and (run is torch.mm) == is_passed_on


@pytest.mark.parametrize(("rows", "n", "k"), [(8, 16, LONG), (8, LONG, 16), (LONG, 16, 16), (6145, 16, 16)])
def test_a_converted_layer_keeps_them_in_both_passes(library, rows, n, k):
    layer = tw.nn.Linear(k, n, bias=False, dtype=BF16)
    layer(torch.zeros(64, k, dtype=BF16))  # it remembers that it was `F.linear`
    x, grad = torch.zeros(rows, k, dtype=BF16), torch.zeros(rows, n, dtype=BF16)
    layer.weight.data.zero_()[-1, -1] = x[-1, -1] = grad[-1, -1] = 1
    for _ in range(2):
        result = layer(x.requires_grad_())
        gradients = torch.autograd.grad(result, (x, layer.weight), grad)
        assert [each[-1, -1] for each in (result, *gradients)] == [1, 1, 1]


def spike(*shape):
    tensor = torch.zeros(shape, dtype=BF16)
    tensor.view(-1)[-1] = 1
    return tensor


def test_a_layer_compiled_for_any_rows_keeps_them_in_the_weight_s_gradient(library):
    layer = tw.nn.Linear(16, 16, bias=False, dtype=BF16)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", dynamic=True, fullgraph=True)
    for rows in (128, LONG):
        (gradient,) = torch.autograd.grad(compiled(spike(rows, 16)), layer.weight, spike(rows, 16))
        assert gradient[-1, -1] == 1


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("rows", "n", "k"), [(8, 16, LONG), (8, LONG, 16), (LONG, 16, 16)])
def test_a_layer_keeps_them_under_torch_func(library, rows, n, k, is_compiled):
    layer = tw.nn.Linear(k, n, bias=False, dtype=BF16)

    def corner(weight, x):
        """Each sample alone has too few rows to lose any."""
        samples = torch.func.vmap(lambda sample: torch.func.functional_call(layer, {"weight": weight}, sample))(x)
        return samples[-1, -1, -1]

    run = torch.func.grad_and_value(corner, argnums=(0, 1))
    torch.compiler.reset()
    run = torch.compile(run, backend="aot_eager", fullgraph=True) if is_compiled else run
    gradients, value = run(spike(n, k), spike(rows // 8, 8, k))
    assert [each.flatten()[-1] for each in (value, *gradients)] == [1, 1, 1]


def test_any_transforms_compose_on_such_a_layer(library):
    layer, x = tw.nn.Linear(LONG, 16, bias=False, dtype=BF16), last_of(8, LONG)
    layer.weight.data.fill_(1)
    assert all((each == 1).all() for each in torch.func.jvp(layer, (x,), (x,)))
    assert (torch.func.functionalize(torch.func.grad(lambda x: layer(x).sum()))(x) == 16).all()


def test_autocast_does_not_narrow_a_transform_s_backward_pass(library):
    layer, x = tw.nn.Linear(16, 16, bias=False), spike(LONG, 16).float()
    with torch.autocast("cpu", BF16):
        gradient = torch.func.grad(lambda w: torch.func.functional_call(layer, {"weight": w}, x).sum())(layer.weight)
    assert gradient[-1, -1] == 1


def test_an_ensemble_keeps_them_where_its_outputs_add_up_to_such_a_sum(library):
    layer, x = tw.nn.Linear(16, LONG // 11, bias=False, dtype=BF16), spike(8, 16).requires_grad_()
    run = torch.func.vmap(lambda weight: torch.func.functional_call(layer, {"weight": weight}, x))
    assert torch.autograd.grad(run(spike(11, LONG // 11, 16)).sum(), x)[0][-1, -1] == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("way", ["traced", "exported", "exported for any rows"])
def test_a_graph_that_was_made_without_gradients_keeps_them_when_it_is_trained(library, way):
    layer, x = tw.nn.Linear(16, 16, bias=False, dtype=BF16), spike(LONG, 16)
    shapes = ({0: torch.export.Dim("rows")},) if way.endswith("rows") else None
    with torch.no_grad():
        graph = torch.jit.trace(layer, x) if way == "traced" else export(layer, (x,), dynamic_shapes=shapes).module()
    assert torch.autograd.grad(graph(x), graph.weight, x)[0][-1, -1] == 1


@pytest.mark.parametrize(
    ("shape", "most", "is_trained"), [((8, 16), 1024, True), ((8, 64, 16), None, True), ((8, 16), None, False)]
)
def test_an_export_that_can_lose_none_needs_no_operator_of_ours(library, shape, most, is_trained):
    layer = tw.nn.Linear(16, 16, dtype=BF16).requires_grad_(is_trained)
    program = export(layer, (spike(*shape),), dynamic_shapes=({0: torch.export.Dim("rows", max=most)},))
    assert "ops.tilewright" not in program.graph_module.code


def test_a_grouped_layer_keeps_them_under_torch_func(library):
    layer = tw.nn.GroupedLinear(1, LONG, 16, bias=False, dtype=BF16)
    layer.weight.data.fill_(1)
    assert (torch.func.vjp(lambda x: layer(x, sizes=[8]), last_of(8, LONG))[0] == 1).all()


def test_eight_bits_have_steps_of_128():
    fp8 = torch.float8_e4m3fn
    assert [terms_at_risk(32, 32, k, fp8) for k in (46096, 84512, 46080, 46080 + 64 + 16)] == [16, 32, 0, 0]
    assert terms_at_risk(32, 32, 46096, FP32) == 0
    a, one = torch.empty(32, 46096, dtype=fp8, device="meta"), torch.empty((), device="meta")
    plan = tw.explain(a, a.T, scale_a=one, scale_b=one, device="h100")
    assert plan.backend == "hopper" and "cuBLAS may drop" in str(plan)
    assert tw.explain(a[:, :46080], a[:, :46080].T, scale_a=one, scale_b=one, device="h100").backend == "torch"


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_transformers_experts_keep_them_under_torch_func(library, family):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("tilewright.compat.transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 8, "num_hidden_layers": 1, "head_dim": 16}
    config = getattr(transformers, f"{family}Config")(**sizes, num_local_experts=4)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="tilewright", dtype=BF16)
    experts = model.model.layers[0].mlp.experts
    routed = (
        torch.randn(LONG, 32, dtype=BF16),
        torch.zeros(LONG, 1, dtype=torch.long),
        torch.ones(LONG, 1, dtype=BF16),
    )

    def last_token(weights):
        return torch.func.functional_call(experts, weights, routed)[-1].sum()

    gradients = torch.func.grad(last_token)(dict(experts.named_parameters()))
    assert gradients["down_proj"].any() and gradients["gate_up_proj"].any()
