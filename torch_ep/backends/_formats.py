"""FP8 and MXFP4 in plain PyTorch, for one matrix of rows. MXFP4 is uint8 throughout."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_ep.meta._quantized import FP8_BLOCK, MXFP4_BLOCK, blocks

_FP8_MAX = 448.0
_LEAST_AMAX = 1e-30  # so that a block of zeros has a scale with a finite inverse
_NAN_EXPONENT = 255
_TOP_EXPONENT = 252  # the largest whose sixfold is finite in float32 and bfloat16


def canonical(data: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """A checked pair, in the dtypes and shape that back ends take. Only FP8's e8m0 scales are copied."""
    if scales.dtype == torch.float32:
        return _viewed(data, torch.float8_e4m3fn), scales
    if data.dtype == torch.float8_e4m3fn:
        return data, scales.view(torch.float8_e8m0fnu).float()
    return _viewed(data, torch.uint8).flatten(scales.dim() - 1), _viewed(scales, torch.uint8)


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def to_fp8(values: Tensor, square: bool) -> tuple[Tensor, Tensor]:
    """A scale for every 128 values of a row, or if `square` of 128 rows."""
    rows, width = values.shape
    values = values.float()
    most = pad(values.abs(), (0, -width % FP8_BLOCK)).unflatten(1, (blocks(width), FP8_BLOCK)).amax(2)
    if square:
        most = pad(most, (0, 0, 0, -rows % FP8_BLOCK)).unflatten(0, (blocks(rows), FP8_BLOCK)).amax(1)
    scales = most.clamp(min=_LEAST_AMAX) / _FP8_MAX
    return (values / _spread(scales, rows, width, square)).to(torch.float8_e4m3fn), scales


def from_fp8(data: Tensor, scales: Tensor, square: bool, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    return (data.to(wide) * _spread(scales, data.shape[0], data.shape[1], square)).to(dtype)


def fp8_row_bytes(hidden: int) -> int:
    """A token travels as one row: its H bytes, then its scales, then padding to a multiple of 16 bytes."""
    return -(-(hidden + 4 * blocks(hidden)) // 16) * 16


def pack_fp8(data: Tensor, scales: Tensor, carrier: torch.dtype) -> Tensor:
    """Such rows, viewed as `carrier`, for code that only copies them."""
    (tokens, hidden), data = data.shape, data.view(torch.uint8)
    scales = scales.new_empty(scales.shape).copy_(scales).view(torch.uint8)  # `contiguous` may keep a size 1's stride
    padding = data.new_zeros(tokens, fp8_row_bytes(hidden) - hidden - scales.shape[1])
    return torch.cat([data, scales, padding], 1).view(carrier)


def unpack_fp8(rows: Tensor, hidden: int) -> tuple[Tensor, Tensor]:
    """Views of the data and the scales."""
    scales = rows.view(torch.float32)[:, hidden // 4 :]
    return rows.view(torch.float8_e4m3fn)[:, :hidden], scales[:, : blocks(hidden)]


def to_fp8_rows(x: Tensor) -> Tensor:
    return pack_fp8(*to_fp8(x, False), x.dtype)


def _spread(scales: Tensor, rows: int, width: int, square: bool) -> Tensor:
    """Each value's scale."""
    return _repeat(_repeat(scales.T, rows).T.contiguous() if square else scales, width)


def _repeat(scales: Tensor, width: int) -> Tensor:
    """A short last block is joined on. Sliced off a whole one, Inductor's CPU loops leave it unwritten (torch 2.13)."""
    whole, rest = width // FP8_BLOCK, width % FP8_BLOCK
    spread = scales[:, :whole].repeat_interleave(FP8_BLOCK, 1)
    return torch.cat([spread, scales[:, whole:].expand(-1, rest)], 1) if rest else spread


def to_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each scale is the least power of two that brings its block within 6. Values round to nearest, ties to even."""
    groups = values.float().unflatten(1, (values.shape[1] // MXFP4_BLOCK, MXFP4_BLOCK))
    most = groups.abs().amax(2, keepdim=True)
    finite = most.isfinite()
    # 6 is 1.5 * 2 ** 2, and a mantissa above 1.5 carries into the exponent.
    exponents = (((most.view(torch.int32) + 0x3FFFFF) >> 23) - 2).clamp(0, _TOP_EXPONENT)
    sizes = torch.where(finite, groups.abs() * _power(254 - exponents), 0)
    codes = torch.where(
        sizes < 2, (2 * sizes).round(), torch.where(sizes < 4, sizes.round() + 2, (sizes / 2).round() + 4)
    )
    nibbles = (codes.clamp(max=7) + 8 * groups.signbit()).flatten(1)
    data = nibbles[:, 0::2] + 16 * nibbles[:, 1::2]
    return data.to(torch.uint8), torch.where(finite, exponents, _NAN_EXPONENT).squeeze(2).to(torch.uint8)


def from_mxfp4(data: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    nibbles = torch.stack([data & 15, data >> 4], 2).flatten(1).unflatten(1, (exponents.shape[1], MXFP4_BLOCK))
    codes = (nibbles & 7).to(torch.promote_types(dtype, torch.float32))
    sizes = torch.maximum(codes / 2, torch.maximum(codes - 2, 2 * codes - 8))  # 0, 0.5, 1, 1.5, 2, 3, 4, 6
    scales = torch.where(exponents == _NAN_EXPONENT, math.nan, _power(exponents.int()))
    return (torch.where(nibbles > 7, -sizes, sizes) * scales[:, :, None]).flatten(1).to(dtype)


def _power(exponents: Tensor) -> Tensor:
    """Exactly 2 ** (exponents - 127), from int32."""
    return (exponents << 23).clamp(min=1 << 22).view(torch.float32)


def matrix(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """One expert's matrix, from either format."""
    return from_fp8(data, scales, True, dtype) if scales.dtype == torch.float32 else from_mxfp4(data, scales, dtype)
