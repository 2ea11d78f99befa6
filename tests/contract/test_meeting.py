"""Waits outside an op have a deadline, name the absent rank, yield to Ctrl-C, and can be recovered from."""

import gc
import os
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

import torch_ep
from tests.contract._kit import caught, check, make, step, to_cpu
from tests.contract._setups import gloo, over
from torch_ep import _meeting
from torch_ep._meeting import Meeting

_AMONG = [2, 0, 3, 1]


@mock.patch.object(_meeting, "RESET_GRACE", 0)
def _recovery(rank):
    meeting = Meeting(_AMONG, 30, "making")
    assert meeting.gather(rank, "step()") == _AMONG
    keys = meeting.store.num_keys()
    for turn in range(50):
        assert meeting.gather(turn + rank, "step()") == [turn + each for each in _AMONG]
    assert meeting.store.num_keys() < keys + 10

    # Rank 2 comes once the others have given up on the step, and on their first reset.
    meeting.timeout = 0.3
    if rank == 2:
        dist.barrier()
    for _ in range(2):
        with pytest.raises(torch_ep.PeerTimeoutError, match=r"rank 2 did not reach step\(\) within 0.3 s"):
            meeting.gather(None, "step()")
    if rank != 2:
        with pytest.raises(torch_ep.PeerTimeoutError, match=r"rank 2 did not reach reset\(\) within 0.3 s"):
            meeting.reset()
        dist.barrier()
    meeting.timeout = 30
    meeting.reset()
    assert meeting.gather(rank, "step()") == _AMONG

    with pytest.raises(torch_ep.OutOfStepError, match=r"is in check\(\)"):
        meeting.gather(None, "check()" if rank else "step()")
    meeting.reset()
    if rank:
        with pytest.raises(torch_ep.OutOfStepError, match=r"rank 0 is in reset\(\)"):
            meeting.gather(None, "step()")
    meeting.reset()

    def interrupt(call, *arguments):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call(*arguments)

    if rank == 0:
        interrupt(meeting.gather, None, "step()")
    dist.barrier()
    with pytest.raises(torch_ep.OutOfStepError, match="rank 0 is in the handler of KeyboardInterrupt"):
        meeting.gather(None, "step()")
    for each in (2, 1):  # The first rank calls a reset, and the others follow.
        if rank == each:
            interrupt(meeting.reset)
        dist.barrier()
    meeting.reset()
    return meeting.gather(rank, "step()")


def test_ranks_recover_from_a_late_a_stray_and_an_interrupted_peer(ranks):
    assert ranks(_recovery, 4) == [_AMONG] * 4


def _late(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    time.sleep(0.8 * rank)  # Ranks may start further apart than the timeout.
    with setup.group(problem, timeout=0.5) as group:
        if rank == 1:
            dist.barrier()
        first_op = caught(group, lambda: step(group, mine))
        if rank == 0:
            with pytest.raises(torch_ep.PeerTimeoutError, match=r"rank 1 did not reach reset\(\) within 0.5 s"):
                group.reset()
            dist.barrier()
        group.reset()
        dist.barrier()
        return first_op, to_cpu(step(group, mine))


@over(gloo(2))
def test_a_peer_that_is_late_for_the_first_op_and_for_reset(on):
    problem = make(on)
    errors, results = zip(*on(_late, problem), strict=True)
    assert all(isinstance(error, torch_ep.PeerTimeoutError) and "rank 1 did not" in str(error) for error in errors)
    check(on, problem, results)


def _wrong_interface(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group:
        with mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "absent0"} if rank == 1 else {}):
            error = caught(group, lambda: step(group, mine))
        group.reset()
        return error, to_cpu(step(group, mine))


@over(gloo(2))
def test_gloo_failing_to_connect_on_one_rank_is_a_fault_on_all(on):
    problem = make(on)
    errors, results = zip(*on(_wrong_interface, problem), strict=True)
    assert all(str(error).startswith("rank 1 ") and "GLOO_SOCKET_IFNAME" in str(error) for error in errors)
    check(on, problem, results)


def _never_made(rank, setup, problem):
    process_group = dist.new_group()
    store = process_group.get_group_store()
    before = store.timeout
    if rank == 0:
        store.set_timeout(timedelta(seconds=0.5))
        try:
            with pytest.raises(torch_ep.PeerTimeoutError, match=r"rank 1 did not reach ExpertGroup\(\) within 0.5 s"):
                setup.group(problem, process_group=process_group, timeout=0.1)
        finally:
            store.set_timeout(before)
    dist.barrier()
    setup.group(problem, process_group=process_group).close()


@over(gloo(2))
def test_making_a_group_names_an_absent_rank_and_can_be_tried_again(on):
    on(_never_made, make(on))


class _Killed(BaseException):
    pass


def _restart(rank, setup, problem, victim):
    """The first life ends inside `reset()`, with no chance to tidy the store."""
    group = setup.group(problem)
    if rank == victim:
        with (
            mock.patch.object(_meeting, "polls", side_effect=_Killed),
            mock.patch.object(_meeting, "_decide"),
            pytest.raises(_Killed),
        ):
            group.reset()
    group.close()
    dist.barrier()
    with setup.group(problem) as group:
        group.reset()
        return to_cpu(step(group, problem.local(rank, setup.device)))


@over(gloo(2))
@pytest.mark.parametrize("victim", [0, 1])
def test_a_restart_on_the_same_store_starts(on, victim):
    problem = make(on)
    check(on, problem, on(_restart, problem, victim))


def _dropped(rank, setup, problem):
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    counts = []
    for _ in range(4):
        step(setup.group(problem), problem.local(rank, setup.device))
        dist.barrier()
        counts.append(held())
    return counts


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts in /proc")
@over(gloo(2))
def test_a_dropped_group_leaves_no_socket_or_thread(on):
    for first, *_, last in on(_dropped, make(on)):
        assert last[0] <= first[0] and last[1] <= first[1]


class _CountingStore(dist.Store):
    """Counts the requests that are not polls, whose number follows the time waited. Reading a key is one."""

    def __init__(self, store):
        super().__init__()
        self.requests = 0
        self._store = store

    def _ask(self, name, *arguments, counted=True):
        answer = getattr(self._store, name)(*arguments)
        self.requests += counted
        return answer

    def set(self, key, value):
        self._ask("set", key, value)

    def append(self, key, value):
        self._ask("append", key, value)

    def get(self, key):
        return self._ask("get", key)

    def add(self, key, value):
        return self._ask("add", key, value, counted=value != 0)

    def compare_set(self, key, expected, desired):
        return self._ask("compare_set", key, expected, desired, counted=expected != desired)

    def check(self, keys):
        return self._ask("check", keys, counted=False)


def _requests(rank, setup, problem):
    store = _CountingStore(dist.group.WORLD.get_group_store())
    with (
        mock.patch.object(dist.ProcessGroup, "get_group_store", lambda _: store),
        mock.patch.object(dist.PrefixStore, "delete_key"),  # torch cannot pass it on to a store that is in Python.
        setup.group(problem) as group,
    ):
        step(group, problem.local(rank, setup.device))
    return store.requests


def test_the_store_is_asked_as_often_per_rank_among_four_as_among_two(ranks):
    per_rank = []
    for setup in gloo(2, 4):
        per_rank.append(sum(ranks(_requests, setup.size, setup, make(setup))) / setup.size)
    assert 0 < per_rank[1] <= per_rank[0]
