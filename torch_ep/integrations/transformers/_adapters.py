"""PEFT's LoRA on experts that torch_ep computes.

An adapter stays a dense parameter in PEFT's own layout, with factors for all experts, so it saves and loads as it does
for stock experts. For the length of a call the experts module holds those factors, where PEFT would merge them.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication

from torch_ep._compat.modules import other_parameters
from torch_ep._compat.patches import wrap
from torch_ep._lora import LoRA
from torch_ep.integrations._kind import is_experts
from torch_ep.integrations.transformers import _experts, _layout, _spread

_PLAIN_INITS = ("gaussian", "orthogonal", "eva", "nora")  # The others, such as PiSSA, read the base weights.


def install() -> None:
    wrap(BaseTuner, "inject_adapter", _inject)
    wrap(ParamWrapper, "get_param", _target)
    wrap(ParamWrapper, "_activate_lora", _during_call)
    wrap(ParamWrapper, "get_delta_weight", _parameter_delta)
    wrap(lora.Linear, "get_delta_weight", _linear_delta)
    wrap(ParamWrapper, "merge", _merge_parameter)
    for method in "merge_adapter", "unmerge_adapter", "merge_and_unload":
        wrap(BaseTuner, method, _on_shards)
    for method in "merge_adapter", "merge_and_unload":
        wrap(BaseTuner, method, _merge_all_or_none)
    for method in "unload", "merge_and_unload":
        wrap(BaseTuner, method, _unload)


def _is_ours(module: Any) -> bool:
    if not is_experts(module):
        return False
    requested = getattr(getattr(module, "config", None), "_experts_implementation", None) == _layout.NAME
    return requested or hasattr(module, "_share") or type(module).forward is _experts.forward


def _is_quantised(module: Any, name: str = "down_proj") -> bool:
    """Whether `name` is a matrix of ours that is stored as data and scales."""
    return _is_ours(module) and _layout.quantised_suffixes(module) is not None and name in _layout.matrix_names(module)


def _stand_in(module: Any, name: str) -> nn.Parameter:
    """Has the shape, the dtype and the device that a quantised matrix would have as floats, and takes no memory."""
    data = getattr(module, name + (_layout.quantised_suffixes(module) or ("",))[0])
    columns = data.shape[2:].numel() * (1 if data.is_floating_point() else 2)  # FP4 values come two to a byte.
    nothing = torch.full((), torch.nan, dtype=module.config.dtype, device=data.device)
    return nn.Parameter(nothing.expand(*data.shape[:2], columns), requires_grad=False)


def _target(stock: Any, wrapper: Any) -> Tensor:
    """PEFT gives an adapter the sizes and the dtype of this."""
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    return _stand_in(module, name) if _is_quantised(module, name) else stock(wrapper)


def _inject(stock: Any, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """PEFT looks for its targets among the parameters, whose order decides the names in the adapter's file."""
    if _spread.spread_of(model) is not None:
        _spread.reshard(model)  # PEFT would freeze gathered copies, and the parameters themselves would train.
        _refuse_reading_shards(model, tuner.peft_config[adapter_name])
    with contextlib.ExitStack() as stack:
        for module in filter(_is_quantised, model.modules()):
            shown, own = {}, dict(module.named_parameters(recurse=False))
            for name in _layout.matrix_names(module):
                shown[name] = _stand_in(module, name)
                shown |= {key: each for key, each in own.items() if key.startswith(f"{name}_")}
            stack.enter_context(other_parameters(module, shown))
        return stock(tuner, model, adapter_name, *args, **kwargs)


def _refuse_reading_shards(model: Any, config: Any) -> None:
    """With these settings PEFT copies or factorises a weight. On a shard that fails on some ranks, or crashes."""

    def is_sharded(module: nn.Module) -> bool:
        return any(isinstance(each, DTensor) for each in module.parameters())

    copied = tuple(f".{name}" for name in getattr(config, "modules_to_save", None) or ())
    settings = [
        f"modules_to_save, which has {name},"
        for name, module in model.named_modules()
        if f".{name}".endswith(copied) and is_sharded(module)
    ]
    if getattr(config, "trainable_token_indices", None) and is_sharded(model.get_input_embeddings()):
        settings.append("trainable_token_indices")
    if any(isinstance(module, nn.Linear) and is_sharded(module) for module in model.modules()):
        if getattr(config, "use_dora", False):
            settings.append("use_dora")
        if isinstance(init := getattr(config, "init_lora_weights", None), str) and init.lower() not in _PLAIN_INITS:
            settings.append(f"init_lora_weights={init!r}")
    if settings:
        raise ValueError(
            f"{settings[0]} needs whole weights, but this model is sharded already; load it without a "
            "DistributedConfig, add the adapter, and then call torch_ep.parallelize"
        )


