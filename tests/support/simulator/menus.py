"""Every kernel that the planner may choose, as plans to pin."""

import dataclasses

from tilewright.planning import hopper, portable

_FAMILIES = {"hopper": hopper, "triton": portable}


def menu(backend, problem, device):
    return list(dict.fromkeys(_FAMILIES[backend].configs(problem, device, False)))


def with_config(plan, config, **schedule):
    choices = {name: getattr(config, name) for name in ("backend", "tile", "warps", "stages", "swapped", "repack")}
    return dataclasses.replace(plan, **choices, **{"multicast": None, **schedule})


def config_name(config):
    return "-".join(
        [config.backend, str(config.tile), *["swapped"] * config.swapped, *["repacked"] * bool(config.repack)]
    )
