"""The families of model whose MoE blocks need more than transformers' experts interface."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.llama4 import modeling_llama4

from torch_ep._compat import transformers as compat
from torch_ep._compat.patches import wrap
from torch_ep.integrations._kind import is_experts
from torch_ep.integrations.transformers import _experts, _layout

_MOE_CLASS = re.compile(r"Experts$|MoE$|Moe$|MoeBlock$|SparseMLP$")


def install() -> None:
    """Gives Llama 4 the experts interface, and has models without it say so when they are built."""
    experts = modeling_llama4.Llama4TextExperts
    experts.has_gate, experts.has_bias, experts._apply_gate = True, False, _llama4_gate
    wrap(experts, "forward", _llama4_experts)
    wrap(modeling_llama4.Llama4TextMoe, "forward", _llama4_block)
    compat.let_experts_implementation_be_set(modeling_llama4)
    wrap(PreTrainedModel, "post_init", _post_init)


def _llama4_gate(experts: Any, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return experts.act_fn(gate) * up


def _llama4_experts(stock: Any, experts: nn.Module, hidden_states: Tensor, *routing: Tensor) -> Tensor:
    return _experts.forward(experts, hidden_states, *routing) if routing else stock(experts, hidden_states)


def _llama4_block(stock: Any, block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 scales an expert's input by the router's score, not its output. So each slot is a call of its own."""
    if block.shared_expert.config._experts_implementation != _layout.NAME:
        return stock(block, hidden_states)
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    scores, ids = (each[:, : block.top_k] for each in scores.sort(descending=True))  # The others are zero.
    out, slots = block.shared_expert(x), torch.arange(block.top_k, device=x.device)
    for slot in range(block.top_k):
        scaled = x * scores[:, slot, None]
        out = out + block.experts(scaled, ids.masked_fill(slots != slot, -1), torch.ones_like(ids, dtype=x.dtype))
    return out, logits


def share_configs(model: nn.Module) -> None:
    """Llama 4's experts get the `config` that all others have."""
    for block in model.modules():
        if isinstance(block, modeling_llama4.Llama4TextMoe):
            for experts in filter(is_experts, block.experts.modules()):  # PEFT may have wrapped them.
                experts.config = block.shared_expert.config


def _post_init(stock: Any, model: Any) -> None:
    stock(model)
    if _layout.is_requested(model.config):
        share_configs(model)
        if reason := why_unsupported(model):
            _layout.announce(f"torch_ep leaves these experts to transformers' own code: {reason}")


def why_unsupported(model: nn.Module) -> str | None:
    """For a model that has experts, none of which have the interface."""
    if any(is_experts(module) for module in model.modules()):
        return None
    names = (type(module).__name__ for module in model.modules() if type(module).__module__.startswith("transformers"))
    if name := next(filter(_MOE_CLASS.search, names), None):
        return f"{name} does not support experts_implementation, the interface through which torch_ep reaches experts"
    return None


def visit_all_experts(model: nn.Module) -> None:
    """Ernie 4.5 VL skips its vision experts when it has no image, though a peer's image may need this rank's."""
    for block in model.modules():
        if hasattr(block, "text_moe") and hasattr(block, "vision_moe"):
            block.register_forward_hook(_visit_vision_experts, with_kwargs=True)


def _visit_vision_experts(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    hidden_states, is_vision, *_ = *args, *kwargs.values(), None
    if is_vision is not None and is_vision.any():
        return None
    nothing = hidden_states.flatten(0, -2)[:0]
    weights = nothing[:, : block.vision_moe.top_k]
    y = block.vision_moe.experts(nothing, torch.empty_like(weights, dtype=torch.int64), weights)
    return output[0] + y.sum(), *output[1:]  # Adding zero brings backward here too.
