"""The layout of the workspace, which peers can reach, and of each call's scratch, which they cannot."""

import ctypes
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ep.backends._contract import Config
from torch_ep.backends.cuda._source import C


@functools.lru_cache(maxsize=1024)
def offsets_of(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Where each part begins, and the end."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // 256) * 256)
    return tuple(offsets)


class Workspace(NamedTuple):
    """Offsets. What a rank publishes and what peers push never overlap, which makes reuse safe between any two ops."""

    # Zeroed by `reset()`
    status: int  # a fault record, then the pulse that beats while the rank waits for its rail
    rounds: int
    flags: int
    # Written once
    peers: int
    # Published
    starts: int
    sorted: int
    tokens: int
    grads: int
    # Pushed by peers
    results: int
    scalars: int
    end: int

    @classmethod
    def of(cls, config: Config, parts: int = 1) -> "Workspace":
        """`config` is one domain's. Its tokens are `parts` equal blocks, one from each domain of the group."""
        ranks = config.ranks_per_domain
        tokens, slots = config.max_tokens * config.hidden * 2, config.max_tokens * config.top_k
        control = ctypes.sizeof(C.FaultRecord) + 4, C.kTags * 2 * 4, (1 + C.kTags * 2 * ranks) * 4, ranks * 8
        # A rank alone reads its inputs in place, and keeps its results in scratch.
        peers, rails = ranks > 1, parts > 1
        routing = starts_bytes(config.num_experts * parts) * peers, slots * 8 * peers
        rows = tokens * (peers or rails)
        # Between ops, a rail borrows `results` for the tokens and gradients that it is about to send.
        results = tokens * max(config.top_k * peers, 2 * rails)
        return cls(*offsets_of((*control, *routing, rows, rows, results, slots * 4 * peers)))


def starts_bytes(experts: int) -> int:
    return (experts + 2) * 4


def carve(device: torch.device, *sizes: int) -> tuple[Tensor, list[int]]:
    """One allocation, to be kept until its last kernel is queued, and the address of each part (0 if it is empty)."""
    offsets = offsets_of(sizes)
    memory = torch.empty(offsets[-1], dtype=torch.uint8, device=device)
    base = memory.data_ptr()
    return memory, [base + offset if size else 0 for offset, size in zip(offsets, sizes, strict=False)]


def as_rows(tensor: Tensor) -> Tensor:
    """The matrix itself if the copy engine can read its rows, else a copy."""
    if tensor.stride(1) == 1 and tensor.stride(0) % 8 == 0 and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
