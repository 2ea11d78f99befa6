"""Where the contract is tested: a back end, a form of ranks, and their number."""

import contextlib
import time
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import torch_ep
from tests.rails import _loopback
from torch_ep import _members
from torch_ep.testing._stages import Phases


@dataclass(frozen=True)
class Setup:
    backend: str
    how: str
    size: int
    device: str
    domain: int | None = None  # ranks in each, if there are several
    gin: str | None = None  # how flags travel on the loopback plugin: "put" or "putValue"

    @property
    def process_backend(self):
        return "gloo" if self.gin else None  # The plugin carries no collectives.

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
        sizes |= {"device": self.device, "backend": self.backend, "timeout": timeout, "ranks_per_domain": self.domain}
        if self.domain and (self.backend, self.how) == ("cuda", "processes"):
            return _loopback.group(self.gin, **sizes | settings)
        return torch_ep.ExpertGroup(**sizes | settings)

    @contextlib.contextmanager
    def paced_group(self, problem, pause=0.0, **settings):
        """Processes share one GPU in time slices, which a waiting barrier burns. So these wait on the host instead.

        After each meeting the network gets `pause` seconds to deliver.
        """

        def meet():
            torch.cuda.current_stream().synchronize()
            host_barrier()
            time.sleep(pause)

        pacing = mock.patch.object(_members.Processes, "runner", Phases(meet))
        if self.device == "cpu":
            pacing = contextlib.nullcontext()
        if self.domain:  # A group that is made under the patch would take its ranks for threads, and use no network.
            with self.group(problem, **settings) as group, pacing:
                yield group
        else:
            with pacing, self.group(problem, **settings) as group:
                yield group


class Runner:
    def __init__(self, setup, ranks):
        self.setup, self.size, self.device, self.dtype = setup, setup.size, setup.device, setup.dtype
        self._ranks = ranks

    def __call__(self, fn, *args):
        setup = self.setup
        if setup.gin:
            _loopback.build()
        return self._ranks(
            fn, self.size, setup, *args, how=setup.how, device=self.device, process_backend=setup.process_backend
        )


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


def gin(*shapes):
    """Each shape is domains, then ranks in each."""
    return [
        Setup("cuda", "processes", domains * size, "cuda", size, flags)
        for domains, size in shapes
        for flags in ("put", "putValue")
    ]


def _in_domains(setups):
    """Each form of ranks at its largest size up to 4: four as 2 domains of 2 and as 4 of 1, two as 2 of 1."""
    largest = {(s.backend, s.how, s.device): s for s in sorted(setups, key=lambda s: s.size) if s.size in (2, 4)}
    found = []
    for setup in largest.values():
        if setup in processes(2):
            # Processes on a GPU are slow, so these share the pool of four, and try each kind of GIN flag once.
            pairs, singles = (replace(setup, size=4, domain=size) for size in (2, 1))
            found += [pairs, singles, replace(pairs, gin="putValue"), replace(singles, gin="put")]
        elif setup not in nccl(2):
            found += [replace(setup, domain=size) for size in (2, 1) if size < setup.size]
    return found + (gin((2, 2), (4, 1)) if processes(4)[0] in setups else [])


def across(setups, may_sync=True, usual=None):
    """As `over`, and also on the same forms across domains. Processes without GIN sync with the host there."""
    return over(setups + [s for s in _in_domains(setups) if may_sync or s.gin or s.how != "processes"], usual)


def over(setups, usual=None):
    """Runs a test on each of `setups`, which it receives as `on`.

    Given `usual`, a list of shapes such as "2" and "2x2", the other shapes on the CPU are exhaustive.
    """

    def param(setup):
        marks = [pytest.mark.gpu] if setup.device == "cuda" else []
        name = "kernels" if setup.backend == "cuda" else {"cpu": "gloo", "cuda": "nccl"}[setup.device]
        shape = f"{setup.size // setup.domain}x{setup.domain}" if setup.domain else str(setup.size)
        if usual is not None and setup.device == "cpu" and shape not in usual:
            marks.append(pytest.mark.exhaustive)
        return pytest.param(setup, marks=marks, id=f"{name}-{f'gin_{setup.gin}' if setup.gin else setup.how}-{shape}")

    return pytest.mark.parametrize("on", [param(setup) for setup in setups], indirect=True)


def host_barrier():
    """Waits for every rank, in any form."""
    _members.members_of(None).gather(None)
