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


class _Guard:
    """One model and its deep copies. Their experts modules keep it alive, since the root may be a passing wrapper."""

    def __init__(self, model: torch.nn.Module, group: ExpertGroup, mesh: DeviceMesh) -> None:
        self.modules, self.group, self.mesh = weakref.WeakSet(model.modules()), group, mesh

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Guard":
        """Runs for each experts module that is copied. By then `memo` has its copy, and those of the modules around."""
        self.modules.update([memo[id(module)] for module in self.modules if id(module) in memo])
        return self

    def covers(self, held: set[int]) -> bool:
        return any(id(parameter) in held for module in self.modules for parameter in module.parameters())


_guards: weakref.WeakKeyDictionary[_Guard, None] = weakref.WeakKeyDictionary()  # a set, in one order on all ranks


def guard_steps(model: torch.nn.Module, experts: list[Any], group: ExpertGroup, mesh: DeviceMesh) -> None:
    """From now on, any optimizer that holds a parameter of `model` raises the mesh's fault instead of stepping."""
    _install_hook()
    guard = _Guard(model, group, mesh)
    _guards[guard] = None
    for module in experts:
        module._guard = guard


@functools.cache
def _install_hook() -> None:
    # One hook for all optimizers, since the model's own does not exist yet.
    register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    guards = [guard for guard in _guards if guard.covers(held)]
    if not guards:
        return None

    def check() -> None:
        for guard in guards:
            if fault := _agree(guard.group, guard.mesh):
                # Otherwise the next backward would add to this step's NaNs.
                for module in guard.modules:
                    module.zero_grad()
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
    if mesh.size() == 1 or not dist.is_initialized():
        return fault
    axes = [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]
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
