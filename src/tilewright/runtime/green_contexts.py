"""CUDA's green contexts: streams whose kernels the hardware confines to some of the SMs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.runtime.devices import has_cuda_bindings

_FIRST_DRIVER = 12050  # 12.4 has the contexts, but cannot make streams for them


class Granule(NamedTuple):
    """SMs that the driver hands out only together."""

    sms: int
    resource: Any


@functools.cache
def obstacle() -> str | None:
    """Why this machine has no green contexts; None if it has."""
    if torch.version.hip or not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    if not has_cuda_bindings() or not hasattr(_driver(), "cuGreenCtxStreamCreate"):
        return "the cuda-bindings package is missing or too old; install the one that matches torch's CUDA"
    version = _checked(_driver().cuDriverGetVersion())[0]
    if version < _FIRST_DRIVER:
        return f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}; install one for 12.5 or later"
    return None


def context_query() -> Callable[[int], tuple[Any, Any]] | None:
    """The driver's own function from a stream to a status and its green context, which is 0 if it has none."""
    return None if obstacle() else _driver().cuStreamGetGreenCtx


def sms_of(context: Any) -> int:
    return _resource(context).sm.smCount


def resource_of(stream: int) -> Any:
    """The driver's own record of the SMs of a green context's stream."""
    return _resource(_checked(_driver().cuStreamGetGreenCtx(stream))[0])


@functools.cache
def granules(index: int) -> tuple[Granule, ...]:
    """The card's SMs in the smallest groups that can still run clusters, then those that are left over."""
    driver = _driver()
    (whole,) = _checked(driver.cuDeviceGetDevResource(_device(index), _sm_resource()))
    groups, count, rest = _checked(driver.cuDevSmResourceSplitByCount(whole.sm.smCount, whole, 0, 1))
    return tuple(Granule(each.sm.smCount, each) for each in (*groups[:count], rest) if each.sm.smCount)


def create_stream(index: int, chosen: Sequence[Granule]) -> int:
    """A stream of a new green context. Neither is ever destroyed."""
    driver = _driver()
    (description,) = _checked(driver.cuDevResourceGenerateDesc([each.resource for each in chosen], len(chosen)))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    (context,) = _checked(driver.cuGreenCtxCreate(description, _device(index), flags))
    return int(_checked(driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))[0])


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _device(index: int) -> Any:
    return _checked(_driver().cuDeviceGet(index))[0]


def _resource(context: Any) -> Any:
    return _checked(_driver().cuGreenCtxGetDevResource(context, _sm_resource()))[0]


def _sm_resource() -> Any:
    return _driver().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"the CUDA driver refused a green context with {result[0].name}; use sms= or tw.sm_budget")
    return result[1:]
