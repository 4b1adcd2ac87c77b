"""All that the host knows of each schedule. The kernels know none by name, only the integers that follow from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

_FEWEST_SLICES = 8
"""The fewest slices for split-K to pay. With fewer, the Hopper kernel adds the parts sooner than a second would."""


class Parts(NamedTuple):
    """How a dense product's last tiles are cut along K. No part may be empty."""

    ctas: int
    shared: int
    """The tiles that are cut."""
    splits: int
    """The slices of each; 0 for shares."""


class Occasion(NamedTuple):
    """The product and the kernel for which a schedule offers its variants."""

    tiles: int
    steps: int
    """K steps in a tile."""
    sms: int
    """The budget."""
    is_whole_card: bool
    backend: str
    swapped: bool
    is_named: bool
    """The call asks for this schedule, and not for `auto`."""


Variants = Iterable[tuple[int, int]]
"""The most CTAs and the most slices of each. Any with no CTA, or with more than the budget, is dropped."""


def _on_every_sm(occasion: Occasion) -> Variants:
    return [(occasion.sms, 1)]


class ScheduleDefinition(NamedTuple):
    """One schedule's entry in `SCHEDULES`."""

    sentence: str
    """For `explain`. It may name the `{tiles}` that are cut, their `{splits}`, and the `{share}` of steps of a CTA."""
    grouped_sentence: str
    cuts: Literal["slices", "shares"] | None = None
    """Along K: into equal slices, which a second kernel sums, or into a share of the steps for each CTA."""
    by_ticket: bool = False
    """Whole tiles and slices go to whichever CTA is free, and not round the CTAs. Shares cannot."""
    clusters: bool = False
    """In a dense product without tickets, neighbouring CTAs have the same steps of adjacent tiles wherever
    `sharings_of` expects it. Otherwise a cluster would hang, or be wrong."""
    divide: Callable[[int, int, int, int], Parts | None] | None = None
    """If it cuts: from tiles, steps, the most CTAs and the most slices; None if all tiles stay whole.

    A plan keeps only the result's CTAs and slices, so those must give the same result again. Groups are divided on the
    device, which is told `cuts` and `by_ticket`.
    """
    variants: Callable[[Occasion], Variants] = _on_every_sm
    """The counts of CTAs and slices that are worth pricing."""
    grouped_variants: Callable[[Occasion], Variants] = _on_every_sm


def dealing_ctas(tiles: int, sms: int, is_whole_card: bool, backend: str, swapped: bool) -> int:
    """The CTAs for whole tiles: a round count, if that takes no more waves. Each then fills whole columns of a band.

    Swapped tiles have too few rows for bands, and stream the weights faster on every SM.
    """
    round_count = sms // 16 * 16 if is_whole_card and backend == "hopper" and not swapped else 0
    return round_count if -(-tiles // sms) * round_count >= tiles else sms


def _data_parallel_variants(occasion: Occasion) -> Variants:
    return [(dealing_ctas(occasion.tiles, occasion.sms, occasion.is_whole_card, occasion.backend, occasion.swapped), 1)]


def _slice_last_wave(tiles: int, steps: int, ctas: int, splits: int) -> Parts | None:
    """Cut the last wave's tiles for split-K. Full waves have nothing to gain."""
    splits, shared = min(splits, steps), tiles % ctas or ctas
    return Parts(min(ctas, tiles - shared + shared * splits), shared, splits) if splits > 1 else None


def _split_k_variants(occasion: Occasion) -> Variants:
    tiles, sms = occasion.tiles, occasion.sms
    # Under a budget the reduce kernel cannot start early, and a change of budget should not have to compile it.
    may_pay = occasion.is_whole_card and (occasion.backend != "hopper" or tiles * _FEWEST_SLICES <= sms)
    if not (occasion.is_named or may_pay):
        return []
    filling, fewest = sms // (tiles % sms or sms), 2 if occasion.is_named else 1
    return [(sms, max(splits, fewest)) for splits in (filling, filling // 2, filling // 4)]


def _grouped_split_k_variants(occasion: Occasion) -> Variants:
    return [(occasion.sms, max(math.isqrt(occasion.steps), 2))] if occasion.is_named else []


def _share_last_waves(tiles: int, steps: int, ctas: int, splits: int) -> Parts | None:
    """Pick the tiles for Stream-K. One full wave joins the partial one, so that no tile is longer than a share."""
    ctas = min(ctas, tiles * steps)
    return Parts(ctas, tiles - max(tiles // ctas - 1, 0) * ctas, 0) if steps > 1 and tiles % ctas else None


def _stream_k_variants(occasion: Occasion) -> Variants:
    """Every SM, a round count, and whole numbers of CTAs to a tile, with which no share spans two."""
    to_a_tile = (2, 3, 4, 6, 8, occasion.sms // occasion.tiles)
    return [*_on_every_sm_or_a_round_count(occasion), *[(occasion.tiles * each, 1) for each in to_a_tile]]


def _on_every_sm_or_a_round_count(occasion: Occasion) -> Variants:
    """Every SM, and a multiple of 16 CTAs, which makes more Stream-K columns."""
    return [(occasion.sms, 1), (occasion.sms // 16 * 16, 1)]


SCHEDULES = {
    "data_parallel": ScheduleDefinition(
        "", "the tiles of all groups are dealt round the CTAs", clusters=True, variants=_data_parallel_variants
    ),
    "split_k": ScheduleDefinition(
        "split-K cuts {tiles} into {splits} slices each",
        "split-K cuts the last wave's tiles into slices; a second kernel sums them",
        cuts="slices",
        clusters=True,
        divide=_slice_last_wave,
        variants=_split_k_variants,
        grouped_variants=_grouped_split_k_variants,
    ),
    "stream_k": ScheduleDefinition(
        "Stream-K shares {tiles} at {share:.1f} steps a CTA",
        "Stream-K shares out the K steps of the tiles across groups, if their number makes that pay",
        cuts="shares",
        clusters=True,
        divide=_share_last_waves,
        variants=_stream_k_variants,
        grouped_variants=_on_every_sm_or_a_round_count,
    ),
    "dynamic": ScheduleDefinition(
        "each CTA draws its next tile by ticket, so the SMs that other work leaves free share all the tiles",
        "each CTA draws its next tile by ticket, which evens out tiles of unequal cost",
        by_ticket=True,
    ),
}


def schedule_names() -> tuple[str, ...]:
    """The strings that `schedule=` takes."""
    return "auto", *SCHEDULES


def definition_of(schedule: object) -> ScheduleDefinition:
    """A schedule's entry. Whatever names none, such as `auto` or a grid, counts as data-parallel."""
    return SCHEDULES[schedule if isinstance(schedule, str) and schedule in SCHEDULES else "data_parallel"]
