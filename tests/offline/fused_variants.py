"""Compile a fused collective. This runs in a process where Triton compiles, and does not interpret."""

from fused_launches import H100, cut_with, launch_of

from offline.inspection import defects_of_launch
from tilewright.lowering.recorder import Recorder
from tilewright.runtime.compiler import compile_variant, variant_of


def defects_and_ptx(exchange, tile, options, traced=False):
    launch = launch_of(exchange, cut_with(tile, exchange), **options)
    if traced:
        launch = Recorder().instrument(launch, H100)
    return defects_of_launch(launch, H100), compile_variant(variant_of(launch, H100)).asm["ptx"]


def defects(exchange, tile, options):
    return defects_and_ptx(exchange, tile, options)[0]
