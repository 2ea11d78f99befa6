"""The two steps that `save_pretrained` has for a sharded model, where transformers' own cannot take them.

Those know only transformers' plans, and send FP8 as a dtype that gloo lacks.
"""

import inspect
import types
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from torch_ep._compat import transformers as compat
from torch_ep._compat.patches import wrap
from torch_ep.integrations.transformers import _spread


def install() -> None:
    wrap(PreTrainedModel, "save_pretrained", _save_adapter)


def _save_adapter(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """After the model's own `add_adapter` or `load_adapter`, only the adapter is saved.

    transformers picks out its tensors on the writing rank alone, and the ranks would then gather different ones.
    """
    if not compat.holds_adapters(model) or _spread.spread_of(model) is None:
        return stock(model, *args, **kwargs)
    given = inspect.signature(stock).bind(model, *args, **kwargs)
    adapter = model.get_adapter_state_dict(state_dict=given.arguments.get("state_dict"))
    adapter = _gather(model, adapter, None, save_on_this_rank=True)

    def gathered(_: Any, state: dict[str, Tensor], plan: Any, *, save_on_this_rank: bool) -> dict[str, Tensor]:
        return state if save_on_this_rank else {}

    with (
        mock.patch.object(model, "get_adapter_state_dict", return_value=adapter),
        mock.patch.object(model, "gather_sharded_state_dict_for_save", gathered),
    ):
        return stock(model, *args, **kwargs)


def gather_on_save(model: nn.Module) -> None:
    for each in _spread.pretrained_models(model):
        each.gather_sharded_state_dict_for_save = _gather
        each.barrier_after_gathered_checkpoint_save = types.MethodType(_wait_for_the_writer, each)


def _gather(model: nn.Module, state: dict[str, Any], plan: Any, *, save_on_this_rank: bool) -> dict[str, Tensor]:
    """Collective. One tensor at a time is whole on the device, and only the rank that writes keeps any."""
    spread = _spread.spread_of(model)
    if spread is not None and 0 not in spread.mesh.mesh:
        raise ValueError(
            f"save_pretrained writes on rank 0, but this model is on ranks {spread.mesh.mesh.flatten().tolist()}; "
            "save its state dict with torch.distributed.checkpoint"
        )
    # Tied parameters must stay one tensor, which is how transformers knows to save it once.
    owners = {name: id(parameter) for name, parameter in model.named_parameters(remove_duplicate=False)}
    gathered: dict[Any, Any] = {}
    for name, tensor in state.items():
        if (owner := owners.get(name, name)) not in gathered:
            whole = _whole(tensor) if isinstance(tensor, DTensor) else tensor
            gathered[owner] = whole.cpu() if save_on_this_rank else None
    return {name: gathered[owners.get(name, name)] for name in state} if save_on_this_rank else {}


def _whole(tensor: DTensor) -> Tensor:
    if tensor.element_size() > 1:
        return tensor.full_tensor()
    layout: dict[str, Any] = {"placements": tensor.placements, "shape": tensor.shape, "stride": tensor.stride()}
    as_bytes = DTensor.from_local(tensor.to_local().view(torch.uint8), tensor.device_mesh, **layout)
    return as_bytes.full_tensor().view(tensor.dtype)


def _wait_for_the_writer(model: Any, plan: Any) -> None:
    """Not under the group's deadline, since writing a large model may take longer."""
    mesh = model._spread.mesh
    if dist.is_initialized():
        arrived = torch.ones(1, device=mesh.device_type)
        for dim in range(mesh.ndim):
            if mesh.size(dim) > 1:
                dist.all_reduce(arrived, group=mesh.get_group(dim))
        arrived.item()
