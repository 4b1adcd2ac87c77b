"""What a group is made of, in terms that are the same when its job is run again."""

from __future__ import annotations

import hashlib
import socket
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from tilewright.distributed.channel import Channel
from tilewright.runtime.devices import device_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def survey(channel: Channel, group: ProcessGroup, place: torch.device) -> dict[str, Any]:
    """Every rank must call it. Hosts are only counted, as a container has a new name at each start."""
    own = (socket.gethostname(), _identity_of(place), device_of(place).name)
    hosts, identities, names = zip(*channel.gather("describing the group", own), strict=True)
    # Ranks that can fuse are known by the very GPUs, since the check and the timing were of the links between those.
    devices = identities if channel.is_local else names  # a channel knows that only after its first step
    return {
        "ranks": channel.ranks,
        "backend": _backend_for(group, place),
        "hosts": len(set(hosts)),
        "devices": hashlib.sha256(" ".join(sorted(devices)).encode()).hexdigest()[:16],
    }


def _identity_of(place: torch.device) -> str:
    return str(torch.cuda.get_device_properties(place).uuid) if place.type == "cuda" else place.type


def _backend_for(group: ProcessGroup, place: torch.device) -> str:
    """A group may have one for each type of device, as in `cpu:gloo,cuda:nccl`."""
    backends = dict(each.partition(":")[::2] for each in dist.get_backend_config(group).split(","))
    return backends.get(place.type) or str(dist.get_backend(group))
