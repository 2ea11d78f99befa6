"""An absent rank is named in every domain, though most ranks wait for somebody who is only waiting too."""

import time
from unittest import mock

import pytest

import torch_ep
from tests.adapters import _layers as adapters
from tests.contract._kit import caught, check, forward, make, step, to_cpu, warm_up
from tests.contract._setups import Setup, gin, host_barrier, over
from torch_ep.backends._signature import Signature
from torch_ep.backends.rails._collectives import Collectives

TIMEOUT = 1.0
FORMS = [
    Setup("collective", "processes", 4, "cpu", 2),
    Setup("cuda", "streams", 4, "cuda", 2),
    Setup("cuda", "processes", 4, "cuda", 2),
    *gin((2, 2)),
]


def _absent(rank, setup, problem, op):
    mine = problem.local(rank, setup.device)
    warm_up(rank, setup, problem)
    with setup.group(problem, timeout=TIMEOUT) as group:
        forward(group, mine)
        group.check()
        host_barrier()
        # Rank 3 shares rank 1's rail and starts late, so rank 2's deadline for rank 3 is the first to pass.
        time.sleep(TIMEOUT / 2 * (rank == 3))
        action = {"mega_moe": lambda: forward(group, mine), "rail_barrier": lambda: torch_ep.rail_barrier(group, tag=7)}
        error = None if rank == 1 else caught(group, action[op])
        group.reset()
        result = to_cpu(step(group, mine))
        group.check()
    return error, result


@over(FORMS)
@pytest.mark.parametrize("op", ["mega_moe", "rail_barrier"])
def test_an_absent_rank_is_named(on, op):
    problem = make(on)
    errors, results = zip(*on(_absent, problem, op), strict=True)
    waiting = (0, 2, 3) if op == "mega_moe" else (3,)
    for rank, error in enumerate(errors):
        if rank in waiting:
            assert isinstance(error, torch_ep.PeerTimeoutError)
            assert f"rank 1 did not reach {op} within 1 s" in str(error)
        else:
            assert error is None
    check(on, problem, results)


def _out_of_step_on_the_way_home(rank, setup, layer):
    begin = Collectives.begin

    def differ(link, op, homeward, signature):
        begin(link, op, homeward, Signature(tag=rank) if homeward else signature)

    leaves = adapters.leaves_of(layer.local(rank, setup.device))
    with setup.group(layer.problem, on_fault="defer") as group:
        y = adapters.forward(group, leaves)
        with mock.patch.object(Collectives, "begin", differ):
            result = adapters.backward(y, leaves)
        with pytest.raises(torch_ep.OutOfStepError):
            group.check()
    return {name for name, tensor in result.items() if not tensor.isnan().all()}, set(result)


@over([Setup("collective", "processes", 2, "cpu", 1)])
def test_a_fault_in_the_last_exchange_spoils_every_gradient(on):
    for unspoilt, names in on(_out_of_step_on_the_way_home, adapters.make(on)):
        assert names >= {"x", *adapters.MATRICES, *adapters.PARTS} - {"up"}
        assert unspoilt == {"y"}
