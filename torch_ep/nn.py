"""Modules."""

from collections.abc import Collection

import torch
from torch import Tensor

from torch_ep._activations import Activation, SwiGLU
from torch_ep._api import mega_moe
from torch_ep._lora import LoRA
from torch_ep._settings import check_choice, check_count, check_layer_settings
from torch_ep.meta._checks import MAX_FLOAT, MAX_LORA_RANK
from torch_ep.training import _kinds
from torch_ep.training._share import ALONE, Share

__all__ = ["Experts"]

_PER_EXPERT = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
_ADAPTERS = {"gate_up": ("gate_up_lora_a", "gate_up_lora_b"), "down": ("down_lora_a", "down_lora_b")}


class Experts(torch.nn.Module):
    """The feed-forward experts of one MoE layer, computed by `torch_ep.mega_moe`. The router is the caller's.

    Alone it holds every expert on one device. `torch_ep.parallelize` spreads it over ranks.

    Attributes:
        gate_up_proj: [num_experts, 2 * intermediate, hidden], gate rows first. `ReLU2` has no gate, and half the rows.
        down_proj: [num_experts, hidden, intermediate].
        gate_up_proj_bias: one element for each of those rows with `bias=True`, else None.
        down_proj_bias: [num_experts, hidden] with `bias=True`, else None.
        gate_up_lora_a, gate_up_lora_b, down_lora_a, down_lora_b: exist once `add_adapters` has made them.
    """

    _lora_scales: tuple[tuple[str, float], ...] = ()  # for each matrix that has an adapter

    def __init__(
        self,
        num_experts: int,
        hidden: int,
        intermediate: int,
        *,
        activation: Activation = SwiGLU(),  # noqa: B008 (immutable)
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
        if not isinstance(activation, Activation):
            raise TypeError(f"activation must be a torch_ep.SwiGLU, GeGLU or ReLU2, got {activation!r}")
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

        rows = 2 * intermediate if activation.gated else intermediate
        self.gate_up_proj = per_expert(rows, hidden)
        self.down_proj = per_expert(hidden, intermediate)
        self.gate_up_proj_bias = per_expert(rows) if bias else None
        self.down_proj_bias = per_expert(hidden) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises each expert as `torch.nn.Linear` would, and the adapters as `add_adapters` does."""
        for parameter, fan_in in (
            (self.gate_up_proj, self.hidden),
            (self.down_proj, self.intermediate),
            (self.gate_up_proj_bias, self.hidden),
            (self.down_proj_bias, self.intermediate),
        ):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)
        self.reset_adapters()

    def add_adapters(
        self,
        rank: int,
        *,
        scale: float = 1.0,
        matrices: Collection[str] = ("gate_up", "down"),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Gives each expert trainable low-rank adapters, and freezes its matrices and biases. The output is unchanged.

        Call it before `parallelize`, which splits the adapters with their experts.

        Args:
            rank: r, from 1 to 128.
            scale: A matrix W acts as `W + scale * b @ a`.
            matrices: Those that get one: "gate_up", "down" or both.
            dtype: The adapters': float32, or that of the matrices.
        """
        check_count("rank", rank, MAX_LORA_RANK)
        if not isinstance(scale, int | float) or isinstance(scale, bool):
            raise TypeError(f"scale must be a number, got {scale!r}")
        if not abs(scale) <= MAX_FLOAT:
            raise ValueError(f"scale must be finite in float32, got {scale}")
        if dtype not in (torch.float32, self.down_proj.dtype):
            raise TypeError(f"dtype must be torch.float32 or that of the matrices, {self.down_proj.dtype}, got {dtype}")
        if isinstance(matrices, str) or not isinstance(matrices, Collection) or not matrices:
            raise ValueError(f'matrices must be a list of "gate_up", "down" or both, got {matrices!r}')
        for name in matrices:
            check_choice("each of matrices", name, *_ADAPTERS)
            if name in dict(self._lora_scales):
                raise ValueError(f"{name} has an adapter already")
        if self._share.group is not None or hasattr(self.down_proj, "placements"):
            raise ValueError("these experts are sharded already; call add_adapters before parallelize")

        for name in (name for name in _ADAPTERS if name in matrices):
            matrix = getattr(self, f"{name}_proj")
            experts, outputs, inputs = matrix.shape
            for key, shape in zip(_ADAPTERS[name], ((rank, inputs), (outputs, rank)), strict=True):
                setattr(self, key, torch.nn.Parameter(matrix.new_empty(experts, *shape, dtype=dtype)))
            self._lora_scales += ((name, float(scale)),)
            self._reset_adapter(name)
        for name in _PER_EXPERT:
            if (parameter := getattr(self, name)) is not None:
                parameter.requires_grad_(False).grad = None  # An optimizer would go on applying an old gradient.

    def reset_adapters(self) -> None:
        """Initialises each `a` as `torch.nn.Linear` would, and each `b` with zeros."""
        for name, _ in self._lora_scales:
            self._reset_adapter(name)

    def _reset_adapter(self, name: str) -> None:
        a, b = (getattr(self, key) for key in _ADAPTERS[name])
        torch.nn.init.uniform_(a, -(a.shape[2] ** -0.5), a.shape[2] ** -0.5)
        torch.nn.init.zeros_(b)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """Each token's weighted sum over its experts. `x` is [..., hidden]; global ids and weights, [..., top_k]."""
        if self._share.dtype not in (None, x.dtype):  # Mixed precision casts the tokens, and never the weights.
            x, expert_weights = x.to(self._share.dtype), expert_weights.float()
        return self._share.run(self._sum_over_experts, x, expert_ids, expert_weights)

    def _sum_over_experts(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        share, adapters = self._share, {}
        for name, scale in self._lora_scales:
            a, b = _ADAPTERS[name]
            adapters[name] = LoRA(share.local(getattr(self, a)), share.local(getattr(self, b)), scale)
        return mega_moe(
            x,
            expert_ids,
            expert_weights,
            share.local(self.gate_up_proj),
            share.local(self.down_proj),
            share.group,
            activation=self.activation,
            gate_up_bias=share.local(self.gate_up_proj_bias),
            down_bias=share.local(self.down_proj_bias),
            gate_up_lora=adapters.get("gate_up"),
            down_lora=adapters.get("down"),
            saved_rows=self.saved_rows,
            headroom=self.headroom,
            tag=share.tag,
        )

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden={self.hidden}, intermediate={self.intermediate}, "
            f"activation={self.activation}, bias={self.down_proj_bias is not None}"
        ) + "".join(
            f", {name}_lora=(rank={getattr(self, _ADAPTERS[name][0]).shape[1]}, scale={scale})"
            for name, scale in self._lora_scales
        )


def _per_expert(module: Experts) -> list[str]:
    own = [name for name in _PER_EXPERT if getattr(module, name) is not None]
    return own + [key for name, _ in module._lora_scales for key in _ADAPTERS[name]]


def _attach(module: Experts, share: Share, saved_rows: int | None, headroom: int) -> None:
    module._share, module.headroom = share, headroom
    if saved_rows is not None:
        module.saved_rows = saved_rows


_kinds.register(
    _kinds.Kind(
        recognises=lambda module: isinstance(module, Experts),
        sizes=lambda module, name: _kinds.Sizes(module.num_experts, module.hidden, module.intermediate),
        parameters=_per_expert,
        attach=_attach,
    )
)
