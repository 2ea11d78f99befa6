"""Loads and launches kernels through the CUDA driver."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_ep.backends.cuda.runtime.compile import Source, architecture, compile_cubin

Launcher = Callable[[], tuple[Any, ...]]  # returns the driver's status, for `check`


@functools.cache
def driver() -> Any:
    from cuda.bindings import driver

    return driver


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0]:
        raise RuntimeError(f"a CUDA driver call failed: {result[0].name}")
    return result[-1]


class Kernel:
    """The device's context must be current, to load it and to launch it."""

    def __init__(self, source: Source, name: str, device: int) -> None:
        cu = driver()
        cubin = compile_cubin(source, architecture(torch.cuda.get_device_capability(device)))
        self._function = check(cu.cuModuleGetFunction(check(cu.cuModuleLoadData(cubin)), name.encode()))
        attribute = cu.CUfunction_attribute
        most = most_shared_bytes(device) - check(
            cu.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function)
        )
        check(cu.cuFuncSetAttribute(self._function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most))

    def __call__(self, stream: int, blocks: int, threads: int, shared: int, *args: Any, cluster: int = 0) -> None:
        """Every argument is a ctypes value."""
        pointers = (ctypes.c_void_p * len(args))(*map(ctypes.addressof, args))
        check(self.launcher(stream, blocks, threads, shared, cluster, False, ctypes.addressof(pointers))())

    def launcher(
        self, stream: int, blocks: int, threads: int, shared: int, cluster: int, early: bool, pointers: int
    ) -> Launcher:
        """`pointers` is the address of the arguments' addresses. An `early` launch may overlap the kernel before."""
        config = _launch_config(stream, blocks, threads, shared, cluster, early)
        return functools.partial(driver().cuLaunchKernelEx, config, self._function, pointers, 0)


def most_shared_bytes(device: int) -> int:
    """That one block can have."""
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


@functools.lru_cache(maxsize=4096)
def _launch_config(stream: int, blocks: int, threads: int, shared: int, cluster: int, early: bool) -> Any:
    cu = driver()
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, cu.CUstream(stream)
    attributes = []
    if cluster:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    if early:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


_kernels: dict[tuple[Source, str, int], Kernel] = {}
_loading = threading.Lock()


def kernel(source: Source, name: str, device: int) -> Kernel:
    """Compiled and loaded on first use. Loading blocks the host until the running kernels end."""
    key = source, name, device
    if key not in _kernels:
        with _loading:
            if key not in _kernels:
                with torch.cuda.device(device):
                    make_current(device)
                    _kernels[key] = Kernel(*key)
    return _kernels[key]


def is_loaded(source: Source, name: str, device: int) -> bool:
    return (source, name, device) in _kernels


def compiled_count() -> int:
    return len(_kernels)


@functools.cache
def _primary_context(device: int) -> Any:
    cu = driver()
    return check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(device))))


def make_current(device: int) -> None:
    """Torch binds a thread to its context lazily, and the driver's calls do not."""
    failed, context = driver().cuCtxGetCurrent()
    if failed or not int(context):
        check(driver().cuCtxSetCurrent(_primary_context(device)))
