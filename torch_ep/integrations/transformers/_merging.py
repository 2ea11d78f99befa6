"""Merges PEFT's LoRA into a model that is spread over ranks, and refuses to merge it into quantised weights."""

import contextvars
import functools
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication

from torch_ep._compat.patches import wrap
from torch_ep.integrations.transformers import _spread
from torch_ep.integrations.transformers._adapters import factors, is_ours, is_quantised
from torch_ep.integrations.transformers._quantizers import Fp8Linear

# Whether the model that is being merged is spread. A layer cannot tell, since other models have DTensors too.
_on_spread = contextvars.ContextVar("on_spread", default=False)


def install() -> None:
    wrap(ParamWrapper, "get_delta_weight", _parameter_delta)
    wrap(lora.Linear, "get_delta_weight", _linear_delta)
    wrap(ParamWrapper, "merge", _merge_parameter)
    for method in "merge_adapter", "unmerge_adapter", "merge_and_unload":
        wrap(BaseTuner, method, _on_shards)
    for method in "merge_adapter", "merge_and_unload":
        wrap(BaseTuner, method, _merge_all_or_none)
    for method in "disable_adapter_layers", "set_adapter":
        wrap(BaseTuner, method, _unmerge_first)
    for method in "unload", "merge_and_unload":
        wrap(BaseTuner, method, _unload)


def _merge_all_or_none(stock: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    for module in tuner.modules():
        if isinstance(module, BaseTunerLayer):
            _refuse_quantised(module)
    return stock(tuner, *args, **kwargs)


def _refuse_quantised(layer: Any) -> None:
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "a linear layer's weight")
    if isinstance(base, Fp8Linear) or is_quantised(base, name):
        raise ValueError(
            f"{name} is quantised, and rounding it again would lose most of its adapter, so nothing was merged; keep "
            "the adapter as it is, or load the model dequantised and merge the saved adapter into that"
        )


def _on_shards(stock: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Merges into the shards."""
    if _spread.spread_of(tuner) is None:
        return stock(tuner, *args, **kwargs)
    _spread.reshard(tuner)
    before = _on_spread.set(True)
    try:
        with torch.no_grad(), implicit_replication():
            return stock(tuner, *args, **kwargs)
    finally:
        _on_spread.reset(before)


def _unmerge_first(stock: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """After these, each layer would unmerge by itself, outside `_on_shards`."""
    merged = any(isinstance(module, BaseTunerLayer) and module.merged for module in tuner.modules())
    if merged and _spread.spread_of(tuner) is not None:
        tuner.unmerge_adapter()
    return stock(tuner, *args, **kwargs)


def _unload(stock: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """If the `PeftModel` was sharded, the model that comes out of it has lost FSDP's root, which has its embeddings."""
    if (spread := _spread.spread_of(tuner)) is None or spread.wrapper is None:
        return stock(tuner, *args, **kwargs)
    _spread.reshard(tuner)
    model = stock(tuner, *args, **kwargs)
    if getattr(spread.wrapper, "base_model", None) is tuner:
        model.register_forward_pre_hook(functools.partial(_gather_root, spread.wrapper))
    return model


def _gather_root(root: Any, model: nn.Module, _: Any) -> None:
    if torch.is_grad_enabled() and any(each.requires_grad for each in model.parameters()):
        raise ValueError(
            "this model was unloaded from a PeftModel that FSDP had sharded, so its gradients would not be averaged; "
            "call it under torch.no_grad(), or save it and load it again to train it"
        )
    root.unshard()


def _placed(tensor: Tensor, like: DTensor, whole_dim: int | None = None) -> DTensor:
    """`tensor` sharded as `like` is, but for `whole_dim`."""
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    placements = [Replicate() if getattr(each, "dim", None) == whole_dim else each for each in like.placements]
    return distribute_tensor(whole.contiguous(), like.device_mesh, placements, src_data_rank=None)


def _linear_delta(stock: Any, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    delta = stock(layer, *args, **kwargs)
    weight = layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight
    return _placed(delta, weight) if isinstance(weight, DTensor) and _on_spread.get() else delta


def _parameter_delta(stock: Any, wrapper: Any, adapter: str, *args: Any, **kwargs: Any) -> Tensor:
    """Only this rank's part of the update is ever formed."""
    matrix = wrapper.get_param()
    if not (isinstance(matrix, DTensor) and matrix.dim() == 3 and is_ours(wrapper.get_base_layer())):
        return stock(wrapper, adapter, *args, **kwargs)
    a, b, scale = factors(wrapper, adapter)
    own = scale * _placed(b, matrix, 2).to_local() @ _placed(a, matrix, 1).to_local()
    layout = matrix.device_mesh, matrix.placements
    return DTensor.from_local(own.to(matrix.dtype), *layout, shape=matrix.shape, stride=matrix.stride())


def _merge_parameter(stock: Any, wrapper: Any, safe_merge: bool = False, adapter_names: Any = None) -> None:
    """PEFT's safe merge assigns to `.data`, which a DTensor ignores."""
    _refuse_quantised(wrapper)
    if safe_merge and _on_spread.get() and isinstance(wrapper.get_param(), DTensor):
        for name in adapter_names or wrapper.active_adapters:
            if name in wrapper.lora_A and not all(each.isfinite().all() for each in factors(wrapper, name)[:2]):
                raise ValueError(f"the adapter {name} on {wrapper.parameter_name} is not finite, so it was not merged")
        safe_merge = False
    stock(wrapper, safe_merge, adapter_names)
