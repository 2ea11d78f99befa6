"""FSDP2 around expert parallelism: dense weights are sharded over shard x ep, and experts over shard alone."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Collection
from types import NoneType
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_init import _validate_module
from torch.distributed.tensor import Shard

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_OPTION_TYPES: dict[str, tuple[Any, ...]] = {
    "mp_policy": (MixedPrecisionPolicy,),
    "offload_policy": (OffloadPolicy,),
    "reshard_after_forward": (bool, int, NoneType),
    "shard_placement_fn": (Callable, NoneType),
    "ignored_params": (Collection, NoneType),
}


def check(model: nn.Module, mesh: DeviceMesh, options: dict[str, Any]) -> None:
    """Refuses what FSDP would, but only with the model half converted, or in its first forward."""
    if unknown := [name for name in options if name not in inspect.signature(fully_shard).parameters]:
        raise TypeError(f"neither parallelize nor fully_shard takes {', '.join(unknown)}")
    if own := [name for name in options if name in ("module", "dp_mesh_dims")]:
        raise TypeError(f"parallelize chooses fully_shard's modules and meshes itself, so it takes no {own[0]}")
    for name, kinds in _OPTION_TYPES.items():
        if name in options and not isinstance(options[name], kinds):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"{name} must be of type {wanted}, got {options[name]!r}")
    for name in "param_dtype", "reduce_dtype", "output_dtype":
        if not isinstance(dtype := getattr(options.get("mp_policy"), name, None), torch.dtype | None):
            raise TypeError(f"mp_policy.{name} must be a torch.dtype or None, got {dtype!r}")
    ranks, shards = options.get("reshard_after_forward"), _size(mesh, "shard") * _size(mesh, "ep")
    if type(ranks) is int and (ranks < 1 or shards % ranks):
        raise ValueError(f"reshard_after_forward must divide the {shards} ranks that shard a weight, got {ranks}")
    _validate_module(model, "parallelize with fsdp=True")  # Which containers it refuses depends on the version.


def dense_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """All ranks, as FSDP wants them: (replicate, shard x ep), or the second alone."""
    names = tuple(name for name in mesh.mesh_dim_names or () if name != "replicate")
    return _with_replicas(mesh, mesh[names]._flatten() if _size(mesh, "shard") > 1 else mesh["ep"])


def _experts_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """The ranks that hold this rank's experts. FSDP needs a shard dimension, if only of one rank."""
    if "shard" in (mesh.mesh_dim_names or ()):
        return _with_replicas(mesh, mesh["shard"])
    return _with_replicas(mesh, mesh["ep"]._unflatten(0, (1, _size(mesh, "ep")), ("shard", "ep"))["shard"])


def _with_replicas(mesh: DeviceMesh, shards: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate([mesh["replicate"], shards]) if _size(mesh, "replicate") > 1 else shards


def _size(mesh: DeviceMesh, name: str) -> int:
    return dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True)).get(name, 1)


def manages_experts(mesh: DeviceMesh, options: dict[str, Any]) -> bool:
    """When ep spans the mesh there is nothing to gather or reduce, and FSDP would only copy the experts around."""
    return mesh.size() > _size(mesh, "ep") or isinstance(options.get("offload_policy"), CPUOffloadPolicy)


def compute_dtype(options: dict[str, Any]) -> torch.dtype | None:
    return options.get("mp_policy", MixedPrecisionPolicy()).param_dtype


def shard_model(model: nn.Module, experts: list[nn.Module], mesh: DeviceMesh, options: dict[str, Any]) -> None:
    """Applies `fully_shard` to the experts, their blocks and the root."""
    blocks = _find_blocks(model, experts)
    if manages_experts(mesh, options):
        _shard_experts(blocks, _experts_mesh(mesh), _size(mesh, "shard"), options)
    else:
        own = {parameter for module in experts for parameter in module.parameters()}
        options = {**options, "ignored_params": own | set(options.get("ignored_params") or ())}

    dense = dense_mesh(mesh)
    for module in dict.fromkeys([*blocks.values(), model]):
        if module not in blocks:
            fully_shard(module, mesh=dense, **options)

    # In backward FSDP prefetches one unit ahead by itself. A block and its experts are two.
    for previous, current in itertools.pairwise(blocks):
        block = blocks[current]
        if isinstance(previous, FSDPModule) and isinstance(block, FSDPModule) and block is not blocks[previous]:
            block.set_modules_to_backward_prefetch([previous])


def _find_blocks(model: nn.Module, experts: list[nn.Module]) -> dict[nn.Module, nn.Module]:
    """For each experts module, the module that FSDP gathers it with: one around it, or itself."""
    found: dict[nn.Module, set[nn.Module]] = {module: set() for module in experts}
    for name, module in model.named_modules(remove_duplicate=False):
        if module in found:
            path = list(itertools.accumulate(filter(None, name.split(".")), nn.Module.get_submodule, initial=model))
            candidates = (
                child
                for kind in (_CONTAINERS, nn.Sequential)
                for parent, child in itertools.pairwise(path)
                if isinstance(parent, kind) and not isinstance(child, _CONTAINERS)
            )
            found[module].add(next(candidates, model if len(experts) == 1 else module))
    # Experts that several blocks share are a unit of their own.
    return {module: blocks.pop() if len(blocks) == 1 else module for module, blocks in found.items()}


def _shard_experts(blocks: dict[nn.Module, nn.Module], mesh: DeviceMesh, shards: int, options: dict[str, Any]) -> None:
    def placement(parameter: Any) -> Shard | None:
        if (choose := options.get("shard_placement_fn")) and (chosen := choose(parameter)):
            return chosen
        # A rank may have fewer experts than there are shards.
        return next((Shard(dim) for dim, size in enumerate(parameter.to_local().shape) if size % shards == 0), None)

    own = {**options, "shard_placement_fn": placement}
    if type(options.get("reshard_after_forward")) is int:
        own["reshard_after_forward"] = True  # the number counts ranks of the dense mesh
    policy = options.get("mp_policy", MixedPrecisionPolicy())
    uncast = dataclasses.replace(policy, cast_forward_inputs=False, output_dtype=None)  # the block's hooks do both
    for module, block in blocks.items():
        fully_shard(module, mesh=mesh, **{**own, "mp_policy": policy if block is module else uncast})
        if block is not module:
            _move_hooks(module, block)


def _move_hooks(experts: Any, block: nn.Module) -> None:
    """Gathers and frees the experts around the whole block: FSDP's hooks inside it would break a compiled graph."""
    state = experts._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    state._pre_forward_hook_handle = block.register_forward_pre_hook(state._pre_forward, prepend=True, with_kwargs=True)
    state._post_forward_hook_handle = block.register_forward_hook(state._post_forward)
