"""The settings of groups and layers: their limits, and what a group's ranks must agree on."""

import math
from collections.abc import Sequence
from typing import Any

from torch_ep.backends._contract import Config
from torch_ep.meta._checks import MAX_EXPERTS, MAX_TOP_K

MAX_RANKS = 1024
MAX_SPARE_EXPERTS = 8


def check_count(name: str, value: Any, most: int = 2**31 - 1, *, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")


def check_layer_settings(saved_rows: int | None, headroom: int) -> None:
    """They are stored now, and reach an op much later."""
    if saved_rows is not None:
        check_count("saved_rows", saved_rows, least=0)
    check_count("headroom", headroom, least=0)


def is_timeout(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def make_config(
    world_size: int,
    ranks_per_domain: int,
    num_experts: int,
    top_k: int,
    hidden: int,
    max_tokens: int,
    timeout: float,
    intermediate: int | None = None,
    spare_experts: int = 0,
) -> Config:
    check_count("world_size", world_size, MAX_RANKS)
    check_count("ranks_per_domain", ranks_per_domain, world_size)
    check_count("num_experts", num_experts, MAX_EXPERTS)
    check_count("top_k", top_k, MAX_TOP_K)
    check_count("hidden", hidden)
    check_count("max_tokens", max_tokens)
    check_count("spare_experts", spare_experts, MAX_SPARE_EXPERTS, least=0)
    if intermediate is not None:
        check_count("intermediate", intermediate)
    if world_size % ranks_per_domain:
        raise ValueError(f"ranks_per_domain ({ranks_per_domain}) must divide the number of ranks ({world_size})")
    if num_experts % world_size:
        raise ValueError(f"num_experts ({num_experts}) must be a multiple of the number of ranks ({world_size})")
    if hidden % 8:
        raise ValueError(f"hidden must be a multiple of 8, got {hidden}")
    if world_size * max_tokens * top_k >= 2**31:
        raise ValueError(
            f"world_size * max_tokens * top_k must be below 2**31, got {world_size} * {max_tokens} * {top_k}"
        )
    if not isinstance(timeout, int | float) or isinstance(timeout, bool):
        raise TypeError(f"timeout must be a number of seconds, got {timeout!r}")
    if not is_timeout(timeout):
        raise ValueError(f"timeout must be a positive and finite number of seconds, got {timeout}")
    return Config(
        world_size,
        ranks_per_domain,
        num_experts,
        top_k,
        hidden,
        max_tokens,
        float(timeout),
        intermediate or 0,
        spare_experts,
    )


def check_choice(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def by_value(values: Sequence[str], ranks: Sequence[int]) -> str:
    """For example "16 on rank 0; 32 on ranks 1, 2"."""
    holders: dict[str, list[str]] = {}
    for value, rank in zip(values, ranks, strict=True):
        holders.setdefault(value, []).append(str(rank))
    return "; ".join(f"{value} on rank{'s' * (len(who) > 1)} {', '.join(who)}" for value, who in holders.items())


def check_agreement(settings: Sequence[dict[str, str]], ranks: Sequence[int]) -> None:
    """`settings` has each rank's, as text: 16 and 16.0 are equal, but only one of them is valid."""
    columns = {key: [each[key] for each in settings] for key in settings[0]}
    disputes = [f"{key} is {by_value(values, ranks)}" for key, values in columns.items() if len(set(values)) > 1]
    if disputes:
        raise ValueError(f"the ranks of an ExpertGroup must agree, but {', and '.join(disputes)}")
