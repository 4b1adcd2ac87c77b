"""Turn a jitted function into a plain one that has the same source, and stand-ins for its globals."""

import ast
import dis
import inspect
import types

import triton.language as tl

from simulator import arithmetic, language
from simulator.tensors import to_tensor

_rebound = {}


def simulated(jitted):
    original = jitted.fn
    if original not in _rebound:
        if "Constexpr" in type(jitted).__name__:  # these are plain Python to Triton too
            code, names = original.__code__, {}
        else:
            code, names = _recompile(original), {"range": arithmetic.dynamic_range, "_assigned": _assigned}
        # It is entered before its globals are translated, as some functions call themselves.
        _rebound[original] = types.FunctionType(code, names, None, original.__defaults__)
        for name in _global_names(code) & original.__globals__.keys():
            # Decoding has plain arithmetic for each of its pieces of PTX.
            is_plain = original.__module__.endswith(".decode")
            names[name] = is_plain if name == "INTERPRETED" else _translate(original.__globals__[name])
    return _rebound[original]


def _assigned(value):
    """Triton makes a tensor of a number that is assigned with no `constexpr` annotation."""
    if type(value) is tuple:
        return tuple(map(_assigned, value))
    return to_tensor(value) if type(value) in (int, float) else value


def _recompile(function):
    """Its code, with the value of every plain assignment passed through `_assigned`."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.parse("\n" * (first - 1) + "".join(lines))
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            node.value = ast.Call(ast.Name("_assigned", ast.Load()), [node.value], [])
    module = compile(ast.fix_missing_locations(tree), function.__code__.co_filename, "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))


def _global_names(code):
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return names.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _translate(value):
    if isinstance(value, tl.constexpr):
        return value.value
    function = getattr(value, "fn", value)
    home = value.__name__ if isinstance(value, types.ModuleType) else getattr(function, "__module__", "")
    if home.partition(".")[0] == "triton":
        return language.stand_in(getattr(function, "__name__", ""), value)
    return value if function is value else simulated(value)
