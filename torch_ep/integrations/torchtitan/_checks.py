"""The points at which all ranks of a job raise a fault: before each update, and after each validation.

`training.guard` would hook into `optimizer.step()`, which is too late here. torchtitan first asserts on the device that
the loss is finite, which hides the fault and loses the CUDA context, and it may replay the step from a CUDA graph.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchtitan.config import derive

from torch_ep.training._guard import Guard

CALL_LAST = "call with_torch_ep last, once the job's settings are final"

# By the job's first model part. The optimizer is built first, and leaves None for the runtime to fill.
guards: "weakref.WeakKeyDictionary[nn.Module, Guard | None]" = weakref.WeakKeyDictionary()


def _agree(model: nn.Module, point: str) -> None:
    if (guard := guards[model]) is None:
        raise ValueError(f"dist_moe_runtime was replaced after with_torch_ep; {CALL_LAST}")
    guard.agree(point)


class _CheckedOptim:
    def __init__(self, config: Any, *, model_parts: list[nn.Module], **kwargs: Any) -> None:
        super().__init__(config, model_parts=model_parts, **kwargs)  # type: ignore[call-arg]
        self._guarded_model = model_parts[0]
        guards[model_parts[0]] = None

    def step(self, *args: Any, **kwargs: Any) -> Any:
        _agree(self._guarded_model, "the optimizer's step")
        return super().step(*args, **kwargs)  # type: ignore[misc]


class _CheckedValidator:
    def validate(self, model_parts: list[nn.Module], step: int) -> None:
        super().validate(model_parts, step)  # type: ignore[misc]
        _agree(model_parts[0], "the end of validation")


@functools.cache
def _config_with(mixin: type, stock: Any) -> type:
    """The config of a subclass of the component that `stock` configures, which may be the user's own."""

    class Checked(mixin, stock._owner):
        @dataclass(kw_only=True, slots=True)
        class Config(stock):
            pass

    return Checked.Config


def _with(mixin: type, config: Any) -> Any:
    stock: Any = type(config)
    return derive(config, _config_with(mixin, stock))


def before_updates(optim: Any) -> Any:
    return _with(_CheckedOptim, optim)


def after_validation(validator: Any) -> Any:
    return _with(_CheckedValidator, validator)
