"""One rank's share of an experts module, as that module's forward sees it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ep._group import ExpertGroup


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


@dataclass(frozen=True)
class Share:
    """Without a group, this rank owns every expert and each method is the identity.

    An expert serves every rank of the group, so its gradient is the sum over their losses where the mean is wanted.
    `leave` divides the output's gradient by the group's size and `enter` multiplies the inputs' back, which reads far
    less memory than scaling the weights' gradients would.
    """

    group: ExpertGroup | None = None
    dtype: torch.dtype | None = None  # the mixed-precision dtype of weights that FSDP does not manage

    def local(self, parameter: Any) -> Any:
        """This rank's experts of `parameter`, which may be None."""
        if self.group is None or parameter is None:
            return parameter
        local = parameter.to_local()
        return local if self.dtype is None else local.to(self.dtype)

    def enter(self, tensor: Tensor) -> Tensor:
        if self.group is None or self.group.world_size == 1 or not tensor.requires_grad:
            return tensor
        return _ScaleGradient.apply(tensor, float(self.group.world_size))

    def leave(self, y: Tensor) -> Tensor:
        if self.group is None or self.group.world_size == 1 or not y.requires_grad:
            return y
        # Callers add to the output in place, which autograd forbids on a custom function's view.
        return _ScaleGradient.apply(y, 1 / self.group.world_size).clone()


ALONE = Share()
