"""Groups of several domains: a rail exchange around a back end that serves one."""

import warnings

import torch
from torch import Tensor

from torch_ep.backends import collective, cuda
from torch_ep.backends._contract import Backend, Config, Members
from torch_ep.backends.collective import Peers
from torch_ep.backends.cuda._domain import Domain
from torch_ep.backends.rails import _gin
from torch_ep.backends.rails._backend import KernelRails, Rails
from torch_ep.backends.rails._collectives import Collectives
from torch_ep.backends.rails._kernels import KernelRail
from torch_ep.backends.rails._layout import Layout, count_domains, domain_config
from torch_ep.backends.rails._links import DeviceLink, HostLink, Link, Mapped
from torch_ep.backends.rails._tensors import TensorRail

__all__ = ["around_collectives", "around_kernels", "workspace_bytes"]


def around_collectives(config: Config, rank: int, peers: Peers, expert_load: Tensor) -> Backend:
    inner = collective.Collective(
        domain_config(config), rank % config.ranks_per_domain, peers, expert_load, count_domains(config)
    )
    return Rails(inner, TensorRail(config, rank, inner, Collectives(config, rank, peers)))


def around_kernels(
    config: Config, members: Members, device: torch.device, peers: Peers, expert_load: Tensor
) -> Backend:
    """Collective. `peers` serves if GIN cannot."""
    layout = Layout.of(config)
    with torch.cuda.device(device):
        domain = Domain(domain_config(config), members, device, count_domains(config), layout.end - layout.state)
        link = _link(config, members, domain, layout, peers)
        return KernelRails(cuda.serve(domain, expert_load), KernelRail(config, domain, layout, link))


def _link(config: Config, members: Members, domain: Domain, layout: Layout, peers: Peers) -> Link:
    if members.in_process:
        return DeviceLink(domain, layout, members, Mapped(domain, layout))
    try:
        return DeviceLink(domain, layout, members, _gin.connect(domain, members))
    except _gin.Unavailable as reason:
        message = f"torch_ep crosses domains with collectives, which sync with the host, as GIN cannot serve: {reason}"
        warnings.warn(message, stacklevel=4)
        return HostLink(domain, layout, Collectives(config, members.rank, peers))


def workspace_bytes(config: Config) -> int:
    return Layout.of(config).end
