"""Sees to it that the ranks start from one whole model, also when they build it on the meta device."""

import itertools
import math
import weakref
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torch_ep._compat import eager, modules
from torch_ep.training import _copies
from torch_ep.training._kinds import Place, places
from torch_ep.training._mesh import Meshes

_SAMPLE = 4096  # elements of a parameter, which is enough to tell two draws apart


@torch.no_grad()
def compare_along_tp(root: nn.Module, meshes: Meshes, leave: Collection[Place]) -> None:
    """Collective. Refuses parameters that the tensor plan left alone, and that differ along "tp".

    Taking the first rank's, as along other dimensions, would destroy one that the caller has split by hand.
    """
    tp, left = meshes.each("tp"), {parameter for place, parameter in places(root).items() if place in leave}
    copies = {
        name: parameter.to_local() if isinstance(parameter, DTensor) else parameter
        for name, parameter in root.named_parameters()
        if parameter not in left and not parameter.is_meta and _copies.outside(parameter, tp)
    }
    if not copies:
        return
    samples = (each.flatten()[:: each.numel() // _SAMPLE + 1] for each in copies.values())
    sums = torch.stack([each.double().nan_to_num().sum().to(meshes.device) for each in samples])
    firsts = sums.clone()
    _copies.broadcast(firsts, tp)
    differs = (sums != firsts).int()
    for mesh in _copies.dimensions(meshes.whole):
        dist.all_reduce(differs, group=mesh.get_group())
    for name in itertools.compress(copies, differs.tolist()):
        raise ValueError(
            f'{name} differs between the ranks along "tp", which would train different models; seed them alike, put '
            "it in the tensor plan, or, if you have split it by hand, list it in ignored_params"
        )


def prepare(root: nn.Module, meshes: Meshes, leave: Collection[Place], fsdp: bool) -> None:
    """Collective. A model that has no values yet is finished at its first call."""
    if not any(tensor.is_meta for tensor in itertools.chain(root.parameters(), root.buffers())):
        _equalize(root, meshes, leave)
        return
    for module in root.modules():
        if modules.unsaved_buffers(module):
            modules.after_conversion(module, _keep_or_mark)
    finished: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # The root may have deep copies.
    wider = {
        place: (each.dtype, each.grad_dtype) for place, each in places(root).items() if each.grad_dtype != each.dtype
    }

    def finish_once(root: nn.Module) -> None:
        if root not in finished:
            for place, (dtype, grad_dtype) in wider.items():  # A parameter that gets values is a new one.
                if (parameter := getattr(*place)).dtype == dtype:
                    parameter.grad_dtype = grad_dtype
            _finish(root, meshes, leave)
            if fsdp:
                compare_along_tp(root, meshes, leave)
            finished.add(root)

    root.register_forward_pre_hook(eager.OutsideGraphs(finish_once), prepend=True)


def _finish(root: nn.Module, meshes: Meshes, leave: Collection[Place]) -> None:
    initialize = modules.initializer(root)
    for name, module in root.named_modules():
        if initialize is not None and _unset(module) and not module.state_dict():  # such as a rotary table
            initialize(module)
        for buffer in _unset(module):
            raise ValueError(
                f"the buffer {name}{'.' * bool(name)}{buffer} has no values, since to_empty() dropped them and "
                "checkpoints do not hold it; after to_empty(), compute it, or call the model's init_weights() and "
                "then load the checkpoint"
            )
    if not any(parameter.is_meta for parameter in root.parameters()):  # FSDP says what to do about those.
        _equalize(root, meshes, leave)


def _equalize(root: nn.Module, meshes: Meshes, leave: Collection[Place]) -> None:
    """Ranks that were seeded differently would train different models for ever, on the same averaged gradients."""
    replicas, others = meshes.each("replicate"), meshes.each("shard", "cp", "ep")
    left = {parameter for place, parameter in places(root).items() if place in leave}
    for parameter in root.parameters():
        if parameter not in left:
            # FSDP's mesh has "replicate" as well, and "tp" is left to the caller's plan.
            copies = _copies.outside(parameter, others) if isinstance(parameter, DTensor) else others
            _copies.broadcast(parameter, replicas + copies)
    for buffer in root.buffers():  # Along other dimensions they may differ on purpose, as positions do along "cp".
        if 0 not in buffer.stride():
            _copies.broadcast(buffer, replicas)


@torch.no_grad()
def _keep_or_mark(module: nn.Module, before: dict[str, Tensor]) -> None:
    """`to_empty` leaves whatever was in memory, and loading a checkpoint does not replace that in these buffers."""
    for name, buffer in modules.unsaved_buffers(module).items():
        if before[name].is_meta:
            _as_numbers(buffer).fill_(_mark(buffer))
        else:
            buffer.copy_(before[name])


def _unset(module: nn.Module) -> list[str]:
    def unset(buffer: Tensor) -> bool:
        mark = _mark(buffer)
        return buffer.is_meta or bool((buffer.isnan() if math.isnan(mark) else _as_numbers(buffer) == mark).all())

    return [name for name, buffer in modules.unsaved_buffers(module).items() if buffer.numel() and unset(buffer)]


def _as_numbers(buffer: Tensor) -> Tensor:
    return buffer.view(torch.uint8) if buffer.dtype == torch.bool else buffer


def _mark(buffer: Tensor) -> float:
    """A value that no buffer is filled with on purpose."""
    if buffer.is_floating_point() or buffer.is_complex():
        return math.nan
    return 0xA5 if buffer.dtype == torch.bool else torch.iinfo(buffer.dtype).max - 42
