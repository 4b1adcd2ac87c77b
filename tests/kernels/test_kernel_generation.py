"""The kernels' generation changes whenever the device code does, so that older records become stale."""

import pytest
from kernel_digest import DEVICE_CODE, PACKAGE, digest_of, kernel_digest

from tilewright.storage.record import KERNELS

SOURCE = """
@jit
def scale(x, factor: constexpr = 2):
    for step in range(0, 4):
        x = x * factor
    return asm(f"mov.b{factor:>{step}} $0;", x[1:], pure=None)
"""


def test_the_generation_is_that_of_the_device_code():
    count, _, digest = KERNELS.partition("+")
    now = kernel_digest()
    assert digest == now, f'the device code has changed; set KERNELS = "{int(count) + 1}+{now}" in storage/record.py'


def test_all_device_code_is_in_the_digest():
    with_kernels = {path for path in PACKAGE.rglob("*.py") if b".jit\n" in path.read_bytes()}
    assert len(with_kernels) > 20 and with_kernels <= set(DEVICE_CODE)


def test_the_digest_is_the_same_under_every_python():
    assert digest_of([SOURCE]) == "bf78758f329a"


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("x * factor", "(x\n  * factor)  # why", True),
        ("2):\n", '2):\n    """Scale it."""\n\n', True),
        ("@jit", '"""A module."""\n@jit', True),
        ("x * factor", "x + factor", False),
        ("(0, 4)", "(False, 4)", False),
        ("= 2", "= 2.0", False),
        ("mov", "add", False),
        ("[1:]", "[:1]", False),
        ("    return", "        return", False),
    ],
)
def test_only_a_change_of_code_changes_the_digest(old, new, is_same):
    assert old in SOURCE and (digest_of([SOURCE.replace(old, new)]) == digest_of([SOURCE])) == is_same
