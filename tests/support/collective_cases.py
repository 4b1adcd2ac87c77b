"""Calls for one rank of a group, beside the float64 result of doing all ranks' work in one process."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from quantized import E4M3, Quantized

import tilewright as tw
from tilewright.spec.activations import activate, resolve
from tilewright.spec.problem import Gated

SCATTER, GATHER, REDUCE = FUNCTIONS = ("matmul_reduce_scatter", "all_gather_matmul", "matmul_all_reduce")


def shard_of(tensor, dim, rank, ranks):
    size = tensor.shape[dim]
    shard = -(-size // ranks)
    start = min(rank * shard, size)
    return tensor.narrow(dim, start, min(shard, size - start))


class Case(NamedTuple):
    """`shape` is that of the whole `a`. `tracked` names the tensors whose gradients are checked."""

    function: str
    shape: tuple[int, ...] = (12, 16)
    n: int = 8
    dim: int = 0
    dtype: torch.dtype = torch.float32
    bias: bool = False
    c: bool = False
    activation: Any = None
    alpha: float = 1.0
    beta: float = 1.0
    out_dtype: torch.dtype | None = None
    linear: bool = False
    return_gathered: bool = False
    tracked: str = ""
    device: str = "cpu"
    seed: int = 0

    def everyones(self, ranks):
        """Each rank's tensors by name, in float64. Ranks that pass the same tensor share it."""
        generator = torch.Generator().manual_seed(self.seed)

        def draw(*shape, scale=1.0):
            values = torch.randn(shape, generator=generator) * scale
            return values.to(self.dtype).to(self.device, torch.float64)

        width = self.n // 2 if isinstance(resolve(self.activation), Gated) else self.n
        result_shape = (*self.shape[:-1], width)
        shared = {"a": draw(*self.shape), "bias": draw(self.n), "c": draw(*result_shape), "grad": draw(*result_shape)}
        found = []
        for rank in range(ranks):
            own = dict(shared, b=draw(self.shape[-1], self.n, scale=max(self.shape[-1], 1) ** -0.5))
            if self.function == GATHER:
                own.update(a=shard_of(shared["a"], self.dim, rank, ranks), bias=draw(self.n), c=draw(*result_shape))
                own.update(grad=draw(*result_shape), grad_gathered=draw(*self.shape))
            else:
                own.update(a=draw(*self.shape))
            if self.function == SCATTER:
                own.update({name: shard_of(shared[name], self.dim, rank, ranks) for name in ("c", "grad")})
            found.append({name: tensor.clone() for name, tensor in own.items()})
        return found

    def arguments(self, group=None):
        """`a`, `b` and the keywords, for this rank."""
        own = self.everyones(dist.get_world_size(group))[dist.get_rank(group)]
        a, b, bias, c = (own[name].to(self.dtype) for name in ("a", "b", "bias", "c"))
        b = b.mT.contiguous().mT if self.linear else b
        for name, tensor in zip(("a", "b", "bias", "c"), (a, b, bias, c), strict=True):
            tensor.requires_grad_(name in self.tracked.split())
        options = {"activation": self.activation, "alpha": self.alpha, "beta": self.beta, "out_dtype": self.out_dtype}
        options.update(bias=bias if self.bias else None, c=c if self.c else None)
        if self.function == SCATTER:
            options.update(scatter_dim=self.dim)
        if self.function == GATHER:
            options.update(
                gather_dim=self.dim, gathered_size=self.shape[self.dim], return_gathered=self.return_gathered
            )
        return a, b, options

    def expected(self, group=None):
        """This rank's result, the gathered `a`, and gradients, by name; then the gradients to pass back."""
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        everyone = self.everyones(ranks)
        for own in everyone:
            for name in self.tracked.split():
                own[name].requires_grad_()
        loss, results = 0, []
        for index, own in enumerate(everyone):
            found = {}
            if self.function == GATHER:
                found["gathered"] = torch.cat([other["a"] for other in everyone], self.dim)
                total = found["gathered"] @ own["b"]
                loss += (found["gathered"] * own["grad_gathered"]).sum() * self.return_gathered
            else:
                total = sum(other["a"] @ other["b"] for other in everyone)
            if self.function == SCATTER:
                total = shard_of(total, self.dim, index, ranks)
            preact = self.alpha * total + own["bias"] * self.bias
            found["result"] = activate(preact, resolve(self.activation)) + self.beta * own["c"] * self.c
            if self.function != REDUCE or index == rank:
                loss += (found["result"] * own["grad"]).sum()
            results.append(found)
        if self.tracked:
            loss.backward()
        own = everyone[rank]
        gradients = {name: own[name].grad for name in self.tracked.split()}
        return results[rank] | gradients, (own["grad"], own.get("grad_gathered"))

    def check(self, group=None, wrap=lambda function: function, **more):
        a, b, options = self.arguments(group)
        returned = wrap(getattr(tw.distributed, self.function))(a, b, group, **options | more)
        outputs = returned if self.return_gathered else (returned,)
        expected, grads = self.expected(group)
        assert outputs[0].dtype == (self.out_dtype or self.dtype)
        assert "out" in more or outputs[0].is_contiguous()
        self.assert_close("result", outputs[0], expected["result"])
        if self.return_gathered:
            assert torch.equal(outputs[1].double(), expected["gathered"])
        if self.tracked:
            pairs = [(output, grad.to(output.dtype)) for output, grad in zip(outputs, grads, strict=False)]
            torch.autograd.backward(*zip(*pairs, strict=True))
            for name in self.tracked.split():
                self.assert_close(f"the gradient of {name}", {"a": a, "b": b, **options}[name].grad, expected[name])
        return outputs[0]

    def assert_close(self, what, found, expected):
        expected = expected.detach()
        typical = float(expected.square().mean().sqrt()) if expected.numel() else 0.0
        tolerance = 1e-5 if self.dtype == torch.float32 else 4 * torch.finfo(self.dtype).eps
        torch.testing.assert_close(
            found.detach().double(),
            expected,
            rtol=tolerance,
            atol=tolerance * max(typical, 1.0),
            msg=lambda text: f"{what} of {self}: {text}",
        )


