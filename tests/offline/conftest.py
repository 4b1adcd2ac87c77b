"""A process to compile in: whether Triton interprets a kernel is settled when the kernel is imported."""

import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import pytest


def pytest_itemcollected(item):
    """Every release of Triton compiles the kernels differently."""
    item.add_marker("newest")


def _call(name, *arguments):
    return pkgutil.resolve_name(name)(*arguments)


class CompilerProcess:
    def __init__(self):
        self._pool = None

    def __call__(self, name, *arguments):
        """Call the function `module:function` there."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):  # the first task starts the process
            task = self._pool.submit(_call, name, *arguments)
        try:
            return task.result()
        except BrokenProcessPool:  # a compiler that aborts should fail one test only
            self.close()
            raise

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


@pytest.fixture(scope="session")
def in_compiler_process():
    process = CompilerProcess()
    yield process
    process.close()
