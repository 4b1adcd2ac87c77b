"""Every kernel that the planner may choose, as plans to pin."""

import dataclasses

from tilewright.planning import hopper, portable

_FAMILIES = {"hopper": hopper, "triton": portable}


def menu(backend, problem, device):
    return list(dict.fromkeys(_FAMILIES[backend].shapes(problem, device, False)))


def with_shape(plan, shape, **schedule):
    choices = {name: getattr(shape, name) for name in ("backend", "tile", "warps", "stages", "swapped", "repack")}
    return dataclasses.replace(plan, **choices, **{"multicast": None, **schedule})


def shape_name(shape):
    return "-".join([shape.backend, str(shape.tile), *["swapped"] * shape.swapped, *["repacked"] * bool(shape.repack)])
