"""Every fault becomes an exception that names its cause, and `reset()` cures it."""

import logging
import threading
import time
from dataclasses import replace

import pytest
import torch

import torch_ep
from tests.contract._kit import caught, check, forward, leaves_of, make, step, to_cpu, warm_up
from tests.contract._setups import (
    ONE_EACH,
    across,
    cpu_threads,
    gloo,
    host_barrier,
    nccl,
    over,
    phases,
    processes,
    streams,
)
from torch_ep._api import layer_tag
from torch_ep.backends._contract import Call
from torch_ep.backends._signature import Signature

FORMS = gloo(1, 4) + phases(1, 4) + streams(4) + processes(2) + nccl(2)


def _fail_and_recover(rank, setup, good, bad, options, settings):
    with setup.group(good, **settings) as group:
        mine = good.local(rank, setup.device)
        started = time.monotonic()
        error = caught(group, lambda: forward(group, bad.local(rank, setup.device), **options[rank]))
        seconds = time.monotonic() - started
        assert error is not None
        for action in (lambda: forward(group, mine), lambda: torch_ep.rail_barrier(group), group.check):
            with pytest.raises(type(error)):
                action()
        group.reset()
        result = to_cpu(step(group, mine, path="both"))
        group.check()
    return error, seconds, result


def _errors(on, good, bad, options, **settings):
    """Each rank's error. They must come long before the timeout, stay until `reset()`, and leave no trace."""
    options = options if isinstance(options, list) else [options] * on.size
    on(warm_up, good)
    errors, seconds, results = zip(*on(_fail_and_recover, good, bad, options, settings), strict=True)
    assert max(seconds) < 20
    assert not any(isinstance(error, torch_ep.PeerTimeoutError) for error in errors)
    check(on, good, results, "both")
    return errors


def _with_id(problem, rank, value):
    ids = [each.clone() for each in problem.ids]
    ids[rank][-1, 2] = value
    return problem.routed(ids)


@across(FORMS)
@pytest.mark.parametrize(
    ("value", "options"),
    [(16, {}), (2**32 + 1, {}), (-2, {"path": "routed"}), (-(2**32) - 1, {"path": "routed", "capacity": 1000})],
    ids=["past the last", "valid in 32 bits", "below -1", "-1 in 32 bits"],
)
def test_a_bad_id(on, value, options):
    good, culprit = make(on), on.size - 1
    errors = _errors(on, good, _with_id(good, culprit, value), options)
    assert isinstance(errors[culprit], torch_ep.RoutingError)
    op = "dispatch" if options else "mega_moe"
    assert all(f"rank {culprit} passed expert id {value} to {op};" in str(error) for error in errors)


@across(FORMS)
@pytest.mark.parametrize("options", [{}, {"path": "routed"}], ids=["mega_moe", "dispatch"])
def test_too_many_tokens(on, options):
    errors = _errors(on, make(on), make(on, [129] + [3] * (on.size - 1)), options, max_tokens=128)
    assert isinstance(errors[0], torch_ep.CapacityError)
    op = "dispatch" if options else "mega_moe"
    assert f"rank 0 passed 129 tokens to {op}, but max_tokens is 128" in str(errors[0])


