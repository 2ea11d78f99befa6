"""An open group as the ops see it: its back ends, its counters and its faults."""

import contextlib
import itertools
import logging
import threading
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_ep._compat import autograd
from torch_ep.backends import cuda
from torch_ep.backends._contract import Backend, Call, Config, Counters, Kernels
from torch_ep.backends._faults import Fault
from torch_ep.backends._signature import Signature
from torch_ep.backends.collective import Collective
from torch_ep.meta._checks import bytes_needed

_log = logging.getLogger("torch_ep")
_serials = itertools.count(1)

# The arguments that give H, K and L, where they are not x, expert_ids and local_experts.
_SIZED_BY = {"combine": ("rows", "handle", ""), "mega_moe": ("x", "expert_ids", "down")}


@dataclass
class Lifetime:
    """What outlives a group. Its name cannot tell whether it is open, since a later group may take that."""

    closed: bool = False
    last_fault: Fault | None = None  # the one that was pending when it closed
    raised: bool = False  # whether the pending fault has reached the user as an exception


def closed_error(name: str) -> ValueError:
    return ValueError(f"group {name!r} is closed")


class Entry:
    """Closes its back ends when it is collected. `mega_moe` without a group has one too, with no name and no config.

    Attributes:
        backends: the preferred one comes first.
        calls: how many ops have been served.
        counters: the group's `expert_load` and `computed_rows`.
        serials: one for each workspace that the group has had, which no other group shares. `serial` is the last.
        turn: held during an op, since the threads of a rank share its connections.
        untaken: [L + 1], the counts of compiled calls, until their graph takes them and adds them to `counters`.
    """

    def __init__(
        self, name: str, device: torch.device, members: Any = None, *, kernels_only: bool = False, defer: bool = False
    ) -> None:
        self.name, self.device, self.members = name, device, members
        self.kernels_only, self.defer = kernels_only, defer
        self.lifetime = Lifetime()
        self.backends: list[Backend] = []
        self.calls = 0
        self.counters: Counters | None = None
        self.serials: list[int] = []
        self.turn: Any = threading.RLock() if name else contextlib.nullcontext()
        self._logged = self._warned = False
        self._release = weakref.finalize(self, _close, self.backends if name else [])
        self._release.atexit = False  # A process that exits must not wait for a dead peer.

    def serve(self, config: Config | None, kernels: Any, collective: Backend, why_no_kernels: str | None) -> None:
        """Takes these back ends, in place of any before. `why_no_kernels` is None unless it is worth a warning."""
        _close(self.backends)
        self.config, self.collective, self.why_no_kernels = config, collective, why_no_kernels
        self.kernels: Kernels | None = kernels
        self.backends += [collective] if kernels is None else [kernels, collective]
        self.serial = next(_serials)
        self.serials.append(self.serial)
        if config is None:
            return
        if self.counters is None:
            share = config.local_experts
            self.counters = Counters(*(torch.zeros(n, dtype=torch.int64, device=self.device) for n in (share, ())))
            self.untaken = torch.zeros(share + 1, dtype=torch.int64, device=self.device)
            self._untaken_counters = Counters(self.untaken[:share], self.untaken[share])
        if kernels is not None:
            kernels.keep(*self.counters, self.untaken)

    def fault(self) -> Fault | None:
        return (self.kernels and self.kernels.fault()) or self.collective.fault()

    def settled_fault(self) -> Fault | None:
        """Waits for the queued ops first."""
        for each in self.backends:
            each.synchronize()
        return self.fault()

    def reset(self) -> None:
        with self.turn, torch.inference_mode(False):
            if self.members is not None:
                self.members.reset()
            for each in self.backends:
                each.reset()
            self._logged = self.lifetime.raised = False

    def close(self) -> None:
        with self.turn:
            self.lifetime.closed = True
            try:
                self.lifetime.last_fault = self.settled_fault()
            finally:
                self._release()
                del self.kernels, self.collective

    def check_sizes(self, op: str, hidden: int | None, top_k: int, experts: int | None = None) -> None:
        """They must be the ones that the group was made for."""
        config = self.config
        if config is None:
            return
        if hidden != config.hidden and hidden is not None:
            size, problem = 0, f"has H = {hidden}, but group {self.name!r} has hidden={config.hidden}"
        elif top_k != config.top_k:
            size, problem = 1, f"has K = {top_k}, but group {self.name!r} has top_k={config.top_k}"
        elif experts is not None and experts * config.world_size != config.num_experts:
            owned = f"owns {config.local_experts} of num_experts={config.num_experts}"
            size, problem = 2, f"gives L = {experts}, but each rank of group {self.name!r} {owned}"
        else:
            return
        raise ValueError(f"{op}: {_SIZED_BY.get(op, ('x', 'expert_ids', 'local_experts'))[size]} {problem}")

    def counted_call(self, headroom: int, signature: Signature, serial: int) -> Call:
        """For a forward that receives rows. A checkpoint's second run has been counted before."""
        if self.counters is None or autograd.in_backward():
            return Call(headroom, signature, None)
        return Call(headroom, signature, self._untaken_counters if serial else self.counters)

    def backend(self, op: str, like: Tensor, call: Call, inputs: Iterable[Any]) -> Backend:
        """The back end for a call of `op` on tensors like `like`. Raises or logs the group's fault, if it has one."""
        if self.lifetime.closed:
            raise closed_error(self.name)
        if like.device != self.device:
            shown = "dispatch" if op == "count" else op
            raise ValueError(f"{shown} got tensors on {like.device}, but group {self.name!r} is on {self.device}")
        self.calls += 1
        kernels = self.kernels
        if kernels is not None and (like.dtype in cuda.DTYPES or op == "rail_barrier"):
            if (fault := kernels.fault() or self.collective.fault()) is None:
                return kernels
            self._report(fault)
            return kernels if kernels.fault() else self.collective

        self._explain_fallback(op, like.dtype)
        refuse_freed(op, inputs)
        if kernels is not None and self.config is not None and self.config.world_size > 1 and self.fault() is None:
            kernels.announce(op, call)  # A peer whose rows have 16 bits is waiting there.
            kernels.synchronize()
        if (fault := self.fault()) is None:
            return self.collective
        self._report(fault)
        assert self.config is not None
        return self.collective if self.collective.fault() else Collective.failed(self.config, fault)

    def _report(self, fault: Fault) -> None:
        if self.config is None:
            self.reset()  # The caller has no group to reset.
            earlier = "that was an earlier call without a group, whose result was NaN; this call has not run"
            raise replace(fault, detail="; ".join(filter(None, (fault.detail, earlier)))).error()
        if not self.defer:
            self.lifetime.raised = True
            raise fault.error()
        if not self._logged:
            self._logged = True
            _log.error("group %r returns NaN until reset(): %s", self.name, fault.error())

    def _explain_fallback(self, op: str, dtype: torch.dtype) -> None:
        reason = self.why_no_kernels
        if self.kernels is not None:
            reason = f"they take bfloat16 and float16, and {'dispatch' if op == 'count' else op} got {dtype}"
            if self.kernels_only:
                raise TypeError(f'group {self.name!r} has backend="cuda", but the kernels cannot serve: {reason}')
        if reason and not self._warned:
            self._warned = True
            warnings.warn(f"torch_ep uses its collective back end, as the kernels cannot serve: {reason}", stacklevel=3)


def _close(backends: list[Backend]) -> None:
    while backends:
        backends.pop(0).close()


def refuse_freed(op: str, inputs: Iterable[Any]) -> None:
    """Torch's own ops would read through a null pointer. The kernels check where they bind addresses."""
    for tensor in inputs:
        if isinstance(tensor, (list, tuple)):
            refuse_freed(op, tensor)
        elif isinstance(tensor, Tensor) and tensor.numel():
            needed, held = bytes_needed(tensor), tensor.untyped_storage().nbytes()
            if held < needed:
                raise ValueError(
                    f"{op}: a {tensor.dtype} tensor of shape {list(tensor.shape)} needs {needed} bytes, but its "
                    f"storage has {held}: it was freed, as FSDP frees a parameter outside its module's forward"
                )
