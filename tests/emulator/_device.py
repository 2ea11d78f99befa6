"""Puts the emulated GPU under the product's host code, in place of the CUDA driver and of `torch.cuda`."""

import contextlib
import ctypes
import functools
import itertools
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from tests.emulator import _build, _memory
from torch_ep._compat import cuda as compat
from torch_ep.backends import collective, cuda
from torch_ep.backends.cuda import run
from torch_ep.backends.cuda.runtime import driver, tensor_maps
from torch_ep.ops import _groups
from torch_ep.ops._entry import Entry

HOPPER, BLACKWELL = (9, 0), (12, 0)
_MOST_SHARED = {HOPPER: 227 * 1024, BLACKWELL: 99 * 1024}  # bytes for a block; its SM has 1024 more
_SUCCESS = (0,)


class KernelError(Exception):
    """A kernel did what a GPU does not allow, or can never end."""


class _Kernel:
    def __init__(self, gpu, source, name, _device):
        self._gpu, self._name = gpu, name
        self._machine, self._library = _build.libraries(source)
        self._entry = getattr(self._library, f"run_{name}")

    __call__ = driver.Kernel.__call__

    def launcher(self, _stream, blocks, threads, shared, cluster, _early, pointers):
        return functools.partial(self._launch, pointers, blocks, threads, shared, cluster or 1)

    def _launch(self, pointers, blocks, threads, shared, cluster):
        gpu = self._gpu
        fits = cluster <= min(gpu.resident, 8) and 0 < threads <= 1024 and shared <= gpu.shared
        if not (fits and blocks > 0 and blocks % cluster == 0):
            raise KernelError(f"{self._name} cannot launch with {blocks=}, {threads=}, {shared=} and {cluster=}")
        seed = hash((gpu.seed, next(gpu.count))) % 2**64
        gpu.launched.append(self._name)
        _alive, ranges = _memory.allocations()
        addresses = ctypes.cast(self._entry, ctypes.c_void_p).value, pointers, ctypes.addressof(ranges)
        sizes = len(ranges) // 2, blocks, threads, shared, gpu.shared, cluster, gpu.resident
        request = (ctypes.c_uint64 * 12)(*addresses, *sizes, seed, gpu.seconds)  # a `Request` of `machine/machine.h`
        if report := self._machine.emu_launch(request):
            raise KernelError(f"{self._name}: {_build.with_lines(report.decode(), self._library)}")
        return _SUCCESS


def _encode(target, shape):
    """With the limits of `cuTensorMapEncodeTiled`."""
    sizes, strides = (shape.width // 2, shape.lines, shape.matrices), (shape.line_stride, shape.matrix_stride)
    widths = (32, 64, 128) if shape.swizzled else range(16, 513, 16)
    if not (
        all(0 < size <= 2**32 for size in sizes)
        and all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides)
        and shape.box_width in widths
        and 0 < shape.box_lines <= 256
        and target % 64 == 0
    ):
        raise KernelError(f"a tensor map at {target:#x} cannot have {shape}")
    words = (ctypes.c_int64 * 9).from_address(target)
    words[1:] = shape[:8]

    def point(address):
        if not address or address % 16:
            raise KernelError(f"a tensor map of {shape} cannot point at {address:#x}")
        words[0] = address
        return _SUCCESS

    return point


def torch_cuda(sms, capability):
    """What the host code needs of `torch.cuda`."""
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None, query=lambda: True, wait_stream=lambda _: None)
    properties = SimpleNamespace(
        multi_processor_count=sms,
        shared_memory_per_block_optin=_MOST_SHARED[capability],
        shared_memory_per_multiprocessor=_MOST_SHARED[capability] + 1024,
    )
    return SimpleNamespace(
        Stream=lambda device: stream,  # Kernels run as they are launched, so a second one has nothing to wait for.
        current_device=lambda: None,  # the index of the CPU
        current_stream=lambda device=None: stream,
        device=contextlib.nullcontext,
        get_device_capability=lambda device=None: capability,
        get_device_properties=lambda device=None: properties,
        is_current_stream_capturing=lambda: False,
        stream=contextlib.nullcontext,
        synchronize=lambda device=None: None,
    )


class _Torch:
    """`torch`, as the host code sees it. Torch's own modules go on seeing the machine as it is."""

    def __init__(self, cuda):
        self.cuda = cuda

    def __getattr__(self, name):
        return getattr(torch, name)

    def zeros(self, *sizes, pin_memory=False, device=None, **options):
        return torch.zeros(*sizes, device="cpu", **options)


@torch.inference_mode(False)
def _groupless(device):
    entry = Entry("", device)
    entry.serve(None, cuda.alone(device), collective.alone(), None)
    return entry


@contextlib.contextmanager
def emulated(sms=4, seed=0, capability=HOPPER, resident=8, seconds=600):
    """In the block, the kernels serve CPU tensors, in all threads. Groups that are made in it end with it.

    `seed` decides the order in which warps run and copies land. On `BLACKWELL` the portable kernels serve `mega_moe`.
    At most `resident` of the SMs hold a block at a time, and a launch that takes more than `seconds` fails.
    Yields a list that gets the name of each kernel that is launched.
    """
    gpu = SimpleNamespace(sms=sms, shared=_MOST_SHARED[capability], seed=seed, count=itertools.count(), launched=[])
    gpu.resident, gpu.seconds = min(resident, sms), seconds
    host_torch = _Torch(torch_cuda(sms, capability))
    patches = [
        *(
            (module, "torch", host_torch)
            for name, module in list(sys.modules.items())
            if name.startswith(("torch_ep.backends.cuda", "torch_ep.backends.rails")) and hasattr(module, "torch")
        ),
        (driver, "Kernel", functools.partial(_Kernel, gpu)),
        (driver, "_kernels", {}),
        (driver, "driver", lambda: SimpleNamespace(cuCtxGetCurrent=lambda: (0, 1))),
        (tensor_maps, "encode", _encode),
        (compat, "allocator", lambda: _memory.empty),
        (torch.Tensor, "data_ptr", _memory.data_ptr),
        (run, "_place_buffers", _memory.place_buffers),
        (run.Program, "__call__", _memory.call_program),
        (compat, "device_getter", lambda: host_torch.cuda.current_device),
        (compat, "raw_stream_getter", lambda: lambda index: 0),
        (cuda, "unavailable", lambda config, device: None),
        # Nothing is built ahead of its use.
        (cuda, "prepare", lambda config, device: None),
        (run, "compile_together", lambda sources: None),
        (run, "_load_ahead", lambda plan, device: None),
        (_groups, "_groupless", _groupless),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(setattr, _groups.current, "scope", _groups.current.scope)
        _groups.current.scope = stack.enter_context(contextlib.closing(_groups.Scope()))
        _memory.poison_new_memory(True)
        stack.callback(_memory.poison_new_memory, False)
        yield gpu.launched
