"""`ep::combine` and `ep::_combine_backward`."""

from typing import Any

import torch
from torch import Tensor

from torch_ep.backends._contract import Call, Handle
from torch_ep.backends._signature import Signature
from torch_ep.meta import _combine as meta
from torch_ep.ops import _groups, _handles, _library


def _run(arguments: meta.Arguments) -> Tensor:
    _, hidden, top_k = meta.check(arguments)
    rows = arguments.rows
    entry = _groups.find(arguments.group, rows)
    entry.check_sizes("combine", hidden, top_k)
    call = Call(arguments.headroom, Signature(arguments.tag, rows.dtype))
    with entry.turn:
        handle = _handles.accept("combine", arguments.handle, entry)
        return entry.backend("combine", rows, call, arguments).combine(rows, arguments.weights, handle, call)


def _run_backward(
    tokens: Tensor, tables: list[Tensor], group: str, headroom: int, tag: int = 0, serial: int = 0
) -> Tensor:
    op = "combine backward"
    _, hidden, top_k = meta.check_backward(tokens, tables)
    entry = _groups.find_again(group, tokens, serial)
    entry.check_sizes(op, hidden, top_k)
    call = Call(headroom, Signature(tag, tokens.dtype))
    with entry.turn:
        handle = _handles.accept(op, tables, entry, serial)
        return entry.backend(op, tokens, call, (tokens, tables)).combine_backward(tokens, handle, call)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, below: _library.Below, arguments: meta.Arguments, *_: Tensor | None) -> Tensor:
        y, weights = below(arguments), arguments.weights
        rows = arguments.rows if weights is not None and weights.requires_grad else None
        ctx.save_for_backward(rows, weights, *arguments.handle)
        _library.remember(ctx, arguments, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _library.check_backward("combine")
        rows, weights, *handle = ctx.saved_tensors
        grad_rows, grad_weights = combine_backward(grad, handle, *ctx.call), None
        if weights is not None:
            meta.check_saved(grad_rows, rows, weights)
            # Padding may hold NaN, in rows and in weights, so it is masked by selection.
            real = Handle(*handle).origins >= 0
            if rows is not None:
                wide = torch.promote_types(rows.dtype, torch.float32)
                grad_weights = torch.where(real, (grad_rows.to(wide) * rows).sum(1), 0).to(weights.dtype)
            grad_rows.mul_(torch.where(real, weights, 0)[:, None])  # in float32 or wider, rounded once
        return _library.gradients(meta.TABLE, rows=grad_rows, weights=grad_weights)


combine = _library.define(meta.SCHEMA, _run, meta.fake, meta.TABLE, _Combine)
combine_backward = _library.define(meta.BACKWARD_SCHEMA, _run_backward, meta.fake_backward)
