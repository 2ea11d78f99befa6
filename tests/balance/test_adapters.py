"""Calls with adapters in which ranks borrow experts, against float64 and against the same calls without."""

from dataclasses import replace

import pytest
import torch

import torch_ep
from tests.adapters import _layers
from tests.balance.test_loans import cheap, compare, skewed  # noqa: F401 (a fixture)
from tests.contract._kit import assert_same_bits, caught, to_cpu
from tests.contract._setups import over, phases
from tests.cuda._plans import launches_by


@pytest.mark.parametrize("case", ["plain", "gate_up_alone", "down_alone", "fp8", "mxfp4"])
@over(phases(4) + [replace(each, domain=2) for each in phases(4)])
def test_a_borrowed_expert_brings_its_adapters_and_returns_their_gradients(on, case):
    layer = _layers.make(on, case, experts=16, top_k=4)
    layer = replace(layer, problem=skewed(layer.problem))

    def take_step(group, tensors, **options):
        return _layers.step(group, layer.local(group.rank, on.device), **options)

    _layers.check(on, layer, compare(on, [layer.problem], take_step)[0])


def _trained(rank, setup, layer, room):
    tensors = layer.local(rank, setup.device)
    with setup.group(layer.problem, intermediate=room * layer.problem.down.shape[2]) as group:
        kept, recomputed = (to_cpu(_layers.step(group, tensors, (), saved_rows=rows)) for rows in (10**4, 0))
        group.check()
        lacks_room = {each.params["lacks_room"] for each in launches_by(group, "balance") if each.params["backward"]}
        assert_same_bits(kept, recomputed)
        return kept, lacks_room, int(group.computed_rows), int(group.expert_load.sum())


@pytest.mark.parametrize("room", [1, 2], ids=["lacks_room", "has_room"])
@over(phases(4))
def test_trained_matrices_beside_adapters(on, room):
    """A backward with no room for all gradients does without the forward's loans, and without the rows that it kept."""
    layer = _layers.make(on, experts=16, top_k=4, biases=True)
    layer = replace(layer, problem=skewed(layer.problem))
    results, lacks_room, rows, own_rows = zip(*on(_trained, layer, room), strict=True)
    assert lacks_room == ({room == 1},) * on.size and max(rows) < 0.9 * max(own_rows)
    _layers.check(on, layer, results, [()] * on.size)


def _one_rank_lacks_an_adapter(rank, setup, layer):
    tensors = layer.local(rank, setup.device)
    fewer = {key: value for key, value in tensors.items() if key not in ("down_a", "down_b")}
    with setup.group(layer.problem, intermediate=layer.problem.down.shape[2]) as group:
        with torch.no_grad():
            error = caught(group, lambda: _layers.forward(group, fewer if rank == 1 else tensors))
        group.reset()
        return error, to_cpu(_layers.step(group, tensors))


@over(phases(4))
def test_ranks_whose_adapters_differ_get_an_error(on):
    layer = _layers.make(on, experts=16, top_k=4)
    layer = replace(layer, problem=skewed(layer.problem))
    errors, results = zip(*on(_one_rank_lacks_an_adapter, layer), strict=True)
    assert all(isinstance(error, torch_ep.OutOfStepError) for error in errors), errors
    _layers.check(on, layer, results)
