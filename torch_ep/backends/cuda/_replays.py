"""Repeats the launches of an earlier call whose tensors had the same shapes and addresses.

Building a call's parameters costs the host more than launching its kernels, and in a steady loop the caching allocator
hands out the same addresses again and again. Only addresses are remembered, never what was there.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ep.backends.cuda._launch import Launch, Launcher, is_tracing

_MOST_CALLS = 2048


class _Shapes(NamedTuple):
    allocations: list[tuple[torch.Size, torch.dtype, torch.device]]
    outputs: list[int]  # among the allocations


class Replays:
    def __init__(self) -> None:
        self._shapes: dict[Hashable, _Shapes] = {}
        self._launches: dict[Hashable, list[Launch]] = {}

    @staticmethod
    def key(launcher: Launcher, *arguments: Any) -> Hashable:
        """None if this call must be neither repeated nor remembered: it is traced, or has begun with a refusal."""
        if launcher.launched or is_tracing():
            return None
        described = [(a.data_ptr(), a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else a for a in arguments]
        return launcher.stream, launcher.sms, *described

    def repeat(self, key: Hashable) -> list[Tensor] | None:
        """The call's outputs, if it could be repeated."""
        shapes = self._shapes.get(key)
        if shapes is None:
            return None
        tensors = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in shapes.allocations]
        launches = self._launches.get((key, *map(Tensor.data_ptr, tensors)))
        if launches is None:
            return None
        for launch in launches:
            launch()
        return [tensors[index] for index in shapes.outputs]

    def remember(
        self, key: Hashable, allocated: list[Tensor], outputs: Sequence[Tensor], launches: list[Launch]
    ) -> None:
        if key is None:
            return
        if len(self._launches) >= _MOST_CALLS:
            self._shapes.clear()
            self._launches.clear()
        identities = [id(tensor) for tensor in allocated]
        allocations = [(tensor.shape, tensor.dtype, tensor.device) for tensor in allocated]
        self._shapes[key] = _Shapes(allocations, [identities.index(id(output)) for output in outputs])
        self._launches[(key, *map(Tensor.data_ptr, allocated))] = launches
