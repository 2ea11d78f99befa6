"""Expert parallelism and FSDP2 for a whole model, in one call.

DTensor, FSDP and transformers take seconds to import, so they are imported when `parallelize` runs.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torch_ep._group import ExpertGroup
from torch_ep._settings import check_layer_settings
from torch_ep.nn import Experts
from torch_ep.training._share import Share

_DIMENSIONS = ("replicate", "shard", "ep")
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")


def parallelize(
    model: nn.Module,
    mesh: DeviceMesh,
    *,
    max_tokens: int,
    top_k: int | None = None,
    saved_rows: int | None = None,
    headroom: int = 8,
    backend: str = "auto",
    timeout: float = 300.0,
    fsdp: bool = True,
    **fsdp_options: Any,
) -> ExpertGroup:
    """Spreads the experts of `model` over the mesh's "ep" dimension and shards the rest with FSDP2, in place.

    Collective. Every rank starts from the same weights, or from the meta device, and then passes its own batches.
    Gradients equal one process's for the mean of the ranks' losses. After a fault, `step()` of any `torch.optim`
    optimizer that holds the model's parameters drops the gradients and raises, on all ranks of the mesh.

    Args:
        model: holds `torch_ep.nn.Experts` or Hugging Face experts modules, all with the same expert count and width.
        mesh: the ranks that hold this model, with a dimension "ep" and, optionally, "shard" and "replicate".
        max_tokens: the most tokens that one rank passes to a layer in one call.
        top_k: experts per token. By default, what the model's `config` says.
        saved_rows: as in `mega_moe`. None keeps each module's own.
        headroom: the SMs that the experts leave free for FSDP's collectives.
        backend: as in `ExpertGroup`.
        timeout: as in `ExpertGroup`.
        fsdp: whether to apply `fully_shard`. If not, the caller averages dense gradients over the mesh, and the
            experts' over "shard" and "replicate".
        fsdp_options: passed to `fully_shard`: `mp_policy`, `reshard_after_forward` and so on.

    Returns:
        The group that all layers share.
    """
    from torch_ep.training import _fsdp
    from torch_ep.training._agreement import guard_steps
    from torch_ep.training._partitioner import save_random_states_before_meshes

    # Everything that can be refused is refused before the model changes.
    _check_mesh(mesh)
    check_layer_settings(saved_rows, headroom)
    experts, num_experts, hidden = _find_experts(model)
    if fsdp:
        _fsdp.check(model, mesh, fsdp_options)
    elif fsdp_options:
        raise ValueError(f"{', '.join(fsdp_options)} would go to fully_shard, but fsdp is False")
    device = torch.empty(0, device=mesh.device_type).device
    group = ExpertGroup(
        mesh.get_group("ep"),
        num_experts=num_experts,
        top_k=_configured_top_k([*experts, model]) if top_k is None else top_k,
        hidden=hidden,
        max_tokens=max_tokens,
        device=device,
        backend=backend,
        timeout=timeout,
        on_fault="defer",
    )

    _split(experts, mesh["ep"], group.local_experts, device)
    casts = fsdp and not _fsdp.manages_experts(mesh, fsdp_options)
    share = Share(group, _fsdp.compute_dtype(fsdp_options) if casts else None)
    for module in experts:
        module._share, module.headroom = share, headroom
        module.saved_rows = getattr(module, "saved_rows", None) if saved_rows is None else saved_rows
    if theirs := [module for module in experts if not isinstance(module, Experts)]:
        from torch_ep.integrations.transformers import _switch

        _switch(model, theirs)
    if fsdp:
        _fsdp.shard_model(model, experts, mesh, fsdp_options)
    guard_steps(model, experts, group, _fsdp.dense_mesh(mesh) if fsdp else mesh)
    if device.type == "cpu":
        save_random_states_before_meshes()
    return group


def _check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    names = mesh.mesh_dim_names or ()
    if "ep" not in names or not set(names) <= set(_DIMENSIONS):
        raise ValueError(
            f'mesh needs a dimension named "ep", and may have "shard" and "replicate", but it has {names}; '
            "name them with mesh_dim_names, and slice any others off"
        )


def _find_experts(model: nn.Module) -> tuple[list[Any], int, int]:
    """The experts modules, and the expert count and hidden size that they share."""
    from torch.distributed.tensor import DTensor

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if getattr(model, "is_quantized", False):
        method = getattr(model, "quantization_method", "an unknown method")
        raise ValueError(f"model is quantised with {method}, which torch_ep cannot compute with; load it dequantised")
    modules, shapes = [], {}
    for name, module in model.named_modules():
        name = name or "model"
        if not isinstance(module, Experts) and not hasattr(type(module), "_apply_gate"):
            continue
        if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise ValueError(
                f"{name} is sharded already; call parallelize once, before fully_shard, and on a model loaded without "
                "Hugging Face's own expert or tensor plan"
            )
        if isinstance(module, Experts):
            shapes[module.num_experts, module.hidden] = name
        else:
            from torch_ep.integrations.transformers import _checked_shape

            shapes[_checked_shape(module, name)] = name
        modules.append(module)
    if not modules:
        raise ValueError(
            f"model ({type(model).__name__}) has no experts: expected torch_ep.nn.Experts modules, or those of a "
            "Hugging Face model that supports experts_implementation"
        )
    if len(shapes) > 1:
        seen = ", ".join(f"{name} has {shape}" for shape, name in shapes.items())
        raise ValueError(f"the experts modules share one group, so they need one (num_experts, hidden), but {seen}")
    return modules, *next(iter(shapes))


def _configured_top_k(modules: list[nn.Module]) -> int:
    for module in modules:
        for name in _TOP_K_NAMES:
            if isinstance(top_k := getattr(getattr(module, "config", None), name, None), int):
                return top_k
    raise ValueError(f"pass top_k: the model has no config with an integer named {' or '.join(_TOP_K_NAMES)}")


def _split(experts: list[nn.Module], mesh: DeviceMesh, own: range, device: torch.device) -> None:
    """Replaces each parameter with a DTensor that holds a copy of this rank's experts."""
    from torch.distributed.tensor import DTensor, Shard

    places: dict[int, list[tuple[nn.Module, str]]] = {}  # several for a tied parameter
    for module in experts:
        for name, parameter in module.named_parameters(recurse=False):
            places.setdefault(id(parameter), []).append((module, name))
    for tied in places.values():
        whole = getattr(*tied[0])
        local = whole.detach()[own.start : own.stop]
        local = local.to("meta" if whole.is_meta else device, copy=True, memory_format=torch.contiguous_format)
        sharded = nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)]), whole.requires_grad)
        for module, name in tied:
            setattr(module, name, sharded)
