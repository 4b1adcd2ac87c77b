"""Make calls as on an H100, on CPU tensors that nothing computes, and see which kernels they bind."""

import contextlib
import functools
import os
import threading
from unittest import mock

import torch
import triton
from recipes import example_recipe, variants_of

import tilewright as tw
from tilewright.ops import auxiliary, eager, forms, requests
from tilewright.ops.aten import switch
from tilewright.planning.devices import CATALOG
from tilewright.runtime import cache, compiler, direct, history, program
from tilewright.spec.plan import Request
from tilewright.tuning import warming

CARD = CATALOG["h100"]
BF16 = torch.bfloat16
ROWS = (1, 2, 5, 8, 9, 24, 33, 70, 129, 250, 300, 515, 777, 1024, 1025, 1500, 1538, 2047)


@contextlib.contextmanager
def on_a_card():
    """Yields the variants that calls bind."""
    bound, bind = set(), program.bind

    def noting(launch, device, *rest):
        if program._own.collected is not None:
            return bind(launch, device, *rest)
        bound.add(compiler.variant_of(launch, device))
        return lambda *arguments: None

    cache.forget(), history.forget()
    with (
        mock.patch.multiple(requests, device_of=lambda place: CARD, obstacle_to_kernels=lambda place: None),
        mock.patch.multiple(direct, device_of=lambda place: CARD, bind=noting),
        mock.patch.object(program, "bind", noting),
        mock.patch.object(auxiliary, "_runs_our_kernels", lambda place, asked: True),
        mock.patch.object(eager, "_run_on_torch", lambda fits, prepared, call, rows: new_result(prepared, call, rows)),
    ):
        yield bound
    cache.forget(), history.forget()


def new_result(prepared, call, rows):
    shape = eager.with_rows(prepared.checked.shape, call.a.values, rows)
    return torch.empty(shape, dtype=prepared.checked.dtype) if call.out is None else call.out


def empty(*shape, trained=False):
    return torch.empty(shape, dtype=BF16, requires_grad=trained)


def step(result, *inputs):
    if result.requires_grad:
        torch.autograd.grad(result, inputs, torch.empty_like(result))


def linear(rows, trained=False, **options):
    x, weight, bias = (empty(*shape, trained=trained) for shape in ((1, rows, 512), (1001, 512), (1001,)))
    step(tw.linear(x, weight, bias, **options), x, weight, bias)


def small_layer(rows):
    layer = tw.nn.Linear(256, 64, bias=False, dtype=BF16)
    step(layer(empty(rows, 256)), layer.weight)


def residual(rows):
    tw.linear(empty(rows, 1024), empty(512, 1024), c=empty(rows, 512))


def eight_bits(rows):
    x = tw.Quantized(torch.empty(rows, 512, dtype=torch.float8_e4m3fn), torch.empty(rows, 4))
    tw.linear(x, tw.Quantized(torch.empty(1024, 512, dtype=torch.float8_e4m3fn), torch.empty(8, 4)))


def grouped(rows):
    a, b = empty(rows, 256, trained=True), empty(8, 256, 512, trained=True)
    step(tw.grouped_matmul(a, b, torch.zeros(8, dtype=torch.int32)), a, b)


def mlp(rows):
    x, gate, up, down = (empty(*shape, trained=True) for shape in ((rows, 256), (512, 256), (512, 256), (256, 512)))
    step(tw.mlp(x, (gate, up), down), x, gate, up, down)


def moe(rows, trained=False, **options):
    shapes = ((rows, 256), (16, 256, 256), (16, 256, 128), (rows, 4))
    x, gate_up, down, weights = inputs = [empty(*shape, trained=trained) for shape in shapes]
    step(tw.moe(x, gate_up, down, torch.zeros(rows, 4, dtype=torch.int64), weights, **options), *inputs)


def fp8_moe(rows):
    stacks = (((16, 256, 256), (16, 2, 2)), ((16, 256, 128), (16, 2, 1)))
    experts = [
        tw.Quantized(torch.empty(shape, dtype=torch.float8_e4m3fn), torch.empty(scales)) for shape, scales in stacks
    ]
    tw.moe(empty(rows, 256), *experts, torch.zeros(rows, 4, dtype=torch.int64), empty(rows, 4), precision="fp8")


