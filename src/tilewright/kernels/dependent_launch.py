"""Programmatic dependent launch: a kernel sets itself up while the one before it finishes."""

import triton
import triton.language as tl

from tilewright.kernels.matrices import INTERPRETED


@triton.jit
def await_previous_kernel():
    """Comes before any access to global memory. It also lets the next kernel start setting up."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r,~{memory}", [], tl.int32, False, 1
        )