@across(FORMS)
def test_too_many_rows_counting_the_padding(on):
    good = make(on, [5] * on.size)
    bad = good.routed([torch.full_like(ids, 15) for ids in good.ids])
    needed, last = -(-20 * on.size // 64) * 64, on.size - 1
    errors = _errors(on, good, bad, {"path": "routed", "capacity": needed - 1, "align": 64})
    assert isinstance(errors[last], torch_ep.CapacityError)
    assert f"rank {last} needed {needed} rows in dispatch, but capacity is {needed - 1}" in str(errors[last])


@across(gloo(2, 4) + phases(2, 4) + streams(2) + processes(2) + nccl(2))
def test_ranks_in_different_ops(on):
    good = make(on)
    errors = _errors(on, good, good, [{}] * (on.size - 1) + [{"path": "routed", "capacity": 1000}])
    for error in errors:
        assert isinstance(error, torch_ep.OutOfStepError)
        assert "in dispatch" in str(error)
        assert "in mega_moe" in str(error)


def _skip_backward(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group:
        return caught(group, lambda: step(group, mine) if rank else [forward(group, mine) for _ in range(2)])


@across(gloo(2) + processes(2))
def test_a_rank_that_skips_backward(on):
    for error in on(_skip_backward, make(on)):
        assert isinstance(error, torch_ep.OutOfStepError)
        assert "in mega_moe backward" in str(error)


def _disagree(rank, setup, problem):
    """In each case the ranks make calls of one op that differ in one thing. Returns each case's error."""
    mine, tags = problem.local(rank, setup.device), [layer_tag("blocks.3"), layer_tag("blocks.4")]
    x, ids, weights = mine["x"], mine["ids"], mine["weights"]

    def cast(dtype):
        return mine | {key: mine[key].to(dtype) for key in ("x", "gate_up", "down")}

    def combine():
        routed = torch_ep.dispatch(x, ids, weights, group, capacity=1000)
        torch_ep.combine(routed.rows, routed.handle, group, tag=rank << 62)

    def backward(path):
        leaves = leaves_of(mine)
        outputs = [forward(group, leaves, path, capacity=1000, tag=tag) for tag in tags]
        outputs[rank].sum().backward()

    def autocast():
        with torch.autocast(setup.device, torch.bfloat16, enabled=rank == 0):
            forward(group, cast(torch.float32))

    half, fp8 = cast(torch.bfloat16), {key: torch_ep.quantize(mine[key], "fp8") for key in ("gate_up", "down")}
    cases = {
        "mega_moe": lambda: forward(group, mine, tag=tags[rank]),
        "dispatch": lambda: forward(group, mine, "routed", capacity=1000, tag=tags[rank]),
        "count": lambda: forward(group, mine, "routed", tag=tags[rank]),
        "combine": combine,
        "mega_moe backward": lambda: backward("fused"),
        "combine backward": lambda: backward("routed"),
        "float16": lambda: forward(group, cast((torch.bfloat16, torch.float16)[rank]), "routed", capacity=1000),
        "FP8 tokens": lambda: torch_ep.dispatch(
            torch_ep.quantize(x, "fp8") if rank else half["x"], ids, weights, group, capacity=1000
        ),
        "FP8 experts": lambda: forward(group, mine | fp8 if rank else mine),
        "autocast": autocast,
    }
    errors = {}
    with setup.group(problem, backend="auto") as group:
        for name, case in cases.items():
            errors[name] = caught(group, case)
            group.reset()
        return errors, to_cpu(step(group, mine, path="both"))


@across(gloo(2) + phases(2))
@pytest.mark.filterwarnings("ignore:torch_ep uses its collective back end")
def test_ranks_that_disagree_about_a_call_get_an_error_that_names_both_sides(on):
    problem = make(on)
    errors, results = zip(*on(_disagree, problem), strict=True)
    sides = {
        "combine": ("tag 0", f"tag {2**62}"),
        "float16": ("torch.bfloat16 rows", "torch.float16 rows"),
        "FP8 tokens": ("FP8 tokens", "nothing quantised"),
        "FP8 experts": ("FP8 experts", "nothing quantised"),
        "autocast": ("torch.bfloat16 rows", "torch.float32 rows"),
    }
    for each in errors:
        for name, error in each.items():
            assert isinstance(error, torch_ep.OutOfStepError), name
            assert all(side in str(error) for side in sides.get(name, ("'blocks.3'", "'blocks.4'"))), (name, error)
    check(on, problem, results, "both")


@across(gloo(2))
def test_ranks_that_send_different_dtypes(on):
    good = make(on)
    errors = _errors(on, good, replace(good, x=[good.x[0], good.x[1].double()]), {"path": "routed", "capacity": 1000})
    assert isinstance(errors[0], torch_ep.OutOfStepError)
    assert "torch.float64 rows against torch.float32 rows" in str(errors[0])


def _run_out_of_memory(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group:
        if rank == 1:
            with pytest.raises(RuntimeError, match="alloc"):
                # Its rows cannot be allocated, which shows only after the ranks have met.
                group._backend.dispatch(
                    mine["x"][:, :1].expand(-1, 2**50),
                    mine["ids"],
                    mine["weights"],
                    1000,
                    1,
                    Call(2, Signature(dtype=setup.dtype)),
                )
        error = caught(group, lambda: forward(group, mine, "routed", capacity=1000))
        group.reset()
        return error, to_cpu(step(group, mine))


@across(gloo(2))
def test_an_exception_halfway_through_an_op(on):
    problem = make(on)
    errors, results = zip(*on(_run_out_of_memory, problem), strict=True)
    assert all("rank 1 is in the handler of RuntimeError" in str(error) for error in errors)
    check(on, problem, results)


class _Lines(logging.Handler):
    """What one rank logs."""

    def __init__(self):
        super().__init__()
        self.lines, self.owner = [], logging.makeLogRecord({}).thread

    def emit(self, record):
        if record.thread == self.owner:
            self.lines.append(record.getMessage())


def _deferred(rank, setup, good, bad):
    mine, log = good.local(rank, setup.device), _Lines()
    logging.getLogger("torch_ep").addHandler(log)
    with setup.group(good, on_fault="defer") as group:
        for turn in (1, 2):
            y = forward(group, bad.local(rank, setup.device))
            assert y.isnan().all(), "the op that failed"
            assert group._pending_fault().kind == "routing"
            load = group.expert_load.clone()
            for capacity in (None, 50):
                routed = torch_ep.dispatch(mine["x"], mine["ids"], mine["weights"], group, capacity=capacity)
                assert len(routed.rows) == (capacity or 0)
                assert routed.rows.isnan().all() and routed.weights.isnan().all()
                assert not routed.counts.any() and not routed.offsets.any()
                assert all((part == -1).all() for part in routed.handle)
            for path in ("fused", "routed"):
                for key, value in step(group, mine, path=path, capacity=50).items():
                    assert value.isnan().all(), f"{key} of the {path} path"
            torch_ep.rail_barrier(group)
            assert torch.equal(group.expert_load, load)
            with pytest.raises(torch_ep.Error, match="expert id 99"):
                group.check()
            assert len(log.lines) == turn and "expert id 99" in log.lines[-1], log.lines
            group.reset()
        result = to_cpu(step(group, mine, path="both"))
        group.check()
    host_barrier()  # Removing a handler while another thread logs could make it skip its own.
    logging.getLogger("torch_ep").removeHandler(log)
    return result


@across(FORMS)
def test_deferred_faults_give_nan_and_one_log_line_until_reset(on):
    good = make(on)
    check(on, good, on(_deferred, good, _with_id(good, on.size - 1, 99)), "both")


def _groupless(rank, setup, good, bad):
    mine = good.local(0, setup.device)
    if setup.backend == "cuda":
        assert forward(None, bad.local(0, setup.device)).isnan().all()
        with pytest.raises(torch_ep.RoutingError, match=r"expert id 16 to mega_moe.*an earlier call"):
            forward(None, mine)
    else:
        with pytest.raises(torch_ep.RoutingError, match="expert id 16 to mega_moe"):
            forward(None, bad.local(0, setup.device))
    return to_cpu(step(None, mine))


@over(gloo(1) + phases(1))
@pytest.mark.parametrize("tokens", [37, 1000, 3000])  # for one block of the sort, several, and a histogram first
def test_without_a_group_a_fault_is_raised_once_and_blames_its_own_call(on, tokens):
    good = make(on, [tokens])
    check(on, good, on(_groupless, good, _with_id(good, 0, 16)))


def _late(rank, setup, problem, timeout, on_fault):
    mine = problem.local(rank, setup.device)
    warm_up(rank, setup, problem)
    with setup.group(problem, timeout=timeout, on_fault=on_fault) as group:
        forward(group, mine)
        group.check()
        host_barrier()
        if rank == 1:
            time.sleep(3)
        started = time.monotonic()
        error = caught(group, lambda: forward(group, mine))
        seconds = time.monotonic() - started
        if error is not None:
            group.reset()
        result = to_cpu(step(group, mine))
        group.check()
    return error, seconds, result


@over(ONE_EACH + processes(2))
def test_a_late_peer_is_waited_for(on):
    problem = make(on)
    errors, _, results = zip(*on(_late, problem, 10.0, "raise"), strict=True)
    assert errors == (None, None)
    check(on, problem, results)


@over(gloo(4) + phases(4) + streams(4) + processes(2) + nccl(2))
@pytest.mark.parametrize("on_fault", ["raise", "defer"])
def test_a_sleeping_peer_is_named_and_the_same_ranks_go_on(on, on_fault):
    problem = make(on)
    errors, seconds, results = zip(*on(_late, problem, 1.0, on_fault), strict=True)
    assert isinstance(errors[1], torch_ep.Error)
    for rank in set(range(on.size)) - {1}:
        assert isinstance(errors[rank], torch_ep.PeerTimeoutError)
        assert "rank 1 did not reach mega_moe within 1 s" in str(errors[rank])
    assert max(seconds) < 1 + 5
    check(on, problem, results)


def _give_up(rank, setup, problem, closed):
    """Rank 0's deadline passes long before rank 1's, and rank 2 comes after both have closed the group."""
    mine = problem.local(rank, setup.device)
    with setup.group(problem, timeout=3.0) as group:
        forward(group, mine)
        time.sleep(2.5 * (rank == 1))
        assert rank < 2 or (closed[0].wait(30) and closed[1].wait(30))
        started = time.monotonic()
        error = caught(group, lambda: forward(group, mine))
    closed[rank].set()
    return error, time.monotonic() - started


@over(cpu_threads(3))
def test_only_the_absent_rank_is_blamed_and_nothing_pending_delays_close(on):
    closed = [threading.Event() for _ in range(3)]
    errors, seconds = zip(*on(_give_up, make(on, experts=6), closed), strict=True)
    assert {str(error).split(";")[0] for error in errors} == {
        "rank 2 did not reach mega_moe within 3 s, while rank 0 waited"
    }
    assert max(seconds) < 3 + 3.5  # Gloo's own timeout, which a pending exchange would sit out, is 3 + 4.
