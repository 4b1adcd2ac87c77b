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


class InlinePool:
    """A `Pool` that works in this process."""

    def run_each(self, work, calls, timeout_s):
        for index, arguments in enumerate(calls):
            try:
                yield index, work(*arguments)
            except Exception as error:
                yield index, repr(error)

    def close(self):
        pass
