"""Keeps a failed step from the weights: before an optimizer steps, all ranks of the mesh agree on the fault."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from torch_ep._group import ExpertGroup
from torch_ep.backends._faults import Fault

_models: weakref.WeakKeyDictionary[torch.nn.Module, tuple[ExpertGroup, DeviceMesh]] = weakref.WeakKeyDictionary()


def guard_steps(model: torch.nn.Module, group: ExpertGroup, mesh: DeviceMesh) -> None:
    """From now on, any optimizer that holds a parameter of `model` raises the mesh's fault instead of stepping."""
    _install_hook()
    _models[model] = group, mesh


@functools.cache
def _install_hook() -> None:
    # One hook for all optimizers, since the model's own does not exist yet.
    register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    models = [
        model
        for model, (group, _) in _models.items()
        if group._is_open() and any(id(parameter) in held for parameter in model.parameters())
    ]
    if not models:
        return None

    def check() -> None:
        for model in models:
            if fault := _agree(*_models[model]):
                # Otherwise the next backward would add to this step's NaNs.
                model.zero_grad()
                optimizer.zero_grad()
                raise fault.error()

    def then_check(closure: Callable[[], Any]) -> Any:
        loss = closure()
        check()
        return loss

    # A closure runs forward and backward inside the step. args[0] is the optimizer.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": functools.partial(then_check, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], functools.partial(then_check, args[1]), *args[2:]), kwargs
    check()
    return None


def _agree(group: ExpertGroup, mesh: DeviceMesh) -> Fault | None:
    """Collective. This rank's fault, else another rank's, else None on every rank."""
    fault = group._pending_fault()
    axes = [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]
    if not axes:
        return fault
    failed = torch.full((1,), int(fault is not None), dtype=torch.int32, device=mesh.device_type)
    for axis in axes:
        dist.all_reduce(failed, dist.ReduceOp.MAX, axis)
    if not failed.item():
        return None
    for axis in axes:
        faults: list[Fault | None] = [None] * axis.size()
        dist.all_gather_object(faults, fault, axis)
        fault = next(filter(None, [fault, *faults]), None)
    return fault
