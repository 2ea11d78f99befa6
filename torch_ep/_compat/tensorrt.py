"""Torch-TensorRT 2.13 takes every op for pure: it deletes unused ones, and runs some at compile time."""

import functools
from typing import Any

from torch.fx import GraphModule, Node


def is_ep(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "namespace", None) == "ep"


def refuse(module: GraphModule, settings: Any) -> GraphModule:
    """A lowering pass, which `torch_ep.integrations.tensorrt` leaves out."""
    if any(is_ep(node) for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes):
        raise RuntimeError(
            "Torch-TensorRT would drop some of this model's ep ops, which puts ranks out of step; "
            "compile it with torch_ep.integrations.tensorrt.compile"
        )
    return module


def lowering_passes() -> Any:
    from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import ATEN_POST_LOWERING_PASSES

    return ATEN_POST_LOWERING_PASSES


@functools.cache
def refuse_direct_use() -> None:
    lowering_passes().passes.insert(0, refuse)
