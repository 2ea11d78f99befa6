"""The private names that every eager call of an op needs, to step through the dispatcher. Torch 2.11 to 2.16.

`torch.library.custom_op` is the public way, and costs 60 us more for each call with gradients.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch

if TYPE_CHECKING:
    from torch._ops import OpOverload as Op
else:
    Op = Any

KeySet = torch._C.DispatchKeySet
any_requires_grad = torch._C._any_requires_grad

_Key = torch._C.DispatchKey
_AUTOGRAD = _Key.AutogradFunctionality
_AFTER_AUTOGRAD = torch._C._after_autograd_keyset
_TENSORS = {torch.Tensor, torch.nn.Parameter}
_SCALARS = {type(None), bool, int, float, str}  # The dispatcher converts other kinds of number.

# Each says whether something of its kind wants to see, or to change, the ops that this thread calls.
_WATCHERS: tuple[Callable[[], Any], ...] = (
    torch._C._is_torch_function_mode_enabled,
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_any_autocast_enabled,
    torch._C._is_tracing,  # type: ignore[attr-defined]
    torch._C._autograd._profiler_enabled,
    lambda: torch.autograd.profiler._is_profiler_enabled,  # One that watches all threads sets only this.
)


def below_autograd(op: Op, keys: KeySet, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _AFTER_AUTOGRAD, *args)


@functools.cache
def _only_device_left(keys: int) -> bool:
    return (KeySet.from_raw_repr(keys) & _AFTER_AUTOGRAD).highestPriorityTypeId() in (_Key.CPU, _Key.CUDA)


def only_device_left(keys: KeySet) -> bool:
    """Whether no mode, subclass or transform stands between autograd and the op's implementation."""
    return _only_device_left(keys.raw_repr())


def kernel_for(args: tuple[Any, ...]) -> Literal["autograd", "device"] | None:
    """The kernel of an op that a call needs, if the dispatcher would do nothing but hand it these arguments."""
    for watching in _WATCHERS:
        if watching():
            return None
    tracking, tracked, pending = torch.is_grad_enabled(), False, [arg for arg in args if type(arg) not in _SCALARS]
    for arg in pending:
        if type(arg) in _TENSORS:
            if not (arg.is_cuda or arg.is_cpu) or arg.is_nested or arg.is_neg() or arg._is_zerotensor():
                return None
            try:
                arg.untyped_storage()
            except RuntimeError:  # A transform's wrapper has none.
                return None
            if tracking and not tracked and arg.requires_grad:
                if arg.is_inference():  # Autograd is left out if all tensors are.
                    return None
                tracked = True
        elif type(arg) in (list, tuple):
            pending += arg
        else:
            return None
    # Inference mode shuts autograd out, as does the body of another op.
    return "autograd" if tracked and not torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD) else "device"


def below_autocast(call: Callable[..., Any], key: str, *args: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(KeySet(getattr(_Key, key))):
        return call(*args)
