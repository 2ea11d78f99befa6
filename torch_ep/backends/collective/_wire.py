"""Exchanges between ranks, each with a deadline.

The caller's process group cannot give one: its timeout is its own, names nobody, and breaks it for good. So ranks
meet on gloo connections of their own, which `reset()` replaces. Only rows on a GPU travel on the caller's group, and
only once every rank is known to be in the same exchange.

The store is touched only to connect, and while an exchange is slow. A rank whose deadline passes opens a roll call
there. Every rank that is waiting answers, and whoever has not answered soon after is the absent one.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import pickle
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ep.backends._contract import Config, Members
from torch_ep.backends._faults import Fault
from torch_ep.backends._store import LINGER, STORE_IS_GONE, GatheringStore, absence, polls, records

_POLL = 0.1  # seconds between looks at the store
_ROLL_CALL = 1.5  # seconds that ranks have to answer
_GLOO_MARGIN = 4.0  # seconds

Trades = dict[int, list[tuple[Tensor, Tensor]]]  # by rank: sources, each with a target


class Network(NamedTuple):
    store: dist.Store
    process_group: dist.ProcessGroup | None  # None for threads

    def backend(self, device: torch.device) -> str | None:
        """What carries the process group's collectives on `device`, such as "nccl"."""
        if self.process_group is None:
            return None
        pairs = (pair.split(":") for pair in dist.get_backend_config(self.process_group).split(","))
        return dict(pairs).get(device.type)


