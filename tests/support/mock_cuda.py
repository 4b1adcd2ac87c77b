"""Stand-ins for torch.cuda's streams, graphs and events, so that the benchmarks run on a CPU.

Time is simulated. It passes only in `MockCuda.launch`, which a graph under capture records instead. The lead-in takes
`lead_in_us`, which is 0 unless a test sets it.
"""

import contextlib
import functools
import types

import torch

from tilewright.measure import timing

GRAPH_LAUNCH_US = 4.0
LEAD_IN = "lead-in"
RESIDENT_BYTES = 2**30


class MockCuda:
    def __init__(self, monkeypatch):
        self.now_us = 0.0
        self.stream = None
        self.capturing = None
        self.replays = []
        """The kernels of each replay, as (name, microseconds) pairs."""
        self.replay_streams = []
        """For each replay, the stream that captured it and the one that ran it."""
        self.broken = False
        self.sync_debug_mode = 0
        self.peak_bytes = 0
        self.card = card = types.SimpleNamespace(name="Mock H100", multi_processor_count=132)
        replacements = {
            "CUDAGraph": lambda: _Graph(self),
            "Event": lambda enable_timing: _Event(self),
            "Stream": lambda device, priority=0: types.SimpleNamespace(query=lambda: True),
            "stream": self._use_stream,
            "synchronize": self._synchronize,
            "empty_cache": self._synchronize,
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug_mode", mode),
            "reset_peak_memory_stats": lambda: setattr(self, "peak_bytes", 0),
            "memory_allocated": lambda: RESIDENT_BYTES,
            "max_memory_allocated": lambda: RESIDENT_BYTES + self.peak_bytes,
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "get_device_name": lambda: card.name,
            "get_device_properties": lambda device: card,
            "get_device_capability": lambda: (9, 0),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        self.lead_in_us = 0.0
        counters = types.SimpleNamespace(add_=lambda one: self.launch(LEAD_IN, self.lead_in_us))
        monkeypatch.setattr(timing, "_counters", lambda device: counters)
        for name in ("_capture_stream", "_pool_keeper"):  # they would outlive this card
            monkeypatch.setattr(timing, name, functools.cache(getattr(timing, name).__wrapped__))

    def launch(self, name, us):
        if self.capturing is None:
            self.now_us += us
        else:
            self.capturing.kernels.append((name, us))

    def allocate_briefly(self, size):
        self.peak_bytes = max(self.peak_bytes, size)

    def copy_to_host(self):
        self._synchronize()
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    @contextlib.contextmanager
    def _use_stream(self, stream):
        previous, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = previous

    def _synchronize(self):
        assert self.capturing is None, "CUDA forbids this during a capture"
        if self.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")


class _Graph:
    def __init__(self, cuda):
        self.cuda = cuda
        self.kernels = []

    def pool(self):
        return id(self)

    def capture_begin(self, pool=None):
        assert self.cuda.stream is not None, "CUDA cannot capture the default stream"
        assert self.cuda.capturing is None
        self.cuda.capturing, self.stream = self, self.cuda.stream

    def capture_end(self):
        assert self.cuda.capturing is self
        self.cuda.capturing = None

    def replay(self):
        assert self.cuda.capturing is None
        self.cuda.replays.append(self.kernels)
        self.cuda.replay_streams.append((self.stream, self.cuda.stream))
        self.cuda.now_us += GRAPH_LAUNCH_US + sum(us for _, us in self.kernels)


class _Event:
    def __init__(self, cuda):
        self.cuda = cuda
        self.reached = False

    def record(self):
        self.at_us = self.cuda.now_us

    def synchronize(self):
        self.reached = True

    def elapsed_time(self, end):
        assert end.reached
        return (end.at_us - self.at_us) / 1e3
