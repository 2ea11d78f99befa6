"""Groups of a test's size that cross domains in chunks, which by themselves only large ones do."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from tests.contract._setups import Setup, host_barrier
from torch_ep import _members
from torch_ep.backends import rails
from torch_ep.backends.rails import _host_link
from torch_ep.backends.rails._collectives import Collectives
from torch_ep.testing._paced import PacedRail, in_chunks


@dataclass(frozen=True)
class Chunked(Setup):
    """On the CPU it is emulated. Among threads `network` is "mapped", whose puts land at once; "paced", whose puts
    land at the last moment; or "collectives"."""

    chunks: int = 4
    network: str = "mapped"

    @property
    def dtype(self):
        return torch.bfloat16

    def group(self, problem, chunks=None, **settings):
        with self._patched(chunks or self.chunks):
            group = super().group(problem, **settings)
        assert group._backend.rank.topology.chunks == (chunks or self.chunks)
        if self.network == "paced":
            mine = PacedRail(self.size, 1, group.expert_load.device)
            group._members.gather(mine)[0].serve(group)
        return group

    @contextlib.contextmanager
    def _patched(self, chunks):
        """Threads share their modules, so one patches them for all."""
        with contextlib.ExitStack() as stack:
            host_barrier()
            if self.how == "processes" or _members.members_of(None).rank == 0:
                stack.enter_context(in_chunks(chunks))
                if self.network == "collectives":
                    stack.enter_context(mock.patch.object(rails, "_link", _on_collectives))
            host_barrier()
            yield
            host_barrier()


def _on_collectives(config, members, rank, peers):
    return _host_link.HostLink(rank, Collectives(config, members.rank, peers))


def both(size, domain, chunks=4, network="mapped"):
    """Ranks as threads, on the emulator and on a GPU."""
    return [Chunked("cuda", "phases", size, device, domain, None, chunks, network) for device in ("cpu", "cuda")]


def over(setups):
    def param(setup):
        ranks = "emulated" if setup.device == "cpu" else setup.how
        network = f"gin_{setup.gin}" if setup.gin else "nccl" if setup.how == "processes" else setup.network
        name = f"{ranks}-{network}-{setup.size // setup.domain}x{setup.domain}-{setup.chunks}_chunks"
        return pytest.param(setup, marks=[pytest.mark.gpu] * (setup.device == "cuda"), id=name)

    return pytest.mark.parametrize("on", [param(setup) for setup in setups], indirect=True)
