"""Calls in which ranks borrow experts, against the same calls without."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import torch_ep
from tests.contract._kit import (
    PER_EXPERT,
    assert_same_bits,
    caught,
    check,
    float32_gradients,
    forward,
    make,
    step,
    to_cpu,
)
from tests.contract._setups import over, phases, processes, streams
from tests.emulator import Emulated
from tests.quantized import _layers as quantized
from torch_ep.backends.cuda import prices
from torch_ep.testing import capture

FOUR = [*phases(4), Emulated.of(4)]
SAME_BITS = ("y", "x", "weights")


def cheap_prices():
    """At the real prices no call that is small enough for a test would lend."""
    return mock.patch.object(prices, "prices_of", lambda variant: prices.Prices(1, 1, 1, 1, 2))


@pytest.fixture(autouse=True)
def cheap():
    with cheap_prices():
        yield


def skewed(problem, seed=0):
    """A few experts get most rows: the first of them, and one in the second half."""
    experts, generator = len(problem.down), torch.Generator().manual_seed(seed)
    chances = torch.ones(experts + 1)
    chances[1 + seed % 2], chances[1 + experts // 2 + seed % 2] = 2 * experts, experts
    draws = [torch.multinomial(chances, ids.numel(), True, generator=generator) - 1 for ids in problem.ids]
    return problem.routed(draws)


def _group(setup, problem, spares=2, **settings):
    return setup.group(problem, **{"intermediate": problem.down.shape[2], "spare_experts": spares} | settings)


def _on_and_off(rank, setup, problems, take_step, spares=2):
    """Each problem's results, with the counters, from a group that balances and then from one that does not."""
    results = []
    for room in spares, 0:
        with _group(setup, problems[0], room) as group:
            for problem in problems:
                group.expert_load.zero_(), group.computed_rows.zero_()
                result = take_step(group, problem.local(rank, setup.device), **problem.options)
                results.append((to_cpu(result), group.expert_load.tolist(), int(group.computed_rows)))
            group.check()
    return list(zip(results[: len(problems)], results[len(problems) :], strict=True))


def compare(on, problems, take_step=step, spares=2, run=_on_and_off):
    """Returns each problem's balanced results by rank, once they have proved to be balanced and to keep their bits."""
    verified = []
    for problem, by_rank in zip(problems, zip(*on(run, problems, take_step, spares), strict=True), strict=True):
        (results, loads, rows), (plain, plain_loads, plain_rows) = (zip(*side) for side in zip(*by_rank))  # noqa: B905
        ids = torch.cat(problem.ids)
        assert loads == plain_loads
        assert sum(loads, []) == ids[ids >= 0].bincount(minlength=len(problem.down)).tolist()  # noqa: RUF017
        assert sum(rows) == sum(plain_rows) == (ids >= 0).sum() and max(rows) < 0.9 * max(plain_rows)
        for got, want in zip(results, plain, strict=True):
            assert_same_bits(*({key: each[key] for key in SAME_BITS if key in each} for each in (got, want)))
        verified.append(results)
    return verified


@over(FOUR + phases(2, 8) + streams(4) + [replace(each, domain=2) for each in FOUR])
def test_calls_in_a_row_are_right_and_repeat_their_bits(on):
    first, second = (skewed(make(on, biases=True, seed=seed), seed) for seed in range(2))
    results = compare(on, [first, second, first])
    check(on, first, results[0])
    check(on, second, results[1])
    for once, again in zip(results[0], results[2], strict=True):
        assert_same_bits(again, once)


def _in_a_process(*arguments):
    with cheap_prices():
        return _on_and_off(*arguments)


@over(processes(2))
def test_between_processes(on):
    problem = skewed(make(on, biases=True))
    check(on, problem, compare(on, [problem], run=_in_a_process)[0])


@pytest.mark.parametrize("spares", [1, 8])
@over(FOUR)
def test_every_slot_to_one_expert_with_several_windows_and_few_saved_rows(on, spares):
    problem = make(on, [1100] * on.size if on.device == "cuda" else [300] * on.size)
    problem = problem.routed([torch.full_like(ids, 5) for ids in problem.ids])
    check(on, problem, compare(on, [problem], spares=spares)[0])


def _transposed_pair(group, tensors, **options):
    gate, up = (half.mT.contiguous().mT for half in tensors["gate_up"].chunk(2, dim=1))
    return step(group, tensors | {"gate_up": gate, "up": up, "down": tensors["down"].mT.contiguous().mT}, **options)


