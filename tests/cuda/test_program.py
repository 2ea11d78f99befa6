"""Binding and launching, with a driver that only takes notes."""

import enum
import functools
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from tests.cuda._plans import forward_plan, layer_of
from torch_ep.backends.cuda import run
from torch_ep.backends.cuda.topology import Topology

Status = enum.IntEnum("Status", ["SUCCESS", "INVALID_VALUE"], start=0)


@pytest.fixture
def driver(monkeypatch):
    notes = SimpleNamespace(compiled=[], calls=[], failing=None)

    def call(name, *_):
        notes.calls.append(name)
        return (Status(name == notes.failing),)

    def kernel(_source, name, _device):
        return SimpleNamespace(launcher=lambda *_: functools.partial(call, name))

    monkeypatch.setattr(run.driver, "kernel", kernel)
    monkeypatch.setattr(run.driver, "make_current", lambda device: None)
    monkeypatch.setattr(run.tensor_maps, "encode", lambda *_: functools.partial(call, "map"))
    monkeypatch.setattr(run.compat, "allocator", lambda: lambda sizes, _, dtype: torch.empty(sizes, dtype=dtype))
    monkeypatch.setattr(run, "compile_together", notes.compiled.append)
    run._compile_once.cache_clear()
    yield notes
    run._compile_once.cache_clear()


def _program(tokens, hidden=128):
    return run.Program(forward_plan(Topology(), layer_of(4, hidden, 64), tokens, 2), {}, 0)


def test_plans_for_other_sizes_do_not_look_for_their_kernels_again(driver):
    for tokens in 1, 40, 8192:
        _program(tokens)
    (sources,) = driver.compiled
    assert [source.file for source in sources] == ["sort.cu", "plan.cu", "forward.cu", "finish.cu", "backward.cu"]
    _program(1, hidden=256)
    assert len(driver.compiled) == 2


@pytest.mark.parametrize("failing", ["map", "ep_sort", "ep_finish"])
def test_a_call_stops_at_the_first_refusal_of_the_driver(driver, failing):
    driver.failing = failing
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        _program(8)(0, defaultdict(int))
    assert driver.calls.index(failing) == len(driver.calls) - 1
