"""Gradient clipping across device meshes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ep._compat import fsdp, modules


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for parameters on different meshes, as dense layers and experts are.

    Collective. Shards and pipeline stages are joined, and replicas count once; a plain tensor counts as replicated.
    Returns the norm before clipping: a plain scalar tensor, float32 or wider, equal on all ranks. It is NaN if a rank
    did not come in time, and then the step raises. Does not wait for the device.
    """
    from torch.distributed.tensor import DTensor, Replicate

    from torch_ep.training._guard import guard_of

    max_norm, norm_type = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, got {max_norm}")
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive or inf, got {norm_type}")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if any(map(fsdp.is_fsdp1_shard, parameters)) and dist.get_world_size() > 1:
        raise ValueError(
            "FullyShardedDataParallel keeps its shards in plain tensors, so this norm would cover only one rank's; "
            "shard the model with parallelize's own fsdp=True, or wrap it in DistributedDataParallel"
        )
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    dtype = torch.float64 if any(grad.dtype == torch.float64 for grad in grads) else torch.float32
    guard = guard_of(parameters)
    stages = None if guard is None else guard.stages
    collective = stages is not None or any(isinstance(grad, DTensor) for grad in grads)
    if guard is not None and collective and not guard.all_reach_clipping():
        return torch.full((), math.nan, dtype=dtype, device=guard.group._device)
    if not grads and stages is None:
        return torch.tensor(0.0)

    # Gradients that are split the same way share one reduction.
    pieces: dict[tuple[Any, tuple[int, ...]], list[Tensor]] = defaultdict(list)
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for grad in grads:
        if isinstance(grad, DTensor):
            by_device[grad.device].append(grad.to_local())
            placements = [Replicate() if placement.is_partial() else placement for placement in grad.placements]
            if tuple(placements) != grad.placements:
                grad = grad.redistribute(placements=placements)
            split = tuple(dim for dim, placement in enumerate(placements) if not placement.is_replicate())
            pieces[grad.device_mesh, split].append(grad.to_local())
        else:
            by_device[grad.device].append(grad)
            pieces[None, ()].append(grad)

    norms = [_joint_norm(tensors, mesh, split, norm_type, dtype) for (mesh, split), tensors in pieces.items()]
    if stages is None:
        total = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    else:  # The stages' dtypes may differ, and one may have no gradients.
        norms = [
            norm.to(stages.device_type, torch.float64) for norm in norms or [torch.zeros((), device=stages.device_type)]
        ]
        total = _joint_norm(norms, stages, (0,), norm_type, torch.float64).to(dtype)
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for device, tensors in by_device.items():
        modules.scale_(tensors, factor.to(device))
    return total


def _joint_norm(tensors: list[Tensor], mesh: Any, split: tuple[int, ...], order: float, dtype: torch.dtype) -> Tensor:
    """The norm of `tensors` together with their other shards, which lie along the dimensions `split` of `mesh`."""
    device = tensors[0].device
    # An empty shard has no inf norm.
    tensors = [tensor for tensor in tensors if tensor.numel()] or [torch.zeros(1, device=device)]
    norms = modules.norms(tensors, order, dtype)
    norm = torch.linalg.vector_norm(torch.stack([norm.to(device) for norm in norms]), order)
    if mesh is None:
        return norm
    power, op = (1.0, dist.ReduceOp.MAX) if order == math.inf else (order, dist.ReduceOp.SUM)
    partial = (norm**power).to(mesh.device_type)  # offloaded gradients are on the CPU
    for dim in split:
        if mesh.size(dim) > 1:
            dist.all_reduce(partial, op, mesh.get_group(dim))
    return partial ** (1 / power)
