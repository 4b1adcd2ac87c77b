"""Stand-ins for the tuner's worker and for a GPU's clock."""

import os
import signal
import time
import zlib
from unittest import mock

import torch

from tilewright.measure.workload import Workload
from tilewright.planning.devices import CATALOG
from tilewright.runtime import workers
from tilewright.runtime.workers import WorkerLost
from tilewright.tuning.ranking import Time
from tilewright.tuning.worker import Outcome, TuningWorker

H100 = CATALOG["h100"]


class InlineWorker:
    """It runs the work in this process, where the simulator is."""

    is_running = False

    def run(self, work, *arguments, timeout_s, on_report=None):
        try:
            with mock.patch.object(workers, "report", on_report):
                return work(*arguments)
        except Exception as error:
            raise WorkerLost(repr(error)) from error

    def close(self):
        pass


def roughly_as_predicted(plan):
    """Off by up to a tenth, and always the same for one plan."""
    return plan.predicted_us * (0.9 + 0.2 * zlib.crc32(plan.description.encode()) / 2**32)


class PaperWorker:
    """An H100 on which nothing runs, and each plan takes what `time_of` says. An exception from that is its failure."""

    place, device = torch.device("cpu"), H100

    def __init__(self, time_of=roughly_as_predicted, torch_us=1000.0, lead_in_us=0.0):
        self.lead_in_us = lead_in_us
        self.time_of, self.torch_us, self.raced, self.compiled = time_of, torch_us, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def compile(self, candidates, progress):
        self.compiled.append({(product, plan) for product, plans in candidates for plan in plans})
        return [{} for _ in candidates]

    def race(self, product, plans, method, with_baseline=True):
        self.raced.append((product, plans))
        times, failures = {}, {}
        for plan in plans:
            try:
                times[plan] = self.timed(self.time_of(plan) if plan.tile else self.torch_us)
            except RuntimeError as error:
                failures[plan] = str(error)
        return Outcome(times, failures, "torch.mm", self.timed(self.torch_us) if with_baseline else None)

    def timed(self, us):
        return Time(us + self.lead_in_us, lead_in_us=self.lead_in_us)

    general_fault = TuningWorker.general_fault


def sign(folder, name):
    """Work for a pool, which leaves the number of its process behind."""
    if name == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    (folder / name).write_text(str(os.getpid()))


FINE, WRONG, UNWRITTEN, RAISES, CRASHES, HANGS, STICKS, BREAKS = range(1, 9)


class UnrulyWorkload(Workload):
    """torch computes it, and a plan's band says how it then misbehaves."""

    def run(self, tensors, schedule):
        if schedule.band != UNWRITTEN:
            super().run(tensors, backend="torch")
        if schedule.band == WRONG:
            tensors.out[-1, -1] += 1
        elif schedule.band == RAISES:
            raise MemoryError("no room")
        elif schedule.band == CRASHES:
            print("last words", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        elif schedule.band == HANGS:
            time.sleep(600)
        elif schedule.band == STICKS:
            torch.cuda._sleep(2**50)
        elif schedule.band == BREAKS:
            torch._assert_async(tensors.out.isnan().all())
