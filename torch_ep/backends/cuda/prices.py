"""What balancing costs, in units of the time that one row takes in the GEMMs.

A row's arithmetic and an expert's bytes both grow with H * I, so most prices are the same for every layer. They are
constants of an H100 on NVLink, and not of the GPU at hand or of a call's headroom, since all ranks must use the same.
A forward and its backward must also use the same, so each price is the higher of serving's and of training's.
"""

import math
from typing import NamedTuple

from torch_ep.backends.cuda.config import Variant

_FLOPS = 650e12  # that the 16-bit kernels sustain
_MEMORY = 2.8e12  # bytes a second, read and written together
_LINK = 370e9  # bytes a second, one way
_BARRIER_SECONDS = 12e-6  # with the launches of the kernels around it
_PASSES = 3  # A row of a training step costs this many of a forward.


class Prices(NamedTuple):
    """`csrc/balance/params.cuh` says what each is for."""

    barrier: int
    shelve: int
    repay: int
    borrow: int
    fetch: int

    @property
    def least(self) -> int:
        """No loan is made unless the fullest rank is further than this above the mean."""
        return self.barrier + self.shelve + self.repay + self.borrow


def prices_of(variant: Variant) -> Prices:
    values = variant.hidden * (variant.pre_activations + variant.intermediate)  # of one expert
    row_seconds = 2 * values / (_FLOPS * (2 if variant.fp8_rows else 1))
    size = values * variant.matrix_bits / 8
    # Only 16-bit experts are trained. The GEMMs hide about half of the time that their float32 gradients take to cross.
    gradient = 4 * values * (variant.matrix_bits == 16)
    seconds = {
        "barrier": _BARRIER_SECONDS,
        "shelve": 2 * size / _MEMORY,
        "repay": (2 * gradient / _MEMORY + gradient / _LINK / 2) / _PASSES,
        "borrow": size / _MEMORY,
        "fetch": size / _LINK,
    }
    return Prices(**{name: math.ceil(each / row_seconds) for name, each in seconds.items()})
