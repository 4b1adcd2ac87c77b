"""What `torch.profiler` sees on a GPU. It shares no code with `tw.trace`, and sees torch's kernels too."""

import json
import math
import tempfile
from pathlib import Path

import torch


def grids_of(function):
    """The name and the CTAs of each kernel that `function` launches."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(Path(folder, "trace.json")))
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    grids = [(event["name"], math.prod(event["args"]["grid"])) for event in events if event.get("cat") == "kernel"]
    assert grids, "the profiler saw no kernel"
    return grids
