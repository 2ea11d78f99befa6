"""Tells `parallelize` about Hugging Face's experts modules. transformers is imported only once a model holds some."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import nn

from torch_ep.training import _kinds


def _later(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module("torch_ep.integrations.transformers._parallelized"), name)(
        *args
    )


def is_experts(module: nn.Module) -> bool:
    """Whether `module` has transformers' experts interface. Every such class has this method."""
    return hasattr(type(module), "_apply_gate")


def _check(model: nn.Module) -> None:
    if any(hasattr(module, "set_experts_implementation") for module in model.modules()):
        _later("check")(model)


_kinds.register(
    _kinds.Kind(
        check=_check,
        recognises=is_experts,
        sizes=_later("sizes"),
        parameters=_later("parameters"),
        attach=_later("attach"),
        converted=_later("converted"),
        entrances=_later("entrances"),
    )
)
