"""Launches the kernels of `grouped.cu` and `activate.cu`, which read the experts' offsets on the device.

I intermediate, L experts per rank, N rows.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_ep.backends._contract import Experts
from torch_ep.backends._grouped import ActivationGradients, Matrices, Term
from torch_ep.backends.cuda import runtime
from torch_ep.backends.cuda.runtime.compile import Source
from torch_ep.backends.cuda.runtime.structs import declarations
from torch_ep.meta._quantized import blocks

P = declarations("portable/params.cuh")

_BITS = {torch.bfloat16: 16, torch.float16: 16, torch.float8_e4m3fn: 8, torch.uint8: 4}
_PIECE = 8  # the values that a thread writes at once
_RESERVED_SHARED = 1024  # bytes that CUDA takes beside each block's
_ACTIVATE_BLOCKS = 4  # per SM


def intermediate_of(experts: Experts) -> int:
    return Matrices(experts.down, transposed=True).outputs


def gemm_source(
    dtype: torch.dtype, *, small: bool, row_bits: int = 16, matrix_bits: int = 16, transposed: bool = False
) -> Source:
    formats = {"row_bits": row_bits, "matrix_bits": matrix_bits}
    return Source.of("grouped.cu", dtype, products=False, small=small, transposed=transposed, **formats)


def products_source(dtype: torch.dtype) -> Source:
    return Source.of("grouped.cu", dtype, products=True, small=False)


def activate_source(dtype: torch.dtype, intermediate: int, functor: str, interleaved: bool) -> Source:
    unused = {"hidden": 0, "gate_up_transposed": False, "down_transposed": False}
    return Source.of(
        "activate.cu", dtype, intermediate=intermediate, activation=functor, interleaved=interleaved, **unused
    )


@dataclasses.dataclass(frozen=True)
class KernelGrouped:
    """A `Grouped` that never syncs. A row's bits depend on no other row."""

    offsets: Tensor  # [L] int32
    small: bool  # whether experts are expected to have one small tile of rows. It changes no bit
    first_row: int = 0

    def beyond(self, rows: int) -> "KernelGrouped":
        return dataclasses.replace(self, first_row=rows)

    def linear(
        self, terms: Sequence[Term], biases: Tensor | None, dtype: torch.dtype, adapter: Term | None = None
    ) -> Tensor:
        *earlier, last = terms if adapter is None else (adapter, *terms)
        addend = None
        for term in earlier:
            addend = self._linear(term, None, addend, torch.float32)
        # FP8 rows are expanded to bfloat16, since float16 could not hold them times their scales.
        widens = last.row_scales is not None and dtype != torch.bfloat16
        return self._linear(last, biases, addend, torch.float32 if widens else dtype).to(dtype)

    def _linear(self, term: Term, biases: Tensor | None, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
        rows, matrices, columns = term.rows, _along_lines(term.matrices), term.matrices.outputs
        element = rows.dtype if term.row_scales is None else torch.bfloat16
        out = rows.new_empty((len(rows), columns + -columns % _PIECE), dtype=dtype)
        if self.first_row >= len(rows):
            return out[:, :columns]
        if biases is not None:
            biases = (biases if biases.dtype == element else biases.float()).contiguous()
        a, b = _Lines(rows, term.row_scales), _Lines(matrices.data, matrices.scales)
        params = self._params(a, b, out, addend, columns=columns, first_row=self.first_row)
        params.bias, params.bias_wide = _address(biases), biases is not None and biases.dtype == torch.float32
        source = gemm_source(
            element, small=self.small, row_bits=a.bits, matrix_bits=b.bits, transposed=matrices.transposed
        )
        down, across = (P.kSmallRows, P.kSmallColumns) if self.small else (P.kLargeRows, P.kLargeColumns)
        most_tiles = min(len(rows), len(rows) // down + len(self.offsets)) * -(-columns // across)
        self._multiply(source, self.small, most_tiles, params)
        return out[:, :columns]

    def products(self, left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
        experts, lines, columns = out.shape
        target = out if _is_aligned(out) else out.clone(memory_format=torch.contiguous_format)
        if lines % _PIECE:  # the factors of a bias's gradient
            left = pad(left.to(right.dtype), (0, -lines % _PIECE))
        a, b = _Lines(left), _Lines(right)
        params = self._params(a, b, target, target if add else None, lines=lines, columns=columns)
        params.out_expert_stride = target.stride(0)
        tiles = experts * -(-lines // P.kLargeRows) * -(-columns // P.kLargeColumns)
        self._multiply(products_source(right.dtype), False, tiles, params)
        if target is not out:
            out.copy_(target)

    def activate(self, pre: Tensor, experts: Experts) -> tuple[Tensor, Tensor | None]:
        shape = len(pre), intermediate_of(experts)
        hidden = pre.new_empty(shape, dtype=torch.float8_e4m3fn if experts.fp8 else pre.dtype)
        scales = pre.new_empty((len(pre), blocks(shape[1])), dtype=torch.float32) if experts.fp8 else None
        self._activate("ep_activate", experts, shape[1], pre, hidden=hidden, scales=scales)
        return hidden, scales

    def activate_backward(
        self, pre: Tensor, grad: Tensor, weights: Tensor, experts: Experts, weighted: bool
    ) -> ActivationGradients:
        out = ActivationGradients(
            pre.new_empty(pre.shape), weights.new_empty(len(pre)), pre.new_empty(grad.shape) if weighted else None
        )
        inputs = {"d_hidden": grad.contiguous(), "weights": weights.contiguous()}
        outputs = {"d_pre": out.pre, "d_weights": out.weights, "hidden": out.weighted}
        self._activate("ep_activate_backward", experts, grad.shape[1], pre, **inputs, **outputs)
        return out

    def _activate(self, name: str, experts: Experts, intermediate: int, pre: Tensor, **tensors: Tensor | None) -> None:
        activation, pre = experts.activation, pre.contiguous()
        params = P.ActivateParams(
            rows=self.offsets[-1].data_ptr(),
            pre=pre.data_ptr(),
            alpha=activation.alpha,
            limit=activation.limit,
            up_offset=activation.up_offset,
            **{field: _address(tensor) for field, tensor in tensors.items()},
        )
        source = activate_source(pre.dtype, intermediate, activation.kind.functor, experts.interleaved)
        count = min(-(-len(pre) * intermediate // (_PIECE * P.kActivateThreads)), _ACTIVATE_BLOCKS * self._sms()[0])
        self._launch(source, name, max(count, 1), P.kActivateThreads, 0, params)

    def _params(self, a: "_Lines", b: "_Lines", out: Tensor, addend: Tensor | None, **sizes: int) -> Any:
        return P.GroupedParams(
            a=a.struct,
            b=b.struct,
            offsets=self.offsets.data_ptr(),
            experts=len(self.offsets),
            out=out.data_ptr(),
            out_stride=out.stride(-2),
            out_wide=out.dtype == torch.float32,
            addend=_address(addend),
            **sizes,
        )

    def _multiply(self, source: Source, small: bool, tiles: int, params: Any) -> None:
        threads, shared = (P.kSmallThreads, P.kSmallShared) if small else (P.kLargeThreads, P.kLargeShared)
        sms, shared_per_sm = self._sms()
        resident = sms * (shared_per_sm // (shared + _RESERVED_SHARED))
        self._launch(source, "ep_grouped", min(tiles, resident), threads, shared, params)

    def _sms(self) -> tuple[int, int]:
        """How many there are, and the bytes of shared memory that each has."""
        properties = torch.cuda.get_device_properties(self.offsets.device)
        return properties.multi_processor_count, properties.shared_memory_per_multiprocessor

    def _launch(self, source: Source, name: str, count: int, threads: int, shared: int, params: Any) -> None:
        device = self.offsets.device
        stream = torch.cuda.current_stream(device).cuda_stream
        runtime.kernel(source, name, device.index)(stream, count, threads, shared, params)


class _Lines:
    """Rows, or a matrix per expert, as the kernel takes them. Only what it cannot read in place is copied."""

    def __init__(self, data: Tensor, scales: Tensor | None = None) -> None:
        self.bits = _BITS[data.dtype]
        self._data = data = data if _is_aligned(data) else data.clone(memory_format=torch.contiguous_format)
        self.struct = P.Lines(
            data=data.data_ptr(),
            expert_stride=data.stride(0) * data.element_size(),
            stride=data.stride(-2) * data.element_size(),
            count=data.shape[-2],
            width=data.shape[-1] * data.element_size() * 8 // self.bits,
        )
        if scales is not None:
            self._scales = scales = scales if scales.stride(-1) == 1 else scales.contiguous()
            self.struct.scales = scales.data_ptr()
            self.struct.scale_expert_stride, self.struct.scale_stride = scales.stride(0), scales.stride(-2)


def _along_lines(matrices: Matrices) -> Matrices:
    """The same, but a transposed view is undone, so that it can be read in place."""
    data, scales, transposed = matrices
    if scales is None and data.stride(2) != 1 and data.stride(1) == 1:
        return Matrices(data.mT, None, not transposed)
    return matrices


def _is_aligned(tensor: Tensor) -> bool:
    """Whether each line is contiguous, and begins on a multiple of 16 bytes."""
    *strides, step = tensor.stride()
    starts = (tensor.data_ptr(), *(stride * tensor.element_size() for stride in strides))
    return step == 1 and all(start % 16 == 0 for start in starts)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
