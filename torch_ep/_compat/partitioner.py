"""Repairs torch 2.13 for a compiled CPU checkpoint that holds a DTensor and reruns a random op, such as attention.

The partitioner saves tensors, then device meshes, then sizes, and the runtime finds each kind by its position. But the
random states, which are tensors, are inserted after the meshes, and forward fails an assertion.
"""

import functools
import itertools
from typing import Any

from torch_ep._compat import TORCH


@functools.cache
def save_random_states_before_meshes() -> None:
    if TORCH != (2, 13):
        return
    from torch._functorch import partitioners

    original = partitioners.functionalize_rng_ops

    def functionalize_rng_ops(joint: Any, forward: Any, backward: Any, sizes: int) -> Any:
        def saved() -> list[Any]:
            inputs = (node for node in backward.graph.nodes if node.op == "placeholder")
            return list(itertools.takewhile(lambda node: "tangent" not in node.name, inputs))

        meshes = list(filter(partitioners.is_opaque_node, saved()))
        forward, backward = original(joint, forward, backward, sizes + len(meshes))
        for state in saved():
            if meshes and state.name.startswith("rng_state_output"):
                meshes[0].prepend(state)
        backward.recompile()
        return forward, backward

    partitioners.functionalize_rng_ops = functionalize_rng_ops  # type: ignore[assignment]
