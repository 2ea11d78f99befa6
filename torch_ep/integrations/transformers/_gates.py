"""Finds out by experiment which activation a gating function computes.

Attributes do not say: two models with the same `limit` clamp on different sides of SiLU.
"""

import itertools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from torch_ep._activations import Activation, GeGLU, ReLU2, SwiGLU


def identify(
    function: Callable[[Tensor], Tensor], gated: bool, intermediate: int, numbers: Iterable[float]
) -> tuple[Activation, bool] | None:
    """The fused activation that equals `function`, and whether its input is interleaved. None if there is none.

    `function` returns [N, intermediate], from twice as many columns if it is `gated`. `numbers` are tried as its alpha
    and its limit.
    """
    # Both signs, and magnitudes from 1e-3 to past float16's range, so that any clamp shows.
    generator = torch.Generator().manual_seed(0)
    shape = (2, math.ceil(2048 / intermediate), (1 + gated) * intermediate)
    sign, exponent = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
    probe = (sign - 0.5).sign() * 10 ** (8 * exponent - 3)
    with torch.no_grad():
        seen = function(probe.clone())
    if seen.shape != (len(probe), intermediate):
        return None

    def equals(expected: Tensor) -> bool:
        return torch.allclose(seen.double(), expected, rtol=1e-5, atol=1e-9)  # Some compute in float32.

    if not gated:
        return (ReLU2(), False) if equals(ReLU2()._formula(probe, probe)) else None
    positive = sorted({float(number) for number in numbers if 0 < number < math.inf})
    settings = itertools.product([None, *positive], [1.0, *positive], [0.0, 1.0])
    candidates: list[SwiGLU | GeGLU] = [GeGLU(), *(SwiGLU(alpha, limit, offset) for limit, alpha, offset in settings)]
    for activation, interleaved in itertools.product(candidates, (False, True)):
        g, u = (probe[:, 0::2], probe[:, 1::2]) if interleaved else probe.chunk(2, dim=1)
        if equals(activation._formula(g, u)):
            return activation, interleaved
    return None
