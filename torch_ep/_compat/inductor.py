"""Stops Inductor from reordering independent ops by their sizes, which differ between ranks.

Before 2.14 it files the order of effects under buffer names and looks it up under operation names. From 2.14 it keeps
that order, but still not the one between an effect and another collective, so only graphs that hold one are patched.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch_ep._compat import TORCH
from torch_ep._compat.dispatcher import Op

_KEEPS_EFFECTS_IN_ORDER = TORCH >= (2, 14)


@functools.cache
def keep_in_order(ops: tuple[Op, ...]) -> None:
    from torch._inductor.lowering import fallback_handler, register_lowering
    from torch._inductor.virtualized import V

    def lower(fallback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if "register_operation" not in vars(V.graph) and (not _KEEPS_EFFECTS_IN_ORDER or _has_collectives(V.graph)):
            _chain(V.graph, ops)
        return fallback(*args, **kwargs)

    for op in ops:
        register_lowering(op, type_promotion_kind=None)(functools.partial(lower, fallback_handler(op)))


def _has_collectives(graph: Any) -> bool:
    namespaces = {getattr(node.target, "namespace", "") for node in graph.graph.nodes}
    return any(each.startswith(("_c10d", "c10d", "_dtensor", "symm_mem")) for each in namespaces)


def _chain(graph: Any, ops: tuple[Op, ...]) -> None:
    """From here on in this Inductor graph, makes each of `ops` and each other collective follow the one before."""
    from torch._inductor.utils import is_collective

    register = graph.register_operation
    previous = next(filter(is_collective, reversed(graph.operations)), None)

    def register_in_order(operation: Any) -> str:
        nonlocal previous
        name = register(operation)
        if is_collective(operation) or getattr(operation, "op_overload", None) in ops:
            if previous is not None:
                graph.additional_buffer_deps[name].add(previous.get_name())  # orders, and keeps no buffer alive
            previous = operation
        return name

    graph.register_operation = register_in_order
