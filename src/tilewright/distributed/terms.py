"""What all ranks must have in common at one step, and how to say where they differ."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

DIGEST_BITS = 40
OPERATION = "the operation"
_REFUSAL = "refusal"


class Terms:
    """Values by the names that an error gives them."""

    def __init__(self, values: dict[str, str]) -> None:
        self.values = values
        self.digest = int.from_bytes(
            hashlib.blake2b(repr(values).encode(), digest_size=DIGEST_BITS // 8).digest(), "big"
        )

    @classmethod
    def refusing(cls, error: Exception) -> Terms:
        """Those of a rank that cannot make its call."""
        return cls({_REFUSAL: str(error) or type(error).__name__})


def name_ranks(ranks: Iterable[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def by_value(values: Sequence[str | None]) -> list[tuple[str, str]]:
    """Each value, with the ranks that hold it."""
    distinct = dict.fromkeys(value for value in values if value is not None)
    return [(value, name_ranks(rank for rank, held in enumerate(values) if held == value)) for value in distinct]


def describe_differences(terms: Sequence[dict[str, str]]) -> str:
    """`terms` has each rank's values."""
    if refusals := by_value([values.get(_REFUSAL) for values in terms]):
        return "; ".join(f"{ranks} could not make the call: {reason}" for reason, ranks in refusals)
    differences = []
    for name in terms[0]:
        found = by_value([values.get(name) for values in terms])
        if len(found) > 1:
            differences.append(f"{name} is " + " but ".join(f"{value} on {ranks}" for value, ranks in found))
            if name == OPERATION:
                break
    return f"the ranks' calls differ: {'; '.join(differences)}; make the same calls in the same order on every rank"
