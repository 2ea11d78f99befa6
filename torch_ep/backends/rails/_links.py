"""What moves the kernels' boxes along a rail: the exchange kernel on some network, or collectives on the host."""

import contextlib
import ctypes
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torch_ep.backends._contract import Members
from torch_ep.backends._faults import Fault
from torch_ep.backends.collective import Faulted
from torch_ep.backends.cuda._compile import Source
from torch_ep.backends.cuda._domain import OPS_TAG, RAIL, Domain
from torch_ep.backends.cuda._launch import Launcher, kernel
from torch_ep.backends.cuda._source import C
from torch_ep.backends.rails._collectives import Collectives
from torch_ep.backends.rails._layout import Layout

_LOOK = -1  # the step that only notes the signal


class Piece(NamedTuple):
    """The offsets of two boxes."""

    source: int
    target: int
    token_bytes: int


class Link(Protocol):
    def exchange(self, launcher: Launcher, op: str, pieces: Sequence[Piece], homeward: bool) -> None:
        """Sends the tokens in use of each block. With no pieces, ranks only learn of each other's faults."""

    def barrier(self, launcher: Launcher, tag: int) -> None: ...

    def fault(self) -> Fault | None:
        """Its own, or the domain's."""

    def reset(self, first_round: int) -> None:
        """Collective, and resets the domain too."""

    def close(self) -> None: ...


class Network(Protocol):
    def launch(self, launcher: Launcher, params: Any) -> None:
        """Queues the exchange kernel."""

    def close(self) -> None: ...


class Mapped:
    """Threads of one process reach each other's workspaces directly."""

    def __init__(self, domain: Domain, layout: Layout) -> None:
        addresses = torch.tensor(domain.addresses[domain.rank :: domain.ranks], device="cpu")
        domain.view(layout.peers, torch.int64, domain.parts).copy_(addresses)
        self._kernel = kernel(Source.of("exchange.cu"), "ep_exchange", domain.device.index)

    def launch(self, launcher: Launcher, params: Any) -> None:
        launcher.run(self._kernel, 1, C.kBarrierThreads, 0, params)

    def close(self) -> None:
        """There is no connection."""


class DeviceLink:
    """Sizes, rounds and faults stay on the device, so nothing syncs and a graph replays it."""

    def __init__(self, domain: Domain, layout: Layout, members: Members, network: Network) -> None:
        self._domain, self._layout, self._members, self.network = domain, layout, members, network
        self._index = domain.first_rank // domain.ranks
        self._clear(RAIL.RailState(), 0)
        domain.heed_rail(layout.alarms)
        members.gather(None)

    def exchange(self, launcher: Launcher, op: str, pieces: Sequence[Piece], homeward: bool) -> None:
        self._run(launcher, self._params(OPS_TAG, pieces, homeward))

    def barrier(self, launcher: Launcher, tag: int) -> None:
        self._run(launcher, self._params(tag))

    def _params(self, tag: int, pieces: Sequence[Piece] = (), homeward: bool = False) -> Any:
        domain, layout, base = self._domain, self._layout, self._domain.workspace.data_ptr()
        return RAIL.ExchangeParams(
            base,
            base + layout.peers,
            layout.state,
            layout.flags,
            layout.alarms,
            layout.counts,
            domain.layout.flags,
            domain.timeout_ns,
            tuple(map(tuple, pieces)),
            len(pieces),
            domain.config.max_tokens // domain.parts,
            self._index,
            domain.parts,
            tag,
            homeward,
            0,
            3 if pieces else 1,
        )

    def _run(self, launcher: Launcher, params: Any) -> None:
        form, timeout = self._members.in_process, self._domain.config.timeout
        if form == "phases":
            for step in range(params.last_step + 1):
                if step:
                    self._members.meet(timeout)
                params.first_step = params.last_step = step
                self.network.launch(launcher, params)
            return
        if form:
            self._members.meet(timeout)
        self.network.launch(launcher, params)
        if form:
            self._members.meet(timeout)

    def fault(self) -> Fault | None:
        return self._domain.fault()

    def reset(self, first_round: int) -> None:
        """A write that landed after the clearing would pass for a new one. So first, all that was sent must land."""
        domain = self._domain
        domain.synchronize()
        sent = self._members.gather(bytes(self._look()[0]))[domain.rank :: domain.ranks]
        peers = {
            index: RAIL.RailState.from_buffer_copy(each) for index, each in enumerate(sent) if index != self._index
        }
        signals = sum(each.puts for each in peers.values()) % 2**32
        deadline = time.monotonic() + domain.config.timeout
        while not (drained := self._has_landed(peers, signals)) and time.monotonic() < deadline:
            time.sleep(0.001)
        for rank, fine in zip(domain.global_ranks, self._members.gather(drained), strict=True):
            if not fine:
                raise RuntimeError(
                    f"reset() gave up: after {domain.config.timeout:g} s, the network has not delivered all that was "
                    f"sent to rank {rank}; make a new group"
                )
        self._clear(RAIL.RailState(puts=self._look()[0].puts, expected=signals, signal=signals), first_round)
        domain.reset(first_round)

    def _has_landed(self, peers: dict[int, Any], signals: int) -> bool:
        """No word ever has two writes in flight, so it is at rest once it holds the last value sent."""
        state, flags, alarms = self._look()
        return state.signal == signals and all(
            flags[index :: self._domain.parts] == list(peer.flags) and alarms[index] == list(peer.alarm)
            for index, peer in peers.items()
        )

    def _look(self) -> tuple[Any, list[int], list[list[int]]]:
        """The state, the flags by tag, phase and sender, and the alarms by sender."""
        domain, layout = self._domain, self._layout
        params = self._params(OPS_TAG)
        params.first_step = _LOOK
        self.network.launch(domain.begin(RAIL.kRailBarrier, 0, torch.bfloat16, 0), params)
        state = domain.workspace[layout.state :][: ctypes.sizeof(RAIL.RailState)].tolist()
        flags = domain.view(layout.flags + 4, torch.int32, C.kTags * 2 * domain.parts)
        alarms = domain.view(layout.alarms, torch.int32, domain.parts, RAIL.kAlarmWords)
        return RAIL.RailState.from_buffer_copy(bytes(state)), flags.tolist(), alarms.tolist()

    def _clear(self, state: Any, first_round: int) -> None:
        layout = self._layout
        state.rounds[:] = [first_round] * C.kTags
        image = bytearray(state).ljust(layout.peers - layout.state, b"\0")
        self._domain.workspace[layout.state : layout.peers].copy_(torch.frombuffer(image, dtype=torch.uint8))
        self._domain.synchronize()

    def close(self) -> None:
        self.network.close()


