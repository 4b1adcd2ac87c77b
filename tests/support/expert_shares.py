"""`tw.distributed.moe` on this rank's share of a layer, beside `tw.moe` on the whole of it."""

import torch
import torch.distributed as dist
from moe_layers import CPU, DIFFERENTIABLE, make_layer
from targets import FP32

import tilewright as tw
from tilewright.distributed.routes import WHOLE, pipelined

BY_TOKEN = ("x", "expert_ids", "expert_weights")
ROUTES = [(method, pipeline) for method in ("all_gather", "all_to_all") for pipeline in (WHOLE, pipelined(3, 16))]


class Shares:
    """Every rank draws the same layer. `tokens` has each rank's count; expert 1 gets none."""

    def __init__(self, tokens, target=CPU, per_rank=2, wanted=DIFFERENTIABLE, dtype=FP32, **how):
        torch.manual_seed(0)
        rank, self.wanted = dist.get_rank(), wanted
        self.whole = make_layer(target, sum(tokens), experts=per_rank * len(tokens), dtype=dtype, **how)
        self.grad = target.randn(*self.whole["x"].shape, dtype=dtype)
        self.rows = slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
        self.experts = slice(per_rank * rank, per_rank * (rank + 1))

    def share(self, name, tensor):
        return tensor[self.rows if name in BY_TOKEN else self.experts]

    def own(self):
        return self._leaves({name: self.share(name, each) for name, each in self.whole.items()})

    def check(self, function=tw.distributed.moe, tolerance=1e-5, **options):
        """Compare the result and the gradients. Returns the result."""
        whole, own = self._leaves(self.whole), self.own()
        local = {name: value for name, value in options.items() if name not in ("group", "method")}
        expected, found = tw.moe(**whole, **local), function(**own, **options)
        pairs = {"the result": (found, expected[self.rows], expected)}
        if self.wanted:
            expected.backward(self.grad.to(expected.dtype))
            found.backward(self.grad[self.rows].to(found.dtype))
            graded = (name for name in own if name in self.wanted)
            pairs |= {name: (own[name].grad, self.share(name, whole[name].grad), whole[name].grad) for name in graded}
        for name, (ours, share, of_all) in pairs.items():
            allowed = tolerance * float(of_all.detach().abs().max()) if of_all.numel() else 0
            torch.testing.assert_close(ours, share, rtol=0, atol=allowed, msg=lambda text, name=name: f"{name}: {text}")
        assert found.is_contiguous()
        return found.detach()

    def _leaves(self, layer):
        return {name: each.detach().clone().requires_grad_(name in self.wanted) for name, each in layer.items()}
