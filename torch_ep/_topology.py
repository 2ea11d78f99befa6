"""Where a group's ranks are, and which of them can map each other's memory."""

import contextlib
import ctypes
import itertools
import math
import os
import socket
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from torch_ep import _members, _settings
from torch_ep._compat import symmetric_memory
from torch_ep.backends._unavailable import Unavailable

_FABRIC_HANDLE = 8  # CU_MEM_HANDLE_TYPE_FABRIC
_TRIAL_BYTES = 1024  # torch never frees what a failed rendezvous has mapped, so domains are tried on a small block


class Seat(NamedTuple):
    """Where one rank runs."""

    host: str
    boot: str  # tells machines apart that have one name
    gpu: str | None  # its UUID, since a launcher may give every rank the same index
    intent: str | None  # differs between ranks that share a GPU on purpose


class Fabric(NamedTuple):
    """How far one rank's peer memory reaches."""

    leaves_host: bool  # torch shares it by fabric handles, and not by file descriptors
    rack: Hashable | None  # names the GPUs that NVLink joins across hosts


def seat(device: torch.device, rank: int) -> Seat:
    boot = ""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    # These are how a user tells torch and NCCL that ranks share a GPU.
    intent = str(rank) if os.environ.get(symmetric_memory.SHARED_GPU) == "1" else os.environ.get("NCCL_HOSTID")
    return Seat(socket.gethostname(), boot, _gpu_uuid(device), intent)


def _gpu_uuid(device: torch.device) -> str | None:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def refuse_shared_gpus(seats: Sequence[Seat], ranks: Sequence[int]) -> None:
    holders: dict[Seat, list[int]] = {}
    for each, rank in zip(seats, ranks, strict=True):
        holders.setdefault(each, []).append(rank)
    for each, sharers in holders.items():
        if each.gpu is not None and len(sharers) > 1:
            raise ValueError(
                f"ranks {', '.join(map(str, sharers))} are on one GPU ({each.gpu} on {each.host}); call "
                'torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) first, or pass device. '
                f"To share a GPU on purpose, set {symmetric_memory.SHARED_GPU}=1"
            )


def host_domain(seats: Sequence[Seat]) -> int:
    """The most ranks per domain with which no domain spans two hosts."""
    return _largest_part([(each.host, each.boot) for each in seats])


def _largest_part(islands: Sequence[Hashable]) -> int:
    return math.gcd(*(len(list(run)) for _, run in itertools.groupby(islands)))


def mapped_domain(
    members: _members.Processes, seats: Sequence[Seat], device: torch.device, wanted: int | None
) -> tuple[int, str | None]:
    """Collective. `wanted`, or else the most ranks per domain that can map each other's memory, found by trying.

    It comes with why domains are smaller than the hosts or racks, if they are. Raises `Unavailable` on every rank if
    there is no such number.
    """
    backends = set(members.gather(symmetric_memory.backend(device)))
    if backends == {"NCCL"}:
        return _nccl_domain(members, seats, device, wanted or host_domain(seats)), None
    if backends != {"CUDA"}:
        # NVSHMEM allocates and frees with every process of the job at once, and ends a process whose set-up fails.
        names = " and ".join(sorted(map(str, backends)))
        raise Unavailable(f"torch's symmetric memory is set to its {names} back end, and they need CUDA or NCCL")

    islands: list[Hashable] = [(each.host, each.boot) for each in seats]
    labels = [repr(each.host) for each in seats]
    most = _largest_part(islands)
    if len(set(islands)) > 1 and (wanted is None or most % wanted):
        with members.all_or_none("looking for NVLink between hosts"):
            mine = _fabric(device)
        fabrics = members.gather(mine)
        # Trying is not safe with file descriptors: a rank would wait for ever for one from another host.
        if wanted is not None and not all(each.leaves_host for each in fabrics):
            raise Unavailable(f"ranks_per_domain={wanted} puts hosts in one domain that cannot map each other's memory")
        islands = [(each.leaves_host and each.rack) or host for each, host in zip(fabrics, islands, strict=True)]
        most = _largest_part(islands)
    if wanted is not None:
        _try(members, device, wanted)
        return wanted, None

    reason = None
    if most * len(set(islands)) != len(seats):
        placement = _settings.by_value(labels, members.global_ranks)
        reason = f"domains hold equally many consecutive ranks, and the host is {placement}"
    for size in (size for size in range(most, 0, -1) if most % size == 0):
        try:
            _try(members, device, size)
            break
        except Unavailable as failure:
            reason = str(failure) if size == most else reason
    return size, reason


def _try(members: _members.Processes, device: torch.device, size: int) -> None:
    if size > 1:
        members.in_domains(size).share(_TRIAL_BYTES, device)


def _nccl_domain(members: _members.Processes, seats: Sequence[Seat], device: torch.device, size: int) -> int:
    """NCCL maps memory among a whole process group, and torch gives wild addresses for ranks that it did not map."""
    whole = size == len(seats) == host_domain(seats) == len({each.gpu for each in seats})
    if size > 1 and not (whole and members.network().backend(device) == "nccl"):
        raise Unavailable(
            "torch's symmetric memory is set to its NCCL back end, on which they need an NCCL process group whose "
            "ranks are on one host and have a GPU each"
        )
    return size


def _fabric(device: torch.device) -> Fabric:
    return Fabric(True, _rack(device)) if _handle_types(device) & _FABRIC_HANDLE else Fabric(False, None)


def _handle_types(device: torch.device) -> int:
    """How torch has made its symmetric memory shareable, as a mask of `CUmemAllocationHandleType`."""
    from cuda.bindings import driver

    memory = symmetric_memory.allocate(_TRIAL_BYTES, device)
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES
    error, types = driver.cuPointerGetAttribute(attribute, memory.data_ptr())
    return 0 if error else int(types)


class _FabricInfo(ctypes.Structure):
    """NVML's `nvmlGpuFabricInfo_v2_t`. Only the newest cuda-bindings wrap NVML."""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_int),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
        ("health", ctypes.c_uint),
    )


def _rack(device: torch.device) -> tuple[bytes, int] | None:
    nvml, gpu = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    info = _FabricInfo(version=2 << 24 | ctypes.sizeof(_FabricInfo))
    failed = (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByUUID(str(_gpu_uuid(device)).encode(), ctypes.byref(gpu))
        or nvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(info))
    )
    # An NVSwitch that joins only one host's GPUs gives a cluster of zeros.
    return None if failed or not any(info.cluster) else (bytes(info.cluster), info.clique)
