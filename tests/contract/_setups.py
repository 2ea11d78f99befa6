"""Where the contract is tested: a back end, a form of ranks, and their number."""

from dataclasses import dataclass

import pytest
import torch

import torch_ep
from torch_ep import _members


@dataclass(frozen=True)
class Setup:
    backend: str
    how: str
    size: int
    device: str

    @property
    def dtype(self):
        return torch.bfloat16 if self.device == "cuda" else torch.float32

    def group(self, problem, **settings):
        sizes = {
            "num_experts": len(problem.down),
            "top_k": problem.ids[0].shape[1],
            "hidden": problem.down.shape[1],
            "max_tokens": max(1, *map(len, problem.ids)),
        }
        # Processes wait for each other's compilers. Threads share one, and their bugs should fail soon.
        timeout = 90.0 if self.how == "processes" else 30.0
        return torch_ep.ExpertGroup(
            **sizes | {"device": self.device, "backend": self.backend, "timeout": timeout} | settings
        )


class Runner:
    def __init__(self, setup, ranks):
        self.setup, self.size, self.device, self.dtype = setup, setup.size, setup.device, setup.dtype
        self._ranks = ranks

    def __call__(self, fn, *args):
        return self._ranks(fn, self.size, self.setup, *args, how=self.setup.how, device=self.device)


def gloo(*sizes):
    return [Setup("collective", "processes", size, "cpu") for size in sizes]


def nccl(*sizes):
    return [Setup("collective", "processes", size, "cuda") for size in sizes]


def cpu_threads(*sizes):
    return [Setup("collective", "phases", size, "cpu") for size in sizes]


def phases(*sizes):
    return [Setup("cuda", "phases", size, "cuda") for size in sizes]


def streams(*sizes):
    return [Setup("cuda", "streams", size, "cuda") for size in sizes]


def processes(*sizes):
    return [Setup("cuda", "processes", size, "cuda") for size in sizes]


EVERY_SIZE = gloo(1, 2, 4) + phases(1, 2, 4, 8)
EVERY_FORM = EVERY_SIZE + streams(2, 8) + processes(2, 4) + nccl(2, 4)
ONE_EACH = gloo(2) + phases(2)


def over(setups):
    """Runs a test on each of `setups`, which it receives as `on`."""

    def param(setup):
        marks = []
        if setup.device == "cuda":
            marks.append(pytest.mark.gpu)
            if setup.how == "processes":
                marks.append(pytest.mark.xdist_group(f"processes{setup.size}"))
        name = "kernels" if setup.backend == "cuda" else {"cpu": "gloo", "cuda": "nccl"}[setup.device]
        return pytest.param(setup, marks=marks, id=f"{name}-{setup.how}-{setup.size}")

    return pytest.mark.parametrize("on", [param(setup) for setup in setups], indirect=True)


def host_barrier():
    """Waits for every rank, in any form."""
    _members.members_of(None).gather(None)
