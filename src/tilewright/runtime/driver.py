"""Questions and settings of the CUDA driver that torch does not offer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned. Raises if the call failed."""
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


def ensure_context(index: int) -> None:
    """Give this thread a context. The driver, unlike the runtime that torch uses, does not give a new thread one."""
    if not int(check(driver.cuCtxGetCurrent())):
        check(driver.cuCtxSetCurrent(check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))))


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate device memory while a graph is being captured."""
    before = check(driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        check(driver.cuThreadExchangeStreamCaptureMode(before))


def sms_in_clusters(index: int, size: int, shared_bytes: int) -> int:
    """How many SMs of a whole Hopper card clusters of `size` CTAs can fill, with one CTA on each."""
    check(driver.cuCtxPushCurrent(check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))))
    try:
        function = check(driver.cuModuleGetFunction(check(driver.cuModuleLoadData(_EMPTY_KERNEL)), b"empty"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        config = launch_config(size, 32, shared_bytes, cluster=size)
        return size * check(driver.cuOccupancyMaxActiveClusters(function, config))
    finally:
        check(driver.cuCtxPopCurrent())


def launch_config(ctas: int, threads: int, shared_bytes: int, cluster: int = 1, dependent: bool = False) -> Any:
    """A one-dimensional launch. A `dependent` one may start before the kernel ahead of it has ended (PDL)."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = ctas, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    attributes = []
    if dependent:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    if cluster > 1:
        clustered = driver.CUlaunchAttribute()
        clustered.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        clustered.value.clusterDim.x, clustered.value.clusterDim.y, clustered.value.clusterDim.z = cluster, 1, 1
        attributes.append(clustered)
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config
