"""The kernels that run on any GPU fit the shared memory of sm_120, which has less than half of Hopper's."""

import itertools

import pytest
import torch

from tests.contract import _kit
from tests.contract._setups import Runner, over, phases
from torch_ep.backends.cuda import backend, grouped
from torch_ep.backends.cuda.plans import copies
from torch_ep.backends.cuda.plans.builder import Builder, Setting
from torch_ep.backends.cuda.plans.steps import Direct
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import Topology
from torch_ep.backends.rails._plans import Rail
from torch_ep.meta._checks import MAX_EXPERTS

HOPPER, SM_120 = 227 * 1024, 99 * 1024  # the most bytes for one block
STATIC = 1024  # more than a kernel with dynamic shared memory declares beside it
PLANNERS = copies.count, copies.dispatch, copies.combine, copies.combine_backward, copies.dispatch_backward


def most_asked_for(shared_bytes):
    """By any launch of an op that moves rows, from the smallest group to the largest."""
    most = 0
    for (ranks, domains), experts, tokens, planner in itertools.product(
        [(1, 1), (8, 1), (1024, 1), (8, 128), (1, 1024)], [1024, MAX_EXPERTS], [1, 4096], PLANNERS
    ):
        sizes = {"local_experts": experts // (ranks * domains), "top_k": 8, "hidden": 7168, "max_tokens": tokens}
        topology = Topology(ranks=ranks, domains=domains, **sizes)
        builder = Builder(Setting(topology, C.kDispatch, torch.bfloat16, 170, shared_bytes))
        shapes = copies.Shapes(most_tokens=tokens, most_rows=8 * tokens, row_bytes=2 * 7168, weight_bytes=4)
        planner((Rail if domains > 1 else Direct)(builder), shapes)
        most = max(most, *(launch.shared for launch in builder.plan().launches))
    return most


def test_every_launch_fits():
    assert most_asked_for(SM_120) + STATIC <= SM_120 < most_asked_for(HOPPER)
    assert max(grouped.P.kSmallShared, grouped.P.kLargeShared) <= SM_120


@pytest.fixture
def on(request, ranks):
    return Runner(request.param, ranks)


@over(phases(2))
def test_rows_move_the_same_through_less_of_it(on, monkeypatch):
    problem = _kit.make(on, hidden=7176, inner=8)  # A row takes several turns in a warp's share, and a short last one.
    usual = _kit.verify(on, problem, path="routed")
    monkeypatch.setattr(backend, "most_shared_bytes", lambda _: SM_120)
    for got, wanted in zip(_kit.verify(on, problem, path="routed"), usual, strict=True):
        _kit.assert_same_bits(got, wanted, "with less shared memory")
