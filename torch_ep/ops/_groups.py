"""From the name that an op receives to the back end that serves the call."""

import logging
import threading
import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_ep.backends import collective, cuda
from torch_ep.backends._contract import Backend, Config
from torch_ep.backends._faults import Fault

_log = logging.getLogger("torch_ep")


@dataclass
class Lifetime:
    """What outlives a group. Its name cannot tell whether it is open, since a later group may take that."""

    closed: bool = False
    last_fault: Fault | None = None  # the one that was pending when it closed


def closed_error(name: str) -> ValueError:
    return ValueError(f"group {name!r} is closed")


@dataclass
class Entry:
    """An open group."""

    name: str
    config: Config | None  # None for `mega_moe` without a group
    device: torch.device
    kernels: Backend | None
    collective: Backend
    why_no_kernels: str | None  # to warn about; None if the kernels serve, or were not wanted
    kernels_only: bool = False
    defer: bool = False
    logged: bool = False
    warned: bool = False
    lifetime: Lifetime = field(default_factory=Lifetime)

    @property
    def backends(self) -> list[Backend]:
        """The preferred one comes first."""
        return [self.kernels, self.collective] if self.kernels else [self.collective]

    def fault(self) -> Fault | None:
        return (self.kernels and self.kernels.fault()) or self.collective.fault()

    def settled_fault(self) -> Fault | None:
        """Waits for the queued ops first."""
        for each in self.backends:
            each.synchronize()
        return self.fault()

    def reset(self) -> None:
        for each in self.backends:
            each.reset()
        self.logged = False

    def close(self) -> None:
        self.lifetime.closed = True
        self.lifetime.last_fault = self.settled_fault()
        for each in self.backends:
            each.close()

    def pick(self, op: str, dtype: torch.dtype) -> Backend:
        if self.kernels is None:
            reason = self.why_no_kernels
        elif dtype in cuda.DTYPES or op == "rail_barrier":
            return self.kernels
        else:
            reason = f"they take bfloat16 and float16, and {op} got {dtype}"
            if self.kernels_only:
                raise TypeError(f'group {self.name!r} has backend="cuda", but the kernels cannot serve: {reason}')
        if reason and not self.warned:
            self.warned = True
            warnings.warn(f"torch_ep uses its collective back end, as the kernels cannot serve: {reason}", stacklevel=2)
        return self.collective


@dataclass
class Scope:
    """The groups of one rank."""

    named: dict[str, Entry] = field(default_factory=dict)
    groupless: dict[torch.device, Entry] = field(default_factory=dict)

    def close(self) -> None:
        while self.named:
            self.named.popitem()[1].close()
        self.groupless.clear()


class _Current(threading.local):
    """A process has one scope, which autograd's threads share. A thread that stands for a rank sets its own."""

    scope = Scope()


current = _Current()


def _find(name: str) -> Entry:
    named = current.scope.named
    if name not in named:
        raise ValueError(
            f"there is no ExpertGroup named {name!r}: it was closed, or never made in this process "
            f"(open groups: {sorted(named) or 'none'})"
        )
    return named[name]


def _groupless(device: torch.device) -> Entry:
    entries = current.scope.groupless
    if device not in entries:
        on_gpu = device.type == "cuda"
        reason = cuda.unavailable(None, device) if on_gpu else None
        kernels = cuda.alone(device) if on_gpu and reason is None else None
        entries[device] = Entry("", None, device, kernels, collective.alone(), reason)
    return entries[device]


def lifetime(name: str | None) -> Lifetime | None:
    """None without a group, which tracing and the meta device do not need."""
    entry = current.scope.named.get(name or "")
    return None if entry is None else entry.lifetime


def config(name: str) -> Config:
    settings = _find(name).config
    assert settings is not None
    return settings


def backend(name: str | None, op: str, like: Tensor) -> Backend:
    """The back end for a call of `op` on tensors like `like`. Raises or logs the group's fault, if it has one."""
    entry = _groupless(like.device) if name is None else _find(name)
    if like.device != entry.device:
        raise ValueError(f"{op} got tensors on {like.device}, but group {name!r} is on {entry.device}")
    fault = entry.fault()
    if fault is not None:
        if name is None:
            entry.reset()  # The caller has no group to reset.
        if not entry.defer:
            raise fault.error()
        if not entry.logged:
            entry.logged = True
            _log.error("group %r returns NaN until reset(): %s", name, fault.error())
    return entry.pick(op, like.dtype)
