"""The expert layer's two kernels for a few tokens, against float64. Layers are tiny, as a CTA takes only two rows."""

import pytest
import torch
from budget_watch import on_one_backend
from moe_fp8_reference import expected_of
from moe_layers import GPT_OSS, assert_close, make_fp8_layer, make_layer, reference, run
from quantized import E5M2
from targets import BF16, FP16, FP32, short_name
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.ops.programs import launcher_beside_products
from tilewright.planning import few_tokens
from tilewright.runtime import direct, placeholders, program
from tilewright.spec.plan import Request

lowering = pytest.importorskip("tilewright.lowering.moe_few_tokens")

pytestmark = [on_one_backend, pytest.mark.usefixtures("poisoned_memory", "launched")]

KERNELS = ["project_up", "project_down"]
ROUTED = ("x", "expert_ids", "expert_weights")


@pytest.fixture
def launched(target, monkeypatch):
    """Forces the path. The name of each kernel that runs, its CTAs, and whether it may start early."""
    made, bind = [], program.bind

    def bind_noted(launch, device, place, dependent):
        bound, entry = bind(launch, device, place, dependent), (launch.kernel.fn.__name__, launch.ctas, dependent)
        return lambda *arguments: (made.append(entry), bound(*arguments))

    for module in (direct, program):
        monkeypatch.setattr(module, "bind", bind_noted)
    with few_tokens.forced("few_tokens"):
        yield made


@pytest.fixture
def infer(target, launched):
    def infer(layer, activation="swiglu", function=tw.moe, **options):
        launched.clear()
        out = function(**layer, activation=activation, backend=target.backend, **options)
        assert [name for name, *_ in launched] == KERNELS
        assert (out.shape, out.dtype) == (layer["x"].shape, layer["x"].dtype) and out.is_contiguous()
        return out

    return infer


@pytest.fixture
def check(infer):
    def check(layer, activation="swiglu", **options):
        out = infer(layer, activation, **options)
        assert_close("out", out, reference(layer, activation, torch.zeros_like(out))[0], out.dtype)
        return out

    return check


@pytest.fixture
def check_fp8(infer):
    def check_fp8(layer, activation="swiglu"):
        weights = {name: tw.Quantized(layer[name], layer[f"{name}_scale"]) for name in ("gate_up", "down")}
        others = {name: tensor for name, tensor in layer.items() if not name.endswith("scale")}
        out = infer(others | weights, activation, precision="fp8")
        # A GPU's activations are approximate, so one of them may be quantised to the neighbouring value.
        assert_close("out", out.cpu(), expected_of(layer, activation), BF16 if out.is_cuda else out.dtype)

    return check_fp8


def tiled(monkeypatch, **changes):
    """Other blocks, with which small layers reach the kernels' loops, or large ones need few CTAs."""
    for table in (lowering.UP, lowering.DOWN):
        for itemsize, tiling in table.items():
            monkeypatch.setitem(table, itemsize, tiling._replace(**changes))


def tiny(target, tokens=2, top_k=2, size=8, width=8, **options):
    return make_layer(target, tokens, top_k, 4, size, width, **options)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=short_name)
def test_dtypes(target, check, dtype):
    check(tiny(target, dtype=dtype, biased=True))


@pytest.mark.parametrize(
    "activation",
    ["geglu", "geglu_tanh", tw.Gated("relu", limit=1.0, gate_scale=-2.0), GPT_OSS, "relu", "gelu", "silu", None],
    ids=str,
)
def test_activations(target, check, activation):
    gated = isinstance(activation, tw.Gated) or "glu" in str(activation)
    check(tiny(target, 1, dtype=FP32, gated=gated, biased=True, spread=4), activation)


