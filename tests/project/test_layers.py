"""Imports point down only, and importing the package is cheap."""

import ast
import importlib.util
from pathlib import Path

from processes import PACKAGE, run_python

import tilewright

TESTS = Path(__file__).parents[1]
# The parts of each package, from the top. Those on one line may not import each other.
LAYERS = {
    "tilewright": [
        "__main__",
        "commands",
        "compat",
        "__init__",
        "nn",
        "tuning",
        "distributed",
        "measure",
        "ops",
        "lowering",
        "kernels",
        "runtime",
        "planning",
        "shapes",
        "storage",
        "spec",
    ],
    "tilewright.commands": ["cli", "charts", "soak sweep", "bench", "table", "terminal", "__init__"],
    "tilewright.spec": [
        "call",
        "activations plan quantized scaling",
        "checkpoints",
        "four_bit",
        "problem schedule_table",
        "activation_table",
        "__init__",
    ],
}


def imported_names(path, root):
    """The dotted names that a file imports, at any level of nesting."""
    package = ".".join(path.relative_to(root).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_that_point_up(path):
    module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for package, layers in LAYERS.items():
        if not module.startswith(f"{package}."):
            continue
        depths = {part: depth for depth, parts in enumerate(layers) for part in parts.split()}
        own = part_of(package, module)
        assert own in depths, f"give {package}.{own} a place in LAYERS"
        for name in imported_names(path, PACKAGE.parent):
            if f"{name}.".startswith(f"{package}."):
                part = part_of(package, name) if part_of(package, name) in depths else "__init__"
                if part != own and depths[part] <= depths[own]:
                    yield f"{module} imports {name}"


def part_of(package, name):
    return name[len(package) + 1 :].partition(".")[0]


def test_imports_point_down():
    assert [fault for path in sorted(PACKAGE.rglob("*.py")) for fault in imports_that_point_up(path)] == []


def test_the_library_never_names_the_commands():
    """A string could import them too, by `importlib` or in a worker."""
    naming = [path for path in PACKAGE.rglob("*.py") if "tilewright.commands" in path.read_text(encoding="utf-8")]
    assert {path.relative_to(PACKAGE).parts[0] for path in naming} == {"__main__.py", "commands"}


def test_no_test_module_is_imported_by_another():
    modules = {path.stem for path in TESTS.rglob("test_*.py")}
    imports = [(path.name, name) for path in TESTS.rglob("*.py") for name in imported_names(path, TESTS)]
    assert [(file, name) for file, name in imports if modules & set(name.split("."))] == []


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
    functions |= {"disable", "enable", "mlp", "quantize", "record_shapes", "tune", "warm_up"}
    classes = {"Gated", "Grid", "Partition", "Plan", "Quantized"}
    assert set(tilewright.__all__) == {"__version__", "distributed", "nn", *classes, *functions}
    layers = {"ColumnParallelLinear", "GroupedLinear", "Linear", "RowParallelLinear"}
    assert set(tilewright.nn.__all__) == {"convert", *layers}
    products = {"all_gather_matmul", "matmul_all_reduce", "matmul_reduce_scatter"}
    assert set(tilewright.distributed.__all__) == {"check", "configure", "moe", "tune", *products}
