"""Every difference between Triton releases, and every use of its private parts.

Names are bound here, outside the kernels, because Triton 3.6 resolves a module's attributes even in a dead branch.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import inspect
import io
import pickle
import pkgutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

import triton
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITCallable, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
INTERPRETED = bool(triton.knobs.runtime.interpret)
THREE_CONSUMERS_HOLD_A_BIAS = VERSION <= (3, 6)
"""Whether three consumers can keep a bias in registers during the mainloop. Later releases spill."""
TWO_QUANTIZING_CTAS_FIT = VERSION <= (3, 6)
"""Whether the pass that quantises both ways nearly fits half an SM's registers. Later releases spill twice as much."""

# The new name comes first: in 3.9 the old ones still exist, but raise when called.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
partition_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


def is_gluon(kernel: Any) -> bool:
    return hasattr(kernel, "is_gluon") and kernel.is_gluon()


def kernel_source(kernel: Any, signature: dict[str, Any], constants: dict[Any, Any], hints: dict[Any, Any]) -> Any:
    """What `triton.compile` takes. Unlike a call of the kernel, it specialises on nothing but what is given."""
    hash_callees_first(kernel, set())
    return (GluonASTSource if is_gluon(kernel) else ASTSource)(kernel, signature, constants, hints)


class _PtxHook:
    """Triton's one hook for the whole process. It is set while any thread compiles, and edits only its PTX."""

    def __init__(self) -> None:
        self._lock, self._own, self._users = threading.Lock(), threading.local(), 0
        self._earlier: Any = None

    def __call__(self, *arguments: Any) -> Any:
        found = self._earlier(*arguments) if self._earlier else ("", "")  # after 3.6, a bare call asks for a cache key
        if arguments and "ptx" in (stages := arguments[1]):
            write_ptx, edits = stages["ptx"], getattr(self._own, "edits", ())
            stages["ptx"] = lambda *given: functools.reduce(lambda ptx, edit: edit(ptx), edits, write_ptx(*given))
        return found

    @contextlib.contextmanager
    def applying(self, edits: tuple[Callable[[str], str], ...]) -> Iterator[None]:
        knobs = triton.knobs.runtime
        with self._lock:
            if not self._users:
                self._earlier, knobs.add_stages_inspection_hook = knobs.add_stages_inspection_hook, self
            self._users, self._own.edits = self._users + 1, edits
        try:
            yield
        finally:
            with self._lock:
                self._users, self._own.edits = self._users - 1, ()
                if not self._users:
                    knobs.add_stages_inspection_hook = self._earlier


_ptx_hook = _PtxHook()


def hash_the_compiler() -> None:
    """Make the digest of Triton's binary that every key holds. It is slow, and threads would each make their own."""
    triton_key()


def editing_ptx(source: Any, *edits: Callable[[str], str]) -> contextlib.AbstractContextManager[None]:
    """Pass the PTX of what this thread compiles inside through the `edits`, in order."""
    key = source.hash() + "".join(map(_digest_of_module, edits))
    source.hash = lambda: key
    return _ptx_hook.applying(edits)


def take_turns_in_python(source: Any, lock: Any) -> None:
    """Hold the lock while the source is read. That is all Python, and only the later stages release the GIL."""
    make_ir = source.make_ir

    def in_turn(*arguments: Any, **keywords: Any) -> Any:
        with lock:
            return make_ir(*arguments, **keywords)

    source.make_ir = in_turn


def pickled(value: Any) -> bytes:
    """A value as bytes for another process, with Triton's functions stored by name."""

    class ByName(pickle.Pickler):
        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, JITCallable):
                return pkgutil.resolve_name, (f"{each.fn.__module__}:{each.fn.__qualname__}",)
            return NotImplemented

    ByName(file := io.BytesIO()).dump(value)
    return file.getvalue()


@functools.cache
def _digest_of_module(function: Any) -> str:
    return hashlib.sha256(inspect.getsource(inspect.getmodule(function) or function).encode()).hexdigest()


class NotCached(Exception):
    """`triton.compile` would have had to compile."""


def forbid_compiling(source: Any) -> None:
    """Make a miss in Triton's cache raise `NotCached`. Triton cannot be asked, but reads a source only after a miss."""

    def refuse(*arguments: Any, **keywords: Any) -> None:
        raise NotCached

    source.make_ir = refuse


def hash_callees_first(function: Any, seen: set[int]) -> str:
    """A function's key in Triton's cache on disk.

    Triton folds a callee's global constants into the key only if that callee has been hashed before. So, left alone,
    the key would depend on which kernels this process had compiled, and another process would miss it.
    """
    seen.add(id(function))
    for node in ast.walk(function.parse()) if function.hash is None else ():
        callee = _named_by(node, function.fn.__globals__)
        if isinstance(callee, JITCallable) and id(callee) not in seen:
            hash_callees_first(callee, seen)
    return function.cache_key


def _named_by(node: ast.AST, scope: dict[str, Any]) -> Any:
    """The global that an expression such as `f` or `module.f` names, if any."""
    if isinstance(node, ast.Attribute):
        owner = _named_by(node.value, scope)
        return getattr(owner, node.attr, None) if inspect.ismodule(owner) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def descriptor(gluon: bool, base: Any, shape: list[int], strides: list[int], block: list[int]) -> Any:
    """A host-side TMA descriptor for a Gluon kernel or for a Triton one."""
    if not gluon:
        return TensorDescriptor(base, shape, strides, block)
    element = {1: gl.int8, 2: gl.float16, 4: gl.float32}[base.dtype.itemsize]
    return GluonDescriptor(base, shape, strides, block, gl.NVMMASharedLayout.get_default_for(block, element))


def type_name(argument: Any) -> str:
    return mangle_type(argument)


def mend_interpreter() -> None:
    """Let the interpreter of 3.6 loop over a run-time range under NumPy 2.4, which refuses `int(array([1]))`."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


def keep_masks_boolean() -> None:
    """Make the interpreter spread a comparison of scalars as booleans. 3.9 takes no mask in the operands' dtype."""
    from triton.runtime import interpreter

    splat = interpreter.InterpreterBuilder.create_splat

    def splat_as_it_is(builder: Any, block_type: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, gl.int1)
        return splat(builder, block_type, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_as_it_is


def hasten_interpreter() -> None:
    """Make the interpreter patch the language once for each module. Doing so at each call takes most of its time."""
    from triton.runtime import interpreter

    patch_language, run_grid = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: set[int] = set()

    def patch_once(function: Any) -> Any:
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return patch_language(function)

    def run_afresh(*arguments: Any, **keywords: Any) -> Any:
        patched.clear()  # a launch undoes its patches as it ends
        try:
            return run_grid(*arguments, **keywords)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh
    # It repeats each integer operation in 64 bits for an assertion, which it then drops.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


if INTERPRETED and VERSION == (3, 6):
    mend_interpreter()
if INTERPRETED and VERSION <= (3, 9):
    hasten_interpreter()
if INTERPRETED and VERSION > (3, 6):
    keep_masks_boolean()
