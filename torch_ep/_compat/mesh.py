"""The parts of DeviceMesh and DTensor that are private in torch 2.11 to 2.16."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def root(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was sliced from, or itself."""
    return mesh._get_root_mesh()


def flatten(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._flatten()


def concatenate(*meshes: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate(list(meshes))


def this_rank_alone(mesh: DeviceMesh, name: str) -> DeviceMesh:
    """A dimension of size 1 that can be concatenated with others of `mesh`, which has one dimension.

    The root keeps it, as it keeps flattened meshes: each has process groups of its own, which torch never frees.
    """
    assert mesh.mesh_dim_names is not None
    made, key = vars(root(mesh)).setdefault("_torch_ep_alone", {}), (mesh.get_group().group_name, name)
    if key not in made:
        made[key] = mesh._unflatten(0, (1, mesh.size()), (name, *mesh.mesh_dim_names))[name]
    return made[key]


def all_gather(tensor: Tensor, ranks: int, group_name: str) -> Tensor:
    """Along the first dimension, and traceable. The Python functions around this op were renamed after 2.11."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_gather_into_tensor(tensor.contiguous(), ranks, group_name))


def all_reduce(tensor: Tensor, group_name: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(tensor.contiguous(), "sum", group_name))


@functools.cache
def draw_whole_tensors_on_the_cpu() -> None:
    """On the CPU, a DTensor's shards all draw the same numbers. From now on each takes its part of one draw."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers

    def draw(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, *rest = args
        if tensor.device.type != "cpu" or any(placement.is_partial() for placement in tensor.placements):
            del handlers[op]
            try:
                return op(*args, **kwargs)
            finally:
                handlers[op] = draw
        whole = op(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), *rest, **kwargs)
        part = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor._local_tensor.copy_(part._local_tensor)
        return tensor

    for op in torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default:
        handlers[op] = draw
