"""`ep::combine` and `ep::_combine_backward`."""

from typing import Any

import torch
from torch import Tensor

from torch_ep.backends._contract import Handle
from torch_ep.meta import _combine as meta
from torch_ep.ops import _groups, _library, _torch


def _run(
    rows: Tensor,
    handle: list[Tensor],
    group: str,
    headroom: int = 2,
    weights: Tensor | None = None,
    anchor: Tensor | None = None,
) -> Tensor:
    _, hidden, top_k = meta.check(rows, handle, headroom, weights)
    backend = _library.fitting_backend("combine", group, rows, hidden, top_k)
    return backend.combine(rows, weights, Handle(*handle), headroom)


def _run_backward(tokens: Tensor, handle: list[Tensor], group: str, headroom: int) -> Tensor:
    return _groups.backend(group, "combine backward", tokens).combine_backward(tokens, Handle(*handle), headroom)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        keys: _torch.KeySet,
        rows: Tensor,
        handle: list[Tensor],
        group: str,
        headroom: int = 2,
        weights: Tensor | None = None,
        anchor: Tensor | None = None,
    ) -> Tensor:
        y = _torch.below_autograd(combine, keys, rows, handle, group, headroom, weights)
        ctx.save_for_backward(rows if weights is not None and weights.requires_grad else None, weights, *handle)
        _library.remember_group(ctx, group, headroom)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _library.check_backward("combine", ctx)
        rows, weights, *handle = ctx.saved_tensors
        grad_rows, grad_weights = combine_backward(grad, handle, ctx.group, ctx.headroom), None
        if weights is not None:
            # Padding may hold NaN, in rows and in weights, so it is masked by selection.
            real = handle[0] >= 0
            if rows is not None:
                wide = torch.promote_types(rows.dtype, torch.float32)
                grad_weights = torch.where(real, (grad_rows.to(wide) * rows).sum(1), 0).to(weights.dtype)
            grad_rows.mul_(torch.where(real, weights, 0)[:, None])  # in float32 or wider, rounded once
        return None, grad_rows, None, None, None, grad_weights, None


combine: _torch.Op = _library.define(meta.SCHEMA, _run, meta.fake, _Combine, weights_at=4)
combine_backward = _library.define(meta.BACKWARD_SCHEMA, _run_backward, meta.fake_backward)
