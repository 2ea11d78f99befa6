"""The emulated GPU's global memory: the tensors whose addresses the host has taken, for as long as they live."""

import ctypes
import threading
import weakref

import torch

from torch_ep.backends.cuda import run

_GAP = 256  # bytes after each buffer of a plan's scratch, in which an overrun ends
_M_PERTURB = -6  # With this option glibc fills what it allocates with the complement of the value's low byte.

_storages = weakref.WeakValueDictionary()
_running = threading.local()
_data_ptr, _place_buffers, _call = torch.Tensor.data_ptr, run._place_buffers, run.Program.__call__


def data_ptr(tensor):
    if address := _data_ptr(tensor):
        storage = tensor.untyped_storage()
        _storages[id(storage)] = storage
    return address


def place_buffers(plan):
    return _place_buffers(plan._replace(buffers={name: size + _GAP for name, size in plan.buffers.items()}))


def call_program(program, stream, arguments, *rest):
    outer, _running.call = getattr(_running, "call", None), (program.plan, arguments)
    try:
        return _call(program, stream, arguments, *rest)
    finally:
        _running.call = outer


def allocations():
    """The storages, to hold during a launch, and each allocation's address and size. A plan's buffer counts as one."""
    storages = [storage for reference in _storages.valuerefs() if (storage := reference()) is not None]
    ranges = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
    if call := getattr(_running, "call", None):
        plan, arguments = call
        ranges = [each for each in ranges if each[0] != arguments["scratch"]]
        for name, address in place_buffers(plan)[0].items():
            ranges.append(tuple(run._expand(each, arguments)["one"] for each in (address, plan.buffers[name])))
    merged = []  # Storages overlap if one was made from another's memory.
    for address, size in sorted(ranges):
        if merged and address < merged[-2] + merged[-1]:
            merged[-1] = max(merged[-1], address + size - merged[-2])
        else:
            merged += address, size
    return storages, (ctypes.c_uint64 * len(merged))(*merged)


def poison_new_memory(poison):
    """Whether all that the process allocates, and so each workspace and output, starts as NaN."""
    ctypes.CDLL(None).mallopt(_M_PERTURB, 0x100 * poison)


def empty(sizes, strides, dtype):
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")
