"""The rail barrier and `reset()` on real GIN, over the loopback plugin. The contract suite covers the ops."""

import os
import time
import warnings
from unittest import mock

import pytest
import torch

import torch_ep
from tests.contract._kit import caught, check, forward, make, step, to_cpu, verify
from tests.contract._setups import gin, host_barrier, over, processes
from tests.rails import _loopback
from torch_ep.backends.rails import _gin
from torch_ep.testing import capture
from torch_ep.testing._processes import Pool

ROUNDS, REPLAYS = 20, 10  # Time slices make a round take tens of milliseconds.


def _since(before):
    return {key: value - before[key] for key, value in _loopback.counts().items()}


def _rounds(rank, setup, problem):
    with setup.group(problem) as group:
        group._backend.reset(2**24 - REPLAYS // 2)
        before = _loopback.counts()
        replay = capture(lambda: [torch_ep.rail_barrier(group, tag=turn % 16) for turn in range(ROUNDS)])
        for _ in range(REPLAYS):
            replay()
        group.check()

        host_barrier()
        if rank == setup.size - 1:
            time.sleep(0.3)
        arrived = time.monotonic()  # The clock is the whole machine's.
        torch_ep.rail_barrier(group)
        group.check()
        left = time.monotonic()
        host_barrier()
        return _since(before), arrived, left


@over(gin((4, 1)))
def test_200_rounds_pass_and_replay_with_no_signal_and_none_leaves_early(on):
    counts, arrivals, leavings = zip(*on(_rounds, make(on)), strict=True)
    flags = ((1 + REPLAYS) * ROUNDS + 1) * (on.size - 1)
    for each in counts:
        assert (each["bytes"], each["signals"]) == (4 * flags, 0)
        assert each["values"] == (flags if on.setup.gin == "putValue" else 0)
    assert min(leavings) > max(arrivals)


def _reordered(rank, setup, problem):
    with setup.group(problem) as group:
        before = _loopback.counts()
        _loopback.plugin().loopback_set_delay(0, 30_000)
        result = to_cpu(step(group, problem.local(rank, setup.device), path="both", capacity=1000))
        group.check()
        return result, _since(before)["overtakes"]


@pytest.mark.smoke
@over(gin((2, 1))[:1])
def test_tokens_cross_between_two_domains(on):
    verify(on, make(on), path="routed", capacity=1000)


@over(gin((2, 2)))
def test_puts_overtake_each_other(on):
    problem = make(on)
    results, overtakes = zip(*on(_reordered, problem), strict=True)
    check(on, problem, results, "both")
    assert min(overtakes) > 0


def _alarms_in_flight(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group:
        forward(group, mine)
        group.check()
        host_barrier()
        # Every rank faults by itself, so none waits for the others' alarms.
        _loopback.plugin().loopback_set_delay(400_000, 500_000)
        started = time.monotonic()
        error = caught(group, lambda: forward(group, mine | {"ids": mine["ids"] + 100}))
        group.reset()
        seconds = time.monotonic() - started
        _loopback.plugin().loopback_set_delay(*_loopback.DELAY)
        time.sleep(max(0, 0.6 - seconds))
        result = to_cpu(step(group, mine))
        group.check()
    return error, seconds, result


@over(gin((2, 2)))
def test_reset_waits_for_writes_in_flight(on):
    problem = make(on)
    errors, seconds, results = zip(*on(_alarms_in_flight, problem), strict=True)
    assert all(isinstance(error, torch_ep.RoutingError) for error in errors)
    assert min(seconds) >= 0.4
    check(on, problem, results)


def _rows_held_up(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    with setup.group(problem, timeout=2.0) as group:
        forward(group, mine, "routed", capacity=1000)
        group.check()
        host_barrier()
        _loopback.plugin().loopback_hold_signalled(2_500_000 * (rank == 1))
        error = caught(group, lambda: forward(group, mine, "routed", capacity=1000))
        _loopback.plugin().loopback_hold_signalled(0)
        group.reset()
        result = to_cpu(step(group, mine, path="routed"))
        group.check()
    return error, result


@over(gin((2, 2))[:1])
def test_flags_that_arrive_without_their_rows_are_a_fault_on_all_ranks(on):
    problem = make(on)
    errors, results = zip(*on(_rows_held_up, problem), strict=True)
    assert all("on rank 3" in str(error) and "did not deliver their rows" in str(error) for error in errors), errors
    check(on, problem, results, "routed")


def _without_gin(rank, setup, problem):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        group = setup.group(problem, ranks_per_domain=1)
    with group:
        mine = problem.local(rank, setup.device)
        result = to_cpu(step(group, mine, path="both"))
        with pytest.raises(RuntimeError, match="without GIN, crossing domains syncs with the host"):
            capture(lambda: torch_ep.rail_barrier(group))
        group.check()
    return result, [str(each.message) for each in seen if "torch_ep" in str(each.message)]


@over(processes(4))
def test_without_gin_the_group_says_so_and_uses_collectives(on):
    if torch.cuda.device_count() > 1:
        pytest.skip("only ranks that share a GPU are sure to be without GIN")
    problem = make(on)
    results, messages = zip(*on(_without_gin, problem), strict=True)
    check(on, problem, results, "both")
    assert all(len(each) == 1 and "GIN cannot serve" in each[0] for each in messages), messages


def _two_cards_then_a_refusal(rank, setup, problem):
    os.environ["NCCL_GIN_NCONTEXTS"] = "2"
    mine, register = problem.local(rank, setup.device), _gin.Gin.register
    few = {key: value[:8] if key in ("x", "ids", "weights") else value for key, value in mine.items()}
    with setup.group(problem) as group:
        signals = []
        for each in (few, mine):
            before = _loopback.counts()
            forward(group, each)
            group.check()
            signals.append(_since(before)["signals"])
            host_barrier()
        striped = to_cpu(step(group, mine))
        group.check()
        host_barrier()

    def refuse_on_rank_1(gin, workspace):
        _loopback.plugin().loopback_refuse_regions(rank == 1)
        register(gin, workspace)

    with mock.patch.object(_gin.Gin, "register", refuse_on_rank_1), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        sizes = {"num_experts": len(problem.down), "top_k": mine["ids"].shape[1], "hidden": mine["x"].shape[1]}
        group = torch_ep.ExpertGroup(**sizes, max_tokens=len(mine["x"]), ranks_per_domain=1)
    with group:
        fallen_back = to_cpu(step(group, mine))
        group.check()
    return signals, striped, fallen_back, [str(each.message) for each in seen if "torch_ep" in str(each.message)]


@over(gin((2, 1))[:1])
def test_large_puts_use_every_card_and_a_refused_registration_falls_back(on, forks):
    _loopback.build()  # or skips
    problem = make(on, [1500, 1500], hidden=256)  # Most of a rank's 750 KiB of tokens cross.
    pool = Pool(2, "cuda", "gloo", forks)  # NCCL reads its settings once, and rank 0 is left with a thread inside it.
    try:
        outcomes = pool.run(_two_cards_then_a_refusal, (on.setup, problem), 120)
    finally:
        pool.close(patience=0)
    signals, striped, fallen_back, messages = zip(*outcomes, strict=True)
    assert all(large > small for small, large in signals), signals
    check(on, problem, striped)
    check(on, problem, fallen_back)
    assert all(len(each) == 1 and "registering the workspace failed on rank 1" in each[0] for each in messages)
