"""Train gated MLP blocks with tensor and sequence parallelism, and compare each loss with that of one process.

    torchrun --nproc-per-node 2 examples/tensor_parallel_mlp.py

It runs on GPUs over NCCL if each rank has one, and otherwise on CPUs over gloo. Between blocks, a rank holds a shard of
the sequence. A block gathers the shards as it multiplies them by the rank's hidden columns, and then sums the ranks'
outputs as it scatters them again.
"""

from __future__ import annotations

import argparse
import os
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw

BLOCKS, BATCH, LEARNING_RATE = 2, 2, 1.0


class Sizes(NamedTuple):
    sequence: int
    """It need not divide by the number of ranks."""
    width: int
    hidden_per_rank: int


class Block(nn.Module):
    """The whole block, in plain torch."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class ParallelBlock(nn.Module):
    """This rank's share of a block."""

    def __init__(self, whole: Block, sequence: int, method: str) -> None:
        super().__init__()
        self.sequence, self.method = sequence, method
        self.gate_up = nn.Parameter(torch.cat([shard_of(whole.gate.weight, 0), shard_of(whole.up.weight, 0)]))
        self.down = nn.Parameter(shard_of(whole.down.weight, 1).clone())
        self.bias = nn.Parameter(whole.down.bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        hidden = tw.distributed.all_gather_matmul(
            x, self.gate_up.mT, gather_dim=1, gathered_size=self.sequence, activation="swiglu", method=self.method
        )
        return tw.distributed.matmul_reduce_scatter(
            hidden, self.down.mT, scatter_dim=1, bias=self.bias, c=x, out_dtype=x.dtype, method=self.method
        )


def shard_of(tensor: Tensor, dim: int) -> Tensor:
    size = tensor.shape[dim]
    shard = -(-size // dist.get_world_size())
    start = min(dist.get_rank() * shard, size)
    return tensor.detach().narrow(dim, start, min(shard, size - start))


def train(device: torch.device, sizes: Sizes, steps: int, method: str) -> list[tuple[float, float]]:
    """For each step, the loss of all ranks together and that of one process."""
    torch.manual_seed(0)  # every rank draws the same weights and data
    blocks = [Block(sizes.width, sizes.hidden_per_rank * dist.get_world_size()).to(device) for _ in range(BLOCKS)]
    shares = [ParallelBlock(block, sizes.sequence, method) for block in blocks]
    whole, parallel = nn.Sequential(*blocks), nn.Sequential(*shares)
    weights = [*whole.parameters(), *parallel.parameters()]
    x = torch.randn(BATCH, sizes.sequence, sizes.width).to(device)
    target = torch.tanh(x) + 0.5

    losses = []
    for _ in range(steps):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            own_loss = (parallel(shard_of(x, 1)) - shard_of(target, 1)).square().sum() / target.numel()
            whole_loss = (whole(x) - target).square().mean()
        (own_loss + whole_loss).backward()
        with torch.no_grad():
            for share in shares:  # each rank has seen only its own rows
                dist.all_reduce(share.bias.grad)
            for weight in weights:
                assert weight.grad is not None
                weight.sub_(weight.grad, alpha=LEARNING_RATE)
                weight.grad = None
        loss = own_loss.detach().clone()
        dist.all_reduce(loss)
        losses.append((loss.item(), whole_loss.item()))
    tw.distributed.check()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--method", choices=("auto", "fused", "unfused"), default="auto")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        sys.exit("Start this example with torchrun, as in: torchrun --nproc-per-node 2 " + sys.argv[0])

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device, sizes, tolerance = torch.device("cuda", int(os.environ["LOCAL_RANK"])), Sizes(2047, 1024, 512), 2e-2
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device, sizes, tolerance = torch.device("cpu"), Sizes(31, 32, 16), 1e-4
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
