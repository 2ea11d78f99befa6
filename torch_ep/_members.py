"""The ranks of a group as its hosts see them: processes, or one rank alone. `testing` adds threads."""

import copy
import pickle
import threading
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_process_group, _SymmetricMemory, _unregister_process_group
from torch.distributed.distributed_c10d import GroupName

from torch_ep.backends.collective import Network


class Alone:
    """One rank, which needs no process group. The other kinds of members extend it."""

    in_process: str | None = None

    def __init__(self) -> None:
        self.rank = 0
        self.global_ranks = [dist.get_rank() if dist.is_initialized() else 0]

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def share(self, nbytes: int, device: torch.device) -> tuple[Tensor, list[int]]:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        return memory, [memory.data_ptr()]

    def in_domains(self, ranks_per_domain: int) -> "Alone":
        """The same ranks, of which `share` need only reach this rank's domain. The others' addresses may be 0."""
        return self

    def meet(self, timeout: float) -> None:
        """Only threads meet."""

    def network(self) -> Network | None:
        """How the collective back end reaches the peers, if there are any."""
        return None


class Processes(Alone):
    """The ranks of a process group. They talk through its store, so its back end and its state do not matter."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self._process_group = process_group
        self.rank = process_group.rank()
        self.global_ranks = dist.get_process_group_ranks(process_group)
        # Process groups that were split from one parent may have the same name, and so the same keys.
        self._store = dist.PrefixStore(f"torch_ep/{self.global_ranks[0]}", process_group.get_group_store())
        self._domain = range(len(self.global_ranks))

    def in_domains(self, ranks_per_domain: int) -> "Processes":
        members, first = copy.copy(self), self.rank - self.rank % ranks_per_domain
        members._domain = range(first, first + ranks_per_domain)
        return members

    def gather(self, value: Any) -> list[Any]:
        turn = self._store.add(f"turns/{self.rank}", 1)
        self._store.set(f"gather/{turn}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
        values = self._store.multi_get([f"gather/{turn}/{rank}" for rank in range(len(self.global_ranks))])
        # Every rank has begun this turn, so none still reads the last.
        self._store.delete_key(f"gather/{turn - 1}/{self.rank}")
        return [pickle.loads(value) for value in values]

    def share(self, nbytes: int, device: torch.device) -> tuple[Tensor, list[int]]:
        # `_symmetric_memory.empty` recycles blocks from a pool. Ranks close groups at different times, so one could
        # get a block whose rendezvous is cached while its peers wait for a new one.
        with torch.cuda.device(device):
            memory = _SymmetricMemory.empty_strided_p2p((nbytes,), (1,), torch.uint8, device)
            if len(self._domain) == len(self.global_ranks):
                return memory, list(_SymmetricMemory.rendezvous(memory, self._process_group.group_name).buffer_ptrs)
            addresses = [0] * len(self.global_ranks)
            addresses[self._domain.start : self._domain.stop] = self._share_in_domain(memory)
            return memory, addresses

    def _share_in_domain(self, memory: Tensor) -> list[int]:
        if len(self._domain) == 1:
            return [memory.data_ptr()]
        # A rendezvous needs only a named group's store. `new_group` would need every process of the job.
        name = GroupName(self.gather(uuid.uuid4().hex)[self._domain.start])
        domain = dist.ProcessGroup(
            dist.PrefixStore(name, self._store), self._domain.index(self.rank), len(self._domain)
        )
        _register_process_group(name, domain)
        try:
            return list(_SymmetricMemory.rendezvous(memory, name).buffer_ptrs)
        finally:
            _unregister_process_group(name)

    def network(self) -> Network:
        return Network(self._store, self._process_group)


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
