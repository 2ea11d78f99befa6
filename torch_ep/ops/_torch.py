"""Every private torch name that the ops rely on, and what keeps a compiler from dropping or moving them.

The ops are collectives, so every rank must run each of them once, in program order, whether it is compiled or not.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._library.effects import EffectType
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode

Op = OpOverload
KeySet = torch._C.DispatchKeySet
any_requires_grad = torch._C._any_requires_grad

_Key = torch._C.DispatchKey
_AFTER_AUTOGRAD = torch._C._after_autograd_keyset
_ordered: list[Op] = []


def below_autograd(op: Op, keys: KeySet, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _AFTER_AUTOGRAD, *args)


@functools.cache
def _only_device_left(keys: int) -> bool:
    return (KeySet.from_raw_repr(keys) & _AFTER_AUTOGRAD).highestPriorityTypeId() in (_Key.CPU, _Key.CUDA)


def only_device_left(keys: KeySet) -> bool:
    """Whether no mode, subclass or transform stands between autograd and the op's implementation."""
    return _only_device_left(keys.raw_repr())


def is_exporting() -> bool:
    """Dynamo in torch 2.11 takes `torch.compiler.is_exporting()` to be true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def name_for_export(named_tuple: type, name: str) -> None:
    """Lets a saved program take and return it."""
    torch.utils._pytree._register_namedtuple(named_tuple, serialized_type_name=name)


def hide_from_dynamo(kernel: Callable[..., Any]) -> None:
    """After a graph break an op may run eagerly, and Dynamo would then compile the back end. Costs nothing per call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))


def below_autocast(op: Op, key: str, *args: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(KeySet(getattr(_Key, key))):
        return op(*args)


def keep_in_order(library: torch.library.Library, op: Op) -> None:
    """An ordered effect stops a compiler from deleting the op, or merging it with its twin. The rules do the rest."""
    torch.library._register_effectful_op(op, EffectType.ORDERED, lib=library)
    for mode in (FunctionalTensorMode, _CachingTorchDispatchMode):
        torch.library.register_torch_dispatch(op, mode, _trace, lib=library)
    _ordered.append(op)


def _trace(mode: Any, op: Op, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs the op under `mode`, and forbids the partitioner to run it again in backward, which would crash it."""
    # Importing Inductor takes seconds, so leave that to the user. If it is to compile this graph, it is loaded.
    if "torch._inductor.lowering" in sys.modules:
        _register_lowerings()
    tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if tracing is None:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    nodes = tracing.tracer.graph.nodes
    last = next(iter(reversed(nodes)), None)
    result = mode.__torch_dispatch__(op, types, args, kwargs)
    for node in reversed(nodes):
        if node is last:
            break
        if node.target is torch.ops.higher_order.with_effects:
            for kept in (node, *node.users):
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return result


@functools.cache
def _register_lowerings() -> None:
    from torch._inductor.lowering import fallback_handler, register_lowering
    from torch._inductor.virtualized import V

    def lower(fallback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _chain(V.graph)
        return fallback(*args, **kwargs)

    for op in _ordered:
        register_lowering(op, type_promotion_kind=None)(functools.partial(lower, fallback_handler(op)))


def _chain(graph: Any) -> None:
    """From here on in this Inductor graph, makes each of our ops and each other collective follow the one before.

    Inductor reorders independent operations by their sizes, which differ between ranks. Effects should prevent that,
    but it files their order under buffer names and looks it up under operation names.
    """
    from torch._inductor.utils import is_collective

    if "register_operation" in vars(graph):
        return
    register = graph.register_operation
    previous = next(filter(is_collective, reversed(graph.operations)), None)

    def register_in_order(operation: Any) -> str:
        nonlocal previous
        name = register(operation)
        if is_collective(operation) or getattr(operation, "op_overload", None) in _ordered:
            if previous is not None:
                graph.additional_buffer_deps[name].add(previous.get_name())  # orders, and keeps no buffer alive
            previous = operation
        return name

    graph.register_operation = register_in_order
