"""What `tw.distributed.tune` found, in the form of Flux's reports."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.compat.flux.arguments import OpSpec
from tilewright.distributed.tuning import Tuning
from tilewright.runtime.devices import device_of

_TOP_K = 5
_DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "FP16",
    torch.float32: "FP32",
    torch.float8_e4m3fn: "E4M3",
    torch.float8_e5m2: "E5M2",
    torch.int8: "S8",
}
_COMM_OPS = {"reduce_scatter": "ReduceScatter", "all_gather": "AGKernel"}


@dataclass(frozen=True)
class TuningRecord:
    """The outcome of one call of `profiling`. `str` gives its report."""

    heading: str
    """The `GemmMeta` and `RuntimeConfig` lines."""
    tuning: Tuning

    def __str__(self) -> str:
        trials, choice = self.tuning.trials, self.tuning.choice
        sound = [(time_us, route) for route, time_us, objection in trials if time_us is not None and not objection]
        lines = [
            f" * TopK={place} ({time_us / 1000:.3g} ms): {route}{'  <- chosen' * (route == choice)}"
            for place, (time_us, route) in enumerate(sorted(sound, key=lambda timed: timed[0]), 1)
            if place <= _TOP_K or route == choice  # a simple route stays unless another is clearly faster
        ]
        lines += [f" - {route}: {objection}" for route, _, objection in trials if objection]
        return "\n".join((self.heading, *lines))


class ProfilingContext:
    """Collects a record for each product that is profiled with it. Profiling one again replaces its record."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._records: dict[str, TuningRecord] = {}

    def get_all_records(self) -> list[TuningRecord]:
        return list(self._records.values())

    def get_latest_record(self) -> TuningRecord:
        if not self._records:
            raise RuntimeError(f"the context {self._name!r} has no record; first pass it to profiling, as prof_ctx")
        return next(reversed(self._records.values()))

    def get_all_prof_results(self) -> list[str]:
        return [str(record) for record in self._records.values()]

    def get_latest_prof_result(self) -> str:
        return str(self.get_latest_record())

    def get_code(self) -> str:
        """The reports as C++ comments, for scripts that save Flux's generated source."""
        lines = [f"{self._name}: there is nothing to compile; `tilewright records` lists the routes in use."]
        lines += [line for report in self.get_all_prof_results() for line in report.splitlines()]
        return "".join(f"// {line}\n" for line in lines)

    def _add(self, record: TuningRecord) -> None:
        self._records.pop(record.heading, None)
        self._records[record.heading] = record


def load_tuning_record(record: TuningRecord) -> None:
    """Accept a record. It has been in use since `profiling` made it, so nothing changes."""
    if not isinstance(record, TuningRecord):
        raise TypeError(f"record has type {type(record).__name__}; pass a ProfilingContext's get_latest_record()")


def check_context(prof_ctx: ProfilingContext | None) -> None:
    if prof_ctx is not None and not isinstance(prof_ctx, ProfilingContext):
        raise TypeError(f"prof_ctx has type {type(prof_ctx).__name__}; pass a ProfilingContext, or None")


def report(
    prof_ctx: ProfilingContext | None,
    tuning: Tuning,
    spec: OpSpec,
    input: Tensor,
    *,
    has_bias: bool,
    transpose_weight: bool,
    comm_spec: str = "None",
) -> None:
    """Add a record to the context, if there is one. Its sizes are those of one rank's product."""
    if prof_ctx is None:
        return
    exchange, comm_op = tuning.exchange, _COMM_OPS[tuning.exchange.collective]
    operands, result = _DTYPE_NAMES[spec.input_dtype], _DTYPE_NAMES[spec.output_dtype]
    sums = "S32" if spec.input_dtype == torch.int8 else "FP32"
    dtypes = f"GemmDTypeConfig(a={operands},b={operands},c={result if has_bias else 'Void'},d={result},acc={sums})"
    arch, layout = device_of(input.device).arch.replace("sm_", "Sm"), "RRR" if transpose_weight else "RCR"
    config = "AllGather" if exchange.collective == "all_gather" else comm_op
    ranks = f"{config}RuntimeConfig(world_size={exchange.ranks},nnodes={spec.nnodes})"
    heading = (
        f"GemmMeta(dtype={dtypes},arch={arch},comm_op={comm_op},gemm_layout={layout},comm_spec={comm_spec})\n"
        f"RuntimeConfig(m={exchange.rows},n={exchange.n},k={exchange.k},comm_spec={ranks})"
    )
    prof_ctx._add(TuningRecord(heading, tuning))
