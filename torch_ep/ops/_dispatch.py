"""`ep::dispatch`, `ep::_count` and `ep::_dispatch_backward`."""

from typing import Any

import torch
from torch import Tensor

from torch_ep.backends._contract import Handle
from torch_ep.meta import _dispatch as meta
from torch_ep.ops import _groups, _library, _torch


def _run(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    group: str,
    local_experts: int,
    capacity: int,
    headroom: int = 2,
    align: int = 1,
    anchor: Tensor | None = None,
) -> tuple[Tensor, ...]:
    _, hidden, top_k = meta.check(x, expert_ids, expert_weights, local_experts, capacity, headroom, align)
    backend = _library.fitting_backend("dispatch", group, x, hidden, top_k, local_experts)
    *outputs, handle = backend.dispatch(x, expert_ids, expert_weights, capacity, align, headroom)
    return (*outputs, *handle)


def _run_count(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, group: str, local_experts: int, headroom: int, align: int
) -> Tensor:
    _, hidden, top_k = meta.check(x, expert_ids, expert_weights, local_experts, 0, headroom, align)
    backend = _library.fitting_backend("dispatch", group, x, hidden, top_k, local_experts)
    return backend.count(expert_ids, align, headroom)


def _run_backward(
    rows: Tensor, weights: Tensor, handle: list[Tensor], group: str, headroom: int
) -> tuple[Tensor, Tensor]:
    backend = _groups.backend(group, "dispatch backward", rows)
    return backend.dispatch_backward(rows, weights, Handle(*handle), headroom)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        keys: _torch.KeySet,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        group: str,
        local_experts: int,
        capacity: int,
        headroom: int = 2,
        align: int = 1,
        anchor: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        outputs = _torch.below_autograd(
            dispatch, keys, x, expert_ids, expert_weights, group, local_experts, capacity, headroom, align
        )
        ctx.save_for_backward(*outputs[4:])
        _library.remember_group(ctx, group, headroom)
        return outputs

    @staticmethod
    def backward(ctx: Any, rows: Tensor, weights: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        _library.check_backward("dispatch", ctx)
        x, expert_weights = dispatch_backward(rows, weights, ctx.saved_tensors, ctx.group, ctx.headroom)
        return None, x, None, expert_weights, *[None] * 6


dispatch: _torch.Op = _library.define(meta.SCHEMA, _run, meta.fake, _Dispatch, weights_at=2)
count = _library.define(meta.COUNT_SCHEMA, _run_count, meta.fake_count, weights_at=2)
dispatch_backward = _library.define(meta.BACKWARD_SCHEMA, _run_backward, meta.fake_backward)
