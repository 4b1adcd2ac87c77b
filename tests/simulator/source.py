"""Turn a jitted function into a plain one that has the same code, and stand-ins for its globals."""

import dis
import types

import triton.language as tl

from simulator import arithmetic, language

_rebound = {}


def simulated(jitted):
    original = jitted.fn
    if original not in _rebound:
        # In a constexpr function, `range` is Python's own.
        names = {} if "Constexpr" in type(jitted).__name__ else {"range": arithmetic.dynamic_range}
        # It is entered before its globals are translated, as some functions call themselves.
        _rebound[original] = types.FunctionType(original.__code__, names, None, original.__defaults__)
        for name in _global_names(original.__code__) & original.__globals__.keys():
            names[name] = False if name == "INTERPRETED" else _translate(original.__globals__[name])
    return _rebound[original]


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
