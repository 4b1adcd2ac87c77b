"""Quantised weights of every format, with random codes and scales that differ widely."""

from dataclasses import replace

import torch

import tilewright as tw

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
KINDS = ("mxfp4", "nvfp4", "int4", "int4-zeros", "int4-row", "int4-order", "e4m3-blocks", "e5m2-tensor", "int8-row")
MAIN_KINDS = ("mxfp4", "int4")
"""For tests whose subject is not the format. A GPU compiles a kernel for each kind."""


def coded(kind, *shape, device="cpu"):
    """A weight of `[..., N, K]`, whose products with normal tokens are of order 1."""
    *lines, k = shape
    size = max(k, 1) ** -0.5

    def spread(*sizes, dtype=torch.float32):
        return (2 ** (4 * torch.rand(sizes) - 3) * size / 2).to(dtype)

    def draw(high, *sizes):
        return torch.randint(high, sizes, dtype=torch.uint8)

    if kind == "mxfp4":
        exponents = spread(*lines, k // 32).to(torch.float8_e8m0fnu).view(torch.uint8)
        weight = tw.Quantized(draw(256, *lines, k // 32, 16), exponents, kind)
    elif kind == "nvfp4":
        scale = (torch.rand(*lines, k // 16) * 448).to(E4M3)
        weight = tw.Quantized(draw(256, *lines, k // 2), scale, kind, global_scale=spread(*lines) / 200)
    elif kind.startswith("int4"):
        groups = {"int4": k // 64, "int4-row": 1}.get(kind, k // 32)
        words = torch.randint(-(2**31), 2**31, (*lines, k // 8), dtype=torch.int32)
        weight = tw.Quantized(words, spread(*lines, groups, dtype=torch.bfloat16), "int4")
        if kind != "int4":
            weight = replace(
                weight, scale=spread(*lines, groups, dtype=torch.float16), zero_point=draw(16, *lines, groups)
            )
        if kind == "int4-order":
            weight = replace(weight, k_order=torch.rand(*lines[:-1], k).argsort().int())
    else:
        dtype, scaling = {"e4m3-blocks": (E4M3, (128, 128)), "e5m2-tensor": (E5M2, "tensor")}.get(
            kind, (torch.int8, "row")
        )
        values, scale = tw.quantize(torch.randn(shape), scaling, dtype)
        weight = tw.Quantized(values, scale * spread(*scale.shape) * 4)
    return weight.to(device)


def plan_that(way, a, b, **options):
    """The call's plan that decodes `b` in place, or that expands it."""
    from tilewright.ops import requests
    from tilewright.planning import planner
    from tilewright.planning.work import at_capacity
    from tilewright.spec.plan import Request

    usual = tw.explain(a, b, **options)
    _, request = requests.settle_on(
        usual.device, Request(**{name: options[name] for name in Request._fields if name in options})
    )
    problem = at_capacity(usual.problem)
    found = [
        each
        for each in planner.candidates(problem, usual.device, request)
        if ("b" in each.config.repack) == (way == "expanded")
    ]
    return replace(
        planner.to_plan(min(found, key=lambda each: each.rank), problem),
        problem=usual.problem,
        device=usual.device,
        _form=usual._form,
    )
