"""What recovering from a fault must know about optimizers and their callers. Torch 2.11 to 2.16 have no public way."""

import functools
import gc
import inspect
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

_examined: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # since the last fault


def drop_gradients_with_nan() -> None:
    """Drops each such gradient, which the next backward would add to, and the others of an optimizer that has one."""
    objects = gc.get_objects()  # Nothing else lists them, and this runs once per fault.
    kinds = set(map(type, objects))
    optimizers = {kind for kind in kinds if issubclass(kind, Optimizer)}
    tensors = {kind for kind in kinds if kind in (Tensor, nn.Parameter) or kind.__name__ == "DTensor"}
    _examined.clear()
    for each in [each for each in objects if type(each) in optimizers]:
        _examined.add(each)
        _zero_grad_if_nan(each)
    for each in [each for each in objects if type(each) in tensors]:
        if each._base is None and each.is_leaf and _has_nan(each.grad):  # A stale view would raise at `is_leaf`.
            each.grad = None
    _examine_frozen_optimizers()


def _has_nan(grad: Tensor | None) -> bool:
    local: Any = getattr(grad, "_local_tensor", grad)
    return type(local) is Tensor and not local.is_meta and bool(local.isnan().sum())


def _zero_grad_if_nan(optimizer: Optimizer) -> None:
    if any(_has_nan(each.grad) for group in vars(optimizer).get("param_groups", ()) for each in group["params"]):
        optimizer.zero_grad()


@functools.cache
def _examine_frozen_optimizers() -> None:
    """`gc.freeze()` hides an optimizer until it steps. That step is lost if its gradients were added to NaN."""

    @torch._disable_dynamo  # The public form would import Dynamo now.
    def before_step(optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in _examined:
            _examined.add(optimizer)
            if id(optimizer) not in map(id, gc.get_objects()):
                _zero_grad_if_nan(optimizer)

    register_optimizer_step_pre_hook(before_step)


def only_makes_state(optimizer: Optimizer) -> bool:
    """`get_state_dict` steps a new optimizer on zeros, at a learning rate of 0 that an exception would leave."""
    return not optimizer.state and any(frame.f_code.co_name == "_init_optim_state" for frame in _frames())


def undo_scaled_step(optimizer: Optimizer) -> None:
    """`GradScaler.step` does not clean up if the optimizer raises, and would scale the next gradients wrongly."""
    for frame in _frames():
        if frame.f_code is torch.amp.GradScaler.step.__code__ and frame.f_locals["self"].is_enabled():
            state = frame.f_locals["self"]._per_optimizer_states[id(frame.f_locals["optimizer"])]
            state["stage"] = type(state["stage"]).READY
            for name in "grad_scale", "found_inf":
                vars(optimizer).pop(name, None)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
