"""Train a small mixture-of-experts language model twice, in bf16 and with `precision="fp8"`, and compare the losses.

    python examples/train_moe_in_fp8.py

The model predicts the next byte of Python's own source files, so there is nothing to download. Both runs start from
the same weights and see the same batches. It runs on a GPU if there is one. On a CPU the torch backend quantises as our
kernels do, which shows the effect of FP8 on the loss, and nothing about speed.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw

BYTES, CONTEXT, SIZE, WIDTH, EXPERTS, TOP_K, LAYERS, BATCH = 256, 8, 128, 128, 8, 2, 2, 256
WINDOW = 50
"""The steps over which each printed loss is a mean."""
TOLERANCE = 0.01


class Experts(nn.Module):
    def __init__(self, precision: str | None) -> None:
        super().__init__()
        self.precision, self.norm, self.router = precision, nn.RMSNorm(SIZE), nn.Linear(SIZE, EXPERTS, bias=False)
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, SIZE) * SIZE**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, SIZE, WIDTH) * WIDTH**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x)
        scores, ids = self.router(tokens).topk(TOP_K)
        return x + tw.moe(tokens, self.gate_up, self.down, ids, scores.float().softmax(-1), precision=self.precision)


def train(text: Tensor, steps: int, seed: int, precision: str | None) -> list[float]:
    """The loss of each step."""
    torch.manual_seed(seed)
    layers = [Experts(precision) for _ in range(LAYERS)]
    embedding = nn.Embedding(BYTES, SIZE // CONTEXT)
    model = nn.Sequential(embedding, nn.Flatten(), *layers, nn.RMSNorm(SIZE), nn.Linear(SIZE, BYTES)).to(text.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for starts in torch.randint(len(text) - CONTEXT, (steps, BATCH, 1)):
        batch = text[starts + torch.arange(CONTEXT + 1)].long()
        with torch.autocast(text.device.type, torch.bfloat16):
            loss = F.cross_entropy(model(batch[:, :-1]), batch[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(path.read_bytes() for path in sources), dtype=torch.uint8)
    text = text.to("cuda" if torch.cuda.is_available() else "cpu")
    runs = [train(text, arguments.steps, arguments.seed, precision) for precision in (None, "fp8")]

    print("steps    bf16     fp8  difference")
    gaps = []
    for start in range(0, arguments.steps, WINDOW):
        bf16, fp8 = (statistics.fmean(losses[start : start + WINDOW]) for losses in runs)
        gaps.append(fp8 / bf16 - 1)
        print(f"{min(start + WINDOW, arguments.steps):5} {bf16:7.4f} {fp8:7.4f} {gaps[-1]:+11.2%}")
    worst = max(map(abs, gaps))
    print(f"The losses differ by at most {worst:.2%}.")
    sys.exit(not worst <= TOLERANCE)


if __name__ == "__main__":
    main()
