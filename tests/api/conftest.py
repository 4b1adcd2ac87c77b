"""Fixtures that watch calls under a budget."""

import pytest
import torch
from budget_watch import EXEMPT, Watch
from torch.autograd.profiler import record_function

from tilewright.lowering import torch_backend, torch_grouped
from tilewright.ops import eager, grouped_programs, programs
from tilewright.runtime import cache, direct, program


@pytest.fixture
def watch(target, monkeypatch):
    watch = Watch()

    def watched(bind):
        def bind_watched(launch, device, place, dependent):
            run = record_function(EXEMPT)(bind(launch, device, place, dependent))  # the interpreter uses torch

            def run_watched(*arguments):
                watch.ctas.append(device.sms if dependent else launch.ctas)  # an early start holds more SMs
                run(*arguments)

            return run_watched

        return bind_watched

    for module in (direct, program):
        monkeypatch.setattr(module, "bind", watched(module.bind))
    monkeypatch.setattr(cache, "own", type(cache.own)())
    monkeypatch.setattr(
        program.Program, "allocate_scratch", record_function(EXEMPT)(program.Program.allocate_scratch)
    )  # the simulator fills it
    torch.compiler.reset()
    return watch


@pytest.fixture
def torch_products(watch, monkeypatch):
    """Products that torch runs, unwatched, need neither interpreting nor compiling."""
    monkeypatch.setattr(programs, "program_for", lambda *arguments: None)
    monkeypatch.setattr(grouped_programs, "gains_by_gathering", lambda *arguments: False)
    monkeypatch.setattr(eager, "_has_library", lambda place: False)
    for module in (torch_backend, torch_grouped):
        monkeypatch.setattr(module, "run", record_function(EXEMPT)(module.run))
