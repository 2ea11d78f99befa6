"""Finds out by experiment which activation a gating function computes.

Attributes do not say: two models with the same `limit` clamp on different sides of SiLU.
"""

import itertools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from torch_ep._api import GeGLU, SwiGLU


def identify(
    gate: Callable[[Tensor], Tensor], intermediate: int, numbers: Iterable[float]
) -> tuple[SwiGLU | GeGLU, bool] | None:
    """The fused activation that equals `gate`, and whether its input is interleaved. None if there is none.

    `gate` maps [N, 2 * intermediate] to [N, intermediate]. `numbers` are tried as its alpha and its limit.
    """
    # Both signs, and magnitudes from 1e-3 to past float16's range, so that any clamp shows.
    generator = torch.Generator().manual_seed(0)
    shape = (2, math.ceil(2048 / intermediate), 2 * intermediate)
    sign, exponent = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
    probe = (sign - 0.5).sign() * 10 ** (8 * exponent - 3)
    with torch.no_grad():
        seen = gate(probe.clone())
    if seen.shape != (len(probe), intermediate):
        return None

    positive = sorted({float(number) for number in numbers if 0 < number < math.inf})
    settings = itertools.product([None, *positive], [1.0, *positive], [0.0, 1.0])
    candidates: list[SwiGLU | GeGLU] = [GeGLU(), *(SwiGLU(alpha, limit, offset) for limit, alpha, offset in settings)]
    for activation, interleaved in itertools.product(candidates, (False, True)):
        g, u = (probe[:, 0::2], probe[:, 1::2]) if interleaved else probe.chunk(2, dim=1)
        if torch.allclose(seen.double(), _evaluate(activation, g, u), rtol=1e-9, atol=1e-9):
            return activation, interleaved
    return None


def _evaluate(activation: SwiGLU | GeGLU, gate: Tensor, up: Tensor) -> Tensor:
    if isinstance(activation, GeGLU):
        return functional.gelu(gate, approximate="tanh") * up
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset)
