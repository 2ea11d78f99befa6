"""Gradient hooks that can be found again. Torch 2.11 to 2.16 keep a tensor's hooks in a private attribute."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


class _Hook:
    __torch_unserializable__ = True  # or saving the parameter warns

    def __init__(self, tensor: Tensor, function: Callable[[Any, Tensor], Tensor], argument: Any) -> None:
        self.implementation, self.function, self.argument = tensor._cdata, function, argument

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else self.function(self.argument, grad)


def has(tensor: Tensor, function: Callable[[Any, Tensor], Tensor]) -> bool:
    """`Module.to` swaps a DTensor's implementation. Its hooks are then still listed, but no longer run."""
    hooks: Iterable[Any] = (tensor._backward_hooks or {}).values()
    return any(_runs(hook, function) and hook.implementation == tensor._cdata for hook in hooks)


def add(tensor: Tensor, function: Callable[[Any, Tensor], Tensor], argument: Any) -> None:
    """Each gradient of `tensor`, a leaf, is replaced with `function(argument, gradient)`."""
    others = ((key, hook) for key, hook in (tensor._backward_hooks or {}).items() if not _runs(hook, function))
    tensor._backward_hooks = OrderedDict(others)  # Assigning gives them to the present implementation.
    tensor.register_hook(_Hook(tensor, function, argument))


def _runs(hook: Any, function: Callable[[Any, Tensor], Tensor]) -> bool:
    return isinstance(hook, _Hook) and hook.function is function
