"""Read a case's times: how much of the transfer is hidden, and what limits it."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.commands.bench.results import AUTO, COLLECTIVE, FUSED_WAY, GEMM, LATENCY, NO_LINK, PAIR, PIPELINED

Times = Mapping[str, float]
"""Microseconds, by contender."""


def hidden_share(us: Times) -> float | None:
    """What the faster overlapping route saves on the faster plain one, as a share of the collective alone."""
    overlapped = [us[name] for name in (PIPELINED, FUSED_WAY) if name in us]
    if not overlapped or PAIR not in us:
        return None
    return min(max((min(us[PAIR], us.get(AUTO, us[PAIR])) - min(overlapped)) / us[COLLECTIVE], 0.0), 1.0)


def limit(us: Times, sent_bytes: int) -> str:
    """One sentence, from measured times alone. Some bytes are sent."""
    gemm, transfer = us[GEMM], us[COLLECTIVE]
    most = f"so overlap can save {min(gemm, transfer) / (gemm + transfer):.0%} at most"
    if gemm >= transfer:
        cause = f"The GEMM limits it: it takes {gemm:.0f} us and the collective {transfer:.0f}, {most}"
    elif _is_mostly_latency(us):
        cause = (
            f"Latency limits it: the collective takes {transfer:.0f} us, and {us[LATENCY]:.0f} with almost no data, "
            "so there is little transfer to hide"
        )
    else:
        cause = (
            f"The link limits it: the collective takes {transfer:.0f} us at {_rate(sent_bytes, transfer)} and the "
            f"GEMM {gemm:.0f}, {most}"
        )
    return f"{cause}; {_of_fused(us, sent_bytes)}." if FUSED_WAY in us and PAIR in us else f"{cause}."


def _of_fused(us: Times, sent_bytes: int) -> str:
    fused, pair, unlinked = us[FUSED_WAY], us[PAIR], us.get(NO_LINK)
    if fused <= pair:
        return f"fused saves {1 - fused / pair:.0%}"
    slower = f"fused is {fused / pair - 1:.0%} slower than the pair"
    if unlinked is None:
        return slower
    if unlinked >= pair:
        return f"{slower} because its kernel takes {unlinked:.0f} us even with no link"
    slower += f", though its kernel takes only {unlinked:.0f} us with no link, because"
    if _is_mostly_latency(us):
        return f"{slower} meeting its peers costs more than so small a transfer does"
    rates = f"{_rate(sent_bytes, fused)}, where the collective reaches {_rate(sent_bytes, us[COLLECTIVE])}"
    return f"{slower} it waits for the link or its peers: it sends {rates}"


def _is_mostly_latency(us: Times) -> bool:
    return us[LATENCY] >= us[COLLECTIVE] / 2


def _rate(nbytes: int, us: float) -> str:
    return f"{nbytes / us / 1e3:.3g} GB/s"
