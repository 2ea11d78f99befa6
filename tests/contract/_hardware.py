"""Made-up GPUs under ranks on the CPU, for the code that connects a group."""

import contextlib
import itertools
import os
import types
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist

from torch_ep import _topology
from torch_ep._compat import symmetric_memory
from torch_ep.backends import collective, cuda, rails

c10d = torch._C._distributed_c10d


@dataclass
class Hardware:
    """Each string has a letter per rank."""

    hosts: str = "aaaa"
    gpus: str = "0123"  # UUIDs. Every rank has device index 0, as under Ray.
    links: str = "xxxx"  # Ranks with one letter can map each other's memory.
    racks: str | None = None  # If given, memory is shared by fabric handles.
    backend: str = "CUDA"  # of torch's symmetric memory
    collectives: str = "gloo"  # the process group's back end, as the code under test sees it
    environment: dict = field(default_factory=dict)
    broken: str | None = None  # what fails on rank 1: "nvrtc", "compile", "allocate", "map" or "open"


class _SymmetricMemory:
    """Follows torch's "CUDA" back end: numbered exchanges through the named group's store, and its checks."""

    def __init__(self, hardware, rank):
        self._hardware, self._rank = hardware, rank
        self._exchanges = itertools.count(10 * rank)  # as if each rank had been in other groups before

    def get_backend(self, device):
        return self._hardware.backend

    def empty_strided_p2p(self, sizes, strides, dtype, device):
        _break(self._hardware, self._rank, "allocate")
        return torch.empty(sizes, dtype=dtype)

    def rendezvous(self, memory, name):
        hardware, group = self._hardware, c10d._resolve_process_group(name)
        if hardware.backend == "NCCL":
            assert group is dist.group.WORLD
            return types.SimpleNamespace(buffer_ptrs=[1000 + peer for peer in range(group.size())])
        store = dist.PrefixStore("CUDASymmetricMemory", group.get_group_store())

        def exchange():
            number = next(self._exchanges)
            store.set(f"{number}/{group.rank()}", str(self._rank))
            return list(map(int, store.multi_get([f"{number}/{rank}" for rank in range(group.size())])))

        peers = exchange()
        if os.environ.get(symmetric_memory.SHARED_GPU) != "1":
            raise RuntimeError("detected allocations from overlapping devices")
        if hardware.racks is None and len({hardware.hosts[peer] for peer in peers}) > 1:
            raise SystemExit("this would wait for ever for a file descriptor from another host")
        if self._rank < 2 or len(peers) > 2:
            exchange()  # One domain may take more exchanges than another.
        _break(hardware, self._rank, "map")
        if len({hardware.links[peer] for peer in peers}) > 1:
            raise RuntimeError("CUDA driver error: invalid device ordinal")
        if hasattr(store, "barrier"):
            store.barrier(str(next(self._exchanges)), group.size())
        return types.SimpleNamespace(buffer_ptrs=[1000 + peer for peer in peers])


def _break(hardware, rank, step):
    if (hardware.broken, rank) == (step, 1):
        raise RuntimeError(f"cannot {step}")


@contextlib.contextmanager
def made_up(hardware, rank):
    """Inside, a group on the CPU takes the kernels' path. Its "kernels" are collectives, and have `addresses`."""

    def open_kernels(config, members, device, peers=None):
        _, addresses = members.share(4096, device)
        _break(hardware, rank, "open")
        members.gather(None)
        peers = peers or collective.connect(config, members, members.network(), "kernels")
        if config.ranks_per_domain < config.world_size:
            kernels = rails.around_collectives(config, rank, peers, device)
        else:
            kernels = collective.Collective(config, rank, peers)
        kernels.name, kernels.addresses, kernels.keep = "cuda", addresses, lambda *_: None
        return kernels

    private = types.SimpleNamespace(**vars(c10d) | {"_SymmetricMemory": _SymmetricMemory(hardware, rank)})
    fabric = _topology.Fabric(hardware.racks is not None, hardware.racks and hardware.racks[rank])
    with (
        mock.patch.dict(os.environ, hardware.environment),
        mock.patch("socket.gethostname", lambda: hardware.hosts[rank]),
        mock.patch.object(symmetric_memory, "_c10d", lambda: private),
        mock.patch.multiple(_topology, _gpu_uuid=lambda _: f"GPU-{hardware.gpus[rank]}", _fabric=lambda _: fabric),
        mock.patch.object(collective.Network, "backend", lambda *_: hardware.collectives),
        mock.patch.object(
            cuda, "unavailable", lambda *_: "no NVRTC" if (hardware.broken, rank) == ("nvrtc", 1) else None
        ),
        mock.patch.object(cuda, "prepare", lambda *_: _break(hardware, rank, "compile")),
        mock.patch.object(cuda, "create", open_kernels),
        mock.patch.object(cuda, "DTYPES", (*cuda.DTYPES, torch.float32)),
        mock.patch.object(rails, "around_kernels", open_kernels),
    ):
        yield
