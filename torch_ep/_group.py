"""The ranks that share a model's experts."""

import itertools
import socket
import uuid
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from torch_ep import _members, _settings
from torch_ep.backends import collective, cuda, rails
from torch_ep.backends._faults import Fault
from torch_ep.ops import _groups

_DEFAULT_TIMEOUT = 300.0


class ExpertGroup:
    """The ranks that share a model's experts, and the workspace of their ops. One group serves every layer.

    Making one is collective: every rank of `process_group` passes the same settings, or all raise `ValueError`.

    Args:
        process_group: None is the default group, or this process alone if there is none.
        num_experts: all experts. Rank r owns the r-th of `world_size` equal runs.
        top_k: expert slots per token.
        hidden: elements per token, a multiple of 8.
        max_tokens: the most tokens that one rank passes in one call.
        device: by default the current CUDA device, else the CPU.
        ranks_per_domain: how many consecutive ranks can map each other's memory. By default, the ranks of one host.
        backend: "cuda", "collective", or "auto" for the fastest that applies.
        timeout: seconds that an op waits for a peer, which may be compiling.
        on_fault: with "raise", every op after a fault raises. With "defer" they return NaN, and only `check` raises.
        name: what the ops receive. By default the first of "ep0", "ep1", ... that is free on all ranks.

    Attributes:
        name, rank, world_size: `rank` counts within the group.
        expert_load: [local experts] int64, the rows that `dispatch` and `mega_moe` have received. It may be zeroed.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        num_experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        device: torch.device | str | int | None = None,
        ranks_per_domain: int | None = None,
        backend: str = "auto",
        timeout: float = _DEFAULT_TIMEOUT,
        on_fault: str = "raise",
        name: str | None = None,
    ) -> None:
        members = _members.members_of(process_group)
        ranks = members.global_ranks
        scope = _groups.current.scope

        # Compare first and validate afterwards, so that no rank raises alone and leaves the others waiting.
        device = _resolve(device, members)
        sizes = {"num_experts": num_experts, "top_k": top_k, "hidden": hidden, "max_tokens": max_tokens}
        mine: dict[str, Any] = {**sizes, "device": device.type, "ranks_per_domain": ranks_per_domain}
        mine |= {"backend": backend, "timeout": timeout, "on_fault": on_fault, "name": name}
        shown = {key: repr(value) for key, value in mine.items()}
        shown["timeout"] = shown["timeout"].removesuffix(".0")  # It may be an int or a float.
        gathered = members.gather((shown, socket.gethostname(), set(scope.named), uuid.uuid4().hex))
        settings, hosts, names, keys = zip(*gathered, strict=True)
        _settings.check_agreement(settings, ranks)
        _settings.check_choice("backend", backend, "auto", "cuda", "collective")
        _settings.check_choice("on_fault", on_fault, "raise", "defer")
        if ranks_per_domain is None:
            ranks_per_domain = _settings.detect_domains(hosts, ranks)
        config = _settings.make_config(len(ranks), ranks_per_domain, timeout=timeout, **sizes)

        self.name = _choose_name(name, set().union(*names))
        self.rank = members.rank
        self.world_size = config.world_size
        with torch.inference_mode(False):
            self.expert_load = torch.zeros(config.local_experts, dtype=torch.int64, device=device)
        self._config = config
        self._most_rows = config.world_size * max_tokens * top_k  # that one rank can receive
        self._device = device
        self._scope = scope

        kernels = reason = None
        has_rails = ranks_per_domain < self.world_size
        if backend != "collective" and device.type == "cuda":
            reason = next(filter(None, members.gather(cuda.unavailable(config, device))), None)
            if reason is None and has_rails:
                peers = collective.connect(config, members, members.network(), f"{keys[0]}/rails")
                kernels = rails.around_kernels(
                    config, members.in_domains(ranks_per_domain), device, peers, self.expert_load
                )
            elif reason is None:
                kernels = cuda.create(config, members, device, self.expert_load)
        if backend == "cuda" and kernels is None:
            reason = reason or f"the device is {device}"
            raise ValueError(f'backend="cuda" was asked for, but the kernels cannot serve: {reason}')
        peers = collective.connect(config, members, members.network(), keys[0])
        serve = rails.around_collectives if has_rails else collective.Collective
        fallback = serve(config, self.rank, peers, self.expert_load)
        scope.named[self.name] = _groups.Entry(
            self.name, config, device, kernels, fallback, reason, backend == "cuda", on_fault == "defer"
        )
        self._lifetime = scope.named[self.name].lifetime

    @property
    def local_experts(self) -> range:
        """The experts that this rank owns."""
        # Not stored: with `dynamic=True`, Dynamo makes a stored range's bounds symbolic and cannot take its length.
        share = self._config.local_experts
        return range(self.rank * share, (self.rank + 1) * share)

    def check(self) -> None:
        """Waits for the queued ops, then raises the first fault, if there was one."""
        fault = self._entry().settled_fault()
        if fault is not None:
            raise fault.error()

    def reset(self) -> None:
        """Makes the group usable after a fault. Every rank must be alive, and call it."""
        self._entry().reset()

    def close(self) -> None:
        """Frees the workspace and the name. It waits for no peer, and is safe to repeat or to skip."""
        if not self._lifetime.closed:
            self._scope.named.pop(self.name).close()

    def _entry(self) -> _groups.Entry:
        if self._lifetime.closed:
            raise _groups.closed_error(self.name)
        return self._scope.named[self.name]

    def _pending_fault(self) -> Fault | None:
        """What `check` would raise, or would have raised just before `close`."""
        return self._lifetime.last_fault if self._lifetime.closed else self._entry().settled_fault()

    @property
    def _backend(self) -> Any:
        """The preferred back end."""
        return self._entry().backends[0]

    def __enter__(self) -> "ExpertGroup":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertGroup":
        """A copy of a model runs on the same ranks."""
        return self

    def __copy__(self) -> "ExpertGroup":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot be pickled, nor can a model that runs on it, since it stands for live ranks; "
            "save the model's state dict instead"
        )

    def __repr__(self) -> str:
        return f"ExpertGroup({self.name!r}, rank {self.rank} of {self.world_size}, on {self._device})"


def workspace_bytes(
    *, world_size: int, num_experts: int, top_k: int, hidden: int, max_tokens: int, ranks_per_domain: int | None = None
) -> int:
    """The device memory that each rank of such a group holds for the kernels. Needs no GPU.

    `ranks_per_domain=None` is one domain.
    """
    ranks_per_domain = world_size if ranks_per_domain is None else ranks_per_domain
    config = _settings.make_config(
        world_size, ranks_per_domain, num_experts, top_k, hidden, max_tokens, _DEFAULT_TIMEOUT
    )
    return (rails if ranks_per_domain < world_size else cuda).workspace_bytes(config)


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
