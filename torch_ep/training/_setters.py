"""Makes the methods of an FSDP unit act on the experts inside it, as they would if those were dense.

The experts are a unit of their own, or in none, and most of FSDP's methods reach one unit only.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, UnshardHandle

from torch_ep._compat.patches import wrap
from torch_ep.training._gradients import Settings

_PREFETCH = ("set_modules_to_forward_prefetch", "set_modules_to_backward_prefetch")
_DIVIDE = ("set_gradient_divide_factor", "set_reduce_scatter_divide_factor")  # The second calls the first.
_WHOLE_MODEL = ("set_is_last_backward", "set_post_optim_event", "set_manual_backward_finalization")
_PASSED_ON = [
    name
    for name in dir(FSDPModule)
    if name in ("reshard", "unshard") or (name.startswith("set_") and name not in _PREFETCH + _DIVIDE + _WHOLE_MODEL)
]


def pass_on(owner: Any, inner: nn.Module | None, settings: Settings) -> None:
    """`owner` is the unit around some experts. `inner` is their own, if they have one."""
    _also(owner, "set_gradient_divide_factor", settings.set_gradient_divide_factor)
    if inner is None:
        _also(owner, "set_all_reduce_hook", settings.set_all_reduce_hook)
    else:
        for name in _PASSED_ON:
            _also(owner, name, getattr(inner, name))


def keep_averaging(inner: Any, settings: Settings) -> None:
    """A divide factor counts ranks that the experts' own unit lacks, and with one shard FSDP would apply it twice."""
    inner.set_gradient_divide_factor = settings.set_gradient_divide_factor


def prefetch_experts_too(units: list[nn.Module], hosted: dict[nn.Module, list[nn.Module]]) -> None:
    """A block that is prefetched brings the experts that are gathered with it."""

    def with_experts(setter: Callable[[list[Any]], None], modules: list[Any]) -> None:
        setter([each for module in modules for each in (module, *hosted.get(module, ()))])

    for unit in units if hosted else ():
        for name in _PREFETCH:
            setattr(unit, name, functools.partial(with_experts, getattr(unit, name)))


def _also(unit: Any, name: str, second: Callable[..., Any]) -> None:
    def both(first: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, other = first(*args, **kwargs), second(*args, **kwargs)
        return _Both(result, other) if isinstance(result, UnshardHandle) else result

    wrap(unit, name, both)


class _Both(UnshardHandle):
    def __init__(self, *handles: UnshardHandle) -> None:
        self._handles = handles

    def wait(self) -> None:
        for handle in self._handles:
            handle.wait()
