"""Connects the ranks of a new group: they compare their settings, find their domains, and open the back ends."""

import contextlib
import dataclasses
import itertools
import uuid
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from torch_ep import _members, _settings, _topology
from torch_ep.backends import collective, cuda, rails
from torch_ep.backends._contract import Backend, Config, Kernels
from torch_ep.backends._unavailable import Unavailable

_REFUSAL = 'backend="cuda" was asked for, but the kernels cannot serve'


class Request(NamedTuple):
    """The arguments of `ExpertGroup`, as one rank gave them. None has been checked."""

    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    intermediate: int | None
    spare_experts: int
    device: torch.device | str | int | None
    ranks_per_domain: int | None
    backend: str
    timeout: float
    on_fault: str
    name: str | None


class Connection(NamedTuple):
    name: str
    config: Config
    device: torch.device
    kernels: Kernels | None
    collective: Backend
    why_no_kernels: str | None  # None if the kernels serve, or were not wanted


def connect(members: _members.Alone, request: Request, taken: Collection[str]) -> Connection:
    """Collective. `taken` are the names of this rank's open groups."""
    # A bad timeout is refused once the ranks have met, like any other setting.
    with members.connecting(request.timeout if _settings.is_timeout(request.timeout) else 0.0):
        return _connect(members, request, taken)


def _connect(members: _members.Alone, request: Request, taken: Collection[str]) -> Connection:
    ranks = members.global_ranks
    # Compare first and validate afterwards, so that no rank raises alone and leaves the others waiting.
    device = _resolve(request.device, members)
    mine: dict[str, Any] = request._asdict() | {"device": device.type}
    shown = {key: repr(value) for key, value in mine.items()}
    shown["timeout"] = shown["timeout"].removesuffix(".0")  # It may be an int or a float.
    seat, key = _topology.seat(device, members.rank), None if members.rank else uuid.uuid4().hex
    gathered = members.gather((shown, seat, set(taken), key))
    settings, seats, names, keys = zip(*gathered, strict=True)
    _settings.check_agreement(settings, ranks)
    _settings.check_choice("backend", request.backend, "auto", "cuda", "collective")
    _settings.check_choice("on_fault", request.on_fault, "raise", "defer")
    ranks_per_domain = request.ranks_per_domain
    if ranks_per_domain is None:
        ranks_per_domain = _topology.host_domain(seats)
    config = _settings.make_config(
        world_size=len(ranks),
        ranks_per_domain=ranks_per_domain,
        num_experts=request.num_experts,
        top_k=request.top_k,
        hidden=request.hidden,
        max_tokens=request.max_tokens,
        timeout=request.timeout,
        intermediate=request.intermediate,
        spare_experts=request.spare_experts,
    )
    name = _choose_name(request.name, set().union(*names))

    kernels = reason = None
    if request.backend != "collective":
        reasons = members.gather(cuda.unavailable(config, device))
        reason = next(filter(None, reasons), None)
        if None in reasons and reason is not None:
            reason = f"on rank {ranks[reasons.index(reason)]}, {reason}"
    tries_kernels = request.backend != "collective" and reason is None
    if isinstance(members, _members.Processes) and (tries_kernels or members.network().backend(device) == "nccl"):
        _topology.refuse_shared_gpus(seats, ranks)
    if tries_kernels:
        try:
            config, kernels = _open_kernels(members, config, device, seats, request.ranks_per_domain, keys[0])
        except Unavailable as failure:
            if request.backend == "cuda":
                raise ValueError(f"{_REFUSAL}: {failure}") from failure.__cause__
            reason = str(failure)
    elif request.backend == "cuda":
        raise ValueError(f"{_REFUSAL}: {reason if device.type == 'cuda' else f'the device is {device}'}")
    elif device.type != "cuda":
        reason = None  # Nobody expects kernels there.

    peers = collective.connect(config, members, members.network(), keys[0])
    if config.ranks_per_domain < len(ranks):
        fallback = rails.around_collectives(config, members.rank, peers, device)
    else:
        fallback = collective.Collective(config, members.rank, peers)
    return Connection(name, config, device, kernels, fallback, reason)


def _open_kernels(
    members: _members.Alone,
    config: Config,
    device: torch.device,
    seats: Sequence[_topology.Seat],
    ranks_per_domain: int | None,
    key: str,
) -> tuple[Config, Kernels]:
    """Collective. `config` comes back with the domains that can be mapped. Raises on all ranks or none."""
    why_small = None
    if isinstance(members, _members.Processes):
        size, why_small = _topology.mapped_domain(members, seats, device, ranks_per_domain)
        config = dataclasses.replace(config, ranks_per_domain=size)
    with members.all_or_none("compiling"):
        cuda.prepare(config, device)
    members = members.in_domains(config.ranks_per_domain)
    with contextlib.ExitStack() as unless_all_succeed:
        with members.all_or_none("opening the workspace"):
            if config.ranks_per_domain == config.world_size:
                kernels = cuda.create(config, members, device)
            else:
                peers = collective.connect(config, members, members.network(), f"{key}/rails")
                kernels = rails.around_kernels(config, members, device, peers)
            unless_all_succeed.callback(kernels.close)
        unless_all_succeed.pop_all()
    if why_small is not None:
        message = f"torch_ep uses domains of {size} rank{'s' * (size > 1)}, and crosses between them, as {why_small}"
        warnings.warn(f"{message} (pass ranks_per_domain={size} to accept this)", stacklevel=5)
    return config, kernels


def _resolve(device: torch.device | str | int | None, members: _members.Alone) -> torch.device:
    """Collective. The device as a tensor reports it: "cuda" with its index, "cpu" without."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    problem = None
    try:
        resolved = torch.empty(0, device=device).device
    except Exception as error:  # The class depends on the device and on torch's build.
        problem = f"rank {members.global_ranks[members.rank]} cannot use device={device!r}: {error}"
    if first := next(filter(None, members.gather(problem)), None):
        raise ValueError(first)
    return resolved


def _choose_name(name: str | None, taken: set[str]) -> str:
    if name is None:
        return next(free for index in itertools.count() if (free := f"ep{index}") not in taken)
    if not isinstance(name, str):
        raise TypeError(f"name must be a str or None, got {name!r}")
    if not name or name in taken:
        raise ValueError(f"name must be a free, non-empty name, got {name!r} (open groups: {sorted(taken) or 'none'})")
    return name
