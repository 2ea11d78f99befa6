"""Keeps memory alive for as long as a CUDA graph points into it.

A capture gives its graph a user object, which CUDA destroys after the graph, its copies and their launches have ended.
The destructor runs on a thread of CUDA's, where Python must not, so it is libc's `sem_post`.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_ep.backends.cuda.runtime.driver import check, driver

_SEMAPHORE_BYTES = 32  # sizeof(sem_t)
_postponed: list[tuple["Graphs", Callable[[], None]]] = []


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


class Graphs:
    """The graphs that point into one thing."""

    def __init__(self) -> None:
        # Of each graph, by its capture. Not Python's memory: a graph may outlive the interpreter.
        self._semaphores: dict[int, ctypes.c_void_p] = {}

    def note(self, stream: int) -> None:
        """For a stream that is being captured."""
        cu, libc = driver(), _libc()
        status, _, capture, graph, *_ = cu.cuStreamGetCaptureInfo(cu.CUstream(stream))
        check((status,))
        if int(capture) in self._semaphores:
            return
        self._forget_dead()
        semaphore = ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES))
        libc.sem_init(semaphore, 0, 0)
        destructor = cu.CUhostFn(ctypes.cast(libc.sem_post, ctypes.c_void_p).value)
        flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        marker = check(cu.cuUserObjectCreate(semaphore.value, destructor, 1, flags))
        check(cu.cuGraphRetainUserObject(graph, marker, 1, cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))
        self._semaphores[int(capture)] = semaphore

    def when_gone(self, release: Callable[[], None]) -> None:
        """Calls `release` now or, if a graph lives, in the first `release_unused` after the last has gone."""
        _postponed.append((self, release))
        release_unused()

    def _forget_dead(self) -> bool:
        """Returns whether none is left."""
        for capture, semaphore in list(self._semaphores.items()):
            if _libc().sem_trywait(semaphore) == 0:
                _libc().free(self._semaphores.pop(capture))
        return not self._semaphores


def release_unused() -> None:
    if _postponed and torch.cuda.is_current_stream_capturing():
        return  # Releasing waits for the GPU, which would end the capture.
    for _ in range(len(_postponed)):
        try:
            graphs, release = entry = _postponed.pop(0)
        except IndexError:  # Another thread, or a finalizer in this one, has taken the rest.
            return
        if graphs._forget_dead():
            release()
        else:
            _postponed.append(entry)
