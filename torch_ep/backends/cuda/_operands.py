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


class Operand(NamedTuple):
    """`count` matrices of `lines` lines of `width` contiguous elements, read in boxes of `box_lines` lines."""

    address: int
    width: int
    lines: int
    count: int
    line_stride: int  # elements
    count_stride: int
    box_lines: int = C.kBox

    @classmethod
    def ring(cls, address: int, width: int, rows: int, windows: int, box_lines: int) -> "Operand":
        return cls(address, width, rows, windows, width, rows * width, box_lines)


@functools.lru_cache(maxsize=4096)
def tensor_maps(operands: tuple[Operand | None, ...]) -> Any:
    """The kernels' `Maps`. It holds addresses and shapes only, so weights are still read in place on each call."""
    cu = driver()
    maps = ctypes.create_string_buffer(C.kMaps * _MAP_BYTES)
    for index, operand in enumerate(operands):
        if operand is None or not operand.address:
            continue
        encoded = check(
            cu.cuTensorMapEncodeTiled(
                cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                3,
                operand.address,
                [cu.cuuint64_t(size) for size in (operand.width, operand.lines, operand.count)],
                [cu.cuuint64_t(2 * stride) for stride in (operand.line_stride, operand.count_stride)],
                [cu.cuuint32_t(size) for size in (C.kBox, operand.box_lines, 1)],
                [cu.cuuint32_t(1)] * 3,
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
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
    biased: bool = False,
) -> Source:
    return Source.of(
        file,
        dtype,
        hidden=hidden,
        intermediate=intermediate,
        interleaved=interleaved,
        gate_up_transposed=gate_up_transposed,
        down_transposed=down_transposed,
        biased=biased,
        # Narrow experts get through rows so fast that the pull needs the fifth stage's shared memory more.
        stages=5 if intermediate >= 512 else 4,
    )


class Weights:
    """The experts' tensors as the kernels take them. Only one whose strides TMA cannot express is copied."""

    def __init__(self, experts: Experts) -> None:
        self._kept: list[Tensor] = []
        self.count, self.hidden, self.intermediate = experts.down.shape
        gate_up_transposed, down_transposed = experts.gate_up.stride(1) == 1, experts.down.stride(1) == 1
        gate = self._matrix(experts.gate_up, gate_up_transposed)
        up: Operand | None = None
        if experts.up is not None:
            up = self._matrix(experts.up, gate_up_transposed)
        elif not experts.interleaved:
            address, width, lines, count, *strides = gate
            half = self.intermediate
            shape = (half, lines) if gate_up_transposed else (width, half)
            gate = Operand(address, *shape, count, *strides)
            up = Operand(address + 2 * half * (1 if gate_up_transposed else strides[0]), *shape, count, *strides)
        self.operands = gate, up, self._matrix(experts.down, down_transposed)
        self.biases = self._bias(experts.gate_up_bias), self._bias(experts.down_bias)
        self.transposed = gate_up_transposed, down_transposed
        self._variant = self.hidden, self.intermediate, up is None, *self.transposed, any(self.biases)
        self._dtype = experts.down.dtype

    def source(self, file: str) -> Source:
        return gemm_source(file, self._dtype, *self._variant)

    def _matrix(self, matrix: Tensor, transposed: bool) -> Operand:
        if transposed:
            matrix = matrix.mT
        (count, lines, width), (count_stride, line_stride, step) = matrix.shape, matrix.stride()
        if count == 1:
            count_stride = line_stride * lines
        if step != 1 or not (line_stride and count_stride) or (line_stride | count_stride | matrix.data_ptr() // 2) % 8:
            return self._matrix(matrix.clone(memory_format=torch.contiguous_format), False)
        self._kept.append(matrix)
        return Operand(matrix.data_ptr(), width, lines, count, line_stride, count_stride)

    def _bias(self, bias: Tensor | None) -> int:
        if bias is None:
            return 0
        if not bias.is_contiguous() or bias.data_ptr() % 16:
            bias = bias.clone(memory_format=torch.contiguous_format)
        self._kept.append(bias)
        return bias.data_ptr()
