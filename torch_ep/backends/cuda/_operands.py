"""Describes weights and rings to TMA, and picks the variant of a GEMM kernel that reads them."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ep.backends._contract import Experts
from torch_ep.backends.cuda._compile import Source
from torch_ep.backends.cuda._launch import check, driver
from torch_ep.backends.cuda._source import C

_MAP_BYTES = 128
_NARROW = 512  # intermediate features, below which moving rows costs more than multiplying them


class Operand(NamedTuple):
    """Matrices of `lines` lines of `width` contiguous words, read in boxes of `box_lines` lines.

    TMA sees 16-bit words, whatever they hold.
    """

    address: int
    width: int
    lines: int
    matrices: int
    line_stride: int
    count_stride: int
    box_lines: int = C.kBox
    box_width: int = C.kBox
    swizzled: bool = True  # within the width of a box

    @classmethod
    def ring(cls, address: int, width: int, rows: int, windows: int, box_lines: int) -> "Operand":
        return cls(address, width, rows, windows, width, rows * width, box_lines)


@functools.lru_cache(maxsize=4096)
def tensor_maps(operands: tuple[Operand | None, ...], read_once: bool) -> Any:
    """The kernels' `Maps`. It holds addresses and shapes only, so weights are still read in place on each call."""
    cu = driver()
    # A miss in L2 fetches the next line too, unless that would be evicted before it is read.
    promotion = getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{128 if read_once else 256}B")
    maps = ctypes.create_string_buffer(C.kMaps * _MAP_BYTES)
    for index, operand in enumerate(operands):
        if operand is None or not operand.address:
            continue
        swizzle = f"{2 * operand.box_width}B" if operand.swizzled else "NONE"
        encoded = check(
            cu.cuTensorMapEncodeTiled(
                cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                3,
                operand.address,
                [cu.cuuint64_t(size) for size in (operand.width, operand.lines, operand.matrices)],
                [cu.cuuint64_t(2 * stride) for stride in (operand.line_stride, operand.count_stride)],
                [cu.cuuint32_t(size) for size in (operand.box_width, operand.box_lines, 1)],
                [cu.cuuint32_t(1)] * 3,
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
                promotion,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        ctypes.memmove(ctypes.addressof(maps) + index * _MAP_BYTES, encoded.getPtr(), _MAP_BYTES)
    return maps


@functools.cache
def gemm_source(
    file: str,
    dtype: torch.dtype,
    hidden: int,
    intermediate: int,
    interleaved: bool = False,
    gate_up_transposed: bool = False,
    down_transposed: bool = False,
    weight_bits: int = 16,
    gathers: bool = False,
) -> Source:
    return Source.of(
        file,
        dtype,
        hidden=hidden,
        intermediate=intermediate,
        interleaved=interleaved,
        gate_up_transposed=gate_up_transposed,
        down_transposed=down_transposed,
        weight_bits=weight_bits,
        gathers=gathers,
        # Quantised forwards have larger stages. Narrow experts get through rows so fast that
        # the pull needs the fifth stage's room more.
        stages=4 if file.startswith("forward_fp") or (intermediate < _NARROW and not gathers) else 5,
    )


class Weights:
    """The experts' tensors as the kernels take them. Only one whose strides TMA cannot express is copied."""

    def __init__(self, experts: Experts, dtype: torch.dtype, forward: bool) -> None:
        self.copied = False
        self._kept: list[Tensor] = []
        self.bits = {torch.float8_e4m3fn: 8, torch.uint8: 4}.get(experts.down.dtype, 16)
        self.count, self.hidden = experts.down.shape[:2]
        self.intermediate = half = experts.down.shape[2] * (2 if self.bits == 4 else 1)
        self.cooperative = forward and self.bits < 16  # the tile shape of a quantised forward
        self.file = f"forward_fp{self.bits}" if self.cooperative else "forward" if forward else "backward"
        side = C.kBox * (1 + self.cooperative)
        self._box = side, side * self.bits // 16, forward or self.bits == 16
        self.transposed = [self.bits == 16 and matrix.stride(1) == 1 for matrix in (experts.gate_up, experts.down)]

        gate = self._matrix(experts.gate_up, self.transposed[0])
        up: Operand | None = None
        if experts.up is not None:
            up = self._matrix(experts.up, self.transposed[0])
        elif not experts.interleaved:
            gate = gate._replace(width=half) if self.transposed[0] else gate._replace(lines=half)
            up = gate._replace(address=gate.address + 2 * half * (1 if self.transposed[0] else gate.line_stride))
        self.operands = gate, up, self._matrix(experts.down, self.transposed[1])
        self.biases = self._bias(experts.gate_up_bias), self._bias(experts.down_bias)
        self.scales: tuple[Any, ...] = ()
        if experts.gate_up_scales is not None and experts.down_scales is not None:
            up_scales = (experts.gate_up_scales, half) if experts.up_scales is None else (experts.up_scales, 0)
            self.scales = (
                self._scales(experts.gate_up_scales, 0, gate.lines, self.hidden),
                self._scales(*up_scales, half, self.hidden),
                self._scales(experts.down_scales, 0, self.hidden, half),
            )
        # Whether rows in this rank's memory can skip the ring. A router weight's gradient reads it for `down_bias`.
        narrow = self.bits == 16 and half < _NARROW and self.hidden % C.kBox == 0
        self.can_gather = narrow and experts.down_bias is None
        self._variant = dtype, self.hidden, half, up is None, *self.transposed, self.bits

    def source(self, file: str, gathers: bool) -> Source:
        return gemm_source(f"{file}.cu", *self._variant, gathers)

    def _copy(self, tensor: Tensor) -> Tensor:
        self.copied = True
        self._kept.append(tensor.clone(memory_format=torch.contiguous_format))
        return self._kept[-1]

    def _matrix(self, matrix: Tensor, transposed: bool) -> Operand:
        if transposed:
            matrix = matrix.mT
        (count, lines, width), (count_stride, line_stride, step) = matrix.shape, matrix.stride()
        if count == 1:
            count_stride = line_stride * lines
        width, line_stride, count_stride = (matrix.element_size() * each for each in (width, line_stride, count_stride))
        if step != 1 or not (line_stride and count_stride) or (line_stride | count_stride | matrix.data_ptr()) % 16:
            return self._matrix(self._copy(matrix), False)
        return Operand(matrix.data_ptr(), width // 2, lines, count, line_stride // 2, count_stride // 2, *self._box)

    def _scales(self, scales: Tensor, first_line: int, lines: int, columns: int) -> Any:
        # Where all lines of exponents could begin on a word, the kernels count on it.
        word = 4 if self.bits == 4 and (self.hidden | self.intermediate) % 128 == 0 else 1
        if scales.stride(2) != 1 or (scales.data_ptr() | scales.stride(0) | scales.stride(1)) % word:
            scales = self._copy(scales)
        return C.Scales(scales.data_ptr(), scales.stride(0), scales.stride(1), first_line, lines, columns)

    def _bias(self, bias: Tensor | None) -> int:
        if bias is None:
            return 0
        if not bias.is_contiguous() or bias.data_ptr() % 16:
            bias = self._copy(bias)
        return bias.data_ptr()
