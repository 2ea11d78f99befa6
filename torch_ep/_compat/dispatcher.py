"""The private names that every eager call of an op needs, to step through the dispatcher. Torch 2.11 to 2.16.

`torch.library.custom_op` is the public way, and costs 60 us more for each call with gradients.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch._ops import OpOverload as Op
else:
    Op = Any

KeySet = torch._C.DispatchKeySet
any_requires_grad = torch._C._any_requires_grad

_Key = torch._C.DispatchKey
_AFTER_AUTOGRAD = torch._C._after_autograd_keyset


def below_autograd(op: Op, keys: KeySet, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _AFTER_AUTOGRAD, *args)


@functools.cache
def _only_device_left(keys: int) -> bool:
    return (KeySet.from_raw_repr(keys) & _AFTER_AUTOGRAD).highestPriorityTypeId() in (_Key.CPU, _Key.CUDA)


def only_device_left(keys: KeySet) -> bool:
    """Whether no mode, subclass or transform stands between autograd and the op's implementation."""
    return _only_device_left(keys.raw_repr())


def below_autocast(op: Op, key: str, *args: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(KeySet(getattr(_Key, key))):
        return op(*args)
