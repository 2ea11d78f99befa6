"""Quantised tensors. T tokens, H hidden; a weight is L matrices of `out` rows of `in` values."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_ep._compat import tracing
from torch_ep.backends import _formats
from torch_ep.meta import _checks
from torch_ep.meta import _quantized as meta
from torch_ep.ops import _scales


class _Pair(NamedTuple):
    data: Tensor
    scales: Tensor


class Quantized(_Pair):
    """Narrow values, and the scales that multiply them.

    FP8 is `float8_e4m3fn` data with float32 scales: one for every 128 x 128 block of a weight [L, out, in], or for
    every 128 values of a row of tokens [T, H]. Edge blocks may be short. The scales may also be `float8_e8m0fnu`, or
    its uint8 exponents.

    MXFP4 is [L, out, in/2] or [L, out, in/32, 16] `float4_e2m1fn_x2` data, low nibble first, with [L, out, in/32]
    `float8_e8m0fnu` scales. A checkpoint's uint8 or int8 data and uint8 scales mean the same.

    Attributes:
        source: For tokens, a [T, H] tensor that the gradient of their values flows into, as if nothing had been
            rounded. Autograd would round a gradient of `data` to FP8. `quantize` and `dispatch` set it.
    """

    source: Tensor | None = None


tracing.name_for_export(Quantized, "torch_ep.Quantized")
torch.serialization.add_safe_globals([Quantized])


class _OnlyThroughSource(torch.autograd.Function):
    """Ties scales to their source, so that a pair that has lost it, or is used without it, does not pass for frozen."""

    @staticmethod
    def forward(ctx: Any, scales: Tensor, source: Tensor) -> Tensor:
        ctx.traced = torch.compiler.is_compiling()  # A trace sends every output a gradient.
        ctx.shape, ctx.dtype = source.shape, source.dtype
        if not ctx.traced:
            ctx.set_materialize_grads(False)
        return scales.clone() if ctx.traced else scales.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        if grad is None:
            return None, None
        if not ctx.traced:
            raise RuntimeError(_scales.LOST)
        return None, _scales.refuse_gradient(grad).to(ctx.dtype).expand(ctx.shape)


def made_from(data: Tensor, scales: Tensor, source: Tensor, trains: bool) -> Quantized:
    """`trains`: this rank's tokens need their gradient, and not only its peers' may."""
    if trains and scales.dtype == torch.float32:
        scales = _OnlyThroughSource.apply(scales, source)
    tracing.show_attributes()
    pair = Quantized(data, scales)
    pair.source = source
    return pair


def parts(op: str, name: str, pair: Quantized) -> tuple[Tensor, Tensor]:
    """Data and scales for an op: as bytes, since tools such as `opcheck` cannot compare or copy narrow floats."""
    for field, part in (("data", pair.data), ("scales", pair.scales)):
        if not isinstance(part, Tensor):
            raise TypeError(f"{op}: {name}.{field} must be of type Tensor, got {type(part).__name__}")
    data, scales = pair.data, pair.scales if pair.source is None else pair.scales.detach()
    if (data.dtype == torch.float8_e4m3fn) != (scales.dtype == torch.float32):
        return data, scales  # As bytes they would pass for the other format.
    return _bytes(data), _bytes(scales)


def _bytes(part: Tensor) -> Tensor:
    narrow = part.dtype in (torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    return part.view(torch.uint8) if narrow and not part.requires_grad else part  # A view would hide it from the check.


def quantize(tensor: Tensor, format: Literal["fp8", "mxfp4"]) -> Quantized:
    """Rounds a weight [L, out, in], or tokens [T, H], to the nearest values of a format.

    Tokens get their gradient straight through the rounding. A weight gets none.

    Args:
        tensor: For "mxfp4", its last size must be a multiple of 32.
        format: With "fp8" a block's scale is its largest magnitude over 448. With "mxfp4" it is the least power of two
            that brings the block within 6. A NaN or an infinity spoils its own block only.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"quantize: tensor must be of type Tensor, got {type(tensor).__name__}")
    if format not in ("fp8", "mxfp4"):
        raise ValueError(f"quantize: format must be 'fp8' or 'mxfp4', got {format!r}")
    _checks.strided("quantize", "tensor", tensor)
    _checks.one_of("quantize", "tensor", tensor, _checks.FLOATS)
    if tensor.dim() not in (2, 3) or (tensor.dim() == 3 and tensor.shape[0] == 0):
        raise ValueError(f"quantize: tensor must be [T, H], or [L, out, in] with L > 0, got {list(tensor.shape)}")
    if format == "mxfp4" and tensor.shape[-1] % meta.MXFP4_BLOCK != 0:
        raise ValueError(f"quantize: 'mxfp4' needs a last size that is a multiple of 32, got {list(tensor.shape)}")

    def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
        data, scales = _formats.to_fp8(rows, tensor.dim() == 3) if format == "fp8" else _formats.to_mxfp4(rows)
        return data.contiguous(), scales.contiguous()

    if tensor.dim() == 2:
        data, scales = rounded(tensor.detach())
    else:  # One matrix at a time bounds the float32 temporaries.
        pairs = [rounded(matrix) for matrix in tensor.detach().unbind()]
        data, scales = torch.stack([pair[0] for pair in pairs]), torch.stack([pair[1] for pair in pairs])
    if format == "mxfp4":
        data, scales = data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    if tensor.dim() == 3 or not torch.is_grad_enabled():
        return Quantized(data, scales)
    # Frozen tokens still say in which dtype the gradients of their peers' tokens travel.
    source = tensor if tensor.requires_grad else tensor.new_zeros(()).expand_as(tensor)
    return made_from(data, scales, source, tensor.requires_grad)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, scales: Tensor, source: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = source.dtype
        rows = _rows(data, scales, dtype)
        # Torch 2.11's compiler drops the gradient of an output that a last `to` with nothing to do has passed on.
        return rows.clone() if torch.compiler.is_compiling() else rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, None]:
        return None, None, grad.to(ctx.dtype), None


def _rows(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if scales.dtype == torch.float32:
        return _formats.from_fp8(data, scales, False, dtype)
    return _formats.from_mxfp4(data, scales, dtype)


def dequantize(quantized: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that `quantized` stands for, [L, out, in] or [T, H], as `dtype`."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"dequantize: quantized must be of type Quantized, got {type(quantized).__name__}")
    if dtype not in _checks.FLOATS:
        raise TypeError(f"dequantize: dtype must be {' or '.join(map(str, _checks.FLOATS))}, got {dtype}")
    _, shape = meta.describe("dequantize", "quantized", *parts("dequantize", "quantized", quantized))
    data, scales = _formats.canonical(quantized.data, quantized.scales)
    if len(shape) == 3:
        return torch.stack([_formats.matrix(data[expert], scales[expert], dtype) for expert in range(shape[0])])
    source = quantized.source
    if source is None or not source.requires_grad:
        return _rows(data, scales, dtype)
    return _StraightThrough.apply(data, scales.detach(), source, dtype)
