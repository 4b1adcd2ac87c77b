"""A kernel with defects, to show that the inspection sees them."""

import torch
import triton
import triton.language as tl

from offline.inspection import defects_of_launch
from tilewright.runtime.launch import Buffer, Launch, Pointer


@triton.jit
def wasteful(values, steps):
    square = values + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    acc = tl.load(square).to(tl.float32)
    for step in range(steps):
        block = tl.load(square + step * 4096)
        acc = tl.dot(block, block, acc)
        tl.device_print("step", step)  # ptxas cannot keep a WGMMA in flight across a call
    tl.atomic_add(square, acc.to(tl.float16))


def defects(device, options):
    return defects_of_launch(Launch(wasteful, 1, (Pointer(Buffer.A, 0, torch.float16, 16), 3), options), device)
