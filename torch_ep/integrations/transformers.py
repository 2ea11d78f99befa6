"""Hugging Face's MoE models on torch_ep. Weights stay in place, under their own names."""

import contextlib
import gc
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _grouped_linear, grouped_mm_experts_forward

from torch_ep._api import combine, dispatch, mega_moe
from torch_ep.integrations._gates import identify
from torch_ep.training._share import ALONE, Share

__all__ = ["register"]

_NAME = "torch_ep"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_ROW_ALIGNMENT = 8  # grouped_mm's weight gradient wants each expert's rows to fill a multiple of 16 bytes


def register() -> None:
    """Makes `experts_implementation="torch_ep"` available. `torch_ep.parallelize` does so itself."""
    ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)


def _switch(model: nn.Module, experts: list[nn.Module]) -> None:
    """Makes `model` use this implementation."""
    register()
    for module in experts:
        _inspect(module)
    for owner in *experts, *(module for module in model.modules() if isinstance(module, PreTrainedModel)):
        owner.config._experts_implementation = _NAME  # type: ignore[union-attr]


def _checked_shape(module: Any, name: str) -> tuple[int, int]:
    """The expert count and hidden size of an experts module. Raises if torch_ep cannot compute it."""
    if not hasattr(module, "is_transposed"):
        raise ValueError(f"{name} ({type(module).__name__}) does not support experts_implementation")
    if getattr(getattr(module.config, "distributed_config", None), "enable_expert_parallel", False):
        raise ValueError(
            f"{name} has Hugging Face's own expert plan, which renumbers the experts and sends no tokens; "
            "load the model without enable_expert_parallel, and call torch_ep.parallelize"
        )
    expected = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    if module.has_bias:
        expected |= {f"{weight}_bias" for weight in expected}
    tensors = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    if set(tensors) != expected or any(tensor.dtype not in _DTYPES for tensor in tensors.values()):
        seen = ", ".join(f"{key} ({tensor.dtype})" for key, tensor in tensors.items())
        raise ValueError(
            f"{name} holds {seen}, but torch_ep needs exactly {', '.join(sorted(expected))}, unquantised; "
            "load the model dequantised, or use another experts_implementation"
        )
    return module.down_proj.shape[0], module.down_proj.shape[2 if module.is_transposed else 1]


def _inspect(module: Any) -> None:
    """Sets `module._fused`: `mega_moe`'s activation and `interleaved`, or None if the kernel lacks the module's."""
    name = type(module).__name__
    if hasattr(module.down_proj, "device_mesh") and not hasattr(module, "_share"):
        raise ValueError(f"{name} was sharded by another library; load it unsharded, and call torch_ep.parallelize")
    _, hidden = _checked_shape(module, name)
    intermediate = module.down_proj.shape[1 if module.is_transposed else 2]
    fusable = module.has_gate and hidden % 8 == 0 and intermediate % 8 == 0
    numbers = [value for value in vars(module).values() if type(value) in (int, float)]
    module._fused = _identify(module, intermediate, numbers) if fusable else None


@torch.compiler.disable(reason="torch_ep must see this model run once before it is compiled, or before gc.freeze()")
def _identify(module: Any, intermediate: int, numbers: list[float]) -> object:
    with _disable_current_modes():  # torch.export's tensors have no values
        return identify(module._apply_gate, intermediate, numbers)


@torch.compiler.assume_constant_result
def _inspect_instances(cls: Any) -> bool:
    """For a model that is compiled before its first call. Runs while tracing, on real tensors.

    Dynamo can pass a class but not a module. Doing all layers at once also lets them share one graph.
    Modules that `gc.freeze()` hid are not found.
    """
    instances: list[Any] = [referrer for referrer in gc.get_referrers(cls) if type(referrer) is cls]
    for module in instances:
        if not hasattr(module, "_fused") and module.config._experts_implementation == _NAME:
            with contextlib.suppress(ValueError):  # it is refused when it runs
                _inspect(module)
    return True


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    share: Share = getattr(module, "_share", ALONE)
    if torch.compiler.is_dynamo_compiling() and share.group is None:
        _inspect_instances(type(module))
    if not hasattr(module, "_fused"):
        _inspect(module)
    if module._fused is None and share.group is None:  # no token has anywhere to go
        return grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)

    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = share.local(getattr(module, first)), share.local(module.down_proj)
    if module.is_transposed:
        up, down = up.mT, down.mT
    up_bias = share.local(getattr(module, f"{first}_bias")) if module.has_bias else None
    down_bias = share.local(module.down_proj_bias) if module.has_bias else None
    # Like Hugging Face's own implementations, take any input dtype and give it back.
    x = hidden_states if torch.is_autocast_enabled(hidden_states.device.type) else hidden_states.to(down.dtype)
    weights = top_k_weights if top_k_weights.dtype == x.dtype else top_k_weights.float()
    x, weights = share.enter(x), share.enter(weights)
    headroom = getattr(module, "headroom", 2)

    if module._fused is not None:
        activation, interleaved = module._fused
        y = mega_moe(
            x,
            top_k_index,
            weights,
            up,
            down,
            share.group,
            activation=activation,
            interleaved=interleaved,
            gate_up_bias=up_bias,
            down_bias=down_bias,
            saved_rows=getattr(module, "saved_rows", None),
            headroom=headroom,
        )
    else:
        assert share.group is not None
        routed = dispatch(x, top_k_index, weights, share.group, align=_ROW_ALIGNMENT, headroom=headroom)
        # A rank may receive nothing. Zero rows for the last expert spare grouped_mm an empty input.
        rows = nn.functional.pad(routed.rows, (0, 0, 0, _ROW_ALIGNMENT))
        offsets = torch.cat([routed.offsets[:-1], routed.offsets[-1:] + _ROW_ALIGNMENT])
        rows = _linear(rows, up, up_bias, offsets)
        rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
        rows = _linear(rows, down, down_bias, offsets)[:-_ROW_ALIGNMENT].to(routed.rows.dtype)
        y = combine(rows, routed.handle, share.group, weights=routed.weights, headroom=headroom)
    return share.leave(y).to(hidden_states.dtype)


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    """Each row through its own expert's [out, in] matrix."""
    out = _grouped_linear(rows, weight, offsets)
    if bias is None:
        return out
    return out + bias[torch.searchsorted(offsets, torch.arange(rows.shape[0], device=rows.device), right=True)]