def seeded_operand(shape, dtype, scale_shape, seed):
    """Small integers, with arbitrary scales unless `scale_shape` is None. Any rank can draw any rank's."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-2, 3, shape, generator=generator).to(dtype)
    scale = None if scale_shape is None else torch.rand(scale_shape, generator=generator) + 0.25
    return Quantized(values, scale, values.double() * (1 if scale is None else scale))


class EightBitCase(NamedTuple):
    """Every rank has scales of its own. A scaling is "tensor", "row", or "either", which alternates with the rank."""

    function: str
    shape: tuple[int, ...] = (12, 16)
    dim: int = 0
    n: int = 8
    dtypes: tuple[torch.dtype, torch.dtype] = (E4M3, E4M3)
    scalings: tuple[str, str] | None = ("row", "row")

    def operands(self, rank, ranks):
        shape = self.shape
        if self.function == GATHER:
            shape = shard_of(torch.empty(shape), self.dim, rank, ranks).shape
        by_row = ((*shape[:-1], 1), (self.n,))
        scale_shapes = [None, None]
        if self.scalings:
            has_rows = [kind == "row" or (kind == "either" and rank % 2) for kind in self.scalings]
            scale_shapes = [each if rows else () for rows, each in zip(has_rows, by_row, strict=True)]
        a = seeded_operand(shape, self.dtypes[0], scale_shapes[0], 2 * rank)
        return a, seeded_operand((shape[-1], self.n), self.dtypes[1], scale_shapes[1], 2 * rank + 1)

    def arguments(self, group=None):
        (a, scale_a, _), (b, scale_b, _) = self.operands(dist.get_rank(group), dist.get_world_size(group))
        own = {
            SCATTER: {"scatter_dim": self.dim},
            GATHER: {"gather_dim": self.dim, "gathered_size": self.shape[self.dim], "return_gathered": True},
        }
        options = {"bias": torch.linspace(-1, 1, self.n), "alpha": 0.5, "out_dtype": torch.float32}
        return a, b, options | {"scale_a": scale_a, "scale_b": scale_b} | own.get(self.function, {})

    def check(self, group=None, wrap=lambda function: function, **more):
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        a, b, options = self.arguments(group)
        options |= more
        result = wrap(getattr(tw.distributed, self.function))(a, b, group, **options)
        everyone = [self.operands(each, ranks) for each in range(ranks)]
        if self.function == GATHER:
            if options["return_gathered"]:
                result, gathered = result
                assert gathered.dtype == a.dtype
                assert torch.equal(gathered.double(), torch.cat([a.values.double() for a, _ in everyone], self.dim))
            total = torch.cat([a.meant for a, _ in everyone], self.dim) @ everyone[rank][1].meant
        else:
            total = sum(a.meant @ b.meant for a, b in everyone)
        if self.function == SCATTER:
            total = shard_of(total, self.dim, rank, ranks)
        expected = options["alpha"] * total + (0 if options["bias"] is None else options["bias"])
        assert result.dtype == (options["out_dtype"] or torch.bfloat16)
        Case(self.function, self.shape, dtype=result.dtype).assert_close(self, result, expected)
