"""An adapter's share of `_unfused`'s arithmetic. L experts per rank, N rows, r the adapter's rank."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_ep._lora import LoRA
from torch_ep.backends import _formats
from torch_ep.backends._grouped import Grouped, Matrices, Term

_RANK_STEP = 8  # Kernels read rows of 16-bit values in pieces of 16 bytes.


class Adapter(NamedTuple):
    """For one call's rows. `a` and `b` are those of `given`, in the rows' dtype, and with r padded with zeros."""

    given: LoRA
    a: Tensor
    b: Tensor
    grouped: Grouped

    @classmethod
    def of(cls, lora: LoRA | None, grouped: Grouped, dtype: torch.dtype) -> "Adapter | None":
        if lora is None:
            return None
        padding = -lora.a.shape[1] % _RANK_STEP
        a, b = pad(lora.a.to(dtype), (0, 0, 0, padding)), pad(lora.b.to(dtype), (0, padding))
        return cls(lora, a.contiguous(), b.contiguous(), grouped)

    def forward(self, rows: Tensor, scales: Tensor | None = None) -> Term:
        """What it adds to the product of `rows` and its matrix. With `scales`, the rows are FP8."""
        if scales is not None:
            rows = _formats.from_fp8(rows, scales, False, self.a.dtype)
        return Term(self._narrow(rows, Matrices(self.a)), Matrices(self.b))

    def backward(self, d_outputs: Tensor) -> Term:
        """What it adds to the gradient of the rows."""
        return Term(self._narrow(d_outputs, Matrices(self.b, transposed=True)), Matrices(self.a, transposed=True))

    def gradients(
        self, rows: Tensor, d_outputs: Tensor, backward: Term, of_a: bool, of_b: bool, forward: Term | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Those of `a` and `b`, where asked for. The terms are what the methods of their names have returned."""
        (a, b, _), d_a, d_b = self.given, None, None
        if of_a:
            d_a = self._products(backward.rows, rows, a)
        if of_b:
            d_b = self._products(d_outputs, (forward or self.forward(rows)).rows, b)
        return d_a, d_b

    def _narrow(self, rows: Tensor, matrices: Matrices) -> Tensor:
        """[N, r], rounded only after the scale."""
        wide = torch.promote_types(rows.dtype, torch.float32)
        return self.grouped.linear([Term(rows, matrices)], None, wide).mul_(self.given.scale).to(rows.dtype)

    def _products(self, left: Tensor, right: Tensor, like: Tensor) -> Tensor:
        padded = like.new_empty(len(like), left.shape[1], right.shape[1])
        self.grouped.products(left, right, padded, add=False)
        if padded.shape == like.shape:
            return padded
        return like.new_empty(like.shape).copy_(padded[:, : like.shape[1], : like.shape[2]])
