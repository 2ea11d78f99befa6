"""The ranks that share a model's experts."""

import gc
import logging
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch.fx.experimental.sym_node import DynamicInt

from torch_ep import _connect, _members, _settings
from torch_ep._compat import optimizers, tracing
from torch_ep.backends import cuda
from torch_ep.backends._faults import Error, Fault
from torch_ep.ops import _groups
from torch_ep.ops._entry import Entry, closed_error

_log = logging.getLogger("torch_ep")
_DEFAULT_TIMEOUT = 300.0


class Guard(Protocol):
    """Stands for a whole mesh, of which the group is a part. It takes over the group's `check` and `reset`."""

    def check(self) -> None: ...

    def reset(self) -> None: ...


class ExpertGroup:
    """The ranks that share a model's experts, and the workspace of their ops. One group serves every layer.

    Making one is collective: every rank of `process_group` passes the same settings, or all raise `ValueError`.
    A group that nothing refers to any more is closed when it is collected.

    Args:
        process_group: None is the default group, or this process alone if there is none.
        num_experts: all experts. Rank r owns the r-th of `world_size` equal runs.
        top_k: expert slots per token.
        hidden: elements per token, a multiple of 8.
        max_tokens: the most tokens that one rank passes in one call.
        intermediate: the experts' largest I. With it, ranks even out their work by borrowing each other's experts.
        spare_experts: how many experts a rank has room to borrow in one call. 0 turns borrowing off.
        device: by default the current CUDA device, else the CPU.
        ranks_per_domain: how many consecutive ranks can map each other's memory. By default it is found out; on the
            CPU it is the ranks of one host.
        backend: "cuda", "collective", or "auto" for the fastest that applies.
        timeout: seconds that an op, `check` or `reset` waits for a peer, which may be compiling. Making the group
            waits this long, or as long as the process group's timeout if that is longer.
        on_fault: with "raise", every op after a fault raises. With "defer" they return NaN, and only `check` raises.
        name: what the ops receive. By default the first of "ep0", "ep1", ... that is free on all ranks.

    Attributes:
        name, rank, world_size: `rank` counts within the group.
        expert_load: [local experts] int64, the rows that chose each expert, wherever they ran. It may be zeroed.
        computed_rows: an int64 scalar, the rows that this rank has computed, borrowed ones included. Likewise.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        num_experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        intermediate: int | None = None,
        spare_experts: int = 2,
        device: torch.device | str | int | None = None,
        ranks_per_domain: int | None = None,
        backend: str = "auto",
        timeout: float = _DEFAULT_TIMEOUT,
        on_fault: str = "raise",
        name: str | None = None,
    ) -> None:
        members, scope = _members.members_of(process_group), _groups.current.scope
        request = _connect.Request(
            num_experts=num_experts,
            top_k=top_k,
            hidden=hidden,
            max_tokens=max_tokens,
            intermediate=intermediate,
            spare_experts=spare_experts,
            device=device,
            ranks_per_domain=ranks_per_domain,
            backend=backend,
            timeout=timeout,
            on_fault=on_fault,
            name=name,
        )
        if isinstance(name, str) and name in scope.named:
            gc.collect()  # Its holder may be garbage.
        with torch.inference_mode(False):
            made = _connect.connect(members, request, set(scope.named))
            entry = Entry(made.name, made.device, members, kernels_only=backend == "cuda", defer=on_fault == "defer")
            self._serve(entry, made)
        assert entry.counters is not None
        self.name = made.name
        self.rank = members.rank
        self.world_size = made.config.world_size
        self.expert_load, self.computed_rows = entry.counters
        for counter in entry.counters:
            tracing.mark_static_address(counter)
        self._request = request._replace(device=made.device, ranks_per_domain=made.config.ranks_per_domain)
        self._members = members
        self._device = made.device
        self._scope = scope
        self._guard: Guard | None = None
        self._lifetime = entry.lifetime
        self._held = scope.named[self.name] = entry

    def _serve(self, entry: Entry, made: _connect.Connection) -> None:
        config = self._config = made.config
        entry.serve(config, made.kernels, made.collective, made.why_no_kernels)
        self._most_rows = config.world_size * config.max_tokens * config.top_k  # that one rank can receive
        self._serial = DynamicInt(entry.serial)  # which recompiles nothing when it changes

    def _grow(self, max_tokens: int) -> None:
        """Collective. Moves to a workspace for `max_tokens`, if that is more. A pending fault stays, and stops it."""
        entry = self._entry()
        if max_tokens <= self._config.max_tokens:
            return
        with entry.turn, torch.inference_mode(False):
            if any(self._members.agree(entry.settled_fault() is not None, "growing the group")):
                return
            request = self._request._replace(max_tokens=max_tokens, name=self.name)
            self._serve(entry, _connect.connect(self._members, request, ()))

    @property
    def local_experts(self) -> range:
        """The experts that this rank owns."""
        # Not stored: with `dynamic=True`, Dynamo makes a stored range's bounds symbolic and cannot take its length.
        share = self._config.local_experts
        return range(self.rank * share, (self.rank + 1) * share)

    def check(self) -> None:
        """Waits for the queued ops, then raises the first fault, if there was one."""
        entry = self._entry()
        try:
            if self._guard is not None:
                self._guard.check()
            elif (fault := entry.settled_fault()) is not None:
                raise fault.error()
        except Error:
            self._lifetime.raised = True
            raise

    def reset(self) -> None:
        """Makes the group usable after a fault, and drops the gradients that it spoiled.

        Every rank must be alive, and call it.
        """
        entry = self._entry()
        if self._guard is not None:
            self._guard.reset()
            return
        failed = self._lifetime.raised or entry.fault() is not None
        entry.reset()
        if failed:
            optimizers.drop_gradients_with_nan()

    def close(self) -> None:
        """Frees the workspace and the name. It waits for no peer, and is safe to repeat or to skip."""
        if (fault := self._close()) is not None:
            _log.error("group %r was closed with a fault that was never raised: %s", self.name, fault.error())

    def _close(self) -> Fault | None:
        """Returns a fault that has not been raised."""
        if self._lifetime.closed:
            return None
        self._scope.named.pop(self.name).close()
        return None if self._lifetime.raised else self._lifetime.last_fault

    def _entry(self) -> Entry:
        if self._lifetime.closed:
            raise closed_error(self.name)
        return self._held

    def _pending_fault(self) -> Fault | None:
        """What `check` would raise, or would have raised just before `close`."""
        return self._lifetime.last_fault if self._lifetime.closed else self._entry().settled_fault()

    @property
    def _backend(self) -> Any:
        """The preferred back end."""
        return self._entry().backends[0]

    def __enter__(self) -> "ExpertGroup":
        return self

    def __exit__(self, in_flight: type[BaseException] | None, *_: object) -> None:
        """Raises this rank's fault, if nothing has. It asks no guard, since that would wait for peers."""
        if in_flight is not None:
            self.close()
        elif (fault := self._close()) is not None:
            self._lifetime.raised = True
            raise fault.error()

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
    *,
    world_size: int,
    num_experts: int,
    top_k: int,
    hidden: int,
    max_tokens: int,
    ranks_per_domain: int | None = None,
    intermediate: int | None = None,
    spare_experts: int = 2,
) -> int:
    """The device memory that each rank of such a group holds for the kernels. Needs no GPU.

    `ranks_per_domain=None` is one domain.
    """
    ranks_per_domain = world_size if ranks_per_domain is None else ranks_per_domain
    config = _settings.make_config(
        world_size,
        ranks_per_domain,
        num_experts,
        top_k,
        hidden,
        max_tokens,
        _DEFAULT_TIMEOUT,
        intermediate,
        spare_experts,
    )
    return cuda.workspace_bytes(config)
