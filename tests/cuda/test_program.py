"""Binding and launching, with a driver that only takes notes."""

import enum
import functools
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from tests.cuda._plans import backward_plan, forward_plan, layer_of
from torch_ep.backends.cuda import run
from torch_ep.backends.cuda.plans.plan import size_class
from torch_ep.backends.cuda.topology import Topology

Status = enum.IntEnum("Status", ["SUCCESS", "INVALID_VALUE"], start=0)


@pytest.fixture
def driver(monkeypatch):
    notes = SimpleNamespace(compiled=[], loaded=set(), calls=[], failing=None)

    def call(name, *_):
        notes.calls.append(name)
        return (Status(name == notes.failing),)

    def kernel(source, name, _device):
        notes.loaded.add((source, name))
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
    kernels = ["backward", "finish", "forward", "forward_on_chip", "plan", "plan_few", "sort"]
    assert sorted(source.file for source in sources) == [f"{name}.cu" for name in kernels]
    _program(1, hidden=256)
    assert len(driver.compiled) == 2


@pytest.mark.parametrize("planner", [functools.partial(forward_plan, trained=False), forward_plan, backward_plan])
@pytest.mark.parametrize("intermediate", [64, 768])
@pytest.mark.parametrize("first", [1, 400, 32768])
def test_the_first_call_loads_the_kernels_of_every_size(driver, planner, intermediate, first):
    def loaded_after(tokens):
        run.Program(planner(Topology(), layer_of(4, 128, intermediate), tokens, 8), {}, 0)
        return set(driver.loaded)

    loaded = loaded_after(first)
    for tokens in 0, 1, 128, 400, 2048, 32768:
        assert loaded_after(tokens) == loaded, tokens
    assert len(driver.compiled) <= 1


@pytest.mark.parametrize("failing", ["map", "ep_sort", "ep_finish"])
def test_a_call_stops_at_the_first_refusal_of_the_driver(driver, failing):
    driver.failing = failing
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        _program(8)(0, defaultdict(int))
    assert driver.calls.index(failing) == len(driver.calls) - 1


def test_only_the_maps_whose_addresses_have_changed_are_pointed_again(driver):
    program = _program(8)

    def pointed(**addresses):
        driver.calls.clear()
        program(0, defaultdict(int, addresses))
        return driver.calls.count("map")

    (gemm,) = (launch for launch in program.plan.launches if launch.maps)
    scratch = torch.empty(0)
    program._empty = lambda *_: scratch
    assert [pointed(), pointed(), pointed(down=64), pointed(down=64), pointed()] == [len(gemm.maps), 0, 1, 0, 1]

    driver.failing = "map"
    with pytest.raises(RuntimeError):
        pointed(down=64)
    driver.failing = None
    assert pointed() == 1


@pytest.mark.parametrize(("bits", "classes"), [(2, [64, 96, 128]), (3, [64, 80, 96, 112, 128])])
def test_a_size_is_rounded_up_to_the_next_class(bits, classes):
    for size in range(64, 129):
        assert size_class(size, bits) == min(each for each in classes if each >= size)
