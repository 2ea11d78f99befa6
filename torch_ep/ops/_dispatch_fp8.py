"""`ep::_dispatch_quantized`: a token's bytes and scales travel as one narrower 16-bit row, which back ends copy."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ep.backends import _formats
from torch_ep.meta import _dispatch as meta
from torch_ep.meta._quantized import refuse_gradient
from torch_ep.ops import _dispatch, _library
from torch_ep.ops._entry import refuse_freed


def _run(arguments: meta.QuantizedArguments) -> tuple[Tensor, ...]:
    like = meta.check_fp8(arguments.data, arguments.scales, arguments.expert_weights, arguments.source)
    meta.check(like, arguments, arguments.capacity)
    refuse_freed("dispatch", (arguments.data, arguments.scales))
    data, scales = _formats.canonical(arguments.data, arguments.scales)
    routed = _dispatch.send(_formats.pack_fp8(data, scales, like.dtype), like, arguments, "FP8 tokens")
    row_data, row_scales = (each.new_empty(arguments.capacity, each.shape[1]) for each in (arguments.data, scales))
    for output, part in zip((row_data, row_scales), _formats.unpack_fp8(routed.rows, like.shape[1]), strict=True):
        output.view(torch.int32).copy_(part.view(torch.int32))  # Copies of four bytes are faster than copies of one.
    source = meta.rows_source(arguments)
    if source.numel():
        source[0, 0].fill_(math.nan)  # its one element
    return row_scales, row_data, routed.weights, routed.counts, routed.offsets, *routed.handle, source


class _DispatchQuantized(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, below: _library.Below, arguments: meta.QuantizedArguments, *_: Tensor | None
    ) -> tuple[Tensor, ...]:
        refuse_gradient("dispatch", "x", arguments.data, arguments.scales)
        scales, data, weights, _counts, _offsets, origins, slots, source = outputs = below(arguments)
        ctx.save_for_backward(origins, slots)
        _library.remember(ctx, arguments, weights)
        ctx.has_source = arguments.source is not None
        ctx.mark_non_differentiable(scales, data, *[] if ctx.has_source else [source])
        ctx.set_materialize_grads(False)  # or backward would fill a second `data` with zeros
        ctx.shape, ctx.dtypes = (
            data.shape,
            (source.dtype if ctx.has_source else meta.carrier(weights.dtype), weights.dtype),
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _library.check_backward("dispatch")
        _scales, _data, weights, *_, rows = grads
        origins, _slots = handle = ctx.saved_tensors
        rows_dtype, weights_dtype = ctx.dtypes
        # The peers still expect this rank.
        if weights is None:
            weights = origins.new_zeros(ctx.shape[0], dtype=weights_dtype)
        if rows is None:
            rows = origins.new_zeros(ctx.shape, dtype=rows_dtype)
        # The kernels take router weights in float32 or in the rows' dtype.
        wide = weights if weights_dtype == rows_dtype else weights.float()
        x, expert_weights = _dispatch.dispatch_backward(rows, wide, handle, *ctx.call)
        return _library.gradients(
            meta.QUANTIZED_TABLE, source=x if ctx.has_source else None, expert_weights=expert_weights
        )


def _without_source(*args: Any) -> tuple[Tensor, ...]:
    *outputs, _source = dispatch_quantized(*args)
    return tuple(outputs)


dispatch_quantized = _library.define(
    meta.QUANTIZED_SCHEMA, _run, meta.fake_quantized, meta.QUANTIZED_TABLE, _DispatchQuantized
)
_library.define_alias(meta.FP8_SCHEMA, _without_source)
