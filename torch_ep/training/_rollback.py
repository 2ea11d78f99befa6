"""Undoes a failed step. Nothing here waits for the device, which may itself be waiting for a dead rank."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_ep._compat import fsdp
from torch_ep._compat.modules import buffers, unsaved_buffers

_LARGEST_COUNTER = 2**20  # elements. Larger buffers that cannot hold NaN are masks and quantised matrices.


def drop_gradients(modules: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> None:
    """Otherwise the next backward would add to this step's NaN."""
    for module in modules:
        fsdp.drop_gradients(module)
        for parameter in module.parameters(recurse=False):
            parameter.grad = None
    for optimizer in optimizers:
        optimizer.zero_grad()


class _Saved(NamedTuple):
    owner: dict[str, Tensor | None]  # the module's buffers. The module itself would be kept alive
    name: str
    buffer: Tensor  # Forward may put another tensor in its place.
    copy: Tensor
    persistent: bool


class Buffers:
    """Copies of the buffers that a forward may write, such as BatchNorm's statistics."""

    def __init__(self) -> None:
        self._saved: list[_Saved] = []
        self._exact = False

    def save(self, modules: Iterable[nn.Module], *, exact: bool) -> None:
        """`exact` says that the step starts now. If not, the caller may yet change a buffer, and only NaN is undone."""
        self._exact, self._saved = exact, []  # frees the old copies first
        self._saved = [
            _Saved(buffers(module), name, buffer, buffer.detach().clone(), name not in unsaved_buffers(module))
            for module in modules
            for name, buffer in buffers(module).items()
            if buffer is not None and _is_state(buffer, exact)
        ]

    def restore(self) -> None:
        for owner, name, buffer, copy, persistent in self._saved:
            # A cache that forward has rebuilt, such as a rotary table, goes with attributes that stay as they are.
            exact = self._exact and (persistent or owner.get(name) is buffer)
            if exact:
                owner[name] = buffer
            now = owner.get(name)
            if now is not None and (now.shape, now.device) == (copy.shape, copy.device):
                with torch.inference_mode(now.is_inference()), torch.no_grad():
                    now.copy_(copy if exact else torch.where(now.isnan().any(), copy, now))
        self._exact = False  # The caller may load a checkpoint next.


def _can_hold_nan(buffer: Tensor) -> bool:
    return buffer.is_floating_point() and buffer.itemsize > 1


def _is_state(buffer: Tensor, exact: bool) -> bool:
    if buffer.is_meta or buffer.layout != torch.strided or 0 in buffer.stride():
        return False
    return _can_hold_nan(buffer) or (exact and buffer.numel() <= _LARGEST_COUNTER)
