"""Tolerating a small spill among a kernel's defects."""

import re


def beyond_spills(defects, most_bytes):
    """The defects other than spills of at most `most_bytes`."""
    spills = [re.fullmatch(r"\w+: spills (\d+) bytes", defect) for defect in defects]
    return [defect for defect, spill in zip(defects, spills, strict=True) if not spill or int(spill[1]) > most_bytes]
