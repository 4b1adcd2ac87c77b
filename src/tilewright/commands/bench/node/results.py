"""What the suite adds to a row and to a result."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.commands.bench.results import Row, SuiteResult

GEMM, COLLECTIVE, LATENCY, PAIR = "gemm", "collective", "latency", "pair"
AUTO, PIPELINED, FUSED_WAY, NO_LINK, TORCH_FUSED = "ours", "pipelined", "fused", "fused without link", "torch fused"


@dataclass
class NodeRow(Row):
    eager: bool = True
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why a contender cannot run, which is no error."""
    link_gb_s: float | None = None
    """What each rank sends in the collective alone, over its time."""
    hidden_share: float | None = None
    kept: str | None = None
    """The route that `tune`'s rule picks from these times."""
    limit: str | None = None


@dataclass
class NodeResult(SuiteResult):
    ranks: int = 1
    group_backend: str = ""
    caveat: str | None = None
