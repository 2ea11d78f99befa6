"""One rank's share of an experts module, as that module's forward sees it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ep._api import layer_tag
from torch_ep._group import ExpertGroup
from torch_ep.ops._sums import local_matrix
from torch_ep.training._slices import Slices


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


class Share:
    """Without a group, this rank owns every expert and each method is the identity.

    An expert serves every rank of the group, so its gradient is the sum over their losses where the mean is wanted.
    `leave` divides the output's gradient by their number and `enter` multiplies the inputs' back, which reads far
    less memory than scaling the matrices' gradients would.

    Args:
        dtype: what mixed precision computes in.
        layer: the module's name, which is the same on all ranks.
        slices: the ranks that have the same tokens as this one, under tensor parallelism.
    """

    def __init__(
        self,
        group: ExpertGroup | None = None,
        dtype: torch.dtype | None = None,
        layer: str = "",
        slices: Slices | None = None,
    ) -> None:
        self.group = group
        self.dtype = dtype
        self.tag = layer_tag(layer) if layer else 0
        self.slices = slices
        self._ranks = 1 if group is None else group.world_size

    def local(self, parameter: Any, transposed: bool = False) -> Any:
        """This rank's experts of `parameter`, which may be None. Transpose here, or float32 gradients are rounded."""
        if parameter is None:
            return None
        if hasattr(parameter, "placements") and len(parameter.placements) > 1:
            raise RuntimeError("FSDP gathers experts along with the block that holds them, so call them from it")
        if torch.compiler.is_compiling() and hasattr(parameter, "placements"):
            parameter = parameter.to_local()
        return local_matrix(parameter, transposed, self.dtype)

    def cut(self, dense: Tensor) -> Tensor:
        """This rank's experts of a tensor that every rank holds whole, and whose gradient the ranks will average."""
        if self.group is None:
            return dense
        own = self.group.local_experts
        if self.slices is None:
            return self.enter(dense[own.start : own.stop])
        return _scaled(self.slices.sum_gradient(dense)[own.start : own.stop], self._ranks // self.slices.ranks)

    def run(
        self, experts: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        """`experts(x, ids, weights)` between `enter` and `leave`. Ranks that have the same tokens each send a slice."""
        if self.slices is None:
            return self.leave(experts(self.enter(x), ids, self.enter(weights)))
        batches = self._ranks // self.slices.ranks

        def on_slice(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            return _scaled(experts(_scaled(x, batches), ids, _scaled(weights, batches)), 1 / batches)

        return self.slices.run(on_slice, x, ids, weights)

    def enter(self, tensor: Tensor) -> Tensor:
        return _scaled(tensor, self._ranks)

    def leave(self, y: Tensor) -> Tensor:
        if self._ranks == 1 or not y.requires_grad:
            return y
        # Callers add to the output in place, which autograd forbids on a custom function's view.
        return _scaled(y, 1 / self._ranks).clone()


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    """`tensor`, whose gradient is multiplied by `factor`."""
    return _ScaleGradient.apply(tensor, float(factor)) if factor != 1 and tensor.requires_grad else tensor


ALONE = Share()
