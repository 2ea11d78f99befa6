"""`mega_moe` on GPUs without wgmma: the dispatch and combine kernels, around grouped GEMMs.

H hidden, I intermediate, N rows.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ep.backends import _unfused
from torch_ep.backends._contract import Call, Experts, Gradients, MatrixSums, Needs
from torch_ep.backends._grouped import Grouped, LibraryGrouped, Term, can_group, in_one_launch
from torch_ep.backends.cuda.grouped import KernelGrouped, P, intermediate_of

_MOST_BYTES = 2**30  # of buffers for rows that may never come. Above it, the host waits for their count
_LIBRARY_ROWS = 256  # per expert, from which a library GEMM outlasts the launch of the next
# Only on these, and on Hopper, does `grouped_mm` have a kernel. Elsewhere it reads the offsets on the host.
_GROUPED_MM_MAJORS = (10,)


class Portable:
    """Serves `mega_moe` through the other ops of `kernels`, and leaves everything else to it."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def mega_moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, call: Call
    ) -> tuple[Tensor, Tensor]:
        engine = _Engine(self._kernels, ids, experts, backward=False)
        with torch.cuda.device(x.device), self._kernels.named("mega_moe"):
            return _unfused.mega_moe(self._kernels, x, ids, weights, experts, saved_rows, call, False, engine)

    def mega_moe_backward(
        self,
        grad: Tensor,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        saved: Tensor,
        needs: Needs,
        sums: MatrixSums,
        call: Call,
    ) -> Gradients:
        engine = _Engine(self._kernels, ids, experts, backward=True)
        with torch.cuda.device(x.device), self._kernels.named("mega_moe backward"):
            return _unfused.mega_moe_backward(
                self._kernels, grad, x, ids, weights, experts, saved, needs, sums, call, engine
            )


class _Engine:
    """For one call. Counting rows is a collective, so whether to do it follows from sizes that all ranks share."""

    def __init__(self, kernels: Any, ids: Tensor, experts: Experts, backward: bool) -> None:
        self._kernels, self._quantized = kernels, experts.down_scales is not None
        self._most_rows: int = kernels.most_rows(*ids.shape)
        hidden, intermediate = experts.down.shape[1], intermediate_of(experts)
        pre = intermediate * (2 if experts.activation.kind.gated else 1)
        # 16-bit values for each row: the token, the result, the pre-activations and the activations.
        forward = 2 * hidden + pre + intermediate
        values = forward + backward * (hidden + pre + intermediate)  # and the gradients of the last three
        self._forward_fits, self._fits = (2 * each * self._most_rows <= _MOST_BYTES for each in (forward, values))
        self._expected_rows = ids.numel()  # A rank receives about as many rows as it sends.

    def capacity(self, ids: Tensor, call: Call) -> int:
        if self._fits:
            return self._most_rows
        rows = int(self._kernels.count(ids, 1, call))
        if not self._forward_fits:  # The backward picks its forward's GEMMs, to recompute the same bits.
            self._expected_rows = rows
        return rows

    def grouped(self, offsets: Tensor) -> Grouped:
        each = self._expected_rows / len(offsets)
        small = each <= P.kSmallRows
        if small or self._quantized:
            return KernelGrouped(offsets, small)
        if not self._forward_fits and each >= _LIBRARY_ROWS:
            return _WithLibrary(offsets, small, library=LibraryGrouped.of(offsets))
        if torch.cuda.get_device_capability(offsets.device)[0] in _GROUPED_MM_MAJORS:
            return _WithGroupedMm(offsets, small)
        return KernelGrouped(offsets, small)

    def spoil(self, *outputs: Tensor | None) -> None:
        if tensors := [output for output in outputs if output is not None and output.numel()]:
            self._kernels.spoil(*tensors)


class _WithGroupedMm(KernelGrouped):
    """`grouped_mm` uses the GPU's own matrix instructions, where the portable kernel has only `mma.sync`."""

    def linear(
        self, terms: Sequence[Term], biases: Tensor | None, dtype: torch.dtype, adapter: Term | None = None
    ) -> Tensor:
        if self.first_row >= len(terms[0].rows) or not can_group(terms, biases, dtype):
            return super().linear(terms, biases, dtype, adapter)
        # It cannot skip the first rows, but it can skip them all.
        offsets = self.offsets * (self.offsets[-1] > self.first_row) if self.first_row else self.offsets
        out = in_one_launch(terms[0], offsets)
        return out if adapter is None else out.add_(super().linear([adapter], None, torch.float32))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WithLibrary(KernelGrouped):
    """For experts with many rows, once the host has counted them."""

    library: LibraryGrouped

    def linear(
        self, terms: Sequence[Term], biases: Tensor | None, dtype: torch.dtype, adapter: Term | None = None
    ) -> Tensor:
        return self.library.beyond(self.first_row).linear(terms, biases, dtype, adapter)

    def products(self, left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
        self.library.products(left, right, out, add)