def test_odd_sizes_and_any_strides(target, check):
    layer = tiny(target, 2, 3, 7, 5, biased=True, order="column", weights_dtype=torch.float64)
    for name in (*ROUTED, "gate_up_bias", "down_bias"):
        layer[name] = layer[name].T.repeat_interleave(2, 1).T[1::2]
    check(layer | {"expert_ids": layer["expert_ids"].int(), "down_bias": layer["down_bias"].float()}, GPT_OSS)


@pytest.mark.parametrize(("top_k", "size", "width"), [(2, 648, 8), (2, 8, 264), (5, 8, 8)], ids=["H", "I", "k"])
def test_layers_that_take_several_blocks(target, check, monkeypatch, top_k, size, width):
    tiled(monkeypatch, rows=32, cols=128, blocks=2)
    check(tiny(target, 1, top_k, size, width, biased=True))


def test_foreign_ids_contribute_nothing(target, check):
    layer = tiny(target, 3, 3, biased=True)
    ids = layer["expert_ids"]
    ids.copy_(torch.tensor([[-1, 4, -(2**40)], [2, 2**32 + 1, 2], [2**50, 1, -(2**32)]]))
    layer["expert_weights"][(ids < 0) | (ids > 3)] = layer["x"][0] = torch.nan
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        layer[name][::3] = torch.nan  # where a clamped id would lead
    check(layer)


def test_outputs_are_rounded_and_then_added_in_the_order_of_the_choices(target, infer):
    layer = tiny(target, 1, 8, biased=True)
    layer["down"].zero_()
    layer["down_bias"] = torch.full((4, 8), 1 + 2**-10, device=target.device)
    # In fp32 each 1 beside 2**30 is lost, and only the last choice is left.
    layer["expert_weights"].copy_(torch.tensor([[1, 1, 2**30, 1, 1, 1, -(2**30), 2]]))
    assert (infer(layer) == 2).all()
    layer["expert_ids"].copy_(torch.arange(8) % 2)
    layer["down_bias"][1] = 1
    layer["expert_weights"].copy_(torch.tensor([1, -1] * 4))
    assert not infer(layer).any()


@pytest.mark.parametrize("shape", [(), (2, 1)], ids=short_name)
def test_leading_dimensions(target, infer, shape):
    layer = tiny(target, torch.Size(shape).numel())
    shaped = layer | {name: layer[name].view(*shape, -1) for name in ROUTED}
    assert torch.equal(infer(shaped), infer(layer).view(*shape, -1))


@pytest.mark.parametrize("empty", ["tokens", "top_k", "size", "width"])
def test_an_empty_layer_is_left_to_the_grouped_path(target, launched, empty):
    layer = tiny(target, biased=True, **{empty: 0})
    out = tw.moe(**layer, backend=target.backend)
    assert_close("out", out, reference(layer, "swiglu", torch.zeros_like(out))[0], BF16)
    assert not {name for name, *_ in launched} & {*KERNELS}


def test_batch_invariant_calls_keep_the_bits_of_training(target, launched):
    layer = tiny(target)
    out = tw.moe(**layer, batch_invariant=True, backend=target.backend)
    assert not {name for name, *_ in launched} & {*KERNELS}
    assert torch.equal(out, run(target, layer, wanted=["x"], batch_invariant=True)[0])


def test_a_budget_holds(target, check, launched):
    layer = tiny(target, 3, biased=True)
    layer["expert_ids"][0, 1] = -1
    check(layer, sms=2)
    assert launched == [(name, 2, False) for name in KERNELS]


def test_one_lowering_serves_other_tensors(target, check, monkeypatch):
    made, lower = [], placeholders.lower
    monkeypatch.setattr(placeholders, "lower", lambda *arguments: made.append(lower(*arguments)) or made[-1])
    for layer in [tiny(target, 1, biased=True) for _ in range(2)]:
        check(layer)
    assert len(made) == 1 and made[0] is not None


