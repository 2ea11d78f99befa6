"""PEFT's LoRA on experts that torch_ep computes.

An adapter stays a dense parameter in PEFT's own layout, with factors for all experts, so it saves and loads as it does
for stock experts. For the length of a call the experts module holds those factors, where PEFT would merge them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner, check_target_module_exists
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torch_ep._compat.modules import other_parameters
from torch_ep._compat.patches import wrap
from torch_ep._lora import LoRA
from torch_ep.integrations._kind import is_experts
from torch_ep.integrations.transformers import _experts, _layout, _spread
from torch_ep.integrations.transformers._quantizers import Fp8Linear

_PLAIN_INITS = ("gaussian", "orthogonal", "eva", "nora")  # The others, such as PiSSA, read the base weights.


def install() -> None:
    wrap(BaseTuner, "inject_adapter", _inject)
    wrap(ParamWrapper, "get_param", _target)
    wrap(ParamWrapper, "_activate_lora", _during_call)


def is_ours(module: Any) -> bool:
    if not is_experts(module):
        return False
    requested = getattr(getattr(module, "config", None), "_experts_implementation", None) == _layout.NAME
    return requested or hasattr(module, "_share") or type(module).forward is _experts.forward


def is_quantised(module: Any, name: str = "down_proj") -> bool:
    """Whether `name` is a matrix of ours that is stored as data and scales."""
    return is_ours(module) and _layout.quantised_suffixes(module) is not None and name in _layout.matrix_names(module)


def _stand_in(module: Any, name: str) -> nn.Parameter:
    """Has the shape, the dtype and the device that a quantised matrix would have as floats, and takes no memory."""
    data = getattr(module, name + (_layout.quantised_suffixes(module) or ("",))[0])
    columns = data.shape[2:].numel() * (1 if data.is_floating_point() else 2)  # FP4 values come two to a byte.
    nothing = torch.full((), torch.nan, dtype=module.config.dtype, device=data.device)
    return nn.Parameter(nothing.expand(*data.shape[:2], columns), requires_grad=False)


def _target(stock: Any, wrapper: Any) -> Tensor:
    """PEFT gives an adapter the sizes and the dtype of this."""
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    return _stand_in(module, name) if is_quantised(module, name) else stock(wrapper)


def _inject(stock: Any, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """PEFT looks for its targets among the parameters, whose order decides the names in the adapter's file."""
    _refuse_reading_quantised(model, tuner.peft_config[adapter_name])
    if _spread.spread_of(model) is not None:
        _spread.reshard(model)  # PEFT would freeze gathered copies, and the parameters themselves would train.
        _refuse_reading_shards(model, tuner.peft_config[adapter_name])
    with contextlib.ExitStack() as stack:
        for module in filter(is_quantised, model.modules()):
            shown, own = {}, dict(module.named_parameters(recurse=False))
            for name in _layout.matrix_names(module):
                shown[name] = _stand_in(module, name)
                shown |= {key: each for key, each in own.items() if key.startswith(f"{name}_")}
            stack.enter_context(other_parameters(module, shown))
        return stock(tuner, model, adapter_name, *args, **kwargs)


def _copied(model: nn.Module, config: Any) -> list[tuple[str, nn.Module]]:
    """The modules of which PEFT trains a whole copy."""
    endings = tuple(f".{name}" for name in getattr(config, "modules_to_save", None) or ())
    return [(name, module) for name, module in model.named_modules() if f".{name}".endswith(endings)]


def _reading_weights(config: Any) -> list[str]:
    """The settings with which PEFT computes an adapter from its layer's weight."""
    settings = ["use_dora"] if getattr(config, "use_dora", False) else []
    if isinstance(init := getattr(config, "init_lora_weights", None), str) and init.lower() not in _PLAIN_INITS:
        settings.append(f"init_lora_weights={init!r}")
    return settings


def _refuse_reading_quantised(model: nn.Module, config: Any) -> None:
    reads = [
        ("modules_to_save", name)
        for name, module in _copied(model, config)
        if any(isinstance(each, Fp8Linear) or is_quantised(each) for each in module.modules())
    ]
    for setting in _reading_weights(config):
        dense = (name for name, module in model.named_modules() if isinstance(module, Fp8Linear))
        everything = config.target_modules in (None, "all-linear")
        reads += [(setting, name) for name in dense if everything or check_target_module_exists(config, name)]
    for setting, name in reads:
        raise ValueError(
            f"{setting} needs the weights of {name} as floats, but they are quantised; give that module a plain "
            "adapter, or load the model dequantised"
        )


def _refuse_reading_shards(model: Any, config: Any) -> None:
    """With these settings PEFT copies or factorises a weight. On a shard that fails on some ranks, or crashes."""

    def is_sharded(module: nn.Module) -> bool:
        return any(isinstance(each, DTensor) for each in module.parameters())

    settings = [f"modules_to_save, which has {name}," for name, module in _copied(model, config) if is_sharded(module)]
    if getattr(config, "trainable_token_indices", None) and is_sharded(model.get_input_embeddings()):
        settings.append("trainable_token_indices")
    if any(isinstance(module, nn.Linear) and is_sharded(module) for module in model.modules()):
        settings += _reading_weights(config)
    if settings:
        raise ValueError(
            f"{settings[0]} needs whole weights, but this model is sharded already; load it without a "
            "DistributedConfig, add the adapter, and then call torch_ep.parallelize"
        )


def factors(wrapper: Any, adapter: str) -> LoRA:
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
    if not active or not is_ours(module):
        with stock(wrapper, adapters):
            yield
        return
    if name.removesuffix("_bias") not in _layout.matrix_names(module):
        raise ValueError(
            f"of the experts only matrices and biases take adapters; leave {name} out of target_parameters"
        )
    # A matrix's wrapper may be inside the other's. The experts' forward takes the adapters away.
    module._adapters = {**getattr(module, "_adapters", {}), name: _joined([factors(wrapper, each) for each in active])}
    try:
        yield
        if module._adapters:
            raise RuntimeError(
                f"something has replaced torch_ep's forward of {type(module).__name__}, so it ran without its "
                "adapters; undo that, or load the model with another experts_implementation"
            )
    finally:
        module._adapters = {}
