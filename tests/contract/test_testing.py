"""The tools that the rest of the suite stands on."""

import math
import os
import threading
import time

import pytest
import torch

import torch_ep
from torch_ep import _members
from torch_ep.testing import reference_moe, run_ranks


def test_the_reference_is_the_formula():
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 8), (3, 2), (4, 16, 8), (4, 8, 8), (4, 16), (4, 8)
    x, weights, gate_up, down, bias, down_bias = (torch.randn(s, generator=generator).double() for s in shapes)
    ids = torch.tensor([[2, 2], [-1, 0], [3, 1]])

    def swiglu(gate, up):
        gate, up = min(gate, 1.5), max(min(up, 1.5), -1.5)
        return gate / (1 + math.exp(-1.7 * gate)) * (up + 1)

    def geglu(gate, up):
        return gate / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up

    for activation, scalar in ((torch_ep.SwiGLU(1.7, 1.5, 1.0), swiglu), (torch_ep.GeGLU(), geglu)):
        for interleaved in (False, True):
            want = torch.zeros_like(x)
            for token, slot in (ids >= 0).nonzero().tolist():
                expert = ids[token, slot]
                pre = (gate_up[expert] @ x[token] + bias[expert]).tolist()
                halves = (pre[0::2], pre[1::2]) if interleaved else (pre[:8], pre[8:])
                hidden = torch.tensor(list(map(scalar, *halves)), dtype=torch.float64)
                want[token] += weights[token, slot] * (down[expert] @ hidden + down_bias[expert])
            options = {"activation": activation, "interleaved": interleaved, "gate_up_bias": bias}
            matrices = gate_up if interleaved else gate_up.chunk(2, dim=1)
            got = reference_moe(x, ids, weights, matrices, down, down_bias=down_bias, **options)
            torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-12)
    with pytest.raises(ValueError, match="expert_ids must be from -1 to 3, got 4"):
        reference_moe(x, ids + 1, weights, gate_up, down)


def _fail(rank, how):
    if rank == 1:
        if how == "exit":
            os._exit(3)
        raise LookupError("lost")
    _members.members_of(None).gather(None)


@pytest.mark.parametrize("how", ["processes", "phases"])
def test_a_ranks_exception_comes_back_while_its_peer_waits(how):
    with pytest.raises(LookupError, match=r"^\[rank 1\] lost$"):
        run_ranks(_fail, 2, "raise", how=how)


def test_a_dead_process_is_named():
    with pytest.raises(RuntimeError, match="rank 1 died with exit code 3"):
        run_ranks(_fail, 2, "exit")


def test_a_run_has_a_deadline():
    release = threading.Event()
    with pytest.raises(TimeoutError, match=r"ranks \[2\] did not finish within timeout=0.5 s"):
        run_ranks(lambda rank: rank == 2 and release.wait(), 3, how="phases", timeout=0.5)
    release.set()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"how": "threads"}, "how must be one of"),
        ({"device": "cuda:0"}, "device must be one of 'cpu', 'cuda', got 'cuda:0'"),
        ({"how": "phases", "process_backend": "gloo"}, "process_backend must be None"),
        ({"how": "streams", "device": "cuda"}, "room for 32 ranks, got world_size=33"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        run_ranks(print, 33, **arguments)


def _meet(rank, log):
    members = _members.members_of(None)

    def in_step(turns):
        for turn in turns:
            log.append(turn)
            members.runner.meet()

    in_step(range(200))
    if rank != 0:  # Rank 0 is absent: one meeting times out, and the next does not wait.
        members._room.meet(0.1)
        members.runner.meet()
    else:
        time.sleep(0.5)
    members.gather(None)
    in_step(range(200, 400))
    if rank != 0:  # Rank 0 has skipped an op and gone on to reset.
        members.runner.meet()
    members.gather(None)
    in_step(range(400, 600))
    if rank != 0:  # Rank 0 has ended.
        members.runner.meet()


def test_threads_meet_in_step_survive_an_absent_peer_and_recover():
    log = []
    run_ranks(_meet, 4, log, how="streams", timeout=50)
    assert log == [turn for turn in range(600) for _ in range(4)]


def test_threads_stop_at_their_next_meeting_once_a_peer_has_failed():
    went_on = []

    def meet(rank):
        assert rank != 1
        _members.members_of(None).runner.meet()
        went_on.append(rank)

    with pytest.raises(AssertionError, match="rank 1"):
        run_ranks(meet, 3, how="phases")
    assert went_on == []
