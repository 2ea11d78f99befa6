"""The private parts of FSDP2 and DDP that `parallelize` needs, in torch 2.11 to 2.16."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from torch_ep._compat import TORCH


def validate_root(module: nn.Module, caller: str) -> None:
    """Which containers FSDP refuses depends on the version."""
    from torch.distributed.fsdp._fully_shard._fsdp_init import _validate_module

    _validate_module(module, caller)


def move_hooks(unit: Any, host: nn.Module) -> None:
    """Gathers and frees `unit` around the calls of `host`, in place of its own."""
    state = unit._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    state._pre_forward_hook_handle = host.register_forward_pre_hook(state._pre_forward, prepend=True, with_kwargs=True)
    state._post_forward_hook_handle = host.register_forward_hook(state._post_forward)


def drop_gradients(module: Any) -> None:
    """Those that `zero_grad` misses: FSDP keeps what it has not reduced yet, and hides its shards while gathered."""
    for group in _groups(module):
        group._partial_reduce_output = None
        getattr(group, "_partial_reduce_output_layout", []).clear()  # from 2.16
        for parameter in group.fsdp_params:
            parameter.sharded_param.grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
            if "unsharded_accumulated_grad" in vars(parameter):  # until 2.16
                parameter.unsharded_accumulated_grad = None


def managed_places(root: nn.Module) -> set[tuple[nn.Module, str]]:
    """The module and the name of each parameter that FSDP shards. While gathered, it looks like any other."""
    places = set()
    for module in root.modules():
        for info in (parameter._module_info for group in _groups(module) for parameter in group.fsdp_params):
            places.add((info.module, info.param_name))
            places.update(zip(info.shared_modules, info.shared_param_names, strict=True))
    return places


def gathered_copies(module: nn.Module) -> dict[int, str]:
    """The names, by id, of the whole parameters that stand in for this unit's trainable shards while it is gathered."""
    return {
        id(parameter._unsharded_param): parameter._param_fqn or parameter._module_info.param_name
        for group in _groups(module)
        for parameter in group.fsdp_params
        if parameter.sharded_param.requires_grad and hasattr(parameter, "_unsharded_param")
    }


def reshards_after_forward(root: nn.Module) -> bool:
    """Whether any unit below `root` does."""
    below = (module for module in root.modules() if module is not root)
    return any(group.post_forward_mesh_info is not None for module in below for group in _groups(module))


def pads_every_dimension() -> bool:
    """Whether a parameter can be sharded unevenly along another dimension than its first."""
    return TORCH >= (2, 16)


def keeps_grad_dtype() -> bool:
    """Whether a sharded parameter has the `grad_dtype` of the one that it replaces."""
    return TORCH >= (2, 16)


def is_fsdp1_shard(parameter: Any) -> bool:
    """Such a parameter is a plain tensor, and does not say which ranks hold the rest of it."""
    return getattr(parameter, "_fsdp_flattened", False)


def hide_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """`DistributedDataParallel(model)` will neither broadcast nor reduce these parameters."""
    hidden = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, hidden)


def _groups(module: Any) -> list[Any]:
    """The groups of parameters that `module` is the unit of. In 2.11 there is at most one."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return list(filter(None, [state._fsdp_param_group]))
