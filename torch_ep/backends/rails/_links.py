"""What moves the kernels' boxes along a rail, and the exchange kernel as one such link, on some network."""

import ctypes
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from torch_ep.backends._contract import Members
from torch_ep.backends._faults import Fault
from torch_ep.backends.cuda.rank import Rank
from torch_ep.backends.cuda.runtime import Source, kernel
from torch_ep.backends.cuda.runtime.structs import C

_SIGNAL_MASK = 2**C.kSignalBits - 1


class Network(Protocol):
    def launch(self, stream: int, context: int, params: int) -> None:
        """Queues an exchange. `context` and `params` are the host addresses of the kernel's arguments."""

    def close(self) -> None: ...


class Link(Network, Protocol):
    def fault(self) -> Fault | None:
        """One that only the host knows of."""

    def abandon(self, error: BaseException) -> None:
        """An exception has ended an op, maybe between two of its exchanges."""

    def reset(self, look: Callable[[], None], first_round: int) -> None:
        """Collective. `look` runs the plan of that name."""


class Mapped:
    """Threads of one process reach each other's workspaces directly."""

    def __init__(self, rank: Rank) -> None:
        addresses = torch.tensor(rank.addresses[rank.in_domain :: rank.topology.ranks], device="cpu")
        rank.view("rail_peers", torch.int64, rank.topology.domains).copy_(addresses)
        self._kernel = kernel(Source.of("exchange.cu"), "ep_exchange", rank.device.index)

    def launch(self, stream: int, context: int, params: int) -> None:
        arguments = C.Context.from_address(context), C.ExchangeParams.from_address(params)
        self._kernel(stream, 1, C.kBarrierThreads, 0, *arguments)

    def close(self) -> None:
        """There is no connection."""


class DeviceLink:
    """Sizes, rounds and faults stay on the device, so nothing syncs and a graph replays it."""

    def __init__(self, rank: Rank, members: Members, network: Network) -> None:
        self._rank, self._members, self.network = rank, members, network

    def launch(self, stream: int, context: int, params: int) -> None:
        self.network.launch(stream, context, params)

    def fault(self) -> None:
        """The kernel records them all."""

    def abandon(self, error: BaseException) -> None:
        """The next op's flags will show that this rank is out of step."""

    def reset(self, look: Callable[[], None], first_round: int) -> None:
        """A write that landed after the clearing would pass for a new one. So first, all that was sent must land."""
        rank = self._rank
        rank.synchronize()
        sent = self._members.gather(bytes(self._state()))[rank.in_domain :: rank.topology.ranks]
        peers = {index: C.RailState.from_buffer_copy(each) for index, each in enumerate(sent) if index != rank.domain}
        signals = sum(each.puts for each in peers.values()) & _SIGNAL_MASK
        deadline = time.monotonic() + rank.timeout
        while True:
            look()
            if (drained := self._has_landed(peers, signals)) or time.monotonic() > deadline:
                break
            time.sleep(0.001)
        for number, fine in zip(rank.global_ranks, self._members.gather(drained), strict=True):
            if not fine:
                raise RuntimeError(
                    f"reset() gave up: after {rank.timeout:g} s, the network has not delivered all that was sent to "
                    f"rank {number}; make a new group"
                )
        old = self._state()
        _clear(rank, C.RailState(puts=old.puts, expected=signals, signal=old.signal), first_round)

    def _has_landed(self, peers: dict[int, Any], signals: int) -> bool:
        """No word ever has two writes in flight, so it is at rest once it holds the last value sent."""
        rank, domains = self._rank, self._rank.topology.domains
        flags = rank.view("rail_flags", torch.int32, 1 + C.kTags * 2 * domains)[1:].tolist()
        alarms = rank.view("rail_alarms", torch.int32, domains, C.kAlarmWords).tolist()
        return self._state().signal & _SIGNAL_MASK == signals and all(
            [flag % 2**32 for flag in flags[index::domains]] == list(peer.flags) and alarms[index] == list(peer.alarm)
            for index, peer in peers.items()
        )

    def _state(self) -> Any:
        image = self._rank.view("rail_state", torch.uint8, ctypes.sizeof(C.RailState))
        return C.RailState.from_buffer_copy(bytes(image.tolist()))

    def close(self) -> None:
        self.network.close()


def _clear(rank: Rank, state: Any, first_round: int) -> None:
    """Sets the rail's state, and zeroes its flags and alarms."""
    regions = rank.topology.regions
    state.rounds[:] = [first_round] * C.kTags
    image = bytearray(state).ljust(regions["rail_peers"] - regions["rail_state"], b"\0")
    rank.view("rail_state", torch.uint8, len(image)).copy_(torch.frombuffer(image, dtype=torch.uint8))
    rank.synchronize()
