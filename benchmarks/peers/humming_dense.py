"""Humming as a peer of `tilewright bench four-bit --peers`: dense products with int4 or MXFP4 weights.

It needs only NVRTC:

    pip install --no-deps humming-kernels==0.1.22

It rewrites each weight into a layout of its own, which is not timed. It takes the configuration that its own heuristics
give, and compiles only the one for the case's rows.
"""

import functools
import importlib.metadata
import json

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from tilewright.commands.bench.cases import ProductCase
from tilewright.commands.bench.peers import PeerCall, Prepare
from tilewright.measure.stand_ins import StandIns

NAME, VERSION = "Humming", importlib.metadata.version("humming-kernels")

_KNOWN_FIELDS = {"m", "n", "k", "dtype", "b_dtype"}
_WEIGHT_CONFIGS = {
    "int4": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def contenders(case: object) -> dict[str, Prepare]:
    if not isinstance(case, ProductCase):
        return {}
    shape = case.workload.shape
    can_run = shape.b_dtype in _WEIGHT_CONFIGS and shape.fields().keys() <= _KNOWN_FIELDS
    return {NAME: _prepare} if can_run else {}


def _prepare(operands: StandIns) -> PeerCall:
    x, weight = operands.a, operands.b.mT
    (n, k), (values, scale) = weight.shape, weight
    with x.device:
        layer = HummingLayer(
            shape_n=n, shape_k=k, weight_config=dict(_WEIGHT_CONFIGS[weight.format]), torch_dtype=x.dtype
        )
    layer.weight.data = values.view(torch.int32).clone()
    layer.weight_scale.data = (scale.view(torch.float8_e8m0fnu) if weight.format == "mxfp4" else scale).clone()
    layer.transform()
    config = next(each for low, high, each in get_heuristics_config(layer.humming_config) if low < len(x) <= high)
    run = functools.partial(layer, x, tuning_config=json.dumps(config))
    return PeerCall(run, run)
