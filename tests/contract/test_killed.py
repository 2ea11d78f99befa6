"""When a rank is killed, every survivor names it within the timeout and 5 s, can still compute, and exits."""

import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import torch_ep
from tests.contract._kit import caught, make, step, warm_up
from tests.contract._setups import Setup, gin, gloo, host_barrier, over, processes
from tests.rails import _loopback
from torch_ep.testing._processes import shared_gpu_environment

GLOO_2X2 = Setup("collective", "processes", 4, "cpu", 2)
COLLECTIVES_2X2 = Setup("cuda", "processes", 4, "cuda", 2)


def _between_ops(die):
    die()


def _at_any_time(die):
    threading.Timer(0.5, die).start()


def _with_its_writes_unsent(die):
    """Its exchange kernel is waiting when it dies, so its domain sees a rank that was busy on its rail."""
    _loopback.plugin().loopback_set_delay(10**8, 10**8)
    _at_any_time(die)


def _with_its_rows_unsent(die):
    """Its flags say that it has sent them."""
    _loopback.plugin().loopback_hold_signalled(10**8)
    _at_any_time(die)


def _until_killed(rank, setup, problem, victim, moment, timeout, backend, port, died_at, pipe):
    """Rank 0 hosts the store, as it does without a launcher. Nobody closes the group."""

    def die():
        died_at.value = time.monotonic()  # The clock is the whole machine's.
        os.kill(os.getpid(), signal.SIGKILL)

    os.environ |= shared_gpu_environment(rank) | {"GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for _ in range(setup.size - 1):
            port.put(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", port.get())
    dist.init_process_group(backend, store=store, rank=rank, world_size=setup.size)
    mine = problem.local(rank, setup.device)
    warm_up(rank, setup, problem, "fused")
    group = setup.group(problem, timeout=timeout)
    for _ in range(3):
        step(group, mine)
    group.check()
    host_barrier()
    if rank == victim:
        time.sleep(0.2)  # The others have yet to read that barrier from the store.
        moment(die)
    while (error := caught(group, lambda: step(group, mine))) is None:
        pass
    seconds = time.monotonic() - died_at.value
    if (moment, setup.device) == (_between_ops, "cpu"):
        with pytest.raises(torch_ep.PeerTimeoutError, match=rf"rank {victim} did not reach reset\(\)"):
            group.reset()
    pipe.send((error, seconds, float(torch.ones(4, device=setup.device).sum())))


def _kill(on, start_method, victim, moment, timeout, backend="gloo"):
    if on.setup.gin:
        _loopback.build()  # or skips
    context = multiprocessing.get_context(start_method)
    shared = on.setup, make(on, experts=12), victim, moment, timeout, backend
    shared += context.SimpleQueue(), context.RawValue("d")
    pipes = [context.Pipe(duplex=False) for _ in range(on.size)]
    workers = [context.Process(target=_until_killed, args=(rank, *shared, pipes[rank][1])) for rank in range(on.size)]
    try:
        for worker, (_, theirs) in zip(workers, pipes, strict=True):
            worker.start()
            theirs.close()
        survivors = sorted(set(range(on.size)) - {victim})
        for rank in survivors:
            assert pipes[rank][0].poll(200)
            error, seconds, total = pipes[rank][0].recv()
            assert isinstance(error, torch_ep.PeerTimeoutError), error
            ops = ("mega_moe",) if moment is _between_ops else ("mega_moe", "mega_moe backward")
            assert str(error).startswith(tuple(f"rank {victim} did not reach {op} within {timeout} s" for op in ops))
            assert seconds < timeout + 5
            assert total == 4
        for rank in survivors:
            workers[rank].join(20)
            assert workers[rank].exitcode == 0
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


@over(gloo(3) + processes(3) + [COLLECTIVES_2X2] + gin((2, 2))[:1])
@pytest.mark.parametrize("victim", [0, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_between_ops(on, victim):
    # A fork would skip the interpreter's exit, which must be prompt too.
    _kill(on, "spawn", victim, _between_ops, 2, "nccl" if on.setup == COLLECTIVES_2X2 else "gloo")


# Below, the timeout is over 5 s, so that waiting for two would show. Rows cross on gloo, since a rank that dies inside
# an NCCL transfer is left to NCCL.


@over([GLOO_2X2, *processes(3), COLLECTIVES_2X2, *gin((2, 2), (4, 1))[1:3]])
def test_at_any_time(on, forks):
    _kill(on, forks, 1, _at_any_time, 6)


@over(gin((2, 2))[:1])
@pytest.mark.parametrize("moment", [_with_its_writes_unsent, _with_its_rows_unsent])
def test_inside_an_exchange(on, forks, moment):
    _kill(on, forks, 1, moment, 6)
