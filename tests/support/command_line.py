"""Helpers for tests of the commands."""

import pytest
import torch

from tilewright.commands.cli import main


def bench(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["bench", *map(str, arguments)])
    return ending.value.code


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")
