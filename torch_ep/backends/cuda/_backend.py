"""The ops as sequences of kernels: sort and publish, barrier, plan, the op's own kernel, barrier, finish."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_ep.backends import _unfused
from torch_ep.backends._contract import Dispatched, Experts, Gradients, Handle, Needs
from torch_ep.backends._faults import Fault
from torch_ep.backends.cuda import _fused
from torch_ep.backends.cuda._domain import Domain, Solo
from torch_ep.backends.cuda._memory import as_rows
from torch_ep.backends.cuda._replays import Replays
from torch_ep.backends.cuda._source import C
from torch_ep.backends.cuda._steps import Steps, ceil_div, scalars


class Fused:
    """`mega_moe` on Hopper. By itself, the back end of a call with no group."""

    name = "cuda"

    def __init__(self, domain: Solo, load: int = 0) -> None:
        self._domain, self._load = domain, load
        self._replays = Replays()

    def _begin(self, op: int, slots: Tensor, dtype: torch.dtype, hidden: int, headroom: int) -> Steps:
        """`slots` is anything of shape [T, K]."""
        tokens, top_k = slots.shape
        return Steps(self._domain, self._domain.begin(op, tokens, dtype, headroom), tokens, top_k, hidden)

    def mega_moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, headroom: int
    ) -> tuple[Tensor, Tensor]:
        with torch.cuda.device(self._domain.device.index):
            # A key that was remembered has passed the checks of `_begin`, or repeats the launch that refuses it.
            key = self._replays.key(self._domain.enter(), headroom, saved_rows, x, ids, weights, *experts)
            if outputs := self._replays.repeat(key):
                return outputs[0], outputs[1]
            steps = self._begin(C.kMegaMoe, ids, x.dtype, experts.down.shape[1], headroom)
            y, saved, repeatable = _fused.forward(steps, x, ids, weights, experts, saved_rows, self._load)
            if repeatable and self._domain.only_launches:
                self._replays.remember(key, steps.allocated, (y, saved), steps.launcher.launched)
            return y, saved

    def mega_moe_backward(
        self,
        grad: Tensor,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        saved: Tensor,
        needs: Needs,
        headroom: int,
    ) -> Gradients:
        with torch.cuda.device(self._domain.device.index):
            steps = self._begin(C.kMegaMoeBackward, ids, x.dtype, x.shape[1], headroom)
            return _fused.backward(steps, grad, x, ids, weights, experts, saved, needs)

    def fault(self) -> Fault | None:
        return self._domain.fault()

    def synchronize(self) -> None:
        self._domain.synchronize()

    def reset(self) -> None:
        self._domain.reset()


class CudaBackend(Fused):
    """A group of one domain."""

    _domain: Domain

    def __init__(self, domain: Domain, expert_load: Tensor) -> None:
        super().__init__(domain, expert_load.data_ptr())
        self.expert_load, self._config = expert_load, domain.config

    @property
    def workspace(self) -> Tensor:
        return self._domain.workspace

    def _check_align(self, steps: Steps, align: int) -> None:
        if steps.most_rows + (align - 1) * self._config.local_experts >= 2**31 - align:
            raise ValueError(f"align={align} could pad {self._config.local_experts} experts past 2**31 rows")

    def count(self, ids: Tensor, align: int, headroom: int) -> Tensor:
        with torch.cuda.device(ids.device):
            steps, ids = self._begin(C.kCount, ids, torch.bfloat16, self._config.hidden, headroom), ids.contiguous()
            self._check_align(steps, align)
            total = ids.new_empty((), dtype=torch.int64)
            steps.sort(ids, None, self._config.num_experts)
            steps.plan(self._config.local_experts, 0, align=align, total=total.data_ptr())
            steps.finish(zeroed=[total])
            return total

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor, capacity: int, align: int, headroom: int) -> Dispatched:
        with torch.cuda.device(x.device):
            steps, experts = self._begin(C.kDispatch, ids, x.dtype, x.shape[1], headroom), self._config.local_experts
            self._check_align(steps, align)
            x, ids, weights = as_rows(x), ids.contiguous(), weights.contiguous()
            handle = Handle(x.new_empty(capacity, dtype=torch.int32), x.new_empty(ids.shape, dtype=torch.int32))
            counts, offsets = x.new_empty(experts, dtype=torch.int64), x.new_empty(experts, dtype=torch.int32)
            out = Dispatched(x.new_empty((capacity, x.shape[1])), weights.new_empty(capacity), counts, offsets, handle)
            source, row_of = steps.offer(x, "tokens"), self._row_of(steps, handle)
            steps.sort(ids, weights, self._config.num_experts, handle.slots.data_ptr())
            steps.plan(
                experts,
                capacity,
                align=align,
                capacity=capacity,
                origins=handle.origins.data_ptr(),
                weights=scalars(out.weights),
                row_of=row_of,
                counts=counts.data_ptr(),
                offsets=offsets.data_ptr(),
                load=self._load,
            )
            steps.copy("dispatch", capacity, self._rows(steps, handle, out.rows, *source, row_of=row_of))
            steps.finish((out.rows, out.weights, *handle), (counts, offsets))
            return out

    def combine_backward(self, tokens: Tensor, handle: Handle, headroom: int) -> Tensor:
        with torch.cuda.device(tokens.device):
            steps = self._begin(C.kCombineBackward, handle.slots, tokens.dtype, tokens.shape[1], headroom)
            tokens, handle = as_rows(tokens), Handle(handle.origins.contiguous(), handle.slots.contiguous())
            rows = tokens.new_empty((len(handle.origins), tokens.shape[1]))
            params = self._rows(steps, handle, rows, *steps.offer(tokens, "tokens"), row_of=self._row_of(steps, handle))
            if steps.layout:
                steps.publish(steps.launcher.sms)
                steps.launcher.spread("invert", ceil_div(len(rows), C.kRoutingThreads), params)
                self._domain.barrier(steps.launcher)
            steps.copy("dispatch", len(rows), params)
            steps.finish([rows])
            return rows

    def combine(self, rows: Tensor, weights: Tensor | None, handle: Handle, headroom: int) -> Tensor:
        return self._send_home(C.kCombine, rows, weights, handle, None, headroom)

    def dispatch_backward(self, rows: Tensor, weights: Tensor, handle: Handle, headroom: int) -> tuple[Tensor, Tensor]:
        gathered = weights.new_empty(handle.slots.shape)
        return self._send_home(C.kDispatchBackward, rows, weights, handle, gathered, headroom), gathered

    def _send_home(
        self, op: int, rows: Tensor, weights: Tensor | None, handle: Handle, gathered: Tensor | None, headroom: int
    ) -> Tensor:
        with torch.cuda.device(rows.device):
            steps = self._begin(op, handle.slots, rows.dtype, rows.shape[1], headroom)
            rows, handle = as_rows(rows), Handle(handle.origins.contiguous(), handle.slots.contiguous())
            weights = None if weights is None else weights.contiguous()
            sums, stride = steps.new_sums(), rows.stride(0) * 2
            home = {"rows": rows.data_ptr(), "stride": stride, "weights": scalars(weights), "row_count": len(rows)}
            if layout := steps.layout:
                self._domain.barrier(steps.launcher)
                params = self._rows(steps, handle, rows, layout.results, stride, peer_weights=layout.scalars)
                params.weights = scalars(weights)
                steps.copy("combine", len(rows), params)
                base = self._domain.base
                pushed = C.Scalars(base + layout.scalars, True)
                home = {"rows": base + layout.results, "stride": steps.row_bytes, "weights": pushed, "row_count": -1}
            slots = handle.slots.data_ptr()
            steps.finish((sums, gathered), slots=slots, gathered=scalars(gathered), sums=sums.data_ptr(), **home)
            return sums

    @staticmethod
    def _row_of(steps: Steps, handle: Handle) -> int:
        """Where each origin's row is looked up. For a rank alone that is the handle, which combine then sums from."""
        return steps.scratch(steps.most_rows * 4)[0] if steps.layout else handle.slots.data_ptr()

    @staticmethod
    def _rows(steps: Steps, handle: Handle, rows: Tensor, peer_rows: int, stride: int, **more: int) -> Any:
        return C.RowsParams(
            origins=handle.origins.data_ptr(),
            rows=rows.data_ptr(),
            peer_rows=peer_rows,
            stride=stride,
            count=len(rows),
            row_bytes=steps.row_bytes,
            rank_slots=steps.rank_slots,
            top_k=steps.top_k,
            **more,
        )

    def rail_barrier(self, tag: int) -> None:
        """With one domain, a rail has one rank."""

    def barrier(self) -> None:
        """One bare barrier of the domain, to measure it by."""
        with torch.cuda.device(self._domain.device):
            self._domain.barrier(self._domain.begin(C.kBarrier, 0, torch.bfloat16, 0))

    def set_round(self, first_round: int) -> None:
        """Collective: starts the rounds elsewhere than at 0, to test their wrap-around."""
        self._domain.reset(first_round)

    def close(self) -> None:
        self.synchronize()
        del self._domain.workspace


class UnfusedBackend(CudaBackend):
    """For GPUs without wgmma: `mega_moe` is the dispatch and combine kernels around library GEMMs."""

    _inside: int | None = None

    def _begin(self, op: int, slots: Tensor, dtype: torch.dtype, hidden: int, headroom: int) -> Steps:
        return super()._begin(self._inside or op, slots, dtype, hidden, headroom)

    @contextlib.contextmanager
    def _as(self, op: int) -> Iterator[None]:
        """Faults name the op that the user called."""
        self._inside = op
        try:
            yield
        finally:
            self._inside = None

    def mega_moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, headroom: int
    ) -> tuple[Tensor, Tensor]:
        with self._as(C.kMegaMoe):
            return _unfused.mega_moe(self, x, ids, weights, experts, saved_rows, headroom, self._domain.parts > 1)

    def mega_moe_backward(self, *args: Any, **kwargs: Any) -> Gradients:
        with self._as(C.kMegaMoeBackward):
            return _unfused.mega_moe_backward(self, *args, **kwargs)
