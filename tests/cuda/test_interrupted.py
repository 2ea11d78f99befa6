"""A rank that leaves an op between its two barriers."""

import contextlib
from unittest import mock

import pytest
import torch

import torch_ep
from torch_ep.backends.cuda._steps import Steps
from torch_ep.testing import run_ranks


class Interrupt(Exception):
    pass


def _interrupted(rank):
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
    plan, raised = Steps.plan, []

    def interrupt_once(steps, *args, **kwargs):
        if steps.domain.rank == 1 and not raised:
            raised.append(True)
            raise Interrupt
        plan(steps, *args, **kwargs)

    with mock.patch.object(Steps, "plan", interrupt_once):
        run_ranks(_interrupted, 2, how="phases", device="cuda")
    assert raised
