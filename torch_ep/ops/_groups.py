"""From the name that an op receives to its group."""

import threading
import weakref

import torch
from torch import Tensor

from torch_ep.backends import collective, cuda
from torch_ep.ops._entry import Entry, closed_error


class Scope:
    """The groups of one rank. A name does not keep its group alive."""

    def __init__(self) -> None:
        self.named: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
        self.groupless: dict[torch.device, Entry] = {}

    def close(self) -> None:
        for name in list(self.named):
            if (entry := self.named.pop(name, None)) is not None:
                entry.close()
        self.groupless.clear()


class _Current(threading.local):
    """A process has one scope, which autograd's threads share. A thread that stands for a rank sets its own."""

    scope = Scope()


current = _Current()


def find(name: str | None, like: Tensor) -> Entry:
    scope = current.scope
    if name is None:
        device = like.device
        return scope.groupless.get(device) or scope.groupless.setdefault(device, _groupless(device))
    entry = scope.named.get(name)
    if entry is None:
        raise ValueError(
            f"there is no ExpertGroup named {name!r}: it was closed, nothing refers to it any more, or it was never "
            f"made in this process (open groups: {sorted(scope.named) or 'none'})"
        )
    return entry


def find_again(name: str | None, like: Tensor, serial: int) -> Entry:
    """For backward: the group that forward ran on, and no heir of its name."""
    if name is None or serial == 0:
        return find(name, like)
    entry = current.scope.named.get(name)
    if entry is None or serial not in entry.serials:
        raise closed_error(name)
    return entry


@torch.inference_mode(False)
def _groupless(device: torch.device) -> Entry:
    kernels = reason = None
    if device.type == "cuda" and (reason := cuda.unavailable(None, device)) is None:
        try:
            cuda.prepare(None, device)
            kernels = cuda.alone(device)
        except Exception as error:  # The compiler, the driver and their bindings each have classes of their own.
            reason = f"preparing them failed with {type(error).__name__}: {error}"
    entry = Entry("", device)
    entry.serve(None, kernels, collective.alone(), reason)
    return entry
