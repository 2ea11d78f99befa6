"""The activations that `mega_moe` takes. Each names a record of `meta/_activations.py`."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_ep.meta import _activations as meta


class Activation:
    """What turns an expert's pre-activations into the input of `down`."""

    _name: ClassVar[str]

    @property
    def gated(self) -> bool:
        """Whether an expert has a gate beside `up`, and so 2I pre-activations and not I."""
        return meta.KINDS[self._name].gated

    def _settings(self) -> tuple[Any, Any, Any]:
        """alpha, limit and up_offset."""
        return 1.0, None, 0.0

    def _formula(self, gate: Tensor, up: Tensor) -> Tensor:
        """For `reference_moe`, which shares no code with the back ends, and to recognise a model's activation."""
        raise NotImplementedError


@dataclass(frozen=True)
class SwiGLU(Activation):
    """`g * sigmoid(alpha * g) * (u + up_offset)`, where `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`."""

    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    _name = "swiglu"
    _plain = False

    def __post_init__(self) -> None:
        limit = 1.0 if self.limit is None else self.limit
        for name, value in ("alpha", self.alpha), ("limit", limit), ("up_offset", self.up_offset):
            if isinstance(value, bool) or not isinstance(value, (float, torch.SymFloat, Real)):
                raise TypeError(f"SwiGLU: {name} must be of type float, got {type(value).__name__}")
        meta.check("SwiGLU", self._name, self.alpha, self.limit, self.up_offset)
        for name in "alpha", "limit", "up_offset":
            if isinstance(getattr(self, name), int):  # Torch takes none past 64 bits.
                object.__setattr__(self, name, float(getattr(self, name)))
        # With `dynamic=True`, reading a float makes torch 2.11 trace the whole graph twice. Reading a bool does not.
        object.__setattr__(self, "_plain", self.alpha == 1 and self.limit is None and self.up_offset == 0)

    def _settings(self) -> tuple[Any, Any, Any]:
        if self._plain:
            return 1.0, None, 0.0
        if torch.compiler.is_dynamo_compiling():
            from torch.fx.experimental.symbolic_shapes import guard_scalar

            # Torch 2.11 crashes on a symbolic float that two checkpoints share, and the op needs numbers anyway.
            limit = None if self.limit is None else guard_scalar(self.limit)
            return guard_scalar(self.alpha), limit, guard_scalar(self.up_offset)
        return self.alpha, self.limit, self.up_offset

    def _formula(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)


@dataclass(frozen=True)
class GeGLU(Activation):
    """`gelu(gate, approximate="tanh") * up`."""

    _name = "geglu"

    def _formula(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.gelu(gate, approximate="tanh") * up


@dataclass(frozen=True)
class ReLU2(Activation):
    """`relu(up) ** 2`. It has no gate, so `gate_up` is [L, I, H] and its bias [L, I]."""

    _name = "relu2"

    def _formula(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.relu(up) ** 2
