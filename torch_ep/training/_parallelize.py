"""Expert parallelism and FSDP2 for a whole model, in one call.

Dynamo, DTensor and FSDP take seconds to import, so they are imported when `parallelize` runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torch_ep._compat import fsdp as fsdp_compat
from torch_ep._compat import mesh as mesh_compat
from torch_ep._compat.partitioner import save_random_states_before_meshes
from torch_ep._group import ExpertGroup
from torch_ep._settings import check_count, check_layer_settings
from torch_ep.training import _kinds
from torch_ep.training._kinds import Layer, Sizes
from torch_ep.training._mesh import Meshes
from torch_ep.training._share import Share
from torch_ep.training._slices import Slices


def parallelize(
    model: nn.Module | Sequence[nn.Module],
    mesh: DeviceMesh,
    *,
    max_tokens: int | None = None,
    top_k: int | None = None,
    saved_rows: int | None = None,
    headroom: int = 8,
    ranks_per_domain: int | None = None,
    spare_experts: int = 2,
    backend: str = "auto",
    timeout: float = 300.0,
    fsdp: bool = True,
    **fsdp_options: Any,
) -> ExpertGroup:
    """Spreads the experts of `model` over the mesh's "ep" dimension and shards the rest with FSDP2, in place.

    Collective. Each rank then passes its own batches, and gradients equal one process's for the mean of the ranks'
    losses. After a fault, all ranks of the mesh raise at one point, with the failed step undone.

    Args:
        model: holds `torch_ep.nn.Experts` or Hugging Face experts modules, all with the same expert count and width.
            In a pipeline it is this rank's stage, which may have no experts, or a list of this rank's stages.
        mesh: has a dimension "ep" and, optionally, "pp", "replicate", "shard", "cp" and "tp".
        max_tokens: the most tokens that one rank passes to a layer in one call. By default it follows the inputs.
        top_k: experts per token. By default, what the model's `config` says.
        saved_rows: as in `mega_moe`. None keeps each module's own.
        headroom: the SMs that the experts leave free for FSDP's collectives.
        ranks_per_domain, spare_experts, backend, timeout: as in `ExpertGroup`.
        fsdp: whether to apply `fully_shard`. If not, the caller averages the dense parameters' gradients.
        fsdp_options: passed to `fully_shard`: `mp_policy`, `reshard_after_forward` and so on.

    Returns:
        The group that all layers share.
    """
    from torch_ep.training import _gradients, _growth, _start
    from torch_ep.training._fsdp import Sharding
    from torch_ep.training._guard import guard

    # Everything that can be refused is refused before the model changes.
    meshes = Meshes(mesh)
    check_layer_settings(saved_rows, headroom)
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    if fsdp_options and not fsdp:
        raise ValueError(f"{', '.join(fsdp_options)} would go to fully_shard, but fsdp is False")
    stages = _find_layers(model, meshes)
    layers = [layer for found in stages.values() for layer in found]
    shardings = {root: Sharding(root, found, meshes, fsdp_options) for root, found in stages.items() if fsdp}
    sizes, top_k = _sizes_and_top_k(stages, top_k, meshes)
    for root, checked in shardings.items():
        split = {(layer.module, name) for layer in stages[root] for name in layer.names}
        _start.compare_along_tp(root, meshes, checked.ignored | split)

    # A stage without experts needs a group only for `check` and `reset`.
    tokens = _growth.FIRST_MAX_TOKENS if max_tokens is None else -(-max_tokens // meshes.size("tp"))
    group = ExpertGroup(
        meshes.group.get_group(),
        num_experts=sizes.num_experts,
        top_k=top_k,
        hidden=sizes.hidden,
        max_tokens=tokens if layers else 1,
        intermediate=sizes.intermediate,
        spare_experts=spare_experts,
        device=meshes.device,
        ranks_per_domain=ranks_per_domain,
        backend=backend if layers else "collective",
        timeout=timeout,
        on_fault="defer",
    )

    _split(layers, meshes.group, group.local_experts, meshes.device)
    # A pipeline first runs its stages on made-up inputs, which need not agree.
    slices = Slices(meshes.whole["tp"], verify=meshes.size("pp") == 1) if meshes.size("tp") > 1 else None
    for index, (root, found) in enumerate(stages.items()):
        sharding = shardings.get(root)
        for layer in found:
            name = f"{layer.name} of stage {index} on this rank" if len(stages) > 1 else layer.name
            share = Share(group, sharding.compute_dtype(layer) if sharding else None, name, slices)
            layer.kind.attach(layer.module, share, saved_rows, headroom)
        if sharding:
            sharding.apply()
        else:
            _gradients.average_experts(root, found, meshes.each("replicate", "shard", "cp"))
            _hide_from_ddp(root, found)
        if max_tokens is None and found:
            entrances = {module: count for kind in _kinds_of(found) for module, count in kind.entrances(root).items()}
            _growth.follow(group, entrances or {root: _growth.count_tokens})
    guard(list(stages), group, meshes.whole, slices)
    for root in stages:  # This hook then runs before the guard's, which saves the buffers.
        _start.prepare(root, meshes, shardings[root].ignored if fsdp else (), fsdp)

    if any(parameter.device.type != "cuda" for root in stages for parameter in root.parameters()):
        mesh_compat.draw_whole_tensors_on_the_cpu()
    if meshes.device.type == "cpu":
        save_random_states_before_meshes()
    for root, found in stages.items():
        for kind in _kinds_of(found):
            kind.converted(root, [layer.module for layer in found if layer.kind is kind], group, meshes.whole)
    return group


def _kinds_of(layers: list[Layer]) -> list[_kinds.Kind]:
    return list(dict.fromkeys(layer.kind for layer in layers))


def _find_layers(model: Any, meshes: Meshes) -> dict[nn.Module, list[Layer]]:
    """For each of this rank's stages. Without a pipeline, the model is the only one."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    pipelined = meshes.size("pp") > 1
    roots = list(model) if isinstance(model, list | tuple) and "pp" in (meshes.whole.mesh_dim_names or ()) else [model]
    if not roots or not all(isinstance(root, nn.Module) for root in roots):
        raise TypeError(
            f'model must be a torch.nn.Module, or with "pp" a list of this rank\'s stages, got {type(model).__name__}'
        )
    stages = {root: _kinds.find_layers(root) for root in roots}
    layers = [layer for found in stages.values() for layer in found]
    for layer in layers:
        if any(isinstance(parameter, DTensor) for parameter in layer.parameters().values()):
            raise ValueError(
                f"{layer.name} is sharded already; call parallelize once, before fully_shard, and keep the experts out "
                "of any tensor plan, Hugging Face's own included"
            )
    split = {parameter: layer.name for layer in layers for parameter in layer.parameters().values()}
    places = {(layer.module, name) for layer in layers for name in layer.names}
    for prefix, module in (named for root in roots for named in root.named_modules()):
        if isinstance(module, FullyShardedDataParallel):  # Its shards would be taken for copies, and overwritten.
            raise ValueError(
                f"{prefix or 'model'} is sharded already; call parallelize before FullyShardedDataParallel"
            )
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in split and (module, name) not in places:
                raise ValueError(
                    f"{split[parameter]} shares a parameter with {prefix or 'the model'}, as {name}, but a rank will "
                    "hold only some of its experts; give each a parameter of its own"
                )
    if not layers and not pipelined:
        raise ValueError(
            f"model ({type(model).__name__}) has no experts: expected torch_ep.nn.Experts modules, or those of a "
            "Hugging Face model that supports experts_implementation"
        )
    shapes = {layer.sizes[:2]: layer.name for layer in layers}
    if len(shapes) > 1:
        seen = ", ".join(f"{name} has {shape}" for shape, name in shapes.items())
        raise ValueError(f"the experts modules share one group, so they need one (num_experts, hidden), but {seen}")
    return stages