class Faulted(Exception):
    """Unwinds an op. The back end catches it."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Wire:
    """A group's connections. `key` is the same on all ranks, and no other group's."""

    def __init__(self, config: Config, members: Members, network: Network, key: str) -> None:
        self._config = config
        self._rank = members.rank
        self._ranks = members.global_ranks
        self._members = members
        self._root = dist.PrefixStore(key, network.store)
        self._store = dist.PrefixStore("0", self._root)
        self._network, self._process_group = network, network.process_group
        self._rail = self._rank % config.ranks_per_domain
        self._links: dict[bool, tuple[Any, dist.Store]] = {}  # gloo and its store, by whether they are the rail's
        # Our own deadline must come before gloo's, whose clock overflows on one of centuries.
        self._gloo_timeout = timedelta(seconds=min(config.timeout, 1e8) + _GLOO_MARGIN)
        self._calls = 0
        self._op = ""
        self._on_rail = False

    def begin(self, op: str, on_rail: bool) -> Sequence[int]:
        """Starts a call among all ranks, or among this rank's rail. Returns their global ranks."""
        self._calls += 1
        self._op, self._on_rail = op, on_rail
        return self._ranks[self._rail :: self._config.ranks_per_domain] if on_rail else self._ranks

    def swap(self, table: Tensor) -> Tensor:
        """Row r of a small table on the CPU goes to rank r, and row r of the result is from rank r."""
        return self._all_to_all(table, len(table), [], [])

    def send(self, tensors: Sequence[Tensor], sent: list[int], received: list[int]) -> list[Tensor]:
        """Of each tensor, the first `sent[0]` rows go to rank 0, the next to rank 1, and so on."""
        device, group = tensors[0].device, self._process_group
        if self._goes_by_gloo(device):
            # One message for all the tensors: on gloo, latency costs more than the copies.
            parts = [_as_bytes(each) for each in tensors]
            message = self._all_to_all(torch.cat(parts, dim=1).cpu(), sum(received), sent, received).to(device)
            self._barrier()  # Closing a gloo connection discards what it has not yet delivered.
            results = [each.new_empty(len(message), *each.shape[1:]) for each in tensors]
            for result, part in zip(results, message.split([part.shape[1] for part in parts], dim=1), strict=True):
                _as_bytes(result).copy_(part)
            return results
        self._barrier()  # A rank that has given up on this op must not leave the others inside a collective.
        results = [each.new_empty(sum(received), *each.shape[1:]) for each in tensors]
        for result, each in zip(results, tensors, strict=True):
            dist.all_to_all_single(result, each.contiguous(), received, sent, group)
        return results

    def trade(self, trades: Trades) -> None:
        """Sends each source to its rank, and fills the target beside it from there. All are contiguous."""
        pairs = [(rank, *pair) for rank in sorted(trades) for pair in trades[rank]]
        device = pairs[0][1].device
        if self._goes_by_gloo(device):
            sent, received = [0] * len(self._ranks), [0] * len(self._ranks)
            for rank, source, target in pairs:
                sent[rank] += source.nbytes
                received[rank] += target.nbytes
            message = torch.cat([_as_bytes(source).flatten() for _, source, _ in pairs]).cpu()
            message = self._all_to_all(message, sum(received), sent, received)
            self._barrier()
            targets = [_as_bytes(target).flatten() for _, _, target in pairs]
            for target, part in zip(targets, message.split([len(each) for each in targets]), strict=True):
                target.copy_(part)
            return
        self._barrier()
        # Every rank must take part in a group's first batch, so each trades a byte even if it has no rows.
        greetings = torch.zeros(len(trades), 2, 1, dtype=torch.uint8, device=device)
        pairs += [(rank, both[0], both[1]) for rank, both in zip(sorted(trades), greetings, strict=True)]
        operations = [
            dist.P2POp(operation, tensor, self._ranks[rank], self._process_group)
            for rank, source, target in pairs
            for operation, tensor in ((dist.isend, source), (dist.irecv, target))
            if tensor.numel()
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    def _goes_by_gloo(self, device: torch.device) -> bool:
        return device.type == "cpu" or self._process_group is None or self._network.backend(device) == "gloo"

    def tell(self, fault: Fault) -> Fault:
        """Leaves `fault` for the peers, unless there is an earlier one. Returns the first."""
        with contextlib.suppress(RuntimeError):
            first = self._store.compare_set("fault", "", json.dumps(dataclasses.asdict(fault)))
            return self._take(first)
        return fault

    def reset(self) -> None:
        """Collective. Starts afresh, with keys and connections that hold nothing from before."""
        key = self._members.gather(None if self._rank else uuid.uuid4().hex)[0]
        self.close()
        self._store = dist.PrefixStore(key, self._root)
        self._calls = 0

    def close(self) -> None:
        self._links.clear()

    def _barrier(self) -> None:
        self.swap(torch.zeros(len(self._ranks), 1, device="cpu"))

    def _all_to_all(self, rows: Tensor, count: int, sent: list[int], received: list[int]) -> Tensor:
        link = self._link()
        result = rows.new_empty(count, *rows.shape[1:])
        options = dist.AllToAllOptions()
        options.timeout = self._gloo_timeout
        work = link.alltoall_base(result, rows.contiguous(), received, sent, options)

        def done() -> bool:
            ended = work.is_completed()
            try:
                return work.wait(timedelta(seconds=_POLL))
            except RuntimeError:
                if ended:  # A connection broke. Only the roll call can say whose doing that was.
                    time.sleep(_POLL)
                return False

        try:
            self._wait(done)
        except BaseException:
            # Gloo's one way to cancel is a receive that times out. Left pending, the work would hold up the exit.
            with contextlib.suppress(RuntimeError):
                link.recv_anysource([torch.empty(1, device="cpu")], 0).wait(timedelta(milliseconds=1))
            raise
        return result

    def _link(self) -> Any:
        """Connects at first use, so a group that only ever runs the kernels never does."""
        if self._on_rail not in self._links:
            stride = self._config.ranks_per_domain if self._on_rail else 1
            rank, size = self._rank // stride, len(self._ranks) // stride
            keys = (f"rail{self._rail if self._on_rail else ''}/{turn}" for turn in itertools.count())
            store = GatheringStore(lambda address: self._gather(next(keys), address, size))
            try:
                self._links[self._on_rail] = dist.ProcessGroupGloo(store, rank, size, self._gloo_timeout), store
            except RuntimeError as error:
                raise Faulted(self._explain(error)) from None
            finally:
                store.finish()
        return self._links[self._on_rail][0]

    def _gather(self, key: str, value: Any, size: int) -> list[Any]:
        """In any order. It has the op's deadline."""
        store = self._store

        def present() -> bool:
            # A rank that has opened a roll call was here, but will not connect any more.
            come = any(store.add(f"{key}/count", 0) == size for _ in polls(_POLL, size))
            return come and not store.check(["roll"]) and not store.check(["fault"])

        store.append(key, pickle.dumps(value))  # type: ignore[attr-defined]
        store.add(f"{key}/count", 1)
        self._wait(present)
        return list(records(store, key))

    def _explain(self, error: RuntimeError) -> Fault:
        """Why gloo did not connect: a peer has left since it gave its address, or the network is at fault."""
        try:
            fault = self._roll_call(self._ranks[self._rank])
        except dist.DistError:
            return self._store_lost()
        detail = f"gloo did not connect; check GLOO_SOCKET_IFNAME and the limit on open files: {error}"
        return self.tell(dataclasses.replace(fault, detail=detail))

    def _wait(self, done: Callable[[], bool]) -> None:
        """`done` blocks for a moment at most."""
        deadline = time.monotonic() + self._config.timeout
        store_is_up = True
        while not done():
            late = time.monotonic() > deadline
            if store_is_up:
                try:
                    self._look_around(late)
                except dist.DistError:
                    store_is_up = False  # Its host may have finished, while our peers are only slow.
            if late:
                raise Faulted(self._store_lost())

    def _look_around(self, late: bool) -> None:
        self._heed_peers()
        if late or self._store.check(["roll"]):
            raise Faulted(self.tell(self._roll_call()))
        if self._config.ranks_per_domain == len(self._ranks):
            return
        # A rail barrier has connections of its own, so a rank that is in another op would never hear of it.
        key, me = f"barrier{self._rail}", self._ranks[self._rank]
        if self._on_rail:
            self._store.set(key, f"{self._calls} {me}")
        elif self._store.check([key]):
            call, rank = map(int, self._store.get(key).split())
            if call == self._calls:
                raise Faulted(self.tell(Fault("out_of_step", self._op, rank, me, other_op="rail_barrier")))

    def _heed_peers(self) -> None:
        if self._store.check(["fault"]):
            raise Faulted(self._take(self._store.get("fault")))

    def _take(self, stored: bytes) -> Fault:
        if self._ranks[self._rank] == 0:
            time.sleep(LINGER)
        return Fault(**json.loads(stored))

    def _roll_call(self, suspect: int | None = None) -> Fault:
        """`suspect` is named if nobody is absent."""
        # Only the rank whose deadline passed knows whom it waited for, so the others leave the verdict to it.
        opened = self._store.add("roll", 1) == 1
        self._store.append("answers", f"{self._ranks[self._rank]} ")  # type: ignore[attr-defined]
        end = time.monotonic() + _ROLL_CALL * (1 if opened else 2)
        while time.monotonic() < end:
            time.sleep(_POLL / 4)
            self._heed_peers()
        awaited = self._ranks[self._rail :: self._config.ranks_per_domain] if self._on_rail else self._ranks
        answers = [rank for rank in map(int, self._store.get("answers").split()) if rank in awaited]
        # If all have answered, the last of them arrived during the roll call.
        absent = sorted(set(awaited) - set(answers)) or [answers[-1] if suspect is None else suspect]
        return absence(self._op, absent, self._ranks[self._rank], self._config.timeout)

    def _store_lost(self) -> Fault:
        return absence(self._op, [0], self._ranks[self._rank], self._config.timeout, STORE_IS_GONE)


def _as_bytes(rows: Tensor) -> Tensor:
    """[rows, bytes per row]. A view, if `rows` is contiguous."""
    flat = rows.contiguous().as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(len(rows), math.prod(rows.shape[1:]) * rows.element_size())
