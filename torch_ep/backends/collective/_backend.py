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
from torch_ep.backends._contract import Backend, Config, Dispatched, Experts, Gradients, Handle, Members, Needs
from torch_ep.backends._faults import Fault
from torch_ep.backends.collective import _rows
from torch_ep.backends.collective._peers import Peers, Problem
from torch_ep.backends.collective._wire import Faulted, Network, Wire


class Collective:
    name = "collective"

    def __init__(self, config: Config, rank: int, peers: Peers, expert_load: Tensor) -> None:
        self.expert_load = expert_load
        self._config = config
        self._rank = rank
        self._peers = peers
        self._slots_per_rank = config.max_tokens * config.top_k
        self._fault: Fault | None = None
        self._outer_op: str | None = None

    def count(self, ids: Tensor, align: int, headroom: int) -> Tensor:
        needed = 0
        with self._until_fault():
            self._begin("count")
            _, _, received = self._route(ids)
            needed = int(_rows.round_up(received.sum(0), align).sum())
        return torch.tensor(needed, device=ids.device)

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor, capacity: int, align: int, headroom: int) -> Dispatched:
        with self._until_fault():
            self._begin("dispatch", x.dtype)
            slots, sent, received = self._route(ids)
            counts = received.sum(0)
            padded = _rows.round_up(counts, align)
            needed = int(padded.sum())
            self._peers.agree(problem=("capacity", needed, capacity) if needed > capacity else None)

            origins = (slots + self._rank * self._slots_per_rank).int()
            payload = x[slots // ids.shape[1]], weights.flatten()[slots].to(_rows.wide(x.dtype)), origins
            rows, row_weights, origins = self._peers.send(payload, sent.sum(1).tolist(), received.sum(1).tolist())

            places = _rows.places_by_expert(received.to(x.device), (padded.cumsum(0) - padded).to(x.device), len(rows))
            went = ids if self._config.world_size > 1 else _rows.scatter(places, slots, ids.numel(), -1).view(ids.shape)
            counts = counts.to(x.device)
            self.expert_load += counts
            return Dispatched(
                _rows.scatter(rows, places, capacity, 0),
                _rows.scatter(row_weights.to(weights.dtype), places, capacity, 0),
                counts,
                padded.cumsum(0).to(x.device, torch.int32),
                Handle(_rows.scatter(origins, places, capacity, -1), _rows.fresh(went, torch.int32)),
            )
        counts = torch.zeros_like(self.expert_load)
        nowhere = Handle(*(ids.new_full(shape, -1, dtype=torch.int32) for shape in [(capacity,), ids.shape]))
        return Dispatched(
            _rows.nans(x, capacity, x.shape[1]), _rows.nans(weights, capacity), counts, counts.int(), nowhere
        )

    def dispatch_backward(self, rows: Tensor, weights: Tensor, handle: Handle, headroom: int) -> tuple[Tensor, Tensor]:
        with self._until_fault():
            self._begin("dispatch backward", rows.dtype)
            returned, slot_weights, places = self._send_back(rows, weights, handle)
            return _rows.sum_slots(returned, None, places), _rows.fresh(slot_weights, weights.dtype)
        return _rows.nans(rows, len(handle.slots), rows.shape[1]), _rows.nans(weights, *handle.slots.shape)

    def combine(self, rows: Tensor, weights: Tensor | None, handle: Handle, headroom: int) -> Tensor:
        with self._until_fault():
            self._begin("combine", rows.dtype)
            # Ones stand for no weights, so that ranks may differ in whether they pass any.
            return _rows.sum_slots(
                *self._send_back(rows, rows.new_ones(len(rows)) if weights is None else weights, handle)
            )
        return _rows.nans(rows, len(handle.slots), rows.shape[1])

    def combine_backward(self, tokens: Tensor, handle: Handle, headroom: int) -> Tensor:
        with self._until_fault():
            self._begin("combine backward", tokens.dtype)
            real, slots, mine, theirs = self._trace(handle)
            (asked,) = self._peers.send([slots], mine, theirs)
            answers = _rows.with_zero_row(tokens)[(asked // self._config.top_k).clamp(max=len(tokens))]
            (rows,) = self._peers.send([answers], theirs, mine)
            return _rows.scatter(rows, real, len(handle.origins), 0)
        return _rows.nans(tokens, len(handle.origins), tokens.shape[1])

    def mega_moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, headroom: int
    ) -> tuple[Tensor, Tensor]:
        with self._inside("mega_moe"):
            return _unfused.mega_moe(self, x, ids, weights, experts, saved_rows, headroom)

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
        with self._inside("mega_moe backward"):
            return _unfused.mega_moe_backward(self, grad, x, ids, weights, experts, saved, needs, headroom)

    def rail_barrier(self, tag: int) -> None:
        if self._config.ranks_per_domain < self._config.world_size:
            with self._until_fault():
                self._begin("rail_barrier", tag=tag)
                if self.expert_load.is_cuda:
                    torch.cuda.current_stream(self.expert_load.device).synchronize()  # Arrive after the queued work.
                self._peers.agree()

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
    def _until_fault(self) -> Iterator[None]:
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

    def _begin(self, step: str, dtype: torch.dtype | None = None, tag: int = 0) -> None:
        if self._fault is not None:
            raise Faulted(self._fault)
        self._peers.begin(self._outer_op or ("dispatch" if step == "count" else step), step, dtype, tag)

    def _route(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The slots in use, ordered by expert; and on the CPU, [R, L] each, the rows to send and to receive."""
        config = self._config
        flat = ids.flatten().long()
        bad = flat[(flat < -1) | (flat >= config.num_experts)]
        problem: Problem | None = None
        if len(ids) > config.max_tokens:
            problem = "tokens", len(ids), config.max_tokens
        elif len(bad):
            problem = "routing", int(bad[0]), config.num_experts
        if problem:
            self._peers.agree(problem=problem)  # raises
        experts, slots = flat.sort(stable=True)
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
    """`mega_moe` on one rank that owns every expert. Each call takes its settings from its tensors."""

    name = "collective"

    def __init__(self) -> None:
        self._fault: Fault | None = None

    def mega_moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, headroom: int
    ) -> tuple[Tensor, Tensor]:
        with self._sized(ids, experts) as backend:
            return backend.mega_moe(x, ids, weights, experts, saved_rows, headroom)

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
        with self._sized(ids, experts) as backend:
            return backend.mega_moe_backward(grad, x, ids, weights, experts, saved, needs, headroom)

    def fault(self) -> Fault | None:
        return self._fault

    def reset(self) -> None:
        self._fault = None

    @contextlib.contextmanager
    def _sized(self, ids: Tensor, experts: Experts) -> Iterator[Collective]:
        num_experts, hidden, _ = experts.down.shape
        config = Config(1, 1, num_experts, ids.shape[1], hidden, max(len(ids), 1), math.inf)
        peers = Peers(config, [dist.get_rank() if dist.is_initialized() else 0], 0, None)
        backend = Collective(config, 0, peers, ids.new_zeros(num_experts, dtype=torch.int64))
        yield backend
        self._fault = self._fault or backend.fault()


def create(config: Config, members: Members, network: Network | None, key: str, expert_load: Tensor) -> Backend:
    """`key` is the same on all ranks, and no other group's. One rank needs no `network`."""
    wire = None if network is None else Wire(config, members, network, key)
    return Collective(config, members.rank, Peers(config, members.global_ranks, members.rank, wire), expert_load)


def alone() -> Backend:
    """For `mega_moe` without a group: only that op, its backward, `fault` and `reset`."""
    return cast(Backend, _Groupless())
