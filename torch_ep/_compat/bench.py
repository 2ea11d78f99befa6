"""The private torch names that only the benchmark uses. None has a public form in torch 2.11 to 2.16."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def keep_stream_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


@contextlib.contextmanager
def allocator_trace(device: torch.device) -> Iterator[list[dict[str, Any]]]:
    """Yields a list that, once the block has ended, holds what the allocator did within it."""
    events: list[dict[str, Any]] = []
    torch.cuda.memory._record_memory_history(context=None, stacks="python", clear_history=True)
    try:
        yield events
        events += torch.cuda.memory._snapshot()["device_traces"][device.index]
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def label_allocations(label: str) -> None:
    """This thread's events in the trace get `label` as their "user_metadata" from now on."""
    torch.cuda.memory._set_memory_metadata(label)