@pytest.mark.parametrize(
    ("take_step", "options"),
    [
        pytest.param(_transposed_pair, {"hidden": 200, "inner": 72}, id="a transposed pair, ragged"),
        pytest.param(step, {"interleaved": True, "dtype": torch.float16}, id="interleaved"),
        pytest.param(step, {"activation": torch_ep.ReLU2()}, id="no gate"),
    ],
)
@over(FOUR, usual=[])
def test_layouts(on, take_step, options):
    problem = skewed(make(on, biases=True, **options))
    check(on, problem, compare(on, [problem], take_step)[0])


@pytest.mark.parametrize(("kind", "fp8_activations"), [("fp8", False), ("mxfp4", False), ("mxfp4", True)])
@over(FOUR)
def test_formats(on, kind, fp8_activations):
    def take_step(group, tensors):
        return quantized.step(group, quantized.quantized(tensors, kind), fp8_activations=fp8_activations)

    (results,) = compare(on, [skewed(quantized.make(on, kind, biases=True))], take_step)
    assert all(value.isfinite().all() and value.any() for result in results for value in result.values())


@pytest.mark.parametrize(
    "frozen", [[PER_EXPERT] * 4, [(), ("gate_up",), ("x", "down_bias"), PER_EXPERT]], ids=["all", "some"]
)
@over(FOUR)
def test_frozen_experts(on, frozen):
    problem = skewed(make(on, biases=True))
    (results,) = compare(on, [problem], lambda group, tensors: step(group, tensors, frozen[group.rank]))
    check(on, problem, results, frozen=frozen)


@over(FOUR)
def test_float32_gradients_take_the_borrowers_share_unrounded(on):
    for (((balanced, _, rows), (plain, _, plain_rows)),) in on(_on_and_off, [skewed(make(on))], float32_gradients):
        assert rows != plain_rows
        torch.testing.assert_close(balanced, plain, rtol=1e-4, atol=1e-3)  # far below bfloat16's rounding


def _too_wide(rank, setup, problem):
    with _group(setup, problem, intermediate=problem.down.shape[2] - 8) as group:
        result = to_cpu(step(group, problem.local(rank, setup.device)))
        assert group.computed_rows == group.expert_load.sum()
    return result


@over(FOUR)
def test_experts_that_do_not_fit_the_room_run_unbalanced(on):
    problem = skewed(make(on, biases=True))
    check(on, problem, on(_too_wide, problem))


def _mishap(rank, setup, problem, mishap):
    mine = problem.local(rank, setup.device)
    spoilt = mine | {"ids": mine["ids"] + 100} if mishap == "id" else mine | {"down_bias": None}
    with _group(setup, problem) as group:
        outputs = []
        with torch.no_grad():
            error = caught(group, lambda: outputs.append(forward(group, spoilt if rank == 1 else mine)))
        assert all(y.isnan().all() for y in outputs)
        group.reset()
        return error, to_cpu(step(group, mine))


@pytest.mark.parametrize(
    ("mishap", "kind", "text"),
    [("id", torch_ep.RoutingError, "rank 1"), ("bias", torch_ep.OutOfStepError, "cannot borrow each other's")],
)
@over(FOUR)
def test_a_fault_reaches_every_rank_and_reset_cures_it(on, mishap, kind, text):
    problem = skewed(make(on, biases=True))
    errors, results = zip(*on(_mishap, problem, mishap), strict=True)
    assert all(isinstance(error, kind) and text in str(error) for error in errors), errors
    check(on, problem, results)


def _replays(rank, setup, problems):
    inputs = [each.local(rank, setup.device) for each in problems]
    static = {key: value.clone() for key, value in inputs[0].items()}
    with _group(setup, problems[0]) as group:
        eager = [step(group, each) for each in inputs]
        narrow = step(group, inputs[1], headroom=torch.cuda.get_device_properties(0).multi_processor_count - 1)
        assert_same_bits(narrow, eager[1], "on one SM")
        replay = capture(lambda: step(group, static))
        for turn in (0, 1, 2, 2, 0, 0, 1, 0) * 5:
            for key, value in inputs[turn].items():
                static[key].copy_(value)
            assert_same_bits(replay(), eager[turn])
        group.check()


@over(phases(4) + streams(4))
def test_one_graph_serves_calls_with_and_without_loans(on):
    problems = [make(on, [64] * 4, biases=True, seed=seed) for seed in range(3)]
    even = problems[0].routed([torch.arange(256) % 16] * 4)
    on(_replays, [even, *(skewed(each, seed) for seed, each in enumerate(problems[1:]))])
