"""Products whose operands or results are shared out among the ranks of a process group."""

from tilewright.distributed.experts.layer import moe
from tilewright.distributed.functions import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from tilewright.distributed.groups import check, configure
from tilewright.distributed.tuner import tune

__all__ = ["all_gather_matmul", "check", "configure", "matmul_all_reduce", "matmul_reduce_scatter", "moe", "tune"]
