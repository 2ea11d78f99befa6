"""Routing over all-to-all exchanges.

T tokens on this rank, H hidden, E experts, L experts per rank, K top-k, R ranks, N rows.

A handle's `origins` are `(rank * max_tokens + token) * K + slot`. Its `slots` are expert ids, or row numbers if there
is one rank. The kernels' handles are the same, since rows that come back in another dtype change back ends.
Rows travel with their origin, so ranks that pass handles of different dispatches get wrong sums but no bad access.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ep.backends import _unfused
from torch_ep.backends._contract import Backend, Call, Config, Dispatched, Experts, Gradients, Handle, MatrixSums, Needs
from torch_ep.backends._faults import Fault
from torch_ep.backends.collective import _rows
from torch_ep.backends.collective._peers import Peers, Problem
from torch_ep.backends.collective._wire import Faulted


def judge(ids: Tensor, config: Config) -> Problem | None:
    """What is wrong with the ids that a rank passed, if anything."""
    if len(ids) > config.max_tokens:
        return "tokens", len(ids), config.max_tokens
    bad = ids[(ids < -1) | (ids >= config.num_experts)]
    return ("routing", int(bad[0]), config.num_experts) if len(bad) else None


class Collective:
    """One domain. Its tokens are `domains` equal blocks, one from each domain of the group."""

    name = "collective"

    def __init__(self, config: Config, rank: int, peers: Peers, domains: int = 1) -> None:
        self._config = config
        self._rank = rank
        self._peers = peers
        self._domains = domains
        self._slots_per_rank = config.max_tokens * config.top_k
        self._fault: Fault | None = None
        self._outer_op: str | None = None

    @classmethod
    def failed(cls, config: Config, fault: Fault) -> "Collective":
        """One that meets no peer, and only gives what ops return after a fault."""
        backend = cls(config, 0, Peers(config, [0], 0, None))
        backend._fault = fault
        return backend

    def count(self, ids: Tensor, align: int, call: Call) -> Tensor:
        needed = 0
        with self.until_fault():
            self._begin("count", call)
            _, _, received = self._route(ids)
            needed = int(_rows.round_up(received.sum(0), align).sum())
        return torch.tensor(needed, device=ids.device)

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor, capacity: int, align: int, call: Call) -> Dispatched:
        with self.until_fault():
            self._begin("dispatch", call)
            slots, sent, received = self._route(ids)
            counts = received.sum(0)
            padded = _rows.round_up(counts, align)
            needed = int(padded.sum())
            self._peers.agree(problem=("capacity", needed, capacity) if needed > capacity else None)

            origins = (slots + self._rank * self._slots_per_rank).int()
            payload = x[slots // ids.shape[1]], weights.flatten()[slots].to(_rows.wide(x.dtype)), origins
            rows, row_weights, origins = self._peers.send(payload, sent.sum(1).tolist(), received.sum(1).tolist())

            places = _rows.places_by_expert(received.to(x.device), (padded.cumsum(0) - padded).to(x.device), len(rows))
            if self._domains > 1:
                places = self._by_domain(places, origins, padded.cumsum(0).to(x.device))
            went = ids if self._config.world_size > 1 else _rows.scatter(places, slots, ids.numel(), -1).view(ids.shape)
            counts = counts.to(x.device)
            if call.counters is not None:
                call.counters.load.add_(counts)
                call.counters.computed.add_(len(rows))
            return Dispatched(
                _rows.scatter(rows, places, capacity, 0),
                _rows.scatter(row_weights.to(weights.dtype), places, capacity, 0),
                counts,
                padded.cumsum(0).to(x.device, torch.int32),
                Handle(_rows.scatter(origins, places, capacity, -1), _rows.fresh(went, torch.int32)),
            )
        counts = ids.new_zeros(self._config.local_experts, dtype=torch.int64)
        nowhere = Handle(*(ids.new_full(shape, -1, dtype=torch.int32) for shape in [(capacity,), ids.shape]))
        return Dispatched(
            _rows.nans(x, capacity, x.shape[1]), _rows.nans(weights, capacity), counts, counts.int(), nowhere
        )

    def _by_domain(self, places: Tensor, origins: Tensor, ends: Tensor) -> Tensor:
        """Reorders each expert's rows by source domain first, which makes it the order of the group's ranks."""
        sources = origins % self._slots_per_rank // (self._slots_per_rank // self._domains)
        keys = torch.searchsorted(ends, places, right=True) * self._domains + sources
        return _rows.scatter(places.sort().values, keys.argsort(stable=True), len(places), 0)

    def dispatch_backward(self, rows: Tensor, weights: Tensor, handle: Handle, call: Call) -> tuple[Tensor, Tensor]:
        with self.until_fault():
            self._begin("dispatch backward", call)
            returned, slot_weights, places = self._send_back(rows, weights, handle)
            return _rows.sum_slots(returned, None, places), _rows.fresh(slot_weights, weights.dtype)
        return _rows.nans(rows, len(handle.slots), rows.shape[1]), _rows.nans(weights, *handle.slots.shape)

    def combine(self, rows: Tensor, weights: Tensor | None, handle: Handle, call: Call) -> Tensor:
        with self.until_fault():
            self._begin("combine", call)
            # Ones stand for no weights, so that ranks may differ in whether they pass any.
            return _rows.sum_slots(
                *self._send_back(rows, rows.new_ones(len(rows)) if weights is None else weights, handle)
            )
        return _rows.nans(rows, len(handle.slots), rows.shape[1])

    def combine_backward(self, tokens: Tensor, handle: Handle, call: Call) -> Tensor:
        with self.until_fault():
            self._begin("combine backward", call)
            real, slots, mine, theirs = self._trace(handle)
            (asked,) = self._peers.send([slots], mine, theirs)
            answers = _rows.with_zero_row(tokens)[(asked // self._config.top_k).clamp(max=len(tokens))]
            (rows,) = self._peers.send([answers], theirs, mine)
            return _rows.scatter(rows, real, len(handle.origins), 0)
        return _rows.nans(tokens, len(handle.origins), tokens.shape[1])

    def mega_moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, call: Call
    ) -> tuple[Tensor, Tensor]:
        with self._inside("mega_moe"):
            return _unfused.mega_moe(self, x, ids, weights, experts, saved_rows, call, self._domains > 1)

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
        op, wanted = "mega_moe backward", True
        with self.until_fault():
            self._begin(op, call)
            wanted = self._peers.anyone(needs.x or needs.weights)
        if self._domains > 1:  # The tokens are other ranks' too.
            needs = needs._replace(x=wanted, weights=wanted)
        with self._inside(op):
            return _unfused.mega_moe_backward(
                self, grad, x, ids, weights, experts, saved, needs, sums, call, send_home=wanted
            )

    def rail_barrier(self, tag: int) -> None:
        """With one domain, a rail has one rank."""

    def fault(self) -> Fault | None:
        return self._fault

    def synchronize(self) -> None:
        """An op has found its fault by the time that it returns, so nothing is queued."""

    def reset(self) -> None:
        self._peers.reset()
        self._fault = None

    def close(self) -> None:
        self._peers.close()

    @contextlib.contextmanager
    def until_fault(self) -> Iterator[None]:
        """A fault skips the rest of the block."""
        try:
            yield
        except Faulted as stop:
            self._fault = stop.fault
        except BaseException as error:
            self._fault = self._peers.abandon(error)
            raise

    @contextlib.contextmanager
    def _inside(self, op: str) -> Iterator[None]:
        """Faults in the block name `op`, and not its steps."""
        self._outer_op = op
        try:
            yield
        finally:
            self._outer_op = None

    def _begin(self, step: str, call: Call) -> None:
        if self._fault is not None:
            raise Faulted(self._fault)
        self._peers.begin(self._outer_op or ("dispatch" if step == "count" else step), step, call.signature)

    def _route(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The slots in use, ordered by expert; and on the CPU, [R, L] each, the rows to send and to receive."""
        config = self._config
        if problem := judge(ids, config):
            self._peers.agree(problem=problem)  # raises
        experts, slots = ids.flatten().long().sort(stable=True)
        bounds = _rows.bounds(experts, config.num_experts)
        sent = bounds.diff().view(config.world_size, config.local_experts)
        return slots[int(bounds[0]) :], sent, self._peers.agree(sent)

    def _trace(self, handle: Handle) -> tuple[Tensor, Tensor, list[int], list[int]]:
        """The real rows ordered by origin, and their slots there; rows here per rank, and this rank's on each."""
        origins, rows = handle.origins.long().sort(stable=True)
        bounds = _rows.bounds(origins.div(self._slots_per_rank, rounding_mode="floor"), self._config.world_size)
        real = slice(int(bounds[0]), int(bounds[-1]))
        theirs = self._peers.agree(bounds.diff()[:, None])
        return rows[real], origins[real] % self._slots_per_rank, bounds.diff().tolist(), theirs.flatten().tolist()

    def _send_back(self, rows: Tensor, weights: Tensor, handle: Handle) -> tuple[Tensor, Tensor, Tensor]:
        """The rows that came back, then a row of zeros; and [T, K] each, every slot's weight and its place in them."""
        real, slots, mine, theirs = self._trace(handle)
        rows, weights, slots = self._peers.send(
            [rows[real], weights[real].to(_rows.wide(rows.dtype)), slots], mine, theirs
        )
        size = handle.slots.numel()
        arrivals = torch.arange(len(rows), device=rows.device)
        places = _rows.scatter(arrivals, slots.clamp(max=size), size + 1, len(rows))[:size].view(handle.slots.shape)
        return _rows.with_zero_row(rows), _rows.with_zero_row(weights)[places], places


