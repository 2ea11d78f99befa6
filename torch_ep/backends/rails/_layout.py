"""How one domain sees a group of several."""

import dataclasses

from torch_ep.backends._contract import Config


def count_domains(config: Config) -> int:
    return config.world_size // config.ranks_per_domain


def domain_config(config: Config) -> Config:
    """One domain's ranks and experts. Each rank brings a block of tokens for every rank of its rail."""
    domains = count_domains(config)
    return dataclasses.replace(
        config,
        world_size=config.ranks_per_domain,
        num_experts=config.num_experts // domains,
        max_tokens=config.max_tokens * domains,
    )
