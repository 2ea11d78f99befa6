"""The ranks of a group as its hosts see them: processes, or one rank alone. `testing` adds threads."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ep._compat import symmetric_memory
from torch_ep._meeting import RESET_GRACE, Meeting
from torch_ep.backends._faults import Fault
from torch_ep.backends._store import GatheringStore
from torch_ep.backends._unavailable import Unavailable
from torch_ep.backends.collective import Network

_MAKING = "ExpertGroup()"
_FALLBACK = "the fallback from a step that failed"
_LONGEST_REASON = 2500  # characters


class Alone:
    """One rank, which needs no process group. The other kinds of members extend it."""

    runner: Any = None  # what runs the kernels of ranks that are threads

    def __init__(self) -> None:
        self.rank = 0
        self.global_ranks = [dist.get_rank() if dist.is_initialized() else 0]

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def agree(self, value: Any, op: str) -> list[Any]:
        """`gather`, for a caller outside the back ends. `op` names it in errors, and is the same on all ranks."""
        return self.gather(value)

    def fault(self) -> Fault | None:
        """What a gather has raised, and will raise until `reset`."""
        return None

    @contextlib.contextmanager
    def connecting(self, timeout: float) -> Iterator[None]:
        """Around the making of a group, in which ranks may be far apart. Afterwards a wait lasts `timeout` seconds."""
        yield

    def reset(self) -> None:
        """Collective, and the first step of a group's `reset()`. Ranks may have stopped in different gathers."""

    @contextlib.contextmanager
    def all_or_none(self, step: str) -> Iterator[None]:
        """Collective. If the block raises on any rank, it raises `Unavailable` on all, with the first rank's reason."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        self._compare(step, failure)

    def heed(self) -> None:
        """For a rank that waits for a library inside `all_or_none`: leaves the block if a peer has."""

    def _compare(self, step: str, failure: Exception | None) -> None:
        if isinstance(failure, Unavailable) and failure.on_every_rank:
            raise failure
        reasons = self.gather(None if failure is None else _describe(failure))
        for rank, reason in zip(self.global_ranks, reasons, strict=True):
            if reason is not None:
                where = f" on rank {rank}" if len(set(reasons)) > 1 else ""
                unavailable = Unavailable(f"{step} failed{where}: {reason}")
                unavailable.on_every_rank = True
                raise unavailable from failure

    def share(self, nbytes: int, device: torch.device) -> tuple[Tensor, list[int]]:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        return memory, [memory.data_ptr()]

    def in_domains(self, ranks_per_domain: int) -> "Alone":
        """The same ranks, of which `share` need only reach this rank's domain. The others' addresses may be 0."""
        return self

    def network(self) -> Network | None:
        """How the collective back end reaches the peers, if there are any."""
        return None


class Processes(Alone):
    """The ranks of a process group. They talk through its store, so its back end and its state do not matter."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self._process_group = process_group
        self.rank = process_group.rank()
        self.global_ranks = dist.get_process_group_ranks(process_group)
        self._domain = range(len(self.global_ranks))
        self._op = _MAKING
        self._timeout = 0.0

    @functools.cached_property
    def _meeting(self) -> Meeting:
        meeting = Meeting(self._process_group, self._timeout, self._op)
        meeting.timeout = meeting.patience
        return meeting

    @contextlib.contextmanager
    def connecting(self, timeout: float) -> Iterator[None]:
        self._timeout, self._op = timeout, _MAKING
        meeting = self._meeting  # A group that grows connects again.
        meeting.timeout = meeting.patience
        try:
            yield
        finally:
            meeting.timeout, self._op = timeout, "reset()"  # From now on the back ends gather only there.

    def in_domains(self, ranks_per_domain: int) -> "Processes":
        first = self.rank - self.rank % ranks_per_domain
        self._domain = range(first, first + ranks_per_domain)
        return self

    def gather(self, value: Any) -> list[Any]:
        return self._meeting.gather(value, self._op, grace=RESET_GRACE)

    def agree(self, value: Any, op: str) -> list[Any]:
        return self._meeting.gather(value, op)

    def fault(self) -> Fault | None:
        return self._meeting.fault

    def reset(self) -> None:
        self._meeting.reset()

    @contextlib.contextmanager
    def all_or_none(self, step: str) -> Iterator[None]:
        """The block may gather: a rank that fails wakes the others, wherever in it they wait."""
        self.gather(None)  # Blocks nest, and all ranks must leave the same one.
        try:
            yield
            self.gather(None)
        except Exception as error:
            fault = self._meeting.fault
            if fault is not None and fault.other_op != _FALLBACK:
                raise fault.error() from None  # A rank is absent, so no slower path would work either.
            self._meeting.reset(_FALLBACK)
            self._compare(step, error if fault is None else None)

    def heed(self) -> None:
        self._meeting.heed()

    def share(self, nbytes: int, device: torch.device) -> tuple[Tensor, list[int]]:
        with self.all_or_none("allocating peer memory"):
            memory = symmetric_memory.allocate(nbytes, device)
        addresses = [0] * len(self.global_ranks)
        with self.all_or_none(f"mapping the memory of {len(self._domain)} ranks"):
            addresses[self._domain.start : self._domain.stop] = self._map(memory)
        return memory, addresses

    def _map(self, memory: Tensor) -> list[int]:
        domain = self._domain
        if len(domain) == 1:
            return [memory.data_ptr()]
        if symmetric_memory.backend(memory.device) == "NCCL":
            addresses = symmetric_memory.map_through_nccl(memory, self._process_group)
        else:
            store = GatheringStore(
                lambda value: self.gather(value)[domain.start : domain.stop], symmetric_memory.key_renumbering()
            )
            addresses = symmetric_memory.map_through_store(memory, store, domain.index(self.rank), len(domain))
            while any(self.gather(None)):  # Another domain may take more exchanges than this one.
                pass
        if len(addresses) != len(domain) or not all(addresses):
            raise Unavailable("torch's symmetric memory gave no address for some peers")
        return addresses

    def network(self) -> Network:
        return Network(self._meeting.store, self._process_group)


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
    return text.strip()[:_LONGEST_REASON]


class _Thread(threading.local):
    """`make` is set in a thread that stands for a rank."""

    make: Callable[[], Alone] | None = None


thread = _Thread()


def members_of(process_group: dist.ProcessGroup | None) -> Alone:
    if process_group is None:
        if thread.make is not None:
            return thread.make()
        if not dist.is_initialized():
            return Alone()
        process_group = dist.group.WORLD
    if process_group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of process_group")
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a ProcessGroup or None, got {type(process_group).__name__}")
    return Processes(process_group) if process_group.size() > 1 else Alone()
