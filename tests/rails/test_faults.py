"""An absent rank is named in every domain, though most ranks wait for somebody who is only waiting too."""

import time

import pytest

import torch_ep
from tests.contract._kit import caught, check, forward, make, step, to_cpu, warm_up
from tests.contract._setups import Setup, gin, host_barrier, over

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
