"""The activations, one record each. `csrc/moe/activations.cuh` has the device functor that a record names."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu

from ._checks import MAX_FLOAT


class Activation(NamedTuple):
    """An activation with its settings, as the ops receive it. No clamp is `limit=math.inf`."""

    name: str = "swiglu"
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0

    @property
    def kind(self) -> "Kind":
        return KINDS[self.name]


class Kind(NamedTuple):
    """Without a gate, `gate_up` is [L, I, H], the formulas get `up` as their gate too, and d_gate is ignored."""

    gated: bool
    has_settings: bool  # whether it takes alpha, limit and up_offset
    functor: str
    formula: Callable[[Tensor, Tensor, Activation], Tensor]  # of gate and up
    gradients: Callable[[Tensor, Tensor, Tensor, Activation], tuple[Tensor, Tensor]]  # of grad, gate and up


def _swiglu(gate: Tensor, up: Tensor, settings: Activation) -> Tensor:
    gate = gate.clamp(max=settings.limit)
    return gate * torch.sigmoid(settings.alpha * gate) * _shifted(up, settings)


def _swiglu_gradients(grad: Tensor, gate: Tensor, up: Tensor, settings: Activation) -> tuple[Tensor, Tensor]:
    clamped = gate.clamp(max=settings.limit)
    sigmoid = torch.sigmoid(settings.alpha * clamped)
    d_gate = grad * _shifted(up, settings) * sigmoid * (1 + settings.alpha * clamped * (1 - sigmoid))
    d_up = grad * clamped * sigmoid
    return d_gate.masked_fill_(gate > settings.limit, 0), d_up.masked_fill_(up.abs() > settings.limit, 0)


def _shifted(up: Tensor, settings: Activation) -> Tensor:
    return up.clamp(-settings.limit, settings.limit) + settings.up_offset


def _geglu_gradients(grad: Tensor, gate: Tensor, up: Tensor, _: Activation) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh"), grad * gelu(gate, approximate="tanh")


KINDS = {
    "swiglu": Kind(gated=True, has_settings=True, functor="SwiGlu", formula=_swiglu, gradients=_swiglu_gradients),
    "geglu": Kind(
        gated=True,
        has_settings=False,
        functor="GeGlu",
        formula=lambda gate, up, _: gelu(gate, approximate="tanh") * up,
        gradients=_geglu_gradients,
    ),
    "relu2": Kind(
        gated=False,
        has_settings=False,
        functor="Relu2",
        formula=lambda _gate, up, _: up.relu().square(),
        gradients=lambda grad, _gate, up, _: (grad, 2 * grad * up.relu()),
    ),
}


def check(op: str, name: str, alpha: float, limit: float | None, up_offset: float) -> Kind:
    if (kind := KINDS.get(name)) is None:
        raise ValueError(f"{op}: activation must be {' or '.join(map(repr, KINDS))}, got {name!r}")
    if alpha == 1.0 and limit is None and up_offset == 0.0:
        return kind
    if not kind.has_settings:
        raise ValueError(f"{op}: {name!r} takes no alpha, limit or up_offset, got {alpha}, {limit} and {up_offset}")
    if not (-MAX_FLOAT <= alpha <= MAX_FLOAT and -MAX_FLOAT <= up_offset <= MAX_FLOAT):
        raise ValueError(f"{op}: alpha and up_offset must be finite in float32, got {alpha} and {up_offset}")
    if limit is not None and not (0 < limit <= MAX_FLOAT or limit == math.inf):
        raise ValueError(f"{op}: limit must be a positive float32 or None, got {limit}")
    return kind
