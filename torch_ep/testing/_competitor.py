"""The kernels of csrc/competitor.cu, on the current GPU. Their first use waits for running kernels to end."""

import ctypes
import functools
import time

import torch

from torch_ep.backends.cuda.runtime.compile import Source
from torch_ep.backends.cuda.runtime.driver import kernel, make_current

_SOURCE = Source.of("competitor.cu")
_SHARED_BYTES = 200 * 1024
_QUEUED, _HOLDING, _RELEASED, _EXPIRED = range(4)
_FEW_SMS = 16  # With fewer left free, each might be alone in its GPC, and then no cluster fits.
_START_TIMEOUT = 60.0
_GRID_BARRIER_SECONDS = 0.05

_running: list["Competitor"] = []  # Their pinned memory must outlive their kernels.


class Competitor:
    """Once launched, holds `count` SMs for `seconds`, or until the `with` block ends."""

    def __init__(self, count: int, seconds: float, stream: torch.cuda.Stream | None = None) -> None:
        device = torch.cuda.current_device()
        sms = torch.cuda.get_device_properties(device).multi_processor_count
        if not 1 <= count <= sms:
            raise ValueError(f"count must be from 1 to the GPU's {sms} SMs, got {count}")
        self._stream = _side_stream(device) if stream is None else stream
        self._seconds = seconds
        self._cluster = 2 if sms - count < _FEW_SMS and count % 2 == 0 else 0
        self._words = torch.zeros(1 + count, dtype=torch.int32, device="cpu", pin_memory=True)
        self._states = self._words.numpy()[1:]

    def launch(self) -> None:
        _launch("ep_hold_sms", self._stream, len(self._states), self._words, self._seconds, self._cluster)
        _running[:] = [other for other in _running if (other._states < _RELEASED).any()] + [self]

    def wait_until_holding(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while (self._states == _QUEUED).any():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the competitor did not get {len(self._states)} SMs within {_START_TIMEOUT:g} s")

    @property
    def holding(self) -> bool:
        return bool((self._states == _HOLDING).all())

    def __enter__(self) -> "Competitor":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._words[0] = 1
        self._stream.synchronize()


def hold_sms(count: int, seconds: float, *, stream: torch.cuda.Stream | None = None) -> Competitor:
    """Launches a competitor, by default on a side stream, and returns at once."""
    competitor = Competitor(count, seconds, stream)
    competitor.launch()
    return competitor


def grid_barrier_finishes(blocks: int) -> bool:
    """Whether a kernel that needs `blocks` SMs at once gets them."""
    words = torch.zeros(2, dtype=torch.int32, device="cuda")
    _launch("ep_grid_barrier", torch.cuda.current_stream(), blocks, words, _GRID_BARRIER_SECONDS)
    return words.tolist() == [blocks, 0]


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # It gets the next free SM, ahead of an op's waiting blocks.


def _launch(
    name: str, stream: torch.cuda.Stream, blocks: int, words: torch.Tensor, seconds: float, cluster: int = 0
) -> None:
    device = stream.device.index
    most = torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]
    shared = min(_SHARED_BYTES, most)
    make_current(device)
    arguments = ctypes.c_void_p(words.data_ptr()), ctypes.c_int64(int(seconds * 1e9))
    kernel(_SOURCE, name, device)(stream.cuda_stream, blocks, 1, shared, *arguments, cluster=cluster)
