"""Loads and launches kernels through the CUDA driver, with as little work per launch as Python allows."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ep.backends.cuda._compile import Source, architecture, compile_cubin
from torch_ep.backends.cuda._source import C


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
    """Every argument is a ctypes value. The device's context must be current."""

    def __init__(self, source: Source, name: str, device: int) -> None:
        cu = driver()
        self.name = name
        cubin = compile_cubin(source, architecture(torch.cuda.get_device_capability(device)))
        self._function = check(cu.cuModuleGetFunction(check(cu.cuModuleLoadData(cubin)), name.encode()))
        attribute = cu.CUfunction_attribute
        static = check(cu.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function))
        limit = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        most = check(cu.cuDeviceGetAttribute(limit, check(cu.cuDeviceGet(device)))) - static
        check(cu.cuFuncSetAttribute(self._function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most))
        self._launch = cu.cuLaunchKernelEx

    def __call__(self, stream: int, blocks: int, threads: int, shared: int, *args: Any, cluster: int = 0) -> None:
        launch = self.bind(_launch_config(stream, blocks, threads, shared, cluster, False), args)
        check(launch.call())

    def bind(self, config: Any, args: tuple[Any, ...]) -> "Launch":
        pointers = (ctypes.c_void_p * len(args))(*map(ctypes.addressof, args))
        call = functools.partial(self._launch, config, self._function, ctypes.addressof(pointers), 0)
        return Launch(call, (pointers, args))


class Launch(NamedTuple):
    """A launch that can be repeated."""

    call: Callable[[], tuple[Any, ...]]  # returns the driver's status
    kept: Any  # the memory that it points into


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


def compiled_count() -> int:
    return len(_kernels)


@functools.cache
def _primary_context(device: int) -> Any:
    cu = driver()
    return check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(device))))


def make_current(device: int) -> None:
    """Torch binds a thread to its context lazily, and the driver's calls do not."""
    if not int(check(driver().cuCtxGetCurrent())):
        check(driver().cuCtxSetCurrent(_primary_context(device)))


_traces: list[list[tuple[str, Tensor]]] = []


@contextlib.contextmanager
def trace_sms() -> Iterator[list[tuple[str, Tensor]]]:
    """Yields a list that gets, for each launch, the kernel's name and a 1 for every SM that ran one of its blocks."""
    _traces.append([])
    try:
        yield _traces[-1]
    finally:
        _traces.pop()


def is_tracing() -> bool:
    return bool(_traces)


class Launcher:
    """One op's launches: a stream, the SMs that it may use, and the `Context` that every kernel takes first."""

    __slots__ = ("context", "device", "dtype", "launched", "may_chain", "sms", "stream")

    def __init__(self, device: torch.device, stream: int, sms: int, dtype: torch.dtype, context: Any) -> None:
        self.device, self.stream, self.sms, self.dtype, self.context = device, stream, sms, dtype, context
        self.launched: list[Launch] = []
        self.may_chain = False

    def run(self, kernel: Kernel, blocks: int, threads: int, shared: int, *args: Any, cluster: int = 0) -> None:
        context = self.context
        if _traces:
            sms = torch.cuda.get_device_properties(self.device).multi_processor_count
            trace = torch.zeros(sms, dtype=torch.int32, device=self.device)
            _traces[-1].append((kernel.name, trace))
            context.sm_trace = trace.data_ptr()
        chains = kernel.name in _CHAINED
        config = _launch_config(self.stream, blocks, threads, shared, cluster, chains and self.may_chain)
        self.launched.append(launch := kernel.bind(config, (context, *args)))
        check(launch.call())
        self.may_chain = chains and kernel.name != "ep_barrier"
        if context.fresh:
            self.context = C.Context.from_buffer_copy(context)
            self.context.fresh = 0

    def spread(self, name: str, blocks: int, params: Any, shared: int = 0, threads: int = C.kRoutingThreads) -> None:
        """Runs a small kernel on up to `blocks` SMs."""
        blocks = max(1, min(blocks, self.sms))
        self.run(_small_kernel(name, self.dtype, self.device.index), blocks, threads, shared, params)


# Each small kernel's file.
SMALL_KERNELS = {
    "barrier": "barrier.cu",
    "publish": "publish.cu",
    "quantize": "quantize.cu",
    "histogram": "sort.cu",
    "sort": "sort.cu",
    "plan": "plan.cu",
    "invert": "dispatch.cu",
    "dispatch": "dispatch.cu",
    "fetch": "dispatch.cu",
    "combine": "combine.cu",
    "finish": "finish.cu",
}


# These wait for the kernel before, so their launch may overlap it. (`publish` and `quantize` wait last, so they must
# not follow one of them whose results they need.) Nothing is launched early behind a barrier: it would hold SMs for
# as long as a peer is late.
_CHAINED = {f"ep_{name}" for name in ("histogram", "sort", "publish", "quantize", "barrier", "plan", "fetch", "finish")}
_CHAINED |= {f"ep_{name}" for name in ("dispatch", "forward", "forward_fp8", "forward_fp4", "backward")}


@functools.cache
def _small_kernel(name: str, dtype: torch.dtype, device: int) -> Kernel:
    return kernel(Source.of(SMALL_KERNELS[name], dtype), f"ep_{name}", device)


def load_small_kernels(device: int) -> None:
    for name in SMALL_KERNELS:
        for dtype in (torch.bfloat16, torch.float16):
            _small_kernel(name, dtype, device)
