"""Worker processes, for work that may crash or hang: only a kill ends a stuck kernel or compiler."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

START_TIMEOUT_S = 300.0
"""Importing torch from a cold network disk can take minutes."""
_EXIT_TIMEOUT_S = 10.0
_LONGEST_POLL_S = 2_000_000
"""The system counts it in milliseconds, in 31 bits."""
_LAST_WORDS = 300
_MOST_WORKERS = 16
_START = "import sys; sys.path[:] = sys.argv[3:]; from tilewright.runtime.workers import _serve; _serve()"
_REPORTED, _DONE, _RAISED = range(3)
_parent: Connection | None = None
"""In a worker, its end of the pipe."""


class WorkerLost(RuntimeError):
    """The work raised, crashed or hung, and its process is gone. The next work starts another."""


class Worker:
    """A child process that runs functions. One thread at a time may use it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Start the process if it is not running, without waiting for it to be ready."""
        if self.is_running:
            return
        self.close()
        self._connection, theirs = multiprocessing.Pipe()
        self._log, self._ready = tempfile.TemporaryFile(), False  # noqa: SIM115
        command = [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)]
        with theirs:
            # In a session of its own, Ctrl-C reaches only us, and one signal ends it with all that it has started.
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True, **streams)

    def run(
        self,
        work: Callable[..., T],
        *arguments: Any,
        timeout_s: float,
        on_report: Callable[[Any], object] | None = None,
    ) -> T:
        """The result of `work(*arguments)` in the worker. Each `report` there starts `timeout_s` afresh."""
        self.start()
        try:
            if not self._ready:
                self._ready, _ = self._receive(START_TIMEOUT_S)
            with contextlib.suppress(OSError):  # the next step says why it is gone
                self._connection.send((work, arguments))
            while (reply := self._receive(timeout_s))[0] == _REPORTED:
                if on_report:
                    on_report(reply[1])
            if reply[0] == _RAISED:
                raise WorkerLost(reply[1])
        except BaseException:
            self.close()
            raise
        result: T = reply[1]
        return result

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_TIMEOUT_S)
            self._connection.close()
            self._log.close()

    def _receive(self, timeout_s: float) -> tuple[Any, Any]:
        try:
            if not self._connection.poll(min(timeout_s, _LONGEST_POLL_S)):
                raise WorkerLost(f"it hung, and was stopped after {timeout_s:g} s")
            return self._connection.recv()
        except (EOFError, OSError):
            raise WorkerLost(self._cause_of_death()) from None

    def _cause_of_death(self) -> str:
        assert self._process
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)
        status = self._process.returncode or 0
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - _LAST_WORDS, 0))
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        return f"it crashed ({ending}){f': {last_line}' if last_line else ''}"


class Pool:
    """Up to a worker for each core. They start when needed and stay until `close`, as a start takes seconds."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._is_closed = False

    def run_each(
        self, work: Callable[..., object], calls: Sequence[Sequence[Any]], timeout_s: float
    ) -> Iterator[tuple[int, str | None]]:
        """Run `work(*arguments)` for all. Yields the index of each as it ends, and its fault if it has one."""
        waiting = iter(list(enumerate(calls)))
        ended: queue.SimpleQueue[tuple[int, str | None]] = queue.SimpleQueue()

        def keep_busy(worker: Worker) -> None:
            for index, arguments in waiting:
                try:
                    worker.run(work, *arguments, timeout_s=timeout_s)
                    ended.put((index, None))
                except Exception as error:
                    ended.put((index, str(error) if isinstance(error, WorkerLost) else repr(error)))
            self._idle.append(worker)
            if self._is_closed:  # after an interruption
                self.close()

        count = min(len(calls), usable_cores(), _MOST_WORKERS)
        busy = [self._idle.pop() if self._idle else Worker() for _ in range(count)]
        threads = [threading.Thread(target=keep_busy, args=(worker,), daemon=True) for worker in busy]
        try:
            for thread in threads:
                thread.start()
            for _ in calls:
                yield ended.get()
        finally:
            list(waiting)  # after an interruption, nothing more is begun
        for thread in threads:
            thread.join()

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()


def report(progress: object = None) -> None:
    """In a worker, tell the parent that the work has not hung, and how far it has come."""
    if _parent is not None:
        _parent.send((_REPORTED, progress))


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def await_death_of(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)


def _serve() -> NoReturn:
    global _parent
    connection = _parent = Connection(int(sys.argv[1]))
    threading.Thread(target=_die_with_parent, args=(int(sys.argv[2]),), daemon=True).start()
    gc.freeze()  # or each full collection would walk all of torch, for a tenth of a second
    connection.send((True, None))
    try:
        while True:
            work, arguments = connection.recv()
            connection.send((_DONE, work(*arguments)))
    except Exception as error:
        with contextlib.suppress(OSError):
            connection.send((_RAISED, one_line(error)))
    os._exit(1)  # a broken GPU may never let the interpreter finish


def _die_with_parent(parent: int) -> None:
    """End the worker when its parent has gone, or a stuck kernel would go on holding the GPU."""
    await_death_of(parent)
    os.killpg(0, signal.SIGKILL)
