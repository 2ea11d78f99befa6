"""What `_unfused` computes between dispatch and combine, and how torch's library does it.

I intermediate, L experts per rank, N rows. Rows are ordered by expert.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from torch_ep.backends import _formats
from torch_ep.backends._contract import Experts

_MOST_GROUPS = 1023  # that `grouped_mm` takes


class Matrices(NamedTuple):
    """A matrix per expert, in one of the formats of `Experts`."""

    data: Tensor
    scales: Tensor | None = None
    transposed: bool = False

    @property
    def outputs(self) -> int:
        """The features that a row has once it is multiplied by the transpose of its matrix."""
        return (
            self.data.shape[2] * (2 if self.data.dtype == torch.uint8 else 1) if self.transposed else self.data.shape[1]
        )


class Term(NamedTuple):
    """Each of the [N, features] `rows` times the transpose of its expert's matrix."""

    rows: Tensor
    matrices: Matrices
    row_scales: Tensor | None = None  # with them, rows and matrices are both FP8


class ActivationGradients(NamedTuple):
    pre: Tensor  # the gradient of the pre-activations
    weights: Tensor  # [N], in float32 or wider: that of the router weights, but for the share of `down_bias`
    weighted: Tensor | None  # [N, I]: the activations times the router weights


class Grouped(Protocol):
    """The arithmetic on one call's rows. Past the last expert's rows, inputs and outputs may hold anything."""

    def beyond(self, rows: int) -> "Grouped":
        """The same, but `linear` may leave anything in the first `rows` rows."""

    def linear(
        self, terms: Sequence[Term], biases: Tensor | None, dtype: torch.dtype, adapter: Term | None = None
    ) -> Tensor:
        """The sum of one or two terms, each row's expert's bias, and an `adapter`, which changes no bit if it is 0."""

    def products(self, left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
        """Sets, or adds to, each expert's matrix of `out` the `left.T @ right` of its rows, rounded only to `out`."""

    def activate(self, pre: Tensor, experts: Experts) -> tuple[Tensor, Tensor | None]:
        """The activations as the second GEMM takes them, and their scales if that is in FP8."""

    def activate_backward(
        self, pre: Tensor, grad: Tensor, weights: Tensor, experts: Experts, weighted: bool
    ) -> ActivationGradients:
        """`grad` is that of the activations, before the router `weights`."""


class LibraryGrouped(NamedTuple):
    """For rows that end with the last expert's. Most take a GEMM per expert, so the host must know the offsets."""

    spans: list[tuple[int, slice]]  # each expert that has rows, and those rows
    offsets: Tensor  # [L]: every expert's end

    @classmethod
    def of(cls, offsets: Tensor) -> "LibraryGrouped":
        bounds = itertools.pairwise([0, *offsets.tolist()])
        return cls([(expert, slice(start, end)) for expert, (start, end) in enumerate(bounds) if start < end], offsets)

    def beyond(self, rows: int) -> "LibraryGrouped":
        # A GEMM's bits may depend on its number of rows, so an expert is computed whole or not at all.
        # For the same reason `grouped_mm` computes all experts, or none.
        return self._replace(spans=[span for span in self.spans if span[1].stop > rows])

    def linear(
        self, terms: Sequence[Term], biases: Tensor | None, dtype: torch.dtype, adapter: Term | None = None
    ) -> Tensor:
        rows, matrices, scales = terms[0]
        if self.spans and can_group(terms, biases, dtype):
            out = in_one_launch(terms[0], self.offsets)
            if adapter is not None:
                for expert, span in self.spans:
                    _add_term(adapter, expert, span, out[span], out[span])
            return out
        out = rows.new_empty((len(rows), matrices.outputs), dtype=dtype)
        wide = dtype if scales is None else torch.promote_types(dtype, torch.float32)  # for FP8 times its scales
        for expert, span in self.spans:
            total = out[span] if wide == dtype else out.new_empty(out[span].shape, dtype=wide)
            addend = None if biases is None else biases[expert].to(wide)
            # The adapter comes last, since a GEMM's bits may depend on what it adds to.
            for term in terms if adapter is None else (*terms, adapter):
                addend = _add_term(term, expert, span, addend, total)
            if wide != dtype:
                out[span] = total
        return out

    def products(self, left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
        if not add:
            out.zero_()  # An expert with no rows needs zeros, which `grouped_mm` does not promise.
        dtype = torch.promote_types(torch.promote_types(left.dtype, right.dtype), out.dtype)
        for expert, span in self.spans:
            a, b = left[span].T, right[span]
            if not add and a.dtype == b.dtype == out.dtype:
                torch.mm(a, b, out=out[expert])
            elif a.is_cuda and a.dtype == b.dtype != dtype == torch.float32:  # Only there can a GEMM return wider sums.
                out[expert] += torch.mm(a, b, out_dtype=dtype)
            else:
                out[expert] += _multiply(a.to(dtype), b.to(dtype), None, a.new_empty(out.shape[1:], dtype=dtype))

    def activate(self, pre: Tensor, experts: Experts) -> tuple[Tensor, Tensor | None]:
        hidden = experts.activation.kind.formula(*halves(_widen(pre), experts), experts.activation)
        return _formats.to_fp8(hidden, False) if experts.fp8 else (hidden.to(pre.dtype), None)

    def activate_backward(
        self, pre: Tensor, grad: Tensor, weights: Tensor, experts: Experts, weighted: bool
    ) -> ActivationGradients:
        kind, grad, weights = experts.activation.kind, _widen(grad), weights[:, None]
        inputs = *halves(_widen(pre), experts), experts.activation
        hidden, d_pre = kind.formula(*inputs), torch.empty_like(pre)
        # With no gate, up's gradient overwrites the one that is to be ignored.
        for half, values in zip(halves(d_pre, experts), kind.gradients(grad * weights, *inputs), strict=True):
            half.copy_(values)
        return ActivationGradients(
            d_pre, (grad * hidden).sum(1), (hidden * weights).to(pre.dtype) if weighted else None
        )


def halves(pre: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Views of the gate's columns and up's. With no gate, both are all of them."""
    if not experts.activation.kind.gated:
        return pre, pre
    half = pre.shape[1] // 2
    return (pre[:, 0::2], pre[:, 1::2]) if experts.interleaved else (pre[:, :half], pre[:, half:])


def in_one_launch(term: Term, offsets: Tensor) -> Tensor:
    """For a term that passes `can_group`."""
    rows, (data, _, transposed), _ = term
    return grouped_mm(rows, data if transposed else data.mT, offs=offsets)


def can_group(terms: Sequence[Term], biases: Tensor | None, dtype: torch.dtype) -> bool:
    """`grouped_mm` has a kernel for bfloat16 alone, and refuses what TMA cannot read."""
    rows, data = terms[0].rows, terms[0].matrices.data
    return (
        biases is None  # which must go in before the rounding
        and len(terms) == 1
        and data.dtype == dtype == torch.bfloat16
        and data.device.type in ("cuda", "cpu")
        and len(data) <= _MOST_GROUPS
        and (data.is_contiguous() or data.mT.is_contiguous())
        and rows.stride(1) == 1
        and (data.data_ptr() | rows.data_ptr() | 2 * rows.stride(0)) % 16 == 0
    )


def _widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _rows(term: Term, span: slice, dtype: torch.dtype) -> Tensor:
    rows, _, scales = term
    return rows[span].to(dtype) if scales is None else _formats.from_fp8(rows[span], scales[span], False, dtype)


def _matrix(matrices: Matrices, expert: int, dtype: torch.dtype) -> Tensor:
    """Quantised matrices are expanded one at a time."""
    data, scales, transposed = matrices
    matrix = data[expert].to(dtype) if scales is None else _formats.matrix(data[expert], scales[expert], dtype)
    return matrix.T if transposed else matrix


def _add_term(term: Term, expert: int, span: slice, addend: Tensor | None, out: Tensor) -> Tensor:
    return _multiply(_rows(term, span, out.dtype), _matrix(term.matrices, expert, out.dtype).T, addend, out)


def _multiply(left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    """Autocast leaves a call with `out` alone."""
    return torch.mm(left, right, out=out) if addend is None else torch.addmm(addend, left, right, out=out)
