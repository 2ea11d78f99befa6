"""`mega_moe` from a back end's dispatch and combine, around grouped GEMMs.

H hidden, I intermediate, L experts per rank, N rows. Faults get the name of whatever op the back end says it is in.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torch_ep.backends import _formats
from torch_ep.backends._adapters import Adapter
from torch_ep.backends._contract import Backend, Call, Experts, Gradients, MatrixSums, Needs
from torch_ep.backends._grouped import Grouped, LibraryGrouped, Matrices, Term, halves


class Engine(Protocol):
    """The steps that decide whether the host has to wait for the device."""

    def capacity(self, ids: Tensor, call: Call) -> int:
        """At least as many rows as arrive."""

    def grouped(self, offsets: Tensor) -> Grouped:
        """For the rows that end at these offsets."""

    def spoil(self, *outputs: Tensor | None) -> None:
        """Fills them with NaN if there has been a fault."""


class Synced(NamedTuple):
    """The engine that works on any back end: the host reads the counts, and looks for a fault."""

    backend: Backend

    def capacity(self, ids: Tensor, call: Call) -> int:
        return int(self.backend.count(ids, 1, call))

    def grouped(self, offsets: Tensor) -> Grouped:
        return LibraryGrouped.of(offsets)

    def spoil(self, *outputs: Tensor | None) -> None:
        self.backend.synchronize()
        if self.backend.fault() is not None:
            for output in outputs:
                if output is not None:
                    output.fill_(math.nan)


def mega_moe(
    backend: Backend,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    saved_rows: int,
    call: Call,
    off_rail: bool,
    engine: Engine | None = None,
) -> tuple[Tensor, Tensor]:
    """`off_rail`: the back end serves one of several domains."""
    engine = engine or Synced(backend)
    if experts.fp8 and not off_rail:
        x = _formats.to_fp8_rows(x)
    routed = backend.dispatch(x, ids, weights, engine.capacity(ids, call), 1, call)
    grouped = engine.grouped(routed.offsets)

    rows, scales = _formats.unpack_fp8(routed.rows, experts.down.shape[1]) if experts.fp8 else (routed.rows, None)
    first, second = (Adapter.of(lora, grouped, x.dtype) for lora in (experts.gate_up_lora, experts.down_lora))
    pre = _project(grouped, rows, scales, experts, x.dtype, first and first.forward(rows, scales))
    rows, scales = grouped.activate(pre, experts)
    down = Term(rows, Matrices(experts.down, experts.down_scales), scales)
    rows = grouped.linear([down], experts.down_bias, x.dtype, second and second.forward(rows, scales))
    y = backend.combine(rows, routed.weights, routed.handle, call)

    saved = pre.new_zeros(saved_rows, pre.shape[1])
    if kept := min(saved_rows, len(pre)):
        past = torch.arange(kept, device=pre.device) >= routed.offsets[-1]
        saved[:kept].copy_(pre[:kept]).masked_fill_(past[:, None], 0)
    engine.spoil(saved)
    return y, saved


def mega_moe_backward(
    backend: Backend,
    grad: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    saved: Tensor,
    needs: Needs,
    sums: MatrixSums,
    call: Call,
    engine: Engine | None = None,
    send_home: bool = True,
) -> Gradients:
    """`send_home`: whether any rank may need the gradients of its tokens or router weights, whatever this one needs."""
    engine, call = engine or Synced(backend), call._replace(counters=None)
    routed = backend.dispatch(x, ids, weights, engine.capacity(ids, call), 1, call)
    grouped = engine.grouped(routed.offsets)
    d_out = backend.combine_backward(grad, routed.handle, call)
    wide = torch.promote_types(x.dtype, torch.float32)
    row_weights = routed.weights.to(wide)

    first, second = (Adapter.of(lora, grouped, x.dtype) for lora in (experts.gate_up_lora, experts.down_lora))
    into_first = first and first.forward(routed.rows)
    pre = _project(grouped.beyond(len(saved)), routed.rows, None, experts, x.dtype, into_first)
    pre[: len(saved)] = saved[: len(pre)]

    down = Matrices(experts.down, experts.down_scales, transposed=True)
    from_second = second and second.backward(d_out)
    d_hidden = grouped.linear([Term(d_out, down)], None, x.dtype, from_second)
    weigh = needs.down or needs.down_lora_a or needs.down_lora_b
    d_pre, d_weights, weighted = grouped.activate_backward(pre, d_hidden, row_weights, experts, weigh)
    del pre, d_hidden
    if experts.down_bias is not None:
        d_weights += grouped.linear([Term(d_out, Matrices(experts.down_bias[:, None]))], None, wide)[:, 0]

    from_first = first and first.backward(d_pre)
    d_x = d_slots = None
    if send_home:
        d_rows = grouped.linear(_unproject(d_pre, experts), None, x.dtype, from_first)
        d_x, d_slots = backend.dispatch_backward(d_rows, d_weights.to(weights.dtype), routed.handle, call)

    of_first: tuple[Tensor | None, Tensor | None] = None, None
    of_second = of_first
    if first and from_first:
        of_first = first.gradients(
            routed.rows, d_pre, from_first, needs.gate_up_lora_a, needs.gate_up_lora_b, into_first
        )
    if second and from_second and weighted is not None:
        of_second = second.gradients(weighted, d_out, from_second, needs.down_lora_a, needs.down_lora_b)
    gradients = Gradients(
        d_x if needs.x else None,
        d_slots if needs.weights else None,
        _matrix_gradient(grouped, d_pre, routed.rows, experts.gate_up, sums.gate_up) if needs.gate_up else None,
        _matrix_gradient(grouped, d_out, weighted, experts.down, sums.down)
        if needs.down and weighted is not None
        else None,
        _bias_gradient(grouped, d_pre, torch.ones_like(row_weights), experts.gate_up_bias)
        if needs.gate_up_bias
        else None,
        _bias_gradient(grouped, d_out, row_weights, experts.down_bias) if needs.down_bias else None,
        *of_first,
        *of_second,
    )
    engine.spoil(*gradients)
    return gradients


def _project(
    grouped: Grouped, rows: Tensor, scales: Tensor | None, experts: Experts, dtype: torch.dtype, adapter: Term | None
) -> Tensor:
    """The pre-activations: [N, 2I], or [N, I] with no gate."""
    first = Matrices(experts.gate_up, experts.gate_up_scales)
    if experts.up is None:
        return grouped.linear([Term(rows, first, scales)], experts.gate_up_bias, dtype, adapter)
    pre, up = rows.new_empty((len(rows), 2 * first.outputs), dtype=dtype), Matrices(experts.up, experts.up_scales)
    biases = (None, None) if experts.gate_up_bias is None else halves(experts.gate_up_bias, experts)
    adapters = (
        (None, None)
        if adapter is None
        else [Term(adapter.rows, Matrices(b)) for b in halves(adapter.matrices.data, experts)]
    )
    for matrices, bias, extra, half in zip((first, up), biases, adapters, halves(pre, experts), strict=True):
        half.copy_(grouped.linear([Term(rows, matrices, scales)], bias, dtype, extra))
    return pre


def _unproject(d_pre: Tensor, experts: Experts) -> list[Term]:
    """The matrices' share of the rows' gradient."""
    first = Matrices(experts.gate_up, experts.gate_up_scales, transposed=True)
    if experts.up is None:
        return [Term(d_pre, first)]
    d_gate, d_up = halves(d_pre, experts)
    return [Term(d_gate, first), Term(d_up, Matrices(experts.up, experts.up_scales, transposed=True))]


def _matrix_gradient(
    grouped: Grouped, d_outputs: Tensor, inputs: Tensor, matrices: Tensor, total: Tensor | None
) -> Tensor | None:
    """Given a `total`, it is added to that and not returned."""
    transposed = matrices.stride(1) == 1
    left, right = (inputs, d_outputs) if transposed else (d_outputs, inputs)
    if total is not None:
        grouped.products(left, right, total.mT if transposed else total, add=True)
        return None
    gradient = matrices.new_empty(len(matrices), left.shape[1], right.shape[1])
    grouped.products(left, right, gradient, add=False)
    return gradient.mT if transposed else gradient


def _bias_gradient(grouped: Grouped, d_outputs: Tensor, factors: Tensor, biases: Tensor | None) -> Tensor:
    """Each expert's sum of its rows, each times its one of the [N] `factors`."""
    assert biases is not None
    gradient = biases.new_empty(biases.shape)
    grouped.products(factors[:, None], d_outputs, gradient[:, None], add=False)
    return gradient
