"""Programmatic dependent launch (PDL): a kernel sets itself up while the one before it finishes."""

import triton
import triton.language as tl

from tilewright.kernels.matrices import INTERPRETED


@triton.jit
def pdl_wait(LAUNCH_DEPENDENTS: tl.constexpr = True):
    """Wait for the previous kernel's writes. It must come before any access to global memory."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], tl.int32, False, 1)
        if LAUNCH_DEPENDENTS:
            pdl_launch_dependents()


@triton.jit
def pdl_launch_dependents():
    """Let the next kernel start setting up, once every CTA has said so."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r,~{memory}", [], tl.int32, False, 1)
