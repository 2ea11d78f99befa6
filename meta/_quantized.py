"""The quantised formats, and their checks. The dtype of the scales tells the formats apart when the data is bytes."""

import torch
from torch import Tensor

from . import _checks

FP8_BLOCK = 128
MXFP4_BLOCK = 32

_DATA = {
    "FP8": (torch.float8_e4m3fn, torch.uint8),
    "MXFP4": (torch.float4_e2m1fn_x2, torch.uint8, torch.int8),
}
_ANY_DATA = _DATA["FP8"] + _DATA["MXFP4"]
_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)
_SCALES = {"FP8": (torch.float32, *_EXPONENTS), "MXFP4": _EXPONENTS}


def blocks(size: int) -> int:
    """How many FP8 blocks cover `size` values."""
    return (size + FP8_BLOCK - 1) // FP8_BLOCK


def is_fp8(data: Tensor, scales: Tensor) -> bool:
    return data.dtype == torch.float8_e4m3fn or (data.dtype == torch.uint8 and scales.dtype == torch.float32)


def describe(op: str, name: str, data: Tensor, scales: Tensor) -> tuple[str, tuple[int, ...]]:
    """The format of rows or of a stack of matrices, and the shape of the values that they stand for."""
    if data.dtype not in _ANY_DATA:
        _checks.one_of(op, f"{name}.data", data, _ANY_DATA)
    shape = tuple(data.shape)
    if is_fp8(data, scales):
        kind = "FP8"
    else:
        kind = "MXFP4"
        if len(shape) == 4 and not _checks.known(shape[3] != MXFP4_BLOCK // 2):
            shape = (*shape[:2], shape[2] * shape[3])
    if len(shape) not in (2, 3):
        legend = "[T, H] or [L, out, in]" if kind == "FP8" else "[T, H/2], [L, out, in/2] or [L, out, in/32, 16]"
        raise ValueError(f"{op}: {kind} {name}.data must be {legend}, got {list(data.shape)}")

    if kind == "MXFP4":
        shape = (*shape[:-1], 2 * shape[-1])
        if _checks.known(shape[-1] % MXFP4_BLOCK != 0):
            raise ValueError(f"{op}: MXFP4 {name} has rows of {shape[-1]} values, which must be a multiple of 32")
        legend, wanted = "one for every 32 values of a row", (*shape[:-1], shape[-1] // MXFP4_BLOCK)
    elif len(shape) == 2:
        legend, wanted = "one for every 128 values of a row", (shape[0], blocks(shape[1]))
    else:
        legend, wanted = "one for every 128 x 128 block", (shape[0], blocks(shape[1]), blocks(shape[2]))
    _checks.beside(op, f"{kind} {name}.scales", scales, legend, wanted, _SCALES[kind], data.device)
    return kind, shape


def refuse_gradient(op: str, name: str, *parts: Tensor | None) -> None:
    """For grad mode, where leaving a gradient out in silence would look like training."""
    if any(part is not None and part.requires_grad for part in parts):
        raise ValueError(
            f"{op}: the data or scales of {name} require grad, but quantised tensors get no gradient; "
            "detach them, or call under torch.no_grad()"
        )


# It raises unless `grad` is all zeros, and returns a zero for the graph to depend on.
SCALES_SCHEMA = "_refuse_scale_gradient(Tensor grad) -> Tensor"


def fake_refusal(grad: Tensor) -> Tensor:
    return grad.new_zeros(())
