"""A peer's token crosses to a rank once, however many of its slots go there."""

import pytest
import torch

from tests.contract import _kit
from tests.contract._setups import Setup, over, phases, streams
from tests.emulator import Emulated
from tests.quantized import _layers as quantized
from torch_ep.backends import cuda
from torch_ep.backends._formats import fp8_row_bytes

EXPERTS, TOP_K = 16, 4


def distinct(problem, experts=EXPERTS):
    """No token picks an expert twice."""
    generator = torch.Generator().manual_seed(1)
    return problem.routed([torch.rand(len(ids), experts, generator=generator).topk(TOP_K)[1] for ids in problem.ids])


def crossings(problem):
    """How many tokens, and how many rows, go to another rank than their own."""
    ranks, tokens, rows = len(problem.ids), 0, 0
    for sender, ids in enumerate(problem.ids):
        for receiver in set(range(ranks)) - {sender}:
            there = ids // (EXPERTS // ranks) == receiver
            tokens, rows = tokens + int(there.any(1).sum()), rows + int(there.sum())
    return tokens, rows


@over([*phases(2, 4), Emulated.of(4)])
def test_a_token_and_its_gradient_cross_once(on):
    problem = distinct(_kit.make(on))
    with cuda.trace_sms() as trace:
        _kit.verify(on, problem)
    tokens, rows = crossings(problem)
    assert rows > 1.3 * tokens
    assert (trace.crossed("forward"), trace.crossed("backward")) == (tokens * 2 * 128, 2 * tokens * 2 * 128)


@over([*phases(2), Emulated.of(2)])
@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_beside_quantised_experts(on, kind):
    problem = distinct(quantized.make(on, kind, experts=EXPERTS, top_k=TOP_K))
    with cuda.trace_sms() as trace:
        results = on(quantized.run, problem, kind, False, False)
    for rank, result in enumerate(results):
        tensors = problem.local(rank, on.device) | {
            key: getattr(problem, key).to(on.device) for key in ("gate_up", "down")
        }
        with Setup("cuda", "phases", 1, on.device).group(problem) as alone:
            assert torch.equal(result["y"], _kit.forward(alone, quantized.quantized(tensors, kind)).cpu())
    hidden = problem.down.shape[1]
    kernel, row_bytes = ("forward_fp8", fp8_row_bytes(hidden)) if kind == "fp8" else ("forward_fp4", 2 * hidden)
    assert trace.crossed(kernel) == crossings(problem)[0] * row_bytes


@over([*phases(4), Emulated.of(4)])
def test_with_no_room_left_for_copies_the_rest_cross_again(on):
    problem = distinct(_kit.make(on, [40] * 4), experts=EXPERTS // 4)  # All slots go to rank 0.
    with cuda.trace_sms() as trace:
        _kit.verify(on, problem)
    (tokens, rows), room = crossings(problem), TOP_K // 2 * 40
    assert tokens > room
    assert trace.crossed("forward") == (rows - room * (TOP_K - 1)) * 2 * 128


def _frozen_steps(rank, setup, problem):
    tensors, frozen = problem.local(rank, setup.device), ("gate_up", "down")
    with setup.group(problem) as group:
        return [_kit.to_cpu(_kit.step(group, tensors, frozen, saved_rows=rows)) for rows in (0, 100, 1000)]


@over([*phases(2), *streams(4), Emulated.of(2)])
def test_a_repeat_that_recomputes_after_a_first_row_that_was_saved(on):
    """With frozen experts, the backward pulls a token only for rows whose pre-activations were not kept."""
    for none_saved, *others in on(_frozen_steps, distinct(_kit.make(on))):
        for other in others:
            _kit.assert_same_bits(other, none_saved)
