"""The contract suite's setups, on the emulated GPU."""

from dataclasses import dataclass

import torch

from tests.contract._setups import Runner, Setup
from torch_ep.testing import run_ranks


@dataclass(frozen=True)
class Emulated(Setup):
    """It serves only under `emulated()`."""

    @classmethod
    def of(cls, size, domain=None):
        return cls("cuda", "phases", size, "cpu", domain)

    @property
    def dtype(self):
        return torch.bfloat16


def runner(size, domain=None):
    """What the contract suite calls `on`, for `size` ranks in domains of `domain`."""
    return Runner(Emulated.of(size, domain), run_ranks)
