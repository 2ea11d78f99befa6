"""Which of `mega_moe`'s activations an experts module has. It is found once, and again when a setting changes."""

import contextlib
import gc
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_ep._activations import Activation
from torch_ep._compat import transformers as compat
from torch_ep.integrations.transformers import _gates, _layout

_SCALARS = (int, float, bool, str, type(None))


class Finding(NamedTuple):
    """What a module's code was found to compute, and under which settings."""

    activation: Activation | None  # None if the kernel lacks it
    interleaved: bool
    names: tuple[tuple[str, ...], tuple[str, ...]]  # of the settings: the module's, and its `act_fn`'s
    settings: tuple[Any, ...]


def finding(module: Any) -> Finding:
    if torch.compiler.is_dynamo_compiling():
        _inspect_instances(type(module))
    if not _is_current(module):
        inspect(module)
    return module._finding


def _is_current(module: Any) -> bool:
    return hasattr(module, "_finding") and module._finding.settings == _settings(module, module._finding.names)


def _settings(module: Any, names: tuple[tuple[str, ...], tuple[str, ...]]) -> tuple[Any, ...]:
    """All that the activation can depend on. Equal layers give equal values, so that they share a compiled graph."""
    act_fn = getattr(module, "act_fn", None)
    return (
        module.__dict__.get("_apply_gate", type(module)._apply_gate),
        type(act_fn) if isinstance(act_fn, nn.Module) else act_fn,
        *[getattr(module, name, None) for name in names[0]],
        *[getattr(act_fn, name, None) for name in names[1]],
    )


def _scalars(owner: Any) -> dict[str, Any]:
    own = vars(owner) if isinstance(owner, nn.Module) else {}
    return {key: value for key, value in own.items() if type(value) in _SCALARS and key[0] != "_" and key != "training"}


@torch.compiler.disable(reason="torch_ep must see this model run once before it is compiled, or before gc.freeze()")
def inspect(module: Any) -> None:
    """Sets `module._finding`. Raises if torch_ep cannot compute the module, and warns if it cannot fuse it."""
    name = type(module).__name__
    _, hidden, intermediate = _layout.sizes(module, name)
    if not hasattr(module, "_share"):
        _check_whole(module, name)
    own, its_act_fns = _scalars(module), _scalars(getattr(module, "act_fn", None))
    found = None
    if getattr(module, "has_post_expert_norm", False):
        reason = "it normalises each expert's output"
    elif hidden % 8 or intermediate % 8:
        reason = f"its hidden and intermediate sizes, {hidden} and {intermediate}, are not both multiples of 8"
    else:
        reason = "its activation is no SwiGLU, GeGLU or ReLU2"
        numbers = [value for value in own.values() if type(value) in (int, float)]
        with compat.real_tensors():
            function = module._apply_gate if module.has_gate else module.act_fn
            found = _gates.identify(function, module.has_gate, intermediate, numbers)
    if found is None:
        _layout.announce(f"torch_ep runs {name} on grouped GEMMs, which is slower than its fused kernel: {reason}")
    names = tuple(own), tuple(its_act_fns)
    activation, interleaved = found or (None, False)
    module._finding = Finding(activation, interleaved, names, _settings(module, names))


def _check_whole(module: Any, name: str) -> None:
    plan = getattr(getattr(module, "config", None), "distributed_config", None)
    split = any(hasattr(getattr(module, key), "device_mesh") for key in _layout.parameters(module))
    if split or getattr(module, "_is_expert_parallel", False) or getattr(plan, "enable_expert_parallel", False):
        raise ValueError(
            f"{name} was sharded by Hugging Face's own expert plan, or by another library; load the model with "
            'DistributedConfig(ep_implementation="torch_ep"), or load it unsharded and call torch_ep.parallelize'
        )


@torch.compiler.assume_constant_result
def _inspect_instances(cls: Any) -> bool:
    """For a module that is compiled before its first call, or after a change. Runs while tracing, on real tensors.

    Dynamo can pass a class but not a module. Doing all layers at once also lets them share one graph.
    Modules that `gc.freeze()` hid are not found.
    """
    instances: list[Any] = [referrer for referrer in gc.get_referrers(cls) if type(referrer) is cls]
    for module in instances:
        if hasattr(module, "config") and _layout.is_requested(module.config) and not _is_current(module):
            with contextlib.suppress(ValueError):  # it is refused when it runs
                inspect(module)
    return True
