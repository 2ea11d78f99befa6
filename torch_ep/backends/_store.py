"""Waiting for other ranks through a `torch.distributed` store, without blocking in it."""

import io
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from torch_ep.backends._faults import Fault

LINGER = 0.4  # seconds that rank 0 holds a fault back: it may host the store and exit, before the others have read it
STORE_IS_GONE = "the process group's store, which rank 0 or its launcher hosts, is gone"

_NOTHING = b"?"  # No key holds it.
_LONGEST_PAUSE = 0.05  # seconds
_PAUSE_PER_RANK = 25e-6  # seconds: about what a store takes for one request, so that polls cannot swamp it


def peek(store: dist.Store, key: str) -> bytes | None:
    """One request, which neither waits for the key nor makes it."""
    value = store.compare_set(key, _NOTHING, _NOTHING)  # type: ignore[arg-type]
    return None if value == _NOTHING else value


def records(store: dist.Store, key: str) -> Iterator[Any]:
    """The pickles that have been appended to `key`."""
    data = peek(store, key) or b""
    stream = io.BytesIO(data)
    while stream.tell() < len(data):
        yield pickle.load(stream)


def polls(timeout: float, pollers: int) -> Iterator[None]:
    """Yields at once, then after pauses of a sixteenth of the time so far, and last when `timeout` has passed."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < timeout:
        time.sleep(max(min(waited / 16, _LONGEST_PAUSE), pollers * _PAUSE_PER_RANK))
        yield


def absence(op: str, absent: Sequence[int], reporter: int, timeout: float, detail: str = "") -> Fault:
    """Names the first absent rank, and lists the others."""
    if len(absent) > 1:
        detail = f"also absent: {', '.join(map(str, absent[1:]))}"
    return Fault(kind="timeout", op=op, rank=absent[0], reporter=reporter, limit=round(timeout * 1000), detail=detail)


class GatheringStore(dist.Store):
    """Stands in for the store while a library connects, if all its ranks write in step and then read each other's keys.

    Each write is one `gather`, and reads are local. So the library's waits get the gather's deadline, and the real
    store is asked a few times per rank instead of once per pair of ranks.
    """

    def __init__(self, gather: Callable[[Any], Iterable[Any]], rename: Callable[[str], str] = str) -> None:
        super().__init__()
        self._gather: Any = gather
        self._rename = rename
        self._values: dict[str, bytes] = {}

    def finish(self) -> None:
        """The library may keep its store, which must not keep the caller alive."""
        self._gather = None

    def set(self, key: str, value: Any) -> None:
        self._values.update(self._gather((self._rename(key), value)))

    def add(self, key: str, value: int) -> int:
        key = self._rename(key)
        total = int(self._values.get(key, 0)) + (sum(self._gather(value)) if value else 0)
        self._values[key] = str(total).encode()
        return total

    def get(self, key: str) -> bytes:
        return self._values[self._rename(key)]

    def check(self, keys: list[str]) -> bool:
        return all(self._rename(key) in self._values for key in keys)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        if not self.check(keys):
            raise RuntimeError(f"a rank waited for {keys}, which its peers had not written in step with it")