def _sizes_and_top_k(stages: dict[nn.Module, list[Layer]], top_k: int | None, meshes: Meshes) -> tuple[Sizes, int]:
    """With the largest intermediate size."""
    sizes = [layer.sizes for found in stages.values() for layer in found]
    if not sizes:
        return Sizes(num_experts=meshes.size("ep", "tp"), hidden=8, intermediate=8), 1
    configured = (_kinds.configured_top_k(root, [layer.module for layer in found]) for root, found in stages.items())
    top_k = next(filter(None, configured), None) if top_k is None else top_k
    if top_k is None:
        raise ValueError("pass top_k, since the model has no config with an integer such as num_experts_per_tok")
    return max(sizes), top_k


def _split(layers: list[Layer], mesh: DeviceMesh, own: range, device: torch.device) -> None:
    """Replaces each per-expert parameter with a DTensor that holds a copy of this rank's experts."""
    from torch.distributed.tensor import DTensor, Shard

    places: dict[int, list[tuple[nn.Module, str]]] = {}  # several for a tied parameter
    for layer in layers:
        for name, parameter in layer.parameters().items():
            places.setdefault(id(parameter), []).append((layer.module, name))
    for tied in places.values():
        whole = getattr(*tied[0])
        local = whole.detach()[own.start : own.stop]
        local = local.to("meta" if whole.is_meta else device, copy=True, memory_format=torch.contiguous_format)
        sharded = nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)]), whole.requires_grad)
        if whole.grad_dtype != whole.dtype:
            sharded.grad_dtype = whole.grad_dtype
        for module, name in tied:
            setattr(module, name, sharded)


def _hide_from_ddp(root: nn.Module, layers: list[Layer]) -> None:
    split = {parameter for layer in layers for parameter in layer.parameters().values()}
    names = [name for name, parameter in root.named_parameters(remove_duplicate=False) if parameter in split]
    fsdp_compat.hide_from_ddp(root, names)
