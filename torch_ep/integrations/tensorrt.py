"""Torch-TensorRT: the dense parts of a model become engines, and the `ep` ops run between them, in order."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from torch_ep._compat.tensorrt import is_ep, lowering_passes, refuse, refuse_direct_use

__all__ = ["compile"]


def compile(
    model: torch.nn.Module | ExportedProgram, inputs: Sequence[Any] | None = None, **settings: Any
) -> GraphModule:
    """Compiles a model for inference, like `torch_tensorrt.dynamo.compile`. No `ep` op runs meanwhile.

    Args:
        model: A module, or for dynamic shapes a program from `torch.export.export`.
        inputs: Example arguments. A program's default to those that it was exported with.
        settings: For `torch_tensorrt.dynamo.compile`.

    Raises:
        RuntimeError: If the result would not run the model's `ep` ops in the model's order.
    """
    import torch_tensorrt

    if settings.get("enable_autocast"):
        raise ValueError("enable_autocast=True would run the ep ops at compile time, to calibrate; cast the model")
    if not isinstance(model, ExportedProgram):
        if inputs is None:
            raise ValueError("inputs must be given with a module, to export it")
        with torch.no_grad():
            model = torch.export.export(model, tuple(inputs))
    if inputs is None:
        inputs, settings["kwarg_inputs"] = model.example_inputs

    wanted = list(_sequence(model.graph_module))
    with _protected() as lowered:
        compiled = torch_tensorrt.dynamo.compile(model, arg_inputs=inputs, **settings)
    got = list(_sequence(compiled))
    # Retracing renames nodes, but partitioning does not. So two calls of one op can be told apart from there on.
    if list(map(_label, got)) != list(map(_label, wanted)) or [node.name for node in got] != lowered:
        raise RuntimeError(
            f"Torch-TensorRT changed the sequence of ep ops from {[node.name for node in wanted]} to "
            f"{[node.name for node in got]}, which would put ranks out of step; keep use_fast_partitioner=True"
        )
    return compiled


def _label(node: Node) -> tuple[Any, ...]:
    """The op and its group."""
    return node.target, *(arg for arg in node.args if isinstance(arg, str))


def _sequence(module: GraphModule) -> Iterator[Node]:
    """The `ep` nodes in the order that they run, those in partitions and in regions such as `no_grad` included."""
    children = dict(module.named_modules(remove_duplicate=False))
    for node in module.graph.nodes:
        if is_ep(node):
            yield node
        elif node.op in ("call_module", "get_attr") and isinstance(child := children.get(node.target), GraphModule):
            yield from _sequence(child)


@contextlib.contextmanager
def _protected() -> Iterator[list[str]]:
    """Changes the three steps that treat an `ep` op as pure. Yields the `ep` nodes' names as lowering saw them."""
    from torch_tensorrt.dynamo.lowering.passes.constant_folding import _TorchTensorRTConstantFolder as Folder
    from torch_tensorrt.dynamo.lowering.passes.remove_num_users_is_0_nodes import remove_num_users_is_0_nodes
    from torch_tensorrt.dynamo.partitioning._adjacency_partitioner import TRTPartitioner as Partitioner

    stock_run_node, stock_find_deps = Folder.run_node, Partitioner.find_deps
    names: list[str] = []

    def run_node(folder: Any, node: Node) -> Any:
        # The folder runs a node with constant inputs before it asks whether it is pure.
        return folder.unknown_value if is_ep(node) else stock_run_node(folder, node)

    def remove_unused(module: GraphModule, settings: Any) -> GraphModule:
        names.extend(node.name for node in _sequence(module))
        module.graph.eliminate_dead_code(lambda node: is_ep(node) or node.op in ("placeholder", "output"))
        module.recompile()
        return module

    def find_deps(partitioner: Any) -> dict[Node, set[Node]]:
        deps = stock_find_deps(partitioner)
        for earlier, later in pairwise(filter(is_ep, partitioner.module.graph.nodes)):
            deps[later].add(earlier)
        return deps

    refuse_direct_use()  # now, or tracing would put it into the list that is patched in
    lowering = lowering_passes()
    steps = (step for step in lowering.passes if step is not refuse)
    passes = [remove_unused if step is remove_num_users_is_0_nodes else step for step in steps]
    with (
        patch.object(Folder, "run_node", run_node),
        patch.object(lowering, "passes", passes),
        patch.object(Partitioner, "find_deps", find_deps),
    ):
        yield names
