"""Train a mixture of experts with expert parallelism, and compare each loss with that of one process.

    torchrun --nproc-per-node 2 examples/expert_parallel_moe.py

It runs on GPUs over NCCL if each rank has one, and otherwise on CPUs over gloo. Each rank has tokens of its own, a copy
of the router, and a share of the experts.
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import tilewright as tw

EXPERTS_PER_RANK, TOP_K, LEARNING_RATE = 4, 2, 5.0


class Sizes(NamedTuple):
    tokens: int
    """On rank 0. Each later rank has a few more, as the counts need not be equal."""
    width: int
    hidden: int


class Experts(nn.Module):
    """A router and some experts. `layer` is `tw.moe` if they are all of them."""

    def __init__(self, router: Tensor, gate_up: Tensor, down: Tensor, layer: Callable[..., Tensor]) -> None:
        super().__init__()
        self.router, self.gate_up, self.down = (nn.Parameter(each.clone()) for each in (router, gate_up, down))
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = (x @ self.router.T).softmax(-1).topk(TOP_K)
        return self.layer(x, self.gate_up, self.down, ids, weights)


def train(device: torch.device, sizes: Sizes, steps: int, method: str) -> list[tuple[float, float]]:
    """For each step, the loss of all ranks together and that of one process."""
    torch.manual_seed(0)  # every rank draws the same weights and data
    rank, ranks, (tokens, width, hidden) = dist.get_rank(), dist.get_world_size(), sizes
    experts, counts = EXPERTS_PER_RANK * ranks, [tokens + 3 * each for each in range(ranks)]
    shapes = ((experts, width), (experts, 2 * hidden, width), (experts, width, hidden))
    router, gate_up, down = (torch.randn(shape).mul_(shape[-1] ** -0.5).to(device) for shape in shapes)
    whole = Experts(router, gate_up, down, tw.moe)
    layer = functools.partial(tw.distributed.moe, method=method)
    share = Experts(router, gate_up.chunk(ranks)[rank], down.chunk(ranks)[rank], layer)
    x = torch.randn(sum(counts), width).to(device)
    target = torch.tanh(x)

    losses = []
    for _ in range(steps):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            own_loss = (share(x.split(counts)[rank]) - target.split(counts)[rank]).square().sum() / target.numel()
            whole_loss = (whole(x) - target).square().mean()
        (own_loss + whole_loss).backward()
        # The router has seen only this rank's tokens. The experts' gradients already cover those of all ranks.
        dist.all_reduce(share.router.grad)
        with torch.no_grad():
            for weight in (*whole.parameters(), *share.parameters()):
                assert weight.grad is not None
                weight.sub_(weight.grad, alpha=LEARNING_RATE)
                weight.grad = None
        loss = own_loss.detach().clone()
        dist.all_reduce(loss)
        losses.append((loss.item(), whole_loss.item()))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--method", choices=("auto", "all_to_all", "all_gather"), default="auto")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        sys.exit("Start this example with torchrun, as in: torchrun --nproc-per-node 2 " + sys.argv[0])

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device, sizes, tolerance = torch.device("cuda", int(os.environ["LOCAL_RANK"])), Sizes(2048, 512, 256), 2e-2
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device, sizes, tolerance = torch.device("cpu"), Sizes(64, 32, 16), 1e-4
        dist.init_process_group("gloo")

    losses = train(device, sizes, arguments.steps, arguments.method)
    matches = all(abs(parallel - whole) <= tolerance * whole for parallel, whole in losses)
    if dist.get_rank() == 0:
        print(f"step  {dist.get_world_size():2} ranks  one process")
        for step, (parallel, whole) in enumerate(losses):
            print(f"{step:4}  {parallel:8.5f}  {whole:11.5f}")
        print(f"The losses {'match' if matches else 'do not match'} to within {tolerance:.2%}, on {device.type}.")
    dist.destroy_process_group()
    sys.exit(not matches)


if __name__ == "__main__":
    main()
