"""The layer across ranks in stock PyTorch: a row for each slot goes to its expert by `all_to_all`, and comes back.

T tokens, H hidden, K top-k, L experts per rank, N rows.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from torch_ep.testing import reference_moe


def stock_experts(rows: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """`rows` [N, H], each through the one of this rank's experts that `ids` [N] names."""
    ids, order = ids.sort()
    offsets = torch.searchsorted(ids, torch.arange(len(down), device=ids.device), right=True).to(torch.int32)
    gate, up = grouped_mm(rows[order], gate_up.mT, offs=offsets).chunk(2, dim=1)
    return grouped_mm(silu(gate) * up, down.mT, offs=offsets)[_inverse(order)]


def exact_experts(rows: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return reference_moe(rows, ids[:, None], rows.new_ones(len(rows), 1), gate_up, down)


class AllToAllMoE:
    """Called like `stock_moe`, on every rank of the default process group. Between the collectives it may compile."""

    def __init__(self, experts: Callable[..., Tensor] = stock_experts, compiled: bool = False) -> None:
        steps: list[Callable[..., Any]] = [_sort, experts, _sum]
        if compiled:
            torch.compiler.reset()  # Each shape gets its own static graphs, without reaching the limit on recompiles.
            steps = [torch.compile(step, fullgraph=True, dynamic=False) for step in steps]
        self._sort, self._experts, self._sum = steps

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        ranks, local = dist.get_world_size(), len(down)
        rows, slot_of_row, sent = self._sort(x, ids, ranks * local)
        came = torch.empty_like(sent)
        dist.all_to_all_single(came, sent)
        to_each, from_each = torch.stack([sent, came]).view(2, ranks, local).sum(-1).tolist()
        rows = _Trade.apply(rows, to_each, from_each)
        local_ids = torch.arange(local, device=x.device).repeat(ranks).repeat_interleave(came, output_size=len(rows))
        rows = _Trade.apply(self._experts(rows, local_ids, gate_up, down), from_each, to_each)
        return self._sum(rows, slot_of_row, weights)


def _sort(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows by expert, the slot of each, and how many each expert has."""
    expert_of_row, slot_of_row = ids.flatten().sort()
    starts = torch.searchsorted(expert_of_row, torch.arange(experts + 1, device=x.device))
    return x[slot_of_row // ids.shape[1]], slot_of_row, starts.diff()


def _sum(rows: Tensor, slot_of_row: Tensor, weights: Tensor) -> Tensor:
    return (rows[_inverse(slot_of_row)].view(*weights.shape, -1) * weights[..., None]).sum(dim=1).to(rows.dtype)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        ctx.way_back = from_each, to_each
        came = rows.new_empty((sum(from_each), rows.shape[1]))
        dist.all_to_all_single(came, rows.contiguous(), from_each, to_each)
        return came

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Trade.apply(grad, *ctx.way_back), None, None
