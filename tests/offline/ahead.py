"""Compile a tuner's candidates as it does before a race."""

import os
from dataclasses import replace
from unittest import mock

import torch

from tilewright.measure import precompile
from tilewright.measure.workload import Workload
from tilewright.planning.devices import CATALOG
from tilewright.runtime import compiler
from tilewright.runtime.workers import Worker, WorkerLost
from tilewright.shapes import Shape
from tilewright.tuning.worker import TuningWorker


def compile_twice(cache):
    """How many kernels went to workers each time, and the options that the kernel was built with."""
    product, worker = Workload(Shape(0, 16, 64, 64, "fp16")), TuningWorker(torch.device("cuda", 0))
    worker.device, worker._worker = CATALOG["mi300x"], mock.Mock()
    usual = Workload(product.shape._replace(backend="triton")).explain(worker.device)
    good = replace(usual, compiler_options=(("kpack", 2), ("matrix_instr_nonkdim", 16), ("waves_per_eu", 2)))
    plans = [good, replace(good, band=2)]
    outcomes = []
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        for _ in range(2):
            reports = []
            (failed,) = worker.compile([(product, plans)], reports.append)
            assert not failed
            outcomes.append(len(reports))
        (variant,) = precompile.Job(product.described(worker.device), good, worker.device).variants
        metadata = compiler.compile_variant(variant).metadata
    return outcomes, (metadata.kpack, metadata.matrix_instr_nonkdim, metadata.waves_per_eu)


def failures_when_the_compiler_dies(cache):
    product, worker = Workload(Shape(0, 16, 64, 64, backend="triton")), TuningWorker(torch.device("cuda", 0))
    worker.device, worker._worker = CATALOG["a100"], mock.Mock()
    usual = product.explain(worker.device)
    dying = mock.patch.object(Worker, "run", side_effect=WorkerLost("it crashed (Aborted)"))
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache), dying:
        return list(worker.compile([(product, [usual, replace(usual, band=2)])], lambda *_: None)[0].values())
