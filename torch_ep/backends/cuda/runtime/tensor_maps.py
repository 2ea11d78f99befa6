"""Tensor maps, which describe matrices to the GPU's tensor memory accelerator (TMA)."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_ep.backends.cuda.runtime.driver import check, driver

MAP_BYTES = 128
_ANYWHERE = 1 << 20  # Encoding wants an aligned address, and reads nothing there.


class MapShape(NamedTuple):
    """A stack of matrices with contiguous lines, and the box that one load reads. Widths and strides are bytes."""

    width: int
    lines: int
    matrices: int
    line_stride: int
    matrix_stride: int
    box_width: int
    box_lines: int
    swizzled: bool = True  # within the width of a box
    read_once: bool = False


def encode(target: int, shape: MapShape) -> Callable[[int], tuple[Any, ...]]:
    """Writes a map at `target`, which is 64-byte aligned. Returns the driver call that points it at an address."""
    cu = driver()
    ctypes.memmove(target, _encoded(shape), MAP_BYTES)
    return functools.partial(cu.cuTensorMapReplaceAddress, cu.CUtensorMap(_ptr=target))


@functools.lru_cache(maxsize=4096)
def _encoded(shape: MapShape) -> bytes:
    cu = driver()
    swizzle = f"{shape.box_width}B" if shape.swizzled else "NONE"
    # A miss in L2 fetches the next line too, unless that would be evicted before it is read.
    promotion = 128 if shape.read_once else 256
    encoded = check(
        cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,  # The kernels count in words, whatever they hold.
            3,
            _ANYWHERE,
            [cu.cuuint64_t(size) for size in (shape.width // 2, shape.lines, shape.matrices)],
            [cu.cuuint64_t(stride) for stride in (shape.line_stride, shape.matrix_stride)],
            [cu.cuuint32_t(size) for size in (shape.box_width // 2, shape.box_lines, 1)],
            [cu.cuuint32_t(1)] * 3,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}B"),
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)
