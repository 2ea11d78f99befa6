"""`ep::dispatch`, `ep::_count` and `ep::_dispatch_backward`."""

from typing import Any

import torch
from torch import Tensor

from torch_ep.backends._contract import Call, Dispatched
from torch_ep.backends._signature import Signature
from torch_ep.meta import _dispatch as meta
from torch_ep.ops import _groups, _handles, _library


def send(x: Tensor, like: Tensor, arguments: meta.Arguments | meta.QuantizedArguments, format: str) -> Dispatched:
    """Dispatches the rows `x`, which stand for tokens like `like`."""
    _, hidden, top_k = meta.check(like, arguments, arguments.capacity)
    entry = _groups.find(arguments.group, x)
    entry.check_sizes("dispatch", hidden, top_k, arguments.local_experts)
    call = entry.counted_call(arguments.headroom, Signature(arguments.tag, x.dtype, format), arguments.serial)
    with entry.turn:
        routed = entry.backend("dispatch", x, call, arguments).dispatch(
            x, arguments.expert_ids, arguments.expert_weights, arguments.capacity, arguments.align, call
        )
        _handles.issue(routed.handle, entry)
    return routed


def _run(arguments: meta.Arguments) -> tuple[Tensor, ...]:
    routed = send(arguments.x, arguments.x, arguments, "")
    return routed.rows, routed.weights, routed.counts, routed.offsets, *routed.handle


def _run_count(arguments: meta.CountArguments) -> Tensor:
    x, ids = arguments.x, arguments.expert_ids
    _, hidden, top_k = meta.check(x, arguments, 0)
    entry = _groups.find(arguments.group, x)
    entry.check_sizes("dispatch", hidden, top_k, arguments.local_experts)
    call = Call(arguments.headroom, Signature(arguments.tag, x.dtype))
    with entry.turn:
        return entry.backend("count", x, call, arguments).count(ids, arguments.align, call)


def _run_backward(
    rows: Tensor, weights: Tensor, tables: list[Tensor], group: str, headroom: int, tag: int = 0, serial: int = 0
) -> tuple[Tensor, Tensor]:
    op = "dispatch backward"
    _, hidden, top_k = meta.check_backward(rows, weights, tables)
    entry = _groups.find_again(group, rows, serial)
    entry.check_sizes(op, hidden, top_k)
    call = Call(headroom, Signature(tag, rows.dtype))
    with entry.turn:
        handle = _handles.accept(op, tables, entry, serial)
        return entry.backend(op, rows, call, (rows, weights, tables)).dispatch_backward(rows, weights, handle, call)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, below: _library.Below, arguments: meta.Arguments, *_: Tensor | None) -> tuple[Tensor, ...]:
        rows, _weights, _counts, _offsets, origins, slots = outputs = below(arguments)
        ctx.save_for_backward(origins, slots)
        _library.remember(ctx, arguments, rows)
        return outputs

    @staticmethod
    def backward(ctx: Any, rows: Tensor, weights: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        _library.check_backward("dispatch")
        x, expert_weights = dispatch_backward(rows, weights, ctx.saved_tensors, *ctx.call)
        return _library.gradients(meta.TABLE, x=x, expert_weights=expert_weights)


dispatch = _library.define(meta.SCHEMA, _run, meta.fake, meta.TABLE, _Dispatch)
count = _library.define(meta.COUNT_SCHEMA, _run_count, meta.fake_count, meta.COUNT_TABLE)
dispatch_backward = _library.define(meta.BACKWARD_SCHEMA, _run_backward, meta.fake_backward)
