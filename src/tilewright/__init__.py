"""Matrix multiplication for PyTorch on one persistent kernel engine."""

from tilewright import distributed, nn
from tilewright.ops.aten.switch import disable, enable
from tilewright.ops.mlp.layer import mlp
from tilewright.ops.moe.layer import moe
from tilewright.ops.products import explain, grouped_matmul, linear, matmul
from tilewright.ops.quantize import quantize
from tilewright.ops.tracing import trace
from tilewright.runtime.budgets import sm_budget
from tilewright.runtime.partitions import Partition, partition_sms
from tilewright.spec.plan import Grid, Plan
from tilewright.spec.problem import Gated
from tilewright.spec.quantized import Quantized
from tilewright.tuning.api import tune
from tilewright.tuning.recording import record_shapes
from tilewright.tuning.warming import warm_up

__version__ = "0.2.0"

__all__ = [
    "Gated",
    "Grid",
    "Partition",
    "Plan",
    "Quantized",
    "__version__",
    "disable",
    "distributed",
    "enable",
    "explain",
    "grouped_matmul",
    "linear",
    "matmul",
    "mlp",
    "moe",
    "nn",
    "partition_sms",
    "quantize",
    "record_shapes",
    "sm_budget",
    "trace",
    "tune",
    "warm_up",
]
