"""What keeps a compiler from dropping, merging or repeating the ops, and what else tracing needs. Torch 2.11 to 2.16.

The ops are collectives, so every rank must run each of them once, in program order, whether it is compiled or not.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from torch_ep._compat import TORCH, inductor, patches, tensorrt
from torch_ep._compat.dispatcher import Op

_ordered: list[Op] = []
_missing: list[Exception] = []


@contextlib.contextmanager
def _at_import() -> Iterator[None]:
    """For what cannot wait, since torch calls nothing of ours before it needs it. A failure waits for `prepare`."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        _missing.append(error)


def keep_in_order(library: torch.library.Library, op: Op) -> None:
    """An ordered effect stops a compiler from deleting the op, or merging it with its twin. `prepare` does the rest."""
    _ordered.append(op)
    with _at_import():
        from torch._library.effects import EffectType

        torch.library._register_effectful_op(op, EffectType.ORDERED, lib=library)


def hide_from_dynamo(kernel: Callable[..., Any]) -> None:
    """After a graph break an op may run eagerly, and Dynamo would then compile the back end. Costs nothing per call."""
    with _at_import():
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))


def name_for_export(named_tuple: type, name: str) -> None:
    """Lets a saved program take and return it."""
    with _at_import():
        torch.utils._pytree._register_namedtuple(named_tuple, serialized_type_name=name)


def show_attributes() -> None:
    """Before 2.13, Dynamo looks for a named tuple's other attributes on a copy that lacks them, and then crashes."""
    if TORCH < (2, 13):
        _copy_attributes()


show_attributes._dynamo_marked_constant = True  # type: ignore[attr-defined]  # Dynamo calls it, and traces nothing.


@functools.cache
def _copy_attributes() -> None:
    from torch._dynamo.variables.builder import VariableBuilder

    def wrap(stock: Callable[..., Any], builder: Any, value: Any) -> Any:
        variable = stock(builder, value)
        if isinstance(value, tuple) and type(value).__module__.startswith("torch_ep.") and hasattr(value, "__dict__"):
            vars(variable.value).update(vars(value))
        return variable

    patches.wrap(VariableBuilder, "_wrap", wrap)


@functools.cache
def prepare(library: torch.library.Library) -> None:
    """Called by each fake, since every trace runs those before it records a graph to partition."""
    if _missing:
        raise RuntimeError(
            f"torch_ep's ops cannot be traced on torch {torch.__version__}, which changed a private name; "
            "upgrade torch_ep, or run them eagerly"
        ) from _missing[0]
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.utils.checkpoint import _CachingTorchDispatchMode

    for op in _ordered:
        for mode in (FunctionalTensorMode, _CachingTorchDispatchMode):
            torch.library.register_torch_dispatch(op, mode, _trace, lib=library)


def _trace(mode: Any, op: Op, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs the op under `mode`, and forbids the partitioner to run it again in backward, which would crash it."""
    # Importing Inductor takes seconds, so leave that to the user. If it is to compile this graph, it is loaded.
    if "torch._inductor.lowering" in sys.modules:
        inductor.keep_in_order(tuple(_ordered))
    if "torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass" in sys.modules:  # It traces before it lowers.
        tensorrt.refuse_direct_use()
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


def is_exporting() -> bool:
    """Before 2.13, Dynamo takes `torch.compiler.is_exporting()` to be true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag if TORCH < (2, 13) else torch.compiler.is_exporting()  # type: ignore[attr-defined]


def mark_static_address(tensor: Tensor) -> None:
    """Lets a CUDA graph change it in place. This is all that Dynamo's function does, which takes seconds to import."""
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
