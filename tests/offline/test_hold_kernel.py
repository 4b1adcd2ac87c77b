"""The benchmarks' kernel that holds SMs leaves no room beside it, and cannot run for ever."""

import re

import pytest
import torch

from tilewright.commands.bench.budget import launch_of
from tilewright.planning.devices import CATALOG

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from offline.inspection import defects_of_launch
from tilewright.runtime import direct
from tilewright.runtime.compiler import compile_variant, variant_of


def compiled_holder(card):
    device = CATALOG[card]
    words = [torch.empty(count, dtype=torch.int64, device="meta") for count in (16, 16, 1)]
    launch = direct.describe(*launch_of(*words, 1000, device), device)
    compiled = compile_variant(variant_of(launch, device))
    return defects_of_launch(launch, device), launch.ctas, compiled.metadata.shared, compiled.asm["ptx"]


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_each_cta_takes_a_whole_sm_and_sleeps_until_released_or_late(in_compiler_process, card):
    defects, ctas, shared_bytes, ptx = in_compiler_process(f"{__name__}:compiled_holder", card)
    # An SM has 1 KiB more, which the system takes for each CTA.
    assert (defects, ctas, shared_bytes) == ([], 16, CATALOG[card].shared_bytes)
    loop = re.search(r"^(\$L__BB\w+):.*\bbra(?:\.uni)?\s+\1;", ptx, re.DOTALL | re.MULTILINE)[0]
    assert all(instruction in loop for instruction in ("%globaltimer", "ld.volatile.global", "nanosleep"))
