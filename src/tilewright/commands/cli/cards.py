"""`--device`: the card that a command plans for."""

from __future__ import annotations

import sys

import torch

from tilewright.commands.cli.arguments import CommandError
from tilewright.ops import requests
from tilewright.runtime.devices import device_of
from tilewright.spec.problem import Device

DEFAULT_CARD = "h100"


def card_named(device: str | None, say_if_assumed: bool = True) -> Device:
    """By default this machine's GPU."""
    assumed = "cuda" if torch.cuda.is_available() else DEFAULT_CARD
    try:
        place = requests.place_of(assumed if device is None else device, torch.empty(0))
    except ValueError as error:
        raise CommandError(str(error)) from None
    if say_if_assumed:
        say_if_card_is_assumed(device)
    return place if isinstance(place, Device) else device_of(place)


def say_if_card_is_assumed(device: str | None) -> None:
    if device is None and not torch.cuda.is_available():
        print(f"No GPU found, so this is the plan for --device {DEFAULT_CARD}.", file=sys.stderr)
