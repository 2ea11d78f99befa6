"""The collective back end across domains: tokens go out on the rail, one domain's op runs, and sums come home.

A handle's `origins` are the inner back end's, and its `slots` are the expert ids. So every op that takes a handle
routes again, and nothing but the handle outlives an op.
"""

import torch
from torch import Tensor

from torch_ep.backends._contract import Backend, Call, Dispatched, Experts, Gradients, Handle, MatrixSums, Needs
from torch_ep.backends._faults import Fault
from torch_ep.backends.rails._tensors import TensorRail


class Rails:
    def __init__(self, inner: Backend, rail: TensorRail) -> None:
        self.name = inner.name
        self._inner, self._rail = inner, rail

    def count(self, ids: Tensor, align: int, call: Call) -> Tensor:
        total = self._inner.count(self._rail.send("count", ids, None, (), call).ids, align, call)
        self._rail.finish((), [total])
        return total

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor, capacity: int, align: int, call: Call) -> Dispatched:
        came = self._rail.send("dispatch", ids, weights, [x], call)
        out = self._inner.dispatch(came.rows[0], came.ids, came.weights, capacity, align, call)
        handle = Handle(out.handle.origins, ids.new_empty(ids.shape, dtype=torch.int32).copy_(ids))
        out = out._replace(weights=out.weights.to(weights.dtype), handle=handle)
        self._rail.finish((out.rows, out.weights, *handle), (out.counts, out.offsets))
        return out

    def dispatch_backward(self, rows: Tensor, weights: Tensor, handle: Handle, call: Call) -> tuple[Tensor, Tensor]:
        inner = self._retrace("dispatch backward", handle, call)
        sums, gathered = self._rail.bring_home(*self._inner.dispatch_backward(rows, weights, inner, call))
        assert gathered is not None
        return sums, gathered

    def combine(self, rows: Tensor, weights: Tensor | None, handle: Handle, call: Call) -> Tensor:
        inner = self._retrace("combine", handle, call)
        return self._rail.bring_home(self._inner.combine(rows, weights, inner, call), None)[0]

    def combine_backward(self, tokens: Tensor, handle: Handle, call: Call) -> Tensor:
        came = self._rail.send("combine backward", handle.slots, None, [tokens], call)
        rows = self._inner.combine_backward(came.rows[0], Handle(handle.origins, came.ids), call)
        self._rail.finish([rows])
        return rows

    def _retrace(self, op: str, handle: Handle, call: Call) -> Handle:
        return Handle(handle.origins, self._rail.send(op, handle.slots, None, (), call).ids)

    def mega_moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, call: Call
    ) -> tuple[Tensor, Tensor]:
        came = self._rail.send("mega_moe", ids, weights, [x], call, experts.fp8)
        sums, saved = self._inner.mega_moe(came.rows[0], came.ids, came.weights, experts, saved_rows, call)
        return self._rail.bring_home(sums, None, [saved])[0], saved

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
        came = self._rail.send("mega_moe backward", ids, weights, [x, grad], call)
        tokens, grads = came.rows
        out = self._inner.mega_moe_backward(grads, tokens, came.ids, came.weights, experts, saved, needs, sums, call)
        of_experts = out._replace(x=None, weights=None)
        if out.x is None:  # No rank of the group needs it.
            self._rail.finish(of_experts)
            return out
        d_x, d_weights = self._rail.bring_home(out.x, out.weights, of_experts)
        assert d_weights is not None
        return out._replace(x=d_x if needs.x else None, weights=d_weights.to(weights.dtype) if needs.weights else None)

    def rail_barrier(self, tag: int) -> None:
        self._rail.barrier(tag)

    def fault(self) -> Fault | None:
        return self._inner.fault()

    def synchronize(self) -> None:
        self._inner.synchronize()

    def reset(self) -> None:
        self._inner.reset()

    def close(self) -> None:
        self._inner.close()
