"""The layer in plain PyTorch, sharing no code with the back ends."""

import torch
from torch import Tensor

from torch_ep._api import GeGLU, SwiGLU


def reference_moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor | tuple[Tensor, Tensor],
    down: Tensor,
    *,
    activation: SwiGLU | GeGLU = SwiGLU(),  # noqa: B008 (it is frozen)
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """What `mega_moe` computes, in float64 and in one process, from the weights of all experts. Differentiable."""
    if not isinstance(gate_up, Tensor):
        gate_up = torch.cat(gate_up, dim=1)
    return plain_moe(
        x, expert_ids, expert_weights, gate_up, down, activation, interleaved, gate_up_bias, down_bias, torch.float64
    )


def plain_moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: SwiGLU | GeGLU,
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
        gate, up = (pre[:, 0::2], pre[:, 1::2]) if interleaved else pre.chunk(2, dim=1)
        out = _activate(gate, up, activation) @ second.to(dtype).T
        if down_bias is not None:
            out = out + down_bias[expert].to(dtype)
        y = y.index_add(0, tokens, weights[tokens, slots, None] * out)
    return y


def _activate(gate: Tensor, up: Tensor, activation: SwiGLU | GeGLU) -> Tensor:
    if isinstance(activation, GeGLU):
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset)
