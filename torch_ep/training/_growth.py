"""A workspace that follows the inputs, for models that were given no `max_tokens`.

Growing is collective, and no rank knows its peers' batches. So before each call of the model the ranks tell each
other, on the host, how many tokens they bring. That never waits for the device.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_ep._group import ExpertGroup
from torch_ep.backends._faults import Error
from torch_ep.backends.cuda.plans.plan import size_class

FIRST_MAX_TOKENS = 128

Count = Callable[[tuple[Any, ...], dict[str, Any]], int]  # from a module's arguments to its tokens


def count_tokens(*inputs: Any) -> int:
    """The most tokens in any tensor of `inputs`. A token is an element of an integer tensor, or a row of floats."""
    return max(map(_tokens_in, inputs), default=0)


def _tokens_in(value: Any) -> int:
    if isinstance(value, Tensor):
        if value.dtype == torch.bool:  # a mask, which may have an element for each pair of tokens
            return 0
        return value.shape[:-1].numel() if value.is_floating_point() else value.numel()
    if isinstance(value, Mapping):
        return count_tokens(*value.values())
    return count_tokens(*value) if isinstance(value, list | tuple) else 0


def follow(group: ExpertGroup, entrances: Mapping[nn.Module, Count]) -> None:
    """Before each call of a module of `entrances`, grows a guarded `group` to the most tokens that a rank brings."""
    for module, count in entrances.items():
        module.register_forward_pre_hook(functools.partial(_make_room, group, count), with_kwargs=True)


@torch.compiler.disable(reason="the ranks agree on the workspace's size here; pass max_tokens to compile a whole model")
def _make_room(group: ExpertGroup, count: Count, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if group._lifetime.closed:  # The first op says so.
        return
    if group._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ValueError("a CUDA graph needs a workspace that stays in place; pass max_tokens to fix its size")
    # Raising here would strand the rest of the mesh in FSDP's collectives. The guard finds the fault, and raises it.
    with contextlib.suppress(Error):
        tokens = max(group._members.agree(count(args, kwargs), "the model's forward"))
        if tokens > group._config.max_tokens:
            group._grow(size_class(tokens))  # At most a quarter is spare, and growing stays rare.
