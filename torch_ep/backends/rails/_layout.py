"""How one domain sees a group of several, and what its rail adds to the workspace.

D domains, M max_tokens, K top-k. `csrc/rails/params.cuh` explains boxes and places.
"""

import ctypes
import dataclasses
from typing import NamedTuple

from torch_ep.backends._contract import Config
from torch_ep.backends.cuda._domain import RAIL
from torch_ep.backends.cuda._memory import Workspace, offsets_of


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


class Layout(NamedTuple):
    """Offsets. They follow the domain's own regions, which the rail borrows for its boxes of rows."""

    # Cleared by `reset()`
    state: int
    flags: int
    alarms: int
    # Written once
    peers: int
    # A near box, then a far one
    counts: int
    ids: int
    weights: int
    # [M, K] each
    places: int
    slot_places: int
    end: int

    @classmethod
    def of(cls, config: Config) -> "Layout":
        domains, table = count_domains(config), config.max_tokens * config.top_k * 4
        control = ctypes.sizeof(RAIL.RailState), (1 + RAIL.kTags * 2 * domains) * 4, domains * RAIL.kAlarmWords * 4
        boxes = 2 * domains * 4, 2 * domains * table, 2 * domains * table
        start = Workspace.of(domain_config(config), domains).end
        return cls(*offsets_of((start, *control, domains * 8, *boxes, table, table))[1:])
