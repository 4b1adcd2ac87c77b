"""For the checks that every rank of a world runs."""

import contextlib
import importlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fused_stand_in import standing_in

from tilewright.distributed import channel, configure, records
from tilewright.distributed.groups import state_of
from tilewright.storage import store


def on_ranks(*sizes):
    """Turn a function that every rank runs into a test, which the ranks find by its name."""

    def decorate(function):
        @pytest.mark.parametrize("ranks", sizes)
        def test(worlds, ranks):
            worlds[ranks].run(_run_check, function.__module__, function.__name__)

        test.on_each_rank = function
        return test

    return decorate


def _run_check(module, name):
    getattr(importlib.import_module(module), name).on_each_rank()


@contextlib.contextmanager
def new_group(shares_memory=True):
    """With state of its own, which a check may break."""
    group = dist.new_group()
    with mock.patch.object(channel, "SHARED_FOLDER", channel.SHARED_FOLDER if shares_memory else "/nowhere"):
        configure(group, timeout=30)
        assert state_of(group).channel.is_local == shares_memory
        yield group
    dist.barrier()
    dist.destroy_process_group(group)


@contextlib.contextmanager
def fusing_group():
    with new_group() as group, standing_in(group) as stand_in:
        yield group, stand_in


def ones(rows=12, dtype=torch.float32):
    return torch.ones(rows, 4, dtype=dtype), torch.ones(4, 8, dtype=dtype)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


@contextlib.contextmanager
def cache_of_its_own(folder):
    """As in a process that was started with this folder, and has tuned nothing."""
    with (
        mock.patch.dict(os.environ, {store.FOLDER_VARIABLE: str(folder)}),
        mock.patch.object(records, "_has_saved", False),
    ):
        store.plan_afresh()
        try:
            yield
        finally:
            store.plan_afresh()
