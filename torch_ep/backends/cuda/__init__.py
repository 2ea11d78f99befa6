"""The CUDA back end: the kernels of `csrc/`, for one domain. Importing it needs no GPU.

`backend` takes the tensors, `plans` says what to launch for their shapes, and `run` binds addresses and launches.
"""

from typing import cast

import torch

from torch_ep.backends._contract import Backend, Config, Kernels, Members
from torch_ep.backends.cuda.backend import KernelBackend
from torch_ep.backends.cuda.config import SMALL_KERNELS, Variant
from torch_ep.backends.cuda.groupless import GroupsOfOne
from torch_ep.backends.cuda.portable import Portable
from torch_ep.backends.cuda.rank import Rank
from torch_ep.backends.cuda.run import trace_sms
from torch_ep.backends.cuda.runtime import Source, graphs, kernel
from torch_ep.backends.cuda.runtime.compile import architecture, compile_together, nvrtc_version
from torch_ep.backends.cuda.runtime.driver import compiled_count, is_loaded
from torch_ep.backends.cuda.topology import Topology

__all__ = [
    "DTYPES",
    "alone",
    "compiled_count",
    "create",
    "prepare",
    "serve",
    "trace_sms",
    "unavailable",
    "workspace_bytes",
]

DTYPES = (torch.bfloat16, torch.float16)
_HOPPER = (9, 0)


def unavailable(config: Config | None, device: torch.device) -> str | None:
    """Why the kernels cannot serve this group (None: `mega_moe` with no group), if they cannot."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"they need an NVIDIA GPU, and the device is {device}"
    capability = torch.cuda.get_device_capability(device)
    if capability < _HOPPER:
        return f"they need compute capability 9.0 or later, and {device} has {capability[0]}.{capability[1]}"
    try:
        nvrtc_version()
    except RuntimeError as error:
        return str(error)
    return None


def prepare(config: Config | None, device: torch.device) -> None:
    """Compiles and loads what such a group needs from the start. It waits for no peer, and raises if it fails."""
    graphs.release_unused()
    # Loading a module waits for running kernels, and later one of those could be a barrier that is waiting.
    # A rank alone has no barrier, so for it one kernel shows that compiling works.
    alone = config is None or config.world_size == 1
    wanted = [
        (Source.of(SMALL_KERNELS[name], dtype), f"ep_{name}")
        for name in (["sort"] if alone else SMALL_KERNELS)
        for dtype in DTYPES[: 1 if alone else None]
    ]
    missing = [each for each in wanted if not is_loaded(*each, device.index)]
    # A layer's own GEMMs come too late to fall back from, so a small one shows that Hopper's instructions compile.
    trial = [Variant(128, 64).source()] if missing and _is_hopper(device) else []
    arch = architecture(torch.cuda.get_device_capability(device))
    compile_together([*trial, *(source for source, _ in missing)], arch=arch)
    for each in missing:
        kernel(*each, device.index)


def create(config: Config, members: Members, device: torch.device) -> Kernels:
    """Collective."""
    with torch.cuda.device(device):
        return serve(KernelBackend(Rank(device, Topology.of(config), members, config.timeout)))


def serve(kernels: KernelBackend) -> Kernels:
    """The fused kernels need Hopper."""
    return kernels if _is_hopper(kernels.rank.device) else cast(Kernels, Portable(kernels))


def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == _HOPPER


def workspace_bytes(config: Config) -> int:
    return Topology.of(config).regions["end"]


def alone(device: torch.device) -> Backend:
    """Offers only `mega_moe`, its backward, and the fault methods."""
    if _is_hopper(device):
        return KernelBackend(Rank(device, Topology()))
    return cast(Backend, GroupsOfOne(device, lambda kernels: cast(Kernels, Portable(kernels))))
