"""A kernel that one process compiled is found on disk by another."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SCRIPT = """
import pkgutil, sys
from tilewright.triton_versions import kernel_source
kernels = {name: pkgutil.resolve_name("tilewright.kernels." + name) for name in sys.argv[1:]}
print(sorted((name, kernel_source(kernel, {}, {}, {}).hash()) for name, kernel in kernels.items()))
"""
KERNELS = ["prepare:prepare", "reduce:reduce_splits", "hopper.kernel:hopper_gemm", "portable.kernel:portable_gemm"]


def keys_in_order(kernels):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, "-c", SCRIPT, *kernels], env=environment, text=True)


def test_a_key_does_not_depend_on_what_was_compiled_before():
    assert keys_in_order(KERNELS) == keys_in_order(KERNELS[::-1])