class _Groupless:
    """`mega_moe` on one rank that owns every expert. Each call takes its settings from its tensors.

    It keeps no state and has no peer to stay in step with, so a call raises its own fault.
    """

    name = "collective"

    def mega_moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, call: Call
    ) -> tuple[Tensor, Tensor]:
        with self._sized(ids, experts) as backend:
            return backend.mega_moe(x, ids, weights, experts, saved_rows, call)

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
        with self._sized(ids, experts) as backend:
            return backend.mega_moe_backward(grad, x, ids, weights, experts, saved, needs, sums, call)

    def fault(self) -> Fault | None:
        return None

    def reset(self) -> None:
        """It keeps no fault."""

    @contextlib.contextmanager
    def _sized(self, ids: Tensor, experts: Experts) -> Iterator[Collective]:
        num_experts, hidden, _ = experts.down.shape
        config = Config(1, 1, num_experts, ids.shape[1], hidden, max(len(ids), 1), math.inf)
        peers = Peers(config, [dist.get_rank() if dist.is_initialized() else 0], 0, None)
        backend = Collective(config, 0, peers)
        yield backend
        if (fault := backend.fault()) is not None:
            raise fault.error()


def alone() -> Backend:
    """For `mega_moe` without a group: only that op, its backward, `fault` and `reset`."""
    return cast(Backend, _Groupless())
