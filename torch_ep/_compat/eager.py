"""Hooks that stay out of compiled graphs. Torch 2.11 to 2.16 do not say in public whether a graph may break."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn


class OutsideGraphs:
    """A module's hook that always runs eagerly, except in a trace that it cannot step out of, where it does not run.

    Those are an export, and `fullgraph=True` around the module's call. Deep copies of the module share the hook.
    """

    def __init__(self, action: Callable[..., None]) -> None:
        from torch._dynamo.eval_frame import skip_code

        skip_code(OutsideGraphs.__call__.__code__)  # `module.compile()` would trace it as a graph of its own.
        self._action = torch.compiler.disable(action)

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if not (_breaks_are_errors() if torch.compiler.is_dynamo_compiling() else torch.compiler.is_exporting()):
            self._action(module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OutsideGraphs":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a parallelized model cannot be pickled, since it runs on live ranks; save its state dict")


def _breaks_are_errors() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    translator = InstructionTranslator.current_tx()
    return bool(translator.one_graph or translator.error_on_graph_break)


# This is `torch.compiler.assume_constant_result`, without its import of Dynamo.
_breaks_are_errors._dynamo_marked_constant = True  # type: ignore[attr-defined]