def four_bits(*shape):
    *lines, depth = shape
    return tw.Quantized(*(torch.empty(*lines, depth // each, dtype=torch.uint8) for each in (2, 32)), "mxfp4")


def four_bit_linear(rows):
    x = empty(rows, 512, trained=True)
    step(tw.linear(x, four_bits(1024, 512)), x)
    tw.matmul(empty(512, 8).T, four_bits(512, 256))  # it lies as a weight's gradient does


def four_bit_moe(rows, trained=False):
    x, ids = empty(rows, 256, trained=trained), torch.zeros(rows, 4, dtype=torch.int64)
    step(tw.moe(x, four_bits(16, 256, 256), four_bits(16, 256, 128), ids, empty(rows, 4)), x)


def under_enable(rows):
    switch.replace_kernels("cpu", Request(sms=100))
    try:
        x, weight = empty(rows, 512, trained=True), empty(768, 512, trained=True)
        step(x @ weight.T, x, weight)
    finally:
        tw.disable()


def in_a_budget(rows):
    with tw.sm_budget(16):
        moe(rows)


CALLS = {
    "linear": linear,
    "linear, trained": functools.partial(linear, trained=True, activation="gelu"),
    "linear, trained in FP8": functools.partial(linear, trained=True, precision="fp8"),
    "linear, trained in FP8 from one block": functools.partial(linear, trained=True, precision="fp8"),
    "a layer that is F.linear at first": small_layer,
    "residual": residual,
    "8 bits": eight_bits,
    "grouped": grouped,
    "mlp": mlp,
    "moe": moe,
    "moe, trained": functools.partial(moe, trained=True),
    "moe, trained in FP8": functools.partial(moe, trained=True, precision="fp8"),
    "moe in FP8": fp8_moe,
    "4 bits": four_bit_linear,
    "moe in 4 bits": four_bit_moe,
    "moe in 4 bits, trained": functools.partial(four_bit_moe, trained=True),
    "moe in a budget": in_a_budget,
    "enable": under_enable,
}


def unforeseen(name, first_rows):
    """The kernels that other counts of rows need: how many the first call lacked, and those that warming up lacks."""
    with on_a_card() as bound:
        CALLS[name](first_rows)
        first, foreseen = set(bound), set(warming.needed_variants(2048))
        assert bound == first
        for rows in ROWS:
            CALLS[name](rows)
    return len(bound - first), sorted(variant.name for variant in bound - first - foreseen)


def foreseen_for_a_layer_on_torch():
    """The kernels for a layer that has only been `F.linear`, and that `auto` takes at thousands of rows."""
    with on_a_card() as bound:
        assert forms.goes_straight(forms.form_of(empty(4, 512), empty(4096, 512), None, "auto", 1))
        return len(bound), len(warming.needed_variants(64)), len(warming.needed_variants(4096))


def compile_in_workers(folder):
    """What `warm_up` returns twice, and how many kernels this process had to compile itself."""
    with on_a_card(), mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder):
        moe(1)
        compiler._compiled.clear()
        hits = []
        with mock.patch.object(torch.cuda, "is_available", lambda: True), triton.knobs.compilation.scope():
            triton.knobs.compilation.listener = lambda cache_hit, **rest: hits.append(cache_hit)
            return tw.warm_up(1), tw.warm_up(1), hits.count(False)


def compile_side_by_side(folder):
    """Whether a split-K product's two kernels were compiled at one time, and its PTX edited as usual."""
    plan = tw.explain(empty(16, 8192), empty(64, 8192).T, device=CARD, backend="hopper", schedule="split_k")
    recipe, both, compile_one = example_recipe(plan), threading.Barrier(2, timeout=60), compiler._compile
    compiler._compiled.clear()
    with (
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder),
        mock.patch.object(compiler, "_compile", lambda *given: (both.wait(), compile_one(*given))[1]),
        mock.patch.object(program, "_bind_compiled", lambda launch, variant, *rest: compiler.compile_variant(variant)),
    ):
        program.Program(recipe, CARD, torch.device("cuda", 0))
    together = [compiler._compiled.pop(variant).asm["ptx"] for variant in variants_of(plan)]
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=os.path.join(folder, "alone")):
        alone = [compiler.compile_variant(variant).asm["ptx"] for variant in variants_of(plan)]
    return len(together), together == alone, triton.knobs.runtime.add_stages_inspection_hook
