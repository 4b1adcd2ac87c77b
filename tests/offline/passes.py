"""The launches of kernels that need no plan, described without a GPU."""

from unittest import mock

import torch
from targets import BF16

from offline.inspection import defects_of_launch
from tilewright.lowering.launcher import Launcher
from tilewright.planning.devices import CATALOG
from tilewright.runtime import direct


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(card, case, *arguments, sms=16):
    with mock.patch.object(direct, "launch") as launch:
        case(Launcher(CATALOG[card], sms), *arguments)
    return [direct.describe(*call.args[:4], CATALOG[card], **call.kwargs) for call in launch.call_args_list]


def defects(card, case):
    return [defect for launch in launches(card, case) for defect in defects_of_launch(launch, CATALOG[card])]
