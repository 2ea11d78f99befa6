"""torch's symmetric memory, which is private in every version, and what it takes to use it under any launcher."""

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ep._compat import TORCH

SHARED_GPU = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
# Before 2.14 the "CUDA" back end does not allocate with `gpuDirectRDMACapable`.
NETWORK_CAN_REGISTER = TORCH >= (2, 14)


def _c10d() -> Any:
    return torch._C._distributed_c10d


def backend(device: torch.device) -> str | None:
    """The one that this process uses: "CUDA", "NCCL" or "NVSHMEM"."""
    return _c10d()._SymmetricMemory.get_backend(device)


def allocate(nbytes: int, device: torch.device) -> Tensor:
    # `_symmetric_memory.empty` recycles blocks from a pool. Ranks close groups at different times, so one could get a
    # block whose rendezvous is cached while its peers wait for a new one.
    return _c10d()._SymmetricMemory.empty_strided_p2p((nbytes,), (1,), torch.uint8, device)


def map_through_store(memory: Tensor, store: dist.Store, rank: int, size: int) -> list[int]:
    """Collective, on the "CUDA" back end. The address of every rank's `memory`.

    That back end needs only a named group's store, whereas `new_group` would need every process of the job.
    """
    name, group = uuid.uuid4().hex, dist.ProcessGroup(store, rank, size)
    _c10d()._register_process_group(name, group)  # holds it weakly
    try:
        # torch takes equal device indices for one GPU, but a launcher may show every rank its own GPU as cuda:0. The
        # kernels use no multicast, whose objects are few and whose set-up can fail.
        with _environment(**{SHARED_GPU: "1"}, TORCH_SYMM_MEM_DISABLE_MULTICAST="1"):
            return list(_c10d()._SymmetricMemory.rendezvous(memory, name).buffer_ptrs)
    finally:
        _c10d()._unregister_process_group(name)


def map_through_nccl(memory: Tensor, process_group: dist.ProcessGroup) -> list[int]:
    """The same on the "NCCL" back end, which registers the memory with a process group's communicator."""
    dist.all_reduce(torch.zeros(1, device=memory.device), group=process_group)  # Until then there may be none.
    return list(_c10d()._SymmetricMemory.rendezvous(memory, process_group.group_name).buffer_ptrs)


def key_renumbering() -> Callable[[str], str]:
    """Makes the keys of one rendezvous equal on all ranks.

    A key holds the number of an exchange. Up to 2.13 at least, that counts all of the process's exchanges, so it
    differs between ranks that have been in different groups.
    """
    numbers: dict[str, int] = {}
    return lambda key: re.sub(r"(?<=/)\d+", lambda found: str(numbers.setdefault(found[0], len(numbers))), key, count=1)


@contextlib.contextmanager
def _environment(**settings: str) -> Iterator[None]:
    """torch reads these at each rendezvous, and has no arguments for them."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
