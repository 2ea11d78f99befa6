"""Ranks as threads of one process, on one GPU."""

import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ep import _members
from torch_ep.backends.collective import Network
from torch_ep.ops import _groups
from torch_ep.testing._errors import unfinished, with_rank
from torch_ep.testing._stages import Phases, Streams

_T = TypeVar("_T")
_PATIENCE = 600.0  # seconds that a thread waits for its peers, outside any group
_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_MAX_STREAMS = 32  # CUDA's most hardware queues, and the size of torch's pool of streams


class _Room:
    """Where the threads of one run meet."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.store = dist.HashStore()
        self._meeting = threading.Barrier(size)
        self._changed = threading.Condition()
        self._values: dict[int, Any] = {}
        self._gone: int | None = None
        self._abandoned = False

    def meet(self, timeout: float) -> None:
        # Once a meeting has failed the ranks are out of step, and none waits again before the next gather.
        with contextlib.suppress(threading.BrokenBarrierError):
            self._meeting.wait(min(timeout, threading.TIMEOUT_MAX))
        if self._abandoned:
            raise SystemExit  # Ends this thread before it launches a barrier that would hold the GPU until its timeout.

    def gather(self, rank: int, value: Any) -> list[Any]:
        with self._changed:
            self._meeting.abort()  # After a fault, a peer may be in an op that this rank has skipped.
            values = self._values
            values[rank] = value
            if len(values) == self.size:
                self._values = {}
                if self._gone is None:
                    self._meeting = threading.Barrier(self.size)
                self._changed.notify_all()
            self._changed.wait_for(lambda: len(values) == self.size or self._gone is not None)
            if len(values) < self.size:
                raise RuntimeError(f"rank {self._gone} has ended, and rank {rank} still waits for it")
            return [values[each] for each in range(self.size)]

    def leave(self, rank: int, failed: bool) -> None:
        with self._changed:
            self._abandoned |= failed
            if self._gone is None:
                self._gone = rank
            self._meeting.abort()
            self._changed.notify_all()


class _Threads(_members.Alone):
    def __init__(self, room: _Room, rank: int, how: str) -> None:
        self.rank = rank
        self.global_ranks = list(range(room.size))
        self._how = how
        self._room = room
        self.runner = self._runner(_PATIENCE)
        self._shared: list[Tensor] = []

    def gather(self, value: Any) -> list[Any]:
        return self._room.gather(self.rank, value)

    def allocate(self, nbytes: int, device: torch.device) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    def share(self, nbytes: int, device: torch.device) -> tuple[Tensor, list[int]]:
        memories = self.gather(self.allocate(nbytes, device))
        # As between processes, a rank's memory stays valid until its peers have finished with it too.
        self._shared += memories
        for memory in memories if self._how == "streams" else ():
            memory.record_stream(torch.cuda.current_stream(device))
        return memories[self.rank], [memory.data_ptr() for memory in memories]

    @contextlib.contextmanager
    def connecting(self, timeout: float) -> Iterator[None]:
        self.runner = self._runner(timeout)
        yield

    def _runner(self, timeout: float) -> Streams:
        return (Phases if self._how == "phases" else Streams)(functools.partial(self._room.meet, timeout))

    def network(self) -> Network | None:
        return Network(self._room.store, None) if self._room.size > 1 else None


@contextlib.contextmanager
def workspaces_from(allocate: Callable[[int, int], Tensor]) -> Iterator[None]:
    """A group that this thread's rank makes in the block gets its workspace from `allocate(rank, bytes)`."""
    usual: Any = _members.thread.make

    def make() -> _Threads:
        members = usual()
        members.allocate = lambda nbytes, device: allocate(members.rank, nbytes)
        return members

    _members.thread.make = make
    try:
        yield
    finally:
        _members.thread.make = usual


def _streams(world_size: int, how: str) -> list[torch.cuda.Stream]:
    if how == "streams":
        # Streams that share a hardware queue wait for each other, which deadlocks a barrier between them.
        if not torch.cuda.is_initialized():
            os.environ.setdefault(_QUEUES, str(_MAX_STREAMS))
        queues = min(int(os.environ.get(_QUEUES, "8")), _MAX_STREAMS)
        if world_size > queues:
            raise ValueError(
                f'how="streams" has room for {queues} ranks, got world_size={world_size}; '
                f'set {_QUEUES}={_MAX_STREAMS} before CUDA starts, or use how="phases"'
            )
    if not torch.cuda.is_available():
        raise ValueError('device="cuda" needs a GPU, and torch sees none')
    torch.cuda.synchronize()  # The arguments were made on another stream.
    return [torch.cuda.Stream() for _ in range(world_size)] if how == "streams" else [torch.cuda.Stream()] * world_size


def run_threads(
    fn: Callable[..., _T], world_size: int, args: tuple[Any, ...], how: str, device: str, timeout: float
) -> list[_T]:
    streams = _streams(world_size, how) if device == "cuda" else []
    room = _Room(world_size)
    outcomes: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()

    def run(rank: int) -> None:
        _members.thread.make = lambda: _Threads(room, rank, how)
        _groups.current.scope = _groups.Scope()
        try:
            if streams:
                torch.cuda.set_device(streams[rank].device)
                torch.cuda.set_stream(streams[rank])
            # Autograd has one thread per GPU for all ranks, which would wait in the first rank's barrier for ever.
            with torch.autograd.set_multithreading_enabled(False):
                result = fn(rank, *args)
            if streams:
                streams[rank].synchronize()
            _groups.current.scope.close()
        except BaseException as error:
            outcomes.put((rank, None, error))
            room.leave(rank, failed=True)
        else:
            outcomes.put((rank, result, None))
            room.leave(rank, failed=False)

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(world_size)]
    for thread in threads:
        thread.start()
    results: dict[int, _T] = {}
    deadline = time.monotonic() + timeout
    try:
        while len(results) < world_size:
            rank, results[rank], error = outcomes.get(timeout=max(deadline - time.monotonic(), 0))
            if error is not None:
                break
    except queue.Empty:
        late = set(range(world_size)) - set(results)
        room.leave(min(late), failed=True)
        raise unfinished(late, timeout) from None
    finally:
        deadline = time.monotonic() + 1  # A thread cannot be killed, so one that is stuck is left behind.
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
    if error is not None:
        raise with_rank(error, rank)
    return [results[rank] for rank in range(world_size)]
