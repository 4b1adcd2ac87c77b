"""A digest of the device code, which is the same under every Python and ignores comments, docstrings and layout."""

import ast
import hashlib
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "src" / "tilewright"
DEVICE_CODE = [*sorted(PACKAGE.glob("kernels/**/*.py"), key=Path.as_posix), *sorted(PACKAGE.glob("runtime/ptx_*.py"))]


def digest_of(sources):
    statements = [each for source in sources for each in _outline(ast.parse(source).body)]
    return hashlib.sha256(ascii(statements).encode()).hexdigest()[:12]


def _outline(node):
    """The tree as lists. `ast.dump` will not do, as new Pythons add fields, which are empty in code that all run."""
    if isinstance(node, list):
        return [_outline(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Constant):
        return ["Constant", node.value]
    if isinstance(node, ast.JoinedStr):  # some Pythons put empty strings among the parts
        return ["JoinedStr", [_outline(part) for part in node.values if getattr(part, "value", None) != ""]]
    if isinstance(node, ast.AST):
        fields = sorted((name, _outline(value)) for name, value in ast.iter_fields(node))
        return [type(node).__name__, [(name, value) for name, value in fields if value not in (None, [])]]
    return node


def _is_docstring(node):
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def kernel_digest():
    return digest_of(path.read_bytes() for path in DEVICE_CODE)
