"""The type checker of `spmd_types` 0.3, which torchtitan can switch on. It has no way to register an op's rule."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def checking() -> bool:
    """It never imports the checker, which cannot be on before somebody has."""
    if torch.compiler.is_compiling():
        return False
    spmd = sys.modules.get("spmd_types")
    return spmd is not None and spmd.is_type_checking()


def token_by_token(function: Callable[..., Tensor], **arguments: Any) -> Tensor:
    """Calls `mega_moe` unchecked, and types its result: each row depends on one whole token and on its routing.

    The experts are left out, since they may be on another mesh.
    """
    spmd = sys.modules["spmd_types"]
    with spmd.no_typecheck():
        y = function(**arguments)
    # Routing that is flat beside tokens that are not has no dimension in common with them.
    rows = [arguments[name] for name in ("x", "expert_ids", "expert_weights") if arguments[name].dim() == y.dim()]
    return spmd.rules.einsum(",".join("..._" for _ in rows) + "->..._", *rows, out=y)
