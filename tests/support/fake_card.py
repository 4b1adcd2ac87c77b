"""A card with green contexts, for tests of partitions on a machine without one."""

import contextlib
import functools

import torch

from tilewright.ops import requests
from tilewright.runtime import green_contexts, partitions
from tilewright.runtime.green_contexts import Granule

GPU = torch.device("cuda", 0)


class Card:
    """As an H200 splits: fifteen groups of 8 SMs, and 12 left over."""

    def __init__(self):
        self.granules = [Granule(8 if number < 15 else 12, number) for number in range(16)]
        self.streams = {}
        self.current = 0
        self.waits = 0

    def create_stream(self, index, chosen):
        self.streams[len(self.streams) + 1] = chosen
        return len(self.streams)

    def sms_of_stream(self, stream):
        return sum(granule.sms for granule in self.streams.get(stream, ())) or None

    def granules_of(self, partition):
        return {granule.resource for granule in self.streams[partition.stream.cuda_stream]}

    @contextlib.contextmanager
    def use(self, stream):
        before, self.current = self.current, stream.cuda_stream
        try:
            yield
        finally:
            self.current = before


def emptied(cached):
    return functools.cache(cached.__wrapped__)


def fake_card(monkeypatch):
    card = Card()

    class Stream:
        def __init__(self, handle, index):
            self.cuda_stream, self.device = handle, torch.device("cuda", index)

        def synchronize(self):
            card.waits += 1

    stand_ins = {
        green_contexts: {
            "obstacle": lambda: None,
            "granules": lambda index: card.granules,
            "create_stream": card.create_stream,
            "context_query": lambda: lambda stream: (0, stream),
            "sms_of": card.sms_of_stream,
        },
        torch.cuda: {
            "ExternalStream": Stream,
            "stream": card.use,
            "synchronize": lambda index: None,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
        },
        torch._C: {"_cuda_getCurrentRawStream": lambda index: card.current},
        partitions: {
            "_taken": set(),
            **{name: emptied(getattr(partitions, name)) for name in ("_stream_of", "probe_of")},
        },
        requests: {"obstacle_to_kernels": lambda place: None},
    }
    for owner, names in stand_ins.items():
        for name, value in names.items():
            monkeypatch.setattr(owner, name, value, raising=False)
    return card
