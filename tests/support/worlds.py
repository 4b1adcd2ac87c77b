"""Processes that form a group once, and then run whichever functions the tests send them."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback

import pytest
import torch
import torch.distributed as dist

multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def _serve(pipe, rank, ranks, store_path, backend, variables):
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **variables})
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group(backend, init_method=f"file://{store_path}", rank=rank, world_size=ranks, timeout=timeout)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send((True, function(*arguments)))
            except BaseException:
                pipe.send((False, traceback.format_exc()))
    os._exit(0)


class World:
    """After a failure the ranks may be out of step, so the next function gets new processes."""

    def __init__(self, ranks, folder, backend="gloo", variables=None):
        self.ranks, self._folder, self._settings = ranks, folder, (backend, variables or {})
        self._processes, self._pipes, self._starts = [], [], 0

    def run(self, function, *arguments, seconds=90, exiting=()):
        """What each rank returns from a function of a test module. The ranks in `exiting` end within it."""
        if not self._processes:
            self.start()
        for pipe in self._pipes:
            pipe.send((function, arguments))
        deadline, results, failures = time.monotonic() + seconds, {}, []
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in exiting}
        while waiting and (ready := multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    succeeded, results[rank] = pipe.recv()
                except (EOFError, OSError):
                    succeeded, results[rank] = False, "it exited"
                if not succeeded:
                    failures.append(f"rank {rank}: {results[rank]}")
                    deadline = min(deadline, time.monotonic() + 2)
        failures += [f"rank {rank}: no answer in time" for rank in waiting.values()]
        if failures or exiting:
            self.close()
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []

    def start(self):
        self._starts += 1
        store_path = self._folder / f"store-{self._starts}"
        # Forks share the time that importing takes, but CUDA does not survive one.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.ranks, store_path, *self._settings))
            process.daemon = True
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)
