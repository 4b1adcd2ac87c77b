"""Make the CPU look like a small H100 to the library."""

import contextlib
import threading
from unittest import mock

from simulator.launcher import run_directly, run_launch
from tilewright.kernels.expand import expand
from tilewright.kernels.few_rows import few_rows_gemm
from tilewright.kernels.partials import reduce_splits
from tilewright.kernels.prepare import pad_groups, prepare
from tilewright.ops import requests
from tilewright.planning.devices import CATALOG, Reported, describe_card
from tilewright.runtime import cache, direct, program, recording  # `direct` keeps the interpreter's `bind`
from tilewright.runtime.launch import LOG, Buffer
from tilewright.runtime.placeholders import need_tensors
from tilewright.runtime.triton_versions import is_gluon

_SIMULATED = (prepare, pad_groups, reduce_splits, few_rows_gemm)
"""Of the kernels that a trace wraps, those that are part of a program."""


@contextlib.contextmanager
def simulated_hopper(sms=8, resident=None, seed=0):
    """Inside, both kernel backends run on CPU tensors. Yields the device.

    At most `resident` CTAs run at once, and `seed` decides how their partitions take turns.
    """
    h100 = CATALOG["h100"]
    card = describe_card("simulated H100", h100.arch, sms, h100.shared_bytes, h100.l2_bytes, Reported(sms_in_fours=sms))
    call = threading.local()  # a launch is given only addresses, and the simulator needs the tensors' extents

    class Program(program.Program):
        def __call__(self, tensors, *arguments):
            call.tensors = dict(zip(Buffer, tensors, strict=False))
            try:
                super().__call__(tensors, *arguments)
            finally:
                call.tensors = None

        def allocate_scratch(self):
            call.tensors[Buffer.SCRATCH] = super().allocate_scratch().fill_(0xFF)  # NaN in every float type
            return call.tensors[Buffer.SCRATCH]

    def bind(launch, device, place, dependent):
        is_wrapped = launch.kernel.__name__ == "recorded" and launch.arguments[2].value not in _SIMULATED
        if is_wrapped or launch.kernel is expand:  # the simulator knows none of its bit tricks
            return direct.bind(launch, device, place, dependent)

        def run(addresses, rows, factors, stream):
            order = {"dependent": dependent, "resident": resident, "seed": seed}
            if recording.active:
                call.tensors[LOG] = recording.active._logs[place]
            run_launch(launch, call.tensors, addresses=addresses, rows=rows, factors=factors, **order)

        return run

    def launch_directly(kernel, ctas, threads, arguments, dependent, interpreted=direct.launch, **options):
        """Triton's interpreter cannot run Gluon."""
        if not is_gluon(kernel):
            return interpreted(kernel, ctas, threads, arguments, dependent, **options)
        need_tensors(arguments[0])
        launch = direct.describe(kernel, ctas, threads, arguments, card, **options)
        return run_directly(launch, arguments, resident=resident, seed=seed)

    with (
        mock.patch.object(direct, "launch", launch_directly),
        mock.patch.object(requests, "device_of", lambda place: card),
        mock.patch.object(requests, "obstacle_to_kernels", lambda place: None),
        mock.patch.multiple(program, bind=bind, Program=Program),
    ):
        cache.forget()
        try:
            yield card
        finally:
            cache.forget()
