"""CUDA graphs for ranks of any form."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from torch_ep import _members
from torch_ep.testing._stages import Phases

_T = TypeVar("_T")
_lock = threading.Lock()  # Beginning and ending a capture update torch's random generator, which threads share.


def capture(fn: Callable[[], _T]) -> Callable[[], _T]:
    """Records `fn()` in a CUDA graph, and returns a function that replays it. Every rank calls both.

    `fn` runs once before it is recorded, to load its kernels. Each replay returns the same tensors, refilled.
    Unlike `torch.cuda.graph`, this also works for the threads of `run_ranks`.
    """
    if _members.thread.make is not None:
        return _capture(fn, _members.thread.make())
    caller, side = torch.cuda.current_stream(), torch.cuda.Stream()  # The default stream cannot be captured.
    side.wait_stream(caller)
    with torch.cuda.stream(side):
        replay = _capture(fn, _members.Alone())
    caller.wait_stream(side)
    return replay


def _capture(fn: Callable[[], _T], members: _members.Alone) -> Callable[[], _T]:
    # Ranks that share a stream share a graph, which the first of them handles.
    graph = torch.cuda.CUDAGraph() if not isinstance(members.runner, Phases) or members.rank == 0 else None
    fn()
    torch.cuda.current_stream().synchronize()
    members.gather(None)
    if graph is not None:
        with _lock:
            graph.capture_begin(capture_error_mode="relaxed")
    try:
        members.gather(None)
        result = fn()
        members.gather(None)
    except BaseException:
        if graph is not None:
            with _lock, contextlib.suppress(RuntimeError):  # A stream left capturing would fail all later work.
                graph.capture_end()
        raise
    if graph is not None:
        with _lock:
            graph.capture_end()
    members.gather(None)

    meet = members.runner.meet if members.runner else lambda: None

    def replay() -> _T:
        meet()
        if graph is not None:
            graph.replay()
        meet()
        return result

    return replay
