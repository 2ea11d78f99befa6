"""Moving and summing rows within one rank. Nothing here adds with atomics, so every result is deterministic."""

import math

import torch
from torch import Tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def round_up(counts: Tensor, align: int) -> Tensor:
    return (counts + align - 1) // align * align


def nans(like: Tensor, *shape: int) -> Tensor:
    return like.new_full(shape, math.nan)


def fresh(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.new_empty(values.shape, dtype=dtype).copy_(values)


def with_zero_row(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])


def scatter(rows: Tensor, places: Tensor, length: int, fill: int) -> Tensor:
    return rows.new_full((length, *rows.shape[1:]), fill).index_copy_(0, places, rows)


def bounds(keys: Tensor, count: int) -> Tensor:
    """Where each of the keys 0 to `count` starts in sorted `keys`. On the CPU."""
    return torch.searchsorted(keys, torch.arange(count + 1, device=keys.device)).cpu()


def places_by_expert(counts: Tensor, starts: Tensor, total: int) -> Tensor:
    """Where rows that arrive by rank, then expert, belong. `counts` is [ranks, experts], and `starts` per expert."""
    runs = counts.flatten()
    shifts = (starts + counts.cumsum(0) - counts).flatten() - (runs.cumsum(0) - runs)
    return torch.arange(total, device=counts.device) + shifts.repeat_interleave(runs, output_size=total)


def sum_slots(rows: Tensor, weights: Tensor | None, places: Tensor) -> Tensor:
    """Each token's sum in slot order. `weights` and `places` are [tokens, slots]."""
    total = rows.new_zeros(len(places), rows.shape[1], dtype=wide(rows.dtype))
    for slot in range(places.shape[1]):
        term = rows[places[:, slot]]
        total += term if weights is None else term * weights[:, slot, None]
    return total.to(rows.dtype)
