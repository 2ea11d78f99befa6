"""What FSDP does to a gradient, for the parameters that it does not do it for.

That work is a tensor hook, which sees one backward's gradient before it is accumulated. `to_empty`, FSDP and deep
copies all replace parameters, so hooks are put on whichever ones a module holds when it is about to run.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_ep._compat import eager, fsdp, hooks, modules
from torch_ep.training import _copies
from torch_ep.training._kinds import Layer, Place, places


def adopt(root: nn.Module, mesh: DeviceMesh, *, leave: Collection[Place] = ()) -> None:
    """Replicates each trainable parameter that FSDP does not manage when `root` runs, such as a later adapter.

    It is broadcast, and its gradients are averaged, along each dimension of `mesh` that it is not split along.
    """
    dimensions = _copies.dimensions(mesh)

    def unmanaged(root: nn.Module) -> list[nn.Parameter]:
        managed = {*fsdp.managed_places(root), *leave}
        return [parameter for place, parameter in places(root).items() if place not in managed]

    first_names = {name for name, _ in root.named_parameters()}
    evaluated = WeakIdKeyDictionary()  # Training broadcasts them again, since an evaluation may lead to new values.

    def before_forward(root: nn.Module) -> None:
        if torch.is_grad_enabled():
            return _replicate(unmanaged(root), dimensions)
        later = (parameter for name, parameter in root.named_parameters() if name not in first_names)
        if new := {parameter for parameter in filter(_is_new, later) if parameter not in evaluated}:
            for parameter in filter(new.__contains__, unmanaged(root)):
                _copies.broadcast(parameter, _copies.outside(parameter, dimensions))
            evaluated.update(dict.fromkeys(new))

    if dimensions:
        root.register_forward_pre_hook(eager.OutsideGraphs(before_forward))


def average_experts(root: nn.Module, layers: list[Layer], dimensions: list[DeviceMesh]) -> None:
    """For a model without FSDP, whose other wrapper does not know which ranks hold the same experts."""
    for layer in layers:
        vars(layer.module)["_torch_ep_split"] = layer.names  # A deep copy of the model carries it too.

    def replicate(root: nn.Module) -> None:
        managed = fsdp.managed_places(root)  # The caller may shard them after all.
        split = ((module, name) for module in root.modules() for name in vars(module).get("_torch_ep_split", ()))
        _replicate([getattr(*place) for place in split if place not in managed], dimensions)

    def hook_again(module: nn.Module, _: Any) -> None:
        for parameter in (getattr(module, name) for name in vars(module)["_torch_ep_split"]):
            if parameter.requires_grad:
                hooks.add(parameter, _average, _copies.outside(parameter, dimensions))

    if dimensions:
        _before_training(root, replicate)
        # That hook never runs if the root is compiled whole, or if its `forward` is called directly, as PEFT does.
        replicate(root)
        for layer in layers:
            modules.after_conversion(layer.module, hook_again)


def _replicate(parameters: list[nn.Parameter], dimensions: list[DeviceMesh]) -> None:
    for parameter in filter(_is_new, parameters):
        copies = _copies.outside(parameter, dimensions)
        _copies.broadcast(parameter, copies)
        hooks.add(parameter, _average, copies)


def _is_new(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad and not parameter.is_meta and not hooks.has(parameter, _average)


@torch.no_grad()
def _average(copies: list[DeviceMesh], grad: Tensor) -> Tensor:
    def reduce(local: Tensor) -> None:
        for mesh in copies:
            dist.all_reduce(local.div_(mesh.size()), group=mesh.get_group())

    return _changed(grad, reduce) if copies else grad


@dataclass
class Settings:
    """What FSDP's setters have asked for the gradients of some layers, which run inside the calls of `host`."""

    layers: list[Layer]
    host: nn.Module
    batches: int  # The gradients are the mean over this many.
    _factor: float = 1.0
    _hook: Callable[[Tensor], None] | None = None
    _installed: bool = False

    def set_gradient_divide_factor(self, factor: float | None) -> None:
        self._factor = 1.0 if factor is None else self.batches / factor
        self._install()

    def set_all_reduce_hook(self, hook: Callable[[Tensor], None], *, stream: Any = None) -> None:
        self._hook = hook
        self._install()

    def _install(self) -> None:
        if not self._installed:
            self._installed = True
            _before_training(self.host, self._hook_parameters)  # after FSDP has gathered them

    def _hook_parameters(self, host: nn.Module) -> None:
        for layer in self.layers:
            for parameter in layer.parameters().values():
                if parameter.requires_grad and not hooks.has(parameter, Settings._apply):
                    hooks.add(parameter, Settings._apply, self)

    @torch.no_grad()
    def _apply(self, grad: Tensor) -> Tensor:
        def change(local: Tensor) -> None:
            local.mul_(self._factor)
            if self._hook is not None:
                self._hook(local.view(-1))

        return grad if self._factor == 1 and self._hook is None else _changed(grad, change)


def _changed(grad: Tensor, change: Callable[[Tensor], None]) -> Tensor:
    """A hook must leave its argument as it is."""
    grad = grad.clone(memory_format=torch.contiguous_format)
    change(grad.to_local() if isinstance(grad, DTensor) else grad)
    return grad


def _before_training(module: nn.Module, action: Callable[[nn.Module], None]) -> None:
    module.register_forward_pre_hook(
        eager.OutsideGraphs(lambda root: action(root) if torch.is_grad_enabled() else None)
    )