class HostLink:
    """Each exchange waits for the device, to learn its sizes and its fault."""

    def __init__(self, domain: Domain, layout: Layout, collectives: Collectives) -> None:
        self._domain, self._layout, self._collectives = domain, layout, collectives
        self._fault: Fault | None = None
        self._came: list[int] = []

    def exchange(self, launcher: Launcher, op: str, pieces: Sequence[Piece], homeward: bool) -> None:
        domain = self._domain
        if self._fault is None:
            with self._until_fault(launcher):
                self._collectives.begin(op, homeward, row_bytes=sum(piece.token_bytes for piece in pieces))
                shape = domain.parts, domain.config.max_tokens // domain.parts
                boxes = [
                    (domain.view(source, torch.uint8, *shape, width), domain.view(target, torch.uint8, *shape, width))
                    for source, target, width in pieces
                ]
                counts = domain.view(self._layout.counts, torch.int32, 2, domain.parts)[1]
                sizes = self._came if homeward else counts.tolist()
                self._heed_device()
                self._came = self._collectives.exchange(sizes, boxes)

    def barrier(self, launcher: Launcher, tag: int) -> None:
        if self._fault is None:
            with self._until_fault(launcher):
                self._heed_device()
                self._collectives.barrier(tag)

    def _heed_device(self) -> None:
        self._domain.synchronize()
        if (fault := self._domain.fault()) is not None:
            raise Faulted(self._collectives.peers.tell(fault))

    @contextlib.contextmanager
    def _until_fault(self, launcher: Launcher) -> Iterator[None]:
        """A fault skips the rest of the block, and stops the kernels."""
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot hold this op: without GIN, crossing domains syncs with the host")
        try:
            yield
        except Faulted as stop:
            self._fault = stop.fault
        except BaseException as error:
            self._fault = self._collectives.peers.abandon(error)
            raise
        finally:
            if self._fault is not None:
                self._domain.refuse(launcher, C.kStalled)

    def fault(self) -> Fault | None:
        return self._fault or self._domain.fault()

    def reset(self, first_round: int) -> None:
        self._collectives.peers.reset()
        self._domain.reset(first_round)
        self._fault = None

    def close(self) -> None:
        self._collectives.peers.close()
