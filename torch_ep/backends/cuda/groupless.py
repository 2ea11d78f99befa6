"""`mega_moe` with no group, on a GPU that is not Hopper. Its steps are ops of their own, which need a group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ep.backends._contract import Experts, Gradients, Kernels
from torch_ep.backends._faults import Fault
from torch_ep.backends.cuda.backend import KernelBackend
from torch_ep.backends.cuda.rank import Rank
from torch_ep.backends.cuda.topology import Topology

_MOST_SLOTS = 2**30


class GroupsOfOne:
    """Keeps a group of one rank for each shape of layer. Such a workspace holds no rows, only a status."""

    name = "cuda"

    def __init__(self, device: torch.device, serve: Callable[[KernelBackend], Kernels]) -> None:
        self._device, self._serve = device, serve
        self._groups: dict[Topology, Kernels] = {}

    def mega_moe(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, *rest: Any) -> tuple[Tensor, Tensor]:
        return self._group(ids, experts).mega_moe(x, ids, weights, experts, *rest)

    def mega_moe_backward(
        self, grad: Tensor, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, *rest: Any
    ) -> Gradients:
        return self._group(ids, experts).mega_moe_backward(grad, x, ids, weights, experts, *rest)

    def _group(self, ids: Tensor, experts: Experts) -> Kernels:
        (count, hidden, _), top_k = experts.down.shape, ids.shape[1]
        topology = Topology(local_experts=count, top_k=top_k, hidden=hidden, max_tokens=_MOST_SLOTS // top_k)
        if topology not in self._groups:
            self._groups[topology] = self._serve(KernelBackend(Rank(self._device, topology)))
        return self._groups[topology]

    def fault(self) -> Fault | None:
        return next(filter(None, (group.fault() for group in self._groups.values())), None)

    def synchronize(self) -> None:
        for group in self._groups.values():
            group.synchronize()

    def reset(self) -> None:
        for group in self._groups.values():
            group.reset()

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()
