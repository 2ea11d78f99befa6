"""Private parts of modules and of lists of tensors, in torch 2.11 to 2.16 and transformers 5."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table, so writing to it replaces a buffer."""
    return module._buffers


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Those that no state dict holds."""
    unsaved = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if name in unsaved and buffer is not None}


@contextlib.contextmanager
def other_parameters(module: nn.Module, shown: dict[str, nn.Parameter]) -> Iterator[None]:
    """For the length of the block, the module's own parameters are exactly these, in this order."""
    own, vars(module)["_parameters"] = module._parameters, shown
    try:
        yield
    finally:
        vars(module)["_parameters"] = own


def after_conversion(module: nn.Module, hook: Callable[[nn.Module, dict[str, Tensor]], None]) -> None:
    """After `to`, `to_empty` or the like on `module` or above it, calls `hook(module, its unsaved buffers before)`."""
    vars(module)["_apply"] = functools.partial(_apply, module, hook)


def _apply(module: nn.Module, hook: Callable[..., None], *args: Any, **kwargs: Any) -> nn.Module:
    before = unsaved_buffers(module)
    type(module)._apply(module, *args, **kwargs)
    hook(module, before)
    return module


def layer_classes(model: nn.Module) -> Collection[str]:
    """The names of a Hugging Face model's layer classes. Empty for other models."""
    return getattr(model, "_no_split_modules", None) or ()


def initializer(model: nn.Module) -> Callable[[nn.Module], None] | None:
    """What a Hugging Face model initialises one of its modules with."""
    return getattr(model, "_init_weights", None)


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """In one launch. `get_total_norm` cannot widen, and float16 overflows."""
    return torch._foreach_norm(tensors, order, dtype=dtype)


def scale_(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)
