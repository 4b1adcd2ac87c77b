"""Every kernel that the planner may choose, as plans to pin."""

import dataclasses

from tilewright.planning import hopper, portable

_FAMILIES = {"hopper": hopper, "triton": portable}


def menu(backend, problem, device):
    return list(dict.fromkeys(_FAMILIES[backend].configs(problem, device, False)))


def with_config(plan, config, **schedule):
    return dataclasses.replace(plan, **config.choices, **{"multicast": None, **schedule})


def config_name(config):
    marks = {"swapped": config.swapped, "ping_pong": config.ping_pong, "repacked": config.repack}
    return "-".join([config.backend, str(config.tile), *(mark for mark, is_set in marks.items() if is_set)])
