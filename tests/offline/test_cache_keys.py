"""A kernel that one process compiled is found on disk by another."""

import ast
import functools
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SCRIPT = """
import pkgutil, sys
from tilewright.runtime.triton_versions import kernel_source
kernels = {name: pkgutil.resolve_name("tilewright.kernels." + name) for name in sys.argv[1:]}
print(sorted((name, kernel_source(kernel, {}, {}, {}).hash()) for name, kernel in kernels.items()))
"""
KERNELS = ["prepare:prepare", "partials:reduce_splits", "hopper.kernel:hopper_gemm", "portable:portable_gemm"]
EDIT_SILU = """
from tilewright.kernels.activations import silu
silu._unsafe_update_src(silu.src.replace("x * LOG2_E", "x"))
"""


@functools.cache
def keys_in_order(*kernels, first=""):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", first + SCRIPT, *kernels]
    return set(ast.literal_eval(subprocess.check_output(command, env=environment, text=True)))


def test_a_key_does_not_depend_on_what_was_compiled_before():
    assert keys_in_order(*KERNELS) == keys_in_order(*KERNELS[::-1])


def test_a_key_sees_an_activation_that_is_looked_up_by_name():
    kept = keys_in_order(*KERNELS) & keys_in_order(*KERNELS, first=EDIT_SILU)
    assert [name for name, _ in kept] == ["prepare:prepare"]


def test_a_cache_without_ptx_leaves_the_launch_to_triton(tmp_path):
    script = """
import torch, tilewright as tw
from recipes import example_recipe
from tilewright.runtime import compiler, cuda_launcher
a = torch.empty(16, 256, dtype=torch.bfloat16, device="meta")
plan = tw.explain(a, a.T, device="h100", backend="triton", schedule="data_parallel")
(launch,) = example_recipe(plan).launches
print(cuda_launcher.bind(launch, compiler.compile_variant(compiler.variant_of(launch, plan.device)), 0, False))
"""
    settings = {"TRITON_INTERPRET": "0", "TRITON_STORE_BINARY_ONLY": "1", "TRITON_CACHE_DIR": str(tmp_path)}
    environment = {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "None\n"
