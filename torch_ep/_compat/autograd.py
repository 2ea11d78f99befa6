"""What the autograd engine is doing, which torch 2.11 to 2.16 tell only through private names."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its search for functorch's wrappers, which costs a call of `mega_moe` 5 us."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def current_pass() -> int:
    """A number of its own for each backward pass, and -1 outside one."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    """A forward that runs now is a checkpoint's second run."""
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether this backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def mark_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for the views that have the same values, until one of them is written to."""
    return tensor.data_ptr(), tensor.stride(), tensor._version


def fate(node: Any) -> Literal["unused", "flows", "returned"]:
    """What this backward pass does with a gradient that is sent to `node`.

    `ctx.needs_input_grad` is fixed in forward. "returned" is for a leaf that `torch.autograd.grad` was asked about.
    """
    try:
        return "flows" if torch._C._will_engine_execute_node(node) else "unused"  # type: ignore[attr-defined]
    except RuntimeError:
        return "returned"


def has_hooks(leaf: Tensor, accumulator: Any) -> bool:
    """Whether a hook expects to be handed the leaf's gradient, or to run only if there is one."""
    with accumulator.register_prehook(lambda _: None) as probe:
        others = len(probe.hooks_dict_ref()) > 1
    return bool(others or leaf._backward_hooks or leaf._post_accumulate_grad_hooks)
