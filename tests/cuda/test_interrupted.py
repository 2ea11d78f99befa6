"""A rank that leaves an op between its two barriers."""

import contextlib
import threading
from unittest import mock

import pytest
import torch

import torch_ep
from torch_ep.testing import run_ranks
from torch_ep.testing._stages import Phases

here = threading.local()


class Interrupt(Exception):
    pass


def _interrupted(rank):
    here.rank = rank
    x = torch.ones(5, 128, device="cuda", dtype=torch.bfloat16)
    ids, weights = torch.zeros(5, 1, device="cuda", dtype=torch.int64), torch.ones(5, 1, device="cuda")
    group = torch_ep.ExpertGroup(num_experts=2, top_k=1, hidden=128, max_tokens=5, backend="cuda", timeout=5)
    with group, pytest.raises(torch_ep.OutOfStepError):
        for _ in range(1 + rank):
            with contextlib.suppress(Interrupt):
                torch_ep.dispatch(x, ids, weights, group, capacity=10)
        group.check()


@pytest.mark.gpu
def test_its_next_op_is_out_of_step_with_the_peers_that_stayed():
    work, stages = Phases.work, []

    def interrupt_once(runner, stage):
        if here.rank == 1:
            stages.append(stage)
            if len(stages) == 2:
                raise Interrupt
        work(runner, stage)

    with mock.patch.object(Phases, "work", interrupt_once):
        run_ranks(_interrupted, 2, how="phases", device="cuda")
    assert len(stages) > 2
