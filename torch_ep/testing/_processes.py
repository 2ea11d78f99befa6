"""Ranks as processes."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torch_ep._compat.symmetric_memory import SHARED_GPU
from torch_ep.ops import _groups
from torch_ep.testing._errors import unfinished, with_rank

_T = TypeVar("_T")
_HOST = "127.0.0.1"


def shared_gpu_environment(rank: int) -> dict[str, str]:
    """What a process must set, before it uses CUDA, to share a GPU with other ranks."""
    return {
        SHARED_GPU: "1",
        # NCCL refuses two ranks of one host on one GPU, so each poses as a host, and they talk over loopback.
        "NCCL_HOSTID": f"torch_ep{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }


class Pool:
    """Processes with a default process group, which run one function after another. A failure closes the pool."""

    def __init__(self, world_size: int, device: str, process_backend: str | None, start_method: str = "spawn") -> None:
        gpus = torch.cuda.device_count() if device == "cuda" else 0
        if device == "cuda" and not gpus:
            raise ValueError('device="cuda" needs a GPU, and torch sees none')
        backend = process_backend or ("nccl" if gpus else "gloo")
        self.closed = False
        self._store = dist.TCPStore(_HOST, 0, is_master=True, wait_for_workers=False)
        self._pipes: list[Connection] = []
        self._processes = []
        context: Any = multiprocessing.get_context(start_method)
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, world_size, self._store.port, backend, gpus))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, fn: Callable[..., _T], args: tuple[Any, ...], timeout: float) -> list[_T]:
        job = pickle.dumps((fn, args))
        deadline = time.monotonic() + timeout
        results: dict[int, _T] = {}
        try:
            for pipe in self._pipes:
                with contextlib.suppress(OSError):  # A dead rank is reported below.
                    pipe.send_bytes(job)
            while waiting := {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in results}:
                ready = wait(list(waiting), max(deadline - time.monotonic(), 0))
                if not ready:
                    raise unfinished(waiting.values(), timeout)
                results |= {rank: self._receive(rank) for pipe, rank in waiting.items() if pipe in ready}
        except BaseException:
            self.close(patience=0)
            raise
        return [results[rank] for rank in range(len(results))]

    def close(self, patience: float = 10.0) -> None:
        self.closed = True
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + patience
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        for process in self._processes:
            process.join()

    def _receive(self, rank: int) -> Any:
        try:
            trace, outcome = pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, OSError):
            self._processes[rank].join(5)
            raise RuntimeError(f"rank {rank} died with exit code {self._processes[rank].exitcode}") from None
        if trace is not None:
            raise with_rank(outcome, rank) from RuntimeError(f"on rank {rank}:\n{trace}")
        return outcome

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _serve(pipe: Connection, rank: int, world_size: int, port: int, backend: str, gpus: int) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if 0 < gpus < world_size:
        os.environ.update(shared_gpu_environment(rank))
    if gpus:
        torch.cuda.set_device(rank % gpus)
    torch.set_num_threads(max(torch.get_num_threads() // world_size, 1))
    dist.init_process_group(backend, store=dist.TCPStore(_HOST, port), rank=rank, world_size=world_size)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send_bytes(_run(pipe.recv_bytes(), rank))
    if dist.is_initialized():
        dist.destroy_process_group()


def _run(job: bytes, rank: int) -> bytes:
    """A pickled pair: None and the result, or a traceback and the exception."""
    try:
        fn, args = pickle.loads(job)
        result = pickle.dumps((None, fn(rank, *args)))
        _groups.current.scope.close()
        return result
    except BaseException as error:
        trace = traceback.format_exc()
        with contextlib.suppress(Exception):  # Not every exception survives pickling.
            return pickle.dumps((trace, pickle.loads(pickle.dumps(error))))
        return pickle.dumps((trace, RuntimeError(f"{type(error).__name__}: {error}")))
    finally:
        sys.stdout.flush()


def _follow_parent() -> None:
    """A rank must not outlive a parent that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
