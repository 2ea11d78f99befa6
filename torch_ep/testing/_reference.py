"""The layer in plain PyTorch, sharing no code with the back ends."""

import torch
from torch import Tensor

from torch_ep._activations import Activation, SwiGLU
from torch_ep._lora import LoRA


def reference_moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor | tuple[Tensor, Tensor],
    down: Tensor,
    *,
    activation: Activation = SwiGLU(),  # noqa: B008 (it is frozen)
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
) -> Tensor:
    """What `mega_moe` computes, in float64 and in one process, from the weights of all experts. Differentiable."""
    if not isinstance(gate_up, Tensor):
        gate_up = torch.cat(gate_up, dim=1)
    gate_up, down = merged(gate_up, gate_up_lora, torch.float64), merged(down, down_lora, torch.float64)
    rows, ids, weights = (each.reshape(-1, each.shape[-1]) for each in (x, expert_ids, expert_weights))
    options = activation, interleaved, gate_up_bias, down_bias
    return plain_moe(rows, ids, weights, gate_up, down, *options, torch.float64).view(x.shape)


def merged(matrices: Tensor, adapter: LoRA | None, dtype: torch.dtype) -> Tensor:
    """The matrices that act as these do with their adapter."""
    if adapter is None:
        return matrices
    return matrices.to(dtype) + adapter.scale * (adapter.b.to(dtype) @ adapter.a.to(dtype))


def plain_moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: Activation,
    interleaved: bool,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The same in any dtype, which shows how much error that dtype has to cause."""
    bad = ids[(ids < -1) | (ids >= len(down))]
    if len(bad):
        raise ValueError(f"expert_ids must be from -1 to {len(down) - 1}, got {int(bad[0])}")
    x, weights = x.to(dtype), weights.to(dtype)
    y = torch.zeros_like(x, memory_format=torch.contiguous_format)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, slots = torch.where(ids == expert)
        pre = x[tokens] @ first.to(dtype).T
        if gate_up_bias is not None:
            pre = pre + gate_up_bias[expert].to(dtype)
        out = _activate(pre, activation, interleaved) @ second.to(dtype).T
        if down_bias is not None:
            out = out + down_bias[expert].to(dtype)
        y = y.index_add(0, tokens, weights[tokens, slots, None] * out)
    return y


def _activate(pre: Tensor, activation: Activation, interleaved: bool) -> Tensor:
    if not activation.gated:
        return activation._formula(pre, pre)
    return activation._formula(*(pre[:, 0::2], pre[:, 1::2]) if interleaved else pre.chunk(2, dim=1))
