"""Makes the copies of a tensor equal, on the ranks that hold the same part of it."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor


def dimensions(mesh: DeviceMesh) -> list[DeviceMesh]:
    """Those of one stage that have several ranks."""
    if mesh.mesh_dim_names is None:
        raise ValueError("mesh needs mesh_dim_names")
    return [mesh[name] for name, size in zip(mesh.mesh_dim_names, mesh.shape, strict=True) if size > 1 and name != "pp"]


def outside(tensor: Tensor, among: list[DeviceMesh]) -> list[DeviceMesh]:
    """The dimensions that `tensor` knows nothing of. Along those it is copied."""
    spanned = _ranks(tensor.device_mesh, dist.get_rank()) if isinstance(tensor, DTensor) else frozenset()
    return [mesh for mesh in among if not spanned >= _ranks(mesh, dist.get_rank())]


@functools.lru_cache(maxsize=16)
def _ranks(mesh: DeviceMesh, rank: int) -> frozenset[int]:
    """A mesh works them out anew each time, and every parameter asks. Equal slices hold other ranks for each `rank`."""
    return frozenset(mesh.mesh.flatten().tolist())


@torch.no_grad()
def broadcast(tensor: Tensor, along: list[DeviceMesh]) -> None:
    """Collective. Every rank gets the local values of the first."""
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    if not along or not local.numel():
        return
    moved = local.to(along[0].device_type, copy=True, memory_format=torch.contiguous_format)
    for mesh in along:
        dist.broadcast(moved.view(-1).view(torch.uint8), group=mesh.get_group(), group_src=0)
    local.copy_(moved)
