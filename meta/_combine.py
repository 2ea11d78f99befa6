"""`combine` and its backward."""

import torch
from torch import Tensor

from . import _checks

SCHEMA = (
    "combine(Tensor rows, Tensor[] handle, str group, SymInt headroom=2, Tensor? weights=None, Tensor? anchor=None) "
    "-> Tensor"
)
BACKWARD_SCHEMA = "_combine_backward(Tensor tokens, Tensor[] handle, str group, SymInt headroom) -> Tensor"


def check(rows: Tensor, handle: list[Tensor], headroom: int, weights: Tensor | None) -> tuple[int, int, int]:
    """T, H and K."""
    count, hidden = _checks.matrix("combine", "rows", rows, "[N, H]")
    if len(handle) != 2 or handle[0].dim() != 1 or handle[1].dim() != 2:
        shapes = [list(tensor.shape) for tensor in handle]
        raise ValueError(f"combine: handle must be what dispatch returned, [N] and [T, K], got {shapes}")
    origins, slots = handle
    if _checks.known(count != origins.shape[0]):
        raise ValueError(f"combine: rows has {count} rows, but the dispatch of this handle gave {origins.shape[0]}")
    tokens, top_k = slots.shape
    device = rows.device
    _checks.beside("combine", "handle[0]", origins, "[N]", (count,), (torch.int32,), device)
    _checks.beside("combine", "handle[1]", slots, "[T, K]", (tokens, top_k), (torch.int32,), device)
    if weights is not None:
        _checks.beside("combine", "weights", weights, "[N]", (count,), (torch.float32, rows.dtype), device)
    _checks.in_range("combine", "headroom", headroom, 0)
    return tokens, hidden, top_k


def fake(
    rows: Tensor,
    handle: list[Tensor],
    group: str,
    headroom: int = 2,
    weights: Tensor | None = None,
    anchor: Tensor | None = None,
) -> Tensor:
    tokens, hidden, _ = check(rows, handle, headroom, weights)
    return rows.new_empty(tokens, hidden)


def fake_backward(tokens: Tensor, handle: list[Tensor], group: str, headroom: int) -> Tensor:
    return tokens.new_empty(handle[0].shape[0], tokens.shape[1])
