"""Imports point down only, and importing the package is cheap."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright

PACKAGE = Path(tilewright.__file__).parent
LAYERS = [
    {"__main__"},
    {"commands"},
    {"compat"},
    {"__init__"},
    {"nn"},
    {"tuning"},
    {"distributed"},
    {"measure"},
    {"ops"},
    {"lowering"},
    {"kernels"},
    {"runtime"},
    {"planning"},
    {"shapes"},
    {"storage"},
    {"spec"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported_parts(path):
    """The top-level parts of the package that a file imports, at any level of nesting."""
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for root, *rest in (name.split(".") for name in names):
            if root == "tilewright":
                yield rest[0] if rest and rest[0] in DEPTH else "__init__"


@pytest.mark.parametrize("file", sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py")))
def test_imports_point_down(file):
    own = Path(file).parts[0].removesuffix(".py")
    assert own in DEPTH, f"give {own} a place in LAYERS"
    assert {part for part in imported_parts(PACKAGE / file) if part != own and DEPTH[part] <= DEPTH[own]} == set()


def run_python(code):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = str(PACKAGE.parent)
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def test_importing_loads_no_compiler_and_touches_no_gpu():
    loaded = run_python(
        "import os, sys, torch\n"
        "modules, environment = set(sys.modules), dict(os.environ)\n"
        "import tilewright\n"
        "assert not torch.cuda.is_initialized() and dict(os.environ) == environment\n"
        "print(*set(sys.modules) - modules)"
    )
    assert "tilewright" in loaded
    assert "torch.distributed._symmetric_memory" not in loaded
    costly = {"triton", "cuda.bindings", "torch._dynamo", "torch._inductor", "sympy", "rich", "typer", "yaml"}
    assert not costly & set(loaded)


def test_the_torch_backend_needs_no_triton():
    printed = run_python(
        "import sys\n"
        "sys.modules['triton'] = sys.modules['cuda'] = None\n"
        "import torch, tilewright as tw\n"
        "a = torch.ones(2, 3, requires_grad=True)\n"
        "tw.matmul(a, torch.ones(3, 4), activation='relu').sum().backward()\n"
        "print(a.grad.sum().item())"
    )
    assert printed == ["24.0"]


def test_the_public_names():
    functions = {"explain", "grouped_matmul", "linear", "matmul", "moe", "partition_sms", "sm_budget", "trace"}
    functions |= {"quantize", "record_shapes", "tune"}
    classes = {"Gated", "Grid", "Partition", "Plan", "Quantized"}
    assert set(tilewright.__all__) == {"__version__", "distributed", "nn", *classes, *functions}
    layers = {"ColumnParallelLinear", "GroupedLinear", "Linear", "RowParallelLinear"}
    assert set(tilewright.nn.__all__) == {"convert", *layers}
    products = {"all_gather_matmul", "matmul_all_reduce", "matmul_reduce_scatter"}
    assert set(tilewright.distributed.__all__) == {"check", "configure", "tune", *products}