def _factors(wrapper: Any, adapter: str) -> LoRA:
    """Views, for all experts. The adapter adds `scale * b @ a` to the parameter as it is stored."""
    a = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    if wrapper.parameter_name.endswith("_bias") or getattr(wrapper, "_did_swap_in_out_features", False):
        return LoRA(a, b, wrapper.scaling[adapter])
    return LoRA(b.mT, a.mT, wrapper.scaling[adapter])


def _joined(adapters: list[LoRA]) -> LoRA:
    """Several active adapters are one whose rank is the sum of theirs."""
    if len(adapters) == 1:
        return adapters[0]
    return LoRA(torch.cat([each.a for each in adapters], 1), torch.cat([each.b * each.scale for each in adapters], 2))


@contextlib.contextmanager
def _during_call(stock: Any, wrapper: Any, adapters: list[str]) -> Iterator[None]:
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    active = [adapter for adapter in adapters if adapter in wrapper.lora_A]
    if not active or not _is_ours(module):
        with stock(wrapper, adapters):
            yield
        return
    if name.removesuffix("_bias") not in _layout.matrix_names(module):
        raise ValueError(
            f"of the experts only matrices and biases take adapters; leave {name} out of target_parameters"
        )
    # A matrix's wrapper may be inside the other's. The experts' forward takes the adapters away.
    module._adapters = {**getattr(module, "_adapters", {}), name: _joined([_factors(wrapper, each) for each in active])}
    try:
        yield
        if module._adapters:
            raise RuntimeError(
                f"something has replaced torch_ep's forward of {type(module).__name__}, so it ran without its "
                "adapters; undo that, or load the model with another experts_implementation"
            )
    finally:
        module._adapters = {}


def _merge_all_or_none(stock: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    for module in tuner.modules():
        if isinstance(module, ParamWrapper):
            _refuse_quantised(module)
    return stock(tuner, *args, **kwargs)


def _refuse_quantised(wrapper: Any) -> None:
    if _is_quantised(wrapper.get_base_layer(), wrapper.parameter_name):
        raise ValueError(
            f"{wrapper.parameter_name} is quantised, and rounding it again would lose most of its adapter, so nothing "
            "was merged; keep the adapter as it is, or load the model dequantised and merge the saved adapter into that"
        )


def _on_shards(stock: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Merges into the shards."""
    if _spread.spread_of(tuner) is None:
        return stock(tuner, *args, **kwargs)
    _spread.reshard(tuner)
    with torch.no_grad(), implicit_replication():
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
    return _placed(delta, weight) if isinstance(weight, DTensor) else delta


def _parameter_delta(stock: Any, wrapper: Any, adapter: str, *args: Any, **kwargs: Any) -> Tensor:
    """Only this rank's part of the update is ever formed."""
    matrix = wrapper.get_param()
    if not (isinstance(matrix, DTensor) and matrix.dim() == 3 and _is_ours(wrapper.get_base_layer())):
        return stock(wrapper, adapter, *args, **kwargs)
    a, b, scale = _factors(wrapper, adapter)
    own = scale * _placed(b, matrix, 2).to_local() @ _placed(a, matrix, 1).to_local()
    layout = matrix.device_mesh, matrix.placements
    return DTensor.from_local(own.to(matrix.dtype), *layout, shape=matrix.shape, stride=matrix.stride())


def _merge_parameter(stock: Any, wrapper: Any, safe_merge: bool = False, adapter_names: Any = None) -> None:
    """PEFT's safe merge assigns to `.data`, which a DTensor ignores."""
    _refuse_quantised(wrapper)
    if safe_merge and isinstance(wrapper.get_param(), DTensor):
        for name in adapter_names or wrapper.active_adapters:
            if name in wrapper.lora_A and not all(each.isfinite().all() for each in _factors(wrapper, name)[:2]):
                raise ValueError(f"the adapter {name} on {wrapper.parameter_name} is not finite, so it was not merged")
        safe_merge = False
    stock(wrapper, safe_merge, adapter_names)
