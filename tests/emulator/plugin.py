"""`pytest -p tests.emulator.plugin` runs the tests that need a GPU, as they are written, on an emulated H100.

The device "cuda" then means the CPU. A test is skipped when it turns to what is not emulated.
"""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.emulator import _device
from torch_ep.testing import _processes, _ranks

_NOT_EMULATED = (
    *("CUDAGraph", "Event", "Stream", "_sleep", "graph", "stream"),
    *("max_memory_allocated", "mem_get_info", "memory_allocated", "memory_stats", "reset_peak_memory_stats"),
    "set_sync_debug_mode",
)
_run_threads = _ranks.run_threads


def pytest_addoption(parser):
    parser.addoption("--emulated-sms", type=int, default=132, help="the number of SMs; fewer are faster")
    parser.addoption("--emulated-seed", type=int, default=0, help="decides the order in which warps run")
    parser.addoption("--emulated-blackwell", action="store_true", help="compute capability 12.0 in place of 9.0")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("gpu")])
    items[:] = [item for item in items if item.get_closest_marker("gpu")]
    for item in items:
        item.own_markers[:] = [mark for mark in item.own_markers if mark.kwargs.get("reason") != "needs a CUDA GPU"]


def _on_cpu(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda" else value


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: _on_cpu(value) for key, value in (kwargs or {}).items()}
        if function is torch.Tensor.cuda:
            return args[0].clone()
        if function is torch.Tensor.to and any(_on_cpu(each) is not each for each in args):
            kwargs["copy"] = True
        return function(*map(_on_cpu, args), **kwargs)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, _on_cpu(device))


def _skip(what, *args, **kwargs):
    pytest.skip(f"{what} is not emulated")


def _threads(fn, world_size, args, how, device, timeout):
    if how == "streams":
        _skip("a stream for each rank")

    def run(*args):
        with _CudaIsCpu():
            return fn(*args)

    return _run_threads(run, world_size, args, how, "cpu", timeout)


@pytest.fixture(autouse=True)
def _emulated_gpu(pytestconfig):
    option = pytestconfig.option
    capability = _device.BLACKWELL if option.emulated_blackwell else _device.HOPPER
    cuda = vars(_device.torch_cuda(option.emulated_sms, capability))
    cuda |= {name: functools.partial(_skip, f"torch.cuda.{name}") for name in _NOT_EMULATED}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_device.emulated(option.emulated_sms, option.emulated_seed, capability))
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.object(torch, "Generator", _Generator))
        stack.enter_context(mock.patch.object(_ranks, "run_threads", _threads))
        stack.enter_context(mock.patch.object(_processes.Pool, "__init__", lambda *_: _skip("a process for each rank")))
        stack.enter_context(_CudaIsCpu())
        yield
