"""Write a kernel's own arguments to memory."""

import triton
import triton.language as tl


@triton.jit
def write_words(target, words, COUNT: tl.constexpr):
    for index in tl.static_range(COUNT):
        tl.store(target + index, words[index])
