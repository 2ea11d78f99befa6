"""Groups of several domains: a rail exchange around a back end that serves one."""

import warnings

import torch

from torch_ep.backends import collective, cuda
from torch_ep.backends._contract import Backend, Config, Kernels, Members
from torch_ep.backends.collective import Peers
from torch_ep.backends.cuda.rank import Rank
from torch_ep.backends.cuda.topology import Topology
from torch_ep.backends.rails import _gin
from torch_ep.backends.rails._backend import Rails
from torch_ep.backends.rails._collectives import Collectives
from torch_ep.backends.rails._host_link import HostLink
from torch_ep.backends.rails._kernels import RailBackend
from torch_ep.backends.rails._layout import count_domains, domain_config
from torch_ep.backends.rails._links import DeviceLink, Link, Mapped
from torch_ep.backends.rails._tensors import TensorRail

__all__ = ["around_collectives", "around_kernels"]


def around_collectives(config: Config, rank: int, peers: Peers, device: torch.device) -> Backend:
    inner = collective.Collective(domain_config(config), rank % config.ranks_per_domain, peers, count_domains(config))
    return Rails(inner, TensorRail(config, rank, inner, Collectives(config, rank, peers), device))


def around_kernels(config: Config, members: Members, device: torch.device, peers: Peers) -> Kernels:
    """Collective. `peers` serves if GIN cannot."""
    with torch.cuda.device(device):
        rank = Rank(device, Topology.of(config), members, config.timeout)
        return cuda.serve(RailBackend(rank, _link(config, members, rank, peers)))


def _link(config: Config, members: Members, rank: Rank, peers: Peers) -> Link:
    if members.runner is not None:  # threads
        return DeviceLink(rank, members, Mapped(rank))
    place = _gin.Place(
        workspace=rank.workspace,
        domain=rank.domain,
        domains=rank.topology.domains,
        rail=rank.in_domain,
        largest_put=config.max_tokens * config.hidden * 2,
        timeout=config.timeout,
    )
    try:
        return DeviceLink(rank, members, _gin.connect(place, members))
    except _gin.Unavailable as reason:
        message = f"torch_ep crosses domains with collectives, which sync with the host, as GIN cannot serve: {reason}"
        warnings.warn(message, stacklevel=4)
        return HostLink(rank, Collectives(config, members.rank, peers))
