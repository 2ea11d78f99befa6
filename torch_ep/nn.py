"""Modules."""

from typing import Any

import torch
from torch import Tensor

from torch_ep._api import GeGLU, SwiGLU, mega_moe
from torch_ep._settings import check_count, check_layer_settings
from torch_ep.training._share import ALONE

__all__ = ["Experts"]


class Experts(torch.nn.Module):
    """The gated feed-forward experts of one MoE layer, computed by `torch_ep.mega_moe`. The router is the caller's.

    Alone it holds every expert on one device. `torch_ep.parallelize` spreads it over ranks.

    Attributes:
        gate_up_proj: [num_experts, 2 * intermediate, hidden], gate rows first.
        down_proj: [num_experts, hidden, intermediate].
        gate_up_proj_bias: [num_experts, 2 * intermediate] with `bias=True`, else None.
        down_proj_bias: [num_experts, hidden] with `bias=True`, else None.
    """

    def __init__(
        self,
        num_experts: int,
        hidden: int,
        intermediate: int,
        *,
        activation: SwiGLU | GeGLU = SwiGLU(),  # noqa: B008 (immutable)
        bias: bool = False,
        saved_rows: int | None = None,
        headroom: int = 2,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("num_experts", num_experts)
        for name, size in ("hidden", hidden), ("intermediate", intermediate):
            check_count(name, size)
            if size % 8:
                raise ValueError(f"{name} must be a multiple of 8, got {size}")
        if not isinstance(activation, SwiGLU | GeGLU):
            raise TypeError(f"activation must be a torch_ep.SwiGLU or torch_ep.GeGLU, got {activation!r}")
        check_layer_settings(saved_rows, headroom)
        self.num_experts = num_experts
        self.hidden = hidden
        self.intermediate = intermediate
        self.activation = activation
        self.saved_rows = saved_rows
        self.headroom = headroom
        self._share = ALONE

        def per_expert(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        self.gate_up_proj = per_expert(2 * intermediate, hidden)
        self.down_proj = per_expert(hidden, intermediate)
        self.gate_up_proj_bias = per_expert(2 * intermediate) if bias else None
        self.down_proj_bias = per_expert(hidden) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises each expert as `torch.nn.Linear` would."""
        for parameter, fan_in in (
            (self.gate_up_proj, self.hidden),
            (self.down_proj, self.intermediate),
            (self.gate_up_proj_bias, self.hidden),
            (self.down_proj_bias, self.intermediate),
        ):
            if parameter is not None:
                _uniform(parameter, fan_in**-0.5)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """Each token's weighted sum over its experts. `x` is [T, hidden]; ids (global) and weights are [T, top_k]."""
        share = self._share
        y = mega_moe(
            share.enter(x),
            expert_ids,
            share.enter(expert_weights),
            share.local(self.gate_up_proj),
            share.local(self.down_proj),
            share.group,
            activation=self.activation,
            gate_up_bias=share.local(self.gate_up_proj_bias),
            down_bias=share.local(self.down_proj_bias),
            saved_rows=self.saved_rows,
            headroom=self.headroom,
        )
        return share.leave(y)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden={self.hidden}, intermediate={self.intermediate}, "
            f"activation={self.activation}, bias={self.down_proj_bias is not None}"
        )


@torch.no_grad()
def _uniform(parameter: Any, bound: float) -> None:
    if parameter.device.type == "cpu" and hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        # On the CPU a DTensor draws the same numbers for every shard, which would give all ranks the same experts.
        whole = torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu").uniform_(-bound, bound)
        parameter.copy_(distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None))
    else:
        parameter.uniform_(-bound, bound)