def test_a_trace_sees_two_kernels(target):
    with tw.trace() as traced:
        tw.moe(**tiny(target, 1), backend=target.backend)
    assert [kernel.name for kernel in traced.kernels] == KERNELS


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("swiglu", {}),
        ("swiglu", {"width": 128, "dtype": FP32}),
        (GPT_OSS, {"biased": True, "order": "column", "spread": 4}),
        ("gelu", {"gated": False, "dtype": FP16, "fp8": E5M2}),
    ],
    ids=["ups inside a block", "ups on a block", "gpt-oss", "fp16 and e5m2"],
)
def test_fp8(target, check_fp8, monkeypatch, activation, options):
    tiled(monkeypatch, rows=32, cols=128, blocks=2)
    check_fp8(make_fp8_layer(target, 2, **options), activation)


@pytest.mark.parametrize("kind", ["tensor", "expert", "row", "1x128", "128x128"])
def test_fp8_with_scales_of_every_kind(target, check_fp8, kind):
    layer = make_fp8_layer(target, 1, 144, 16)
    for name in ("gate_up", "down"):
        experts, rows, _ = layer[name].shape
        by_block = layer[f"{name}_scale"].shape
        shapes = {"tensor": (1, 1, 1), "expert": (experts, 1, 1), "row": (experts, rows, 1)}
        shape = (shapes | {"1x128": (experts, rows, by_block[2]), "128x128": by_block})[kind]
        layer[f"{name}_scale"] = 2.0 ** torch.randint(-5, 0, shape, device=target.device)
    check_fp8(layer)


def test_an_fp8_token_that_is_not_finite_spoils_only_itself(target, infer):
    layer = make_fp8_layer(target, 3, 16, 16)
    layer["x"][:2, 3] = torch.inf
    layer["expert_ids"][1] = -1
    out = infer(layer)
    assert out[0].isnan().all() and not out[1].any()
    assert_close("out", out[2:].cpu(), expected_of(layer, "swiglu")[2:], BF16)


@pytest.mark.parametrize("fp8", [False, True])
def test_gates_and_ups_may_lie_apart(target, infer, monkeypatch, fp8):
    tiled(monkeypatch, rows=32)
    layer = make_fp8_layer(target, 1, 16, 256, biased=True) if fp8 else tiny(target, biased=True)
    pairs = {name: tuple(half.clone() for half in layer[name].chunk(2, 1)) for name in layer if "gate_up" in name}
    launcher = launcher_beside_products(layer["x"], Request(backend=target.backend))
    down = lowering.Experts(layer["down"], layer.get("down_scale"), layer["down_bias"])
    for bias in (layer["gate_up_bias"], pairs["gate_up_bias"]):
        gate_up, out = (
            lowering.Experts(pairs["gate_up"], pairs.get("gate_up_scale"), bias),
            torch.empty_like(layer["x"]),
        )
        lowering.run(launcher, out, layer["x"], gate_up, down, layer["expert_ids"], layer["expert_weights"], tw.Gated())
        assert torch.equal(out, infer(layer))


@pytest.mark.newest
@pytest.mark.parametrize("fp8", [False, True])
def test_one_compiled_graph_takes_the_path_for_any_few_tokens(target, infer, fp8):
    torch.compiler.reset()
    compiled = torch.compile(tw.moe, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (2, "fail_on_recompile")):
        layer = make_fp8_layer(target, tokens, 16, 4) if fp8 else tiny(target, tokens, 3, 6, 4)
        layer["down"].requires_grad_(not fp8)
        with torch.compiler.set_stance(stance), torch.no_grad():
            assert torch.equal(infer(layer, function=compiled), infer(layer))


@pytest.mark.newest
def test_a_dispatch_mode_takes_the_path(target, check):
    def counted(**arguments):
        with counter:
            return tw.moe(**arguments)

    counter = FlopCounterMode(display=False)
    check(tiny(target, 1), function=counted)
    assert counter.get_total_flops() == 2 * 2 * 3 * 8 * 8
